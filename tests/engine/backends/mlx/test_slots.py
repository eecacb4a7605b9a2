"""What the slot cache copies and keeps, with MLX's own count of its memory as the oracle."""

import gc
import random

import mlx.core as mx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskloop import limits
from maskloop.engine.backends.mlx import measure
from maskloop.engine.backends.mlx.forward import MlxForward
from maskloop.engine.backends.mlx.groups import Extent, GroupPlanner, bucket
from maskloop.engine.backends.protocol import Segment
from maskloop.sizing.cost import Budget, Cost, Taken
from maskloop.sizing.model.cache import Cache, Layer
from maskloop.sizing.model.config import Config
from tests.engine.backends.mlx.test_forward import decoding
from tests.engine.backends.test_contract import assert_close
from tests.support import tiny

WIDE = {"num_hidden_layers": 4, "num_key_value_heads": 4, "head_dim": 64}


def step(backend, caches, tokens=(3,)):
    mx.eval(backend.forward([Segment(cache, tokens, len(tokens)) for cache in caches]))
    backend.tidy()


def active():
    mx.synchronize()
    return mx.get_active_memory()


def rise(action):
    """The most memory that it took beyond what was held before."""
    before = active()
    mx.reset_peak_memory()
    action()
    return mx.get_peak_memory() - before


def test_a_pass_writes_in_place_and_no_change_of_rows_copies_more_than_one():
    backend = MlxForward(tiny.model("llama", **WIDE), asynchronous=True)
    caches = decoding(backend, range(3, 18))
    row, kept = caches[0].nbytes, []
    one_array = 16 * row // (2 * 4)

    def draft():
        step(backend, caches, [3, 4])
        caches[2].rewind(caches[2].length - 1)

    def fork():
        caches.append(caches[0].fork())

    def leave():
        kept.append(caches[1].clone())
        caches.pop(1).close()

    def join():
        caches.append(kept[0].clone())

    for change in (draft, fork, leave, join):
        assert rise(lambda change=change: (change(), step(backend, caches), step(backend, caches))) < one_array
    assert len({cache.slot.group for cache in caches}) == 1


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5"])
def test_a_kept_prefix_does_not_keep_the_batch_alive(architecture):
    backend = MlxForward(tiny.model(architecture, **WIDE), asynchronous=True)
    gc.collect()
    before = active()
    caches = decoding(backend, range(3, 11))
    kept = caches[3].clone()
    for cache in caches:
        cache.close()
    backend.tidy()
    assert active() - before == pytest.approx(kept.nbytes, rel=0.05)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5"])
@pytest.mark.parametrize("spare", [0, 1, 10])
def test_padding_and_rebuilds_stay_inside_their_share_of_the_budget(architecture, spare, monkeypatch):
    for name, value in {"CACHE_BLOCK": 16, "WINDOW_MARGIN": 8, "DECODING_TOKENS": 4, "LEAST_SEEN_TOKENS": 4}.items():
        monkeypatch.setattr(limits, name, value)
    network, config, rng = tiny.model(architecture, **WIDE), Config(tiny.config(architecture, **WIDE)), random.Random(0)
    outputs = measure.layer_outputs(network, config)
    backend = MlxForward(network, asynchronous=True)
    cost = measure.estimate(backend.layout, config, outputs=outputs, logits=backend.width, asynchronous=True)
    budget = Budget((1 + spare) * 6 * cost.peak(48, 3), cost, padding_share=limits.PADDING_SHARE)
    backend.keep_within(budget)
    gc.collect()
    before, caches, shared = active(), decoding(backend, [2, 9, 14, 15, 30, 31]), False
    for turn in range(12):
        if turn % 4 == 3:
            caches.pop(rng.randrange(len(caches))).close()
            backend.tidy()
        segments = [Segment(cache, [3] * (width := rng.choice([1, 1, 3])), width) for cache in caches]
        passes = [(s.cache.length + len(s.tokens), len(s.tokens)) for s in segments]
        charged = sum(cost.peak(end, width) + cost.logits(width - 1) for end, width in passes)
        active()
        mx.reset_peak_memory()
        work = measure.work_of(lambda segments=segments: mx.eval(backend.forward(segments)))
        assert mx.get_peak_memory() - before <= charged + budget.padding_room(charged)
        assert work <= sum(cost.work(*each) for each in passes), "padding would be taken for a low estimate"
        assert all(cache.nbytes <= cost.held(*each) for cache, each in zip(caches, passes, strict=True))
        shared |= any(cache.slot for cache in caches)
    assert shared


@given(st.integers(0, 1000), st.integers(0, 1000))
def test_rows_padding_and_what_others_have_taken_never_pass_the_budget(programs, logprobs):
    budget = Budget(1000, Cost.in_tokens(), taken=Taken(programs, 0, logprobs), padding_share=limits.PADDING_SHARE)
    assert not budget.shared or budget.shared + budget.padding_room(budget.shared) + programs + logprobs <= 1000
    assert budget.longest(2000) == 1000


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5"])
@pytest.mark.parametrize("fails", ["while it is built", "once on the device", "for good on the device"])
def test_a_failed_pass_leaves_the_other_caches_right(architecture, fails, monkeypatch):
    network, oracle = tiny.model(architecture), tiny.model(architecture)
    backend = MlxForward(network, asynchronous=True)
    failing, paused, other = decoding(backend, [10, 11, 12])
    kept = failing.clone()

    def fail(*_):
        if fails == "for good on the device":
            patch.setattr(mx, "eval", fail)
        raise MemoryError

    def fail_in_the_pass(*arrays, async_eval=mx.async_eval):
        return fail() if isinstance(arrays[0], mx.array) else async_eval(*arrays)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):  # noqa: PT012
        if fails == "while it is built":
            patch.setattr(type(network.layers[-1].mlp), "__call__", fail)
        else:
            patch.setattr(mx, "async_eval", fail_in_the_pass)
        backend.forward([Segment(failing, [5, 6], 1), Segment(other, [7], 1)])
    assert (kept.length, paused.length) == (10, 0 if fails == "for good on the device" else 11)
    histories = {kept: [1] * 9 + [2, 8], paused: [1] * 10 + [2, 8]}
    logits = backend.forward([Segment(cache, tokens[cache.length :], 1) for cache, tokens in histories.items()])
    assert_close(logits, [tiny.solo_logits(oracle, tokens)[-1] for tokens in histories.values()])


COST = Cost(Cache((Layer(8), Layer(4, window=100))), token_bytes=50, pair_bytes=1)


def groups_for(ends, room=float("inf"), groups=()):
    return GroupPlanner({row: Extent(end, 1) for row, end in enumerate(ends)}, COST, room).regroup(groups)


def test_one_long_row_does_not_pad_the_rest():
    groups = groups_for([20, 900, 30_000, 300, 9000, 100_000])
    assert [(group.shape, group.rows) for group in groups] == [((4, 131_072), [5, 2]), ((4, 1024), [1, 3, 0])]


def test_a_growing_batch_is_rebuilt_only_a_few_times():
    groups, built = [], []
    for step_ in range(0, 4000, 10):
        groups = groups_for([500 + step_] * min(2 + step_ // 10, 64), groups=groups)
        built += [group for group in groups if group not in built]
    assert len(groups) == 1
    assert len(built) <= 12


def test_shapes_come_from_a_few_buckets():
    assert sorted({bucket(count) for count in range(1, 65)}) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64]


@given(st.lists(st.tuples(st.integers(1, 5000), st.integers(0, 8)), max_size=20), st.integers(0, 10**6), st.randoms())
def test_groups_hold_their_rows_within_the_room_and_settle(rows, room, rng):
    groups = []
    for growth in (0, 300, 0):
        extents = {row: Extent(end + growth, width) for row, (end, width) in enumerate(rows) if rng.random() < 0.9}
        for group in groups:
            group.rows = [row for row in group.rows if row in extents]
        planner = GroupPlanner(extents, COST, room)
        groups = planner.regroup(groups)
        placed = [row for group in groups for row in group.rows]
        assert len(placed) == len(set(placed))
        assert planner.spare(groups) >= 0
        for group in groups:
            assert len(group.rows) <= group.shape.slots
            assert max(extents[row].end for row in group.rows) <= group.shape.tokens
        groups = planner.regroup(groups)
        assert planner.regroup(list(groups)) == groups, "the same rows would be copied in every pass"
