"""The ways from a scored rollout to advantages. This is all that tells PPO, GRPO and RLOO apart."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf_api.training import Ppo
from rlhf_trainer.advantages import (
    explained_variance,
    generalized_advantages,
    group_advantages,
    leave_one_out_advantages,
    sum_by_response,
    whiten,
)
from rlhf_trainer.ppo.collect import Rollout


@dataclass(frozen=True)
class Estimate:
    advantages: Tensor  # [tokens]
    returns: Tensor  # [tokens] the critic's targets; zeros where there is none
    metrics: dict[str, float]


def _with_critic(rollout: Rollout, rewards: Tensor, ppo: Ppo) -> Estimate:
    values = rollout.values
    advantages, returns = generalized_advantages(rewards, values, rollout.lengths, ppo.gamma, ppo.lambda_)
    metrics = {"explained_variance": explained_variance(values, returns)}
    return Estimate(whiten(advantages) if ppo.whiten_advantages else advantages, returns, metrics)


def _grpo(rollout: Rollout, rewards: Tensor, ppo: Ppo) -> Estimate:
    return _within_groups(rollout, rewards, ppo, lambda groups: group_advantages(groups, ppo.scale_groups))


def _rloo(rollout: Rollout, rewards: Tensor, ppo: Ppo) -> Estimate:
    return _within_groups(rollout, rewards, ppo, leave_one_out_advantages)


def _within_groups(rollout: Rollout, rewards: Tensor, ppo: Ppo, compare: Callable[[Tensor], Tensor]) -> Estimate:
    """Every rank holds the whole rollout, so it does not matter which of them sampled a group's responses."""
    groups = sum_by_response(rewards.double(), rollout.lengths).view(-1, ppo.samples_per_prompt)
    advantages = compare(groups).flatten().float().repeat_interleave(torch.tensor(rollout.lengths))
    scores = rollout.scores.totals.view_as(groups)
    all_equal = float((scores == scores[:, :1]).all(1).double().mean())
    return Estimate(advantages, torch.zeros_like(advantages), {"equal_group_fraction": all_equal})


# Each takes the rollout, and the reward of each of its tokens.
ESTIMATORS: dict[str, Callable[[Rollout, Tensor, Ppo], Estimate]] = {"gae": _with_critic, "grpo": _grpo, "rloo": _rloo}
