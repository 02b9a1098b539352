"""The launcher's watch over its ranks: stop signals, the grace period, and the hang watchdog."""

import logging
import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from rlhf_trainer.runtime.scratch import Scratch

logger = logging.getLogger(__name__)


POLL_SECONDS = 0.1
NOTE_SECONDS = 2.0
STACK_DUMP_SECONDS = 1.0
# Peers on other nodes fall silent at the same moment. This lets them print their stacks before ours go.
PEER_DUMP_SECONDS = 2.0


@dataclass(frozen=True)
class Ending:
    exit_code: int
    interrupted: bool = False
    out_of_grace: bool = False
    hung: bool = False


class Supervisor:
    def __init__(self, grace_seconds: float, stall_seconds: float, note_progress: Callable[[], None]) -> None:
        """`note_progress` is called now and then while the ranks work."""
        self._note_progress = note_progress
        self._grace_seconds, self._stall_seconds = grace_seconds, stall_seconds
        self._signalled_at: list[float] = []
        self._impatient = False
        # Repeats change nothing: a machine that shuts down signals both us and the `rlhf run` that passes it on.
        for stop in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(stop, lambda *_: self._signalled_at.append(time.monotonic()))
        signal.signal(signal.SIGQUIT, lambda *_: setattr(self, "_impatient", True))

    def run(self, command: list[str], environment: dict[str, str], scratch: Scratch, log: int) -> Ending:
        child = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        try:
            return self._watch(child, scratch)
        finally:
            # torchrun gives each rank a session of its own, so they would outlive it.
            _signal_ranks(scratch, signal.SIGKILL)
            child.kill()
            child.wait()

    def _watch(self, child: subprocess.Popen[bytes], scratch: Scratch) -> Ending:
        pulses: dict[int, float] = {}
        progressed_at = noted_at = time.monotonic()
        while (exit_code := child.poll()) is None:
            now = time.monotonic()
            if self._impatient:
                return Ending(-signal.SIGKILL, interrupted=True)
            if self._signalled_at:
                # Not passed on to torchrun, which would kill the ranks after a grace period of its own.
                scratch.stop.touch()
                out_of_grace = now > self._signalled_at[0] + self._grace_seconds
                if out_of_grace or not scratch.training.exists():
                    return Ending(-signal.SIGKILL, interrupted=True, out_of_grace=out_of_grace)
            # Until a rank has a beat, the gang is still meeting.
            if (latest := scratch.pulses()) != pulses or not latest:
                pulses, progressed_at = latest, now
            elif now > progressed_at + self._stall_seconds and not self._signalled_at:
                _print_stacks(scratch)
                return Ending(-signal.SIGKILL, hung=True)
            if progressed_at > noted_at + NOTE_SECONDS:
                self._note_progress()
                noted_at = now
            time.sleep(POLL_SECONDS)
        return Ending(exit_code, interrupted=bool(self._signalled_at))


def _print_stacks(scratch: Scratch) -> None:
    for process in scratch.pulses():
        logger.info(f"No progress. The stack of process {process}, rank {scratch.rank_of(process)}:")
        with suppress(ProcessLookupError):
            os.kill(process, signal.SIGUSR1)
        time.sleep(STACK_DUMP_SECONDS)  # one at a time, or their lines would mix
    time.sleep(PEER_DUMP_SECONDS)


def _signal_ranks(scratch: Scratch, number: signal.Signals) -> None:
    for process in scratch.pulses():
        with suppress(ProcessLookupError):
            os.killpg(process, number)
