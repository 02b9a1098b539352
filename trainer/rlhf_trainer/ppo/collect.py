"""The first half of a step: responses, and what each model makes of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rlhf_api.metrics import REWARD_COMPONENT_PREFIX
from rlhf_trainer.batch import Exchange
from rlhf_trainer.engine.runner import Runner
from rlhf_trainer.models.networks import PolicyOutput
from rlhf_trainer.ppo.models import Models
from rlhf_trainer.rewards.weighted import Completion, Scores


@dataclass(frozen=True)
class KeptPasses:
    """This rank's forward passes over the whole rollout, with their graphs, which the first update need not repeat."""

    actor: PolicyOutput | None = None
    critic: Tensor | None = None


@dataclass(frozen=True)
class Rollout:
    """The same on every rank. Tensors are on the CPU, and packed over all responses."""

    completions: list[Completion]
    scores: Scores
    logprobs: Tensor  # [tokens]
    entropies: Tensor  # [tokens]
    reference_logprobs: Tensor | None  # [tokens]
    values: Tensor  # [tokens] zeros without a critic, and until `with_critic` has run a separate one
    kept: KeptPasses

    @property
    def log_ratios(self) -> Tensor:  # [tokens] zeros without a reference
        return self.logprobs - (self.logprobs if self.reference_logprobs is None else self.reference_logprobs)

    @property
    def exchanges(self) -> list[Exchange]:
        return [completion.exchange for completion in self.completions]

    @property
    def lengths(self) -> list[int]:
        return [len(exchange.response) for exchange in self.exchanges]

    def metrics(self) -> dict[str, float]:
        count = len(self.completions)
        divergence = {} if self.reference_logprobs is None else {"kl": float(self.log_ratios.sum()) / count}
        return {
            "reward": float(self.scores.totals.mean()),
            **divergence,
            "entropy": float(self.entropies.mean()),
            "response_tokens": len(self.logprobs) / count,
            "eos_fraction": sum(completion.ended for completion in self.completions) / count,
            "distinct_fraction": len({tuple(exchange.response) for exchange in self.exchanges}) / count,
            **{REWARD_COMPONENT_PREFIX + name: mean for name, mean in self.scores.means.items()},
        }


def can_keep_passes(models: Models, exchanges: list[Exchange], group: int) -> bool:
    """Whether the first update can start from the passes that score the rollout, within one micro-batch's memory."""
    if len(exchanges) > group:
        return False
    learners = [models.actor, models.critic] if models.critic else [models.actor]
    return all(learner.fits(exchanges, 1 / len(learners)) for learner in learners)


def score_rollout(
    models: Models,
    exchanges: list[Exchange],
    notes: Sequence[dict[str, Any]],
    temperature: float,
    group: int,
    keep: bool = False,
) -> Rollout:
    """Log-probs come from the training pass, not from sampling: in bf16 the two differ enough to be clipped."""
    completions = [Completion.of(item, note, models.codec) for item, note in zip(exchanges, notes, strict=True)]
    scores = models.rewards.score(completions)
    reference_logprobs = None
    if models.reference:  # first, since with LoRA it runs through the actor's own engine
        with models.reference() as reference:
            (reference_logprobs, *_), _ = _per_token(reference, exchanges, group, torch.stack, temperature=temperature)
    (logprobs, entropies, head_values), kept = _per_token(
        models.actor, exchanges, group, torch.stack, keep, temperature=temperature, with_entropy=True
    )
    return Rollout(completions, scores, logprobs, entropies, reference_logprobs, head_values, KeptPasses(kept))


def with_critic(models: Models, rollout: Rollout, group: int, keep: bool) -> Rollout:
    if models.critic is None:
        return rollout
    (values,), kept = _per_token(models.critic, rollout.exchanges, group, torch.atleast_2d, keep, before_tokens=True)
    return replace(rollout, values=values, kept=replace(rollout.kept, critic=kept))


def _per_token(
    runner: Runner,
    exchanges: list[Exchange],
    group: int,
    as_rows: Callable[[Any], Tensor],
    keep: bool = False,
    **options: Any,
) -> tuple[Tensor, Any]:  # [outputs, tokens], and with `keep` the one pass that this rank made
    kept = None

    def run(micro_batch: list[Exchange]) -> list[Tensor]:
        nonlocal kept
        with torch.set_grad_enabled(keep):
            output = runner.forward(micro_batch, **options)
        kept = output if keep else None
        rows = as_rows(output).detach().cpu()
        # Copies, since a view would take its whole tensor along to the other ranks.
        return [part.clone() for part in rows.split([len(item.response) for item in micro_batch], dim=1)]

    # In the groups that the first updates will use: the same shapes round alike, so the first ratio is exactly 1.
    groups = (exchanges[start : start + group] for start in range(0, len(exchanges), group))
    return torch.cat([part for items in groups for part in runner.infer(items, run)], dim=1), kept
