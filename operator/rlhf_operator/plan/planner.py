"""Decides afresh, from what exists, what a job needs next. No I/O and no clock."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from itertools import count
from pathlib import Path
from typing import Any

from rlhf_api.outcomes import InvalidSpec, Outcome
from rlhf_api.runs import CLUSTER_RUNS_ROOT, RunFolder
from rlhf_api.spec import TRAINING_PHASES, Job, Spec
from rlhf_api.status import PhaseState, PhaseStatus, Status
from rlhf_api.verdict import Verdict
from rlhf_operator.manifests.objects import Launch, build_attempt, build_claim, build_service, queue_of
from rlhf_operator.manifests.pod import claim_name, overruled_fields, sizing_phase, storage, template_field
from rlhf_operator.names import attempt_name
from rlhf_operator.observe.observed import Gang, Observed, Resource
from rlhf_operator.observe.pod_state import PodState
from rlhf_operator.plan.conditions import Summary, summarise
from rlhf_operator.plan.diagnosis import Cause, diagnose, steadied
from rlhf_operator.plan.edits import apply_edits, shape
from rlhf_operator.plan.endings import Ending, Settling, find_ending, reported_checkpoint
from rlhf_operator.plan.events import Event, attempt_ended, attempt_started, edits_applied, job_changed
from rlhf_operator.plan.kueue import PREEMPTED, follow_queue, since_admission, waiting_in_queue
from rlhf_operator.plan.pinning import follow_chart
from rlhf_operator.plan.restarts import limit_restarts, record_checkpoint, record_ending, restart_due
from rlhf_operator.plan.reuse import Reuse, plan_reuse
from rlhf_operator.plan.storage import check_claim
from rlhf_operator.plan.timeouts import expiry, retry_if_given_longer, start_deadline, start_timed_out
from rlhf_operator.settings import OperatorSettings

# For what sends no event that the operator watches: a claim appearing, a node staying silent.
RECHECK_SOON = timedelta(seconds=10)
# For an event that was missed while a watch was down.
RECHECK_RUNNING = timedelta(seconds=60)


@dataclass
class Plan:
    status: Status
    create: list[dict[str, Any]] = field(default_factory=list)
    delete_jobs: list[str] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    ask_progress_of: PodState | None = None
    look_again_at: datetime | None = None

    def look_again_by(self, time: datetime) -> None:
        self.look_again_at = min(self.look_again_at or time, time)

    def put(self, entry: PhaseStatus) -> None:
        phases = [entry if other.name == entry.name else other for other in self.status.phases]
        self.status = self.status.model_copy(update={"phases": phases})


def plan(resource: Resource, observed: Observed, settings: OperatorSettings, now: datetime) -> Plan:
    now = now.replace(microsecond=0)
    result = Plan(resource.status)
    for entry in resource.status.phases:
        gang = _gang(resource.name, entry, observed)
        if entry.state.has_attempt:
            _follow_attempt(result, entry, gang, observed, now)
        elif entry.state is PhaseState.SUSPENDED or entry.outcome is Outcome.INTERRUPTED:
            # Such an attempt is over as soon as it is told to stop, and its pods report only after that.
            result.put(record_checkpoint(entry, reported_checkpoint(gang, entry.key or "")))
    try:
        job = _accept_spec(result, resource, observed, now)
    except InvalidSpec as error:
        # A slip in an edit must not cost a running phase its work, so that runs on. Nothing new starts.
        summary = Summary("Failed", Outcome.INVALID_SPEC, str(error))
    else:
        result.status = follow_chart(result.status, settings)
        _follow_suspension(result, job.spec)
        _limit_starts(result, job, observed, now)
        summary = _advance(result, job, resource.uid, observed, settings, now)
    # The API server's refusals quote the values that they refuse.
    summary = replace(summary, message=resource.redact(summary.message))
    for entry in result.status.phases:
        result.put(entry.model_copy(update={"message": resource.redact(entry.message)}))
    result.events = [replace(event, message=resource.redact(event.message)) for event in result.events]
    result.status = summarise(result.status, summary, resource.generation, now)
    expires = expiry(result.status, resource.job.spec) if resource.job else None
    if expires and now < expires:
        result.look_again_by(expires)
    result.delete_jobs = _unwanted_jobs(resource.name, result.status, observed, bool(expires and now >= expires))
    result.events += job_changed(resource.status, result.status)
    return result


def _active_jobs(name: str, status: Status) -> set[str]:
    return {attempt_name(name, entry.name, entry.attempts) for entry in status.phases if entry.state.has_attempt}


def latest_jobs(name: str, status: Status) -> set[str]:
    return {attempt_name(name, entry.name, entry.attempts) for entry in status.phases}


def _gang(name: str, entry: PhaseStatus, observed: Observed) -> Gang:
    return observed.gangs.get(attempt_name(name, entry.name, entry.attempts), Gang())


def _follow_attempt(result: Plan, entry: PhaseStatus, gang: Gang, observed: Observed, now: datetime) -> None:
    key, was_running = entry.key or "", entry.state is PhaseState.RUNNING
    entry = record_checkpoint(entry, reported_checkpoint(gang, key))
    with_preempted = find_ending(gang, key, was_running, now)
    gang = since_admission(gang)
    ending = find_ending(gang, key, was_running, now)
    # What stands in spite of a preemption is success, or a failure that no retry would mend.
    if isinstance(with_preempted, Ending) and not with_preempted.outcome.retryable and not isinstance(ending, Settling):
        ending = with_preempted
    if isinstance(ending, Ending):
        result.put(record_ending(entry, ending, now))
        result.events.append(attempt_ended(entry, ending))
        if entry.name == "prepare" and ending.outcome is Outcome.SUCCEEDED and ending.report:
            result.status = result.status.model_copy(update={"digests": ending.report.digests})
        return
    result.look_again_by(ending.until if isinstance(ending, Settling) else now + RECHECK_RUNNING)
    entry = follow_queue(entry, gang, now)
    if was_running and entry.state is PhaseState.QUEUED:
        result.events.append(Event("Preempted", f"{entry.name}, attempt {entry.attempts}: {PREEMPTED}", warning=True))
    if gang.exists and sum(pod.running or pod.exit is not None for pod in gang.pods) >= gang.nodes:
        entry = entry.model_copy(update={"state": PhaseState.RUNNING})
    if entry.name in TRAINING_PHASES:
        result.ask_progress_of = next((pod for pod in gang.pods if pod.rank == 0 and pod.running and pod.ip), None)
    if (progress := observed.progress) and (progress.phase, progress.key) == (entry.name, entry.key):
        entry = entry.model_copy(
            update={"step": progress.step, "total_steps": progress.total_steps, "metrics": progress.metrics}
        )
    result.put(entry)


def _accept_spec(result: Plan, resource: Resource, observed: Observed, now: datetime) -> Job:
    if resource.job is None:
        raise InvalidSpec(resource.problem)
    spec = resource.job.spec
    if observed.claim:
        try:
            check_claim(resource.job, observed.claim)
        except InvalidSpec:
            # The cure may be a new claim of the same name, which is no edit.
            result.look_again_by(now + RECHECK_RUNNING)
            raise
    edited = apply_edits(result.status, resource.job, resource.generation, observed.claim)
    if observed.refusal and _current_phase(edited):
        # The cure may be a change to an admission policy.
        result.look_again_by(now + RECHECK_RUNNING)
        raise InvalidSpec(observed.refusal)
    result.events += edits_applied(result.status, edited)
    result.status = edited
    for entry in edited.phases:
        result.put(retry_if_given_longer(limit_restarts(entry, spec.max_restarts), spec))
    return resource.job


def _follow_suspension(result: Plan, spec: Spec) -> None:
    """A suspended phase has no attempt, so its Job is deleted, which tells its pods to save a checkpoint."""
    for entry in result.status.phases:
        if spec.suspend and entry.state.has_attempt:
            result.put(entry.model_copy(update={"state": PhaseState.SUSPENDED}))
        elif not spec.suspend and entry.state is PhaseState.SUSPENDED:
            result.put(entry.model_copy(update={"state": PhaseState.PENDING}))


def _limit_starts(result: Plan, job: Job, observed: Observed, now: datetime) -> None:
    for entry in result.status.phases:
        if entry.state is not PhaseState.STARTING or not (deadline := start_deadline(entry, job.spec)):
            continue
        if now < deadline:
            result.look_again_by(deadline)
            continue
        hold_up = diagnose(entry.name, since_admission(_gang(job.name, entry, observed)), observed)
        ending = start_timed_out(entry, job.spec, hold_up.message if hold_up else "")
        result.put(record_ending(entry, ending, deadline))
        result.events.append(attempt_ended(entry, ending))


def _advance(
    result: Plan, job: Job, uid: str, observed: Observed, settings: OperatorSettings, now: datetime
) -> Summary:
    entry = _current_phase(result.status)
    if entry is None:
        return _success(result.status, job.spec)
    if entry.state is PhaseState.FAILED:
        return _failure(entry, job.spec.max_restarts)
    if observed.claim is None and storage(job.spec).size:
        return _create_claim(result, entry, job, observed, now)
    if job.spec.suspend:
        return _suspension(result, entry, observed, now)
    starts_now = not entry.state.has_attempt
    if starts_now:
        reuse = plan_reuse(job.name, claim_name(job), entry, observed.sources)
        if wait := _reason_to_wait(result, entry, job, reuse, observed, now):
            return wait
        entry = _start_attempt(result, entry, job, reuse, observed, now)

    if not observed.has_service:
        result.create.append(build_service(job, uid))
    gang = _gang(job.name, entry, observed)
    if not gang.exists:
        pinned = settings.model_copy(update={"trainer_image": result.status.pinned_image or settings.trainer_image})
        digests = {} if entry.name == "prepare" else result.status.digests
        launch = Launch(entry.name, entry.key or "", entry.attempts, digests, reuse_only=entry.reuse == "Taken")
        manifest = build_attempt(job, launch, pinned, uid)
        result.create.append(manifest)
        if starts_now:
            sized_as = sizing_phase(launch.phase, launch.reuse_only)
            asked = job.spec.compute_for(sized_as).pod_template
            overruled = overruled_fields(asked, manifest["spec"]["template"], template_field(job.spec, sized_as))
            result.events += attempt_started(entry, manifest["metadata"]["name"], job.spec, overruled)
    if entry.state is PhaseState.RUNNING:
        return Summary("Running", "Running", f"Running {entry.name}", running_phase=entry.name)
    if entry.state is PhaseState.QUEUED and not observed.create_error:
        waiting = waiting_in_queue(entry.name, queue_of(job, sizing_phase(entry.name, entry.reuse == "Taken")))
        return Summary("Pending", waiting.cause, waiting.message)
    return _held_up(result, entry, gang, observed) or Summary("Pending", "Starting", f"Starting {entry.name}")


def _success(status: Status, spec: Spec) -> Summary:
    done = {entry.name: entry for entry in status.phases if entry.state is PhaseState.SUCCEEDED}
    sentences = [f"The model is in {done[spec.trained[-1]].output}/model"]
    if "export" in done:
        sentences.append(done["export"].message)
    with suppress(KeyError, ArithmeticError, ValueError):  # no evaluate, or a pod that reported other figures
        sentences.append(str(Verdict.of(done["evaluate"].metrics)))
    return Summary("Succeeded", Outcome.SUCCEEDED, ". ".join(filter(None, sentences)))


def _held_up(result: Plan, entry: PhaseStatus, gang: Gang, observed: Observed) -> Summary | None:
    if hold_up := diagnose(entry.name, since_admission(gang), observed):
        return Summary("Pending", hold_up.cause, steadied(hold_up, result.status).message)
    return None


def _create_claim(result: Plan, entry: PhaseStatus, job: Job, observed: Observed, now: datetime) -> Summary:
    """Also for a suspended job, so that data can be copied in first."""
    result.create.append(build_claim(job))
    result.look_again_by(now)
    creating = Summary("Pending", "CreatingClaim", f"Creating the claim {claim_name(job)}")
    return _held_up(result, entry, Gang(), observed) or creating


def _suspension(result: Plan, entry: PhaseStatus, observed: Observed, now: datetime) -> Summary:
    if any(pod.alive(now) for gang in observed.gangs.values() for pod in gang.pods):
        result.look_again_by(now + RECHECK_SOON)
        return Summary("Pending", "Suspending", "Suspending: waiting for the pods to save a checkpoint and stop")
    return Summary("Suspended", "Suspended", f"Set spec.suspend to false to go on with {entry.name}")


def _current_phase(status: Status) -> PhaseStatus | None:
    """prepare first. After it, a phase that is under way ends before an earlier, edited one starts."""
    left = [entry for entry in status.phases if entry.state not in (PhaseState.SUCCEEDED, PhaseState.SKIPPED)]
    urgent = [entry for entry in left if entry.name == "prepare" or entry.state.has_attempt]
    return next(iter(urgent or left), None)


def _failure(entry: PhaseStatus, max_restarts: int) -> Summary:
    outcome = entry.outcome or Outcome.CRASHED
    if not outcome.retryable:
        return Summary("Failed", outcome, entry.message)
    crashes = "once" if entry.crashes == 1 else f"{entry.crashes} times with no new checkpoint"
    message = f"{entry.name} crashed {crashes}, and spec.maxRestarts is {max_restarts}. Last: {entry.message}"
    return Summary("Failed", outcome, message)


def _reason_to_wait(
    result: Plan, entry: PhaseStatus, job: Job, reuse: Reuse, observed: Observed, now: datetime
) -> Summary | None:
    if (due := restart_due(entry)) and now < due:
        result.look_again_by(due)
        return Summary("Pending", "Restarting", f"Restarting {entry.name} at {due:%H:%M:%S} UTC: {entry.message}")
    if observed.claim is None:
        result.look_again_by(now + RECHECK_SOON)
        message = f"spec.storage.claimName: there is no claim {claim_name(job)} in this namespace; waiting for it"
        return Summary("Pending", Cause.CLAIM_MISSING, message)
    if reuse is Reuse.WAIT:
        result.look_again_by(now + RECHECK_RUNNING)
        source = observed.sources[0]
        remark = ", which is suspended," if source.status.phase == "Suspended" else ""
        return Summary("Pending", "WaitingForSource", f"Waiting for {source.name}{remark} to finish {entry.name}")
    active = _active_jobs(job.name, result.status)
    if active and "ReadWriteMany" not in observed.claim.access_modes:
        return Summary(
            "Pending", "VolumeBusy", f"{entry.name} waits for the running phase: the claim is not ReadWriteMany"
        )
    earlier = [pod for name, gang in observed.gangs.items() if name not in active for pod in gang.pods]
    if any(pod.alive(now) for pod in (*earlier, *observed.strangers)):
        result.look_again_by(now + RECHECK_SOON)
        return Summary("Pending", "Stopping", f"Waiting for earlier pods to stop before starting {entry.name}")
    return None


def _start_attempt(
    result: Plan,
    entry: PhaseStatus,
    job: Job,
    reuse: Reuse,
    observed: Observed,
    now: datetime,
) -> PhaseStatus:
    queue = queue_of(job, sizing_phase(entry.name, reuse is Reuse.TAKE))
    free = (n for n in count(entry.attempts + 1) if attempt_name(job.name, entry.name, n) not in observed.taken_names)
    entry = entry.model_copy(
        update={
            "state": PhaseState.QUEUED if queue else PhaseState.STARTING,
            "attempts": next(free),
            "shape": shape(job, entry.name),
            "output": str(RunFolder(Path(CLUSTER_RUNS_ROOT, job.name)).phase(entry.name, entry.key or "").path),
            "reuse": "Taken" if reuse is Reuse.TAKE else "Missing" if entry.reuse == "Missing" else None,
            "step": entry.checkpoint_step,
            "metrics": {},
            "started_at": entry.started_at or now,
            "attempt_started_at": now,
            "ended_at": None,
        }
    )
    result.put(entry)
    result.look_again_by(now + min(RECHECK_RUNNING, timedelta(seconds=job.spec.start_timeout_seconds)))
    return entry


def _unwanted_jobs(name: str, status: Status, observed: Observed, expired: bool) -> list[str]:
    """All but those under way and, until the TTL, each phase's last two that ended by themselves, for their logs."""
    ages = () if expired else (0, 1)
    recent = {attempt_name(name, entry.name, entry.attempts - age) for entry in status.phases for age in ages}
    active = _active_jobs(name, status)
    return [
        job_name
        for job_name, gang in observed.gangs.items()
        if gang.exists and not gang.deleting and job_name not in active and not (gang.finished and job_name in recent)
    ]
