"""The ragged pass and the rewind, against ordinary calls of an untouched model."""

import random

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn

from maskloop import limits
from maskloop.engine.backends.cpu.kernel import Kernel
from maskloop.engine.backends.cpu.layers import tune
from maskloop.engine.backends.mlx.forward import MlxForward
from maskloop.engine.backends.protocol import Segment
from maskloop.sizing import device
from tests.support import tiny


def forward_for(architecture, path):
    network = tiny.model(architecture)
    if path == "tuned":
        tune(network, Kernel())
    return MlxForward(network)


def assert_close(logits, expected):
    np.testing.assert_allclose(np.array(logits), expected, atol=2e-4)


@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, "mamba2", "nemotron_h", "lfm2"])
def test_batched_logits_equal_single_row_logits(architecture, path):
    forward, oracle, rng = forward_for(architecture, path), tiny.model(architecture), random.Random(1)
    assert forward.ragged == (architecture != "gpt2")
    rows = [(forward.new_cache(), []) for _ in range(3)]
    for _ in range(8):
        segments, expected = [], []
        for cache, history in rng.sample(rows, rng.randint(1, 3)):
            tokens = rng.choices(range(tiny.WIDTH), k=rng.choice([1, 1, 3, 11]))
            history += tokens
            segments.append(Segment(cache, tokens, wanted := rng.choice([0, 1, len(tokens)])))
            expected.append(tiny.solo_logits(oracle, history)[len(history) - wanted :])
        assert_close(forward(segments), np.concatenate(expected))


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5", "gpt_oss"])
def test_any_row_can_be_rewound_to_any_token(architecture, path):
    forward, oracle, rng = forward_for(architecture, path), tiny.model(architecture), random.Random(2)
    cache, history = forward.new_cache(), []
    for _ in range(40):
        if rng.random() < 0.5:
            cache.checkpoint()
        history += rng.choices(range(tiny.WIDTH), k=rng.choice([1, 1, 4]))
        assert_close(forward([Segment(cache, history[cache.length :], 1)])[0], tiny.solo_logits(oracle, history)[-1])
        for _ in range(rng.choice([0, 0, 1, 2])):
            del history[max(len(history) - rng.choice([1, 1, 2, 3]), 0) :]
            cache.rewind(len(history))
            assert cache.length <= len(history)


@pytest.mark.parametrize(("architecture", "kept"), [("llama", 22), ("gemma3_text", 22), ("qwen3_5", 20)])
def test_a_rejected_draft_costs_at_most_its_own_step(architecture, kept):
    forward = forward_for(architecture, "plain")
    cache = forward.new_cache()
    forward([Segment(cache, range(20), 0)])
    cache.checkpoint()
    forward([Segment(cache, range(5), 5)])
    cache.rewind(22)
    assert cache.length == kept


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5"])
def test_a_cloned_cache_shares_nothing_with_its_source(architecture, path):
    forward, oracle = forward_for(architecture, path), tiny.model(architecture)
    first = forward.new_cache()
    forward([Segment(first, range(10), 0)])
    second = first.clone()
    forward([Segment(first, [20], 0), Segment(second, [30], 0)])
    expected = [tiny.solo_logits(oracle, [*range(10), token, 5])[-1] for token in (20, 30)]
    assert_close(forward([Segment(first, [5], 1), Segment(second, [5], 1)]), expected)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_logits_are_unchanged_as_a_cache_grows_and_shrinks_by_blocks(architecture, path, monkeypatch):
    monkeypatch.setattr(limits, "CACHE_BLOCK", 4)
    forward, oracle, history = forward_for(architecture, path), tiny.model(architecture), []
    cache = forward.new_cache()
    for count in [1, 1, 1, 1, 1, 2, -5, 3, 1, 9, 1, 1, 1, 1, -12, 2, 1]:
        history = history[:count] if count < 0 else [*history, *range(len(history), len(history) + count)]
        cache.rewind(len(history) - 1)
        cache.compact()
        assert_close(forward([Segment(cache, history[cache.length :], 1)])[0], tiny.solo_logits(oracle, history)[-1])


def test_each_weight_is_read_once_and_the_head_sees_only_wanted_positions(monkeypatch):
    forward, seen, linear = forward_for("llama", "plain"), [], nn.Linear.__call__
    monkeypatch.setattr(nn.Linear, "__call__", lambda layer, x: seen.append(x.shape[1]) or linear(layer, x))
    forward([Segment(forward.new_cache(), range(n), wanted) for n, wanted in [(5, 0), (1, 1), (3, 2)]])
    assert seen == [9] * 7 * 2 + [3]


def test_a_model_that_mixes_rows_in_silence_is_run_a_row_at_a_time(path):
    class Positional(nn.Embedding):
        def __call__(self, ids):
            return super().__call__(ids) + mx.arange(ids.shape[1])[:, None]

    network = tiny.model("llama")
    network.model.embed_tokens = Positional(tiny.WIDTH, 64)
    assert not MlxForward(network).ragged


def test_a_gpu_that_rounds_batches_to_tf32_still_runs_rows_together(monkeypatch):
    def to_tf32(x):
        return ((x.view(mx.uint32) + 0x1000) >> 13 << 13).view(mx.float32)

    def linear(layer, x):
        return x @ layer.weight.T if x.shape[1] == 1 else to_tf32(x) @ to_tf32(layer.weight).T

    monkeypatch.setattr(nn.Linear, "__call__", linear)
    monkeypatch.setattr(device, "on_gpu", lambda: False)
    assert not MlxForward(tiny.model("llama")).ragged
    monkeypatch.setattr(device, "on_gpu", lambda: True)
    assert MlxForward(tiny.model("llama")).ragged


def test_a_16_bit_model_that_widens_its_logits_is_judged_by_its_16_bits():
    class Widening(nn.Linear):
        def __call__(self, x):
            """A product's rounding depends on its shape, as it does on a GPU."""
            rounding = 1 + 2**-8 * (x.shape[1] % 2)
            return super().__call__(x).astype(mx.float32) * rounding

    network = tiny.model("llama")
    network.lm_head = Widening(64, tiny.WIDTH, bias=False)
    network.set_dtype(mx.bfloat16)
    assert MlxForward(network).ragged
