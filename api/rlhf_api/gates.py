"""Quality gates: reward.minAccuracy and evaluate.minWinRate.

A gate is not part of any cache key or result.json. Each run compares the threshold with the finished phase's saved
metric, so changing a gate never retrains.
"""

from collections.abc import Mapping

from rlhf_api.spec import PhaseName, Spec

# By phase: the spec field, the metric that the field bounds, and the metric's name in messages.
_GATES = {
    "reward": ("spec.reward.minAccuracy", "eval_accuracy", "The reward model's held-out accuracy"),
    "evaluate": ("spec.evaluate.minWinRate", "win_rate", "The win rate"),
}


def gates(spec: Spec) -> dict[PhaseName, float]:
    """Returns the threshold of each gate that the spec sets, by phase."""
    minima: dict[PhaseName, float | None] = {"reward": spec.reward.min_accuracy, "evaluate": spec.evaluate.min_win_rate}
    return {phase: minimum for phase, minimum in minima.items() if minimum is not None}


def failed_gate(minima: Mapping[PhaseName, float], phase: PhaseName, metrics: Mapping[str, float]) -> str | None:
    """Returns why the job must stop after this phase, or None if the phase has no gate or passes it."""
    if phase not in minima:
        return None
    field, metric, name = _GATES[phase]
    if metric not in metrics:
        return f"{name} is unknown, because no row was held out for it, so {field} is not met. Hold some out."
    if metrics[metric] >= minima[phase]:
        return None
    return (
        f"{name} is {metrics[metric]:.4g}, below {field} ({minima[phase]:g}). "
        "The results are kept: lower the threshold to continue without retraining, or change the training settings."
    )
