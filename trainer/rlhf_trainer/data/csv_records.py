"""Reads CSV and TSV files as spreadsheets save them. Every cell is text, so NA, 007 and 1.50 stay as written."""

import csv
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

from rlhf_api.data_files import format_suffix
from rlhf_api.outcomes import InvalidData
from rlhf_trainer.data.conversation import parsed
from rlhf_trainer.data.records import MAX_ROW_BYTES, DataFile, Record, byte_length, check_depth, too_long, whole_lines

HEADER_WITHIN_LINES = 30
MAX_HEADER_CHARACTERS = 2**16

_SEPARATORS = ",;\t|"
# The separator for a one-column table, where commas are part of the text. `text_lines` refuses files that hold it.
_NO_SEPARATOR = "\0"


@dataclass(frozen=True)
class _Header:
    index: int  # of the header's line, starting at 0
    separator: str
    cells: list[str]

    @property
    def is_spaced(self) -> bool:
        """Whether the header is typed like `prompt, chosen`. If so, a space after a separator is skipped."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


def csv_records(file: DataFile, known_names: Collection[str]) -> Iterator[Record]:
    """Yields the table's rows. `known_names` are lower-case column names, which tell the header from a title."""
    csv.field_size_limit(MAX_ROW_BYTES)
    lines = whole_lines(file)
    top = list(islice(lines, HEADER_WITHIN_LINES))
    if (header := _find_header(top, known_names, format_suffix(file.name))) is None:
        if any(len(line) > MAX_HEADER_CHARACTERS for line in top):
            raise InvalidData(
                f"{file.label} has no header of at most {MAX_HEADER_CHARACTERS:,} characters. "
                "Add a first line that names the columns, or remove the columns that the job does not need."
            )
        return
    rows = _rows(file, chain(top[header.index :], lines), header)
    names = [cell.strip() for cell in next(rows)[1]]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise InvalidData(f"{file.label}, line {header.index + 1} has two columns called {name}. Rename one.")
    named = max((index + 1 for index, name in enumerate(names) if name), default=0)
    for line, cells in rows:
        if not cells or not "".join(cells).strip() or [cell.strip("\ufeff ") for cell in cells] == names:
            continue
        # A separator at the end of each line makes a nameless last column. Text in that column is a surplus cell too.
        spilt = any(cell.strip() for cell in cells[named:])
        fault = f"it has more cells than the header; quote text that holds {header.separator!r}" if spilt else None
        fields = {name: parsed(cell) for name, cell in zip(names, cells, strict=False) if name}
        check_depth(fields, f"{file.label}, line {line}")
        yield Record("line", line, fields, fault=fault)


def _find_header(lines: list[str], known_names: Collection[str], suffix: str) -> _Header | None:
    """Returns the first line with the most known column names.

    If no line has any, returns the first line with the most cells, so that the error can list the file's columns.
    """
    usual = "\t" if suffix == ".tsv" else ","
    candidates = []
    for index, line in enumerate(lines):
        if len(line) > MAX_HEADER_CHARACTERS:
            continue
        for separator in dict.fromkeys(usual + _SEPARATORS):
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=separator), [])
                if "".join(cells).strip(_SEPARATORS + " "):
                    candidates.append(_Header(index, separator if len(cells) > 1 else _NO_SEPARATOR, cells))

    def known(header: _Header) -> int:
        return len({cell.strip(' "').lower() for cell in set(header.cells)} & set(known_names))

    best = None
    for header in candidates:
        if known(header) > (known(best) if best else 0) and not (best and _is_in_a_cell(header.index, best, lines)):
            best = header
    if best:
        return best
    short = [header for header in candidates if max(map(len, header.cells)) <= 40] or candidates
    return max(short, key=lambda header: sum(map(bool, header.cells)), default=None)


def _is_in_a_cell(index: int, header: _Header, lines: list[str]) -> bool:
    """Returns whether line `index` continues a quoted, multi-line cell of the table that starts at `header`."""
    reader = csv.reader(lines[header.index : index + 1], delimiter=header.separator, skipinitialspace=header.is_spaced)
    with suppress(csv.Error):
        return index not in [header.index, *(header.index + reader.line_num for _ in reader)]
    return False


def _rows(file: DataFile, lines: Iterable[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yields each row's cells, with the number of the line on which the row starts."""
    start, size = header.index + 1, 0

    def measured() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + (len(line) if line.isascii() else byte_length(line))) > MAX_ROW_BYTES:
                raise too_long(f"{file.label}, line {start}")
            yield line

    reader = csv.reader(measured(), delimiter=header.separator, skipinitialspace=header.is_spaced, strict=True)
    try:
        for cells in reader:
            yield start, cells
            start, size = header.index + reader.line_num + 1, 0
    except csv.Error as error:
        raise InvalidData(
            f"{file.label}, line {start} has a stray or unclosed quotation mark ({error}). "
            'A cell that starts with " must end with one, and have each " inside it doubled.'
        ) from None
