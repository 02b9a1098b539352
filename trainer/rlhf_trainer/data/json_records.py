"""Streams JSON objects, whether they follow one another (as in JSONL) or stand in an array, with their line numbers."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rlhf_api.outcomes import InvalidData
from rlhf_trainer.data.records import (
    MAX_ROW_BYTES,
    DataFile,
    Record,
    check_depth,
    is_too_long,
    text_lines,
    too_deep,
    too_long,
)

_BETWEEN_ROWS = re.compile("[\\s,\ufeff]*")  # concatenated files keep their byte-order marks
_DECODER = json.JSONDecoder()
MAX_EMPTY_ARRAYS = 10_000  # in a row; concatenated files may hold a few


def json_records(file: DataFile) -> Iterator[Record]:
    text, in_array, rows, brackets = _Text(file), False, 0, 0
    while first := text.next_character():
        if first == ("]" if in_array else "["):
            in_array = not in_array
            text.take(1)
            if (brackets := brackets + 1) > 2 * MAX_EMPTY_ARRAYS + 2:
                raise InvalidData(
                    f"{file.label}, line {text.line} has more than {MAX_EMPTY_ARRAYS:,} empty arrays. Remove them."
                )
            continue
        rows, brackets = rows + 1, 0
        line = text.line
        where = f"{file.label}, row {rows} (line {line})" if in_array else f"{file.label}, line {line}"
        fields, written = text.take_value(where)
        if not isinstance(fields, dict):
            raise InvalidData(f"{where} holds {written[:60]!r}, but each row must be a JSON object.")
        check_depth(fields, where)
        yield Record("row", rows, fields, written) if in_array else Record("line", line, fields, written)
    if in_array:
        raise InvalidData(f"{file.label} ends after row {rows}, before its array is closed. It may be cut off.")


class _Text:
    """A buffer of the text that has been read from the file but not yet parsed."""

    def __init__(self, file: DataFile) -> None:
        self._lines, self._text, self._start, self.line = text_lines(file), "", 0, 1

    def next_character(self) -> str:
        """Skips the blanks and commas between rows, and returns the next character, or "" at the end of the file."""
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self._start)
            self.take(len(gap[0]) if gap else 0)
            if self._start < len(self._text):
                return self._text[self._start]
            while (piece := next(self._lines, "")).isspace():
                self.line += piece[-1] == "\n"
            self._text, self._start = piece, 0
            if not piece:
                return ""

    def take(self, count: int) -> str:
        taken = self._text[self._start : self._start + count]
        self._start, self.line = self._start + count, self.line + taken.count("\n")
        return taken

    def take_value(self, where: str) -> tuple[Any, str]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._start)
            except RecursionError:
                raise too_deep(where) from None
            except json.JSONDecodeError as error:
                # Only an error in the last buffered line can mean that the row continues in text not yet read.
                unfinished = "\n" not in self._text[error.pos :] and not error.msg.startswith("Invalid control")
                if unfinished and len(self._text) - self._start > MAX_ROW_BYTES:
                    raise too_long(where) from None
                if not (unfinished and self._read_more()):
                    raise self._invalid(where, f"{error.msg}, at character {error.pos - self._start + 1}") from None
            except ValueError as error:
                raise self._invalid(where, str(error)) from None
            else:
                if is_too_long(written := self.take(end - self._start)):
                    raise too_long(where)
                return value, written

    def _read_more(self) -> bool:
        """Doubles the buffer, so that a long row is not parsed again for each line. Returns False at the end."""
        pieces, size = [self._text[self._start :]], 0
        while size <= len(pieces[0]) and (piece := next(self._lines, "")):
            pieces.append(piece)
            size += len(piece)
        if size:
            self._text, self._start = "".join(pieces), 0
        return size > 0

    def _invalid(self, where: str, cause: str) -> InvalidData:
        shown = self._text[self._start : self._start + 60].partition("\n")[0]
        return InvalidData(
            f"{where} is not valid JSON ({cause}): {shown!r}. Fix or remove it. "
            "If the file is a table, give its name the ending .csv or .tsv."
        )
