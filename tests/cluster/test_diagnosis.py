"""When a job's pods cannot start, its status and one Event name the cause within 30 s.

The job goes on by itself once the cause is removed.
"""

from datetime import datetime, timedelta

import pytest

from kubectl import eventually

pytestmark = pytest.mark.cluster

SFT = {"stand_in": True, "phases": ["sft"]}


def expect(job, reason, text):
    """Checks the diagnosis. The 30 s are measured between the timestamps that the cluster has recorded.

    They start when the phase that is held up was started, because a busy machine is slow to run the phases before it.
    """
    status = job.until_reason(reason)
    assert (status["phase"], text in status["message"]) == ("Pending", True), status["message"]
    assert [item["type"] for item in status["conditions"] if item["status"] == "True"] == ["Reconciling"]
    (event,) = job.until(lambda: [e for e in job.events() if e["reason"] == reason and text in e["message"]])
    started = max(item["metadata"]["creationTimestamp"] for item in (job.stored(), *job.jobs()))
    assert datetime.fromisoformat(event["firstTimestamp"]) - datetime.fromisoformat(started) <= timedelta(seconds=30)


def recover(jobs):
    """Checks that each job completes, and that its cause was reported only once."""
    for reason, job in jobs.items():
        job.wait_for("Complete")
        assert job.event_reasons().count(reason) == 1, job.name


def test_what_a_namespace_refuses(submit, make_namespace):
    full, strict, jobless = (make_namespace(name) for name in ("full", "strict", "jobless"))
    full.create_quota("few-pods", "pods=0")
    jobless.create_quota("few-jobs", "count/jobs.batch=0")
    as_root = {"podTemplate": {"spec": {"securityContext": {"runAsNonRoot": False}}}}
    jobs = {
        "QuotaExceeded": submit("no-quota", where=full, **SFT),
        "PodSecurity": submit("as-root", where=strict, compute=as_root, **SFT),
        "ServiceAccountMissing": submit("no-account", serviceAccountName="late", **SFT),
    }
    refused = submit("no-jobs", where=jobless, **SFT)
    expect(jobs["QuotaExceeded"], "QuotaExceeded", "few-pods")
    expect(jobs["PodSecurity"], "PodSecurity", "runAsNonRoot")
    expect(jobs["ServiceAccountMissing"], "ServiceAccountMissing", '"late" not found')
    expect(refused, "QuotaExceeded", "few-jobs")

    full("delete", "quota", "few-pods")
    jobless("delete", "quota", "few-jobs")
    strict("label", "namespace", strict.namespace, "pod-security.kubernetes.io/enforce=baseline", "--overwrite")
    jobs["ServiceAccountMissing"].kubectl("create", "serviceaccount", "late")

    recover(jobs)
    recover({"QuotaExceeded": refused})


def test_a_webhook_that_is_down(kubectl, submit, make_namespace):
    where = make_namespace("hooked")
    hook = {
        "name": "down.example.com",
        "clientConfig": {"service": {"namespace": where.namespace, "name": "absent"}},
        "rules": [{"apiGroups": ["batch"], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["jobs"]}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": where.namespace}},
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    kind = "ValidatingWebhookConfiguration"
    configuration = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "webhooks": [hook]}
    kubectl.apply(configuration | {"metadata": {"name": where.namespace}})
    try:
        eventually(lambda: where.attempt("create", "job", "probe", "--image=any", "--dry-run=server").returncode)
        job = submit("hooked", where=where, **SFT)
        expect(job, "Refused", "down.example.com")
    finally:
        kubectl("delete", kind, where.namespace)
    recover({"Refused": job})


def test_what_is_missing(kubectl, submit, make_claim, make_volume):
    jobs = {
        "ImagePull": submit("no-image", image="localhost/absent:never", **SFT),
        "SecretMissing": submit("no-secret", envFrom=[{"secretRef": {"name": "late"}}], **SFT),
        "ConfigMapMissing": submit("no-files", files=[{"configMap": "late"}], **SFT),
        "ClaimMissing": submit("no-claim", storage={"claimName": "later"}, **SFT),
        "ClaimUnbound": submit("no-volume", storage={"size": "1Gi", "storageClassName": "rlhf-test-late"}, **SFT),
        "Unschedulable": submit("no-gpu", compute={"gpusPerNode": 1}, **SFT),
    }
    texts = ["localhost/absent", '"late"', '"late"', "later", "storage class", "Insufficient nvidia.com/gpu"]
    for (reason, job), text in zip(jobs.items(), texts, strict=True):
        expect(job, reason, text)

    node = jobs["Unschedulable"].pods(phase="prepare")[0]["spec"]["nodeName"]
    kubectl.advertise_gpus(node, 1)
    try:
        jobs["ImagePull"].edit(image=None)
        kubectl("create", "secret", "generic", "late")
        kubectl("create", "configmap", "late")
        make_claim("later")
        make_volume("rlhf-test-late", "ReadWriteOnce")
        recover(jobs)
    finally:
        kubectl.advertise_gpus(node, 0)

    kubectl("delete", "rlhfjob", "no-volume", "--cascade=foreground")
    assert "deletionTimestamp" not in kubectl.get("persistentvolumeclaims", "no-volume-runs")["metadata"]
