"""Limits on the CPU time, memory and output of one rendering of a chat template.

A template is a small program, and Jinja's sandbox stops neither an endless loop nor `'a' * 10**10`. The limits act on
the whole process, so only prepare turns them on: in the training phases the stall watchdog covers a stuck template.
"""

import resource
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from rlhf_api.outcomes import InvalidSpec

CPU_SECONDS = 2.0
CPU_SECONDS_PER_MESSAGE = 0.001
MEMORY_BYTES = 256 * 2**20
OUTPUT_CHARACTERS = 2**18
OUTPUT_CHARACTERS_PER_MESSAGE = 2**10
OUTPUT_GROWTH = 8  # escaping as JSON can make a text six times as long

_TEMPLATE_NAME: ContextVar[str | None] = ContextVar("limited_template", default=None)
_PROCESS_SIZE = Path("/proc/self/statm")


class TemplatePastLimit(InvalidSpec):
    """The template is at fault, so the job stops instead of dropping the row."""


class _OutOfTime(BaseException):
    """Not an Exception, because Jinja swallows those while it evaluates constant expressions."""


@contextmanager
def limiting_template(name: str) -> Iterator[None]:
    """Turns the limits on. `name` is what an error calls the template, such as "spec.data.chatTemplate"."""
    token = _TEMPLATE_NAME.set(name)
    try:
        yield
    finally:
        _TEMPLATE_NAME.reset(token)


def render_within_limits(render: Callable[[], str], contents: Sequence[str]) -> str:
    """Returns `render()`, or raises TemplatePastLimit. `contents` are the texts of the messages being rendered."""
    if (name := _TEMPLATE_NAME.get()) is None:
        return render()
    seconds = CPU_SECONDS + CPU_SECONDS_PER_MESSAGE * len(contents)
    given = sum(map(len, contents))
    try:
        with _memory_limit(MEMORY_BYTES), _cpu_limit(seconds):
            text = render()
    except _OutOfTime:
        problem = f"did not finish within {seconds:.0f} s of CPU time"
    except MemoryError:
        problem = f"needs more than {MEMORY_BYTES // 2**20} MiB of memory"
    else:
        if len(text) <= OUTPUT_CHARACTERS + OUTPUT_CHARACTERS_PER_MESSAGE * len(contents) + OUTPUT_GROWTH * given:
            return text
        problem = f"writes {len(text):,} characters"
    raise TemplatePastLimit(
        f"{name} {problem} for a prompt of {given:,} characters. Look for an endless loop or a huge string in the "
        "template, and set spec.data.chatTemplate to a corrected one."
    )


@contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Python handles signals only in the main thread
        yield
        return

    def stop(*_: object) -> None:
        raise _OutOfTime

    handler = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)


@contextmanager
def _memory_limit(extra_bytes: int) -> Iterator[None]:
    """Makes an allocation raise MemoryError once the process has grown by `extra_bytes`. It needs Linux."""
    if not _PROCESS_SIZE.exists():
        yield
        return
    before = resource.getrlimit(resource.RLIMIT_AS)
    wanted = int(_PROCESS_SIZE.read_bytes().split()[0]) * resource.getpagesize() + extra_bytes
    limit = wanted if before[0] == resource.RLIM_INFINITY else min(wanted, before[0])
    resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
