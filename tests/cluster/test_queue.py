"""Jobs in a Kueue queue. Kueue is not installed: the test makes the same edits to the Job that Kueue would make."""

import json
import time

import pytest

pytestmark = pytest.mark.cluster

FLAVOUR = {"kubernetes.io/os": "linux"}


def patch(kubectl, name, *options, **fields):
    kubectl("patch", "job", name, "--type=merge", *options, "-p", json.dumps(fields))


def admit(kubectl, name):
    patch(kubectl, name, spec={"suspend": False, "template": {"spec": {"nodeSelector": FLAVOUR}}})


def preempt(kubectl, name):
    patch(kubectl, name, spec={"suspend": True})
    patch(kubectl, name, "--subresource=status", status={"startTime": None})
    patch(kubectl, name, spec={"template": {"spec": {"nodeSelector": None}}})


def test_a_queued_job_waits_is_admitted_and_is_preempted_for_free(kubectl, submit, order):
    order("queued", "sft", "hold 4", "hold 4")
    compute, labels = {"queue": "research", "nodes": 2}, {"kueue.x-k8s.io/priority-class": "low"}
    job = submit("queued", stand_in=True, labels=labels, phases=["sft"], compute=compute, maxRestarts=0)
    assert "sft waits in the queue research" in job.until_reason("Queued")["message"]
    job.until(lambda: "queued-sft-1" in [item["metadata"]["name"] for item in job.jobs()])
    job.edit(startTimeoutSeconds=1)
    time.sleep(3)  # well past the timeout, which must not count time in the queue
    assert (job.status()["reason"], job.pods(phase="sft")) == ("Queued", [])
    job.edit(startTimeoutSeconds=None)
    first = kubectl.get("jobs", "queued-sft-1")["metadata"]
    assert (labels | {"kueue.x-k8s.io/queue-name": "research"}).items() <= first["labels"].items()

    admit(kubectl, "queued-sft-1")
    job.until_running("sft")
    preempt(kubectl, "queued-sft-1")
    job.until(lambda: not job.pods(phase="sft"))
    job.until_equal(lambda: (job.status()["reason"], job.phase("sft")["checkpointStep"]), ("Queued", 4))

    # This time, the Job is admitted again as soon as its preempted pods start to terminate.
    admit(kubectl, "queued-sft-1")
    job.until_running("sft")
    before = {pod["metadata"]["uid"] for pod in job.pods(phase="sft")}
    preempt(kubectl, "queued-sft-1")
    job.until(lambda: all("deletionTimestamp" in pod["metadata"] for pod in job.pods(phase="sft")))
    admit(kubectl, "queued-sft-1")
    job.until(lambda: not before & {pod["metadata"]["uid"] for pod in job.pods(phase="sft")})
    job.until_running("sft")

    order("queued", "sft", "succeed", "succeed")
    job.wait_for("Complete")
    assert (job.attempts()["sft"], job.phase("sft")["crashes"]) == (1, 0)
    assert [pod["spec"]["nodeSelector"] for pod in job.pods(phase="sft")] == [FLAVOUR] * 2
    assert "Preempted" in job.event_reasons()
