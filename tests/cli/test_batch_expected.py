"""`--expected` scores the answers that a job has, whenever they were made."""

import json

import pytest

import maskloop
from maskloop.types import Confidence
from tests.support.batches import jsonl, object_of, result

RECEIPT = object_of(total={"type": "number"}, paid={"type": "boolean"}, shop=object_of(name={"type": "string"}))


def said(text, probability):
    return result(text, confidence={"": Confidence(probability=probability, masked=0)})


@pytest.mark.parametrize("target", ["out.csv", "out.jsonl"])
def test_a_finished_job_is_scored_with_its_confusions_doubts_and_failures(fill, echo, target):
    echo.script = {"sure a": said("a", 0.9), "unsure a": said("a", 0.4), "sure b": said("b", 0.9)}
    echo.script |= {"fails": maskloop.AnswerError("no", ""), "cut": result("a", "length")}
    rows = ["sure b,a", "sure a,a", "unsure a, a ", "sure b,b", "sure a,b", "unsure a,b", "fails,a", "cut,a", "sure a,"]
    flags = "--choice", "a,b", "--confidence"
    assert fill("\n".join(["text,label", *rows]), *flags, target=target)[:2] == (1, "")
    assert fill(None, *flags, "--expected", "label", target=target)[1].splitlines() == [
        "answer: 3 of 8 right (37.5%), 3 wrong, 2 failed (counted as wrong), 1 unlabelled (left out)",
        "  doubted: 1 of the 3 wrong, and 1 of the 3 right",
        "  2 x expected b, got a",
        "  1 x expected a, got b",
    ]
    assert echo.opened == 1


def accuracies(printed):
    return [line.split(" right")[0] for line in printed.splitlines() if " right (" in line]


def test_columns_are_matched_with_fields_and_read_as_their_kind_of_value(fill, echo):
    echo.script["a"] = result('{"total": 152, "paid": true, "shop": {"name": "007"}}')
    table = 'text,Total,paid,who\na,152.00,TRUE,007\na,"1,52",false,7\na,,true,\n,152,,\n'
    flags = "--expected", "Total", "--expected", "paid", "--expected", "shop.name=who"
    printed = fill(table, *flags, schema=RECEIPT)[1]
    assert accuracies(printed) == ["total: 1 of 3", "paid: 2 of 3", "shop.name: 1 of 2"]
    assert ("no plain number, such as 1,52" in printed, "--confidence" in printed) == (True, True)


@pytest.mark.parametrize("written", [lambda label: label, json.dumps], ids=["object", "text"])
def test_a_column_of_objects_scores_each_of_their_fields(fill, echo, written):
    answer = json.dumps({"total": 1.5, "paid": None, "shop": {"name": "A"}, "tags": [1, "x"]})
    labels = [
        {"total": 1.50, "paid": None, "shop": {"name": "A"}, "tags": [1.0, "x"]},
        {"total": None, "shop": {"name": "B"}, "tags": ["x", 1], "totl": 1.5},
    ]
    rows = jsonl({"prompt": answer, "schema": RECEIPT, "choices": written(label)} for label in labels)
    status, printed, _ = fill(rows, "--expected", "choices", source="in.jsonl", target="out.jsonl", template=None)
    assert accuracies(printed) == ["total: 1 of 2", "paid: 1 of 1", "shop.name: 1 of 2", "tags: 1 of 2", "totl: 0 of 1"]
    assert (status, echo.asked) == (0, [answer] * 2)


def test_a_plain_label_is_for_a_schemas_only_field(fill, echo):
    echo.script["a"] = result('{"stars": 4}')
    printed = fill("text,label\na,4\na,5\n", "--expected", "label", schema=object_of(stars={"type": "integer"}))[1]
    assert accuracies(printed) == ["stars: 1 of 2"]


@pytest.mark.parametrize(
    ("flags", "schema", "cause"),
    [
        (["lable"], None, 'did you mean "label"?'),
        (["text"], None, "the model would see the answer"),
        (["blank"], None, "is blank in every row"),
        (["label"], RECEIPT, "\"label\" in row 2 is 'x', not a JSON object; if it is one field"),
        (["sum=label"], RECEIPT, 'has no field "sum"; it has "total", "paid", "shop.name"'),
        (["label", "--expected", "blank", "--choice", "x"], None, "give --expected once"),
    ],
)
def test_labels_that_cannot_be_scored_are_refused_before_any_work(fill, echo, flags, schema, cause):
    status, printed, err = fill("text,label,blank\na,x,\n", "--expected", *flags, schema=schema)
    assert (status, printed, echo.opened, cause in err) == (2, "", 0, True)


@pytest.mark.parametrize(
    ("label", "right", "wrong"),
    [
        ("1.0", "1", "10"),
        ("1.0", True, False),
        (0.0, False, True),
        ("2024-01-02 00:00:00", "2024-01-02", "2024-01-03"),
        ("2024-01-02 10:00:00+0100", "2024-01-02T09:00:00Z", "2024-01-02"),
        (1704153600000, "2024-01-02", "2024-01-01"),
        ("['x', \"it's\"]", ["x", "it's"], ["x"]),
        ("['x' 'y']", ["x", "y"], ["xy"]),
        ("{'a': None, 'b': [True, 1.5]}", {"a": None, "b": [True, 1.5]}, {"a": None, "b": [False, 1.5]}),
        (None, None, "x"),
    ],
)
def test_a_label_counts_as_what_it_was_before_pandas_saved_it(fill, label, right, wrong):
    rows = jsonl({"text": json.dumps({"v": value}), "v": label} for value in (right, right, wrong))
    assert accuracies(fill(rows, "--expected", "v", source="in.jsonl", schema=object_of(v={}))[1]) == ["v: 2 of 3"]


def test_null_is_no_label_where_no_answer_can_be_null(fill):
    schema = object_of(a={"type": "string"}, b={"type": ["string", "null"]}) | {"required": ["a", "b"]}
    text = '{"a": "x", "b": null}'
    rows = jsonl([{"text": text, "a": None, "b": None}, {"text": text, "a": "x"}])
    printed = fill(rows, "--expected", "a", "--expected", "b", source="in.jsonl", schema=schema)[1]
    assert accuracies(printed) == ["b: 1 of 1", "a: 1 of 1"]


@pytest.mark.parametrize("schema", [None, {"enum": [1, 2]}])
def test_labels_that_are_not_among_the_choices_are_pointed_out(fill, schema):
    flags = [] if schema else ["--choice", "1,2"]
    printed = fill("text,label\n1,1.0\n1,2.0\n1,3.0\n", "--expected", "label", *flags, schema=schema)[1]
    assert accuracies(printed) == ["answer: 1 of 3"]
    assert "1 of the wrong have a label that is not among the choices, such as 3.0." in printed
