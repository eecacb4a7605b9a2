"""SmolLM2-135M-Instruct, from the Hugging Face Hub."""

import asyncio

import mlx.core as mx
import mlx_lm
import numpy as np
import pydantic
import pytest

import maskloop
from maskloop.engine import files
from maskloop.engine.cpu.decoder import Decoder
from maskloop.engine.cpu.kernel import Kernel
from maskloop.engine.passes import Segment
from maskloop.engine.tokenizer import Tokenizer
from tests import tiny
from tests.conftest import needs_kernel


class Person(pydantic.BaseModel):
    name: str
    age: int


@pytest.fixture(scope="module")
async def real():
    async with maskloop.Runtime.open(tiny.REAL_MODEL) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def stock():
    network, tokenizer = mlx_lm.load(tiny.REAL_MODEL)
    network.set_dtype(mx.float32)
    return network, tokenizer


async def test_it_extracts_a_record(real):
    result = await real.generate("Extract the facts as JSON.\n\nThe name is Maria. The age is 31.", output=Person)
    assert result.value == Person(name="Maria", age=31)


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


async def test_b11_batched_logprobs_match_a_lone_run_and_lone_runs_repeat_exactly(real):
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
    async with maskloop.Runtime.open(tiny.REAL_MODEL) as runtime:
        result = await runtime.generate("1, 2, 3,", raw=True, output=maskloop.Regex(".*"), max_tokens=3, logprobs=0)
    chosen = [step.token for step in result.logprobs]
    logits = tiny.solo_logits(network, tokenizer.encode("1, 2, 3,") + chosen[:-1])[-3:]
    expected = logits.max(axis=-1) - np.log(np.exp(logits).sum(axis=-1))
    assert (result.text, chosen) == (" 4,", logits.argmax(axis=-1).tolist())
    # The mask takes a little mass away, and the plain path runs in 16 bits.
    assert [step.logprob for step in result.logprobs] == pytest.approx(expected, abs=0.05 if path == "tuned" else 0.25)


@needs_kernel
def test_the_decoder_gives_the_logits_of_stock_mlx_lm(stock):
    network, tokenizer = stock
    tokens = tokenizer.encode("Paris is the")
    decoder = Decoder(mlx_lm.utils.load_model(files.locate(tiny.REAL_MODEL), lazy=True)[0], Kernel())
    logits = decoder([Segment(decoder.new_cache(), tokens, len(tokens))])
    np.testing.assert_allclose(logits, tiny.solo_logits(network, tokens), atol=2e-3)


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
