"""Records what a release promises, in tests/promises/. Run it once, on the commit that is released.

It writes <commit>.json, which lists the public Python names, flags, Helm values and metric names, and
<commit>-<method>.tar.xz, which holds a run that was stopped in the middle of a phase.
"""

import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests/support"))

import harness  # noqa: E402
import surface  # noqa: E402
import tiny  # noqa: E402

REWARD = "def score(completion_ids, **_):\n    return [sum(ids) % 7 for ids in completion_ids]\n"
GRPO = {"advantage": "grpo", "samplesPerPrompt": 4, "rewards": [{"name": "sum", "function": "reward.py:score"}]}
STEPS = {"maxSteps": 4, "batchSize": 8, "learningRate": 3e-4}
STOPPED_RUNS = {
    "dpo": {"phases": ["dpo"], "dpo": STEPS},
    "grpo": {"phases": ["ppo"], "ppo": STEPS | GRPO},
}


def store_stopped_run(base, spec, archive):
    """Stops the run after step 2, on two ranks. expected.json holds the metrics of a run that was not stopped."""
    tiny.write_model(base / "model", hidden_size=8, intermediate_size=8, head_dim=2, num_hidden_layers=1)
    tiny.write_pairs(base / "pairs.jsonl", 40)
    (base / "reward.py").write_text(REWARD)
    (phase,) = spec["phases"]
    stopped, undisturbed = harness.prepare(base, "stored", **spec), harness.train(base, "undisturbed", **spec)
    harness.train_on_ranks([stopped], ranks=2, stop_after=2)
    request = stopped.prepared.model_dump(mode="json", exclude={"base_folder", "runs_root"})
    (base / "expected.json").write_text(json.dumps({"request": request, phase: undisturbed.learnt(phase)}))

    def without_machine_names(entry):
        entry.uname = entry.gname = ""
        return None if "tensorboard" in entry.name else entry

    with tarfile.open(archive, "w:xz") as tar:
        tar.add(base / "expected.json", "expected.json", filter=without_machine_names)
        tar.add(base / "runs/stored", "stored", filter=without_machine_names)


def main():
    commit = subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], cwd=ROOT, text=True).strip()
    with tempfile.TemporaryDirectory() as scratch:
        promised = {
            "commands": surface.command_line(),
            "helm_values": surface.helm_values(),
            "operator_series": surface.operator_series(),
            "trainer_metrics": surface.trainer_metrics(Path(scratch, "metrics")),
            "python": {
                name: None if listed is None else ", ".join(listed) for name, listed in surface.python_names().items()
            },
        }
        (ROOT / f"tests/promises/{commit}.json").write_text(json.dumps(promised, indent=1) + "\n")
        for method, spec in STOPPED_RUNS.items():
            store_stopped_run(Path(scratch, method), spec, ROOT / f"tests/promises/{commit}-{method}.tar.xz")


if __name__ == "__main__":
    main()
