import pytest

from objects import NOW, UID, at, ended, indexed_job, pod, report
from rlhf_operator.names import JobRef
from rlhf_operator.observe.observed import Gang, observe_children
from rlhf_operator.observe.pod_state import read_pod
from rlhf_operator.observe.terminated_pods import TerminatedPods
from rlhf_operator.plan.endings import Settling, find_ending

REF = JobRef("team", "demo")
EVICTED = [{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]
CRASH, STOP, SUCCESS = report("Crashed", message="boom"), report("Interrupted"), report("Succeeded")
BAD_INIT = [{"name": "fetch", "state": {"terminated": {"exitCode": 7, "finishedAt": NOW.isoformat()}}}]


def ending(pods, condition="Failed", reason="", now=NOW, terminated=()):
    gangs = observe_children(UID, [indexed_job(condition=condition, reason=reason)], pods, terminated).gangs
    return find_ending(gangs["demo-sft-1"], "key", was_running=True, now=now)


@pytest.mark.parametrize(
    ("pods", "outcome", "text"),
    [
        pytest.param([ended(0, 0, SUCCESS), ended(1, 1, CRASH)], "Succeeded", "", id="node 0's success is final"),
        pytest.param([ended(0, 1, CRASH), ended(1, 0, SUCCESS)], "Crashed", "boom", id="a follower's is not"),
        pytest.param([ended(0, 0)], "Crashed", "reported no outcome", id="exit 0 alone is no success"),
        pytest.param([ended(0, 0, report("Succeeded", key="old"))], "Crashed", "no outcome", id="nor another key's"),
        pytest.param([ended(0, 0, "[1]")], "Crashed", "no outcome", id="nor a message that is no report"),
        pytest.param(
            [ended(0, 1, CRASH, conditions=EVICTED), ended(1, 3, report("Diverged", message="KL"), after=5)],
            "Diverged",
            "KL",
            id="a permanent cause outranks an eviction and an earlier crash",
        ),
        pytest.param(
            [ended(0, 1, CRASH), ended(1, 143, STOP, conditions=EVICTED, after=5)],
            "Interrupted",
            "demo-sft-1-1 was evicted (PreemptionByScheduler)",
            id="an eviction outranks a crash",
        ),
        pytest.param([ended(0, 143, STOP), ended(1, 1, CRASH, after=5)], "Crashed", "1-1: boom", id="crash > SIGTERM"),
        pytest.param([ended(0, 1, CRASH, after=5), ended(1, 1, CRASH)], "Crashed", "1-1: boom", id="the first crash"),
        pytest.param(
            [ended(0, 1, report("Crashed", lostPeer=True)), ended(1, 1, CRASH, after=5)],
            "Crashed",
            "1-1: boom",
            id="but not one that only lost its peer",
        ),
        *(
            pytest.param([ended(0, 1, message)], "Crashed", "no outcome", id=f"a report with {flaw}")
            for flaw, message in {
                "a step that the status cannot hold": report("Succeeded", steps=10**30),
                "deep nesting": "[" * 4096,
                "metrics that are no mapping": report("Succeeded", metrics=[1]),
            }.items()
        ),
        pytest.param([ended(0, 1, CRASH), ended(1, 137, why="OOMKilled")], "OutOfMemory", "limits.memory", id="OOM"),
        pytest.param([ended(0, 137, why="OOMKilled")], "OutOfMemory", "compute.zeroStage: 3", id="OOM names fields"),
        pytest.param([ended(0, 1, CRASH), ended(1, 1, report("Hung"))], "Hung", "1-1", id="a hang explains a crash"),
        pytest.param([ended(0, 1, CRASH), ended(1, 255, why="Unknown")], "Interrupted", "its node", id="a reboot"),
        pytest.param([ended(0, 1, report("Crashed", message="\ud800"))], "Crashed", r"\ud800", id="half a character"),
        pytest.param([ended(0, 137)], "Crashed", "code 137", id="a kill from nowhere"),
        pytest.param([ended(0, 137, delete_by=0)], "Interrupted", "told to stop", id="a kill after the grace period"),
        pytest.param(
            [pod(phase="Failed", containerStatuses=[], initContainerStatuses=BAD_INIT)],
            "Crashed",
            "container fetch exited with code 7",
            id="an init container",
        ),
        pytest.param([pod(phase="Failed", reason="OutOfcpu")], "Interrupted", "OutOfcpu", id="a node's refusal"),
        pytest.param(
            [pod(phase="Failed", reason="Evicted", message="emptyDir is full")],
            "Crashed",
            "emptyDir is full",
            id="an eviction that is the pod's own fault",
        ),
        pytest.param(
            [
                pod(
                    phase="Failed",
                    reason="Evicted",
                    message="The node was low on resource: memory.",
                    conditions=EVICTED,
                )
            ],
            "OutOfMemory",
            "compute.microBatchTokens",
            id="outgrowing the node is no free eviction",
        ),
        pytest.param([], "Interrupted", "removed", id="pods gone unseen"),
    ],
)
def test_causes_rank(pods, outcome, text):
    found = ending(pods)
    assert found.outcome == outcome
    assert text in found.message


def test_a_crash_waits_a_while_for_its_peers():
    pods = [pod(0), ended(1, 1, CRASH)]
    assert ending(pods, condition=None, now=at(89)) == Settling(until=at(90))
    assert ending(pods, condition=None, now=at(90)).outcome == "Crashed"


def test_node_0_may_take_any_time_to_save_after_its_followers_have_ended():
    assert ending([pod(0), ended(1, 0, SUCCESS)], condition=None, now=at(3600)) is None


def test_a_lost_node_explains_its_peers_crash():
    pods = [ended(0, 1, CRASH), pod(1, delete_by=32)]
    assert isinstance(ending(pods, condition="FailureTarget", now=at(46)), Settling)
    assert "stopped answering" in ending(pods, condition="FailureTarget", now=at(47)).message


@pytest.mark.parametrize(
    ("reason", "containers_ready", "lost"),
    [
        pytest.param({}, "True", True, id="marked by the node controller"),
        pytest.param({"reason": "ContainersNotReady"}, "False", False, id="a failing probe"),
        pytest.param({"reason": "ReadinessGatesNotReady"}, "True", False, id="a readiness gate"),
    ],
)
def test_a_silent_node_is_noticed_without_waiting_for_its_pods_to_be_evicted(reason, containers_ready, lost):
    conditions = [
        {"type": "Ready", "status": "False"} | reason,
        {"type": "ContainersReady", "status": containers_ready},
    ]
    found = ending([pod(0), pod(1, conditions=conditions)], condition=None)
    assert (found and found.message) == ("the node of pod demo-sft-1-1 stopped answering" if lost else None)


def test_prepare_is_pointed_to_its_own_memory_limit():
    killed = ended(0, 137, why="OOMKilled")
    killed["metadata"]["labels"]["rlhf.dev/phase"] = "prepare"
    assert ending([killed]).message.endswith("Raise prepare.compute.resources.limits.memory, and the request.")


def test_the_job_remembers_an_eviction_whose_pod_is_gone():
    assert ending([ended(0, 1, CRASH)], reason="PodFailurePolicy").outcome == "Interrupted"


def test_a_missing_job_is_an_interruption_only_once_it_has_run():
    assert find_ending(Gang(), "key", was_running=False, now=NOW) is None
    assert find_ending(Gang(), "key", was_running=True, now=NOW).message == "its Job was deleted"


def test_metrics_that_json_cannot_hold_do_not_cost_the_outcome():
    message = report("Succeeded", metrics={"loss": None, "kl": float("nan"), "reward": 1})
    assert ending([ended(0, 0, message)]).report.metrics == {"reward": 1.0}


@pytest.mark.parametrize(
    ("events", "in_order", "outcome"),
    [
        pytest.param([pod(1, delete_by=30), ended(0, 1, CRASH)], True, "Interrupted", id="deleted, then a crash"),
        pytest.param([ended(0, 1, CRASH), pod(1, delete_by=30)], True, "Crashed", id="a crash, then deleted"),
        pytest.param([pod(1, delete_by=30), ended(0, 1, CRASH)], False, "Crashed", id="a list has no order"),
        pytest.param([pod(1, conditions=EVICTED), ended(1, 143)], False, "Interrupted", id="an eviction is kept"),
    ],
)
def test_a_remembered_pod_explains_an_ending_after_it_is_gone(events, in_order, outcome):
    remembered = TerminatedPods()
    for event in events:
        remembered.note(REF, read_pod(event), in_order=in_order)
    assert ending([ended(0, 1, CRASH)], terminated=remembered.of(REF)).outcome == outcome
    remembered.keep_only(REF, {"demo-sft-2"})
    assert remembered.of(REF) == []


EVICTED_FOR_MEMORY = pod(phase="Failed", reason="Evicted", message="The node was low on resource: memory.")


@pytest.mark.parametrize("still_listed", [True, False])
@pytest.mark.parametrize(
    ("first", "second", "outcome"),
    [
        pytest.param(ended(0, 0, SUCCESS), ended(0, 137, why="ContainerStatusUnknown"), "Succeeded", id="exit erased"),
        pytest.param(ended(0, 0, SUCCESS), pod(phase="Failed"), "Succeeded", id="failed for no reason afterwards"),
        pytest.param(pod(phase="Failed"), ended(0, 3, report("Diverged")), "Diverged", id="the report arrives late"),
        pytest.param(ended(0, 143, STOP), EVICTED_FOR_MEMORY, "OutOfMemory", id="the pod's reason arrives late"),
        pytest.param(EVICTED_FOR_MEMORY, ended(0, 143, STOP), "OutOfMemory", id="the states arrive out of order"),
    ],
)
def test_two_states_of_a_pod_give_the_same_ending_whether_or_not_it_is_still_listed(
    first, second, outcome, still_listed
):
    remembered = TerminatedPods()
    for state in (first, second):
        remembered.note(REF, read_pod(state), in_order=True)
    assert ending([second] if still_listed else [], terminated=remembered.of(REF)).outcome == outcome


def test_children_are_matched_by_uid_not_by_name():
    observed = observe_children(UID, [indexed_job(owner="earlier")], [pod(owner="earlier")], [])
    assert not observed.gangs
    assert [orphan.name for orphan in observed.orphaned_pods] == ["demo-sft-1-0"]
