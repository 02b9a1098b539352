"""Lets pytest-xdist's worker processes share one resource, such as a cluster. It works without xdist too."""

import fcntl
import json
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Workers:
    folder: Path  # the same for every worker of one pytest run

    @contextmanager
    def lock(self, name, exclusive=True):
        """Holds a lock that has either one exclusive holder, or any number of other holders."""
        with (self.folder / f"{name}.lock").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
            yield

    @contextmanager
    def share(self, name, set_up, tear_down):
        """Yields the result of `set_up()`, which must be JSON, to every worker.

        The first worker to enter calls `set_up()` while the others wait. The last to leave calls `tear_down(result)`.
        """
        state = self.folder / f"{name}.json"
        with self.lock(name):
            users, result = json.loads(state.read_text()) if state.exists() else (0, None)
            result = result if users else set_up()
            state.write_text(json.dumps([users + 1, result]))
        try:
            yield result
        finally:
            with self.lock(name):
                users = json.loads(state.read_text())[0] - 1
                state.write_text(json.dumps([users, result]))
                if not users:
                    tear_down(result)
