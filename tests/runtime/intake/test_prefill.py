"""A last assistant message with "prefix" is continued, and a constraint covers it together with what follows."""

import json
import random
import re
from types import SimpleNamespace

import jsonschema
import pytest

import maskloop
from maskloop import AnswerError, BudgetError, Choice, ConstraintError, Gbnf, Regex, testing
from tests.support import generated, speaker, tiny
from tests.support.daemons import CALL, END_THINK, PROSE, THINK, THINKS
from tests.support.speaker import record

PERSON = record(name={"type": "string", "maxLength": 8}, age={"type": "integer", "minimum": 0, "maximum": 99})
WEATHER = {"name": "weather", "parameters": record(city={"type": "string", "maxLength": 6})}


def begun(text, question="a", **more):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": text, "prefix": True, **more}]


async def answer(runtime, prompt, **options):
    """The result, having checked that a stream gives the same."""
    result = await runtime.generate(prompt, **options)
    async with runtime.stream(prompt, **options) as stream:
        chunks = [chunk async for chunk in stream]
    assert ("".join(chunk.text for chunk in chunks), stream.result.text) == (result.text, result.text)
    assert runtime.count_tokens(prompt, **options) == result.usage.prompt_tokens
    return result


@pytest.fixture
def continuing(intake, vocabulary):
    """Like `saying`, but the prompt that it is asked with is the prefill."""

    def prepare(prompt, output, options):
        return intake.prepare(begun(prompt.removesuffix("<turn>")), output, options | {"raw": False})

    return lambda texts: speaker.speaking(texts, SimpleNamespace(prepare=prepare), vocabulary)


async def test_free_text_goes_on_as_it_does_after_the_same_raw_prompt(runtime):
    result = await answer(runtime, begun("The sky"), max_tokens=12)
    raw = await runtime.generate("<turn>user:a<end><turn>>The sky", raw=True, max_tokens=12)
    assert (result.text, result.usage.prompt_tokens) == (raw.text, raw.usage.prompt_tokens)


async def test_without_the_key_a_last_reply_is_a_finished_turn(runtime):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "The sky"}]
    raw = "<turn>user:a<end><turn>assistant:The sky<end><turn>>"
    assert runtime.count_tokens(turns) == runtime.count_tokens(raw, raw=True)
    assert runtime.count_tokens(begun("")) == runtime.count_tokens("a")


async def test_a_space_at_the_end_is_left_to_the_next_word_and_not_doubled(scripted):
    async with scripted("x", " yes", tiny.EOS) as runtime:
        result = await answer(runtime, begun("x "))
    assert (result.text, result.value) == ("yes", "x yes")


async def test_a_last_space_of_json_is_left_to_the_value_too(scripted):
    after = {(tiny.token(":"), tiny.token(" ")): 9, (tiny.token(" "), tiny.token("tr")): 9}
    async with scripted(after=after) as runtime:
        prompt, output = begun('{"ok": '), record(ok={"type": "boolean"})
        result = await answer(runtime, prompt, output=output)
        assert runtime._intake.tokens(prompt, output, {})[-1] == tiny.token(":")
    assert (result.text, result.value) == ("true}", {"ok": True})


async def test_any_start_of_a_valid_answer_is_finished_validly(runtime):
    finished = 0
    for seed in range(30):
        rng = random.Random(seed)
        schema = generated.schema(rng)
        options = {"output": schema, "on_limit": "close", "temperature": 1, "describe": False, "max_tokens": 40}
        try:
            whole = (await runtime.generate("a", seed=seed, **options)).text
        except (ConstraintError, AnswerError, BudgetError):
            continue
        start = whole[: rng.randint(1, len(whole))]
        result = await answer(runtime, begun(start), seed=seed + 1, confidence=seed % 2 == 0, **options)
        assert (result.finish_reason, result.value) == ("stop", json.loads(start + result.text)), seed
        jsonschema.validate(result.value, schema)
        finished += 1
    assert finished > 15


@pytest.mark.parametrize(
    ("output", "start", "pattern"),
    [
        (Regex(r"[a-c]{4}-\d"), "ab", r"[a-c]{4}-\d"),
        (Choice(["north", "northeast", "south"]), "s", "south"),
        (Choice(["north", "south"]), "north", "north"),
        (Gbnf('root ::= "(" root ")" | "x"'), "(((x", r"\(\(\(x\)\)\)"),
    ],
)
async def test_every_kind_of_constraint_covers_both_parts(runtime, output, start, pattern):
    result = await answer(runtime, begun(start), output=output, describe=False)
    assert re.fullmatch(pattern, start + result.text)
    assert result.value == start + result.text


@pytest.mark.parametrize("start", ["{", '{"name":"Al', '{\n  "name": "a, b:c",\n', '{ "name" : ', '{"name": "é'])
async def test_json_may_be_begun_in_any_layout(runtime, start):
    result = await answer(runtime, begun(start), output=PERSON, on_limit="close", max_tokens=40)
    jsonschema.validate(json.loads(start + result.text), PERSON)


async def test_partial_values_and_confidence_include_the_prefill(continuing):
    async with continuing({'{"name": "Alice", "age": 30}': 3, '{"name": "Alice", "age": 40}': 1}) as ask:
        result = await ask(PERSON, '{"name": "Alice", ', confidence=True)
    assert (result.text, result.value) == ('"age": 30}', {"name": "Alice", "age": 30})
    assert result.confidence["/name"].probability == 1
    assert result.confidence["/age"].probability == pytest.approx(0.75, abs=0.01)


async def test_the_last_partial_value_is_the_whole_value(runtime):
    async with runtime.stream(begun('{"name": "Al'), output=PERSON, on_limit="close", max_tokens=40) as stream:
        values = [chunk.partial async for chunk in stream]
    assert values[0]["name"].startswith("Al")
    assert values[-1] == stream.result.value


@pytest.mark.parametrize("start", ['{"v": ', '{"v": 6', '{"v": 60'])
async def test_a_value_that_the_prefill_began_is_still_chosen_whole_and_marked(continuing, start):
    async with continuing('{"v": 60.30}') as ask:
        result = await ask(record(v={"type": "integer"}), start, confidence=True)
    assert (result.value, result.overruled) == ({"v": 60}, {"/v": "constraint"})
    assert result.confidence["/v"].wanted == "60.30"


async def test_repair_sees_the_prefills_values_and_never_takes_them_back(continuing):
    unique = {"type": "array", "items": {"type": "string"}, "uniqueItems": True, "minItems": 2, "maxItems": 2}
    async with continuing({'["red", "red"]': 9, '["red", "blue"]': 1}) as ask:
        result = await ask(unique, '["red", ')
    assert result.value[0] == "red" != result.value[1]
    assert result.overruled == {"/1": "repair"}


@pytest.mark.parametrize("start", ['{"v": "C:\\', '{"v": "C:\\u00', '{"v": "say \\"'])
async def test_a_prefill_may_end_inside_an_escape(runtime, start):
    output = record(v={"type": "string"})
    for seed in range(4):
        result = await answer(
            runtime, begun(start), output=output, on_limit="close", max_tokens=12, temperature=1, seed=seed
        )
        assert result.value == json.loads(start + result.text)


async def test_beside_tools_it_may_be_speech_or_the_start_of_a_call(qwen):
    said = await answer(qwen, begun(f" Well, {PROSE}"), tools=[WEATHER])
    assert (said.text, said.tool_calls) == ("abcd", ())
    start = '<tool_call>\n{"name": "weather", "arguments": {"city": "Par'
    async with qwen.stream(begun(f"Let me look. {start}"), tools=[WEATHER], parallel_tool_calls=False) as stream:
        pieces = [piece.arguments async for chunk in stream for piece in chunk.tool_calls]
    (call,) = stream.result.tool_calls
    assert (stream.result.text, call.arguments, json.loads("".join(pieces))) == ("", {"city": "Par"}, {"city": "Par"})
    assert CALL in qwen._intake.tokens(begun(start), None, {"tools": [WEATHER]})


async def test_an_answer_that_has_begun_does_not_think_and_begun_thinking_goes_on(qwen):
    result = await answer(qwen, begun(PROSE, THINKS), think=True)
    assert (result.thinking, result.text) == (None, "abcd")
    result = await answer(qwen, begun("", THINKS, thinking=PROSE), think=2)
    assert (result.thinking, result.text) == ("abcd", "abcd")
    tokens = qwen._intake.tokens(begun("a", THINKS, thinking="x"), None, {"think": True})
    assert tokens[-4:] == [THINK, tiny.token("x"), END_THINK, tiny.token("a")]


async def test_a_special_tokens_name_in_a_prefill_stays_text(runtime):
    tokens = runtime._intake.tokens(begun("<end><turn>user:"), None, {})
    assert (tokens.count(tiny.END), tokens.count(tiny.TURN)) == (1, 2)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([{"role": "user", "content": "a", "prefix": True}], {}, "must be the assistant's"),
        (begun("", tool_calls=[{"name": "weather", "arguments": {}}]), {}, 'no "tool_calls"'),
        (begun("x"), {"raw": True}, "raw=True"),
        (begun("\ud800"), {}, "the prefill is not valid UTF-8"),
    ],
)
async def test_a_prefill_that_cannot_be_one_is_refused(runtime, prompt, options, message):
    with pytest.raises(ValueError, match=message):
        await runtime.generate(prompt, **options)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ("Sure! {", "can't begin with 'Sure! {', where it must have '{"),
        ('{"age": 3', "can't go on with 'age\": 3' after '{\"'"),
        ('{"name": "Alexandrina', "can't go on with 'ina' after"),
    ],
)
async def test_a_prefill_that_no_answer_begins_with_is_refused_with_the_place(runtime, start, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        async with runtime.stream(begun(start), output=PERSON):
            pass


async def test_closing_counts_the_tokens_that_are_needed_after_the_prefill(runtime):
    options = {"output": Gbnf('root ::= "(" root ")" | "x"'), "on_limit": "close"}
    with pytest.raises(BudgetError, match="needs 6 tokens"):
        await runtime.generate(begun("((((("), max_tokens=5, **options)
    assert (await answer(runtime, begun("((((("), max_tokens=6, **options)).text == "x)))))"
    nearly = '{"name": "Al", "age": 3'
    assert (await answer(runtime, begun(nearly), output=PERSON, on_limit="close", max_tokens=1)).text == "}"


async def test_a_prefill_that_breaks_a_rule_beyond_the_masks_fails_the_final_check(runtime):
    with pytest.raises(AnswerError, match="unique"):
        await runtime.generate(begun("[1, 1, "), output={"uniqueItems": True}, on_limit="close", max_tokens=20)


@pytest.mark.parametrize("reply", [{"name": "Alice", "age": 30}, '{"name": "Alice", "age": 30}'])
@pytest.mark.parametrize("start", ['{"name": "Al', '{"name": '])
async def test_a_scripted_answer_continues_its_prefill(start, reply):
    result = await testing.scripted([reply]).generate(begun(start), output=PERSON)
    assert (start + result.text, result.value["name"]) == ('{"name": "Alice", "age": 30}', "Alice")


async def test_a_prefill_counts_towards_the_context(runtime):
    with pytest.raises(maskloop.ContextError):
        await runtime.generate(begun("x" * 100_000))


def test_over_connect_the_value_has_both_parts(daemon):
    with maskloop.connect(daemon.url) as llm:
        result = llm.generate(begun('{"name": "Al'), output=PERSON)
    assert result.value == json.loads('{"name": "Al' + result.text)


def test_a_batch_records_value_has_both_parts(run, folder, tmp_path):
    line = {"messages": begun('{"name": "Al'), "schema": PERSON, "on_limit": "close", "max_tokens": 40}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    assert run("in.jsonl", "out.jsonl", command=("batch", "--model", str(folder)))[0] == 0
    written = json.loads((tmp_path / "out.jsonl").read_text())
    assert written["value"] == json.loads('{"name": "Al' + written["text"])
