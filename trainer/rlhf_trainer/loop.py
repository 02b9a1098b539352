"""The one loop that serves every phase: steps, evaluation, checkpoints, stopping, metrics and the result."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from rlhf_api.conflicts import compute_field
from rlhf_api.outcomes import Diverged, Hung, InvalidData, InvalidSpec, Outcome, Report, Unreachable
from rlhf_api.runs import Sample
from rlhf_trainer.checkpoints.checkpointer import Checkpointer
from rlhf_trainer.checkpoints.state import PlainState, Stateful
from rlhf_trainer.context import Context
from rlhf_trainer.runtime.heartbeat import Cancelled
from rlhf_trainer.schedule import seed_global_streams
from rlhf_trainer.storage.fence import Fence
from rlhf_trainer.telemetry.recorder import Telemetry

# How many held-out prompts are answered in samples.jsonl at each evaluation.
SAMPLE_COUNT = 6


@dataclass(frozen=True)
class StepResult:
    metrics: dict[str, float]
    tokens: int  # prompts and responses, over all ranks
    breach: str | None = None  # why training must not go on


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    samples: list[Sample] = field(default_factory=list)
    breach: str | None = None


class Phase(Protocol):
    """Each method is called on every rank, and returns the same on all of them.

    `step` and `evaluate` may raise Cancelled or a reward's failure, but only before they have changed any of `states`.
    """

    total_steps: int
    states: dict[str, Stateful]

    def step(self, step: int) -> StepResult: ...

    def evaluate(self, step: int) -> Evaluation: ...

    def save(self, metrics: dict[str, float], fence: Fence | None) -> None: ...

    def salvage(self, fence: Fence | None) -> str:
        """Saves what is worth keeping of a run that diverged, and says what that is."""


PhaseBuilder = Callable[[Context], Phase]


class Position(PlainState):
    """The order of rows, the schedules and every random stream follow from the step."""

    remembered = ("step", "unrecorded")

    def __init__(self) -> None:
        self.step = 0
        # The last step's metrics, until its evaluation is done too.
        self.unrecorded: dict[str, float] | None = {}


def train(build: PhaseBuilder, context: Context, progress_file: Path | None) -> Report:
    request, ranks = context.request, context.ranks
    with Fence(request.folder.path) if ranks.is_leader else nullcontext() as fence:
        # The launch that was just fenced off may have finished since the launcher looked.
        report = ranks.from_leader(request.folder.read_result) or _run(build, context, fence, progress_file)
        if fence and report.outcome == Outcome.SUCCEEDED:
            fence.remove(request.folder.checkpoints)
    # No node may say that the phase is done before the result is there.
    ranks.barrier()
    return report


def _run(build: PhaseBuilder, context: Context, fence: Fence | None, progress_file: Path | None) -> Report:
    request, position, started = context.request, Position(), time.monotonic()
    phase = build(context)
    with Telemetry(request, fence, progress_file) as telemetry:
        checkpointer = Checkpointer(
            request, {**phase.states, "loop": position, "telemetry": telemetry}, context.ranks, fence
        )
        checkpointer.resume()
        telemetry.begin(phase.total_steps)
        context.ranks.heartbeat.begin_training()
        try:
            if not _run_steps(phase, context, position, checkpointer, telemetry):
                telemetry.record_checkpoint(position.step, checkpointer.save(position.step))
                where = f"Saved after step {position.step}" if position.step else "Stopped before step 1"
                report = request.report(Outcome.INTERRUPTED, f"{where} of {phase.total_steps}.")
                return report.model_copy(update={"steps": position.step})
        except (InvalidData, Hung, Unreachable):
            # A reward has failed, on every rank and before anything was learnt from it.
            checkpointer.save(position.step)
            raise
        except Diverged as error:
            report = request.report(Outcome.DIVERGED, f"{error} {phase.salvage(fence)}")
        else:
            phase.save(telemetry.latest, fence)
            report = request.report(Outcome.SUCCEEDED)
        ending = {"steps": position.step, "metrics": telemetry.latest, "seconds": time.monotonic() - started}
        report = report.model_copy(update=ending)
    if fence:
        fence.publish_text(report.model_dump_json(indent=2) + "\n", request.folder.result)
    return report


def _run_steps(
    phase: Phase, context: Context, position: Position, checkpointer: Checkpointer, telemetry: Telemetry
) -> bool:
    """Returns whether the phase got to its end, rather than being asked to stop."""
    with suppress(Cancelled):
        while True:
            if position.unrecorded is not None:
                _evaluate_and_record(phase, context, position.step, position.unrecorded, telemetry)
                position.unrecorded = None
            if position.step == phase.total_steps:
                return True
            votes = context.ranks.gather((context.ranks.heartbeat.beat(), checkpointer.is_due(position.step)))
            if not all(go_on for go_on, _ in votes):
                break
            if any(is_due for _, is_due in votes):
                telemetry.record_checkpoint(position.step, checkpointer.save(position.step))
            metrics, breach = _take_step(phase, context, position.step + 1)
            position.step, position.unrecorded = position.step + 1, metrics
            if breach:
                telemetry.record(position.step, metrics, [])
                raise Diverged(f"At step {position.step}, {breach}.")
    return False


def _take_step(phase: Phase, context: Context, step: int) -> tuple[dict[str, float], str | None]:
    seed_global_streams(context.spec.seed, step, context.ranks.rank)
    started = time.perf_counter()
    result = phase.step(step)
    seconds = time.perf_counter() - started
    metrics = {**result.metrics, "step_seconds": seconds, "tokens_per_second": result.tokens / seconds}
    return metrics, result.breach or _not_finite(metrics, context)


def _evaluate_and_record(
    phase: Phase, context: Context, step: int, metrics: dict[str, float], telemetry: Telemetry
) -> None:
    every = context.settings.eval_every_steps
    evaluation = Evaluation({})
    if step in (0, phase.total_steps) or (every and step % every == 0):
        seed_global_streams(context.spec.seed, 0, context.ranks.rank)
        evaluation = phase.evaluate(step)
    telemetry.record(step, metrics | evaluation.metrics, evaluation.samples)
    if step and (breach := evaluation.breach or _not_finite(evaluation.metrics, context)):
        raise Diverged(f"At step {step}, {breach}.")


def _not_finite(metrics: dict[str, float], context: Context) -> str | None:
    problem = next((f"{name} is {value}" for name, value in metrics.items() if not math.isfinite(value)), None)
    # Divergence is final under its key, and the likeliest cure here is in no key.
    if problem and context.compute.precision == "fp16":
        field = compute_field(context.spec, context.phase, "precision")
        raise InvalidSpec(f"{field}: in fp16, {problem}. Use bf16 or fp32, or a lower learningRate.")
    return problem and f"{problem}; try a lower learningRate"
