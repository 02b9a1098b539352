"""One rank's entry point: builds the requested phase, runs it, and leaves a report for the launcher."""

import os
import re
import sys
import traceback
from pathlib import Path

import torch
import transformers

from rlhf_api.logs import configure_logging
from rlhf_api.outcomes import MEMORY_ADVICE, Outcome, PhaseError, Report
from rlhf_api.renames import renamed_keywords
from rlhf_api.runs import PhaseRequest
from rlhf_api.spec import runs_as_gang
from rlhf_trainer.runtime.heartbeat import Cancelled, Heartbeat, end_with
from rlhf_trainer.runtime.remote_code import TRUST_REMOTE_CODE
from rlhf_trainer.runtime.scratch import Scratch
from rlhf_trainer.storage.disk import describe_disk_error

# gloo raises a plain RuntimeError, so only its words tell.
_LOST_PEER = re.compile(r"Connection (closed|reset) by (remote )?peer|gloo/transport|remote process exited")


@renamed_keywords(vigil="heartbeat")
def run_phase(request: PhaseRequest, progress_file: Path | None = None, heartbeat: Heartbeat | None = None) -> Report:
    configure_logging(f"rank {os.environ.get('RANK', 0)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    TRUST_REMOTE_CODE.set(request.spec.trust_remote_code)
    # Imported here, because prepare and export have no use for DeepSpeed, which takes seconds to load.
    if request.phase == "prepare":
        from rlhf_trainer.prepare.phase import prepare

        return prepare(request)
    if request.phase == "export":
        from rlhf_trainer.phases.export import export

        return export(request)

    from rlhf_trainer.context import Context
    from rlhf_trainer.loop import PhaseBuilder, train
    from rlhf_trainer.phases.dpo import DpoPhase
    from rlhf_trainer.phases.evaluate import evaluate
    from rlhf_trainer.phases.reward import RewardPhase
    from rlhf_trainer.phases.sft import SftPhase
    from rlhf_trainer.ppo.phase import PpoPhase

    context = Context.start(request, request.phase, heartbeat)
    if request.phase == "evaluate":
        return evaluate(context)
    builders: dict[str, PhaseBuilder] = {"sft": SftPhase, "dpo": DpoPhase, "reward": RewardPhase, "ppo": PpoPhase}
    return train(builders[request.phase], context, progress_file)


def report_failure(request: PhaseRequest, error: Exception, rank: str) -> Report:
    if isinstance(error, PhaseError):
        return request.report(error.outcome, str(error))
    if isinstance(error, Cancelled):  # from evaluate, which has nothing to save
        return request.report(Outcome.INTERRUPTED, "Stopped before its end.")
    if message := describe_disk_error(error, request.run.path):
        return request.report(Outcome.CRASHED, message)
    traceback.print_exception(error)
    summary = f"Rank {rank}: {type(error).__name__}: {error}"
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return request.report(Outcome.OUT_OF_MEMORY, f"Out of memory. {MEMORY_ADVICE} {summary}")
    lost_peer = isinstance(error, torch.distributed.DistNetworkError) or bool(_LOST_PEER.search(str(error)))
    return request.report(Outcome.CRASHED, summary).model_copy(update={"lost_peer": lost_peer})


def main() -> None:
    end_with(launcher=int(sys.argv[1]))
    request_file, scratch_folder, *progress_file = map(Path, sys.argv[2:])
    request = PhaseRequest.model_validate_json(request_file.read_bytes())
    rank, scratch = os.environ.get("RANK", "0"), Scratch(scratch_folder)
    heartbeat = Heartbeat(scratch)
    if runs_as_gang(request.phase):  # the others have nothing to save, and may copy files for hours
        heartbeat.start(rank)
    try:
        report, exit_code = run_phase(request, next(iter(progress_file), None), heartbeat), 0
    except Exception as error:
        report, exit_code = report_failure(request, error, rank), 1
    scratch.leave_report(report)
    sys.stdout.flush()
    sys.stderr.flush()
    # A clean shutdown of the process group would wait for peers that may be gone.
    os._exit(exit_code)


if __name__ == "__main__":
    main()
