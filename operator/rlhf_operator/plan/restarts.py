"""What an attempt's ending does to its phase, and when the next attempt is due."""

from datetime import datetime, timedelta

from rlhf_api.outcomes import Outcome
from rlhf_api.status import PhaseState, PhaseStatus
from rlhf_operator.plan.endings import Ending

FIRST_BACKOFF = timedelta(seconds=5)
MAX_BACKOFF = timedelta(minutes=5)
# A node that turns every pod away must not make the operator spin, so only so many quick restarts are immediate.
IMMEDIATE_INTERRUPTIONS = 3
QUICK_ATTEMPT = timedelta(minutes=10)
MAX_FINISHED_KEYS = 16


def backoff(count: int) -> timedelta:
    return min(FIRST_BACKOFF * 2 ** min(count - 1, 16), MAX_BACKOFF)


def record_checkpoint(entry: PhaseStatus, step: int) -> PhaseStatus:
    """A new checkpoint is progress, after which earlier crashes and interruptions no longer count."""
    if step <= entry.checkpoint_step:
        return entry
    return entry.model_copy(update={"checkpoint_step": step, "step": step, "crashes": 0, "interruptions": 0})


def record_ending(entry: PhaseStatus, ending: Ending, now: datetime) -> PhaseStatus:
    """A retryable ending leaves the phase Restarting; `limit_restarts` then has the last word."""
    changes: dict[str, object] = {"outcome": ending.outcome, "message": ending.message, "ended_at": now}
    if ending.outcome is Outcome.INTERRUPTED:
        quick = entry.attempt_started_at is not None and now - entry.attempt_started_at < QUICK_ATTEMPT
        changes |= {"state": PhaseState.RESTARTING, "interruptions": entry.interruptions + 1 if quick else 0}
    elif ending.outcome.retryable:
        changes |= {"state": PhaseState.RESTARTING, "crashes": entry.crashes + 1, "interruptions": 0}
    elif ending.outcome is Outcome.SUCCEEDED and ending.report:
        steps, metrics = ending.report.steps, ending.report.metrics
        changes |= {"state": PhaseState.SUCCEEDED, "step": steps, "total_steps": steps, "metrics": metrics}
        others = [key for key in entry.finished_keys if key != entry.key]
        changes["finished_keys"] = [*others, ending.report.key][-MAX_FINISHED_KEYS:]
    elif ending.outcome is Outcome.INVALID_SPEC and entry.reuse == "Taken":
        # The result has been removed from the volume, so the phase is trained after all.
        changes |= {"state": PhaseState.RESTARTING, "reuse": "Missing"}
    else:
        changes["state"] = PhaseState.FAILED
        if ending.report and ending.report.steps:
            changes |= {"step": ending.report.steps, "metrics": ending.report.metrics or entry.metrics}
    return entry.model_copy(update=changes)


def limit_restarts(entry: PhaseStatus, max_restarts: int) -> PhaseStatus:
    """Decided afresh on each pass, so that raising maxRestarts revives a phase that had used them up."""
    if entry.state not in (PhaseState.RESTARTING, PhaseState.FAILED):
        return entry
    if entry.outcome not in (Outcome.CRASHED, Outcome.OUT_OF_MEMORY, Outcome.HUNG):
        return entry
    state = PhaseState.FAILED if entry.crashes > max_restarts else PhaseState.RESTARTING
    return entry.model_copy(update={"state": state})


def restart_due(entry: PhaseStatus) -> datetime | None:
    """None: at once."""
    if entry.state is not PhaseState.RESTARTING or entry.ended_at is None:
        return None
    count = entry.interruptions - IMMEDIATE_INTERRUPTIONS if entry.outcome is Outcome.INTERRUPTED else entry.crashes
    return entry.ended_at + backoff(count) if count > 0 else None
