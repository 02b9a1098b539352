"""An invalid spec starts nothing, but the fields that release a job's pods still work."""

import pytest

from objects import at, ended, pod, report
from rlhf_operator.observe.observed import Claim
from rlhf_operator.settings import OperatorSettings
from world import World, half_started, in_sft


def make_invalid(world, how):
    if how == "a misspelt field":
        world.stored["spec"]["sead"] = 1
    elif how == "a podTemplate that cannot be merged":
        world.stored["spec"]["ppo"] = {"compute": {"podTemplate": {"spec": {"containers": "trainer"}}}}
    elif how == "an unsuitable claim":
        world.facts["claim"] = Claim(("ReadOnlyMany",))
    elif how == "a refused dry run":
        world.facts["refusal"] = "denied"
    else:
        world.stored["status"]["digests"] = {}
    assert world.edit().status.reason == "InvalidSpec"
    return world


each_kind_of_invalid = pytest.mark.parametrize(
    "how",
    [
        "a misspelt field",
        "a podTemplate that cannot be merged",
        "an unsuitable claim",
        "a refused dry run",
        "a missing digest",
    ],
)


@each_kind_of_invalid
def test_suspend_stops_the_running_gang(how):
    world = make_invalid(in_sft(), how)
    assert world.plan.delete_jobs == []
    assert (world.edit(suspend=True).plan.delete_jobs, world.entry("sft").state) == (["demo-sft-1"], "Suspended")
    assert (world.status.phase, world.status.reason) == ("Failed", "InvalidSpec")


@each_kind_of_invalid
def test_the_start_timeout_stops_a_half_scheduled_gang(how):
    world = make_invalid(half_started(), how).wait(29)
    assert (world.plan.delete_jobs, world.plan.look_again_at) == ([], at(30))
    assert (world.wait(1).plan.delete_jobs, world.reasons()) == (["demo-sft-1"], ["StartTimeout"])


@each_kind_of_invalid
def test_the_ttl_removes_finished_jobs_and_spares_the_running_one(how):
    world = make_invalid(in_sft(ttlSecondsAfterFinished=60), how)
    assert set(world.wait(59).jobs) == {"demo-prepare-1", "demo-sft-1"}
    assert set(world.wait(1).jobs) == {"demo-sft-1"}


def test_a_job_that_is_resumed_while_invalid_waits_for_the_fix_and_keeps_its_checkpoint():
    world = in_sft().edit(sead=1, suspend=True)
    key = world.entry("sft").key
    world.pods["demo-sft-1"] = [ended(0, 143, report("Interrupted", key, steps=7))]
    world.look().edit(suspend=False).wait(10**5)
    assert (world.entry("sft").state, world.created[-1]) == ("Pending", "demo-sft-1")

    del world.stored["spec"]["sead"]
    assert (world.edit().created[-1], world.new_request()["key"], world.entry("sft").step) == ("demo-sft-2", key, 7)


def test_suspend_takes_a_job_out_of_its_queue():
    world = World(compute={"queue": "research"}).look().end("prepare")
    assert world.edit(sead=1, suspend=True).plan.delete_jobs == ["demo-sft-1"]


@pytest.mark.parametrize(
    ("written", "defaults", "seconds"),
    [
        pytest.param(50, {"startTimeoutSeconds": 40}, 50, id="the job's own value"),
        pytest.param(None, {"startTimeoutSeconds": 40}, 40, id="the chart's default"),
        pytest.param(0, {"startTimeoutSeconds": 40}, 40, id="out of range"),
        pytest.param(10**30, {}, 1800, id="too large for a date"),
        pytest.param("50", {}, 1800, id="text"),
        pytest.param(True, {}, 1800, id="a boolean"),
    ],
)
def test_which_start_timeout_an_invalid_spec_gets(written, defaults, seconds):
    world = World()
    world.settings = OperatorSettings(job_defaults=defaults)
    world.look().pods["demo-prepare-1"] = [pod(job_name="demo-prepare-1", phase="Pending", containerStatuses=[])]
    assert not world.edit(sead=1, startTimeoutSeconds=written).wait(seconds - 1).plan.delete_jobs
    assert world.wait(1).plan.delete_jobs == ["demo-prepare-1"]


def test_only_a_real_true_suspends():
    assert in_sft().edit(suspend="false").entry("sft").state == "Running"
