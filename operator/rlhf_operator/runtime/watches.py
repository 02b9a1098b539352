"""Watches the cluster with kopf. The handlers only cache terminated pods and Warning Events, and enqueue the job."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any

import aiohttp
import kopf

from rlhf_api.renames import renamed_keywords
from rlhf_api.spec import GROUP, PLURAL, VERSION
from rlhf_operator import names
from rlhf_operator.names import JobRef
from rlhf_operator.observe.pod_state import read_pod
from rlhf_operator.observe.terminated_pods import TerminatedPods
from rlhf_operator.observe.warning_events import FIELD_SELECTOR, WarningEvents
from rlhf_operator.runtime.cluster import ApiError, Cluster
from rlhf_operator.runtime.workqueue import WorkQueue

_PODS, _JOBS, _SERVICES = ("", "v1", "pods"), ("batch", "v1", "jobs"), ("", "v1", "services")
_EVENTS = ("", "v1", "events")
SWEEP_SECONDS = 60

logger = logging.getLogger(__name__)


def kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    # Scanning would need the right to list CRDs and namespaces.
    settings.scanning.disabled = True
    # These timeouts reconnect a watch whose connection has died without an error.
    settings.watching.connect_timeout = 10
    settings.watching.server_timeout = 30
    settings.watching.client_timeout = 40
    for kind in (_PODS, _JOBS, _SERVICES):
        settings.watching.label_selectors[kind] = f"{names.MANAGED_BY_LABEL}={names.MANAGER},{names.JOB_LABEL}"
    settings.watching.field_selectors[_EVENTS] = FIELD_SELECTOR
    return settings


@renamed_keywords(sightings="terminated_pods", complaints="warning_events")
def kopf_registry(
    queue: WorkQueue, terminated_pods: TerminatedPods, warning_events: WarningEvents
) -> kopf.OperatorRegistry:
    """Returns the handlers. All are `on.event`, because kopf's other kinds write annotations or finalizers."""
    registry = kopf.OperatorRegistry()
    known: set[JobRef] = set()
    sources: dict[JobRef, JobRef] = {}  # for each job with spec.reuseFrom, the job that it may be waiting for

    @kopf.on.login(registry=registry)
    def log_in(**arguments: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_with_service_account(**arguments) or kopf.login_via_client(**arguments)

    @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)
    async def job_changed(event: kopf.RawEvent, **_: Any) -> None:
        metadata = event["object"]["metadata"]
        changed = JobRef(metadata["namespace"], metadata["name"])
        (known.discard if event["type"] == "DELETED" else known.add)(changed)
        sources.pop(changed, None)
        if event["type"] != "DELETED" and (name := event["object"].get("spec", {}).get("reuseFrom")):
            sources[changed] = JobRef(changed.namespace, name)
        for job in (changed, *(job for job, source in sources.items() if source == changed)):
            queue.add(job)

    @kopf.on.event(*_JOBS, registry=registry, id="job")
    @kopf.on.event(*_SERVICES, registry=registry, id="service")
    async def child_changed(event: kopf.RawEvent, **_: Any) -> None:
        if owner := _owner(event):
            queue.add(owner)

    @kopf.on.event(*_PODS, registry=registry)
    async def pod_changed(event: kopf.RawEvent, **_: Any) -> None:
        if owner := _owner(event):
            terminated_pods.note(owner, read_pod(event["object"]), in_order=event["type"] is not None)
            queue.add(owner)

    @kopf.on.event(*_EVENTS, registry=registry)
    async def warned(event: kopf.RawEvent, **_: Any) -> None:
        if event["type"] != "DELETED" and (job := warning_events.note(event["object"])) and job in known:
            queue.add(job)

    return registry


async def notice_deletions(
    cluster: Cluster, namespaces: Sequence[str], shown: Callable[[], set[JobRef]], queue: WorkQueue
) -> None:
    """Periodically enqueues known jobs that have been deleted. A watch misses deletions while it is disconnected."""
    while True:
        await asyncio.sleep(SWEEP_SECONDS)
        try:
            for job in shown() - await cluster.job_refs(namespaces):
                queue.add(job)
        except (ApiError, aiohttp.ClientError, TimeoutError) as error:
            logger.warning("RLHFJobs cannot be listed: %s", str(error) or "timed out")


def _owner(event: kopf.RawEvent) -> JobRef | None:
    metadata = event["object"]["metadata"]
    name = metadata.get("labels", {}).get(names.JOB_LABEL)
    return JobRef(metadata["namespace"], name) if name else None
