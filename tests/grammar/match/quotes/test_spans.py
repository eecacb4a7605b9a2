"""Which place a quote gets when the source has it several times, and quotes through a whole runtime."""

import asyncio
import json

import pytest
from pydantic import BaseModel

from maskloop import AnswerError, Quote, ToolCall, limits, testing


class Release(BaseModel):
    version: Quote
    day: Quote
    note: str = ""


async def spans(source, output, answer):
    return (await testing.scripted([answer]).generate(source, output=output)).spans


async def test_a_repeated_item_takes_each_place_in_turn():
    found = await spans("cats: a cat, a dog, a cat", list[Quote], ["cat", "dog", "cat"])
    assert found == {"/0": (8, 11), "/1": (15, 18), "/2": (22, 25)}


async def test_the_members_of_a_record_lie_together_and_other_strings_have_no_span():
    source = "v3 Monday: undoes all of v1\nv2 Friday\nv1 Monday"
    answer = [{"version": "v1", "day": "Monday", "note": "undoes"}, {"version": "v3", "day": "Monday"}]
    found = await spans(source, list[Release], answer)
    assert found == {"/0/version": (38, 40), "/0/day": (41, 47), "/1/version": (0, 2), "/1/day": (3, 9)}


async def test_the_source_is_what_the_user_said():
    messages = [
        {"role": role, "content": f"{role} {index}"} for index, role in enumerate(["user", "assistant", "user"])
    ]
    assert await spans(messages, Quote, '"user 2"') == {"": (7, 13)}
    with pytest.raises(AnswerError, match="not a piece of the source"):
        await spans(messages, Quote, '"assistant"')


async def test_the_arguments_of_a_call_have_spans():
    def greet(name: Quote): ...

    result = await testing.scripted([ToolCall("greet", {"name": "Ada"})]).generate("Hi Ada", tools=[greet])
    assert result.spans == {"/0/name": (3, 6)}


@pytest.mark.parametrize(
    ("source", "problem"),
    [("a" * (limits.SOURCE_CHARACTERS + 1), "limit"), ("\ud800", "UTF-8")],
    ids=["long", "not text"],
)
async def test_a_source_that_cannot_be_quoted_is_refused(source, problem):
    with pytest.raises(ValueError, match=problem):
        await testing.scripted(['"a"']).generate("Hi", output=Quote, source=source)


async def test_a_model_with_random_weights_quotes_each_source_in_one_batch_from_one_compile(runtime):
    sources = [f'{index} "é"\r\n🎉 c:\\{index}x' for index in range(6)]
    output = {"items": {"x-quote": True}, "minItems": 2, "maxItems": 2}
    options = {"max_tokens": 40, "on_limit": "close", "temperature": 1}
    results = await asyncio.gather(
        *(runtime.generate("go", output=output, source=each, seed=seed, **options) for seed, each in enumerate(sources))
    )
    cached = runtime.stats().grammar_cache_bytes
    for source, result in zip(sources, results, strict=True):
        assert [source[start:end] for start, end in result.spans.values()] == result.value == json.loads(result.text)
    await runtime.generate("go", output=output, source="another " * 100_000, **options)
    assert runtime.stats().grammar_cache_bytes == cached


async def test_a_call_quotes_under_masks(runtime):
    def greet(name: Quote): ...

    options = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 90, "on_limit": "close"}
    result = await runtime.generate("go", tools=[greet], source="Ada", **options)
    assert (result.tool_calls[0].arguments, result.spans) == ({"name": "Ada"}, {"/0/name": (0, 3)})
