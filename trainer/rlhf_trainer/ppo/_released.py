"""What `rlhf_trainer.ppo.collect` was released with, on top of ppo/scoring.py. The trainer itself uses none of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from rlhf_trainer.batch import Exchange
from rlhf_trainer.models.networks import PolicyOutput
from rlhf_trainer.ppo import scoring
from rlhf_trainer.ppo.models import Models
from rlhf_trainer.rewards.completion import Completion


@dataclass(frozen=True)
class KeptPasses:
    """Stays empty: each learner holds the pass that it has kept."""

    actor: PolicyOutput | None = None
    critic: Tensor | None = None


@dataclass(frozen=True)
class Rollout(scoring.Rollout):
    kept: KeptPasses


def can_keep_passes(models: Models, exchanges: list[Exchange], group: int) -> bool:
    learners = filter(None, (models.actor, models.critic))
    return len(exchanges) <= group and all(learner.fits(exchanges, 1 / models.learners) for learner in learners)


def score_rollout(
    models: Models,
    exchanges: list[Exchange],
    notes: Sequence[dict[str, Any]],
    temperature: float,
    group: int,
    keep: bool = False,
) -> Rollout:
    completions = [Completion.of(item, note, models.codec) for item, note in zip(exchanges, notes, strict=True)]
    return Rollout(**vars(scoring.score_completions(models, completions, temperature, group, keep)), kept=KeptPasses())


def with_critic(models: Models, rollout: Rollout, group: int, keep: bool) -> scoring.Rollout:
    if keep or models.critic is None:
        return scoring.with_critic(models, rollout, group)
    return replace(rollout, values=models.critic.token_outputs(rollout.exchanges, group, before_tokens=True)[0])
