"""Runs one phase on this node, and reports how it ended. It imports no torch, so a finished phase costs nothing.

torchrun exits 1 for a crash and for SIGTERM alike, so the outcome comes from the reports that the ranks leave.
"""

import argparse
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from rlhf_api.logs import configure_logging
from rlhf_api.outcomes import MEMORY_ADVICE, Outcome, PhaseError, Report
from rlhf_api.runs import RENDEZVOUS_PORT, PhaseRequest
from rlhf_api.spec import runs_as_gang
from rlhf_report.page import update_report
from rlhf_trainer.runtime.log_relay import redactor_for, relaying
from rlhf_trainer.runtime.scratch import Scratch
from rlhf_trainer.runtime.supervisor import Ending, Supervisor
from rlhf_trainer.storage.disk import describe_disk_error
from rlhf_trainer.storage.reuse import reuse_phase

logger = logging.getLogger("rlhf_trainer.launch")


# Past startTimeoutSeconds, so that a peer which never starts is reported by the operator, with the cause.
RENDEZVOUS_MARGIN_SECONDS = 120
WORKER = "rlhf_trainer.worker"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--request", type=Path, required=True, help="the phase request, as JSON")
    parser.add_argument("--report", type=Path, required=True, help="where to write how the phase ended")
    parser.add_argument("--progress", type=Path, help="a file for rank 0 to keep its progress in")
    parser.add_argument("--node-rank", type=int, default=0)
    arguments = parser.parse_args()
    configure_logging("launcher")
    try:
        request = PhaseRequest.model_validate_json(arguments.request.read_bytes())
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        sys.exit(f"This trainer cannot read its request ({field}: {first['msg']}). Use the operator's version.")

    note = partial(_report_in_case_of_a_kill, request, arguments.report)
    supervisor = Supervisor(request.spec.checkpoint.grace_seconds, request.spec.stall_timeout_seconds, note)
    redact = redactor_for(request.spec)
    with relaying(redact) as log:
        report = _without_training(request, arguments.node_rank) or _run(request, arguments, supervisor, log)
    report = report.model_copy(update={"message": redact(report.message)})
    if report.outcome.retryable:
        report = report.model_copy(update={"steps": max(request.folder.checkpoint_steps(), default=0)})
    arguments.report.write_text(report.termination_message(), encoding="utf-8")
    # An interrupted launch may have been superseded, and has no time to spare.
    if arguments.node_rank == 0 and report.outcome is not Outcome.INTERRUPTED:
        update_report(request, report, warn=lambda text: logger.warning(text.removeprefix("WARNING: ")))
    logger.info(f"{request.phase}: {report.outcome}. {report.message}".strip())
    sys.exit(report.outcome.exit_code)


def _report_in_case_of_a_kill(request: PhaseRequest, file: Path) -> None:
    """A container that runs out of memory is killed whole. Its checkpoints must still count as progress."""
    with suppress(OSError):
        if steps := request.folder.checkpoint_steps():
            report = request.report(Outcome.CRASHED, "The trainer was killed before it could report.")
            file.write_text(report.model_copy(update={"steps": steps[0]}).termination_message(), encoding="utf-8")


def _without_training(request: PhaseRequest, node_rank: int) -> Report | None:
    try:
        if node_rank == 0:
            request.folder.path.mkdir(parents=True, exist_ok=True)
            request.run.point_at(request.phase, request.key)
        result = request.folder.read_result()
        if result and result.outcome == Outcome.SUCCEEDED and node_rank == 0:
            shutil.rmtree(request.folder.checkpoints, ignore_errors=True)  # left by a kill just after the result
        return result or reuse_phase(request, node_rank)
    except OSError as error:
        if message := describe_disk_error(error, request.run.path):
            return request.report(Outcome.CRASHED, message)
        message = f"The run folder {request.run.path} must be writable and allow links: {error.strerror}."
        return request.report(Outcome.INVALID_SPEC, message)
    except ValidationError:
        message = f"{request.folder.result} is damaged. Restore it, or delete its folder to run the phase again."
        return request.report(Outcome.INVALID_DATA, message)
    except PhaseError as error:
        return request.report(error.outcome, str(error))


def _run(request: PhaseRequest, arguments: argparse.Namespace, supervisor: Supervisor, log: int) -> Report:
    processes = (request.processes or _local_processes(request)) if runs_as_gang(request.phase) else 1
    with tempfile.TemporaryDirectory(prefix="rlhf-", ignore_cleanup_errors=True) as folder:
        scratch = Scratch(Path(folder))
        command = [sys.executable, *_torchrun(request, processes, arguments.node_rank), "-m", WORKER, str(os.getpid())]
        command += [str(arguments.request), folder, *([str(arguments.progress)] if arguments.progress else [])]
        ending = supervisor.run(command, _environment(request, processes), scratch, log)
        return choose_report(request, scratch.reports(), ending, scratch.silent_ranks())


def choose_report(request: PhaseRequest, reports: list[Report], ending: Ending, silent: Sequence[str] = ()) -> Report:
    """`reports` are oldest first, and `silent` are the ranks that left none."""
    spec = request.spec
    # Once one rank fails, the others only report their lost connection, and may be quicker about it.
    reports = sorted(reports, key=lambda report: report.lost_peer)
    if final := [report for report in reports if not report.outcome.retryable]:
        return final[0]
    if ending.hung:
        message = f"No progress for {spec.stall_timeout_seconds} s (spec.stallTimeoutSeconds). The log has each stack."
        return request.report(Outcome.HUNG, message)
    killed_here = bool(silent and reports and reports[0].lost_peer)
    if reports and not killed_here and (not ending.interrupted or reports[0].outcome == Outcome.INTERRUPTED):
        return reports[0]
    if ending.out_of_grace:
        grace = f"spec.checkpoint.graceSeconds ({spec.checkpoint.grace_seconds})"
        return request.report(Outcome.INTERRUPTED, f"Stopped without saving: that took longer than {grace}.")
    if ending.interrupted:
        return request.report(
            Outcome.INTERRUPTED, f"Stopped without saving. {reports[0].message if reports else ''}".strip()
        )
    who = f"Rank {' or '.join(silent)}" if silent else "A trainer process"
    message = f"{who} ended without a report (exit code {ending.exit_code}), perhaps killed for memory."
    return request.report(Outcome.CRASHED, f"{message} If so: {MEMORY_ADVICE}")


def _torchrun(request: PhaseRequest, processes: int, node_rank: int) -> list[str]:
    if not runs_as_gang(request.phase):
        return []
    options = ["-m", "torch.distributed.run", f"--nnodes={request.nodes}", f"--nproc-per-node={processes}"]
    if request.nodes == 1:
        return [*options, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [
        *options,
        f"--node-rank={node_rank}",
        f"--master-addr={request.leader_host}",
        f"--master-port={RENDEZVOUS_PORT}",
        f"--rdzv-conf=timeout={request.spec.start_timeout_seconds + RENDEZVOUS_MARGIN_SECONDS}",
    ]


def _local_processes(request: PhaseRequest) -> int:
    """A manifest written for eight GPUs a node should still run on a machine with fewer."""
    compute = request.spec.compute_for(request.phase)
    if not compute.gpus_per_node:
        return compute.processes
    count = subprocess.check_output([sys.executable, "-c", "import torch; print(torch.cuda.device_count())"])
    return max(1, min(compute.gpus_per_node, int(count)))


def _environment(request: PhaseRequest, processes: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    defaults = {
        # torchrun would give each of several ranks one thread, however many cores there are.
        "OMP_NUM_THREADS": str(max(1, cores // processes)),
        # Huge pages for large tensors: on a CPU, faulting in small ones takes a quarter of a step.
        "THP_MEM_ALLOC_ENABLE": "1",
        # For when torchrun is signalled too. Its own default is 30 s.
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(request.spec.checkpoint.grace_seconds),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "PYTHONUNBUFFERED": "1",
    }
    if request.nodes == 1 and sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    # Keeps the working directory, which holds users' files, off the import path.
    fixed = {"PYTHONSAFEPATH": "1"}
    if runs_as_gang(request.phase) and not request.spec.compute_for(request.phase).gpus_per_node:
        fixed["CUDA_VISIBLE_DEVICES"] = ""
    return {**defaults, **os.environ, **fixed}


if __name__ == "__main__":
    main()
