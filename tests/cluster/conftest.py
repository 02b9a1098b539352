"""Installs the chart once, on a cluster that may be changed at will. docs/testing.md lists the variables."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from kubectl import OPERATOR, ClusterJob, Kubectl, eventually
from rlhf_api.merge import merge

REPOSITORY = Path(__file__).resolve().parents[2]
CHART = REPOSITORY / "charts" / "rlhf-operator"
NAMESPACE = "rlhf-operator-test"


@dataclass(frozen=True)
class Images:
    """Thin pods have no Python of their own: they mount this machine's, so that no image needs building."""

    operator: str
    trainer: str
    env: list = field(default_factory=list)
    volumes: list = field(default_factory=list)
    mounts: list = field(default_factory=list)


def open_to_everyone(folder):
    subprocess.run(["chmod", "-R", "a+rwX", folder], check=True)


@pytest.fixture(scope="session")
def shared_folder():
    """A folder that this machine and every node see under the same path."""
    if not os.environ.get("KUBECONFIG"):
        pytest.skip("KUBECONFIG names no cluster")
    with tempfile.TemporaryDirectory(dir=os.environ.get("RLHF_TEST_FOLDER"), ignore_cleanup_errors=True) as folder:
        open_to_everyone(folder)
        yield Path(folder)


@pytest.fixture(scope="session")
def images(shared_folder):
    named = [os.environ.get(f"RLHF_TEST_{part}_IMAGE") for part in ("OPERATOR", "TRAINER")]
    if all(named):
        return Images(*named)
    if not (thin := os.environ.get("RLHF_TEST_THIN_IMAGE")):
        pytest.skip("set RLHF_TEST_OPERATOR_IMAGE and RLHF_TEST_TRAINER_IMAGE, or RLHF_TEST_THIN_IMAGE")
    # A copy, because the pods' user may not be allowed into the checkout.
    source = shared_folder / "source"
    for part in ("api", "operator", "report", "trainer"):
        shutil.copytree(REPOSITORY / part / f"rlhf_{part}", source / f"rlhf_{part}")
    open_to_everyone(source)
    wanted = dict.fromkeys(["/usr", "/lib", "/lib64", sys.base_prefix, sys.prefix, str(source)])
    folders = {f"host-{index}": path for index, path in enumerate(wanted) if Path(path).exists()}
    return Images(
        operator=thin,
        trainer=thin,
        env=[
            {"name": "PATH", "value": f"{sys.prefix}/bin:/usr/bin:/bin"},
            {"name": "PYTHONPATH", "value": str(source)},
        ],
        volumes=[{"name": name, "hostPath": {"path": path, "type": "Directory"}} for name, path in folders.items()],
        mounts=[{"name": name, "mountPath": path, "readOnly": True} for name, path in folders.items()],
    )


@pytest.fixture(scope="session")
def install_chart(images):
    """Installs or upgrades, with these values over the usual ones."""

    def image_values(image):
        repository, _, tag = image.rpartition(":")
        return {"repository": repository, "tag": tag, "pullPolicy": "IfNotPresent"}

    usual = {
        "image": image_values(images.operator),
        "trainerImage": image_values(images.trainer),
        "progressSeconds": 1,
        "extraEnv": images.env,
        "extraVolumes": images.volumes,
        "extraVolumeMounts": images.mounts,
    }

    def install(**values):
        command = ["helm", "upgrade", "--install", "rlhf-operator", CHART, "-n", NAMESPACE, "--wait", "--timeout=120s"]
        done = subprocess.run([*command, "-f", "-"], input=json.dumps(usual | values), text=True, capture_output=True)
        kubectl = Kubectl(NAMESPACE)
        assert done.returncode == 0, done.stderr + kubectl.attempt("logs", OPERATOR).stdout
        kubectl("rollout", "status", "deployment/rlhf-operator")
        eventually(lambda: len(kubectl.get("pods", OPERATOR)["items"]) == values.get("replicas", 2))

    return install


def namespace_manifest(name, level):
    labels = {"test": NAMESPACE, "pod-security.kubernetes.io/enforce": level}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


@pytest.fixture(scope="session")
def kubectl(images, install_chart):
    """With the chart installed. With real images, the operator and the jobs beside it are held to `restricted`."""
    kubectl = Kubectl(NAMESPACE)
    try:
        kubectl.apply(namespace_manifest(NAMESPACE, "privileged" if images.volumes else "restricted"))
        install_chart()
        yield kubectl
    finally:
        subprocess.run(["helm", "uninstall", "rlhf-operator", "-n", NAMESPACE], capture_output=True)
        kubectl.attempt("delete", "namespaces", "-l", f"test={NAMESPACE}", "--timeout=60s")
        kubectl.attempt("delete", "persistentvolumes", "-l", f"test={NAMESPACE}", "--wait=false")


@pytest.fixture
def operator_down(kubectl):
    @contextmanager
    def down():
        kubectl("scale", "deployment/rlhf-operator", "--replicas=0")
        try:
            eventually(lambda: not kubectl.get("pods", OPERATOR)["items"])
            yield
        finally:
            kubectl("scale", "deployment/rlhf-operator", "--replicas=2")
            kubectl("rollout", "status", "deployment/rlhf-operator")

    return down


@pytest.fixture(scope="session")
def workspace(shared_folder):
    """What pods see as /workspace."""
    folder = shared_folder / "workspace"
    (folder / "orders").mkdir(parents=True)
    (folder / "stand-in").mkdir()
    shutil.copyfile(Path(__file__).with_name("stand_in.sh"), folder / "stand-in" / "python")
    (folder / "stand-in" / "python").chmod(0o755)
    open_to_everyone(folder)
    return folder


@pytest.fixture(scope="session")
def make_volume(kubectl, workspace):
    """Returns the storage class that leads to it."""

    def make(name, mode):
        spec = {"accessModes": [mode], "storageClassName": name, "capacity": {"storage": "1Gi"}}
        metadata = {"name": name, "labels": {"test": NAMESPACE}}
        spec["hostPath"] = {"path": str(workspace)}
        kubectl.apply({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec})
        return name

    return make


@pytest.fixture(scope="session")
def make_claim(kubectl, make_volume):
    def make(name, mode="ReadWriteMany", where=kubectl):
        spec = {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}
        spec["storageClassName"] = make_volume(f"{where.namespace}-{name}", mode)
        where.apply({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec})
        eventually(lambda: where.get("pvc", name)["status"].get("phase") == "Bound")

    make("runs")
    return make


@pytest.fixture(scope="session")
def make_namespace(kubectl, make_claim):
    """One that enforces `restricted`, with a claim called runs."""

    def make(name):
        where = Kubectl(f"{NAMESPACE}-{name}")
        kubectl.apply(namespace_manifest(where.namespace, "restricted"))
        make_claim("runs", where=where)
        return where

    return make


@pytest.fixture(scope="session")
def trainer_fields(images):
    """What a spec needs for the real trainer to run here."""
    pod = {"volumes": images.volumes, "containers": [{"name": "trainer", "volumeMounts": images.mounts}]}
    return {"env": [*images.env, {"name": "OMP_NUM_THREADS", "value": "1"}], "compute": {"podTemplate": {"spec": pod}}}


@pytest.fixture(scope="session")
def apply_job(kubectl, make_claim, trainer_fields):
    """Applies an RLHFJob. With `stand_in`, stand_in.sh plays the trainer."""

    def apply(name, *, stand_in=False, where=kubectl, labels=None, **fields):
        spec = {"model": "model", "data": {"sources": [{"path": "pairs.jsonl"}]}, "storage": {"claimName": "runs"}}
        spec = {field: value for field, value in spec.items() if field not in fields}
        if stand_in:
            spec["env"] = [{"name": "PATH", "value": "/workspace/stand-in:/usr/bin:/bin"}]
        else:
            spec |= trainer_fields
        manifest = {"apiVersion": "rlhf.dev/v1alpha1", "kind": "RLHFJob", "metadata": {"name": name, "labels": labels}}
        where.apply(manifest | {"spec": merge(spec, fields, "spec")})
        return ClusterJob(where, name)

    return apply


@pytest.fixture
def submit(apply_job):
    """The same, but the job is deleted after the test."""
    submitted = set()

    def apply(name, **fields):
        submitted.add(job := apply_job(name, **fields))
        return job

    yield apply
    for job in submitted:
        job.kubectl("delete", "rlhfjob", job.name, "--ignore-not-found")


@pytest.fixture(scope="session")
def bystanders(apply_job, make_namespace):
    """Jobs that have finished or wait, each as it was stored once it had settled, and when that was."""
    where = make_namespace("bystanders")
    where("create", "quota", "no-memory", "--hard=limits.memory=0")
    jobs = {
        "Succeeded": apply_job("finished", stand_in=True, phases=["sft"]),
        "InvalidSpec": apply_job("invalid", sft={"learningRte": 1}),
        "ClaimMissing": apply_job("unclaimed", storage={"claimName": "never"}),
        "Queued": apply_job("in-line", stand_in=True, prepare={"compute": {"queue": "never"}}),
        "QuotaExceeded": apply_job("over-quota", stand_in=True, where=where, startTimeoutSeconds=86400),
    }
    for reason, job in jobs.items():
        job.until_reason(reason)
    time.sleep(1)  # Events follow the status
    return {job: job.footprint() for job in jobs.values()}, time.monotonic()


@pytest.fixture(scope="session", autouse=True)
def _bystanders_first(request):
    """So that the other tests supply the minutes for which they are left alone."""
    if any("bystanders" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("bystanders")


@pytest.fixture
def order(workspace):
    """Tells the stand-in on each node of a phase what to do."""

    def give(job, phase, *orders):
        for rank, text in enumerate(orders):
            partial = workspace / "orders" / "partial"
            partial.write_text(text)
            partial.chmod(0o644)
            partial.replace(partial.with_name(f"{job}-{phase}-{rank}"))

    return give
