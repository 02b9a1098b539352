"""A file lock that keeps two runs out of one run folder. The file also tells other jobs what the holder will train."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from pydantic import ValidationError

from rlhf_api.base import Record
from rlhf_api.runs import RunFolder
from rlhf_api.spec import PhaseName
from rlhf_cli.errors import CommandError

_LOCK_NAME = ".lock"
# `read_intent` in another job holds the lock for an instant, so a first failure is retried.
_TRIES, _SECONDS_BETWEEN_TRIES = 5, 0.05


class Intent(Record):
    """The contents of the lock file, from which a job with spec.reuseFrom decides whether to wait for the holder."""

    reuse_from: str | None = None
    keys: dict[PhaseName, str] | None = None
    """The cache key of each phase. None until the holder's prepare phase has succeeded."""


@contextmanager
def lock_run_folder(run: RunFolder) -> Iterator[int]:
    """Yields the lock's file descriptor. The kernel frees the lock when its last holder exits, so it is never stale."""
    run.path.mkdir(parents=True, exist_ok=True)
    with (run.path / _LOCK_NAME).open("a") as file:
        for _ in range(_TRIES):
            if _try_lock(file, fcntl.LOCK_EX):
                break
            time.sleep(_SECONDS_BETWEEN_TRIES)
        else:
            raise CommandError(
                f"{run.path} is in use by another rlhf run. Wait for it, stop it, or choose another --output."
            )
        file.truncate(0)
        yield file.fileno()


def announce(lock: int, intent: Intent) -> None:
    os.ftruncate(lock, 0)
    os.write(lock, intent.model_dump_json().encode())


def read_intent(run: RunFolder) -> Intent | None:
    """Returns the Intent of the `rlhf run` that holds this folder's lock, or None if no run holds it."""
    try:
        with (run.path / _LOCK_NAME).open() as file:
            return None if _try_lock(file, fcntl.LOCK_SH) else Intent.model_validate_json(file.read())
    except FileNotFoundError:
        return None
    except ValidationError:
        return Intent()  # not written yet


def _try_lock(file: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
