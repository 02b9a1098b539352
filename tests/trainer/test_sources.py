"""JSONL as people really save it, and the messages for rows that cannot be read."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf_api.data import Columns
from rlhf_api.outcomes import InvalidData
from rlhf_trainer.data.layouts import PAIRS, PROMPTS, RESPONSES, TEXT
from rlhf_trainer.data.records import MAX_ROW_BYTES
from rlhf_trainer.data.sources import read_source

GOOD = b'{"prompt": "p", "response": "r"}\n'


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    file = tmp_path_factory.mktemp("source") / "stored"

    def read_bytes(content, **columns):
        file.write_bytes(content)
        source = read_source(file, "data.sources[0]", "data/rows.jsonl", Columns(**columns))
        return replace(source, rows=list(source.rows))

    return read_bytes


@pytest.mark.parametrize(
    ("row", "layout"),
    [
        ({"prompt": "p", "chosen": "c", "rejected": "r", "id": 3}, PAIRS),
        ({"prompt": "p", "response": "r"}, RESPONSES),
        ({"prompt": "p", "completion": "r"}, RESPONSES),
        ({"prompt": "p", "text": "t"}, PROMPTS),
        ({"text": "t"}, TEXT),
    ],
)
def test_layouts(read, row, layout):
    assert read(json.dumps(row).encode()).layout == layout


@given(
    rows=st.lists(st.tuples(st.text(), st.text()), min_size=1, max_size=4),
    names=st.sampled_from([("prompt", "response"), ("Prompt", "RESPONSE"), (" prompt", "completion ")]),
    line_end=st.sampled_from(["\n", "\r\n", "\n\n", " \n \t\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    escape=st.booleans(),
)
def test_every_ordinary_way_of_saving_gives_the_same_rows(read, rows, names, line_end, encoding, escape):
    text = line_end.join(json.dumps(dict(zip(names, row, strict=True)), ensure_ascii=escape) for row in rows)
    assert [(row.prompt, *row.answers) for row in read(text.encode(encoding)).rows] == rows


def test_numbers_are_read_as_they_were_written(read):
    assert read(b'{"prompt": 7, "response": 1.50}').rows[0].answers == ("1.50",)


def test_columns_renames(read):
    row = read(b'{"Question": "q", "prompt": "a", "id": 1}', prompt="question", response="prompt").rows[0]
    assert (row.prompt, row.answers, row.columns) == ("q", ("a",), {"prompt": "a", "id": 1})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(b"\n\n", "has no rows", id="empty"),
        pytest.param(GOOD + b'\n{"prompt": "p", ', "line 3 is not valid JSON", id="cut off"),
        pytest.param(b"My data\n" + GOOD, "line 1 is not valid JSON.*'My data'", id="title"),
        pytest.param(b"[\n" + GOOD, "ends after row 1, before its array is closed", id="array cut off"),
        pytest.param(b"[\n" + GOOD + b',\n{"prompt" 1}]', r"row 2 \(line 4\) is not valid JSON", id="in an array"),
        pytest.param(b'{"data": [' + GOOD + b"]}", "If it holds the rows, save that list alone", id="wrapped"),
        pytest.param(GOOD + b'"text"', "line 2 holds", id="not an object"),
        pytest.param(GOOD.decode().encode("utf-16"), "line 1 is not UTF-8", id="utf-16"),
        pytest.param(b'{"prompt": "p", "chosen": "c"}', "has no rejected column", id="half a pair"),
        pytest.param(b'{"question": "q", "chosen": "c", "rejected": "r"}', "`columns: {prompt: question}`", id="hint"),
        pytest.param(b'{"prompt": "p", "Prompt": "q"}', "has both prompt and Prompt", id="ambiguous"),
        pytest.param(b'{"prompt": "' + b"x" * MAX_ROW_BYTES + b'"}', "line 1 is longer than 4 MiB", id="huge"),
        pytest.param(b'{"prompt": "p", "x": ' + b"[" * 40 + b"]" * 40 + b"}", "nested more than 32", id="deep"),
        pytest.param(b'{"x": ' + b"[" * 100_000, "nested more than 32", id="endless"),
    ],
)
def test_a_broken_row_is_named(read, content, message):
    with pytest.raises(InvalidData, match=rf"^spec\.data\.sources\[0\] \(data/rows\.jsonl\).*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        (b'{"prompt": "p"}', "it has no response"),
        (b'{"prompt": "p", "response": null}', "it has no response"),
        (b'{"prompt": "p", "response": true}', "its response is not text"),
        (b'{"prompt": "p", "response": NaN}', "a value is not text"),
        (b'{"prompt": [{"role": "user"}], "response": "r"}', "a message's content is not text"),
        (b'{"prompt": "\\ud83d", "response": "r"}', "it holds half of a surrogate pair"),
    ],
)
@pytest.mark.parametrize("place", [0, 2], ids=["first", "last"])
def test_a_faulty_row_costs_only_itself(read, row, fault, place):
    rows = read(GOOD * place + row + b"\n" + GOOD * (2 - place)).rows
    assert [(row.line, row.fault) for row in rows] == [
        (line + 1, fault if line == place else None) for line in range(3)
    ]
