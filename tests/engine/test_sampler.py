"""Each test runs on numpy and on MLX."""

import math
from collections import Counter, deque

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskloop import Choice, ModelError, Regex
from maskloop.engine.sampler import Sampler
from maskloop.grammar.protocol import Sampling
from maskloop.grammar.workers.requests import MaskRequest, reply_to
from tests.support import tiny


def logits_of(values, dtype=mx.float32):
    logits = np.full(tiny.WIDTH, -math.inf, np.float32)
    logits[list(values)] = list(values.values())
    return mx.array(logits).astype(dtype)


@pytest.fixture(scope="session")
def make(backend, vocabulary, compile_):
    def make(output=None, prompt=(), **sampling):
        matcher = None if output is None else compile_(output).matcher()
        return Sampler(backend, vocabulary, Sampling(**sampling), prompt, matcher)

    return make


@pytest.fixture(scope="session")
def choose(backend):
    def choose(sampler, logits):
        if sampler.grammar:
            sampler.grammar.positions = deque(reply_to(sampler.grammar.matcher, MaskRequest()).positions)
        token, logprob = sampler.settle(sampler.draw(backend.take(logits)))
        sampler.accept(token)
        return logprob or token

    return choose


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
def test_draws_follow_the_distribution_that_the_stages_leave(make, choose, options, weights):
    sampler = make(**{"temperature": 1} | options)
    logits = logits_of(dict(enumerate(np.log([0.5, 0.3, 0.15, 0.05]) + 3)))
    counts = Counter(choose(sampler, logits) for _ in range(600))
    assert set(counts) == set(np.flatnonzero(weights))
    assert [counts[token] / 600 for token in range(4)] == pytest.approx(np.divide(weights, sum(weights)), abs=0.06)


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 0.0001}, {"min_p": 1}])
def test_b15_the_mask_comes_before_the_filters(make, choose, options):
    logits = logits_of({ord("x"): 90, ord("y"): math.inf, ord("a"): -50, ord("b"): -49, ord("c"): -52}, mx.bfloat16)
    for seed in range(10):
        chosen = choose(make(Choice(["a", "b", "c"]), temperature=1, seed=seed, logprobs=5, **options), logits)
        assert [other.text for other in (chosen, *chosen.top)] == ["b", "b", "a", "c"]
        assert sum(math.exp(other.logprob) for other in chosen.top) == pytest.approx(1)


def test_top_k_is_exact_among_ties(make, choose):
    sampler = make(temperature=1, top_k=2)
    assert {choose(sampler, logits_of(dict.fromkeys([9, 4, 7, 5], 1))) for _ in range(50)} == {4, 5}


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("logit", [-math.inf, math.nan])
def test_a_row_with_no_finite_logit_draws_nothing(make, choose, logit, temperature):
    sampler = make(Regex("a"), temperature=temperature, top_p=0.9, logprobs=2)
    with pytest.raises(ModelError, match="no token can be chosen"):
        choose(sampler, logits_of({0: 5, ord("a"): logit}))


def test_penalties_follow_their_formulas(make, choose):
    sampler = make(prompt=[1, 2], repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25, logprobs=5)
    for token in (2, 3, 3):
        sampler.accept(token)
    top = choose(sampler, logits_of({0: 1, 1: -1, 2: 4, 3: 4})).top
    expected = np.array([1, -1 * 2, 4 / 2 - 0.5 - 0.25, 4 / 2 - 0.5 - 0.5])
    expected -= np.log(np.exp(expected).sum())
    assert {other.token: other.logprob for other in top} == pytest.approx(dict(enumerate(expected)), abs=1e-5)


@given(st.integers(0, 2**64 - 1), st.integers(0, 6))
def test_every_stage_can_be_rolled_back(make, choose, seed, back):
    sampler = make(Regex("([a-f][0-9])*"), temperature=1, frequency_penalty=2, seed=seed)
    logits = logits_of(dict.fromkeys(range(256), 0))

    def take(source, count):
        return [choose(source, logits) for _ in range(count)]

    head = take(sampler, 3)
    tail = take(sampler, 12)
    sampler.rollback(back)
    assert take(sampler, back) == tail[12 - back :]
    sampler.rollback(15)
    assert take(sampler, 15) == head + tail


@given(st.binary(min_size=36, max_size=36))
def test_a_packed_mask_is_expanded_bit_for_bit(backend, mask):
    masked = np.array(backend.allow(backend.take(mx.ones(283)), mask))
    assert masked.tolist() == [1 if mask[t // 8] >> t % 8 & 1 else -math.inf for t in range(283)]
