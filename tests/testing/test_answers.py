"""Scripting what a result says about its answer, and scripting `classify`."""

import asyncio
import enum

import pydantic
import pytest

import maskloop
from maskloop import AnswerError, Choice, ModelError, ToolCall, testing
from maskloop.testing import Answer
from maskloop.types import Confidence


class Order(pydantic.BaseModel):
    item: maskloop.Quote
    sizes: list[int]


class Priority(enum.Enum):
    LOW = 1
    HIGH = 2


ORDER = {"item": "lamp", "sizes": [3, 8]}
NOTED = Answer(ORDER, confidence={"/item": 0.3}, overruled=["/sizes/1"], spans={"/sizes/0": (0, 1)})
ASKED = {"output": Order, "confidence": True}
PROMPT = "3 or 15 of the lamp"
LABELS = ["spam", "ham", "eggs"]


def assert_noted(result):
    assert result.value == Order(**ORDER)
    assert result.overruled == {"/sizes/1": "constraint"}
    assert {place: PROMPT[slice(*span)] for place, span in result.spans.items()} == {"/item": "lamp", "/sizes/0": "3"}
    assert [place for place, each in result.confidence.items() if each.doubtful] == ["/item", "/sizes/1"]
    assert (result.confidence["/item"].probability, result.confidence["/sizes/0"].probability) == (0.3, 1)


async def test_notes_reach_calls_streams_and_batches():
    runtime = testing.scripted({"lamp": NOTED})
    assert_noted(await runtime.generate(PROMPT, **ASKED))
    async with runtime.stream(PROMPT, **ASKED) as stream:
        assert "".join([chunk.text async for chunk in stream]) == stream.result.text
    assert_noted(stream.result)
    ((_, result),) = [each async for each in runtime.generate_many({1: PROMPT}, **ASKED)]
    assert_noted(result)


def test_notes_reach_blocking_calls():
    with testing.scripted([NOTED]).blocking() as llm:
        assert_noted(llm.generate(PROMPT, **ASKED))


async def test_notes_reach_a_simulation(maskloop_sim):
    maskloop_sim.script([NOTED])
    assert_noted(await maskloop_sim.runtime.generate(PROMPT, **ASKED))


async def test_confidence_comes_only_to_a_call_that_asks_for_it():
    result = await testing.scripted([NOTED]).generate(PROMPT, output=Order)
    assert (result.confidence, result.overruled) == (None, {"/sizes/1": "constraint"})


async def test_one_probability_serves_every_value_and_a_wanted_value_is_overruled():
    wanted = Confidence(probability=0.9, masked=0.8, wanted="15")
    runtime = testing.scripted(
        [Answer(ORDER, confidence=0.2), Answer(8, confidence=wanted), Answer(8, wanted={"": "9"})]
    )
    assert {each.probability for each in (await runtime.generate(PROMPT, **ASKED)).confidence.values()} == {0.2}
    result = await runtime.generate(PROMPT, output=int, confidence=True)
    assert (result.confidence, result.overruled) == ({"": wanted}, {"": "constraint"})
    result = await runtime.generate(PROMPT, output=int, confidence=True)
    assert (result.confidence[""].wanted, result.overruled) == ("9", {"": "constraint"})


async def test_a_tool_calls_notes_are_under_its_index():
    def order(size: int):
        """Order a lamp."""

    runtime = testing.scripted([Answer(ToolCall("order", {"size": 8}), overruled={"/0/size": "repair"})])
    assert (await runtime.generate("p", tools=[order])).overruled == {"/0/size": "repair"}


async def test_values_that_max_tokens_cut_away_have_no_notes():
    result = await testing.scripted([NOTED]).generate(PROMPT, max_tokens=5, **ASKED)
    assert (result.overruled, result.spans, list(result.confidence)) == ({}, {}, ["/item"])


@pytest.mark.parametrize(
    ("notes", "shares"),
    [
        ({}, [1, 0, 0]),
        ({"confidence": 0.4}, [0.4, 0.3, 0.3]),
        ({"probabilities": {"spam": 0.8}}, [0.8, 0.1, 0.1]),
        ({"probabilities": {"eggs": 0.25}}, [0.75, 0, 0.25]),
        ({"probabilities": {"ham": 0.3}, "confidence": 0.5}, [0.5, 0.3, 0.2]),
    ],
)
async def test_a_choices_probabilities_sum_to_one_and_agree_with_its_confidence(notes, shares):
    runtime = testing.scripted({"p": Answer("spam", **notes)})
    chosen = await runtime.generate("p", output=Choice(LABELS), confidence=True)
    for result in (chosen, await runtime.classify("p", LABELS)):
        assert result.probabilities == pytest.approx(dict(zip(LABELS, shares, strict=True)))
        assert result.confidence[""].probability == pytest.approx(shares[0])


@pytest.mark.parametrize(
    ("output", "answer", "said"),
    [
        (Order, Answer(ORDER, confidence={"/total": 0.5}), "confidence for the pointer '/total'"),
        (Order, Answer(ORDER, overruled=["/sizes/2"]), "overruled for the pointer '/sizes/2'"),
        (Order, Answer(ORDER, spans={"item": (0, 1)}), "spans for the pointer 'item'.*'/item'"),
        (None, Answer('{"a": 1}', overruled=["/a"]), "pointer '/a'"),
        (Order, Answer(ORDER, overruled={"/item": "whim"}), "'whim', not one of"),
        (Order, Answer(ORDER, spans={"/item": (4, 2)}), r"must be \(start, end\)"),
        (Order, Answer(ORDER, spans=[(0, 1)]), "must be a mapping"),
        (Order, Answer(ORDER, confidence=80), "from 0 to 1"),
        (Order, Answer(ORDER, probabilities={"lamp": 1}), "no choice"),
        (Choice(LABELS), Answer("spam", probabilities={"toast": 0.1}), "option 'toast'"),
        (Choice(LABELS), Answer("spam", probabilities={"spam": 0.7, "ham": 0.7}), "must sum to 1"),
        (Choice(["spam"]), Answer("spam", confidence=0.7), "must sum to 1"),
        (Choice(LABELS), Answer("spam", confidence=0.6, probabilities={"spam": 0.7}), "differ"),
    ],
)
async def test_notes_that_dont_fit_the_answer_are_the_scripts_fault(output, answer, said):
    with pytest.raises(AssertionError, match=said):
        await testing.scripted([answer]).generate(PROMPT, output=output)


async def test_each_call_to_classify_takes_one_answer_and_leaves_one_record():
    runtime = testing.scripted(["spam", "ham", "spare"])
    first = await runtime.classify("You have won!", LABELS)
    second = await runtime.classify("Lunch?", LABELS, "Is it spam?", [("Win!", "spam")], timeout=5)
    assert (first.value, second.value, runtime.unused) == ("spam", "ham", ["spare"])
    options = {"instructions": "Is it spam?", "examples": [("Win!", "spam")], "timeout": 5}
    assert runtime.calls == [
        testing.Call("You have won!", Choice(LABELS), {}),
        testing.Call("Lunch?", Choice(LABELS), options),
    ]


def test_a_mapping_for_classify_looks_only_at_the_text():
    with testing.scripted({"won": Priority.LOW, "on fire": "HIGH"}).blocking() as llm:
        results = [llm.classify(text, Priority, examples=[("on fire", Priority.HIGH)]) for text in ("I won", "on fire")]
    assert [(result.text, result.value) for result in results] == [("LOW", Priority.LOW), ("HIGH", Priority.HIGH)]


async def test_a_scripted_list_answers_many_in_the_labels_order():
    unsure = Answer(["ham"], probabilities={"ham": 0.6, "eggs": 0.4})
    runtime = testing.scripted([["eggs", "spam"], [], unsure, {Priority.HIGH}])
    both, none, noted = [await runtime.classify("p", LABELS, many=True) for _ in range(3)]
    assert (both.value, both.probabilities) == (["spam", "eggs"], {"spam": 1, "ham": 0, "eggs": 1})
    assert (none.value, none.text, none.confidence[""].doubtful) == ([], "[]", False)
    assert noted.probabilities == {"spam": 0, "ham": 0.6, "eggs": 0.4}
    assert (noted.confidence["/0"].probability, noted.confidence[""].doubtful) == (0.6, True)
    assert (await runtime.classify("p", Priority, many=True)).value == [Priority.HIGH]


@pytest.mark.parametrize(
    ("answer", "many", "error"),
    [
        ("toast", False, AnswerError),
        (["spam"], False, AnswerError),
        (["spam", "toast"], True, AnswerError),
        ("spam", True, AnswerError),
        (ModelError, False, ModelError),
        (testing.CutOff("sp"), False, AssertionError),
        (Answer(["spam"], overruled=["/1"]), True, AssertionError),
    ],
)
async def test_a_scripted_classify_fails_as_other_calls_do(answer, many, error):
    with pytest.raises(error):
        await testing.scripted([answer]).classify("p", LABELS, many=many)


async def test_a_simulated_classify_can_be_held_cancelled_and_timed_out(maskloop_sim):
    maskloop_sim.script({"won": "spam"})
    classify = maskloop_sim.runtime.classify
    with maskloop_sim.hold("compile", output=Choice(LABELS)), pytest.raises(TimeoutError):
        await classify("I won", LABELS, timeout=5)
    await maskloop_sim.cancel_in("prefill", classify("I won", LABELS))
    await maskloop_sim.assert_clean()
    assert (await classify("I won", LABELS)).value == "spam"
    assert [call.prompt for call in maskloop_sim.calls] == ["I won"] * 3


@pytest.mark.maskloop_explore(schedules=10, cancels=20)
async def test_an_unscripted_classify_survives_the_explorer(maskloop_sim):
    calls = [maskloop_sim.runtime.classify("p", LABELS, many=many) for many in (False, True)]
    one, several = await asyncio.gather(*map(maskloop_sim.start, calls))
    assert one.value in LABELS
    assert set(several.value) <= set(LABELS)
