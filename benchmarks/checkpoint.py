"""Measures how long training waits for a checkpoint, for SFT on every weight of distilgpt2.

python benchmarks/checkpoint.py OUTPUT_FOLDER [--megabytes-per-second 50]

The wait is measured apart from the trainer's own figure: it is all the time outside any step while a checkpoint is
being saved, by the clock times of the steps' TensorBoard events.
"""

import argparse
import re
import statistics
import subprocess
import time
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path

import psutil
from measure import RLHF
from memory import GPT2, write_manifest
from slow_volume import slow_volume
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

CHECKPOINTS, EVERY_MINUTES, VOLUME_BYTES = 3, 0.75, 6 * 2**30
SAVED = re.compile(r"Saved the checkpoint of step (\d+) in ([\d.]+) s. Training waited ([\d.]+) s")


def train(manifest, output, limit):
    """Trains until enough checkpoints have been saved. Returns the phase's folder and the log's lines on them."""
    phase, saves = output / "memory/sft", []
    command = psutil.Popen([*RLHF, "run", manifest, "--output", output], preexec_fn=limit)
    try:
        while len(saves) < CHECKPOINTS:
            if command.poll() is not None:
                raise subprocess.CalledProcessError(command.returncode, command.args)
            time.sleep(1)
            saves = SAVED.findall((phase / "trainer.log").read_text()) if (phase / "trainer.log").exists() else []
    finally:
        if command.poll() is None:
            children = command.children(recursive=True)
            command.terminate()
            psutil.wait_procs([command, *children])
    return phase, saves


def report(phase, saves):
    steps = EventAccumulator(str(phase / "tensorboard"), {"scalars": 0}).Reload().Scalars("sft/step_seconds")
    size = next(phase.glob("checkpoints/step-*/rank-0.safetensors")).stat().st_size / 1e6
    beside = set()
    for step, seconds, own in ((int(step), float(seconds), float(own)) for step, seconds, own in saves):
        began = steps[step - 1].wall_time
        during = [pair for pair in pairwise(steps) if began <= pair[0].wall_time <= began + seconds]
        waited = sum(later.wall_time - earlier.wall_time - later.value for earlier, later in during)
        beside |= {later.step for _, later in during}
        print(
            f"Step {step}: {size:.0f} MB in {seconds:.1f} s ({size / seconds:.0f} MB/s). Training waited "
            f"{waited:.2f} s, which is {waited / seconds:.1%} of that. The trainer's own figure is {own:.2f} s."
        )
    for name, chosen in (("beside a write", True), ("at other times", False)):
        if times := [step.value for step in steps[1:] if (step.step in beside) == chosen]:
            print(f"The median of the {len(times)} steps {name} is {statistics.median(times):.2f} s.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="a new folder, on the disk to measure")
    parser.add_argument("--megabytes-per-second", type=int, help="train on a volume slowed to this; needs root")
    arguments = parser.parse_args()
    folder, speed = arguments.output.absolute(), arguments.megabytes_per_second
    folder.mkdir(parents=True)
    settings, checkpoint = {"maxSteps": 10**6, "batchSize": 1}, {"everyMinutes": EVERY_MINUTES, "keep": 1}
    manifest = write_manifest(folder, GPT2, "sft", settings, {"precision": "fp32"}, checkpoint=checkpoint)
    with slow_volume(folder, VOLUME_BYTES, speed * 10**6) if speed else nullcontext((folder, None)) as (output, limit):
        report(*train(manifest, output, limit))


if __name__ == "__main__":
    main()
