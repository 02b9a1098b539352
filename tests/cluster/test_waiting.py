"""The operator does not write to jobs that have finished or are waiting.

This file's name sorts last, so in a whole run its jobs have sat through every other test and every change of leader.
"""

import re
import time

import pytest

# Alone, because it counts the status writes of the whole cluster.
pytestmark = [pytest.mark.cluster, pytest.mark.alone]

# Longer than the operator's longest interval between two reconciles of a job.
AT_LEAST_SECONDS = 70


def status_writes(kubectl):
    """Returns the API server's count of status writes, which includes writes that changed nothing."""
    pattern = r'^apiserver_request_total\{.*resource="rlhfjobs".*subresource="status".*\} (\S+)$'
    return sum(map(float, re.findall(pattern, kubectl("get", "--raw=/metrics"), re.MULTILINE)))


def test_finished_and_waiting_jobs_are_never_written_to(kubectl, bystanders):
    footprints, since = bystanders
    time.sleep(max(since + AT_LEAST_SECONDS - time.monotonic(), 0))
    assert {job: job.footprint() for job in footprints} == footprints

    before = status_writes(kubectl)
    for job in footprints:
        job.kubectl("annotate", "rlhfjob", job.name, "look=again")
    time.sleep(3)  # time for the operator to reconcile each job
    assert status_writes(kubectl) == before > 0
