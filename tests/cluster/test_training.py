"""The whole path, with the real trainer and a real Prometheus."""

import json
import re
import shutil
import socket
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from ruamel.yaml import YAML

import tiny
from kubectl import eventually

pytestmark = pytest.mark.cluster

CHART = Path(__file__).resolve().parents[2] / "charts" / "rlhf-operator"
PPO_STEPS = 40
SLOW_REWARD = """
import time

def score(completions, **_):
    time.sleep(0.3)
    return [0.0] * len(completions)
"""


@pytest.fixture(scope="module")
def inputs(workspace):
    tiny.write_model(workspace / "model")
    good = tiny.write_pairs(workspace / "pairs.jsonl", 200).read_text().splitlines()
    (workspace / "broken.jsonl").write_text("\n".join([*good[:2], '{"prompt": "the film', *good[2:]]) + "\n")
    subprocess.run(["chmod", "-R", "a+rX", workspace / "model", *workspace.glob("*.*")], check=True)


def data(path):
    return {"sources": [{"path": path}], "maxPromptTokens": 8, "maxResponseTokens": 8}


def scrape_config(monitor, proxy):
    """What the Prometheus Operator makes of a PodMonitor, but through the API server, which can reach any pod."""
    selector, (endpoint,) = monitor["spec"]["selector"], monitor["spec"]["podMetricsEndpoints"]
    terms = [f"{name}={value}" for name, value in selector["matchLabels"].items()]
    for term in selector.get("matchExpressions", []):
        terms.append(f"{term['key']} {term['operator'].lower()} ({','.join(term['values'])})")
    pod = [f"__meta_kubernetes_{name}" for name in ("namespace", "pod_name", "pod_container_port_number")]
    selectors = [{"role": "pod", "label": ",".join(terms)}]
    return {
        "job_name": monitor["metadata"]["name"],
        "honor_labels": endpoint.get("honorLabels", False),
        "kubernetes_sd_configs": [{"role": "pod", "api_server": f"http://{proxy}", "selectors": selectors}],
        "relabel_configs": [
            {
                "source_labels": ["__meta_kubernetes_pod_container_port_name"],
                "regex": endpoint["port"],
                "action": "keep",
            },
            {"source_labels": ["__meta_kubernetes_pod_phase"], "regex": "Failed|Succeeded", "action": "drop"},
            {"source_labels": pod[:1], "target_label": "namespace"},
            # All targets have the proxy's address, so this alone keeps two replicas' series apart.
            {"source_labels": pod[1:2], "target_label": "pod"},
            {
                "source_labels": pod,
                "regex": "(.+);(.+);(.+)",
                "target_label": "__metrics_path__",
                "replacement": "/api/v1/namespaces/$1/pods/$2:$3/proxy/metrics",
            },
            {"target_label": "__address__", "replacement": proxy},
        ],
        "metric_relabel_configs": endpoint.get("metricRelabelings", []),
    }


@pytest.fixture
def prometheus(kubectl, tmp_path):
    """Answers queries about the pods that the chart's PodMonitors select."""
    if not shutil.which("prometheus"):
        pytest.skip("prometheus is not on PATH")
    rendered = subprocess.check_output(["helm", "template", "rlhf-operator", CHART, "--set=podMonitor.enabled=true"])
    monitors = [item for item in YAML(typ="safe").load_all(rendered) if item["kind"] == "PodMonitor"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def query(expression):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        with urllib.request.urlopen(url, timeout=10) as answer:
            return json.load(answer)["data"]["result"]

    processes = [subprocess.Popen(["kubectl", "proxy", "--port=0"], stdout=subprocess.PIPE, text=True)]
    try:
        proxy = processes[0].stdout.readline().split()[-1]
        config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape_config(m, proxy) for m in monitors]}
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        command = ["prometheus", f"--web.listen-address={address}", "--log.level=warn"]
        processes.append(subprocess.Popen(command, cwd=tmp_path))
        yield query
    finally:
        for process in processes:
            process.terminate()
            process.communicate()


def written(run):
    """Each phase folder's results, and when they were written."""
    files = [file for pattern in ("*-*/result.json", "*-*/*.jsonl", "*-*/model/*") for file in run.glob(pattern)]
    return {file.relative_to(run): file.stat().st_mtime_ns for file in files}


def until_done(job):
    """With the spec as last edited."""
    generation = job.kubectl.get("rlhfjob", job.name)["metadata"]["generation"]
    job.until(lambda: job.status()["observedGeneration"] == generation)
    return job.wait_for("Complete", seconds=240)


def check_the_dashboard(prometheus, job):
    dashboard = json.loads((CHART / "files" / "dashboard.json").read_text())
    for expression in [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]:
        filled = expression.replace("$namespace", job.kubectl.namespace).replace("$job", job.name)
        assert prometheus(f"({filled})[15m:500ms]"), expression
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        found = {item["metric"][label] for item in prometheus(series.replace("$namespace", job.kubectl.namespace))}
        assert {"namespace": job.kubectl.namespace, "job": job.name}[variable["name"]] in found

    final = f'rlhf_operator_phase_result{{rlhf_job="{job.name}",phase="ppo",metric="reward"}}'
    # One scrape that takes over its second empties these until the next.
    reward = job.phase("ppo")["metrics"]["reward"]
    eventually(lambda: [float(item["value"][1]) for item in prometheus(final)] == [reward], seconds=20)
    leader = f'rlhf_operator_leader{{namespace="{job.kubectl.namespace}"}}'
    eventually(lambda: sorted(item["value"][1] for item in prometheus(leader)) == ["0", "1"], seconds=20)


def check_that_edits_train_only_what_they_change(job, submit, fields, workspace):
    run, first_key = workspace / "runs" / job.name, job.phase("ppo")["key"]
    first = written(run)

    job.edit(ppo={"learningRate": 0.002, "maxSteps": 2, "compute": {"nodes": 1}})
    until_done(job)
    assert job.attempts() == {"prepare": 1, "sft": 1, "reward": 1, "ppo": 2}
    both = written(run)
    assert first.items() < both.items()
    assert {path.parts[0] for path in both.keys() - first.keys()} == {f"ppo-{job.phase('ppo')['key']}"}

    job.edit(ppo=fields["ppo"] | {"compute": None})
    until_done(job)
    assert (written(run), (run / "ppo").resolve().name) == (both, f"ppo-{first_key}")

    job.kubectl("delete", "rlhfjob", job.name)
    until_done(submit(job.name, **fields))
    assert (written(run), job.phase("ppo")["key"]) == (both, first_key)

    follower = submit("borrower", **fields, reuseFrom=job.name)
    assert [entry.get("reuse") for entry in until_done(follower)["phases"]] == [None, "Taken", "Taken", "Taken"]
    weights = "ppo/model/model.safetensors"
    assert (run.with_name(follower.name) / weights).read_bytes() == (run / weights).read_bytes()


def test_two_nodes_train_all_phases_once_whatever_is_edited(kubectl, submit, inputs, workspace, prometheus):
    fields = {
        "phases": ["sft", "reward", "ppo"],
        "data": data("pairs.jsonl"),
        "files": [{"configMap": "rewards", "folder": "rewards"}],
        # Each phase stays open for long enough to be found and scraped, however fast the machine is.
        "sft": {"maxSteps": 400, "batchSize": 8},
        "reward": {"maxSteps": 400, "batchSize": 8},
        "ppo": {
            "maxSteps": PPO_STEPS,
            "evalEverySteps": 10,
            "batchSize": 8,
            "learningRate": 0.001,
            "rewards": [{"name": "model", "phase": "reward"}, {"name": "slow", "function": "rewards/slow.py:score"}],
        },
        "compute": {"nodes": 2},
        "maxRestarts": 0,
    }
    job = submit("whole-path", **fields | {"ppo": fields["ppo"] | {"learningRate": 0.5}})
    job.until_reason("ConfigMapMissing")
    eventually(lambda: prometheus(f'last_over_time(rlhf_operator_job_held_up{{rlhf_job="{job.name}"}}[1m])'))
    kubectl("create", "configmap", "rewards", f"--from-literal=slow.py={SLOW_REWARD}")
    job.until(lambda: job.status().get("phase") == "sft", seconds=180)
    key_before = job.phase("ppo")["key"]
    job.edit(ppo=fields["ppo"])
    job.until(lambda: job.phase("ppo")["key"] != key_before)
    assert job.status()["phase"] == "sft"

    job.until(lambda: job.status().get("reward") or job.status().get("phase") == "Failed", seconds=300)
    during = job.status()
    assert during["phase"] == "ppo", job.describe()
    assert 0 < int(during["step"].removesuffix(f"/{PPO_STEPS}")) < PPO_STEPS

    status = job.wait_for("Complete", seconds=180)

    assert [(entry["name"], entry["state"], entry["attempts"]) for entry in status["phases"]] == [
        (name, "Succeeded", 1) for name in ("prepare", "sft", "reward", "ppo")
    ]
    for phase in ("sft", "reward", "ppo"):
        assert len({pod["spec"]["nodeName"] for pod in job.pods(phase=phase)}) == 2
    ppo = job.phase("ppo")
    folder = workspace / Path(ppo["output"]).relative_to("/workspace")
    assert (folder / "model" / "model.safetensors").exists()
    assert ppo["metrics"]["reward"] == json.loads((folder / "result.json").read_text())["metrics"]["reward"]
    assert re.search(rf"Succeeded +{PPO_STEPS}/{PPO_STEPS} +{status['reward']} ", kubectl("get", "rlhf", job.name))

    labels = f'namespace="{kubectl.namespace}",rlhf_job="{job.name}"'
    logged = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    for metric in ("reward", "kl"):
        (series,) = prometheus(f"rlhf_ppo_{metric}{{{labels}}}[10m]")
        scraped = {float(value) for _, value in series["values"]}
        assert len(scraped) > 1
        assert scraped <= {row.get(metric) for row in logged}
    eventually(lambda: prometheus(f'rlhf_operator_job_phase{{{labels},phase="Succeeded"}}'), seconds=20)

    check_the_dashboard(prometheus, job)

    # In the same test, because a finished run with the real trainer costs minutes.
    check_that_edits_train_only_what_they_change(job, submit, fields, workspace)

    kubectl("delete", "rlhfjob", job.name)
    eventually(lambda: not prometheus(f'{{__name__=~"rlhf_operator_.+",{labels}}}'), seconds=20)


@pytest.mark.parametrize(
    ("name", "path", "expected"),
    [
        ("missing-file", "nowhere.jsonl", r"spec\.data\.sources\[0\].*nowhere\.jsonl"),
        ("broken-row", "broken.jsonl", r"broken\.jsonl.*(line |:)3\b"),
    ],
)
def test_bad_data_fails_before_any_gpu_pod(submit, inputs, name, path, expected):
    job = submit(name, data=data(path), compute={"nodes": 2, "gpusPerNode": 1})

    status = job.wait_for("Failed")

    assert re.search(expected, status["message"])
    assert "Traceback" not in status["message"]
    assert job.phase("prepare")["outcome"] == "InvalidData"
    (pod,) = job.pods()
    assert "nvidia.com/gpu" not in json.dumps(pod["spec"]["containers"][0]["resources"])
