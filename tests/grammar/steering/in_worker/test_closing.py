"""on_limit="close". The model is a tiny random one, so it would seldom end an answer by itself."""

import asyncio
import json
import random
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import maskloop
from maskloop import BudgetError, Choice, ConstraintError, Gbnf, Json, JsonSchema, Lark, Regex, StructuralTag
from maskloop.grammar.match.network import NEVER
from tests.support import generated, masks, tiny
from tests.support.daemons import CALLS, ENDLESS, THINKS

ORDER = {
    "type": "object",
    "properties": {
        "note": {"type": "string", "minLength": 3},
        "lines": {"type": "array", "minItems": 2, "items": {"type": "string", "format": "date"}},
        "paid": {"type": "boolean"},
    },
    "required": ["note", "lines", "paid"],
}
TAG = {
    "type": "structural_tag",
    "format": {"type": "tag", "begin": "<t>", "content": {"type": "any_text"}, "end": "</t>"},
}
CLOSE = {"on_limit": "close", "raw": True, "temperature": 1}
TALKATIVE = {tiny.token('"'): -99, tiny.token('"}'): -99, tiny.EOS: -99, tiny.END: -99}


async def needed(runtime, output, **options):
    try:
        await runtime.generate("a", output=output, max_tokens=1, **CLOSE | options)
    except BudgetError as error:
        return int(re.search(r"needs (\d+) tokens", str(error))[1])
    return 1


async def streamed(runtime, prompt, **options):
    async with runtime.stream(prompt, **options) as stream:
        return "".join([chunk.text async for chunk in stream]), stream.result


async def test_every_closed_answer_validates_and_is_within_its_budget(rig):
    closed, seeds = 0, range(80)
    async with rig() as (runtime, _, _):
        for seed in seeds:
            rng = random.Random(seed)
            schema = generated.schema(rng)
            output = JsonSchema(schema, extra_keys=seed % 3 == 0, whitespace=rng.choice(["fixed", "flexible"]))
            try:
                budget = await needed(runtime, output) + rng.choice([0, 1, 3, 10])
                result = await runtime.generate("a", output=output, max_tokens=budget, seed=seed, **CLOSE)
            except (ConstraintError, maskloop.AnswerError):
                # Only a schema that no ordinary value fits may fail.
                values = (generated.value(rng) for _ in range(200))
                assert not any(map(jsonschema.Draft202012Validator(schema).is_valid, values)), seed
                continue
            jsonschema.validate(result.value, schema)
            assert (result.finish_reason, result.value) == ("stop", json.loads(result.text))
            assert result.usage.completion_tokens <= budget
            closed += result.closed_early
    assert closed > len(seeds) / 3


@settings(max_examples=40)
@given(st.randoms(use_true_random=False))
def test_the_parser_allows_what_xgrammar_does_and_its_cheapest_ending_is_one(compile_, rng):
    try:
        grammar = compile_(JsonSchema(generated.schema(rng), whitespace=rng.choice(["fixed", "flexible"])))
    except ConstraintError:
        return
    state, matcher = grammar.parser().start, grammar.matcher()
    for byte in (masks.wander(grammar, rng, 40) or "").encode():
        assert set(state.next_bytes) == {token for token in masks.open_tokens(matcher) if token < 256}
        assert (state.cost == 0) == matcher.complete
        assert (
            min((state.after(other).cost + 1 for other in state.next_bytes), default=NEVER) == state.cost
            or not state.cost
        )
        assert matcher.accept(byte)
        state = state.after(byte)


@pytest.mark.parametrize(
    ("output", "least", "pattern"),
    [
        (Regex(r"[a-d]{6}-\d+"), 5, r"[a-d]{6}-\d+"),
        (Regex("é{2}.{40,}"), 4 + 40 // len(" yes"), "éé.{40,}"),
        (Choice(["wxyz", " yes yes", "uvwxy"]), 2, " yes yes|wxyz|uvwxy"),
        (Gbnf('root ::= sum "="\nsum ::= sum "+" term | term\nterm ::= [0-9] | "(" sum ")"'), 2, r"[\d+()]+="),
        (Gbnf('root ::= [x-z]+ <[256]> !<[48]> "."'), 4, r"(?s)[x-z]+ab.+\."),
        (Lark('start: "[" WORD ("," WORD)+ "]"\nWORD: /[e-z]+/'), 5, r"\[[e-z]+(,[e-z]+)+\]"),
        (Lark('start: name "." \nname[lazy]: /[e-z]+/ "!"?'), 2, r"[e-z]\."),
        (Lark('start: text /[0-9]/\ntext[suffix="</t>"]: /(.|\\n)*/'), 5, r"(?s)((?!</t>).)*</t>\d"),
        (Lark('start: text "."\ntext[max_tokens=50]: /[e-z]+/'), 2, r"[e-z]+\."),
        (StructuralTag(TAG), 7, "(?s)<t>.*</t>"),
    ],
)
async def test_each_kind_of_constraint_closes_in_as_few_tokens_as_it_can(runtime, output, least, pattern):
    assert await needed(runtime, output) == least
    for extra in (0, 1, 9):
        result = await runtime.generate("a", output=output, max_tokens=least + extra, seed=extra, **CLOSE)
        assert re.fullmatch(pattern, result.value)
        assert result.usage.completion_tokens <= least + extra


@pytest.mark.parametrize(
    ("output", "attribute"),
    [
        (Lark('start: text "." | text "!" /[a-d]{9}/\ntext[max_tokens=3]: /[e-z.]+/'), "max_tokens"),
        (Lark('start: text "."\ntext[max_chars=30]: /[e-z]+/'), "max_chars"),
        (StructuralTag({"format": TAG["format"] | {"content": {"type": "any_text", "max_tokens": 3}}}), "max_tokens"),
        (StructuralTag({"format": {"type": "grammar", "grammar": 'root ::= text "."\ntext[lazy] ::= [e-z]+'}}), "lazy"),
    ],
)
async def test_closing_is_refused_at_the_start_where_xgrammar_may_end_a_rule_early(runtime, output, attribute):
    with pytest.raises(ConstraintError, match=f"can't plan an ending where {attribute} may end"):
        await runtime.generate("a", output=output, max_tokens=12, **CLOSE)
    assert (await runtime.generate("a", output=output, max_tokens=12, **CLOSE | {"on_limit": "cut"})).text


@pytest.mark.parametrize("output", [ORDER, Json(), Regex("(ab|[e-h])+!"), list[bool]])
async def test_an_answer_that_fits_is_untouched_even_with_no_token_to_spare(runtime, output):
    bias = {tiny.token(mark): 3 for mark in '"]}!'}
    for seed in range(3):
        options = {"output": output, "raw": True, "temperature": 1, "seed": seed, "logit_bias": bias, "logprobs": 0}
        free = await runtime.generate("a", max_tokens=400, **options)
        options |= {"on_limit": "close", "max_tokens": free.usage.completion_tokens}
        assert (free.finish_reason, free.closed_early) == ("stop", False)
        assert await runtime.generate("a", **options) == free
        assert await streamed(runtime, "a", **options) == (free.text, free)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5"])
async def test_a_stream_gets_the_same_closed_answer_and_the_start_of_the_free_one(rig, architecture):
    options = CLOSE | {"output": ORDER, "max_tokens": 90, "seed": 1, "logit_bias": TALKATIVE, "logprobs": 0}
    async with rig(architecture) as (runtime, _, _):
        cut = await runtime.generate("a", **options | {"on_limit": "cut"})
        whole, (text, result) = await asyncio.gather(
            runtime.generate("a", **options), streamed(runtime, "a", **options)
        )
    assert (cut.finish_reason, cut.closed_early, whole.closed_early) == ("length", False, True)
    assert text == result.text == whole.text == b"".join(each.bytes for each in result.logprobs).decode()
    assert whole.text[:20] == cut.text[:20]
    jsonschema.validate(whole.value, ORDER, format_checker=jsonschema.FormatChecker())


async def test_the_model_still_chooses_among_the_endings_that_fit(runtime):
    output = {"properties": {"a": {"type": "string"}, "b": {"enum": ["x", "y", "z"]}}, "required": ["a", "b"]}
    for letter in "xz":
        bias = TALKATIVE | {tiny.token(letter): 50}
        result = await runtime.generate("a", output=output, max_tokens=30, logit_bias=bias, **CLOSE)
        assert (result.closed_early, result.value["b"]) == (True, letter)


@pytest.mark.parametrize("items", [{"type": "string"}, {"type": "integer"}, {"enum": ["ab", "abab", "cd", "e", "f"]}])
async def test_a_set_is_closed_with_distinct_items(runtime, items):
    output = {"type": "array", "items": items, "minItems": 5, "uniqueItems": True}
    least, bias = await needed(runtime, output), dict.fromkeys(b"a1", 9)
    for extra in (0, 4):
        result = await runtime.generate("a", output=output, max_tokens=least + extra, logit_bias=bias, seed=0, **CLOSE)
        assert len(set(result.value)) == len(result.value) >= 5
    if items == {"type": "string"}:
        _, result = await streamed(runtime, "a", output=output, max_tokens=40, logit_bias=TALKATIVE, **CLOSE)
        assert len(set(result.value)) == 5


async def test_a_multiple_that_masks_cannot_see_is_counted_and_closed(runtime):
    output = {"type": "array", "minItems": 2, "items": {"type": "integer", "minimum": 1, "multipleOf": 86413}}
    least = await needed(runtime, output)
    assert least == await needed(runtime, {"const": [86413, 86413]})
    result = await runtime.generate("a", output=output, max_tokens=least, seed=0, **CLOSE)
    assert result.value == [86413, 86413]


async def test_an_object_is_closed_with_enough_distinct_keys(runtime):
    output = {"type": "object", "additionalProperties": {"type": "integer"}, "minProperties": 4}
    result = await runtime.generate("a", output=output, max_tokens=await needed(runtime, output), seed=0, **CLOSE)
    assert len(result.value) == 4


async def test_too_small_a_budget_is_refused_before_a_stream_starts(runtime):
    with pytest.raises(BudgetError, match="needs 64 tokens, but max_tokens is 9"):
        async with runtime.stream("a", output=ORDER, max_tokens=9, on_limit="close"):
            pytest.fail("it was entered")
    with pytest.raises(BudgetError, match=r"needs \d{10} tokens, but the prompt leaves room for \d+"):
        await runtime.generate("a", output={"type": "array", "minItems": 10**9}, on_limit="close")


async def test_free_text_has_nothing_to_close(runtime):
    result = await runtime.generate("a", max_tokens=3, logit_bias=TALKATIVE, **CLOSE)
    assert (result.finish_reason, result.closed_early) == ("length", False)


async def test_a_text_that_is_whole_at_its_limit_is_a_value(runtime):
    result = await runtime.generate("a", output=int, max_tokens=3, logit_bias={tiny.token("7"): 99}, **CLOSE)
    assert (result.value, result.closed_early) == (777, True)


async def test_thinking_leaves_room_for_the_answer(qwen):
    options = {"output": Choice(["abab"]), "think": True, "on_limit": "close"}
    free = await qwen.generate(THINKS, max_tokens=6, **options)
    assert (free.thinking, free.value, free.usage.completion_tokens) == ("xEND!", "abab", 6)
    closed = await qwen.generate(THINKS, max_tokens=5, **options)
    assert (closed.thinking, closed.value, closed.closed_early) == ("xEN", "abab", True)
    with pytest.raises(BudgetError, match="needs 4 tokens"):
        await qwen.generate(THINKS, max_tokens=3, **options)


async def test_a_tool_call_is_closed(qwen):
    options = {"tools": [{"name": "order", "parameters": ORDER}], "tool_choice": "required", "raw": False}
    least = await needed(qwen, None, **options)
    result = await qwen.generate("a", max_tokens=least + 5, logit_bias=TALKATIVE, seed=0, **CLOSE | options)
    assert (result.finish_reason, result.closed_early) == ("tool_calls", True)
    jsonschema.validate(result.tool_calls[0].arguments, ORDER)


async def test_beside_tools_prose_is_cut_off_and_a_call_is_closed_or_cut_but_never_turned_into_prose(qwen):
    options = {"tools": [{"name": "order", "parameters": ORDER}], "on_limit": "close"}
    least = await needed(qwen, None, tool_choice="required", raw=False, **options)
    for prompt, budget in [(ENDLESS, 5), (CALLS, 1), (CALLS, least - 9)]:
        cut = await qwen.generate(prompt, max_tokens=budget, **options | {"on_limit": "cut"})
        assert cut.finish_reason == "length"
        assert await qwen.generate(prompt, max_tokens=budget, **options) == cut
        assert await streamed(qwen, prompt, max_tokens=budget, **options) == (cut.text, cut)
    closed = await qwen.generate(CALLS, max_tokens=least + 5, logit_bias=TALKATIVE, **options)
    assert (closed.finish_reason, closed.closed_early, closed.text) == ("tool_calls", True, "")
