"""Restarts after crashes, evictions and edits. The pods run stand_in.sh instead of the trainer."""

import time

import pytest

from kubectl import PATIENCE_SECONDS

pytestmark = pytest.mark.cluster


def test_a_crash_restarts_the_gang_up_to_max_restarts(submit, order):
    order("crashing", "sft", "hold", "crash")
    job = submit("crashing", stand_in=True, phases=["sft"], compute={"nodes": 2}, maxRestarts=1)

    status = job.wait_for("Failed")

    assert status["message"].startswith("sft crashed 2 times with no new checkpoint, and spec.maxRestarts is 1.")
    assert "Last: pod crashing-sft-2-1-" in status["message"]
    assert status["message"].endswith("ordered to crash")
    assert job.attempts() == {"prepare": 1, "sft": 2}
    assert {item["type"] for item in status["conditions"] if item["status"] == "True"} == {"Stalled", "Failed"}
    # The failed pod is kept, so that its log can be read.
    job.until(lambda: "Failed" in [pod["status"]["phase"] for pod in job.pods(phase="sft", attempt=2)])
    job.until(lambda: "Failed" in job.event_reasons())  # the last Event, which comes after the status
    assert job.event_reasons().count("Crashed") == 2


def test_evicting_or_deleting_a_pod_restarts_the_gang_for_free(kubectl, submit, order):
    order("disturbed", "sft", "hold", "hold")
    job = submit("disturbed", stand_in=True, phases=["sft"], compute={"nodes": 2}, maxRestarts=0)

    job.until_running("sft", attempt=1)
    name = job.pods(phase="sft", attempt=1)[1]["metadata"]["name"]
    order("disturbed", "sft", "save", "save")
    job.evict(name)
    # As with the real trainer, the checkpoint is reported only after the operator has seen the eviction.
    job.until(lambda: job.phase("sft").get("outcome") == "Interrupted")
    order("disturbed", "sft", "hold 5", "hold 5")
    job.until_running("sft", attempt=2)
    assert job.phase("sft")["message"] == f"pod {name} was evicted (EvictionByEvictionAPI)"
    assert (job.phase("sft")["checkpointStep"], job.phase("sft")["interruptions"]) == (5, 0)

    name = job.pods(phase="sft", attempt=2)[0]["metadata"]["name"]
    kubectl("delete", "pod", name, "--wait=false")
    job.until_running("sft", attempt=3)
    assert job.phase("sft")["message"] == f"pod {name} was deleted"

    order("disturbed", "sft", "succeed", "succeed")
    job.wait_for("Complete")
    assert job.phase("sft")["crashes"] == 0


def test_edits_rerun_only_what_they_touch(kubectl, submit, order):
    order("edited", "sft", "hold")
    job = submit("edited", stand_in=True)
    job.until_running("sft")
    (pod,) = job.pods(phase="sft")
    first_key = job.phase("ppo")["key"]

    job.edit(ppo={"learningRate": 0.001})
    job.until(lambda: job.phase("ppo")["key"] != first_key)
    order("edited", "sft", "succeed")
    job.wait_for("Complete")
    assert [other["metadata"]["uid"] for other in job.pods(phase="sft")] == [pod["metadata"]["uid"]]

    job.edit(ppo={"learningRate": None})
    job.wait_for("Complete")
    assert job.attempts() == {"prepare": 1, "sft": 1, "reward": 1, "ppo": 2}
    assert job.phase("ppo")["key"] == first_key

    # A finished job stays finished: when its Jobs are deleted, nothing runs again and the status is not written.
    before = job.stored()
    kubectl("delete", "jobs", "-l", f"rlhf.dev/job={job.name}")
    job.until(lambda: not job.pods())
    time.sleep(2)
    assert job.stored() == before
    assert not job.pods()
    assert "finalizers" not in before["metadata"]


@pytest.mark.alone
def test_phases_that_end_while_the_operator_is_down_are_not_run_again(kubectl, submit, order, operator_down):
    jobs = {}
    for outcome in ("succeed", "crash"):
        order(f"will-{outcome}", "sft", "hold")
        jobs[outcome] = submit(f"will-{outcome}", stand_in=True, phases=["sft"], maxRestarts=0)
    for job in jobs.values():
        job.until_running("sft")
    with operator_down():
        for outcome, job in jobs.items():
            order(job.name, "sft", outcome)
        kubectl("wait", "job/will-succeed-sft-1", "--for=condition=Complete", f"--timeout={PATIENCE_SECONDS}s")
        kubectl("wait", "job/will-crash-sft-1", "--for=condition=Failed", f"--timeout={PATIENCE_SECONDS}s")
        assert [job.status()["phase"] for job in jobs.values()] == ["sft", "sft"]

    jobs["succeed"].wait_for("Complete")
    failed = jobs["crash"].wait_for("Failed")
    assert failed["message"].endswith("ordered to crash")

    kubectl("delete", "job", "will-crash-sft-1")
    jobs["crash"].until(lambda: not jobs["crash"].pods(phase="sft"))
    time.sleep(2)
    assert (jobs["crash"].status(), jobs["crash"].pods(phase="sft")) == (failed, [])
    assert [job.attempts() for job in jobs.values()] == [{"prepare": 1, "sft": 1}] * 2


def test_an_init_container_that_fails_is_a_crash(submit, images):
    confined = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    init = {"name": "fetch", "image": images.trainer, "command": ["sh", "-c", "exit 1"], "securityContext": confined}
    job = submit(
        "bad-init", stand_in=True, maxRestarts=0, compute={"podTemplate": {"spec": {"initContainers": [init]}}}
    )

    assert "container fetch exited with code 1" in job.wait_for("Failed")["message"]
    assert (job.phase("prepare")["outcome"], job.phase("prepare")["crashes"]) == ("Crashed", 1)
