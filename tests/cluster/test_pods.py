"""Which nodes a job's pods run on, and which settings reach the pods."""

import json

import pytest

pytestmark = pytest.mark.cluster

GPU = "nvidia.com/gpu"


@pytest.fixture
def gpu_nodes(kubectl):
    """Gives three nodes a fake GPU each. Two of them form the tainted node pool `gpu`; yields their names."""
    nodes = kubectl.list("nodes", "!node-role.kubernetes.io/control-plane")
    workers = [node["metadata"]["name"] for node in nodes][:3]
    if len(workers) < 3:
        pytest.skip("needs three worker nodes")
    pool = workers[1:]
    for node in workers:
        kubectl.advertise_gpus(node, 1)
    kubectl("label", "node", *pool, "pool=gpu", "--overwrite")
    kubectl("taint", "node", *pool, f"{GPU}=present:NoSchedule", "--overwrite")
    yield set(pool)
    kubectl("taint", "node", *pool, f"{GPU}-")
    kubectl("label", "node", *pool, "pool-")
    for node in workers:
        kubectl.advertise_gpus(node, 0)


@pytest.mark.alone
def test_a_gpu_job_lands_on_its_pool_and_prepare_does_not(submit, gpu_nodes):
    job = submit("placed", stand_in=True, phases=["sft"], compute={"nodes": 2, "gpusPerNode": 1, "nodePool": "other"})
    job.until(lambda: job.pods(phase="sft"))
    assert job.until_reason("Unschedulable")["phase"] == "Pending"

    job.edit(compute={"nodePool": "gpu"})

    job.wait_for("Complete")
    gang = job.pods(phase="sft", attempt=2)
    assert {pod["spec"]["nodeName"] for pod in gang} == gpu_nodes
    assert all(pod["spec"]["containers"][0]["resources"]["limits"] == {GPU: "1"} for pod in gang)
    assert job.pods(phase="prepare")[0]["spec"]["nodeName"] not in gpu_nodes


def test_environment_account_and_text_reach_the_pod(kubectl, submit):
    kubectl("create", "serviceaccount", "trainers")
    kubectl("create", "configmap", "settings", "--from-literal=COLOUR=blue", "--from-literal=SIZE=9")
    text = "$(HOME) and {{ this }} stay 'text'"
    job = submit(
        "passed-on",
        stand_in=True,
        phases=["sft"],
        data={"sources": [{"path": "pairs.jsonl"}], "systemPrompt": text},
        serviceAccountName="trainers",
        env=[
            {"name": "HF_HOME", "value": "/workspace/mine"},
            {"name": "PICKED", "valueFrom": {"configMapKeyRef": {"name": "settings", "key": "SIZE"}}},
        ],
        envFrom=[{"configMapRef": {"name": "settings"}, "prefix": "MY_"}],
    )

    job.wait_for("Complete")

    (pod,) = job.pods(phase="sft")
    *variables, request = kubectl("logs", pod["metadata"]["name"]).splitlines()
    assert {"HF_HOME=/workspace/mine", "PICKED=9", "MY_COLOUR=blue", "CUDA_VISIBLE_DEVICES="} <= set(variables)
    assert json.loads(request)["spec"]["data"]["systemPrompt"] == text
    assert json.loads(request)["digests"] == job.status()["digests"] != {}
    assert pod["spec"]["serviceAccountName"] == "trainers"
