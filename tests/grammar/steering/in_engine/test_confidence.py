"""The oracle is an ordinary call of the same model."""

import asyncio
import itertools
import math
from typing import Literal

import numpy as np
import pytest

from maskloop import Choice, ContextError, Regex
from maskloop.cli.run import coloured
from maskloop.grammar.steering.in_engine import explanation
from maskloop.grammar.steering.in_engine.value import Value
from maskloop.testing import scripted as scripted_runtime
from maskloop.types import Confidence
from tests.support import tiny
from tests.support.daemons import THINKS
from tests.support.gated import start
from tests.support.tiny import END, EOS, token

LABELS = ["".join(letters) for size in (1, 2, 3, 4) for letters in itertools.product("wxyz", repeat=size)][:300]
FIELDS = {"a/b": {"enum": ["x", "y"]}, "n": {"type": "array", "items": {"enum": [1, 12]}, "minItems": 1, "maxItems": 1}}
RECORD = {"properties": FIELDS, "required": list(FIELDS)}


def brute_force(network, prompt, labels):
    scores = []
    for label in labels:
        logits = tiny.solo_logits(network, list(prompt + label.encode())).astype(np.float64)[len(prompt) - 1 :]
        chances = np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)
        scores.append(chances[range(len(label)), list(label.encode())].prod() * chances[-1, [EOS, END]].sum())
    return dict(zip(labels, np.array(scores) / sum(scores), strict=True))


async def test_300_labels_with_shared_starts_get_the_probabilities_of_brute_force(runtime):
    result = await runtime.generate("Pick one:", raw=True, output=Choice(LABELS), confidence=True)
    assert result.probabilities == pytest.approx(brute_force(tiny.model("llama"), b"Pick one:", LABELS), rel=1e-3)
    assert math.fsum(result.probabilities.values()) == pytest.approx(1)
    assert result.confidence[""].probability == result.probabilities[result.value]
    plain = await runtime.generate("Pick one:", raw=True, output=Choice(LABELS))
    assert (plain.text, plain.usage, plain.confidence, plain.probabilities) == (result.text, result.usage, None, None)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5"])
async def test_options_are_scored_over_one_prefill_on_every_kind_of_cache(rig, architecture):
    prompt, labels = "x" * 100, ["", "w", "wx", "wxyz" * 5, "wy", "z"]
    async with rig(architecture) as (runtime, engine, _):
        result = await runtime.generate(prompt, raw=True, output=Choice(labels), confidence=True)
    expected = brute_force(tiny.model(architecture), prompt.encode(), labels)
    assert result.probabilities == pytest.approx(expected, rel=2e-3, abs=0)
    assert sum(step > 4 for feeds in engine.log for step in feeds.values()) < 2 * len(prompt) / 16


async def test_rows_that_score_survive_eviction_and_leave_their_neighbours_alone(rig):
    labels = ["wxyz" * 8, "wy", "z"]
    async with rig(token_budget=220) as (runtime, _, _):
        asks = [{"output": Choice(labels), "confidence": True}, {"max_tokens": 150, "logit_bias": {EOS: -99, END: -99}}]
        alone = [await runtime.generate("p" * 30, raw=True, **ask) for ask in asks]
        together = await asyncio.gather(*(runtime.generate("p" * 30, raw=True, **ask) for ask in asks[::-1] * 2))
    assert together[0] == together[2] == alone[1]
    for result in together[1::2]:
        assert result.probabilities == pytest.approx(alone[0].probabilities, rel=1e-3, abs=0)


async def test_options_are_scored_after_the_thinking(qwen):
    result = await qwen.generate(THINKS, output=Choice(["ab", "abcd", "z"]), think=True, confidence=True)
    assert (result.thinking, result.value) == ("xEND!", max(result.probabilities, key=result.probabilities.get))
    assert result.probabilities["z"] < 1e-6


async def test_a_type_that_is_a_choice_has_probabilities_too(scripted):
    async with scripted(logits={token("x"): math.log(3)}) as runtime:
        result = await runtime.generate("go", output=Literal["x", "y"], confidence=True)
        assert result.probabilities == pytest.approx({"x": 0.75, "y": 0.25}, abs=1e-4)
        with pytest.raises(ContextError, match="scoring the option"):
            await runtime.generate("go", output=Choice(["x", "y" * 600]), confidence=True, describe=False)


async def test_each_value_has_the_chance_of_its_tokens_and_the_part_that_was_masked(scripted):
    # Every other logit is 0. After "1" there is "2", or one of five endings: "]", "}", ",", ":" and a new line.
    logits, total = {token("x"): math.log(3), token("]"): 1e-3}, tiny.WIDTH + 2
    async with scripted(logits=logits) as runtime:
        result = await runtime.generate("go", output=RECORD, confidence=True)
        cut = await runtime.generate("go", output=RECORD, confidence=True, max_tokens=14)
        begun = await runtime.generate("go", output=RECORD, confidence=True, max_tokens=3)
        text = await runtime.generate("go", output=Regex("[xy]"), confidence=True)
    assert result.text == '{"a/b": "x", "n": [1]}'
    assert list(result.confidence) == ["/a~1b", "/n", "/n/0"]
    assert [each.probability for each in result.confidence.values()] == pytest.approx([0.75, 5 / 6, 5 / 6], abs=1e-3)
    assert 1 - result.confidence["/n/0"].masked == pytest.approx(1 / total * 2 / total, rel=1e-2)
    assert cut.confidence == {"/a~1b": result.confidence["/a~1b"]}
    assert begun.confidence == {}
    assert (text.confidence[""].probability, text.confidence[""].masked) == pytest.approx(
        (0.75, 1 - 4 / total), abs=1e-4
    )


async def test_the_arguments_of_calls_are_under_their_indices(qwen):
    tools = [{"name": "note", "parameters": RECORD}]
    result = await qwen.generate("1", tools=tools, tool_choice="note", confidence=True)
    assert list(result.confidence) == ["/0", "/0/a~1b", "/0/n", "/0/n/0"]


async def test_a_script_is_certain_and_can_be_closed():
    fake = scripted_runtime(["y", {"a/b": "x", "n": [1]}])
    assert (await fake.generate("go", output=Choice(["x", "y"]), confidence=True)).probabilities == {"x": 0, "y": 1}
    closed = await fake.generate("go", output=RECORD, max_tokens=2, on_limit="close", confidence=True)
    assert (closed.value["n"], closed.closed_early, closed.confidence["/n/0"].probability) == ([1], True, 1)


def test_only_doubtful_values_are_coloured_and_their_text_stays_text():
    sure, unsure = (Confidence(probability=chance, masked=0) for chance in (0.99, 0.01))
    confidence = {"/é": sure, "/b": unsure, "/b/0": unsure, "/b/1": sure, "/c": unsure}
    shown = coloured('{"é": 1, "b": ["\x9b", 2], "c": []}', confidence)
    assert shown == '{"é": 1, "b": [\x1b[33m"\\u009b"\x1b[0m, 2], "c": \x1b[33m[]\x1b[0m}'


def scoring(runtime, **options):
    return start(runtime, "Pick:", output=Choice(LABELS[:84]), confidence=True, temperature=1, **options)


@pytest.fixture
def scored(monkeypatch):
    """A context for each time that options are scored."""
    contexts, score = [], explanation._score
    monkeypatch.setattr(explanation, "_score", lambda *given: contexts.append(given[0]) or score(*given))
    return contexts


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
async def test_samples_of_one_prompt_score_their_options_once(rig, scored, architecture):
    async with rig(architecture) as (runtime, _, _):
        results = await asyncio.gather(*(scoring(runtime, seed=seed) for seed in range(20)))
    assert len(scored) == 1
    assert len({result.value for result in results}) > 1
    expected = pytest.approx(brute_force(tiny.model(architecture), b"Pick:", LABELS[:84]), rel=2e-3)
    assert all(result.probabilities == expected for result in results)


@pytest.mark.parametrize("options", [{}, {"top_k": 5}, {"repetition_penalty": 1.5}, {"temperature": 2}])
async def test_samples_share_their_search_of_the_options_and_draw_as_each_would_alone(rig, monkeypatch, options):
    searched, steps = [], Value._steps
    monkeypatch.setattr(
        Value, "_steps", lambda self, *given: (len(given) > 3 or searched.append(given[0].path), steps(self, *given))[1]
    )
    options = {"output": Choice(LABELS[4:84]), "temperature": 1} | options
    async with rig() as (runtime, _, _):
        together = await asyncio.gather(*(start(runtime, "Pick:", seed=seed, **options) for seed in range(12)))
        assert len(searched) == len(set(searched)) > 0
        alone = [await start(runtime, "Pick:", seed=seed, cache_salt=str(seed), **options) for seed in range(12)]
    assert [result.value for result in together] == [result.value for result in alone]


async def test_another_sample_takes_over_from_one_that_is_cancelled_while_it_scores(rig, scored):
    async with rig() as (runtime, _, _):
        first, second = scoring(runtime, seed=1), scoring(runtime, seed=1)
        while not scored:  # noqa: ASYNC110
            await asyncio.sleep(0)
        first.cancel()
        expected = brute_force(tiny.model("llama"), b"Pick:", LABELS[:84])
        assert (await second).probabilities == pytest.approx(expected, rel=1e-3)


async def test_scores_are_not_shared_across_salts_or_stop_tokens(rig, scored):
    async with rig() as (runtime, _, _):
        await asyncio.gather(scoring(runtime), scoring(runtime, cache_salt="a"), scoring(runtime, stop="<turn>"))
    assert len(scored) == 3
