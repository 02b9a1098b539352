"""Where metrics go: metrics.jsonl, TensorBoard, Weights & Biases, the log, and the progress that rank 0 shows."""

import json
import logging
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from torch.utils.tensorboard import SummaryWriter

from rlhf_api.metrics import Progress, tensorboard_tag
from rlhf_api.runs import PhaseRequest, Sample, write_atomically
from rlhf_trainer.checkpoints.state import PlainState
from rlhf_trainer.storage.fence import Fence
from rlhf_trainer.telemetry.prometheus import serve
from rlhf_trainer.telemetry.wandb import tracking

logger = logging.getLogger(__name__)


class Telemetry(PlainState):
    """Every rank keeps the figures; only the leader, which has the fence, writes or serves them."""

    remembered = ("history",)

    def __init__(self, request: PhaseRequest, fence: Fence | None, progress_file: Path | None) -> None:
        self._request, self._fence, self._progress_file = request, fence, progress_file
        self._progress = Progress(phase=request.phase, key=request.key)
        self._resources = ExitStack()
        self.history: list[dict[str, Any]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @property
    def latest(self) -> dict[str, float]:
        return self._progress.metrics

    def begin(self, total_steps: int) -> None:
        """Writes the files afresh from the history, which leaves out any step that came after the checkpoint."""
        self._progress = self._progress.model_copy(update={"total_steps": total_steps})
        if self._fence:
            folder, hold = self._request.folder, self._resources.enter_context
            # New files, so that an earlier launch that still has the old ones open writes to nothing.
            for file in (folder.metrics, folder.samples):
                self._fence.publish_text("", file)
            self._fence.remove(folder.tensorboard)
            self._lines = hold(folder.metrics.open("a", encoding="utf-8", buffering=1))
            self._samples = hold(folder.samples.open("a", encoding="utf-8", buffering=1))
            self._board = hold(SummaryWriter(str(folder.tensorboard), flush_secs=10))
            self._track = hold(tracking(self._request))
        for entry in self.history:
            self._write(**entry)
        self._show()
        if self._fence and self._request.metrics_port is not None:
            self._resources.enter_context(serve(self._request, self._request.metrics_port, lambda: self._progress))

    def record(self, step: int, metrics: dict[str, float], samples: list[Sample]) -> None:
        """Step 0 is the evaluation before training."""
        entry: dict[str, Any] = {
            "step": step,
            # JSON has no NaN, so a figure that is not finite is written as null.
            "metrics": {name: value if math.isfinite(value) else None for name, value in metrics.items()},
            "samples": [sample.model_dump(exclude_none=True) for sample in samples],
        }
        self.history.append(entry)
        if self._fence:
            self._fence.check()
            figures = " ".join(f"{name}={value:.4g}" for name, value in metrics.items())
            logger.info(f"{self._request.phase} step {step}/{self._progress.total_steps} {figures}")
        self._write(**entry)
        self._show()

    def record_checkpoint(self, step: int, seconds: float | None) -> None:
        if seconds is not None:
            self._progress = self._progress.model_copy(
                update={"metrics": self.latest | {"checkpoint_seconds": seconds}}
            )
            if self._fence:
                logger.info(f"Saved the checkpoint of step {step} in {seconds:.2f} s.")

    def _show(self) -> None:
        if self._fence and self._progress_file:
            write_atomically(self._progress_file, self._progress.model_dump_json())

    def _write(self, step: int, metrics: dict[str, float | None], samples: list[dict[str, Any]]) -> None:
        finite = {name: value for name, value in metrics.items() if value is not None}
        shown = finite if step else {f"{name}_before": value for name, value in finite.items()}
        self._progress = self._progress.model_copy(update={"step": step, "metrics": self.latest | shown})
        if not self._fence:
            return
        if step:
            self._lines.write(json.dumps({"step": step, **metrics}) + "\n")
        self._samples.writelines(json.dumps(sample, ensure_ascii=False) + "\n" for sample in samples)
        for name, value in finite.items():
            self._board.add_scalar(tensorboard_tag(self._request.phase, name), value, step)
        self._track(step, finite)
