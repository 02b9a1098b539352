"""Runs users' code with a time limit, and finds the response on which it fails."""

import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rlhf_api.outcomes import Hung, InvalidData, PhaseError
from rlhf_api.renames import renamed_keywords
from rlhf_trainer.rewards.completion import Completion, Reward, describe_batch

REPEAT_SECONDS = 0.5


class _TimeIsUp(BaseException):
    """Not an Exception, so that a function's own `except Exception` does not turn it into a score."""


@renamed_keywords(pulse="beat")
def guarded(reward: Reward, name: str, seconds: float, search_seconds: float, beat: Callable[[], object]) -> Reward:
    def call(share: Sequence[Completion]) -> Sequence[Any]:
        failure: PhaseError
        beat()
        try:
            with _time_limit(seconds):
                return reward(share)
        except InvalidData as error:
            failure = error
        except _TimeIsUp as interruption:
            traceback.print_exception(interruption)
            failure = Hung(f"The reward {name} gave no answer within {seconds:g} s (timeoutSeconds)")
        beat()
        culprit = _first_to_fail(reward, share, failure, min(seconds, search_seconds)) if len(share) > 1 else None
        raise type(failure)(f"{str(failure).rstrip('.')}, for {describe_batch([culprit] if culprit else share)}.")

    return call


def _first_to_fail(
    reward: Reward, share: Sequence[Completion], failure: PhaseError, seconds: float
) -> Completion | None:
    """Tries each alone. None if all pass, or if the time ran out on many rather than on one."""
    try:
        with _time_limit(seconds) as check:
            for item in share:
                started = time.monotonic()
                reward([item])
                check()
    except InvalidData as error:
        return item if str(error) == str(failure) else None  # it may just need a whole group
    except _TimeIsUp:
        return item if time.monotonic() - started > seconds / 2 else None
    return None


@contextmanager
def _time_limit(seconds: float) -> Iterator[Callable[[], None]]:
    """The code stays on the main thread, and SIGALRM stays free: libraries that check answers need both."""
    due: float | None = time.monotonic() + seconds
    ended = threading.Event()

    def interrupt(*_: object) -> None:
        if due is not None and time.monotonic() >= due:
            raise _TimeIsUp

    def keep_ringing(thread: int) -> None:
        """Code that is interrupted may wait again, as a pool of threads does when it is left."""
        wait = seconds
        while not ended.wait(wait):
            signal.pthread_kill(thread, signal.SIGPROF)
            wait = REPEAT_SECONDS

    # Left in place afterwards, since a signal that is still on its way would otherwise end the process.
    signal.signal(signal.SIGPROF, interrupt)
    # One for code that waits, and one for code that keeps the interpreter to itself, as a regular expression does.
    threading.Thread(target=keep_ringing, args=(threading.get_ident(),), daemon=True).start()
    signal.setitimer(signal.ITIMER_PROF, seconds, REPEAT_SECONDS)
    try:
        yield interrupt
        interrupt()  # a bare `except` may have swallowed it
    finally:
        due = None
        signal.setitimer(signal.ITIMER_PROF, 0)
        ended.set()
