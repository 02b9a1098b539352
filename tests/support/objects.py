"""Kubernetes objects as the API server shows them, for tests of the operator's pure parts."""

import json
from datetime import UTC, datetime, timedelta

from rlhf_api.manifest import parse_job

NOW = datetime(2026, 1, 1, tzinfo=UTC)
UID = "uid-of-job"
DIGESTS = {"model": "m", "data.sft": "s", "data.dpo": "d", "data.reward": "r", "data.ppo": "p"}


def at(seconds):
    return NOW + timedelta(seconds=seconds)


def manifest(**fields):
    spec = {"model": "m", "data": {"sources": [{"path": "p"}]}, "storage": {"claimName": "runs"}} | fields
    metadata = {"name": "demo", "namespace": "team", "uid": UID, "generation": 1}
    return {"apiVersion": "rlhf.dev/v1alpha1", "kind": "RLHFJob", "metadata": metadata, "spec": spec}


def job(**fields):
    return parse_job(manifest(**fields))


def report(outcome, key="key", **fields):
    return json.dumps({"phase": "sft", "key": key, "outcome": outcome, **fields})


def pod(rank=0, *, job_name="demo-sft-1", owner=UID, delete_by=None, **status):
    """Returns a running pod, with `status` overriding fields of its status."""
    name = f"{job_name}-{rank}"
    metadata = {
        "name": name,
        "uid": f"uid-of-{name}",
        "creationTimestamp": at(-100).isoformat(),
        "labels": {"rlhf.dev/owner-uid": owner, "batch.kubernetes.io/job-name": job_name},
        "annotations": {"batch.kubernetes.io/job-completion-index": str(rank)},
        **({"deletionTimestamp": at(delete_by).isoformat()} if delete_by is not None else {}),
    }
    running = {
        "phase": "Running",
        "podIP": f"192.0.2.{rank + 1}",
        "containerStatuses": [{"name": "trainer", "state": {"running": {}}}],
    }
    return {"metadata": metadata, "status": running | status}


def ended(rank, code, message="", *, why="Error", after=0, **others):
    state = {"exitCode": code, "message": message, "reason": why, "finishedAt": at(after).isoformat()}
    statuses = [{"name": "trainer", "state": {"terminated": state}}]
    return pod(rank, phase="Failed" if code else "Succeeded", containerStatuses=statuses, **others)


def indexed_job(name="demo-sft-1", *, nodes=2, owner=UID, condition=None, reason=""):
    return {
        "metadata": {"name": name, "uid": f"uid-of-{name}", "ownerReferences": [{"uid": owner}]},
        "spec": {"completions": nodes},
        "status": {"conditions": [{"type": condition, "status": "True", "reason": reason}] if condition else []},
    }
