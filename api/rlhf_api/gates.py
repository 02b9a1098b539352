"""Gates. They are in no key and in no result, so each is checked afresh against the figures of a finished phase."""

from collections.abc import Mapping

from rlhf_api.spec import PhaseName, Spec

# The field, the metric that it bounds, and how people know that.
_GATES = {
    "reward": ("spec.reward.minAccuracy", "eval_accuracy", "The reward model's held-out accuracy"),
    "evaluate": ("spec.evaluate.minWinRate", "win_rate", "The win rate"),
}


def gates(spec: Spec) -> dict[PhaseName, float]:
    minima: dict[PhaseName, float | None] = {"reward": spec.reward.min_accuracy, "evaluate": spec.evaluate.min_win_rate}
    return {phase: minimum for phase, minimum in minima.items() if minimum is not None}


def failed_gate(minima: Mapping[PhaseName, float], phase: PhaseName, metrics: Mapping[str, float]) -> str | None:
    """Why the job may not go on past this phase."""
    if phase not in minima:
        return None
    field, metric, name = _GATES[phase]
    if metric not in metrics:
        return f"{name} is unknown, because no row was held out for it, so {field} is not met. Hold some out."
    if metrics[metric] >= minima[phase]:
        return None
    return (
        f"{name} is {metrics[metric]:.4g}, below {field} ({minima[phase]:g}). "
        "The results are kept: lower the gate to go on from them, or change what is trained."
    )
