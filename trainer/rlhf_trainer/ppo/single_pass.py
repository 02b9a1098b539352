"""Steps in which the actor or the critic reads the responses only once: the update's forward pass also scores them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rlhf_api.training import Ppo
from rlhf_trainer.advantages import generalized_advantages
from rlhf_trainer.engine.learner import Learner
from rlhf_trainer.losses import importance_weights
from rlhf_trainer.ppo.correction import OffPolicy, bounded_log_ratios, sampled_logprobs
from rlhf_trainer.ppo.estimators import Estimate
from rlhf_trainer.ppo.models import Models
from rlhf_trainer.ppo.scoring import Rollout
from rlhf_trainer.ppo.update import Experience, StepSettings, accumulate_critic, build_experience
from rlhf_trainer.rollout.episodes import Episode


def needs_one_pass(ppo: Ppo, episodes: int, settings: StepSettings) -> bool:
    """Whether there is one update, and no token's advantage depends on what the actor gives for another token.

    With a KL penalty in the reward it does. The sampler's log-probs cannot stand in there: in 16 bits their gap to the
    learner's would count as KL, and so penalise length.
    """
    has_kl_in_reward = bool(ppo.kl.coefficient) and not ppo.kl_is_in_loss
    return _is_one_update(ppo, episodes) and settings.trains_actor and not has_kl_in_reward and not ppo.critic.shared


def critic_needs_one_pass(ppo: Ppo, episodes: Sequence[Episode]) -> bool:
    """A return needs the values of its whole episode, and those of a forked one may be in several micro-batches."""
    return _is_one_update(ppo, len(episodes)) and not any(item.exchange.forks for item in episodes)


def _is_one_update(ppo: Ppo, episodes: int) -> bool:
    return ppo.update_epochs == 1 and episodes <= (ppo.mini_batch_size or ppo.batch_size)


def value_and_accumulate(
    critic: Learner, rollout: Rollout, rewards: Tensor, ppo: Ppo
) -> tuple[Rollout, dict[str, float]]:
    """Accumulates the critic's gradients. Returns the rollout with the values that this pass gave, and its metrics."""
    values = torch.zeros_like(rewards)

    def complete(items: list[Experience], outputs: Tensor) -> list[Experience]:
        places, lengths = list(map(_place, items)), [item.exchange.trained_tokens for item in items]
        own_rewards = torch.cat([rewards[place] for place in places])
        _, returns = generalized_advantages(own_rewards, outputs[0], lengths, ppo.gamma, ppo.lambda_)
        for place, part in zip(places, outputs[0].split(lengths), strict=True):
            values[place] = part
        parts = zip(items, places, returns.split(lengths), strict=True)
        return [replace(item, values=values[place], returns=part) for item, place, part in parts]

    # The values are still zeros, which also stand in for the advantages and the returns.
    experience = build_experience(rollout, Estimate(rollout.values, rollout.values, {}))
    metrics = accumulate_critic(critic, experience, ppo, complete)
    return replace(rollout, values=values), metrics


def _place(item: Experience) -> slice:
    """Returns where the item is in the rollout's [own tokens]."""
    assert item.first_token is not None, "only a dummy pass reads another rank's response"
    return slice(item.first_token, item.first_token + item.exchange.trained_tokens)


class SinglePass:
    """Supplies what a scoring pass of the actor would have, to each micro-batch and then to the whole rollout."""

    def __init__(self, models: Models, episodes: Sequence[Episode], rollout: Rollout, ppo: Ppo) -> None:
        """Call it on every rank. The log-probs and entropies of `rollout` are zeros."""
        self._rollout, self._correction, self._teacher = rollout, models.correction, ppo.teacher
        self._sampled = sampled_logprobs(episodes, rollout.held) if models.correction else None
        self._logprobs, self._entropies = torch.zeros(2, len(rollout.logprobs))

    def complete(self, items: list[Experience], outputs: Tensor) -> list[Experience]:
        (logprobs, entropies), lengths = outputs, [item.exchange.trained_tokens for item in items]
        return list(map(self._completed, items, logprobs.split(lengths), entropies.split(lengths)))

    def scored(self) -> Rollout:
        """Call it on every rank, after the pass."""
        rollout = replace(self._rollout, logprobs=self._logprobs, entropies=self._entropies)
        if not self._correction or self._sampled is None:
            return rollout
        return replace(rollout, off_policy=OffPolicy.of(self._sampled, self._logprobs, rollout.held, self._correction))

    def _completed(self, item: Experience, logprobs: Tensor, entropies: Tensor) -> Experience:
        item, own = replace(item, logprobs=logprobs), _place(item)
        self._logprobs[own], self._entropies[own] = logprobs, entropies
        if self._correction and self._sampled is not None:
            ratios = bounded_log_ratios(logprobs, self._sampled[own]).exp()
            item = replace(item, importance=importance_weights(ratios, self._correction))
        if self._teacher and (taught := self._rollout.teacher_logprobs) is not None:
            item = replace(item, advantages=item.advantages + self._teacher.coefficient * (taught[own] - logprobs))
        return item
