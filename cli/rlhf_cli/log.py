"""The trainer's log, and the lines in it that the user should see without opening it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rlhf_api.logs import warning_in
from rlhf_cli.terminal import warn

LOG_NAME = "trainer.log"


@contextmanager
def relaying_warnings(log: Path) -> Iterator[Callable[[], None]]:
    """Yields a function that shows the warnings added since its last call: each once, however many ranks gave it."""
    shown: set[str] = set()
    unfinished = b""

    def relay() -> None:
        nonlocal unfinished
        *lines, unfinished = (unfinished + file.read()).split(b"\n")
        for line in lines:
            if (warning := warning_in(line.decode(errors="replace"))) and warning not in shown:
                shown.add(warning)
                warn(warning)

    with log.open("rb") as file:
        file.seek(log.stat().st_size)
        yield relay
