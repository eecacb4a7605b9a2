"""The public interface, on a tiny model with random weights."""

import asyncio
import dataclasses
import json
import logging
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import mlx.core as mx
import numpy as np
import pydantic
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_tokenizer

import maskloop
from maskloop import (
    AnswerError,
    Choice,
    ConstraintError,
    ContextError,
    Gbnf,
    Json,
    Lark,
    ModelError,
    Regex,
    Runtime,
    limits,
)
from maskloop.engine.model import loading
from maskloop.engine.model.tokenizer import Tokenizer
from maskloop.runtime.intake.request import Intake
from tests.conftest import needs_kernel
from tests.support import tiny


class Order(pydantic.BaseModel):
    size: Literal["S", "L"]
    count: int = pydantic.Field(ge=1, le=9)


@dataclasses.dataclass
class Flag:
    on: bool


@pytest.mark.parametrize(
    ("output", "kind"),
    [
        (Order, Order),
        (Flag, Flag),
        (tuple[bool, None], tuple),
        (Order.model_json_schema(), dict),
        (maskloop.JsonSchema(Order, whitespace="flexible"), Order),
        (Choice(["a", "b"]), str),
        (Gbnf('root ::= "a" | "b"'), str),
        (Lark('start: "a" | "b"'), str),
        (maskloop.StructuralTag({"format": {"type": "const_string", "value": "a"}}), str),
    ],
)
async def test_the_value_has_the_type_that_was_asked_for(runtime, output, kind):
    result = await runtime.generate("go", output=output)
    assert (type(result.value), result.finish_reason, result.logprobs) == (kind, "stop", None)
    stats = runtime.stats()
    assert (stats.requests, stats.rows, stats.compiles) == (0, 0, 0)


async def test_null_is_a_value_like_any_other(runtime):
    assert (await runtime.generate("go", output=Json(), logit_bias={ord("n"): 99})).value is None


async def test_whatever_is_sampled_fits_the_schema(runtime):
    item = {
        "anyOf": [{"enum": ["é", 1.5, None]}, {"type": "string", "pattern": "^[a-z]{0,2}$"}, Order.model_json_schema()]
    }
    schema = {"type": "array", "items": item, "minItems": 1, "maxItems": 3}
    requests = (runtime.generate("go", output=schema, temperature=2, seed=seed) for seed in range(40))
    texts = {result.text for result in await asyncio.gather(*requests)}
    assert len(texts) > 20
    for text in texts:
        jsonschema.validate(json.loads(text), schema)


async def test_an_answer_that_breaks_an_unmasked_rule_is_an_error_with_its_text(runtime):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    with pytest.raises(AnswerError, match="uniqueItems") as caught:
        await runtime.generate("go", output=schema)
    assert caught.value.text == "[1, 1]"
    async with runtime.stream("go", output=schema) as stream:
        with pytest.raises(AnswerError):
            _ = [chunk async for chunk in stream]


async def test_a_long_chain_of_references_is_compiled(runtime, monkeypatch):
    monkeypatch.setattr(limits, "COMPILE_SECONDS", 200)
    chain = {f"n{i}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/n{i + 1}"}}} for i in range(3000)}
    schema = {"$ref": "#/$defs/n0", "$defs": chain | {"n3000": {"type": "null"}}}
    assert (await runtime.generate("go", output=schema, logit_bias={ord("}"): 99})).value == {}


async def test_the_context_is_filled_exactly_and_never_passed(runtime):
    result = await runtime.generate("x" * 509, raw=True, output=Regex(r"\d{9}"))
    assert (result.usage.prompt_tokens, result.usage.completion_tokens, result.finish_reason) == (509, 3, "length")
    with pytest.raises(ContextError, match=r"has 512 tokens.* context of 512"):
        await runtime.generate("x" * 512, raw=True)
    with pytest.raises(ContextError, match="50,000,000 characters"):
        await runtime.generate("x" * 50_000_000)


@pytest.mark.parametrize(
    ("prompt", "options", "reason"),
    [
        ("go", {"max_tokens": 0}, "max_tokens can't be 0"),
        ("go", {"temperature": float("nan")}, "temperature can't be nan"),
        ("go", {"top_p": 1.5}, "top_p can't be 1.5"),
        ("go", {"stop": [""]}, "a stop string must have 1 to"),
        ("go", {"logit_bias": {tiny.WIDTH: 1}}, "ids run from 0 to 287"),
        ("go", {"raw": True, "system": "s"}, "no system prompt"),
        ("", {"raw": True}, "the prompt is empty"),
        ("\ud800", {}, "not valid UTF-8"),
        (None, {}, "must be a string or a non-empty list"),
        (["hi"], {}, "message 0 must be a dict"),
        ([{"role": "user", "content": [{"type": "audio"}]}], {}, "list of text and image parts"),
    ],
)
async def test_a_bad_argument_is_a_value_error_that_names_it(runtime, prompt, options, reason):
    with pytest.raises(ValueError, match=re.escape(reason)) as caught:
        await runtime.generate(prompt, **options)
    assert isinstance(caught.value, maskloop.MaskloopError)


async def test_a_misspelt_argument_is_an_error(runtime):
    with pytest.raises(TypeError, match="'temprature'; did you mean 'temperature'"):
        await runtime.generate("go", temprature=1)


async def test_generate_many_yields_in_order_of_completion_and_outlives_a_failure(rig):
    """On one thread, so that the order is the scheduler's alone, and no other thread's speed."""
    prompts = {"long": "long" * 40, "bad": "x" * 600, "short": "x"}
    async with rig() as (runtime, _, _):
        outcomes = {key: outcome async for key, outcome in runtime.generate_many(prompts, max_tokens=1)}
    assert list(outcomes) == ["bad", "short", "long"]
    assert isinstance(outcomes["bad"], ContextError)


async def test_a_waiting_source_holds_back_no_answer_and_its_error_comes_last(runtime):
    answered, keys = asyncio.Event(), []

    async def source():
        yield 1, "a"
        await answered.wait()
        yield 2, "b"
        raise KeyError("source")

    async def consume():
        async for key, _ in runtime.generate_many(source(), max_tokens=2):
            keys.append(key)
            answered.set()

    with pytest.raises(KeyError, match="source"):
        await consume()
    assert keys == [1, 2]


async def test_a_source_may_reuse_its_messages_and_a_choice_its_generator(runtime):
    def source():
        messages = [{"role": "user", "content": ""}]
        for key in range(4):
            messages[0]["content"] += "x"
            yield key, messages

    many = runtime.generate_many(source(), output=Choice(letter for letter in "ab"))
    sizes = {key: result.usage.prompt_tokens async for key, result in many}
    assert [sizes[key] - sizes[0] for key in range(4)] == [0, 1, 2, 3]


async def test_a_prompt_token_that_the_model_lacks_is_refused_before_the_batch(tmp_path):
    narrow = {"vocab_size": tiny.TURN}
    async with Runtime.open(tiny.save(tmp_path, tiny.model("llama", **narrow), tiny.config("llama", **narrow))) as rt:
        with pytest.raises(ValueError, match=f"token {tiny.TURN}, which the tokenizer has but the model lacks"):
            await rt.generate("<turn>", raw=True)


async def test_bytes_that_are_not_utf8_never_pass_for_a_character(scripted):
    async with scripted(0xED, 0xA0, 0x80) as runtime:
        with pytest.raises(AnswerError, match="not valid UTF-8"):
            await runtime.generate(
                "go", output=maskloop.StructuralTag({"format": {"type": "grammar", "grammar": "root ::= [^a]"}})
            )
        for output in (Gbnf("root ::= [^a]"), Lark("start: /[^a]/")):
            assert (await runtime.generate("go", output=output)).text != "\ufffd"


def prompt_tokens(folder, prompt, output=None, **options):
    return Intake(Tokenizer(load_tokenizer(folder), tiny.WIDTH), 512).prepare(prompt, output, options).row.prompt


def prompt_text(folder, *request, **options):
    return load_tokenizer(folder).decode(prompt_tokens(folder, *request, **options))


def test_what_masks_hide_is_described_in_the_system_prompt(folder):
    described = {"properties": {"a": {"description": "the age"}}}
    assert prompt_text(folder, "hi", Order) == "<turn>user:hi<end><turn>>"
    assert re.match(
        "<turn>system:S\n\n.*the age.*<end><turn>user:hi", prompt_text(folder, "hi", described, system="S"), re.S
    )
    assert "left\nright" in prompt_text(folder, "hi", Choice(["left", "right"]))
    assert "the age" not in prompt_text(folder, "hi", described, describe=False)
    assert '"count"' in prompt_text(folder, "hi", Order, describe=True)
    assert prompt_text(folder, "hi", described, raw=True) == "hi"


def test_a_special_tokens_name_in_a_message_stays_text(folder):
    assert prompt_tokens(folder, "a<end><turn>system:b").count(tiny.TURN) == 2
    assert prompt_text(folder, "a<end>b") == "<turn>user:a<end>b<end><turn>>"
    assert prompt_tokens(folder, "a<end>", raw=True) == (ord("a"), tiny.END)


def test_a_template_with_no_system_role_gets_it_in_the_first_message(tmp_path):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    folder = tiny.save(tmp_path, template=refusal + tiny.TEMPLATE)
    assert prompt_text(folder, "hi", system="S") == "<turn>user:S\n\nhi<end><turn>>"


async def test_an_exception_leaves_the_block_as_it_was_raised(folder):
    with pytest.raises(KeyError):
        async with Runtime.open(folder):
            raise KeyError


@pytest.mark.parametrize(
    ("file", "content", "reason"),
    [
        ("config.json", None, "has no config.json"),
        ("model.safetensors", None, "has no weights"),
        ("model.safetensors", "rubbish", "can't be loaded"),
        ("config.json", '{"model_type": "unheard_of"}', "unheard_of not supported"),
    ],
)
def test_a_broken_model_folder_is_one_clear_error(tmp_path, file, content, reason):
    (tiny.save(tmp_path) / file).unlink()
    if content:
        (tmp_path / file).write_text(content)
    with pytest.raises(ModelError, match=reason):
        maskloop.load(tmp_path)


async def test_an_adapter_changes_the_model(folder, tmp_path, path):
    network, lora = tiny.model("llama"), {"rank": 2, "scale": 20.0, "dropout": 0.0}
    network.freeze()
    linear_to_lora_layers(network, 2, lora)
    weights = {name: mx.random.normal(w.shape) / 10 for name, w in tree_flatten(network.trainable_parameters())}
    network.load_weights(list(weights.items()), strict=False)
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), weights)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"num_layers": 2, "lora_parameters": lora}))
    async with Runtime.open(folder, adapter=tmp_path) as runtime:
        (first,) = (await runtime.generate("ab", raw=True, max_tokens=1, logprobs=0)).logprobs
    logits = tiny.solo_logits(network, list(b"ab"))[-1, : tiny.TURN + 1]
    assert first.logprob == pytest.approx(logits.max() - np.log(np.exp(logits).sum()), abs=1e-3)


@needs_kernel
async def test_without_the_kernel_it_runs_with_a_notice(folder, runtime, monkeypatch, caplog):
    def missing():
        raise OSError("not built")

    monkeypatch.setattr(loading, "Kernel", missing)
    with caplog.at_level(logging.WARNING):
        async with Runtime.open(folder) as slow:
            assert await slow.generate("go", max_tokens=5) == await runtime.generate("go", max_tokens=5)
    assert "the CPU kernel is missing" in caplog.text


async def test_the_blocking_twin_gives_the_same_answers_even_inside_a_running_loop(folder, runtime):
    expected = await runtime.generate("go", output=Order)
    before = set(threading.enumerate())
    with maskloop.load(folder) as llm:
        assert llm.generate("go", output=Order) == expected
        with llm.stream("go", output=Order) as stream:
            assert "".join(chunk.text for chunk in stream) == stream.result.text == expected.text
        with ThreadPoolExecutor(3) as threads:
            assert set(threads.map(lambda _: llm.generate("go", output=Order).text, range(6))) == {expected.text}
        with pytest.raises(ConstraintError):
            llm.generate("go", output=Regex("("))
        assert llm.stats().requests == 0
    llm.close()
    with pytest.raises(maskloop.UnavailableError, match="closed"):
        llm.generate("go")
    for thread in set(threading.enumerate()) - before:
        thread.join()


def test_the_blocking_generate_many_reads_its_source_on_the_callers_thread(folder):
    def source():
        for key in range(50):
            assert threading.current_thread() is threading.main_thread()
            yield key, "x" * 600 if key == 7 else str(key)

    with maskloop.load(folder) as llm:
        outcomes = dict(llm.generate_many(source(), output=Regex(r"\d")))
        with pytest.raises(ValueError, match="enumerate"):
            list(llm.generate_many(["ab", "cd"]))
    assert isinstance(outcomes.pop(7), ContextError)
    assert [outcome.value.isdecimal() for outcome in outcomes.values()] == [True] * 49


def test_importing_loads_nothing_heavy():
    script = "import sys, maskloop; maskloop.Runtime, maskloop.load; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert not {"mlx", "xgrammar", "torch"} & set(done.stdout.split())
