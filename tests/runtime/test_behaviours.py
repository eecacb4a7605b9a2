"""Situations that have broken other servers, through the public interface, on both paths."""

import asyncio
import json
import math
import random

import jsonschema
import pytest

from maskloop import Choice, IncompleteError, JsonSchema, ModelError, Regex, Runtime, limits
from tests.support import tiny
from tests.support.tiny import END, EOS, TURN, WIDTH, token

pytestmark = pytest.mark.usefixtures("shared_workers")

FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
NOTE = {"type": "object", "properties": {"n": {"type": "string"}}, "required": ["n"]}


async def both_ways(runtime, **options):
    """The chunks and the result, having checked that streaming changes nothing."""
    async with runtime.stream("go", **options) as stream:
        chunks = [chunk.text async for chunk in stream]
    assert "".join(chunks) == stream.result.text
    assert stream.result == await runtime.generate("go", **options)
    return chunks, stream.result


async def test_each_request_keeps_its_own_grammar_and_sampler(folder, path, monkeypatch):
    for wait in ("MASK_LEAD_SECONDS", "MASK_GRACE_SECONDS", "SLOW_SECONDS"):  # No row sits out for a late mask.
        monkeypatch.setattr(limits, wait, 60)
    kinds = [
        {},
        {"output": Regex(r"\d{9}")},
        {"output": Regex("[a-z]{3,9}"), "frequency_penalty": 3},
        {"repetition_penalty": 5, "temperature": 1},
        {"output": FLAG, "temperature": 1},
        {"output": Choice(["left", "right"]), "temperature": 2},
    ]
    rng = random.Random(4)
    requests = [
        {"prompt": str(n) * rng.randint(1, 40), "max_tokens": rng.randint(14, 24), "seed": n, **kinds[n % 6]}
        for n in range(24)
    ]
    async with Runtime.open(folder) as runtime:
        alone = [await runtime.generate(**request) for request in requests]
        steps_alone = runtime.stats().steps
        order, together = rng.sample(range(24), 24), {}

        async def client():
            while order:
                n = order.pop()
                together[n] = await runtime.generate(**requests[n])

        await asyncio.gather(*(client() for _ in range(5)))
        assert runtime.stats().steps - steps_alone < steps_alone / 2
    assert [together[n].text for n in range(24)] == [result.text for result in alone]
    assert together[1].value.isdecimal()
    jsonschema.validate(together[4].value, FLAG)


async def test_a_seed_gives_one_answer_in_any_batch_and_no_seed_varies(scripted):
    async with scripted(logits=dict.fromkeys(b"abcdefgh", 30)) as runtime:

        async def texts(*seeds):
            requests = (runtime.generate("go", temperature=1, max_tokens=16, seed=seed) for seed in seeds)
            return [result.text for result in await asyncio.gather(*requests)]

        (alone,) = await texts(0)
        together = await texts(None, 0, 1, None, -1, None)
    assert together[1] == alone
    assert len(set(together)) == 6


async def test_no_chunk_holds_part_of_a_character(scripted):
    async with scripted(*"a🌲語".encode()) as runtime:
        assert (await both_ways(runtime))[0] == ["a", "🌲", "語"]
        _, cut = await both_ways(runtime, max_tokens=7)
    assert (cut.text, cut.finish_reason) == ("a🌲", "length")


@pytest.mark.parametrize("sentencepiece", [False, True])
async def test_a_leading_space_that_the_grammar_asks_for_arrives(scripted, sentencepiece):
    async with scripted(" yes", sentencepiece=sentencepiece) as runtime:
        assert (await both_ways(runtime, output=Regex(" (yes|no)")))[0] == [" yes"]
        assert (await runtime.generate("go")).text == ("yes" if sentencepiece else " yes")
        assert (await runtime.generate(">", raw=True)).text == " yes"


@pytest.mark.parametrize("output", [None, Regex(".*")])
@pytest.mark.parametrize("temperature", [0, 1])
async def test_a_padding_id_is_never_sampled(scripted, output, temperature):
    async with scripted("ab", "cd", logits={WIDTH - 1: 99, TURN + 1: 99}) as runtime:
        result = await runtime.generate("go", output=output, temperature=temperature, seed=1, logprobs=100)
    assert result.value == "abcd"
    assert max(other.token for step in result.logprobs for other in step.top) <= TURN


async def test_the_best_allowed_token_survives_the_filters(scripted):
    async with scripted("ab", logits={token("y"): -30, token("n"): -31}) as runtime:
        result = await runtime.generate("go", output=Regex("[yn]"), temperature=1, top_k=1, top_p=0.0001, logprobs=9)
    assert result.value == "y"
    assert [math.exp(other.logprob) for other in result.logprobs[0].top] == pytest.approx([0.7311, 0.2689], abs=1e-3)


async def test_a_row_with_no_finite_logit_fails_alone(scripted):
    async with scripted("ab", "cd", "x", "y") as runtime:

        async def doomed():
            async with runtime.stream("go", output=Regex("ab1"), logit_bias={token("1"): -math.inf}) as stream:
                assert (await anext(stream)).text == "ab"
                with pytest.raises(ModelError, match="no token can be chosen"):
                    await anext(stream)

        _, neighbour = await asyncio.gather(doomed(), runtime.generate("go"))
    assert neighbour.value == "abcdxy"


@pytest.mark.parametrize("whitespace", ["fixed", "flexible"])
async def test_a_model_that_only_wants_whitespace_still_closes_the_document(scripted, whitespace):
    async with scripted(logits={token("  "): 30, token(" "): 20, token("\n"): 20}) as runtime:
        result = await runtime.generate("go", output=JsonSchema(FLAG, whitespace=whitespace), max_tokens=400)
    assert (result.finish_reason, result.text[-1]) == ("stop", "}")
    assert result.usage.completion_tokens < 100
    jsonschema.validate(json.loads(result.text), FLAG)


@pytest.mark.parametrize("favourite", [EOS, END, TURN])
async def test_stop_tokens_are_masked_until_the_grammar_is_complete(scripted, favourite):
    async with scripted(logits={favourite: 50, token('"}'): 10, token("7"): 5}) as runtime:
        document = await runtime.generate("go", output=NOTE, stop="<turn>")
        number = await runtime.generate("go", output=Regex(r"\d{2,}"), stop="<turn>")
        free = await runtime.generate("go", stop="<turn>")
    assert (document.value, number.value, free.value) == ({"n": "}"}, "77", "")


async def test_a_stop_string_applies_only_once_the_text_is_complete(scripted):
    async with scripted(*"1,2;3", "ab") as runtime:
        pattern = Regex(r"1,2(;3(a|ab)?)?")
        assert (await both_ways(runtime, output=pattern, stop=[",", ";"]))[1].value == "1,2"
        assert (await both_ways(runtime, output=pattern, stop=["3", "b"]))[1].value == "1,2;3a"


async def test_an_answer_that_meets_the_limit_ends_with_length(scripted):
    async with scripted(logits={token("x"): 9}) as runtime:
        _, result = await both_ways(runtime, output=NOTE, max_tokens=9)
        _, exact = await both_ways(runtime, output=Regex("xxx"), max_tokens=3)
        _, open_ended = await both_ways(runtime, output=Regex("x+"), max_tokens=3)
    assert (result.text, result.finish_reason, result.usage.completion_tokens) == ('{"n": "xx', "length", 9)
    with pytest.raises(IncompleteError, match="cut off after 9 tokens"):
        _ = result.value
    assert (exact.finish_reason, open_ended.finish_reason) == ("stop", "length")


@pytest.mark.parametrize(
    ("script", "text"),
    [(["ab", "EN", "D!", "cd"], "ab"), (["ab", "xEN", "D!", "cd"], "abx"), (["ab", "EN"], "abEN")],
)
async def test_no_part_of_a_matched_stop_string_is_sent(scripted, script, text):
    async with scripted(*script) as runtime:
        _, result = await both_ways(runtime, stop="END")
    assert (result.text, result.finish_reason, result.usage.completion_tokens) == (text, "stop", 3)


@pytest.mark.parametrize("architecture", ["gemma3_text", "qwen3_5", "gpt2"])
async def test_greedy_answers_are_those_of_the_plain_model(tmp_path, path, architecture):
    network = tiny.model(architecture)
    async with Runtime.open(tiny.save(tmp_path, network, tiny.config(architecture))) as runtime:
        prompts = {n: "abcdefg"[:n] * n for n in (1, 3, 7)}
        results = {n: got async for n, got in runtime.generate_many(prompts, raw=True, max_tokens=10, logprobs=0)}
    for n, result in results.items():
        chosen = [step.token for step in result.logprobs]
        logits = tiny.solo_logits(network, [*prompts[n].encode(), *chosen])[n * n - 1 : -1, : TURN + 1]
        assert len(chosen) > 0
        assert chosen == logits.argmax(axis=-1).tolist()
