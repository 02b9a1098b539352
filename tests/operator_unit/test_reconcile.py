"""How the reconciler handles the API server's answers to a create request."""

import asyncio
from dataclasses import replace

import pytest

from objects import indexed_job, manifest
from rlhf_operator.names import JobRef
from rlhf_operator.observe.observed import Observed
from rlhf_operator.observe.terminated_pods import TerminatedPods
from rlhf_operator.observe.warning_events import WarningEvents
from rlhf_operator.reconcile import Reconciler
from rlhf_operator.runtime.cluster import ApiError
from rlhf_operator.runtime.progress import ProgressPoller
from rlhf_operator.runtime.telemetry import Telemetry
from rlhf_operator.settings import OperatorSettings

each_created_kind = pytest.mark.parametrize("kind", ["PersistentVolumeClaim", "Service", "Job"])


class FakeCluster:
    """Answers requests to create a `kind` with the error `status`. With `race`, the object exists afterwards."""

    def __init__(self, kind, status, race=False):
        self.kind, self.status, self.race = kind, status, race
        self.objects, self.warnings = {"RLHFJob": manifest(storage={"size": "1Gi"})}, []

    async def get(self, kind, *_):
        return self.objects.get(kind)

    async def children(self, kind, _, fresh):
        return [self.objects[kind]] if kind in self.objects else []

    async def write_status(self, stored, status):
        stored["status"] = status
        return True

    async def create(self, item, dry_run=False):
        kind, name = item["kind"], item["metadata"].get("name")
        if kind == "Event" and item["type"] == "Warning":
            self.warnings.append(item["reason"])
        if dry_run or kind == "Event":
            return
        if kind != self.kind or self.race:
            self.objects[kind] = indexed_job(name, nodes=1) if kind == "Job" else item
            self.objects[kind]["metadata"] |= {"namespace": "team", "uid": name}
        if kind == self.kind:
            raise ApiError(self.status, f"{name} was answered with {self.status}")


def settle(cluster):
    """Reconciles for as long as the reconciler asks for another reconcile at once, and returns the job's status."""
    poller = ProgressPoller(None, 1, None)
    reconcile = Reconciler(cluster, OperatorSettings(), TerminatedPods(), WarningEvents(), poller, Telemetry())
    assert any(asyncio.run(reconcile(JobRef("team", "demo"))) for _ in range(6)), "it never stops reconciling"
    return cluster.objects["RLHFJob"]["status"]


@each_created_kind
def test_losing_a_race_to_create_an_object_is_no_warning(kind):
    cluster = FakeCluster(kind, 409, race=True)
    assert (settle(cluster)["reason"], cluster.warnings) == ("Starting", [])
    assert {"PersistentVolumeClaim", "Service", "Job"} <= set(cluster.objects)


@each_created_kind
@pytest.mark.parametrize("status", [409, 403], ids=["another object has the name", "forbidden"])
def test_a_refusal_that_lasts_is_reported(kind, status):
    cluster = FakeCluster(kind, status)
    assert settle(cluster)["message"].endswith(f"was answered with {status}")
    assert (cluster.warnings, "Job" in cluster.objects) == (["Refused"], False)


def test_renamed_fields_keep_their_released_names():
    reconcile = Reconciler(None, None, sightings="pods", complaints="events", poller=None, telemetry=None)
    assert (reconcile.terminated_pods, reconcile.complaints) == ("pods", "events")
    reconcile.sightings = "other pods"
    assert reconcile.terminated_pods == "other pods"
    assert replace(Observed(strangers=("a",)), strangers=("b",)).orphaned_pods == ("b",)
