"""What every backend promises, against ordinary calls of an untouched model."""

import functools
import random
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_map_with_path
from mlx_lm.tuner.utils import linear_to_lora_layers

from maskloop import limits
from maskloop.engine.backends.cpu import family
from maskloop.engine.backends.cpu.decoder import Decoder
from maskloop.engine.backends.cpu.kernel import Kernel
from maskloop.engine.backends.cpu.layers import tune
from maskloop.engine.backends.mlx.forward import MlxForward
from maskloop.engine.backends.protocol import Segment
from maskloop.sizing.cost import Budget, Cost
from tests.support import tiny

EVERY = [*tiny.ARCHITECTURES, *tiny.OTHER_CACHES]
SMALL = {
    "CACHE_BLOCK": 8,
    "DECODING_TOKENS": 4,
    "WINDOW_MARGIN": 6,
    "SHORT_ROW_TOKENS": 16,
    "LEAST_SEEN_TOKENS": 4,
    "IDLE_SLOT_PASSES": 2,
}
"""With these, a few dozen tokens cross every bucket and wrap every window."""


@pytest.fixture
def small(monkeypatch):
    for name, value in SMALL.items():
        monkeypatch.setattr(limits, name, value)


def backend_for(network, path):
    if path == "mlx":
        return MlxForward(network, asynchronous=True)
    if family.serves(network):
        return Decoder(network, Kernel())
    tune(network, Kernel())
    return MlxForward(network, on_kernel=True)


def assert_close(logits, expected, path="mlx"):
    """The kernel's attention has keys and values of 16 bits."""
    np.testing.assert_allclose(np.array(logits), expected, atol=3e-4 if path == "mlx" else 4e-3)


@dataclass(eq=False)
class Played:
    cache: object
    tokens: list = field(default_factory=list)
    anchor: int | None = None
    """Where its lasting checkpoint is."""


def play(backend, seed, passes):
    """A random history. Returns each position's tokens so far, with the logits that the backend gave there."""
    rng, rows, kept, seen = random.Random(seed), [], [], []

    def some(count):
        return rng.choices(range(tiny.WIDTH), k=count)

    def rewind(row, length):
        del row.tokens[length:]
        row.cache.rewind(length)
        assert row.cache.length <= length
        row.anchor = row.anchor if row.anchor is not None and row.anchor <= length else None

    def change(row):
        match rng.choice(["join"] * 3 + ["leave", "fork", "fork", "adopt", "evict", "rewind", "anchor", "anchor"]):
            case "join" if len(rows) < 7:
                rows.append(Played(backend.new_cache(), some(rng.choice([1, 2, 5, 9, 26]))))
            case "leave" if len(rows) > 1:
                kept.append(Played(row.cache.clone(), row.tokens))
                row.cache.close()
                rows.remove(row)
            case "fork" if len(rows) < 7:
                rows.append(Played(row.cache.fork(), row.tokens.copy(), row.anchor))
            case "adopt" if kept and len(rows) < 7:
                source = rng.choice(kept)
                rows.append(Played(source.cache.clone(), source.tokens.copy()))
                rewind(rows[-1], max(len(source.tokens) - rng.choice([0, 0, 1, 9]), 0))
                rows[-1].cache.compact()
            case "evict":
                row.cache, row.anchor = backend.new_cache(), None
            case "rewind":
                rewind(row, max(len(row.tokens) - rng.choice([1, 2, 7]), 0))
            case "anchor" if row.anchor is None and row.cache.length == len(row.tokens):
                row.cache.checkpoint(lasting=True)
                row.anchor = row.cache.length
            case "anchor" if row.anchor is not None:
                rewind(row, row.anchor)
                assert row.cache.length == row.anchor, "a lasting checkpoint was lost"

    rows += [Played(backend.new_cache(), some(count)) for count in (3, 6)]
    for _ in range(passes):
        for _ in range(rng.choice([0, 1, 1, 2])):
            change(rng.choice(rows))
        backend.tidy()
        segments, drafts = {}, {}
        for row in rng.sample(rows, max(len(rows) - rng.choice([0, 0, 1, 2]), 1)):
            start = row.cache.length
            if len(row.tokens) - start > 12:
                segments[row] = Segment(row.cache, row.tokens[start : start + 12], 0)
                continue
            if draft := rng.choice([0, 0, 1, 3]):
                row.cache.checkpoint()
                drafts[row] = start
            row.tokens += some(1 + draft)
            segments[row] = Segment(row.cache, row.tokens[start:], 1 + draft)
        logits = list(np.array(backend.forward(list(segments.values()))))
        for row, segment in segments.items():
            ends = range(row.cache.length - segment.wanted + 1, row.cache.length + 1)
            seen += [(tuple(row.tokens[:end]), logits.pop(0)) for end in ends]
        assert not logits
        for row, start in drafts.items():
            rewind(row, len(row.tokens) - rng.randrange(segments[row].wanted))
            assert row.cache.length >= start, "a rejected draft cost more than its own pass"
    return seen


def compare(seen, lone_run):
    """The logits that were seen, and the right ones. One lone run serves every position that starts its tokens."""
    expected = {}
    for tokens, _ in sorted(seen, key=lambda pair: -len(pair[0])):
        if tokens not in expected:
            expected |= {tokens[:end]: logits for end, logits in enumerate(lone_run(tokens), 1)}
    return np.array([logits for _, logits in seen]), np.array([expected[tokens] for tokens, _ in seen])


def lone_runs(network):
    return functools.cache(lambda tokens: tiny.solo_logits(network, list(tokens)))


@pytest.mark.parametrize("architecture", EVERY)
def test_logits_equal_a_lone_runs_through_any_history(architecture, path, small):
    backend = backend_for(tiny.model(architecture), path)
    seen = play(backend, seed=EVERY.index(architecture), passes=24 if path == "mlx" else 12)
    assert_close(*compare(seen, lone_runs(tiny.model(architecture))), path)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "lfm2"])
def test_logits_stay_the_same_where_little_memory_is_left_for_padding(architecture, small):
    backend = backend_for(tiny.model(architecture), "mlx")
    cost = Cost(backend.layout, token_bytes=500)
    backend.keep_within(Budget(16 * cost.peak(32), cost, padding_share=limits.PADDING_SHARE))
    assert_close(*compare(play(backend, seed=1, passes=24), lone_runs(tiny.model(architecture))))


def in_16_bits(network):
    network.set_dtype(mx.bfloat16)


def in_4_bits(network):
    nn.quantize(network, 32, 4)


def with_an_adapter(network):
    mx.random.seed(1)
    linear_to_lora_layers(network, 2, {"rank": 4, "scale": 2.0, "dropout": 0.0})

    def trained(name, weight):
        return mx.random.normal(weight.shape) / 8 if name.endswith("lora_b") else weight

    network.update(tree_map_with_path(trained, network.parameters()))
    network.eval()


@pytest.mark.parametrize(("change", "error"), [(in_16_bits, 0.05), (in_4_bits, 1e-4), (with_an_adapter, 1e-4)])
@pytest.mark.parametrize("architecture", ["qwen3", "lfm2"])
def test_weights_may_be_narrow_quantised_or_adapted(architecture, change, error, path, small):
    ours, oracle = tiny.model(architecture), tiny.model(architecture)
    change(ours)
    change(oracle)
    if path == "cpu":  # Its attention is in 16 bits, and the inputs of quantised weights are in 8.
        error = max(error, 0.03 if change is in_4_bits else 1e-3)
    logits, expected = compare(play(backend_for(ours, path), seed=0, passes=10), lone_runs(oracle))
    assert tiny.errors(logits, expected).max() < error


@pytest.mark.parametrize(("architecture", "kept"), [("llama", 22), ("gemma3_text", 22), ("qwen3_5", 20)])
@pytest.mark.parametrize("rows", [1, 2])
def test_a_rejected_draft_costs_at_most_its_own_pass(architecture, kept, rows, path):
    backend = backend_for(tiny.model(architecture), path)
    caches = [backend.new_cache() for _ in range(rows)]
    backend.forward([Segment(cache, range(20), 0) for cache in caches])
    caches[0].checkpoint()
    backend.forward([Segment(cache, range(5), 5) for cache in caches])
    caches[0].rewind(22)
    assert caches[0].length == kept


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5"])
def test_a_lasting_checkpoint_outlasts_any_number_of_passes(architecture, path, small):
    backend, oracle = backend_for(tiny.model(architecture), path), tiny.model(architecture)
    caches = [backend.new_cache() for _ in range(2)]
    backend.forward([Segment(cache, range(17), 0) for cache in caches])
    backend.forward([Segment(cache, [17], 1) for cache in caches])
    caches[0].checkpoint(lasting=True)
    for passes in (2, 5, 2):
        for _ in range(passes):
            backend.forward([Segment(cache, [1, 2], 1) for cache in caches])
        caches[0].rewind(18)
        logits = backend.forward([Segment(cache, [9], 1) for cache in caches])
        assert_close(logits[0], tiny.solo_logits(oracle, [*range(18), 9])[-1], path)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_logits_are_unchanged_as_a_cache_grows_and_shrinks_by_blocks(architecture, path, monkeypatch):
    monkeypatch.setattr(limits, "CACHE_BLOCK", 4)
    backend, oracle, history = backend_for(tiny.model(architecture), path), tiny.model(architecture), []
    cache = backend.new_cache()
    for count in [1, 1, 1, 1, 1, 2, -5, 3, 1, 9, 1, 1, 1, 1, -12, 2, 1]:
        history = history[:count] if count < 0 else [*history, *range(len(history), len(history) + count)]
        cache.rewind(len(history) - 1)
        cache.compact()
        logits = backend.forward([Segment(cache, history[cache.length :], 1)])
        assert_close(logits[0], tiny.solo_logits(oracle, history)[-1], path)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5"])
@pytest.mark.parametrize("takes_over", ["its slot", "a clone", "its cache"])
def test_a_row_of_nan_reaches_neither_its_neighbours_nor_the_row_after_it(architecture, takes_over, path):
    network, oracle, poison = tiny.model(architecture), tiny.model(architecture), 77
    (embedding,) = (module for module in network.modules() if isinstance(module, nn.Embedding))
    embedding.weight[poison] = mx.nan
    backend = backend_for(network, path)
    sick, idle, well = (backend.new_cache() for _ in range(3))
    backend.forward([Segment(cache, [1, 2], 0) for cache in (sick, idle, well)])
    backend.forward([Segment(cache, [3], 1) for cache in (sick, idle, well)])
    logits = np.array(backend.forward([Segment(sick, [poison] * 4, 1), Segment(well, [4], 1)]))
    assert np.isnan(logits[0]).all()
    heir = {"its slot": backend.new_cache(), "a clone": sick.clone(), "its cache": sick}[takes_over]
    if heir is not sick:
        sick.close()
    heir.rewind(3)
    heir.compact()
    if heir.length < 3:
        backend.forward([Segment(heir, [1, 2, 3][heir.length :], 0)])
    logits = backend.forward([Segment(heir, [4], 1), Segment(idle, [4], 1), Segment(well, [5], 1)])
    assert_close(logits, tiny.solo_logits(oracle, [1, 2, 3, 4, 5])[[3, 3, 4]], path)
