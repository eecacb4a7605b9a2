"""Each test runs on numpy and on MLX. The oracle for top-k and top-p is a full sort, in double precision."""

import math
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maskloop import Choice, Regex, limits
from maskloop.engine import logits as ops
from maskloop.engine.sampler import Draw, Sampler, sample
from maskloop.grammar.protocol import GrammarPending, Sampling, SequenceSpec, Unconstrained, Vocabulary
from tests.support import tiny

WIDE = Vocabulary([b"x"] * 9001, frozenset())


def logits_of(values):
    logits = np.full(tiny.WIDTH, -math.inf, np.float32)
    logits[list(values)] = list(values.values())
    return logits


def sampler_for(vocabulary, prompt=(), answer=(), guide=Unconstrained, **sampling):
    spec = SequenceSpec(prompt=tuple(prompt), max_tokens=9, guide=guide(), sampling=Sampling(**sampling))
    return Sampler(spec, vocabulary, answer)


@pytest.fixture(scope="session")
def choose(as_array, vocabulary, compile_):
    """Samples the same logits at `count` places in one answer."""

    def choose(logits, count=1, output=None, answer=(), **options):
        sampler = sampler_for(vocabulary, answer=answer, guide=GrammarPending if output else Unconstrained, **options)
        position = [compile_(output).matcher().position()] if output else []
        draws = [Draw(sampler, len(answer), (0,) * place, *position) for place in range(count)]
        return sample(as_array(np.tile(logits, (count, 1))), draws)

    return choose


@pytest.mark.parametrize("tokens", [[0, 1, 2, 3], [7, 12, 101, 250]], ids=["in four groups", "in two"])
@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.25, 0.09, 0.0225, 0.0025]),
        ({"top_k": 2}, [0.5, 0.3, 0, 0]),
        ({"top_k": 10_000}, [0.5, 0.3, 0.15, 0.05]),
        ({"top_p": 0.85}, [0.5, 0.3, 0.15, 0]),
        ({"top_p": 0}, [1, 0, 0, 0]),
        ({"min_p": 0.5}, [0.5, 0.3, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0]),
        ({"temperature": 0.5, "top_p": 0.85}, [0.25, 0.09, 0, 0]),
        ({"logit_bias": {3: math.log(10), 0: -math.inf}, "top_k": 2}, [0, 0.3, 0, 0.5]),
    ],
)
def test_draws_follow_the_distribution_that_the_settings_leave(choose, tokens, options, weights):
    options = {"temperature": 1} | options
    options["logit_bias"] = {tokens[index]: bias for index, bias in options.get("logit_bias", {}).items()}
    logits = logits_of(dict(zip(tokens, np.log([0.5, 0.3, 0.15, 0.05]) + 3, strict=True)))
    counts = Counter(each.token for each in choose(logits, 2000, **options))
    assert set(counts) == {tokens[index] for index in np.flatnonzero(weights)}
    assert [counts[token] / 2000 for token in tokens] == pytest.approx(np.divide(weights, sum(weights)), abs=0.035)


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 0.0001}, {"min_p": 1}])
def test_the_mask_comes_before_the_filters(choose, options):
    logits = logits_of(
        {ord("x"): 90, ord("y"): math.inf, ord("z"): math.nan} | dict(zip(b"abc", [-50, -49, -52], strict=True))
    )
    for each in choose(logits, 10, Choice(["a", "b", "c"]), temperature=1, logprobs=5, **options):
        assert [other.text for other in (each.logprob, *each.logprob.top)] == ["b", "b", "a", "c"]
        assert sum(math.exp(other.logprob) for other in each.logprob.top) == pytest.approx(1, abs=1e-5)


def test_top_k_is_exact_among_ties(choose):
    assert {each.token for each in choose(logits_of(dict.fromkeys([9, 4, 7, 5], 1)), 50, temperature=1, top_k=2)} == {
        4,
        5,
    }


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("logit", [-math.inf, math.nan, math.inf])
def test_a_position_with_no_finite_best_logit_is_marked(choose, logit, temperature):
    (found,) = choose(logits_of({0: 5, ord("a"): logit}), 1, Regex("a"), temperature=temperature, top_p=0.9, logprobs=2)
    assert not math.isfinite(found.peak)


def test_free_text_never_takes_an_id_that_only_pads_the_logits(choose):
    assert choose(logits_of({tiny.WIDTH - 1: 9, tiny.TURN: 2, 5: 1}))[0].token == tiny.TURN


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        (None, [1, -1 * 2, 4 / 2 - 0.5 - 0.25, 4 / 2 - 0.5 - 0.5]),
        (4, [1, -1, 4 / 2 - 0.5 - 0.5, 4 / 2 - 0.5 - 0.5]),
        (1, [1, -1, 4, 4 / 2 - 0.5 - 0.25]),
        (0, [1, -1, 4, 4]),
    ],
)
def test_penalties_follow_their_formulas(choose, window, expected):
    penalties = {"repetition_penalty": 2, "presence_penalty": 0.5, "frequency_penalty": 0.25, "penalty_window": window}
    (found,) = choose(logits_of({0: 1, 1: -1, 2: 4, 3: 4}), prompt=[1, 2], answer=[2, 3, 3], logprobs=5, **penalties)
    expected = np.array(expected) - np.log(np.exp(expected).sum())
    top = {other.token: other.logprob for other in found.logprob.top}
    assert top == pytest.approx(dict(enumerate(expected)), abs=1e-5)


SETTINGS = st.fixed_dictionaries(
    {"seed": st.integers(0, 2**64 - 1), "temperature": st.sampled_from([0, 0.5, 1.5])},
    optional={
        "top_k": st.sampled_from([3, 200]),
        "top_p": st.just(0.7),
        "min_p": st.just(0.1),
        "frequency_penalty": st.just(2),
        "logit_bias": st.just({50: 4, 97: -9}),
        "logprobs": st.sampled_from([0, 3]),
        "confidence": st.just(True),
    },
)


@settings(max_examples=30)
@given(st.lists(st.tuples(SETTINGS, st.booleans()), min_size=2, max_size=6))
def test_a_position_gives_the_same_in_any_batch_and_on_either_library(as_array, vocabulary, compile_, rows):
    logits = np.random.default_rng(len(rows)).normal(0, 2, (len(rows), tiny.WIDTH)).astype(np.float32)
    position = compile_(Regex("[0-9a-z]+")).matcher().position()
    draws = [
        Draw(sampler_for(vocabulary, answer=[50, 51], **options), 1, (98,), *[position] * is_masked)
        for options, is_masked in rows
    ]

    def summary(found):
        top = [found.logprob, *found.logprob.top] if found.logprob else []
        return [found.token, *(found.weight or ()), *(x for each in top for x in (each.token, each.logprob))]

    for row, together in enumerate(sample(as_array(logits), draws)):
        assert summary(together) == pytest.approx(summary(sample(logits[row, None], [draws[row]])[0]), abs=1e-4)


@given(st.integers(0, 99), st.sampled_from([0, 1, 7, 300, 5000]), st.sampled_from([0.3, 0.9, 1]), st.booleans())
def test_top_k_and_top_p_keep_what_a_full_sort_would(as_array, seed, k, p, has_ties):
    weights = np.exp(np.random.default_rng(seed).normal(0, 3, 9001).round(0 if has_ties else 9)).astype(np.float32)
    order = np.argsort(-weights, kind="stable")[: k or None]
    mass = np.cumsum(weights[order], dtype=np.float64)
    expected = order[: np.searchsorted(mass, p * mass[-1]) + 1] if p < 1 else order
    kept, count = ops.truncated(as_array(weights[None]), [k], [p], k or len(expected) + 1)
    assert (np.flatnonzero(np.array(kept)).tolist(), count.tolist()) == (sorted(expected), [len(expected)])


def test_top_p_looks_further_when_its_candidates_are_too_few(as_array):
    sampler, logits = sampler_for(WIDE, temperature=1, top_p=0.5), as_array(np.zeros((200, 9001), np.float32))
    draws = [Draw(sampler, 0, (0,) * place) for place in range(200)]
    validity = [{each.is_valid for each in sample(logits, draws)} for _ in range(3)]
    assert validity == [{False}, {False}, {True}]
    assert 4300 < max(each.token for each in sample(logits, draws)) <= 4500


def test_nothing_sorts_or_partitions_the_whole_vocabulary(monkeypatch):
    widths, vocabulary = [], Vocabulary([b"x"] * 50_000, frozenset())
    for name in ("sort", "argsort", "partition", "argpartition", "topk"):
        real = getattr(mx, name)
        monkeypatch.setattr(mx, name, lambda x, *a, real=real, **k: widths.append(x.shape[-1]) or real(x, *a, **k))
    options = [{"top_k": 40}, {"top_p": 0.9}, {"logprobs": 20}]
    draws = [Draw(sampler_for(vocabulary, temperature=1, **each), 0) for each in options]
    assert all(each.is_valid for each in sample(mx.random.normal((3, 50_000), scale=5, key=mx.random.key(1)), draws))
    assert 0 < max(widths) <= 8 * limits.NUCLEUS_TOKENS


@given(st.binary(min_size=36, max_size=36))
def test_a_packed_mask_is_expanded_bit_for_bit(as_array, mask):
    masked, free = np.array(ops.masked(as_array(np.ones((2, 283), np.float32)), [mask, None])).tolist()
    assert (masked, free) == ([1 if mask[t // 8] >> t % 8 & 1 else -math.inf for t in range(283)], [1] * 283)


def test_another_rows_settings_never_decide_between_tied_alternatives(as_array):
    logits = np.random.default_rng(0).normal(0, 1, (1, 9001)).round().astype(np.float32).repeat(2, axis=0)
    few, many = (Draw(sampler_for(WIDE, logprobs=count), 0) for count in (20, 100))
    assert sample(as_array(logits), [few, many])[0].logprob == sample(as_array(logits[:1]), [few])[0].logprob
