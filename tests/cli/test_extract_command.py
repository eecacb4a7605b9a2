import json
from pathlib import Path

import pytest

import maskloop
from maskloop import testing

SCHEMA = {"properties": {"name": {"type": "string", "x-quote": True}}, "required": ["name"]}


@pytest.fixture
def extract(run, folder, monkeypatch):
    """The command, on a model that finds "Zoë" and the word after it."""

    def answer(call):
        return {"name": "Zoë\nLee"} if "Zoë" in call.options["source"] else maskloop.ConstraintError("no name")

    monkeypatch.setattr(maskloop.Runtime, "open", lambda **_: testing.scripted(answer))
    monkeypatch.setattr("maskloop.runtime.report.precheck", lambda *_, **__: None)  # It would start a worker.
    Path("schema.json").write_text(json.dumps(SCHEMA))
    return lambda *arguments: run("--schema", "schema.json", *arguments, command=("extract", "--model", str(folder)))


@pytest.mark.parametrize("saved", ["Hi\nZoë\nLee".encode(), "\ufeffHi\r\nZoë\r\nLee\r\n".encode()])
def test_a_file_gives_the_same_answer_however_it_was_saved(extract, saved):
    Path("a.txt").write_bytes(saved)
    assert extract("a.txt")[:2] == (0, '{"name": "Zoë\\nLee"}\n')
    record = {"file": "a.txt", "value": {"name": "Zoë\nLee"}, "spans": {"/name": [3, 10]}, "overruled": {}}
    assert json.loads(extract("--spans", "a.txt")[1]) == record


def test_each_of_several_files_gets_a_record_in_order_even_if_one_fails(extract):
    names = [f"{index}.txt" for index in range(40)]
    for index, name in enumerate(names):
        Path(name).write_text("nobody" if index == 3 else " " * index + "Zoë\nLee")
    status, out, errors = extract(*names)
    records = list(map(json.loads, out.splitlines()))
    assert [each["file"] for each in records] == names
    assert records.pop(3)["error"] == {"type": "ConstraintError", "message": "no name"}
    assert [each["spans"]["/name"][0] for each in records] == [index for index in range(40) if index != 3]
    assert (status, errors.splitlines()[-1]) == (1, "maskloop: 1 of the 40 files failed")


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        ("Zoë".encode("cp1252"), "not UTF-8 at byte 3"),
        ("Zo".encode("utf-16-le"), "not plain text"),
        (b"\n", "empty"),
        (None, "can't read"),
    ],
)
def test_a_file_that_is_no_text_is_refused_before_the_model_loads(extract, saved, words):
    if saved:
        Path("a.txt").write_bytes(saved)
    status, _, errors = extract("a.txt")
    assert (status, words in errors, "Loading" in errors) == (2, True, False)


def test_an_error_has_the_public_name_that_a_batch_gives_it(extract):
    Path("a.txt").write_text("Zoë\nLee")
    records = map(json.loads, extract("--timeout", "0", "a.txt", "a.txt")[1].splitlines())
    assert [each["error"]["type"] for each in records] == ["TimeoutError"] * 2


def test_run_quotes_the_source_and_says_where(run):
    Path("schema.json").write_text('{"x-quote": true}')
    status, out, errors = run("--schema", "schema.json", "--source", "  Ada ", "Who?")
    assert (status, out) == (0, '"Ada"\n')
    assert "characters 2 to 5" in errors
