"""Suspension, the start timeout and the TTL."""

import pytest

from objects import at, ended, report
from rlhf_operator.observe.observed import Claim
from world import World, finished, half_started, in_sft


def test_a_job_is_suspended_once_its_pods_have_saved_and_resumes_under_the_same_key():
    world = in_sft()
    key = world.entry("sft").key
    world.edit(suspend=True)
    assert (world.plan.delete_jobs, world.holding()) == (["demo-sft-1"], {"Reconciling"})

    world.pods["demo-sft-1"] = [ended(0, 143, report("Interrupted", key, steps=7))]
    assert (world.look().status.phase, world.reasons(), world.entry("sft").step) == ("Suspended", ["Suspended"], 7)
    assert (world.wait(10**6).plan.create, world.plan.look_again_at) == ([], None)

    assert world.edit(suspend=False).new_request()["key"] == key
    assert (world.reasons(), world.entry("sft").interruptions) == (["PhaseStarted", "Resumed"], 0)


@pytest.mark.parametrize(
    ("reach", "phase"),
    [
        pytest.param(World, "Suspended", id="before it starts"),
        pytest.param(lambda: in_sft().end("sft", "Crashed"), "Suspended", id="in a back-off"),
        pytest.param(lambda: in_sft().end("sft", "Diverged"), "Failed", id="after a failure"),
        pytest.param(finished, "Succeeded", id="after success"),
    ],
)
def test_a_suspended_job_starts_nothing(reach, phase):
    world = reach()
    created = list(world.created)
    assert (world.edit(suspend=True).wait(999).status.phase, world.created) == (phase, created)


def test_a_gang_that_does_not_start_in_time_fails_and_frees_its_nodes():
    world = half_started().wait(29)
    assert (world.status.phase, world.plan.look_again_at) == ("Pending", at(30))
    assert (world.wait(1).plan.delete_jobs, world.reasons()) == (["demo-sft-1"], ["StartTimeout", "Failed"])
    assert "within 30 s. sft is held up: no node can take its pods" in world.status.message
    assert "Kubernetes says: no GPU" in world.status.message


def test_the_start_timeout_spares_a_gang_that_has_started():
    assert half_started().run("sft").wait(999).status.phase == "sft"


@pytest.mark.parametrize(
    ("edit", "retried"),
    [
        ({"startTimeoutSeconds": 31}, True),
        ({"compute": {"nodes": 1}}, True),
        ({"startTimeoutSeconds": 29}, False),
        ({"maxRestarts": 9, "stallTimeoutSeconds": 9999}, False),
    ],
    ids=str,
)
def test_after_a_start_timeout_only_an_edit_that_may_help_starts_it_again(edit, retried):
    world = half_started().wait(500)  # as if the operator had been down
    world.pods.clear()
    assert ("demo-sft-2" in world.edit(**edit).created) == retried


@pytest.mark.parametrize("reach", [finished, lambda: in_sft().end("sft", "Diverged")], ids=["succeeded", "failed"])
def test_the_ttl_removes_jobs_and_nothing_starts_afterwards(reach):
    world = reach().wait(10).edit(ttlSecondsAfterFinished=60)
    status, created = world.status, list(world.created)
    assert (world.wait(49).plan.delete_jobs, world.plan.look_again_at) == ([], at(60))
    assert not world.wait(1).jobs
    world.pods.clear()
    assert (world.wait(1).status, world.created, world.plan.look_again_at) == (status, created, None)


def test_the_ttl_spares_a_phase_that_runs_on_while_the_job_shows_failed():
    world = in_sft(ttlSecondsAfterFinished=0).edit(revision="2").end("prepare", "InvalidData")
    assert (world.status.phase, set(world.jobs)) == ("Failed", {"demo-sft-1"})


def test_any_edit_retries_a_prepare_that_refused_the_spec():
    world = World().look().end("prepare", "InvalidSpec", message="Raise epochs").wait(600)
    assert (world.status.phase, world.entry("prepare").attempts) == ("Failed", 1)
    assert world.edit(ppo={"epochs": 9}).entry("prepare").attempts == 2


def test_a_phase_that_diverged_runs_again_only_under_a_new_key():
    world = in_sft().end("sft", "Diverged").edit(compute={"precision": "fp32"}).edit(revision="2").end("prepare")
    assert (world.status.phase, world.entry("sft").attempts) == ("Failed", 1)
    assert world.edit(sft={"learningRate": 1e-6}).entry("sft").attempts == 2


def test_on_a_claim_for_one_node_prepare_waits_for_the_running_phase():
    world = in_sft(compute={"nodes": 1})
    world.facts["claim"] = Claim(("ReadWriteOnce",))
    assert world.edit(revision="2").entry("prepare").attempts == 1
    assert world.end("sft").entry("prepare").attempts == 2
