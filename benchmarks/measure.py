"""Runs a manifest as a user would, and measures its time and memory from outside."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil


def write_job(path, name, spec):
    job = {"apiVersion": "rlhf.dev/v1alpha1", "kind": "RLHFJob", "metadata": {"name": name}, "spec": spec}
    path.write_text(json.dumps(job))
    return path


def run_measured(manifest, output):
    return measure([Path(sys.executable).with_name("rlhf"), "run", manifest, "--output", output])


def measure(arguments, has_begun=lambda: False, look=lambda: None, **options):
    """Peak memory is the kernel's high-water mark for each process, summed over those alive together (Linux)."""
    started, peak, begun = time.monotonic(), 0, {}
    largest = {}  # by launcher, and so by phase: the peak of its largest process
    command = psutil.Popen(arguments, **options)
    while command.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            peak = max(peak, sum(map(_high_water_kib, [command, *command.children(recursive=True)])))
            for launcher in command.children():
                marks = map(_high_water_kib, launcher.children(recursive=True))
                largest[launcher.pid] = max([largest.get(launcher.pid, 0), *marks])
        look()
        if not begun and has_begun():
            begun = {"start_seconds": round(time.monotonic() - started, 1)}
        time.sleep(0.25)
    if command.returncode:
        raise subprocess.CalledProcessError(command.returncode, arguments)
    peaks = {"peak_mib": peak // 1024, "last_rank_peak_mib": [0, *largest.values()][-1] // 1024}
    return {"seconds": round(time.monotonic() - started, 1), **peaks, **begun}


def _high_water_kib(process):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) for line in lines if line.startswith("VmHWM")), 0)
