"""The search for whole values. The oracle is brute force over ordinary calls of the same tiny model."""

import asyncio
import itertools
import json
import math
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from maskloop import Choice, Gbnf, Regex, limits
from maskloop.grammar.protocol import GrammarPending, Sampling, SequenceSpec
from maskloop.grammar.steering.in_engine.context import AnswerContext, Shared, TokenClasses
from maskloop.grammar.steering.in_engine.search import END, SearchStep, Tree, best_first
from tests.support import tiny
from tests.support.speaker import record
from tests.support.tiny import EOS, token

WORDS = ["".join(letters) for size in (1, 2, 3) for letters in itertools.product("wxy", repeat=size)]
LONG = [word for word in WORDS if len(word) == 3]
STOPS = [EOS, tiny.END]
QUOTES = [token('"'), token('"}')]


def chances(network, before, values, ends):
    """Of each value and then one of the `ends`, with no mask."""
    found = {}
    for value in values:
        logits = tiny.solo_logits(network, list((before + value).encode())).astype(np.float64)[len(before) - 1 :]
        each = np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)
        found[value] = each[range(len(value)), list(value.encode())].prod() * each[-1, ends].sum()
    return found


KINDS = {
    "choice": (Choice(LONG), "", STOPS),
    "list in a regex": (Regex("|".join(LONG)), "", STOPS),
    "list in a grammar": (Gbnf("root ::= " + " | ".join(map(json.dumps, LONG))), "", STOPS),
    "enum": (record(k={"enum": LONG}), '{"k": "', QUOTES),
    "pattern": (record(k={"type": "string", "pattern": "^[w-y]{3}$"}), '{"k": "', QUOTES),
}


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5"])
@pytest.mark.parametrize("kind", KINDS)
async def test_the_answer_is_the_likeliest_whole_value(rig, architecture, kind):
    (output, before, ends), network = KINDS[kind], tiny.model(architecture)
    async with rig(architecture) as (runtime, _, _):
        for prompt in ("pick one:", "and now?", "0123456789!"):
            value = (await runtime.generate(prompt, raw=True, output=output)).value
            expected = chances(network, prompt + before, LONG, ends)
            assert expected[value["k"] if before else value] == pytest.approx(max(expected.values()), rel=1e-3)


async def test_the_tiny_models_first_token_does_mislead():
    """Or the test above would pass with no search."""
    expected = chances(network := tiny.model("llama"), "pick one:", LONG, STOPS)
    greedy = ""
    for _ in range(3):
        greedy += "wxy"[tiny.solo_logits(network, list(f"pick one:{greedy}".encode()))[-1, list(b"wxy")].argmax()]
    assert greedy != max(expected, key=expected.get)


@pytest.mark.parametrize(
    ("kind", "temperature"), [("choice", 1), ("choice", 0.5), ("choice", 2), ("enum", 1), ("pattern", 1)]
)
async def test_draws_follow_the_exact_distribution(rig, kind, temperature):
    values = ["ww", "wx", "xw", "xx"]
    outputs = {"enum": {"enum": values}, "pattern": {"type": "string", "pattern": "^[wx]{2}$"}}
    output, before, ends = (
        (record(k=outputs[kind]), '{"k": "', QUOTES) if kind in outputs else (Choice(values), "", STOPS)
    )
    async with rig() as (runtime, _, _):
        asks = (runtime.generate("go", raw=True, output=output, temperature=temperature, seed=n) for n in range(100))
        counts = Counter(result.value["k"] if before else result.value for result in await asyncio.gather(*asks))
    weights = {
        value: p ** (1 / temperature) for value, p in chances(tiny.model("llama"), "go" + before, values, ends).items()
    }
    assert chi_squared(counts, weights) < 16.3  # One in a thousand, for four outcomes.


def chi_squared(counts, weights):
    expected = {value: counts.total() * weight / sum(weights.values()) for value, weight in weights.items()}
    return sum((counts[value] - count) ** 2 / count for value, count in expected.items())


NEXT = {(): {0: 0.7, 1: 0.2}, (0,): {0: 0.05, 1: 0.1, END: 0.02}, (1,): {0: 0.9, END: 0.1}}
"""Where these add up to less than 1, a mask has taken the rest. A second token is followed by the end at a half."""
WHOLE = {(0, 0): 0.0175, (0, 1): 0.035, (0,): 0.014, (1, 0): 0.09, (1,): 0.02}


def searched(sampling):
    """As a row does it: the sampler goes first, for as long as its prefix is the best."""
    tree, random = Tree(b"", sampling, 0, listed=True), np.random.default_rng(sampling.seed)

    def steps(prefix):
        weights = {t: math.log(p) / (sampling.temperature or 1) for t, p in NEXT.get(prefix.path, {END: 0.5}).items()}
        return [SearchStep(t, b"", t == END, weight, weight) for t, weight in weights.items()]

    def expand(due):
        for prefix in due:
            tree.expand(prefix, steps(prefix))
        yield

    prefix = tree.root
    while not (prefix.finished or tree.is_beaten(prefix)):
        taken = max(steps(prefix), key=lambda step: step.weight + random.gumbel() * bool(sampling.temperature)).token
        prefix = tree.expand(prefix, steps(prefix), taken)[taken]
    list(best_first(tree, expand, prefix, 9))
    return tree.best().path[:-1]


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_thousands_of_draws_match_where_the_mask_takes_more_from_one_branch(temperature):
    counts = Counter(searched(Sampling(temperature=temperature, seed=seed)) for seed in range(2000))
    assert chi_squared(counts, {value: p ** (1 / temperature) for value, p in WHOLE.items()}) < 18.5


@pytest.mark.parametrize(
    ("filters", "kept"),
    [({"top_k": 2}, [(1, 0), (0, 1)]), ({"min_p": 0.3}, [(1, 0), (0, 1)]), ({"top_p": 0.1}, [(1, 0)])],
)
def test_filters_apply_to_whole_values(filters, kept):
    assert {searched(Sampling(temperature=1, seed=seed, **filters)) for seed in range(150)} == set(kept)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
@pytest.mark.parametrize("temperature", [0, 1])
async def test_the_room_for_branches_changes_only_the_passes(rig, architecture, temperature):
    options = {"raw": True, "output": record(a={"enum": LONG}, b={"enum": LONG}), "max_tokens": 30, "seed": 3}
    results = []
    for tokens in (10_000, 45):
        async with rig(architecture, token_budget=tokens) as (runtime, _, _):
            results.append(await runtime.generate("go", temperature=temperature, **options))
    assert results[0] == results[1]
    assert results[0].usage.forward_passes < results[1].usage.forward_passes


async def test_searches_that_share_a_batch_and_are_evicted_give_what_each_does_alone(rig):
    output = {"type": "array", "items": {"enum": LONG}, "minItems": 3, "maxItems": 3}
    async with rig(token_budget=130) as (runtime, _, _):
        asks = [{"prompt": f"{n}" * 25, "raw": True, "output": output} for n in range(6)]
        alone = [await runtime.generate(**ask) for ask in asks]
        assert await asyncio.gather(*(runtime.generate(**ask) for ask in asks)) == alone


async def test_cancelling_a_search_frees_its_branches(rig):
    async with rig() as (runtime, engine, _):
        task = asyncio.create_task(runtime.generate("go", raw=True, output=Choice(LONG)))
        while not any(row.forks for row in engine.inner.rows.values()):
            assert not task.done()
            await asyncio.sleep(0)
        (copy, *_), *_ = ([fork.cache for fork in row.forks] for row in engine.inner.rows.values())
        task.cancel()
        await asyncio.wait([task])
    assert (copy.length, copy.nbytes) == (0, 0)


async def test_a_search_is_bounded_where_no_value_stands_out(rig):
    async with rig() as (runtime, _, _):
        result = await runtime.generate("go", raw=True, output=Regex("[0-9a-f]{60}"))
    assert len(result.value) == 60 > result.usage.forward_passes / 3


async def test_the_limit_cuts_the_value_that_would_have_been_chosen_without_it(rig):
    async with rig() as (runtime, _, _):
        for temperature in (0, 1):
            options = {"raw": True, "output": KINDS["enum"][0], "temperature": temperature, "seed": 2}
            whole = await runtime.generate("pick one:", **options)
            for limit in range(8, 11):
                cut = await runtime.generate("pick one:", max_tokens=limit, **options)
                assert (cut.text, cut.finish_reason) == (whole.text[:limit], "length")


def test_long_options_take_memory_in_proportion_to_their_length(vocabulary):
    options = tuple((*[7] * 20_000, last) for last in (1, 2))
    spec = SequenceSpec(prompt=(1,), max_tokens=1, guide=GrammarPending(), options=options)
    context = AnswerContext(spec, None, TokenClasses(vocabulary), Shared())
    tracemalloc.start()
    try:
        assert (context.option_steps(()), context.option_steps(options[0][:-1])) == ([7], [1, 2])
        assert tracemalloc.get_traced_memory()[1] < 100 * len(options[0])
    finally:
        tracemalloc.stop()


async def test_most_of_300_labels_are_never_scored(saying):
    labels = [f"{first}{second}_{n}" for first in "pqrst" for second in "uvwxyz" for n in range(10)]
    async with saying({"pu_1!": 0.4, "pv_2": 0.1, "tz_9": 0.3, "ty_0": 0.2}) as ask:
        result = await ask(Choice(labels))
    assert result.value == "tz_9"
    assert result.usage.forward_passes < len(labels) / limits.BRANCHES / 4
