"""A rank's side of being supervised: it shows that it is alive, and learns when the gang is to stop."""

import faulthandler
import os
import signal
import threading
import time
from contextlib import suppress
from typing import Any

from rlhf_trainer.runtime.scratch import Scratch

POLL_SECONDS = 0.2
PULSE_SECONDS = 0.2
_STOP_KEY = "rlhf/stop"


class Cancelled(Exception):
    """Raised on every rank when a rollout or an evaluation was cut short by a request to stop."""


class Heartbeat:
    """Without a scratch folder it is inert, and stops only when told to in code."""

    def __init__(self, scratch: Scratch | None = None) -> None:
        self.stop_requested = False
        self._scratch, self._pulsed_at = scratch, 0.0

    def start(self, rank: str) -> None:
        if not self._scratch:
            return
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, lambda *_: setattr(self, "stop_requested", True))
        faulthandler.register(signal.SIGUSR1)
        self._scratch.own_pulse.write_text(rank)

    def connect(self, store: Any) -> None:
        """From here on a request to any rank reaches all, even one that is deep in a rollout of its own."""
        if self._scratch:
            threading.Thread(target=self._listen, args=(self._scratch, store.clone()), daemon=True).start()

    def begin_training(self) -> None:
        if self._scratch:
            self._scratch.training.touch()

    def beat(self) -> bool:
        """Call from the working thread, often. Returns whether to go on."""
        if self._scratch and (now := time.monotonic()) > self._pulsed_at + PULSE_SECONDS:
            self._pulsed_at = now
            self._scratch.own_pulse.touch()
        return not self.stop_requested

    pulse = beat  # the released name

    def __init_subclass__(cls) -> None:
        if "pulse" in vars(cls):  # a subclass that overrides the released name
            cls.beat = cls.pulse  # type: ignore[method-assign]

    def _listen(self, scratch: Scratch, store: Any) -> None:
        with suppress(RuntimeError):  # the store has gone with node 0, and the next collective will say so
            while not (self.stop_requested or scratch.stop.exists() or store.check([_STOP_KEY])):
                time.sleep(POLL_SECONDS)
            self.stop_requested = True
            store.set(_STOP_KEY, "")


def end_with(launcher: int) -> None:
    """A launcher that is killed cannot stop its ranks, and they would go on holding their GPUs."""

    def watch() -> None:
        with suppress(ProcessLookupError):
            while True:
                os.kill(launcher, 0)
                time.sleep(POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


Vigil = Heartbeat  # the released name


Abandoned = Cancelled  # the released name
