"""A small trained model, from the Hugging Face Hub."""

import asyncio
import datetime

import mlx.core as mx
import mlx_lm
import numpy as np
import pydantic
import pytest

import maskloop
from maskloop.engine.backends.cpu.decoder import Decoder
from maskloop.engine.backends.protocol import Segment
from maskloop.engine.model import files
from maskloop.engine.model.tokenizer import Tokenizer
from tests.conftest import needs_kernel
from tests.support import tiny


class Person(pydantic.BaseModel):
    name: str
    age: int


@pytest.fixture(scope="module")
async def real():
    async with maskloop.Runtime.open(tiny.real_model()) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def stock():
    network, tokenizer = mlx_lm.load(tiny.real_model())
    network.set_dtype(mx.float32)
    return network, tokenizer


async def test_it_extracts_a_record(real):
    result = await real.generate("Extract the facts as JSON.\n\nThe name is Maria. The age is 31.", output=Person)
    assert result.value == Person(name="Maria", age=31)


@pytest.mark.parametrize(
    ("fact", "kind", "value", "overruled"),
    [
        ("25-03-2018", datetime.date, datetime.date(2018, 3, 25), True),
        ("60.30", int, 60, True),
        ("1,007.50", float, 1007.5, False),
        (r"C:\Users\sam\notes.txt", str, r"C:\Users\sam\notes.txt", False),
        (r"C:\temp\new.txt", str, r"C:\temp\new.txt", False),
    ],
)
async def test_a_type_keeps_what_the_model_meant_or_says_that_it_did_not(real, fact, kind, value, overruled):
    key = {datetime.date: "date", str: "windows_path"}.get(kind, "total")
    output = pydantic.create_model("Facts", **{key: kind})
    result = await real.generate(f"Extract the facts as JSON.\n\nThe {key} is {fact}", output=output, max_tokens=40)
    assert (getattr(result.value, key), f"/{key}" in result.overruled) == (value, overruled)


async def test_a_string_that_is_cut_at_a_word_is_overruled(real):
    output = {"properties": {"name": {"type": "string", "maxLength": 7}}, "required": ["name"]}
    result = await real.generate("Extract the facts as JSON.\n\nThe name is Emily Johnson.", output=output)
    assert result.overruled == {"/name": "constraint"}


async def test_optional_keys_come_in_the_models_own_order(real):
    properties = {"age": {"type": "integer"}, "city": {"type": "string"}, "name": {"type": "string"}}
    prompt = "Extract the facts as JSON.\n\nThe name is Lena. The age is 31. The city is Oslo."
    result = await real.generate(prompt, output={"properties": properties, "required": ["name"]})
    assert result.value == {"name": "Lena", "age": 31, "city": "Oslo"}


async def test_a_list_that_is_the_whole_answer_is_not_empty(real):
    result = await real.generate("Name three colours.", output=list[str], max_tokens=40, on_limit="close")
    assert {"red", "blue"} & {colour.lower() for colour in result.value}


@pytest.mark.parametrize(
    ("key", "items"),
    [
        ("cities", ["Oslo", "Lima", "Cairo"]),
        ("authors", ["Jane Austen", "Mark Twain", "Leo Tolstoy"]),
        ("tools", ["hammer", "saw", "drill"]),
        ("colors", ["red", "green", "blue", "black"]),
        ("scores", [12, 7, 30]),
    ],
)
async def test_the_fixed_layout_neither_closes_an_array_early_nor_garbles_it(real, key, items):
    output = pydantic.create_model("Facts", owner=str, **{key: list[type(items[0])]})
    facts = " ".join(f"The {key} is {item}." for item in items)
    prompt = f"Extract the facts as JSON.\n\nThe owner is Maria. {facts}"
    result = await real.generate(prompt, output=output, max_tokens=64)
    assert result.value.model_dump() == {"owner": "Maria", key: items}


async def test_an_object_whose_keys_are_all_optional_is_not_left_empty(real):
    output = {"properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
    assert "name" in (await real.generate("Invent a person.", output=output, max_tokens=40)).value


async def test_batched_logprobs_match_a_lone_run_and_lone_runs_repeat_exactly(real):
    def ask(prompt):
        return real.generate(prompt, raw=True, max_tokens=8, logprobs=5)

    def numbers(result):
        return [other.logprob for step in result.logprobs for other in step.top]

    alone = await ask("The capital of France is")
    assert await ask("The capital of France is") == alone
    *_, batched = await asyncio.gather(*map(ask, ["One, two,", "Hello", "A b c d e", "The capital of France is"]))
    assert batched.text == alone.text
    assert numbers(batched) == pytest.approx(numbers(alone), abs=0.25 if mx.default_device() == mx.gpu else 1e-3)


async def test_both_paths_give_the_logprobs_of_stock_mlx_lm(stock, path):
    network, tokenizer = stock
    async with maskloop.Runtime.open(tiny.real_model()) as runtime:
        result = await runtime.generate("1, 2, 3,", raw=True, output=maskloop.Regex(".*"), max_tokens=3, logprobs=0)
    chosen = [step.token for step in result.logprobs]
    logits = tiny.solo_logits(network, tokenizer.encode("1, 2, 3,") + chosen[:-1])[-3:]
    expected = logits.max(axis=-1) - np.log(np.exp(logits).sum(axis=-1))
    assert (result.text, chosen) == (" 4,", logits.argmax(axis=-1).tolist())
    # The mask takes a little mass away, and the plain path runs in 16 bits.
    assert [step.logprob for step in result.logprobs] == pytest.approx(expected, abs=0.05 if path == "cpu" else 0.25)


@needs_kernel
def test_the_decoder_gives_the_logits_of_stock_mlx_lm(stock, kernel):
    network, tokenizer = stock
    tokens = tokenizer.encode("Paris is the")
    decoder = Decoder(mlx_lm.utils.load_model(files.locate(tiny.real_model()), lazy=True)[0], kernel)
    logits = decoder.forward([Segment(decoder.new_cache(), tokens, len(tokens))])
    np.testing.assert_allclose(
        logits, tiny.solo_logits(network, tokens), atol=0.25 if "bf16" in kernel.instructions else 0.02
    )


def test_the_table_of_token_bytes_agrees_with_the_tokenizer(stock):
    _, inner = stock
    tokens = Tokenizer(inner, 49152).vocabulary.tokens
    decoded = inner.backend_tokenizer.decode_batch([[i] for i in range(49152)], skip_special_tokens=True)
    assert [piece.decode(errors="replace") for piece in tokens] == decoded


async def test_five_days_are_distinct_though_the_prompt_begs_for_repeats(real):
    days = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
    repeats = {"type": "array", "items": {"enum": days}, "minItems": 5, "maxItems": 5}
    prompt = 'Copy this list exactly: ["Monday", "Monday", "Monday", "Monday", "Monday"]'
    assert len(set((await real.generate(prompt, output=repeats)).value)) < 5
    assert len(set((await real.generate(prompt, output=repeats | {"uniqueItems": True})).value)) == 5


async def test_an_answer_is_closed_within_its_tokens(real):
    prompt = "Invent a person with a very long name, of twenty words."
    result = await real.generate(prompt, output=Person, max_tokens=14, on_limit="close")
    assert (result.closed_early, result.usage.completion_tokens <= 14, type(result.value)) == (True, True, Person)


async def test_it_calls_a_tool_and_then_answers_from_the_result(real):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"name": "get_weather", "description": "Get the current weather in a city", "parameters": city}]
    turns = [{"role": "user", "content": "What is the weather in Paris?"}]
    called = await real.generate(turns, tools=tools, tool_choice="get_weather")
    assert called.tool_calls == (maskloop.ToolCall("get_weather", {"city": "Paris"}),)
    turns += [{"role": "assistant", "tool_calls": called.tool_calls}, {"role": "tool", "content": "18 degrees"}]
    assert "Paris" in (await real.generate(turns, tools=tools, max_tokens=12)).text
