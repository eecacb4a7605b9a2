"""Rules that masks can't see. The scripted models here would break them if they were left alone."""

import asyncio
import json
import math
import random
from collections import Counter
from fractions import Fraction
from itertools import pairwise

import jsonschema
import pytest

from maskloop import AnswerError, ConstraintError, JsonSchema, Regex, Runtime, limits
from maskloop.engine.loop import Engine
from maskloop.engine.protocol import Pause
from maskloop.grammar.spec.constraint import resolve
from maskloop.grammar.steering.in_worker.judge import Judge, Verdict
from tests.support import generated
from tests.support.tiny import EOS, token

LETTERS = {"type": "array", "items": {"enum": list("abcde")}, "uniqueItems": True}
THREE = LETTERS | {"minItems": 3, "maxItems": 3}


def liking(*pieces):
    """Options for a model that ranks these first, in order, whatever it has written."""
    bias = {token(piece): 20 * (len(pieces) - rank) for rank, piece in enumerate(pieces)}
    return {"raw": True, "logit_bias": bias, "max_tokens": 80}


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5"])
async def test_a_repaired_answer_is_as_if_the_model_had_never_gone_wrong(rig, architecture):
    options = {"raw": True, "logit_bias": {token(letter): bias for letter, bias in zip("cae", (9, 6, 3), strict=True)}}
    async with rig(architecture) as (runtime, _, _):
        repaired = await runtime.generate("go", output=THREE, confidence=True, **options)
        direct = await runtime.generate("go", output={"const": list("cae")}, confidence=True, **options)
        again = await runtime.generate("go" + repaired.text, raw=True, max_tokens=4, logprobs=2)
    async with rig(architecture) as (runtime, _, _):
        cold = await runtime.generate("go" + repaired.text, raw=True, max_tokens=4, logprobs=2)
    assert (repaired.value, repaired.usage) == (list("cae"), direct.usage)
    assert again.usage.cached_tokens > 10, "it started from the repaired row's cache"
    assert [each.logprob for each in again.logprobs] == pytest.approx(
        [each.logprob for each in cold.logprobs], abs=1e-4
    )


@pytest.mark.parametrize(
    ("output", "likes", "value"),
    [
        (THREE, "cab", list("cab")),
        (JsonSchema(THREE, whitespace="flexible"), 'cab",]', list("cab")),
        ({"anyOf": [THREE, {"type": "integer"}]}, "[cab", list("cab")),
        (THREE | {"items": {"type": "integer", "maximum": 9, "minimum": 0}}, "527", [5, 2, 7]),
        (
            THREE | {"items": {"properties": {"k": {"enum": list("abc")}}, "required": ["k"]}},
            "cab",
            [{"k": k} for k in "cab"],
        ),
        (THREE | {"items": THREE | {"minItems": 1, "maxItems": 1}}, "cab", [["c"], ["a"], ["b"]]),
        ({"enum": [[1, 1], [1, 2]], "type": "array"} | {"uniqueItems": True}, "12", [1, 2]),
        ({"type": "integer", "minimum": 70013, "maximum": 70019, "multipleOf": 5001}, "34", 70014),
        (
            {
                "type": "array",
                "items": {"enum": [1, 2]},
                "minItems": 2,
                "maxItems": 2,
                "not": {"uniqueItems": False, "not": {"uniqueItems": True}},
            },
            "12",
            [1, 2],
        ),
        (
            {
                "type": "array",
                "items": {"enum": [1, 2]},
                "minItems": 2,
                "maxItems": 2,
                "if": {"minItems": 1},
                "then": {"uniqueItems": True},
            },
            "21",
            [2, 1],
        ),
        ({"type": "string", "pattern": r"^([ab])(?!\1)[ab]$"}, "ba", "ba"),
        (Regex(r"([ab])(?!\1)[ab]"), "ab", "ab"),
    ],
)
async def test_the_model_gets_its_next_choice(runtime, compile_, output, likes, value):
    assert compile_(output).repairable
    assert (await runtime.generate("go", output=output, **liking(*likes))).value == value


async def test_a_python_set_is_repaired(runtime):
    result = await runtime.generate("go", output=set[bool], **liking(",", "tr", "ue", "f"))
    assert result.value == {True, False}


async def test_a_model_that_has_run_out_of_items_may_end_its_array(scripted):
    after = {(token("["), token('"')): 20, (token('"'), token(",")): 20, (token('"'), token("]")): 18}
    async with scripted(logits={token("a"): 9}, after=after) as runtime:
        assert (await runtime.generate("go", output=LETTERS)).value == ["a"]


async def test_a_free_string_is_chosen_afresh_rather_than_given_another_ending(scripted):
    after = {('"', "ab"): 22, ('"', "cd"): 21.8, ('"', ","): 21, ("ab", '"'): 20, ("cd", '"'): 20}
    async with scripted(after={(token(a), token(b)): logit for (a, b), logit in after.items()}) as runtime:
        output = {"type": "array", "items": {"type": "string"}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
        assert (await runtime.generate("go", output=output, max_tokens=40)).text == '["ab", "cd"]'


async def test_sampling_gives_each_other_value_its_own_share(scripted):
    output = {"type": "array", "prefixItems": [{"const": 1}, {"enum": [1, 2, 3]}], "minItems": 2, "uniqueItems": True}
    async with scripted(logits={token("1"): 3, token("2"): math.log(3)}) as runtime:
        asks = (runtime.generate("go", output=output, temperature=1, seed=seed) for seed in range(32))
        counts = Counter(result.value[1] for result in await asyncio.gather(*asks))
    assert counts[1] == 0 < counts[3] < counts[2]


async def test_the_arguments_of_a_call_are_repaired(qwen):
    tools = [{"name": "pick", "parameters": {"properties": {"these": THREE}, "required": ["these"]}}]
    result = await qwen.generate("1", tools=tools, tool_choice="pick", logit_bias=liking(*"cab")["logit_bias"])
    assert [call.arguments for call in result.tool_calls] == [{"these": list("cab")}]


@pytest.mark.parametrize(
    "output",
    [
        THREE,
        {"properties": {"a": {"anyOf": [THREE, {"type": "null"}]}, "b": THREE}, "required": ["a", "b"]},
        THREE | {"items": THREE | {"minItems": 1, "maxItems": 1}},
        {"type": "array", "prefixItems": [{"enum": ["a", "b"]}, {"const": "a"}], "minItems": 2, "uniqueItems": True},
        {
            "properties": {"a": THREE | {"uniqueItems": False}},
            "required": ["a"],
            "if": {},
            "then": {"properties": {"a": THREE}},
        },
        {"type": "string", "pattern": r"^([ab])(?!\1)[ab]$"},
        Regex(r"([ab])(?!\1)[ab]"),
    ],
)
async def test_a_stream_is_repaired_like_any_other_answer(runtime, output):
    whole = await runtime.generate("go", output=output, **liking(*"abc["))
    async with runtime.stream("go", output=output, **liking(*"abc[")) as stream:
        text = "".join([chunk.text async for chunk in stream])
    assert (text, stream.result) == (whole.text, whole)
    assert "repair" in whole.overruled.values()


@pytest.mark.parametrize(
    ("rules", "written", "value"),
    [
        ({"type": "integer", "multipleOf": 86400}, "1234567", 1209600),
        ({"type": "integer", "multipleOf": 86400, "minimum": 1209601}, "1234567", 1296000),
        ({"type": "integer", "multipleOf": 9973}, "-1234567", -1236652),
        ({"type": "number", "multipleOf": 99.73}, "1234.567", 1196.76),
    ],
)
async def test_a_number_becomes_the_nearest_multiple_that_is_allowed(scripted, rules, written, value):
    after = {(token(a), token(b)): 30 for a, b in pairwise(written)}
    after |= {(token("7"), end): 30 for end in (EOS, token(","), token("]"))}
    pair = {"type": "array", "items": rules, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    async with scripted(logits={token(written[0]): 9}, after=after) as runtime:
        assert (await runtime.generate("go", output=rules)).value == value
        first, second = (await runtime.generate("go", output=pair)).value
    assert first == value != second
    assert not Fraction(str(second)) % Fraction(str(rules["multipleOf"]))


async def test_an_answer_that_is_past_repair_fails_at_once_unless_it_may_be_closed(runtime, monkeypatch):
    monkeypatch.setattr(limits, "REPAIRS", 1)
    options = liking("a", "b", ",") | {"output": LETTERS | {"minItems": 4}, "max_tokens": 500}
    with pytest.raises(AnswerError, match="uniqueItems") as raised:
        await runtime.generate("go", **options)
    assert len(json.loads(raised.value.text)) < 20
    closed = await runtime.generate("go", on_limit="close", **options)
    assert (closed.value[:2], len(set(closed.value)), closed.closed_early) == (["a", "b"], 4, True)


async def test_an_array_that_never_stops_repeating_is_ended_before_the_repairs_run_out(runtime):
    output = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 999}, "uniqueItems": True}
    result = await runtime.generate("go", output=output, **liking(",", "1") | {"max_tokens": 800})
    assert len(set(result.value)) == len(result.value) > 1


@pytest.mark.parametrize(
    "output", [LETTERS | {"minItems": 6, "maxItems": 6}, {"type": "string", "pattern": r"^([a-z])\1(?<!\1\1)$"}]
)
async def test_repairs_are_bounded(rig, monkeypatch, output):
    monkeypatch.setattr(limits, "REPAIRS", 5)
    async with rig() as (runtime, engine, _):
        with pytest.raises(AnswerError) as raised:
            await runtime.generate("go", output=output, raw=True, logit_bias={256 + 10: 5, token("a"): 5})
    assert not jsonschema.Draft202012Validator(output).is_valid(json.loads(raised.value.text))
    assert engine.fed() < 7 * (len(raised.value.text) + 20)


def breach_of(schema, text):
    """A byte at a time. Gives the text so far, and the value that is blamed."""
    judge, verdict, data = Judge(resolve(schema).spec, None, None), Verdict(), text.encode()
    for end in range(1, len(data) + 1):
        if breach := (verdict := judge.read(verdict, data, end, final=end == len(data))).breach:
            return data[:end].decode(), data[breach.start : breach.end].decode()
    return None


def test_a_breach_is_seen_as_soon_as_its_value_ends():
    branches = [
        {"properties": {"kind": {"const": kind}, "of": {"uniqueItems": kind == "set"}}} for kind in ("set", "bag")
    ]
    schema = {"items": {"oneOf": branches}}
    assert breach_of(schema, '[{"kind": "bag", "of": [1, 1]}]') is None
    assert breach_of(schema, '[{"kind": "set", "of": [1, true, 1.0, 2]}]') == (
        '[{"kind": "set", "of": [1, true, 1.0,',
        "1.0",
    )
    conditional = {"if": {"required": ["b"]}, "then": {"properties": {"a": {"multipleOf": 7}}}}
    assert breach_of(conditional, '{"a": 15, "b": 0}') == ('{"a": 15, "b": 0}', "15")


def test_the_judge_agrees_with_jsonschema():
    for seed in range(150):
        rng = random.Random(seed)
        schema = generated.schema(rng)
        for value in (generated.value(rng, 3) for _ in range(6)):
            try:
                found = breach_of(schema, json.dumps(value))
            except ConstraintError:
                break
            assert (found is None) == jsonschema.Draft202012Validator(schema).is_valid(value), (seed, value)


async def test_a_pause_at_any_step_changes_no_repaired_answer(folder, shared_workers, monkeypatch):
    def pausing(engine, changes, feeds, run):
        """Pauses a row once for each question that its search asks of the grammar."""
        for row, sequence in engine.rows.items():
            if callable(question := sequence.question) and question not in seen:
                seen.append(question)
                changes = [*changes, Pause(row)]
        return step(engine, changes, feeds)

    schema = {"type": "array", "items": {"enum": ["ab", "cd", "abcd", "true", "x"]}, "uniqueItems": True, "minItems": 4}
    options = {"output": schema, "temperature": 1.2, "logit_bias": {token('"'): 4, token("]"): 2}}
    seen, step = [], Engine.step
    async with Runtime.open(folder, drafts=False) as runtime:

        async def answers():
            return [(await runtime.generate("go", seed=seed, **options)).text for seed in range(12)]

        expected = await answers()
        monkeypatch.setattr(Engine, "step", pausing)
        assert await answers() == expected
    assert seen
