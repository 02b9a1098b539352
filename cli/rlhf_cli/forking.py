"""Runs the trainer's launcher in a fork of this process, which has already imported almost all that it needs."""

import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from multiprocessing.process import BaseProcess

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def fork_module(module: str, arguments: Sequence[str], variables: Mapping[str, str], log: int) -> BaseProcess:
    """Starts the equivalent of `python -m module`, in a new session and with its output on the descriptor `log`."""
    # Until the child has dropped our signal handlers, a stop signal for it must wait, or it would be lost.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def run() -> None:
        os.setsid()  # Ctrl-C then reaches only the parent, which passes it on
        for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
            os.dup2(source, target)
        sys.stdout = sys.stderr = os.fdopen(1, "w", 1, "utf-8", "backslashreplace", closefd=False)
        os.environ.update(variables)
        tempfile.tempdir = None  # TMPDIR and TZ may be among the variables
        time.tzset()
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        sys.argv = [module, *arguments]
        runpy.run_module(module, run_name="__main__")

    try:
        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        return process
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
