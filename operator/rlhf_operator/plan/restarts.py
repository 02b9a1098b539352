"""What an attempt's ending does to its phase, and when the next attempt is due."""

from datetime import datetime, timedelta

from rlhf_api.outcomes import Outcome
from rlhf_api.status import PhaseState, PhaseStatus
from rlhf_operator.plan import transitions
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
    entry = entry.model_copy(update={"outcome": ending.outcome, "message": ending.message, "ended_at": now})
    report = ending.report
    if ending.outcome is Outcome.INTERRUPTED:
        quick = entry.attempt_started_at is not None and now - entry.attempt_started_at < QUICK_ATTEMPT
        return transitions.restart(entry, interruptions=entry.interruptions + 1 if quick else 0)
    if ending.outcome.retryable:
        return transitions.restart(entry, crashes=entry.crashes + 1, interruptions=0)
    if ending.outcome is Outcome.SUCCEEDED and report:
        keys = [*(key for key in entry.finished_keys if key != entry.key), report.key][-MAX_FINISHED_KEYS:]
        steps = report.steps
        return transitions.succeed(entry, step=steps, total_steps=steps, metrics=report.metrics, finished_keys=keys)
    if ending.outcome is Outcome.INVALID_SPEC and entry.reuse == "Taken":
        # The result that was to be reused has been removed from the volume, so the phase is trained after all.
        return transitions.restart(entry, reuse="Missing")
    if report and report.steps:
        return transitions.fail(entry, step=report.steps, metrics=report.metrics or entry.metrics)
    return transitions.fail(entry)


def limit_restarts(entry: PhaseStatus, max_restarts: int) -> PhaseStatus:
    """Decided afresh on each pass, so that raising maxRestarts revives a phase that had used them up."""
    if entry.outcome not in (Outcome.CRASHED, Outcome.OUT_OF_MEMORY, Outcome.HUNG):
        return entry
    if entry.state is PhaseState.RESTARTING and entry.crashes > max_restarts:
        return transitions.exhaust_restarts(entry)
    if entry.state is PhaseState.FAILED and entry.crashes <= max_restarts:
        return transitions.allow_restart(entry)
    return entry


def restart_due(entry: PhaseStatus) -> datetime | None:
    """None: at once."""
    if entry.state is not PhaseState.RESTARTING or entry.ended_at is None:
        return None
    count = entry.interruptions - IMMEDIATE_INTERRUPTIONS if entry.outcome is Outcome.INTERRUPTED else entry.crashes
    return entry.ended_at + backoff(count) if count > 0 else None
