"""Compares the time to save a checkpoint with the time of a step, for PPO on distilgpt2 with a separate critic.

python benchmarks/checkpoint.py OUTPUT_FOLDER
"""

import argparse
import json
import re
import statistics
from pathlib import Path

from measure import run_measured
from memory import GPT2, write_manifest

DEFAULT_INTERVAL_SECONDS = 15 * 60


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="a new folder, on the disk to measure")
    folder = parser.parse_args().output
    folder.mkdir(parents=True)
    run_measured(write_manifest(folder, GPT2, "ppo", {"maxSteps": 4}, checkpoint={"everySteps": 1}), folder)

    phase = folder / "memory/ppo"
    saves = re.findall(r"Saved the checkpoint of step \d+ in ([\d.]+) s", (phase / "trainer.log").read_text())
    save = statistics.median(map(float, saves))
    step = statistics.median(json.loads(line)["step_seconds"] for line in (phase / "metrics.jsonl").open())
    print(f"A checkpoint takes {save:.1f} s and a step {step:.1f} s: {save / step:.0%} of a step,")
    print(f"and {save / DEFAULT_INTERVAL_SECONDS:.1%} of the run at the default interval.")


if __name__ == "__main__":
    main()
