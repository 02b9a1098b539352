"""Notices changed local inputs: each gets a stamp, and the stamps are in prepare's key."""

import hashlib
from pathlib import Path

from rlhf_api.data_files import local_files
from rlhf_api.pipeline import inputs
from rlhf_api.spec import Spec


def stamp_inputs(spec: Spec, base_folder: Path, runs_root: Path | None = None) -> dict[str, str]:
    stamps = {}
    for item in inputs(spec):
        path = base_folder / item.reference
        try:
            if item.is_model:
                stamps[item.reference] = _stamp_folder(path)
            elif item.kind == "function" or path.is_file():
                stamps[item.reference] = _stamp_file(path)
            elif files := local_files(base_folder, item.reference, runs_root):
                listing = [(name, _stamp_file(file)) for name, file in files.items()]
                stamps[item.reference] = hashlib.sha256(ascii(listing).encode()).hexdigest()
        except (OSError, ValueError):
            continue  # a hub id, or a mistake that prepare reports with its field
    return stamps


def _stamp_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamp_folder(path: Path) -> str:
    # Weights are too large to read on every run. A stamp that changes for nothing only repeats prepare.
    # A model's files are all at the top; the run folder itself may lie below.
    files = [(file.name, file.stat()) for file in sorted(path.iterdir()) if file.is_file()]
    listing = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in files]
    return hashlib.sha256(ascii(listing).encode()).hexdigest()
