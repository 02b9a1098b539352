"""Fills in the status fields that people and GitOps tools read: phase, reason, message and conditions."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from rlhf_api.status import Condition, ConditionType, Status

MAX_MESSAGE_LENGTH = 4096

Stage = Literal["Pending", "Running", "Suspended", "Succeeded", "Failed"]

# The conditions that are True at each stage. kstatus, which Flux uses, must never see Reconciling and Stalled together,
# and would count a job as healthy if only Failed were True.
_TRUE_CONDITIONS: dict[Stage, tuple[ConditionType, ...]] = {
    "Pending": (ConditionType.RECONCILING,),
    "Running": (ConditionType.READY,),
    "Suspended": (ConditionType.READY, ConditionType.SUSPENDED),
    "Succeeded": (ConditionType.READY, ConditionType.COMPLETE),
    "Failed": (ConditionType.STALLED, ConditionType.FAILED),
}


@dataclass(frozen=True)
class Summary:
    """The state of the job as a whole, as `plan` has decided it."""

    stage: Stage
    reason: str
    message: str
    running_phase: str | None = None


def summarise(status: Status, summary: Summary, generation: int, now: datetime) -> Status:
    """Returns `status` with the summary's phase, reason, message and conditions, and the step and reward columns."""
    message = summary.message[:MAX_MESSAGE_LENGTH]
    earlier = {(condition.type, condition.status): condition.last_transition_time for condition in status.conditions}
    conditions = []
    for kind in ConditionType:
        holds: Literal["True", "False"] = "True" if kind in _TRUE_CONDITIONS[summary.stage] else "False"
        conditions.append(
            Condition(
                type=kind,
                status=holds,
                reason=summary.reason,
                message=message if holds == "True" else "",
                observed_generation=generation,
                last_transition_time=earlier.get((kind, holds), now),
            )
        )
    started = [entry for entry in status.phases if entry.started_at and entry.name not in ("evaluate", "export")]
    shown = next((entry for entry in started if entry.state.has_attempt), started[-1] if started else None)
    reward = next((entry.metrics.get("reward") for entry in status.phases if entry.name == "ppo"), None)
    return status.model_copy(
        update={
            "observed_generation": generation,
            "phase": summary.running_phase or summary.stage,
            "reason": summary.reason,
            "message": message,
            "step": f"{shown.step}/{shown.total_steps}" if shown and shown.total_steps else None,
            "reward": None if reward is None else f"{reward:.3f}",
            "conditions": conditions,
        }
    )
