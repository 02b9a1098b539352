"""What every reader of a file format gives, and the limits that all keep to."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec

from rlhf_api.data_files import COMPRESSIONS
from rlhf_api.outcomes import InvalidData

MAX_ROW_BYTES = 4 * 2**20
MAX_ROW_DEPTH = 32


class Unusable(Exception):
    """Why a row is dropped. The words are the same for all rows with that fault, so that they can be counted."""


@dataclass(frozen=True)
class DataFile:
    path: Path  # our copy
    name: str  # as the user knows it; its suffix gives the format
    label: str  # how messages name it

    @property
    def compression(self) -> str | None:
        name = self.name.lower()
        return fsspec.utils.infer_compression(name) if name.endswith(COMPRESSIONS) else None


@dataclass(frozen=True)
class Record:
    unit: str  # line or row: what `number` counts, from 1
    number: int
    fields: dict[str, Any]
    json: str | None = None  # as it was written
    fault: str | None = None


def too_long(where: str) -> InvalidData:
    return InvalidData(f"{where} is longer than {MAX_ROW_BYTES // 2**20} MiB. Shorten or remove the row.")


def too_deep(where: str) -> InvalidData:
    return InvalidData(f"{where} is nested more than {MAX_ROW_DEPTH} deep. Flatten or remove the row.")


def check_depth(fields: dict[str, Any], where: str) -> None:
    level: list[Any] = [fields]
    for _ in range(MAX_ROW_DEPTH):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return
    raise too_deep(where)


def text_lines(file: DataFile) -> Iterator[str]:
    """Each ends in a line feed, whatever the file has. One past the size limit comes in pieces."""
    options = {"compression": file.compression, "encoding": "utf-8-sig", "errors": "surrogateescape"}
    line = 1
    with fsspec.filesystem("file").open(file.path, "rt", **options) as text:
        while piece := text.readline(MAX_ROW_BYTES + 1):
            if "\0" in piece or not is_unicode(piece):
                cause = "holds a null character" if is_unicode(piece) else "is not UTF-8 text"
                raise InvalidData(
                    f"{file.label}, line {line} {cause}. Save the file in UTF-8, which Excel calls "
                    "CSV UTF-8. If it is compressed or binary, give its name the right ending, such as .gz or .parquet."
                )
            yield piece
            line += piece.endswith("\n")


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
