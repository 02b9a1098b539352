"""Injects random faults into a two-node PPO job, and checks that its weights equal those of an undisturbed job.

    python hack/chaos.py --workspace FOLDER --node-command COMMAND --seed 1 --seed 2 --seed 3

It needs a disposable cluster, named by KUBECONFIG, with three workers, a ReadWriteMany claim, and the chart installed
with progressSeconds=1. A seed decides the order of the faults, their victims and the pauses between them.
"""

import argparse
import json
import random
import shlex
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlhf_api.merge import merge
from rlhf_api.runs import WORKSPACE, PhaseFolder
from rlhf_api.spec import API_VERSION, KIND

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "support"))

import tiny
from kubectl import OPERATOR, ClusterJob, Kubectl, eventually

Object = dict[str, Any]

# While the file `slow` exists, each step takes two more seconds, so a short run leaves time for many faults.
# The delay does not change the scores.
REWARD = """
import os, time

def score(completions, **_):
    if os.path.exists({slow!r}):
        time.sleep(2)
    return [float(sum(word in {good!r} for word in text.split())) for text in completions]
"""
KILL_RANK = """
import glob, os
for path in glob.glob("/proc/[0-9]*/environ"):
    if b"\\0LOCAL_RANK=" in open(path, "rb").read():
        os.kill(int(path.split("/")[2]), 9)
        break
else:
    raise SystemExit("found no rank")
"""
STEPS_PER_FAULT = 4
PATIENCE_SECONDS = 600


@dataclass
class Faults:
    """Has one method for each kind of fault. A method returns once the lost pods have been replaced."""

    job: ClusterJob
    operator: Kubectl
    node_command: list[str]
    eviction_seconds: list[float] = field(default_factory=list)

    def evict(self, pod: Object) -> None:
        started = time.monotonic()
        self.job.evict(pod["metadata"]["name"])
        self._await_new_pods(pod)
        self.eviction_seconds.append(time.monotonic() - started)

    def delete_pod(self, pod: Object) -> None:
        self.job.kubectl("delete", "pod", pod["metadata"]["name"], "--wait=false")
        self._await_new_pods(pod)

    def delete_job(self, pod: Object) -> None:
        self.job.kubectl("delete", "job", pod["metadata"]["ownerReferences"][0]["name"], "--wait=false")
        self._await_new_pods(pod)

    def kill_rank(self, pod: Object) -> None:
        self.job.kubectl("exec", pod["metadata"]["name"], "--", "python", "-c", KILL_RANK)
        self._await_new_pods(pod)

    def kill_operator(self, _pod: Object) -> None:
        self.operator("delete", "pod", OPERATOR, "--force", "--grace-period=0")
        eventually(lambda: any(pod["status"]["phase"] == "Running" for pod in self._operator_pods()))

    def power_off_node(self, pod: Object) -> None:
        with self._node_down(pod, "stop", "start"):
            self._await_new_pods(pod)

    def cut_off_node(self, pod: Object) -> None:
        with self._node_down(pod, "cut", "join"):
            self._await_new_pods(pod)

    @contextmanager
    def _node_down(self, pod: Object, down: str, up: str) -> Iterator[None]:
        # Kubernetes takes five minutes to replace the pods of a lost node, so a node that runs every replica of the
        # operator is never taken down.
        hosts = {other["spec"].get("nodeName") for other in self._operator_pods()}
        spared = hosts if len(hosts) == 1 else set()
        gang = [pod, *self.job.pods(phase="ppo", attempt=_attempt(pod))]
        node = next(other["spec"]["nodeName"] for other in gang if other["spec"]["nodeName"] not in spared)
        subprocess.run([*self.node_command, node, down], check=True)
        try:
            yield
        finally:
            subprocess.run([*self.node_command, node, up], check=True)

    def _operator_pods(self) -> list[Object]:
        return self.operator.operator_pods()

    def _await_new_pods(self, old: Object) -> None:
        attempt = _attempt(old) + 1
        self.job.until(lambda: len(self.job.pods(phase="ppo", attempt=attempt)) == 2, PATIENCE_SECONDS)


FAULTS: dict[str, Callable[[Faults, Object], None]] = {
    "evict": Faults.evict,
    "delete-pod": Faults.delete_pod,
    "delete-job": Faults.delete_job,
    "kill-rank": Faults.kill_rank,
    "kill-operator": Faults.kill_operator,
    "power-off-node": Faults.power_off_node,
    "cut-off-node": Faults.cut_off_node,
}


def _attempt(pod: Object) -> int:
    return int(pod["metadata"]["labels"]["rlhf.dev/attempt"])


def draw_faults(generator: random.Random, kinds: list[str], count: int) -> list[str]:
    """Returns `count` kinds of fault in random order. No kind is repeated until every kind has been drawn."""
    drawn: list[str] = []
    while len(drawn) < count:
        drawn += generator.sample(kinds, len(kinds))
    return drawn[:count]


def write_inputs(workspace: Path, name: str, steps: int) -> Object:
    """Writes a tiny model, prompts and a reward function to the workspace, and returns a spec that uses them."""
    folder = workspace / name
    tiny.write_model(folder / "model")
    tiny.write_pairs(folder / "pairs.jsonl", 100)
    (folder / "reward.py").write_text(REWARD.format(slow=f"{WORKSPACE}/{name}/slow", good=tiny.GOOD))
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    return {
        "model": f"{name}/model",
        "phases": ["ppo"],
        "data": {"sources": [{"path": f"{name}/pairs.jsonl"}], "maxPromptTokens": 8, "maxResponseTokens": 8},
        "ppo": {
            "maxSteps": steps,
            "batchSize": 8,
            "learningRate": 0.001,
            "kl": {"target": 2},
            "score": {"normalize": True},
            "emaDecay": 0.9,
            "rewards": [{"name": "good", "function": f"{name}/reward.py:score"}],
        },
        "compute": {"nodes": 2},
        "checkpoint": {"everySteps": 2, "graceSeconds": 10},
    }


@contextmanager
def submitted(kubectl: Kubectl, name: str, spec: Object) -> Iterator[ClusterJob]:
    kubectl.apply({"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "spec": spec})
    try:
        yield ClusterJob(kubectl, name)
    finally:
        kubectl("delete", "rlhfjob", name)


def await_training(job: ClusterJob) -> list[Object]:
    """Waits until the latest attempt of PPO has taken a step, and returns that attempt's pods."""

    def training() -> Object | None:
        status = job.status()
        if status.get("phase") in ("Succeeded", "Failed"):
            sys.exit(f"The job ended before the last fault.\n{job.describe()}")
        entry = status["phases"][-1] if status.get("phase") == "ppo" else {}
        return entry if "reward" in entry.get("metrics", {}) else None

    return job.pods(phase="ppo", attempt=job.until(training, PATIENCE_SECONDS)["attempts"])


def await_result(job: ClusterJob, workspace: Path) -> PhaseFolder:
    job.until(lambda: job.status().get("phase") in ("Succeeded", "Failed"), PATIENCE_SECONDS)
    if job.status()["phase"] == "Failed":
        sys.exit(f"The job failed.\n{job.describe()}")
    return PhaseFolder(workspace / Path(job.phase("ppo")["output"]).relative_to(WORKSPACE))


def disturb(faults: Faults, generator: random.Random, kinds: list[str]) -> None:
    for number, kind in enumerate(kinds, 1):
        gang = await_training(faults.job)
        time.sleep(generator.uniform(0, 2))
        step, started = faults.job.phase("ppo")["step"], time.monotonic()
        FAULTS[kind](faults, generator.choice(gang))
        entry = faults.job.phase("ppo")
        restarted = entry["attempts"] > _attempt(gang[0])
        effect = f"{entry['outcome']}: {entry['message']:.100}" if restarted else "no restart"
        print(
            f"{number:3} {kind:15} at step {step:3}, over in {time.monotonic() - started:4.1f} s. {effect}", flush=True
        )


def differences(expected: PhaseFolder, found: PhaseFolder, steps: int) -> Iterator[str]:
    for ours, theirs in ((expected.model, found.model), (expected.ema_model, found.ema_model)):
        if (ours / "model.safetensors").read_bytes() != (theirs / "model.safetensors").read_bytes():
            yield f"the weights in {theirs} are not those in {ours}"
    logged = [json.loads(line)["step"] for line in found.metrics.read_text().splitlines()]
    if logged != list(range(1, steps + 1)):
        yield f"{found.metrics} does not have each step once: {logged}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--workspace", type=Path, required=True, help="the folder on this machine that holds the claim's files")
    add("--node-command", type=shlex.split, help="a command that takes a node's name, then stop, start, cut or join")
    add("--seed", type=int, action="append", help="repeat it for one run with faults per seed (default: 1)")
    add("--faults", type=int, default=20, help="the number of faults in each run (default: %(default)s)")
    add("--kinds", nargs="+", choices=FAULTS, default=list(FAULTS), help="the faults to draw from (default: all)")
    add("--claim", default="runs", help="the ReadWriteMany claim that the jobs use (default: %(default)s)")
    add("--namespace", default="default", help="the namespace of the claim and the jobs (default: %(default)s)")
    add("--operator-namespace", default="rlhf-system", help="where the chart is installed (default: %(default)s)")
    add("--spec", type=json.loads, default={}, help="JSON that is merged over the jobs' spec, such as an image")
    arguments = parser.parse_args()
    if not arguments.node_command and any(kind.endswith("-node") for kind in arguments.kinds):
        parser.error("node faults need --node-command; or leave them out of --kinds")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    kubectl, workspace = Kubectl(arguments.namespace), arguments.workspace
    # The name is new each time. Under an old name, the jobs would find finished results and train nothing.
    name, steps = f"chaos-{uuid.uuid4().hex[:6]}", STEPS_PER_FAULT * (arguments.faults + 1)
    spec = write_inputs(workspace, name, steps) | {"storage": {"claimName": arguments.claim}}
    spec = merge(spec, arguments.spec, "--spec")
    with submitted(kubectl, f"{name}-calm", spec) as job:
        expected = await_result(job, workspace)

    for seed in arguments.seed or [1]:
        generator, slow = random.Random(seed), workspace / name / "slow"
        slow.touch()
        with submitted(kubectl, f"{name}-seed-{seed}", spec) as job:
            faults = Faults(job, Kubectl(arguments.operator_namespace), arguments.node_command)
            disturb(faults, generator, draw_faults(generator, arguments.kinds, arguments.faults))
            slow.unlink()
            if found := list(differences(expected, await_result(job, workspace), steps)):
                sys.exit(f"Seed {seed}: " + "; ".join(found))
            print(
                f"Seed {seed}: the same weights after {arguments.faults} faults and {job.attempts()['ppo']} attempts."
            )
        if seconds := faults.eviction_seconds:
            figures = f"median {statistics.median(seconds):.1f} s, at most {max(seconds):.1f} s"
            print(f"From an eviction to new pods, the checkpoint included: {figures}.", flush=True)


if __name__ == "__main__":
    main()
