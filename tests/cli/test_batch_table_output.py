"""A table that is written has the input's cells as they were, and every part of every answer."""

import csv
import datetime
import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import maskloop
from maskloop import limits
from maskloop.types import Confidence
from tests.support.batches import jsonl, object_of, read_csv, result

TEXT, NUMBER, WHOLE = {"type": "string"}, {"type": "number"}, {"type": "integer"}


def answering(*texts):
    """Rows whose prompts, and so whose answers, are these."""
    return jsonl({"text": text if isinstance(text, str) else json.dumps(text)} for text in texts)


@pytest.fixture
def added(fill, tmp_path):
    """The columns that these answers add, by name."""

    def added(*texts, flags=(), **given):
        fill(answering(*texts), *flags, source="in.jsonl", **given)
        return {name: list(cells) for name, *cells in zip(*read_csv(tmp_path / "out.csv"), strict=True)} | {
            "text": None
        }

    return added


def test_a_real_model_fills_a_table(run, folder, tmp_path):
    (tmp_path / "in.csv").write_text("id,text\n007,go\n008,stop\n")
    flags = "--template", "Say {text}", "--choice", "yes,no", "--confidence", "in.csv", "out.csv"
    assert run(*flags, command=("batch", "--model", str(folder)))[0] == 0
    header, *rows = read_csv(tmp_path / "out.csv")
    assert header == ["id", "text", "answer", "overruled", "doubted", "error"]
    assert [(row[0], row[2] in ("yes", "no"), row[5]) for row in rows] == [("007", True, ""), ("008", True, "")]


def test_objects_are_split_through_references_and_nulls_and_nothing_is_dropped(added):
    person = object_of(
        name=TEXT,
        home={"anyOf": [object_of(city=TEXT), {"type": "null"}]},
        tags={"type": "array"},
        boss={"$ref": "#/$defs/Person"},
    )
    schema = {"$defs": {"Person": person}, "anyOf": [{"$ref": "#/$defs/Person"}, {"type": ["null", "string"]}]}
    first = '{"name": "A", "home": {"city": "X", "zip": 1.50}, "tags": ["é", 1e3], "boss": {"name": "B"}}'
    columns = added(first, {"home": None, "age": 3}, None, '"nobody"', schema=schema)
    assert list(columns.items())[1:] == [
        ("name", ["A", "", "", ""]),
        ("home.city", ["X", "", "", ""]),
        ("tags", ['["é", 1e3]', "", "", ""]),
        ("boss", ['{"name": "B"}', "", "", ""]),
        ("home", ['{"zip": 1.50}', "", "", ""]),
        ("answer", ["", '{"age": 3}', "", "nobody"]),
        ("overruled", [""] * 4),
        ("error", [""] * 4),
    ]


def test_a_schema_with_too_many_fields_is_split_less_deeply(added, monkeypatch):
    monkeypatch.setattr(limits, "TABLE_FIELDS", 3)
    pair = object_of(x=WHOLE, y=WHOLE)
    assert added({"a": {"x": 1}}, schema=object_of(a=pair, b=pair))["a"] == ['{"x": 1}']


def test_lines_bring_the_columns_of_their_own_schemas(fill, tmp_path):
    rows = [{"prompt": '{"a": 1}', "schema": object_of(a=WHOLE)}, {"prompt": "no", "choice": ["no"]}]
    assert fill(jsonl(rows), source="in.jsonl", template=None)[0] == 0
    assert [row[3:5] for row in read_csv(tmp_path / "out.csv")] == [["a", "answer"], ["1", ""], ["", "no"]]


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("text", "total,answer.error,answer,overruled,error"),
        ("text, total,error", "answer.total,answer.error,answer,overruled,maskloop.error"),
        ("text,total,answer.total,answer", "answer.answer.total,answer.error,answer.answer,overruled,error"),
    ],
)
def test_a_name_that_is_taken_gets_a_prefix(fill, echo, tmp_path, header, names):
    echo.script["a"] = result('{"total": 1, "error": "e", "answer": "x"}')
    assert fill(f"{header}\na\n", schema=object_of(total=WHOLE, error=TEXT, answer=TEXT))[0] == 0
    written, row = read_csv(tmp_path / "out.csv")
    assert (written[-5:], row[-5:]) == (names.split(","), ["1", "e", "x", "", ""])


def test_a_models_text_is_never_a_formula_but_its_numbers_are_numbers(added, echo):
    texts = ["=1+1", "+44 20", "-A1", "@SUM(A1)", "\tx", "\rx", " =1", "-1+1"]
    echo.script["fail"] = maskloop.AnswerError("=cmd", "")
    answers = [{"=v": text} for text in [*texts, -3, -0.5, "-12.50", "a=b"]]
    columns = added(*answers, "fail", schema={"type": "object", "properties": {"=v": {}}})
    assert columns["'=v"] == [*(f"'{text}" for text in texts), "-3", "-0.5", "-12.50", "a=b", ""]
    assert columns["error"][-1] == "'=cmd"


def test_an_answer_that_was_cut_off_is_an_error_until_it_is_retried(fill, echo, tmp_path):
    echo.script["a"] = result("half an ans", "length")
    assert fill("text\na\nb\n")[0] == 1
    _, cut, _ = read_csv(tmp_path / "out.csv")
    assert (cut[1], "--retry cut" in cut[-1]) == ("", True)
    echo.script.clear()
    assert (fill(None)[0], fill(None, "--retry", "cut")[0], echo.asked) == (1, 0, ["a", "b", "a"])
    assert read_csv(tmp_path / "out.csv")[1] == ["a", "a", "", ""]


def test_overruled_and_doubted_name_their_columns(added, echo):
    sure, unsure = (Confidence(probability=each, masked=0) for each in (0.6, 0.36))
    text = '{"text": "x", "a/b": [1], "at": {"x": 1, "y": 2}}'
    confidence = {"/text": unsure, "/a~1b": sure, "/at": unsure, "/at/x": sure, "/at/y": sure}
    echo.script["1"] = result(text, overruled={"/a~1b/0": "constraint"}, confidence=confidence)
    echo.script["2"] = result(text, overruled={"/at/y": "closing"}, closed_early=True, confidence={})
    schema = object_of(**{"text": TEXT, "a/b": {"type": "array"}, "at": object_of(x=WHOLE, y=WHOLE)})
    columns = added("1", "2", flags=["--confidence"], schema=schema)
    assert (columns["overruled"], columns["doubted"]) == (["a/b", "at.y (closed early)"], ["answer.text", ""])


def test_parquet_keeps_its_types_and_metadata_across_row_groups(fill, echo, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "TABLE_BATCH_ROWS", 2)
    given = pa.table(
        {
            "id": pa.array(range(5), pa.uint8()),
            "text": pa.array(list("=bcde")).dictionary_encode(),
            "at": pa.array([1, 0, 3, 4, None], pa.timestamp("ns", "UTC")),
            "price": [Decimal("1.10")] * 5,
            "share": pa.array([0.1] * 5, pa.float32()),
            "day": [datetime.date(2024, 2, 1)] * 5,
            "image": [b"\xff"] * 5,
            "nested": [{"a": [1]}] * 5,
        },
        metadata={"from": "me"},
    )
    pq.write_table(given, tmp_path / "in.parquet", row_group_size=3)
    assert fill(None, source="in.parquet", target="out.parquet")[0] == 0
    written = pq.read_table(tmp_path / "out.parquet")
    assert written.schema.metadata == {b"from": b"me"}
    assert written.select(given.column_names).schema == pq.read_schema(tmp_path / "in.parquet")
    assert all(written[name].cast(pa.string()).equals(given[name].cast(pa.string())) for name in ("id", "text", "at"))
    assert (written["answer"].to_pylist(), written["error"].null_count) == (list("=bcde"), 5)
    assert fill(None, source="in.parquet", template="{price} {share} {day} {nested}")[0] == 0
    assert echo.asked[-1] == '1.10 0.1 2024-02-01 {"a": [1]}'
    rows = [row[:3] for row in read_csv(tmp_path / "out.csv")[1:3]]
    assert rows == [["0", "=", "1970-01-01 00:00:00.000000001Z"], ["1", "b", "1970-01-01 00:00:00Z"]]


@pytest.mark.parametrize(
    ("schema", "texts", "kind", "values"),
    [
        (WHOLE, ["1", "null"], pa.int64(), [1, None]),
        (WHOLE, ["null"], pa.int64(), [None]),
        (NUMBER, ["1", "2"], pa.float64(), [1.0, 2.0]),
        (WHOLE, ["1", str(10**20)], pa.decimal128(38, 0), [1, 10**20]),
        (NUMBER, ["0.12345678901234567890123"], pa.decimal128(38, 23), [Decimal("0.12345678901234567890123")]),
        (NUMBER, ["1e999", "1e99999999999999999999"], pa.string(), ["1e999", "1e99999999999999999999"]),
        ({"type": "boolean"}, ["false"], pa.bool_(), [False]),
        ({"type": "array", "items": TEXT}, ["[]", '["a"]'], pa.list_(pa.string()), [[], ["a"]]),
        ({"type": "array"}, ['[{"a": 1}]'], pa.string(), ['[{"a": 1}]']),
        ({"anyOf": [NUMBER, TEXT]}, ["1.50", '"\\ud800"'], pa.string(), ["1.50", "\\ud800"]),
    ],
)
def test_a_field_in_parquet_has_its_schemas_type_unless_digits_would_be_lost(
    fill, tmp_path, schema, texts, kind, values
):
    rows = answering(*(f'{{"v": {text}}}' for text in texts))
    assert fill(rows, source="in.jsonl", target="out.parquet", schema=object_of(v=schema))[0] == 0
    column = pq.read_table(tmp_path / "out.parquet")["v"]
    assert (column.type, column.to_pylist()) == (kind, values)


def test_text_stays_text_in_parquet_and_json_keeps_its_types(fill, tmp_path):
    assert fill("id,text,,n,n\n007,a,x,1,2\n", target="a.parquet")[0] == 0
    (row,) = pq.read_table(tmp_path / "a.parquet").drop(["answer", "overruled", "error"]).to_pylist()
    assert row == {"id": "007", "text": "a", "column_3": "x", "n": "1", "n_5": "2"}
    assert (
        fill(jsonl([{"text": "a", "n": 1}, {"ok": True, "text": "b"}]), source="in.jsonl", target="b.parquet")[0] == 0
    )
    assert pq.read_table(tmp_path / "b.parquet").select(["n", "ok"]).to_pydict() == {"n": [1, None], "ok": [None, True]}


def test_a_table_with_no_rows_gives_its_header(fill, echo, tmp_path):
    assert (fill("text\n", schema=object_of(a=TEXT))[0], echo.opened) == (0, 0)
    assert read_csv(tmp_path / "out.csv") == [["text", "a", "overruled", "error"]]


@pytest.mark.parametrize(
    ("table", "target"), [("text\na\n", "o.csv"), ("n;text\n1;a\n", "o.csv"), ("text\na", "o.tsv")]
)
def test_no_formula_appears_whichever_separator_a_spreadsheet_assumes(fill, echo, tmp_path, table, target):
    text = "ok;=1+1;x,@A1,\t+A1\n=2;-1+1\n- cmd|x"
    echo.script["a"] = result(json.dumps({"one": text, "many": [text]}))
    assert fill(table, target=target, schema=object_of(one=TEXT, many={"type": "array"}))[0] == 0
    for delimiter in ",;\t":
        with (tmp_path / target).open(newline="") as file:
            cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if cell.startswith(tuple("=+-@"))]


def test_bullets_and_negative_numbers_inside_an_answer_are_left_as_they_are(added):
    text = "Cold; -5 at night\n- a coat (wool)\n- boots"
    assert added(text)["answer"] == [text]
