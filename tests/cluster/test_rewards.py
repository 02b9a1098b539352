"""GRPO on two nodes with rewards from a ConfigMap and a service, then the verdict, its gate and the export."""

import json
import subprocess
from pathlib import Path

import pytest

import tiny
from rlhf_operator.manifests.pod import CONFINED_CONTAINER, confined_pod

pytestmark = pytest.mark.cluster

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "grpo-gsm8k"
FUNCTION = "def good(completions, **_):\n    return [text.count('good') for text in completions]\n"
JUDGE = """
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

class Judge(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200 if self.headers["Authorization"] == "Bearer let-me-score" else 401)
        self.end_headers()
        self.wfile.write(json.dumps({"rewards": [len(ids) for ids in asked["completion_ids"]]}).encode())

ThreadingHTTPServer(("", 8000), Judge).serve_forever()
"""


@pytest.fixture
def judge(kubectl, images):
    container = {
        "name": "judge",
        "image": images.trainer,
        "imagePullPolicy": "IfNotPresent",
        "command": ["python", "-c", JUDGE],
        "env": images.env,
        "volumeMounts": images.mounts,
        "securityContext": CONFINED_CONTAINER,
    }
    pod = confined_pod([]) | {"containers": [container], "volumes": images.volumes, "terminationGracePeriodSeconds": 1}
    metadata = {"name": "judge", "labels": {"app": "judge"}}
    kubectl.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod})
    service = {"clusterIP": "None", "selector": metadata["labels"], "ports": [{"port": 8000}]}
    kubectl.apply({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service})
    kubectl("create", "secret", "generic", "judge", "--from-literal=JUDGE_TOKEN=let-me-score")
    yield "http://judge:8000/score"
    kubectl("delete", "pod,service,secret", "judge", "--wait=false")


def test_grpo_to_an_exported_model(kubectl, submit, workspace, judge):
    tiny.write_model(workspace / "grpo/model")
    tiny.write_pairs(workspace / "grpo/pairs.jsonl", 100)
    subprocess.run(["chmod", "-R", "a+rwX", workspace / "grpo"], check=True)
    kubectl("create", "configmap", "grpo", f"--from-literal=rewards.py={FUNCTION}")
    rewards = [
        {"name": "good", "function": "rewards.py:good"},
        {"name": "served", "url": judge, "tokenEnv": "JUDGE_TOKEN", "weight": -0.1, "batchSize": 4},
    ]
    job = submit(
        "grpo",
        model="grpo/model",
        phases=["ppo", "evaluate"],
        data={"sources": [{"path": "grpo/*.jsonl"}], "evalFraction": 0.3, "maxPromptTokens": 8, "maxResponseTokens": 8},
        files=[{"configMap": "grpo"}],
        envFrom=[{"secretRef": {"name": "judge"}}],
        # The second of three groups spans both nodes.
        ppo={
            "advantage": "grpo",
            "samplesPerPrompt": 4,
            "batchSize": 12,
            "maxSteps": 5,
            "rewards": rewards,
            "compute": {"nodes": 2},
        },
        evaluate={"minWinRate": 0.99},
        export={"path": "grpo/exported"},
        maxRestarts=0,
    )
    status = job.wait_for("Failed", seconds=300)
    assert status["reason"] == "GateFailed", job.describe()
    assert len({pod["spec"]["nodeName"] for pod in job.pods(phase="ppo")}) == 2
    steps = [json.loads(line) for line in (workspace / "runs/grpo/ppo/metrics.jsonl").read_text().splitlines()]
    assert [step["reward/served"] for step in steps] == pytest.approx([step["response_tokens"] for step in steps])
    assert sum(step["reward/good"] for step in steps) > 0
    assert "A gate failed" in (workspace / "runs/grpo/report.html").read_text()
    assert not (workspace / "grpo/exported").exists()

    job.edit(evaluate={"minWinRate": 0})
    job.until(lambda: job.status()["phase"] == "Succeeded", seconds=120)
    assert job.attempts() == {"prepare": 1, "ppo": 1, "evaluate": 1, "export": 1}
    assert "Its win rate against" in job.status()["message"]
    weights = (workspace / folder / "model.safetensors" for folder in ("grpo/exported", "runs/grpo/ppo/model"))
    assert next(weights).read_bytes() == next(weights).read_bytes()
    assert "A gate failed" not in (workspace / "runs/grpo/report.html").read_text()


def test_kustomize_gives_the_example_its_generated_config_map(kubectl):
    applied = json.loads(kubectl("apply", "--dry-run=server", "--output=json", "-k", str(EXAMPLE)))["items"]
    by_kind = {item["kind"]: item for item in applied}
    assert by_kind["RLHFJob"]["spec"]["files"] == [{"configMap": by_kind["ConfigMap"]["metadata"]["name"]}]
    assert by_kind["ConfigMap"]["metadata"]["name"] != "gsm8k-rewards"
