"""`maskloop batch --classify`. `runtime.classify` says what each row's answer is."""

import json
from pathlib import Path

import pytest

import maskloop
from tests.support.batches import read_csv, result, saved

TICKETS = "text,label\nIt broke,bug\nA refund please,billing\n,bug\n"
LABELS = {"bug": "Something is broken", "billing": None}


@pytest.fixture
def label(fill, echo):
    """Runs the command with a model whose labels for a text are those that the text names."""

    async def classify(text, labels, instructions, many, **options):
        named = [name for name in labels if name in text]
        return result(json.dumps(named) if many else next(iter(named or labels)))

    echo.classify = classify
    return lambda data, *more, **files: fill(data, "--classify", "text", *more, template=None, **files)


@pytest.mark.parametrize(("is_served", "many"), [(False, False), (True, False), (True, True)])
def test_each_row_gets_what_classify_gives_here_and_from_a_server(run, talker, daemon, is_served, many):
    Path("in.csv").write_text(TICKETS)
    Path("labels.json").write_text(json.dumps(LABELS))
    with maskloop.connect(daemon.url) as llm:
        wanted = [llm.classify(text, LABELS, "Why?", many=many) for text in ("It broke", "A refund please")]
    flags = ["--classify", "text", "--labels", "labels.json", "--instructions", "Why?", "--expected", "label"]
    flags += ["--many"] if many else ["--confidence"]
    flags += ["--url", daemon.url] if is_served else ["--model", str(talker)]
    status, printed, _ = run(*flags, "in.csv", "out.csv", command=["batch"])
    header, *answered, blank = read_csv(Path("out.csv"))
    assert header == ["text", "label", "answer", "overruled", *["doubted"] * (not many), "error"]
    assert (status, "nothing to ask" in blank[-1], "  doubted:" in printed) == (1, True, not many)
    assert [row[2] for row in answered] == [each.text for each in wanted]
    for record, each in zip(saved(Path("out.csv.records.jsonl"))[:2], wanted, strict=True):
        assert record["value"] == each.value
        assert record["probabilities"] == pytest.approx(each.probabilities, abs=1e-3)


def test_several_labels_are_compared_as_a_set(label, tmp_path):
    table = 'text,tags\nb a,"b, a"\na c,"[""c"", ""a""]"\nnone,[]\nb,b\nc,"c,d"\na,\n'
    status, printed, _ = label(table, "--choice", "a,b,c", "--many", "--expected", "tags")
    assert status == 0
    assert "answer: 4 of 5 right (80.0%), 1 wrong, 1 unlabelled" in printed
    answers = [json.loads(row[2]) for row in read_csv(tmp_path / "out.csv")[1:]]
    assert answers == [["a", "b"], ["a", "c"], [], ["b"], ["c"], ["a"]]


def test_a_job_resumes_only_with_the_same_task(label, echo):
    Path("same.json").write_text('{"a": null, "b": ""}')
    Path("described.json").write_text('{"a": "The first", "b": null}')
    assert label("text\nb\n", "--choice", "a,b")[0] == 0
    assert (label(None, "--labels", "same.json", "--timeout", "9")[0], echo.opened) == (0, 1)
    changes = [["--choice", "b,a"], ["--choice", "a,b,c"], ["--labels", "described.json"]]
    changes += [["--choice", "a,b", flag] for flag in ("--many", "--instructions=Why?", "--system=Hi", "--confidence")]
    for change in changes:
        status, _, errors = label(None, *change)
        assert (status, "add --prune" in errors) == (2, True), change


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("", "needs its labels"),
        ("--choice a,b --labels list.json", "needs its labels"),
        ("--choice a;b", "the only label"),
        ("--choice ,", "no labels"),
        ("--choice a,b --template {text}", "can't go with --template"),
        ("--regex a", "can't go with --regex"),
        ("--choice a,b --max-tokens 5", "--max-tokens can't apply"),
        ("--choice a,b --temperature 1", "--temperature can't apply"),
        ("--choice a,b --expected text", "would see the answer"),
        ("--choice a,b --classify body", "--classify"),
        ("--labels list.json", "list.json must hold each label with its description"),
        ("--labels twice.json", 'the label "a" two descriptions'),
        ("--labels in.csv", "in.csv is not valid JSON"),
    ],
)
def test_what_classify_cannot_do_is_refused_before_the_model_loads(label, echo, given, words):
    Path("list.json").write_text('[{"a": "b"}]')
    Path("twice.json").write_text('{"a": "x", "a": "y"}')
    status, _, errors = label(TICKETS, *given.split())
    assert (status, echo.opened) == (2, 0)
    assert words in errors


@pytest.mark.parametrize("flag", ["--many", "--labels=a.json", "--instructions=Why?"])
def test_a_flag_of_classify_is_refused_without_it(fill, flag):
    status, _, errors = fill(TICKETS, flag)
    assert (status, "goes with --classify" in errors) == (2, True)


def test_several_labels_may_be_a_list_as_pandas_saves_it(label):
    table = "text,tags\na 1,\"['1', 'a']\"\na 1,['a' '1']\n1,1.0\na,['z']\n"
    printed = label(table, "--choice", "a,1", "--many", "--expected", "tags")[1]
    assert ("3 of 4 right" in printed, "1 of the wrong have a label that is not among" in printed) == (True, True)
