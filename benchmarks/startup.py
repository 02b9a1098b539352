"""The CPU time of a tiny five-phase `rlhf run`, as a ratio to importing torch, DeepSpeed and transformers once.

    python benchmarks/startup.py [TURNS]

Both sides run in turn, three times by default. The time is user plus system time, over every process that is started.
"""

import ctypes
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from measure import write_job

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
import tiny

PR_SET_CHILD_SUBREAPER = 36
TRAINING = {"maxSteps": 2, "batchSize": 4}
SPEC = {
    "model": "model",
    "data": {"sources": [{"path": "pairs.jsonl"}], "evalFraction": 0.2, "maxPromptTokens": 8, "maxResponseTokens": 8},
    **dict.fromkeys(("sft", "reward", "ppo"), TRAINING),
}
PHASES = ("prepare", "sft", "reward", "ppo", "evaluate")


def cpu_seconds(command):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, capture_output=True)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    # Processes that outlive their parent become our children, so that their time is counted too.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    ratios = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiny.write_model(folder / "model")
        tiny.write_pairs(folder / "pairs.jsonl", 48)
        job = write_job(folder / "job.yaml", "tiny", SPEC)
        for turn in range(int(sys.argv[1]) if sys.argv[1:] else 3):
            imports = cpu_seconds([sys.executable, "-c", "import torch, deepspeed, transformers"])
            run = cpu_seconds([Path(sys.executable).with_name("rlhf"), "run", job, "--output", folder / str(turn)])
            assert all((folder / str(turn) / "tiny" / phase / "result.json").exists() for phase in PHASES)
            ratios.append(run / imports)
            print(f"imports {imports:.1f} s, five phases {run:.1f} s: {ratios[-1]:.2f} times", flush=True)
    print(f"median {statistics.median(ratios):.2f} times")


if __name__ == "__main__":
    main()
