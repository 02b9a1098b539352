"""Copies warnings from the trainer's log file to the terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rlhf_api.logs import warning_in
from rlhf_cli.terminal import warn

LOG_NAME = "trainer.log"


@contextmanager
def relaying_warnings(log: Path) -> Iterator[Callable[[], None]]:
    """Yields a function that prints the log's new warnings. A warning that several ranks log is printed once."""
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
