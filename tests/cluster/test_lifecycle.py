"""Suspending a job, the start timeout, and spec.reuseFrom. The pods run stand_in.sh instead of the trainer."""

import json
import time
from datetime import datetime, timedelta

import pytest

pytestmark = pytest.mark.cluster


def request_of(pod):
    return json.loads(pod["metadata"]["annotations"]["rlhf.dev/request"])


def test_a_job_is_suspended_resumed_and_cleared_away(submit, order):
    fields = {"stand_in": True, "phases": ["sft"], "compute": {"nodes": 2}, "ttlSecondsAfterFinished": 1}
    order("paused", "sft", "hold", "hold")
    job = submit("paused", **fields)
    job.until_running("sft")

    order("paused", "sft", "hold 7", "hold 7")
    job.edit(suspend=True)
    status = job.wait_for("Suspended")
    assert {item["type"] for item in status["conditions"] if item["status"] == "True"} == {"Ready", "Suspended"}
    job.until(lambda: not job.pods(phase="sft"))
    job.until_equal(lambda: (job.status()["phase"], job.phase("sft")["checkpointStep"]), ("Suspended", 7))

    order("paused", "sft", "succeed", "succeed")
    job.edit(suspend=None)
    job.wait_for("Complete")
    assert {"Suspended", "Resumed"} <= set(job.event_reasons())

    job.until(lambda: not job.pods())
    submit("paused", **fields)
    time.sleep(1)  # time for the operator to start pods, which it must not do
    assert (job.status()["phase"], job.attempts(), job.pods()) == ("Succeeded", {"prepare": 1, "sft": 2}, [])


def test_a_gang_that_cannot_start_frees_its_nodes_and_waits_for_an_edit(submit):
    job = submit("no-room", stand_in=True, phases=["sft"], compute={"nodePool": "absent"})
    job.until(lambda: job.status().get("reason") == "Unschedulable")

    job.edit(startTimeoutSeconds=1)
    assert (
        "did not all start within 1 s. sft is held up: no node can take its pods" in job.wait_for("Failed")["message"]
    )
    assert job.phase("sft")["outcome"] == "StartTimeout"
    job.until(lambda: not job.pods(phase="sft"))

    job.edit(startTimeoutSeconds=600)
    job.until(lambda: job.pods(phase="sft", attempt=2))


def test_a_job_waits_for_its_source_without_pods_and_takes_the_result_without_gpus(submit, order):
    order("source", "sft", "hold")
    source = submit("source", stand_in=True, phases=["sft"])
    job = submit("follower", stand_in=True, phases=["sft"], reuseFrom="source", compute={"nodes": 2, "gpusPerNode": 8})
    job.until(lambda: job.status().get("message") == "Waiting for source to finish sft")
    assert not job.pods(phase="sft")

    order("source", "sft", "succeed")

    job.wait_for("Complete")
    # The operator's periodic recheck comes only after 60 s, so the change to the source must be what woke this job.
    ended, started = source.phase("sft")["endedAt"], job.phase("sft")["attemptStartedAt"]
    assert datetime.fromisoformat(started) - datetime.fromisoformat(ended) < timedelta(seconds=30)
    (pod,) = job.pods(phase="sft")
    assert request_of(pod)["reuseOnly"]


def test_jobs_that_name_each_other_both_finish(submit):
    jobs = [submit(name, stand_in=True, phases=["sft"], reuseFrom=other) for name, other in ("ab", "ba")]
    for job in jobs:
        job.wait_for("Complete")
    assert [request_of(job.pods(phase="sft")[0])["reuseOnly"] for job in jobs] == [False, True]
