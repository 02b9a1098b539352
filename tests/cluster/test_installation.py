"""Installing, upgrading and uninstalling the chart, and the permissions that it grants."""

import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from kubectl import eventually, eventually_equal

pytestmark = pytest.mark.cluster

REPOSITORY = Path(__file__).resolve().parents[2]


def running_pods(job):
    states = [(pod["metadata"], pod["status"]["containerStatuses"][0]["state"]) for pod in job.pods(phase="sft")]
    return [(metadata["uid"], metadata.get("deletionTimestamp"), state["running"]) for metadata, state in states]


def leader(kubectl):
    """Returns the name of the operator pod that holds the Lease, or "" if no pod does."""
    leases = kubectl.list("leases", fields="metadata.name=rlhf-operator")
    return leases[0]["spec"].get("holderIdentity", "").partition("_")[0] if leases else ""


def allowed(kubectl, who, verb, *resource):
    return kubectl.attempt("auth", "can-i", verb, *resource, f"--as={who}").stdout.strip() == "yes"


@pytest.mark.alone
def test_pods_outlast_a_killed_leader_an_upgrade_and_an_uninstall(
    kubectl, submit, order, install_chart, make_namespace
):
    team, unwatched, gone = (make_namespace(name) for name in ("team", "unwatched", "gone"))
    order("steady", "sft", "hold", "hold")
    job = submit("steady", stand_in=True, where=team, phases=["sft", "reward"], compute={"nodes": 2})
    job.until_running("sft")
    pods, spec = running_pods(job), job.stored()["spec"]
    replicas = kubectl.operator_pods()
    assert len({pod["spec"]["nodeName"] for pod in replicas}) == 2

    killed = eventually(lambda: leader(kubectl))
    kubectl("delete", "pod", killed, "--force", "--grace-period=0")
    eventually(lambda: leader(kubectl) not in ("", killed), seconds=30)
    assert running_pods(job) == pods

    try:
        subprocess.run(["helm", "uninstall", "rlhf-operator", "-n", kubectl.namespace, "--wait"], check=True)
        assert (running_pods(job), job.status()["phase"]) == (pods, "sft")
        install_chart()
        install_chart(
            trainerImage={"repository": "localhost/newer"},
            jobDefaults={"compute": {"queue": "research"}, "prepare": {"compute": {"queue": "small"}}},
            watchNamespaces=[team.namespace, gone.namespace],
            networkPolicy={"enabled": True},
        )
        ignored = submit("ignored", stand_in=True, where=unwatched)
        newer = submit("newer", stand_in=True, where=team)
        assert "queue small" in newer.until_reason("Queued")["message"]
        assert newer.status()["pinnedImage"].startswith("localhost/newer:")
        assert running_pods(job) == pods

        kubectl("delete", "namespace", gone.namespace, "--wait=false")
        eventually(lambda: f"Not serving {gone.namespace}" in kubectl.attempt("logs", leader(kubectl)).stdout)

        order("steady", "sft", "succeed", "succeed")
        job.wait_for("Complete")
        assert job.attempts() == {"prepare": 1, "sft": 1, "reward": 1}
        assert job.stored()["spec"] == spec
        assert ignored.status() == {"observedGeneration": -1}
        operator = f"system:serviceaccount:{kubectl.namespace}:rlhf-operator"
        assert [allowed(where, operator, "create", "jobs") for where in (team, unwatched)] == [True, False]
    finally:
        install_chart()


def test_who_may_do_what(kubectl):
    operator = f"system:serviceaccount:{kubectl.namespace}:rlhf-operator"
    for role in ("view", "edit"):
        kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")
    expected = {
        ("view", "list", "rlhfjobs"): True,
        ("view", "create", "rlhfjobs"): False,
        ("edit", "create", "rlhfjobs"): True,
        ("edit", "update", "rlhfjobs", "--subresource=status"): False,
        (operator, "update", "rlhfjobs", "--subresource=status"): True,
        (operator, "patch", "rlhfjobs"): False,
        (operator, "update", "rlhfjobs"): False,
        (operator, "get", "secrets"): False,
        (operator, "list", "secrets"): False,
        (operator, "create", "pods", "--subresource=exec"): False,
        (operator, "delete", "persistentvolumeclaims"): False,
    }
    # Kubernetes takes a moment to add the chart's rules to its own view and edit roles.
    eventually_equal(lambda: {question: allowed(kubectl, *question) for question in expected}, expected)


def test_the_plain_manifests_pod_is_admitted_under_restricted(kubectl, make_namespace):
    where = make_namespace("plain")
    objects = {item["kind"]: item for item in YAML(typ="safe").load_all(kubectl("kustomize", REPOSITORY / "deploy"))}
    spec = objects["Deployment"]["spec"]["template"]["spec"] | {"serviceAccountName": "default"}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "operator"}, "spec": spec}

    where("create", "--dry-run=server", "-f", "-", objects=[pod])

    assert spec["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
    del spec["securityContext"]
    assert "violates PodSecurity" in where.attempt("create", "--dry-run=server", "-f", "-", objects=[pod]).stderr
