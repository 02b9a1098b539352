"""Converts the API server's objects into the records that `plan` reads. It makes no requests."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from pydantic import ValidationError

from rlhf_api.manifest import parse_job
from rlhf_api.metrics import Progress
from rlhf_api.outcomes import InvalidSpec
from rlhf_api.redaction import Redactor
from rlhf_api.renames import renamed_keywords
from rlhf_api.spec import Job
from rlhf_api.status import Status
from rlhf_operator import names
from rlhf_operator._moved import renamed_fields
from rlhf_operator.defaults import literal_variables, with_defaults
from rlhf_operator.manifests.objects import render_objects
from rlhf_operator.observe.controls import Controls
from rlhf_operator.observe.pod_state import PodState, Symptom, merge_pod_states, read_pod
from rlhf_operator.settings import OperatorSettings

Object = Mapping[str, Any]


@dataclass(frozen=True)
class Resource:
    """An RLHFJob as the API server stores it. Its spec may be invalid."""

    name: str
    uid: str
    generation: int
    status: Status
    redact: Redactor
    job: Job | None = None  # with the chart's defaults filled in; None if the spec is invalid
    problem: str = ""  # why the spec is invalid
    controls_of_invalid_spec: Controls = field(default_factory=Controls.read_leniently)

    @property
    def controls(self) -> Controls:
        return Controls.of(self.job.spec) if self.job else self.controls_of_invalid_spec

    @property
    def reuse_from(self) -> str | None:
        return self.job.spec.reuse_from if self.job else None


@dataclass(frozen=True)
class Gang:
    """The Kubernetes Job and the pods of one attempt. Either may be missing."""

    uid: str = ""
    nodes: int = 0
    exists: bool = False  # whether the Job exists
    deleting: bool = False
    finished: bool = False
    evicted: bool = False
    suspended: bool = False
    admitted_at: datetime | None = None  # when the Job was last resumed, as Kueue does to admit it
    pods: tuple[PodState, ...] = ()
    vanished: tuple[PodState, ...] = ()  # pods that have been deleted, as the watch last saw them


@dataclass(frozen=True)
class Claim:
    access_modes: tuple[str, ...]
    size: str = "0"
    storage_class: str | None = None
    uid: str | None = None


@renamed_fields(strangers="orphaned_pods")
@dataclass(frozen=True)
class Observed:
    """Everything besides the RLHFJob itself that one reconcile has read."""

    gangs: Mapping[str, Gang] = field(default_factory=dict)  # by Job name
    orphaned_pods: tuple[PodState, ...] = ()  # of a deleted RLHFJob of the same name; they write to the same folder
    taken_names: frozenset[str] = frozenset()  # the Job names in use, also by a deleted RLHFJob
    has_service: bool = False
    claim: Claim | None = None  # None if the claim does not exist
    warnings: Mapping[str, tuple[Symptom, ...]] = field(default_factory=dict)  # by the UID of a Job or pod
    refusal: str = ""  # the API server's error, if it rejected a dry run of this spec's Jobs
    create_error: str = ""  # why the last try at creating an object failed
    progress: Progress | None = None
    sources: tuple[Resource, ...] = ()  # the job that spec.reuseFrom names, then that job's source, and so on


def read_resource(stored: Object, settings: OperatorSettings) -> Resource:
    """Parses a stored RLHFJob. An invalid spec raises no error: it gives a Resource with `problem` and no `job`."""
    metadata = stored["metadata"]
    try:
        status = Status.model_validate(stored.get("status", {}))
    except ValidationError:
        # Discarding an unreadable status is safe, because each phase finds its result or checkpoint on the volume.
        status = Status()
    redact = Redactor(literal_variables(stored.get("spec")))
    resource = Resource(metadata["name"], metadata["uid"], metadata["generation"], status, redact)
    defaults = settings.job_defaults if status.pinned_defaults is None else status.pinned_defaults
    try:
        job = parse_job(with_defaults(stored, defaults))
        render_objects(job, settings)
    except InvalidSpec as error:
        controls = Controls.read_leniently(stored.get("spec"), defaults)
        return replace(resource, problem=str(error), controls_of_invalid_spec=controls)
    return replace(resource, job=job)


def read_claim(claim: Object) -> Claim:
    spec = claim["spec"]
    size = spec["resources"]["requests"]["storage"]
    return Claim(tuple(spec["accessModes"]), size, spec.get("storageClassName"), claim["metadata"]["uid"])


@renamed_keywords(sighted="terminated")
def observe_children(
    uid: str, jobs: Iterable[Object], pods: Iterable[Object], terminated: Iterable[PodState]
) -> Observed:
    """Groups Jobs and pods into gangs. `terminated` adds what the watch saw of pods that have ended or been deleted."""
    jobs, present = list(jobs), [read_pod(pod) for pod in pods]
    gangs = {job["metadata"]["name"]: _read_job(job) for job in jobs if _owned_by(job, uid)}
    noted = {pod.uid: pod for pod in terminated if pod.owner_uid == uid}
    for pod in sorted((pod for pod in present if pod.owner_uid == uid), key=lambda pod: pod.rank):
        if earlier := noted.pop(pod.uid, None):
            pod = merge_pod_states(earlier, pod)
        gang = gangs.get(pod.job_name, Gang())
        gangs[pod.job_name] = replace(gang, pods=(*gang.pods, pod))
    for pod in noted.values():
        gang = gangs.get(pod.job_name, Gang())
        gangs[pod.job_name] = replace(gang, vanished=(*gang.vanished, pod))
    return Observed(
        gangs=gangs,
        orphaned_pods=tuple(pod for pod in present if pod.owner_uid != uid),
        taken_names=frozenset(job["metadata"]["name"] for job in jobs) | {pod.job_name for pod in present},
    )


def has_service(name: str, services: Iterable[Object]) -> bool:
    return any(service["metadata"]["name"] == names.service_name(name) for service in services)


def _owned_by(child: Object, uid: str) -> bool:
    return any(owner["uid"] == uid for owner in child["metadata"].get("ownerReferences", []))


def _read_job(job: Object) -> Gang:
    conditions = job.get("status", {}).get("conditions", [])
    holding = [condition for condition in conditions if condition["status"] == "True"]
    suspension = next((condition for condition in conditions if condition["type"] == "Suspended"), None)
    resumed = suspension["lastTransitionTime"] if suspension and suspension["status"] == "False" else None
    return Gang(
        uid=job["metadata"]["uid"],
        nodes=job["spec"]["completions"],
        exists=True,
        deleting="deletionTimestamp" in job["metadata"],
        finished=any(condition["type"] in ("Complete", "Failed") for condition in holding),
        # The Job's podFailurePolicy matches only disruptions, and this condition remains after the pod is gone.
        evicted=any(condition.get("reason") == "PodFailurePolicy" for condition in holding),
        # Until the Job controller marks the Job as resumed, its preempted pods cannot be told from its new pods.
        suspended=job["spec"].get("suspend", False) or suspension in holding,
        admitted_at=datetime.fromisoformat(resumed) if resumed else None,
    )
