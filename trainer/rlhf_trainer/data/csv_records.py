"""Tables as spreadsheets save them. Every cell is text: NA, 007 and 1.50 stay as they are."""

import csv
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

from rlhf_api.data_files import format_suffix
from rlhf_api.outcomes import InvalidData
from rlhf_trainer.data.conversation import parsed
from rlhf_trainer.data.records import MAX_ROW_BYTES, DataFile, Record, check_depth, text_lines, too_long

HEADER_WITHIN_LINES = 30

_SEPARATORS = ",;\t|"
# In a table of one column, a comma is part of the text. `text_lines` lets no such character through.
_NO_SEPARATOR = "\0"


@dataclass(frozen=True)
class _Header:
    index: int  # of its line, from 0
    separator: str
    cells: list[str]

    @property
    def is_spaced(self) -> bool:
        """Typed as `prompt, chosen`, so the space after each separator is no part of a value."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


def csv_records(file: DataFile, known_names: Collection[str]) -> Iterator[Record]:
    """`known_names` are those, in lower case, by which the header can be told from a title above it."""
    csv.field_size_limit(MAX_ROW_BYTES)
    lines = text_lines(file)
    top = list(islice(lines, HEADER_WITHIN_LINES))
    if (header := _find_header(top, known_names, format_suffix(file.name))) is None:
        return
    rows = _rows(file, chain(top[header.index :], lines), header)
    names = [cell.strip() for cell in next(rows)[1]]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise InvalidData(f"{file.label}, line {header.index + 1} has two columns called {name}. Rename one.")
    named = max((index + 1 for index, name in enumerate(names) if name), default=0)
    for line, cells in rows:
        if not "".join(cells).strip() or [cell.strip("\ufeff ") for cell in cells] == names:
            continue
        # Also under a nameless last column, which a separator at the end of each line makes.
        spilt = any(cell.strip() for cell in cells[named:])
        fault = f"it has more cells than the header; quote text that holds {header.separator!r}" if spilt else None
        fields = {name: parsed(cell) for name, cell in zip(names, cells, strict=False) if name}
        check_depth(fields, f"{file.label}, line {line}")
        yield Record("line", line, fields, fault=fault)


def _find_header(lines: list[str], known_names: Collection[str], suffix: str) -> _Header | None:
    """The first line with the most known names. Failing any, the first with the most cells, for the message."""
    usual = "\t" if suffix == ".tsv" else ","
    candidates = []
    for index, line in enumerate(lines):
        for separator in dict.fromkeys(usual + _SEPARATORS):
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=separator), [])
                if "".join(cells).strip(_SEPARATORS + " "):
                    candidates.append(_Header(index, separator if len(cells) > 1 else _NO_SEPARATOR, cells))

    def known(header: _Header) -> int:
        return len({cell.strip(' "').lower() for cell in header.cells} & set(known_names))

    best = None
    for header in candidates:
        if known(header) > (known(best) if best else 0) and not (best and _is_in_a_cell(header.index, best, lines)):
            best = header
    if best:
        return best
    short = [header for header in candidates if max(map(len, header.cells)) <= 40] or candidates
    return max(short, key=lambda header: sum(map(bool, header.cells)), default=None)


def _is_in_a_cell(index: int, header: _Header, lines: list[str]) -> bool:
    """Whether that line goes on with a quoted cell of the table that `header` would open."""
    reader = csv.reader(lines[header.index :], delimiter=header.separator, skipinitialspace=header.is_spaced)
    with suppress(csv.Error):
        return index not in [header.index, *(header.index + reader.line_num for _ in reader)]
    return False


def _rows(file: DataFile, lines: Iterable[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Each with the line on which it starts."""
    start, size = header.index + 1, 0

    def measured() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > MAX_ROW_BYTES:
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
