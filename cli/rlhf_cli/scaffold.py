"""`rlhf init`: copies the starter job out of the package."""

import json
import os
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from rlhf_api.data_files import local_files
from rlhf_cli.errors import CommandError

MANIFEST_NAME = "job.yaml"
_STARTER_FILES = (MANIFEST_NAME, "data/pairs.jsonl")


def write_starter(folder: Path, data: str | None = None) -> Iterator[tuple[Path, bool]]:
    """Writes the starter files, and yields each path with True if it was written or False if it already existed.

    With `data`, it writes only a manifest that reads that path.
    """
    starter = files("rlhf_cli") / "starter"
    contents = {name: (starter / name).read_bytes() for name in _STARTER_FILES}
    if data is not None:
        quoted = json.dumps(_seen_from(folder, data), ensure_ascii=False).encode()
        contents = {MANIFEST_NAME: (starter / "own-data.yaml").read_bytes().replace(b"DATA", quoted)}
    for name, content in contents.items():
        path = folder / name
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
        try:
            with path.open("xb") as file:
                file.write(content)
        except FileExistsError:
            if data is not None and path.read_bytes() != content:
                raise CommandError(f"{path} is already there. Name another folder, or put {data} in it.") from None
            yield path, False
        else:
            yield path, True


def _seen_from(folder: Path, data: str) -> str:
    if "://" in data:
        return data
    if not data.isprintable() or not local_files(Path(), data):
        raise CommandError(f"--data {data} names no data file")
    return data if Path(data).is_absolute() else os.path.relpath(data, folder.resolve())
