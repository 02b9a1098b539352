"""Runs a manifest as a user would, and measures its time and memory from outside."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

# The `rlhf` command. Unlike the installed script, this also works when the project is only on PYTHONPATH.
RLHF = [sys.executable, "-P", "-c", "from rlhf_cli.main import main; main()"]


def write_job(path, name, spec):
    job = {"apiVersion": "rlhf.dev/v1alpha1", "kind": "RLHFJob", "metadata": {"name": name}, "spec": spec}
    path.write_text(json.dumps(job))
    return path


def run_measured(manifest, output):
    return measure([*RLHF, "run", manifest, "--output", output])


def measure(arguments, has_begun=lambda: False, look=lambda: None, **options):
    """Runs a command, and returns its seconds and its peak memory. Raises if the command fails. Linux only.

    `peak_mib` is the largest sum, over processes that were alive together, of each one's peak resident memory.
    Four times a second, `look` is called, and `has_begun` is asked whether the start-up is over (`start_seconds`).
    """
    started, peak, begun = time.monotonic(), 0, {}
    largest = {}  # for each phase, by its launcher's process id: the peak of the largest process
    command = psutil.Popen(arguments, **options)
    while command.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            marks = [_high_water_kib(process) for process in _counted_processes(command)]
            peak = max(peak, sum(marks))
            # A forked rank descends from the fork server, not from its launcher, but only one phase runs at a time.
            for launcher in _launchers(command, arguments):
                largest[launcher.pid] = max(largest.get(launcher.pid, 0), *marks)
        look()
        if not begun and has_begun():
            begun = {"start_seconds": round(time.monotonic() - started, 1)}
        time.sleep(0.25)
    if command.returncode:
        raise subprocess.CalledProcessError(command.returncode, arguments)
    peaks = {"peak_mib": peak // 1024, "last_rank_peak_mib": [0, *largest.values()][-1] // 1024}
    return {"seconds": round(time.monotonic() - started, 1), **peaks, **begun}


def _launchers(command, arguments):
    """Returns the command's forks. "All but the fork server" would not do: while that exits, it has no command line."""
    return [child for child in command.children() if child.cmdline() == list(map(str, arguments))]


def _counted_processes(command):
    """Returns the command and its descendants, without the fork server's idle copies that each wait for one rank."""
    servers = _running(command.children(), "rlhf_trainer.fork_server")
    idle_copies = {copy for server in servers for copy in server.children()}
    return [process for process in [command, *command.children(recursive=True)] if process not in idle_copies]


def _running(processes, module):
    return [process for process in processes if module in process.cmdline()]


def _high_water_kib(process):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) for line in lines if line.startswith("VmHWM")), 0)
