"""The same rows in every format, however they were saved, give the same tokens or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc

import datasets
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather, parquet

import harness
import tiny
from rlhf_api.data import Columns
from rlhf_api.outcomes import InvalidData
from rlhf_trainer.data import arrow_records, records
from rlhf_trainer.data.records import MAX_ROW_BYTES
from rlhf_trainer.data.sources import read_source

NAMES = ["prompt", "chosen", "rejected"]
AWKWARD = ["NA", "007", "1.50", "2026-01-31", "null", "=1+1", 'a "good" film', "so, so; so", "the\nday", " a"]


def table(rows, header=NAMES, above="", **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return above + text.getvalue()


def objects(rows):
    return [dict(zip(NAMES, row, strict=True)) for row in rows]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in objects(rows))


def arrow(write):
    def save(rows):
        write(pa.Table.from_pylist(objects(rows)), buffer := io.BytesIO())
        return buffer.getvalue()

    return save


# By file name: the bytes or the text for a list of rows.
SAVINGS = {
    "lines.ndjson": lines,
    "lines.txt": lines,
    "lines.jsonl.gz": lambda rows: gzip.compress(lines(rows).encode()),
    "lines.jsonl.bz2": lambda rows: bz2.compress(lines(rows).encode()),
    "array.json": lambda rows: json.dumps(objects(rows)),
    "indented.JSON": lambda rows: (
        "\ufeff" + json.dumps(objects(rows), indent=2, ensure_ascii=False).replace("\n", "\r\n")
    ),
    "one after another.json": lambda rows: "\n".join(json.dumps(row, indent=1) for row in objects(rows)),
    "plain.csv": table,
    "plain.csv.xz": lambda rows: lzma.compress(table(rows).encode()),
    "tabs.tsv": lambda rows: table(rows, delimiter="\t"),
    "tabs.csv": lambda rows: table(rows, delimiter="\t"),
    "excel.csv": lambda rows: "\ufeff" + table(rows).replace("\n", "\r\n"),
    "semicolons.csv": lambda rows: table(rows, delimiter=";", above="sep=;\n"),
    "quoted.csv": lambda rows: table(rows, quoting=csv.QUOTE_ALL),
    "header case.csv": lambda rows: table(rows, ["Prompt", "CHOSEN ", "Rejected"]),
    "titled.csv": lambda rows: table(rows, above='Our "best" prompt data,,\nprompt,by us\n\n'),
    "blank rows.csv": lambda rows: table(line for row in rows for line in (row, [], ["", "", ""])),
    "index and trailing comma.csv": lambda rows: table(
        ([place, *row, ""] for place, row in enumerate(rows)), ["", *NAMES, ""]
    ),
    "joined.csv": lambda rows: table(rows[:1]) + "\ufeff" + table(rows[1:]),
    "rows.parquet": arrow(parquet.write_table),
    "rows.feather": arrow(feather.write_feather),
}


def save(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def read(folder, name, content):
    return list(read_source(save(folder, name, content), "data.sources[0]", name, Columns()).rows)


@pytest.fixture(scope="module")
def pairs(shared_base):
    """100 pairs, and a tokenizer that tells their awkward answers apart."""
    words = list(dict.fromkeys([*tiny.WORDS, *" ".join(AWKWARD).split()]))
    tiny.write_model(shared_base / "model", tokenizer=tiny.build_tokenizer(words))
    rows = [list(row.values()) for row in harness.read_lines(tiny.write_pairs(shared_base / "pairs.jsonl", 100))]
    for row, answer in zip(rows, AWKWARD, strict=False):
        row[1] = answer
    save(shared_base, "pairs.jsonl", lines(rows))
    return rows


def tokens(base, path):
    run = harness.prepare(base, data={"sources": [{"path": path}]})
    assert run.result("prepare").metrics.items() >= {"rows_read": 100, "rows_dropped": 0}.items()
    tables = (run.table(use, part) for use in ("sft", "reward", "ppo") for part in ("train", "eval"))
    return [[table.segments(row) for row in range(len(table))] for table in tables]


@pytest.mark.parametrize("name", SAVINGS)
def test_the_same_pairs_give_the_same_tokens(shared_base, pairs, name):
    save(shared_base, name, SAVINGS[name](pairs))
    assert tokens(shared_base, name) == tokens(shared_base, "pairs.jsonl")


def test_what_datasets_saves(shared_base, pairs):
    rows = datasets.Dataset.from_list(objects(pairs))
    datasets.DatasetDict(train=rows, test=rows.select([0])).save_to_disk(shared_base / "saved")
    rows.to_csv(shared_base / "saved.csv")
    for path in ("saved/train", "saved.csv"):
        assert tokens(shared_base, path) == tokens(shared_base, "pairs.jsonl")
    with pytest.raises(InvalidData, match=r"several splits, such as saved/train/.* and saved/test/"):
        tokens(shared_base, "saved")


@pytest.mark.parametrize("path", ["parts", "parts/", "parts/**/part-*", "par?s/**"])
def test_folders_and_globs(shared_base, pairs, path):
    (folder := shared_base / "parts/deep").mkdir(parents=True, exist_ok=True)
    save(folder.parent, "part-1.csv", table(pairs[:40]))
    save(folder, "part-2.jsonl", lines(pairs[40:]))
    for name in ("README.md", ".part-3.csv", "part-empty.csv"):
        save(folder, name, "" if "empty" in name else "not rows")
    assert tokens(shared_base, path) == tokens(shared_base, "pairs.jsonl")


# A carriage return in a cell reads as a line feed.
CELLS = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")) | st.sampled_from(AWKWARD)


@given(
    rows=st.lists(st.tuples(CELLS, CELLS, CELLS.filter(str.strip)), min_size=1, max_size=4),
    name=st.sampled_from(list(SAVINGS)),
)
def test_any_text_survives_any_format(shared_base, rows, name):
    assert [(row.prompt, *row.answers) for row in read(shared_base, name, SAVINGS[name](rows))] == rows


@given(
    name=st.sampled_from(list(SAVINGS)), start=st.integers(0, 600), cut=st.integers(0, 600), junk=st.binary(max_size=4)
)
def test_a_damaged_file_never_crashes_the_reader(shared_base, name, start, cut, junk):
    content = save(shared_base, name, SAVINGS[name]([AWKWARD[5:8], AWKWARD[7:]])).read_bytes()
    try:
        rows = read(shared_base, name, content[: start % len(content)] + junk + content[start % len(content) + cut :])
    except InvalidData as error:
        assert name in str(error)
    else:
        assert all(row.fault or isinstance(row.prompt, str) for row in rows)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'prompt, response\nhi, "so, so"\n', [("hi", "so, so")]),
        ("a.csv", 'prompt\nwell, then\n"and, so"\n', [("well, then",), ("and, so",)]),
        ("a.csv", 'prompt\n"Use:\nprompt,response\nand so"\n', [("Use:\nprompt,response\nand so",)]),
        (
            "a.csv",
            'prompt,response\na,"b\n| Instruction | Input | Output |"\n',
            [("a", "b\n| Instruction | Input | Output |")],
        ),
        ("a.csv", 'prompt,response\na,"{""value"": 3}"\n', [("a", '{"value": 3}')]),
        ("a.txt", "one, two\n\nthree\n", [("one, two",), ("three",)]),
        ("a.parquet", arrow(parquet.write_table)([["sum", 7, 1.5]]), [("sum", "7", "1.5")]),
    ],
    ids=[
        "spaces after commas",
        "one column",
        "a header in a cell",
        "a table in a cell",
        "JSON in a cell",
        "plain text",
        "numbers",
    ],
)
def test_small_cases(tmp_path, name, content, expected):
    assert [(row.prompt, *row.answers) for row in read(tmp_path, name, content)] == expected


def test_rows_are_known_by_the_line_on_which_they_start(tmp_path):
    rows = read(tmp_path, "a.csv", 'Title\nprompt,response\n"a\nb",c\n\nd,e,f\ng\n')
    assert [(row.line, row.fault and row.fault[:17]) for row in rows] == [
        (3, None),
        (6, "it has more cells"),
        (7, "it has no respons"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        pytest.param("a.csv", table([["é"] * 3]).encode("cp1252"), "line 2 is not UTF-8.*CSV UTF-8", id="cp1252"),
        pytest.param("a.tsv", table([]).encode("utf-16"), "line 1 is not UTF-8", id="utf-16"),
        pytest.param("a.csv", 'prompt,response\na,"b\nc,d\n', "line 2 has a stray or unclosed quotation", id="quote"),
        pytest.param("a.csv", "Q;chosen;rejected\na;b;c\n", "`columns: {prompt: Q}`", id="unknown column"),
        pytest.param("a.csv", "Title\nQ;A\na;b\n", "Its columns are Q, A", id="no known column"),
        pytest.param("a.csv", "chosen,rejected\nyes,no\n", "has no prompt column", id="no prompt"),
        pytest.param("a.csv", "prompt\na\0\n", "line 2 holds a null character", id="null"),
        pytest.param("a.csv", "prompt,prompt\na,b\n", "two columns called prompt", id="twins"),
        pytest.param("a.csv", "prompt,response\n", "has no rows", id="header alone"),
        pytest.param(
            "a.csv", 'prompt\n"' + ("a" * 63 + "\n") * 2**17, "line 2 is longer than 4 MiB", id="endless cell"
        ),
        pytest.param("a.json", '{"prompt": [\n' + ("1" * 62 + ",\n") * 2**18, "longer than 4 MiB", id="endless object"),
        pytest.param("a.txt.gz", gzip.compress(b"a" * 2**26, 1), "line 1 is longer than 4 MiB", id="bomb"),
        pytest.param("a.jsonl.gz", gzip.compress(lines([NAMES] * 9).encode())[:-9], "is damaged", id="cut gzip"),
        pytest.param("a.jsonl", gzip.compress(b"{}"), r"the right ending, such as \.gz", id="unmarked gzip"),
        pytest.param("a.parquet", "version https://git-lfs", "is damaged, or not what its name", id="pointer"),
        pytest.param("a.json", '{"prompt": {"0": "a"}, "response": {"0": "b"}}', "orient='records'", id="by column"),
        pytest.param("a.jsonl.zip", b"PK", "Unpack it", id="zip"),
        pytest.param("a.xlsx", b"PK", "Save its sheet as CSV", id="spreadsheet"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, message):
    with pytest.raises(InvalidData, match=rf"^spec\.data\.sources\[0\] \({name}\).*{message}"):
        read(tmp_path, name, content)


@pytest.mark.parametrize("name", ["lines.jsonl", "plain.csv", "plain.txt", "rows.parquet"])
def test_the_row_limit_counts_bytes_and_not_characters(tmp_path, name):
    def saved(size):
        text = "请" * (size // 3)
        if name == "rows.parquet":
            return SAVINGS[name]([[text, "a", "b"]])
        return {"lines.jsonl": f'{{"prompt": "{text}"}}', "plain.csv": f'prompt\n"a\n{text}"', "plain.txt": text}[name]

    assert len(read(tmp_path, name, saved(MAX_ROW_BYTES - 100))) == 1
    with pytest.raises(InvalidData, match="is longer than 4 MiB"):
        read(tmp_path, name, saved(MAX_ROW_BYTES + 100))


def repeated(size, count):
    """`count` references to one stored text."""
    return pa.DictionaryArray.from_arrays(pa.array([0] * count, pa.int32()), ["a" * size])


@pytest.mark.parametrize("name", ["a.parquet", "a.feather"])
@pytest.mark.parametrize(
    ("column", "row"),
    [
        pytest.param(lambda: repeated(MAX_ROW_BYTES + 1, 64), 1, id="one long text in every row"),
        pytest.param(lambda: pa.ListArray.from_arrays([0, 1, 257], repeated(2**20, 257)), 2, id="many times in a list"),
        pytest.param(lambda: pa.StructArray.from_arrays([repeated(2**21, 64)] * 3, list("abc")), 1, id="in a struct"),
    ],
)
def test_a_small_file_that_stands_for_huge_rows_is_refused_before_they_are_built(tmp_path, name, column, row):
    rows = pa.table({"prompt": column()})
    if name == "a.parquet":  # without Arrow's schema, the column is read back as plain text
        parquet.write_table(rows, tmp_path / name, store_schema=False, compression="zstd")
    else:
        feather.write_feather(rows, tmp_path / name)
    usual_pool = pa.default_memory_pool()
    pa.set_memory_pool(pool := pa.proxy_memory_pool(usual_pool))
    POOLS.append(pool)
    tracemalloc.start()
    try:
        with pytest.raises(InvalidData, match=f"row {row} is longer than 4 MiB"):
            read_source(tmp_path / name, "data.sources[0]", name, Columns())
        python_peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(usual_pool)
    # Built in full, the rows take at least 256 MiB.
    assert python_peak < 2**25
    assert pool.max_memory() < 200 * 2**20


POOLS = []  # a memory pool must outlive every buffer that came from it


def test_a_large_row_group_of_small_rows_is_not_measured_row_by_row(tmp_path, monkeypatch):
    measured, measure = [], arrow_records._largest_row
    monkeypatch.setattr(arrow_records, "BATCH_BYTES", 1000)
    monkeypatch.setattr(arrow_records, "_largest_row", lambda *given: measured.append(1) or measure(*given))
    parquet.write_table(
        pa.table({"prompt": (prompts := [f"day {row}" for row in range(2000)])}), tmp_path / "a.parquet"
    )
    found = read_source(tmp_path / "a.parquet", "data.sources[0]", "a.parquet", Columns()).rows
    assert [row.prompt for row in found] == prompts
    assert len(measured) < 50


@pytest.mark.parametrize("batch_bytes", [arrow_records.BATCH_BYTES, 1], ids=["in batches", "row by row"])
@pytest.mark.parametrize("name", ["rows.parquet", "rows.feather"])
def test_nested_and_missing_values_are_read_as_pyarrow_reads_them(tmp_path, monkeypatch, name, batch_bytes):
    monkeypatch.setattr(arrow_records, "BATCH_BYTES", batch_bytes)
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": None}]
    columns = {
        "chat": [messages, None, []] * 200,
        "tags": [["a", None], [], None] * 200,
        "kind": pa.array(["x", None, "y"] * 200).dictionary_encode(),
        "view": pa.array(["a text of more than twelve bytes", None, ""] * 200, pa.string_view()),
        "nothing": [None] * 600,
        "info": [{"n": 1, "more": {"text": "a"}}, None, {"n": None, "more": None}] * 200,
    }
    rows = pa.table({"prompt": [f"day {row}" for row in range(600)], **columns})
    if name == "rows.parquet":
        parquet.write_table(rows, tmp_path / name, row_group_size=290)
    else:
        feather.write_feather(rows, tmp_path / name, chunksize=290)
    found = read_source(tmp_path / name, "data.sources[0]", name, Columns()).rows
    assert [(row.line, {"prompt": row.prompt} | row.columns) for row in found] == list(enumerate(rows.to_pylist(), 1))


@pytest.mark.parametrize(
    ("name", "start", "filler", "message"),
    [
        ("a.csv.gz", "", "a,", "line 1 is longer than 4 MiB"),
        ("a.csv.gz", "prompt,response\n", "a,", "line 2 is longer than 4 MiB"),
        ("a.csv.gz", "", "a," * 2**16 + "\n", "has no header of at most 65,536 characters"),
        ("a.csv.gz", "prompt,response\n", ',""\n', "line 2 starts more than"),
        ("a.jsonl.gz", "", " ", "line 1 starts more than"),
        ("a.jsonl.gz", '{"prompt": "a"}\n', "\n", "line 2 starts more than"),
        ("a.jsonl.gz", "", "[]", "more than 10,000 empty arrays"),
    ],
    ids=["no header", "header", "long lines", "empty cells", "spaces", "blank lines", "empty arrays"],
)
def test_an_endless_file_is_refused_without_reading_to_its_end(tmp_path, monkeypatch, name, start, filler, message):
    monkeypatch.setattr(records, "MAX_BLANK_LINES", 1000)
    monkeypatch.setattr(records, "MAX_BLANK_CHARACTERS", MAX_ROW_BYTES)
    # A reader that goes on past 8 MiB meets the junk, and reports a damaged file instead.
    content = gzip.compress((start + filler * (2**23 // len(filler))).encode(), 1) + b"junk"
    with pytest.raises(InvalidData, match=message):
        read(tmp_path, name, content)


def test_a_sheet_that_is_saved_with_all_its_empty_rows_is_read(tmp_path):
    (row,) = read(tmp_path, "a.csv", "prompt,response\na,b\n" + "\n" * (2**20 - 2))
    assert row.answers == ("b",)
