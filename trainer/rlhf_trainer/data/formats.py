"""A file's records, whatever its format. Values stay as they were written, and each record knows its place."""

import json
import lzma
import re
import zlib
from collections.abc import Collection, Iterator
from typing import Any

import fsspec

from rlhf_api.data_files import format_suffix
from rlhf_api.outcomes import InvalidData
from rlhf_trainer.data.csv_records import csv_records
from rlhf_trainer.data.json_records import json_records
from rlhf_trainer.data.records import MAX_ROW_BYTES, DataFile, Record, check_depth, text_lines, too_long

ARROW_BATCH_ROWS = 256

_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".zst")
_JSON_START = re.compile(r'\s*\{\s*"')


def read_records(file: DataFile, known_names: Collection[str]) -> Iterator[Record]:
    suffix = format_suffix(file.name)
    if suffix in _SPREADSHEETS:
        raise InvalidData(f"{file.label} is a spreadsheet. Save its sheet as CSV UTF-8, and name that file.")
    if suffix in _ARCHIVES:
        raise InvalidData(f"{file.label} is packed in a way that is not read. Unpack it, and name what it holds.")
    try:
        if suffix in (".parquet", ".arrow", ".feather"):
            yield from _arrow_records(file)
        elif suffix not in (".csv", ".tsv", ".txt") or _JSON_START.match(next(filter(str.strip, text_lines(file)), "")):
            yield from json_records(file)
        else:
            yield from _text_records(file) if suffix == ".txt" else csv_records(file, known_names)
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):
            raise  # the disk, and not the file
        raise _damaged(file, error) from None


def _damaged(file: DataFile, error: Exception) -> InvalidData:
    cause = str(error).partition("\n")[0][:200].rstrip(".")
    return InvalidData(f"{file.label} is damaged, or not what its name's ending says: {cause}. Copy or save it again.")


def _text_records(file: DataFile) -> Iterator[Record]:
    for number, line in enumerate(text_lines(file), start=1):
        if len(line) > MAX_ROW_BYTES:
            raise too_long(f"{file.label}, line {number}")
        if line.strip():
            yield Record("line", number, {"text": line.removesuffix("\n")})


def _arrow_records(file: DataFile) -> Iterator[Record]:
    import pyarrow as pa  # slow to import, and most files have no use for it

    try:
        with fsspec.filesystem("file").open(file.path, "rb", compression=file.compression) as source:
            rows = (row for batch in _batches(source, format_suffix(file.name)) for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                where = f"{file.label}, row {number}"
                check_depth(row, where)
                # Reward functions and services get every format's columns as JSON's types.
                if len(text := json.dumps(row, default=_as_text, ensure_ascii=False)) > MAX_ROW_BYTES:
                    raise too_long(where)
                yield Record("row", number, json.loads(text, parse_constant=lambda _: None))
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise _damaged(file, error) from None


def _batches(source: Any, suffix: str) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    if suffix == ".parquet":
        yield from parquet.ParquetFile(source).iter_batches(ARROW_BATCH_ROWS)
        return
    has_index = source.read(6) == b"ARROW1"  # Feather; `datasets` writes the streaming form
    source.seek(0)
    reader = ipc.open_file(source) if has_index else ipc.open_stream(source)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if has_index else reader:
        yield from (batch.slice(start, ARROW_BATCH_ROWS) for start in range(0, len(batch), ARROW_BATCH_ROWS))


def _as_text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
