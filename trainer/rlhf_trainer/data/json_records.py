"""JSON objects, one after another or in an array, read a few at a time and with their places in the file."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rlhf_api.outcomes import InvalidData
from rlhf_trainer.data.records import MAX_ROW_BYTES, DataFile, Record, check_depth, text_lines, too_deep, too_long

_BETWEEN_ROWS = re.compile("[\\s,\ufeff]*")  # files that were joined keep their byte-order marks
_DECODER = json.JSONDecoder()


def json_records(file: DataFile) -> Iterator[Record]:
    text, in_array, rows = _Text(file), False, 0
    while first := text.next_character():
        if first == ("]" if in_array else "["):
            in_array = not in_array
            text.take(1)
            continue
        rows += 1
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
    """The part of a file that has been read and not yet taken."""

    def __init__(self, file: DataFile) -> None:
        self._lines, self._text, self._start, self.line = text_lines(file), "", 0, 1

    def next_character(self) -> str:
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self._start)
            self.take(len(gap[0]) if gap else 0)
            if self._start < len(self._text) or not self._read_more():
                return self._text[self._start : self._start + 1]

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
                # Only in the last line read can it be for want of what follows.
                unfinished = "\n" not in self._text[error.pos :] and not error.msg.startswith("Invalid control")
                if unfinished and len(self._text) - self._start > MAX_ROW_BYTES:
                    raise too_long(where) from None
                if not (unfinished and self._read_more()):
                    raise self._invalid(where, f"{error.msg}, at character {error.pos - self._start + 1}") from None
            except ValueError as error:
                raise self._invalid(where, str(error)) from None
            else:
                if end - self._start > MAX_ROW_BYTES:
                    raise too_long(where)
                return value, self.take(end - self._start)

    def _read_more(self) -> bool:
        """As much again, so that a row of many lines is not parsed once for each."""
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
            f"{where} is not valid JSON ({cause}): {shown!r}. Mend or remove it. "
            "If the file is a table, give its name the ending .csv or .tsv."
        )
