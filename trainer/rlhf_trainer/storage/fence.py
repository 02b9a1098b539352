"""Keeps an earlier launch, such as one on a node that was cut off, from damaging a phase's folder.

Each launch works in a hidden folder of its own, and begins by taking every other launch's away. All that it publishes
is renamed out of that folder, and all that it removes is first renamed into it. So once the folder is gone it can do
neither, with no gap between the check and the act.
"""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Self

from rlhf_api.outcomes import Interrupted


class Fence:
    def __init__(self, phase_folder: Path) -> None:
        self._phase_folder = phase_folder
        self._own = phase_folder / f".launch-{uuid.uuid4().hex}"
        # A library that makes missing folders as it saves could bring ours back, but not this.
        self._token = self._own / "owner"

    def __enter__(self) -> Self:
        self._own.mkdir(parents=True)
        self._token.touch()
        for other in self._phase_folder.glob(".launch-*"):
            if other != self._own:
                self.remove(other)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        superseded = not self._token.exists()
        shutil.rmtree(self._own, ignore_errors=True)
        if superseded and isinstance(error, Exception):
            raise self._superseded() from None

    def check(self) -> None:
        if not self._token.exists():
            raise self._superseded()

    def new_path(self) -> Path:
        """Where to write something that is to be published."""
        return self._own / uuid.uuid4().hex

    def publish(self, staged: Path, target: Path) -> None:
        """The target appears whole or not at all, even if the power fails."""
        self.check()
        usual_mode = self._token.stat().st_mode
        for path in [*staged.glob("*"), staged]:
            # safetensors writes for its owner alone, and a model is served by another user.
            if path.is_file() and path.stat().st_mode != usual_mode:
                path.chmod(usual_mode)
            sync(path)
        self.check()
        staged.replace(target)
        sync(target.parent)

    def publish_text(self, text: str, target: Path) -> None:
        (staged := self.new_path()).write_text(text, encoding="utf-8")
        self.publish(staged, target)

    def remove(self, folder: Path) -> None:
        self.check()
        with suppress(FileNotFoundError):
            shutil.rmtree(folder.rename(self.new_path()), ignore_errors=True)

    def _superseded(self) -> Interrupted:
        return Interrupted(f"A newer launch has taken over {self._phase_folder}, so this one has stopped.")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
