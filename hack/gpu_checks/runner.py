"""Runs one part's commands within their time limits, and keeps the part's result file up to date meanwhile."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TextIO

import psutil

from gpu_checks.bundles import ROOT
from gpu_checks.parts import WORK, Command

SAVE_EVERY_SECONDS = 2
# These keep a result file to a few MiB, however much a command prints.
LOG_LINES, TRAINER_LOG_LINES, LINE_LENGTH = 2000, 80, 1000
# The logs that `rlhf run` and the benchmarks leave in a work folder.
TRAINER_LOG_NAMES = ("trainer.log", "log")


def run_part(commands: Sequence[Command], file: Path, time_factor: float = 1, rehearse: bool = False) -> dict[str, Any]:
    """Runs every command, even after one fails, and returns the result that it has written to `file`.

    The file is rewritten every few seconds, so it has the figures and log so far even if this process is killed.
    """
    result: dict[str, Any] = {"status": "running", "rehearsal": rehearse, "seconds": 0, "commands": {}}
    started = deadline = time.monotonic()

    def save() -> None:
        result["seconds"] = round(time.monotonic() - started, 1)
        staged = file.with_suffix(".tmp")
        staged.write_text(json.dumps(result, indent=1) + "\n")
        staged.replace(file)

    for command in commands:
        print(f"== {file.stem}: {command.name}", flush=True)
        deadline += command.seconds * time_factor
        record = result["commands"][command.name] = {"status": "running", "figures": {}, "warnings": [], "log": []}
        _run_command(command, rehearse, deadline, record, save)
        if record["status"] == "interrupted":
            break
    statuses = {record["status"] for record in result["commands"].values()}
    result["status"] = next(
        (status for status in ("interrupted", "failed", "timed out") if status in statuses), "passed"
    )
    save()
    return result


def _run_command(
    command: Command, rehearse: bool, deadline: float, record: dict[str, Any], save: Callable[[], None]
) -> None:
    """Runs the command in a temporary work folder, and fills in `record`."""
    with tempfile.TemporaryDirectory(prefix="rlhf-gpu-", ignore_cleanup_errors=True) as folder:
        work, log = Path(folder, "work"), Path(folder, "output")
        work.mkdir()
        words = [*command.arguments, *(command.rehearsal_arguments if rehearse else ())]
        arguments = [sys.executable, *(word.replace(WORK, str(work)) for word in words)]
        with log.open("w") as writer, log.open(errors="replace") as reader:

            def update() -> None:
                _echo(reader)
                record["log"] = _last_lines(log, LOG_LINES)
                with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):  # not yet, or half, written
                    record["figures"] = json.loads((work / command.figures_file).read_text())
                save()

            process = subprocess.Popen(arguments, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=writer, stderr=writer)
            record["status"] = _follow(process, deadline, update)
            record |= _from_trainer_logs(work, with_endings=record["status"] != "passed")
            update()


def _follow(process: subprocess.Popen[bytes], deadline: float, update: Callable[[], None]) -> str:
    """Waits for the process and returns its status. Kills whatever it leaves running, which might hold the GPU."""
    # Tracked as they appear: a trainer runs in a session of its own, and may outlive its parent.
    family = {parent := psutil.Process(process.pid)}
    try:
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                exit_code = process.wait(max(0, min(SAVE_EVERY_SECONDS, deadline - time.monotonic())))
                return "failed" if exit_code else "passed"
            family.update(parent.children(recursive=True))
            if time.monotonic() >= deadline:
                return "timed out"
            update()
    except KeyboardInterrupt:
        with contextlib.suppress(psutil.NoSuchProcess):
            family.update(parent.children(recursive=True))
        return "interrupted"
    finally:
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def _from_trainer_logs(work: Path, with_endings: bool) -> dict[str, Any]:
    """Collects the logs' warnings, such as a fast path that was turned off, and optionally the newest logs' ends."""
    logs = {file.resolve() for name in TRAINER_LOG_NAMES for file in work.rglob(name) if file.is_file()}
    lines = (line for file in logs for line in _last_lines(file, LOG_LINES))
    warnings = sorted({line[line.index("WARNING: ") :] for line in lines if "WARNING: " in line})
    found: dict[str, Any] = {"warnings": warnings[:TRAINER_LOG_LINES]}
    if with_endings:
        newest = sorted(logs, key=lambda file: file.stat().st_mtime)[-5:]
        found["trainer_logs"] = {str(file): _last_lines(file, TRAINER_LOG_LINES) for file in newest}
    return found


def _last_lines(file: Path, count: int) -> list[str]:
    return [line[:LINE_LENGTH] for line in file.read_text(errors="replace").splitlines()[-count:]]


def _echo(reader: TextIO) -> None:
    print(reader.read(), end="", flush=True)
