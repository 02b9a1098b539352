"""The updates of the actor and the critic from a step's experience."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from rlhf_api.training import Ppo
from rlhf_trainer.batch import Exchange
from rlhf_trainer.engine.learner import Learner, LossOutput, accumulate_language_model, step_together
from rlhf_trainer.losses import approximate_kl, kl_loss, token_weights, value_loss
from rlhf_trainer.ppo.estimators import Estimate
from rlhf_trainer.ppo.models import Models
from rlhf_trainer.ppo.policy_losses import POLICY_LOSSES, Tokens
from rlhf_trainer.ppo.scoring import Rollout
from rlhf_trainer.ppo.shares import Share
from rlhf_trainer.runtime.ranks import Ranks
from rlhf_trainer.schedule import Stream, random_stream

_ZERO = torch.zeros(1)


@dataclass(frozen=True)
class StepSettings:
    temperature: float
    clip_range: float
    trains_actor: bool  # false while the critic warms up
    kl_in_loss: float  # the KL coefficient, or 0 where the KL penalty is in the reward
    longest_response: int


@dataclass(frozen=True)
class Experience:
    """One response, ready to be learnt from. Each tensor is [trained tokens].

    The tensors of another rank's response are zeros that take no memory. Only a dummy pass reads those.
    """

    exchange: Exchange
    logprobs: Tensor
    reference_logprobs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor
    weight: float = 1.0  # what each of its tokens counts for in the actor's loss; see ppo.lossAverage
    importance: Tensor | None = None  # each token's weight from the off-policy correction, where there is one
    first_token: int | None = None  # its place in the rollout's [own tokens]; None for another rank's response

    @property
    def size(self) -> int:
        return self.exchange.size

    @property
    def continues(self) -> bool:
        return self.exchange.continues

    def sequences(self) -> list["Experience"]:
        """A forked episode's sequences need not fit one micro-batch together. Each keeps the episode's weight."""
        if not self.exchange.forks:
            return [self]
        parts = self.exchange.sequences()
        split = zip(*(tensor.split([part.trained_tokens for part in parts]) for tensor in self.results), strict=True)
        own = _experience(parts, dict(enumerate(split)), self.first_token)
        return [replace(item, weight=self.weight) for item in own]

    @property
    def results(self) -> tuple[Tensor, ...]:
        always = self.logprobs, self.reference_logprobs, self.values, self.advantages, self.returns
        return always if self.importance is None else (*always, self.importance)


# Takes a micro-batch and a model's outputs for it [outputs, trained tokens], and returns it with those filled in.
# It is not called in a dummy pass, so each item is this rank's own, and comes once.
Complete = Callable[[list[Experience], Tensor], list[Experience]]
# The metrics of each model whose gradients for the step's only update are already there.
Accumulated = dict[Literal["actor", "critic"], dict[str, float]]


def build_experience(rollout: Rollout, estimate: Estimate) -> list[Experience]:
    reference = rollout.logprobs if rollout.reference_logprobs is None else rollout.reference_logprobs
    packed, share = [rollout.logprobs, reference, rollout.values, estimate.advantages, estimate.returns], rollout.held
    if rollout.off_policy:
        packed.append(rollout.off_policy.weights)
    by_response = zip(*(tensor.split(share.lengths) for tensor in packed), strict=True)
    return _experience(rollout.exchanges, dict(zip(share.indices, by_response, strict=True)), first_token=0)


def _experience(
    exchanges: Sequence[Exchange], own: Mapping[int, Sequence[Tensor]], first_token: int | None = None
) -> list[Experience]:
    experience = []
    for index, item in enumerate(exchanges):
        results = own.get(index) or [_ZERO.expand(item.trained_tokens)] * 5
        logprobs, reference, values, advantages, returns, *rest = results
        importance = rest[0] if rest else None
        place = first_token if index in own else None
        experience.append(Experience(item, logprobs, reference, values, advantages, returns, 1.0, importance, place))
        if place is not None:
            first_token = place + item.trained_tokens
    return experience


def mini_batches(
    experience: list[Experience], ppo: Ppo, seed: int, step: int, ranks: Ranks | None = None
) -> Iterator[list[Experience]]:
    """Pass `ranks` if each holds only its share of the experience. Every rank must then take every mini-batch."""
    size = ppo.mini_batch_size or ppo.batch_size
    for epoch in range(ppo.update_epochs):
        # The prompts come shuffled, so the first epoch keeps the order in which they were scored.
        shuffled = random_stream(seed, Stream.MINI_BATCHES, step, epoch).permutation(len(experience))
        ordered = [experience[index] for index in shuffled] if epoch else experience
        if epoch and ranks and ranks.size > 1:
            ordered = _handed_over(experience, shuffled.tolist(), size, ranks)
        yield from (ordered[start : start + size] for start in range(0, len(ordered), size))


def _handed_over(experience: list[Experience], order: list[int], size: int, ranks: Ranks) -> list[Experience]:
    """Returns the experience in another order, with each response's results on the rank that will now train on it."""
    exchanges, places = [item.exchange for item in experience], {index: place for place, index in enumerate(order)}
    ordered, own = [exchanges[index] for index in order], Share.of(exchanges, size, ranks).indices
    fetched = Share.of(ordered, size, ranks).fetch({places[at]: torch.stack(experience[at].results) for at in own})
    return _experience(ordered, {place: results.unbind() for place, results in fetched.items()})


def update(
    models: Models,
    batch: list[Experience],
    documents: Sequence[Exchange],
    ppo: Ppo,
    settings: StepSettings,
    kept: object = None,  # released, and without effect: each learner finds the pass that it has kept
) -> tuple[dict[str, float], bool]:
    """Takes one optimiser step on a mini-batch. Returns its metrics, and whether the weights were changed."""
    return apply_gradients(models, accumulate_gradients(models, batch, ppo, settings), documents, ppo, settings)


def accumulate_gradients(
    models: Models, batch: list[Experience], ppo: Ppo, settings: StepSettings, done: Accumulated | None = None
) -> dict[str, float]:
    """The first half of `update`. It leaves out the models whose gradients are `done`."""
    done, metrics = done or {}, dict[str, float]()
    if settings.trains_actor or models.critic is None:
        metrics |= done.get("actor") or accumulate_actor(models.actor, batch, ppo, settings)
    if models.critic is not None:
        metrics |= done.get("critic") or accumulate_critic(models.critic, batch, ppo)
    return metrics


def accumulate_actor(
    actor: Learner, batch: list[Experience], ppo: Ppo, settings: StepSettings, complete: Complete | None = None
) -> dict[str, float]:
    """With `complete`, the batch still lacks what follows from the actor's log-probs and entropies."""
    lengths = [item.exchange.trained_tokens for item in batch]
    weights = token_weights(lengths, ppo.loss_average, settings.longest_response)
    batch = _sequences([replace(item, weight=weight) for item, weight in zip(batch, weights, strict=True)])
    return actor.accumulate(batch, lambda items: _actor_terms(actor, items, ppo, settings, complete), sum(lengths))


def accumulate_critic(
    critic: Learner, batch: list[Experience], ppo: Ppo, complete: Complete | None = None
) -> dict[str, float]:
    """With `complete`, the batch still lacks the critic's values and its returns."""
    tokens = sum(item.exchange.trained_tokens for item in batch)
    return critic.accumulate(_sequences(batch), lambda items: _critic_terms(critic, items, ppo, complete), tokens)


def _sequences(batch: list[Experience]) -> list[Experience]:
    return [sequence for item in batch for sequence in item.sequences()]


def apply_gradients(
    models: Models, metrics: dict[str, float], documents: Sequence[Exchange], ppo: Ppo, settings: StepSettings
) -> tuple[dict[str, float], bool]:
    """The second half of `update`, which takes the metrics of the first."""
    actor, critic, metrics = models.actor, models.critic, dict(metrics)
    learners: dict[str, Learner] = {"": actor} if settings.trains_actor or critic is None else {}
    if critic is not None:
        learners["critic_"] = critic
    if documents:  # last, when the graphs of the scoring passes have been freed
        metrics["pretrain_loss"] = accumulate_language_model(actor, documents, ppo.pretrain_coefficient)
    applied = step_together(list(learners.values()))
    for prefix, learner in learners.items():
        metrics |= learner.step_metrics(prefix)
    if actor.scales_loss:
        metrics["skipped_fraction"] = float(not applied)
    return metrics, applied


def _actor_terms(
    actor: Learner, items: list[Experience], ppo: Ppo, settings: StepSettings, complete: Complete | None
) -> LossOutput:
    logprobs, entropies, values = actor.forward(
        [item.exchange for item in items],
        temperature=settings.temperature,
        with_entropy=ppo.entropy_coefficient > 0 or complete is not None,
        values_train_trunk=settings.trains_actor,
    )
    if complete and not actor.is_dummy_pass:
        items = complete(items, torch.stack([logprobs, entropies]).detach().cpu())
    old_logprobs = _pack([item.logprobs for item in items], logprobs)
    advantages = _pack([item.advantages for item in items], logprobs)
    weights = _pack([torch.full_like(item.logprobs, item.weight) for item in items], logprobs)
    # The entropy is a sum over the vocabulary. Only the terms of the sampled token need the correction.
    corrected = weights * _pack([_importance(item) for item in items], logprobs)
    tokens = Tokens(logprobs, old_logprobs, advantages, [item.exchange.trained_tokens for item in items])
    surrogate, clipped = POLICY_LOSSES[ppo.policy_loss](tokens, (settings.clip_range, ppo.upper_clip_range))
    objective = corrected * surrogate
    metrics = {"policy_loss": objective, "clip_fraction": clipped, "approx_kl": approximate_kl(logprobs, old_logprobs)}
    if settings.kl_in_loss:
        reference_logprobs = _pack([item.reference_logprobs for item in items], logprobs)
        metrics["kl_loss"] = corrected * kl_loss(logprobs, old_logprobs, reference_logprobs)
        objective = objective + settings.kl_in_loss * metrics["kl_loss"]
    if ppo.entropy_coefficient:
        objective = objective - ppo.entropy_coefficient * weights * entropies
    # During the warm-up the loss is multiplied by zero, not left out: ZeRO waits for a gradient of every parameter.
    loss = objective * float(settings.trains_actor)
    if not ppo.critic.shared:
        return LossOutput(loss, metrics)
    value_terms = _value_terms(values, items, ppo)
    return LossOutput(loss + value_terms.loss, metrics | value_terms.metrics)


def _importance(item: Experience) -> Tensor:
    return torch.ones_like(item.logprobs) if item.importance is None else item.importance


def _critic_terms(critic: Learner, items: list[Experience], ppo: Ppo, complete: Complete | None) -> LossOutput:
    values = critic.forward([item.exchange for item in items], before_tokens=True)
    if complete and not critic.is_dummy_pass:
        items = complete(items, values.detach().cpu()[None])
    return _value_terms(values, items, ppo)


def _value_terms(values: Tensor, items: list[Experience], ppo: Ppo) -> LossOutput:
    old_values = _pack([item.values for item in items], values)
    returns = _pack([item.returns for item in items], values)
    loss = value_loss(values, old_values, returns, ppo.critic.clip_range)
    return LossOutput(ppo.critic.coefficient * loss, {"value_loss": loss})


def _pack(parts: list[Tensor], like: Tensor) -> Tensor:
    return torch.cat(parts).to(like.device)
