"""What the rows of a pass share on MLX, how the probe decides that, and what a pass then costs."""

import io
import os
import re
import subprocess
import sys
from collections import Counter

import mlx.core as mx
import pytest
from mlx import nn
from mlx_lm.models.cache import BatchKVCache

from maskloop.engine.backends.mlx.forward import Batching, MlxForward
from maskloop.engine.backends.protocol import Segment
from maskloop.sizing import device
from tests.support import tiny

LAYERS, SAMPLER_OPERATIONS = 36, 300


@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, *tiny.OTHER_CACHES])
def test_no_architecture_falls_back_in_silence(architecture):
    """GPT-2 embeds positions outside its mixers. Gemma 2's own attention takes one mask for all rows."""
    expected = {"gpt2": Batching.NOTHING, "gemma2": Batching.DENSE_LAYERS}.get(architecture, Batching.EVERYTHING)
    assert MlxForward(tiny.model(architecture)).batching == expected


def operations(*arrays):
    """The graph that is still to be evaluated, by the names of its operations."""
    mx.export_to_dot(dot := io.StringIO(), *arrays)
    return Counter(re.findall(r'label ="(\w+)", shape=rectangle', dot.getvalue()))


@pytest.fixture
def calls(monkeypatch):
    """Counts attention calls, evaluations, and the operations of each asynchronous one."""
    counts = Counter()

    def count(owner, name):
        def counted(*args, call=getattr(owner, name), **kwargs):  # noqa: B008
            counts[name] += 1
            if name == "async_eval":
                arrays = [leaf for _, leaf in nn.utils.tree_flatten(args) if isinstance(leaf, mx.array)]
                counts["operations"] += operations(*arrays).total()
            return call(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    count(mx.fast, "scaled_dot_product_attention")
    for name in ("eval", "async_eval", "synchronize"):
        count(mx, name)
    return counts


def decoding(backend, lengths):
    """Caches of those lengths, which have already decoded together."""
    caches = [backend.new_cache() for _ in lengths]
    for cache, length in zip(caches, lengths, strict=True):
        mx.eval(backend.forward([Segment(cache, [1] * (length - 1), 1)]))
    mx.eval(backend.forward([Segment(cache, [2], 1) for cache in caches]))
    return caches


@pytest.fixture(scope="module")
def deep_qwen():
    shape = {"num_hidden_layers": LAYERS, "hidden_size": 16, "intermediate_size": 16, "head_dim": 4}
    stock = tiny.model("qwen3", **shape)
    batch = [BatchKVCache(list(range(16))) for _ in range(LAYERS)]
    mx.eval(stock(mx.ones((16, 17), mx.int32), cache=batch), [layer.state for layer in batch])
    backend = MlxForward(tiny.model("qwen3", **shape), asynchronous=True)
    return backend, decoding(backend, range(2, 18)), operations(stock(mx.ones((16, 1), mx.int32), cache=batch)).total()


@pytest.mark.parametrize("drafts", [[0] * 16, [0, 3, 0, 7, 1, 24, 0, 0] * 2], ids=["no drafts", "drafts"])
def test_a_step_of_16_rows_is_near_mlx_lms_own_and_never_blocks(deep_qwen, calls, drafts):
    backend, caches, stock = deep_qwen
    segments = [Segment(cache, [3] * (1 + draft), 1 + draft) for cache, draft in zip(caches, drafts, strict=True)]
    for cache in caches:
        cache.checkpoint()
    logits = backend.forward(segments)
    for cache, draft in zip(caches, drafts, strict=True):
        cache.rewind(cache.length - draft)
    backend.tidy()
    assert stock < calls.pop("operations") <= 1.5 * stock - SAMPLER_OPERATIONS
    assert calls == {"scaled_dot_product_attention": LAYERS, "async_eval": 1}
    mx.eval(logits)


@pytest.mark.parametrize("architecture", ["gemma3_text", "gpt_oss", "qwen3_5", "lfm2", "nemotron_h"])
def test_the_graph_of_a_sliding_or_hybrid_model_does_not_grow_with_its_rows(architecture, calls):
    sizes = []
    for rows in (4, 8):
        backend = MlxForward(tiny.model(architecture), asynchronous=True)
        caches = decoding(backend, range(9, 9 + rows))
        calls.clear()
        for _ in range(2):
            for cache in caches:
                cache.checkpoint(lasting=True)
            backend.forward([Segment(cache, [3], 1) for cache in caches])
            backend.tidy()
        assert (calls["eval"], calls["async_eval"]) == (0, 2)
        sizes.append(calls["operations"])
    assert sizes[0] == sizes[1]


def test_rows_still_share_a_call_beside_a_prompt_and_one_that_sits_out(calls):
    backend = MlxForward(tiny.model("llama"), asynchronous=True)
    caches = decoding(backend, [3, 9, 5, 7])
    calls.clear()
    backend.forward([Segment(backend.new_cache(), range(100), 0), *(Segment(cache, [3], 1) for cache in caches[1:])])
    assert (calls["scaled_dot_product_attention"], calls["eval"]) == (2 * 2, 0)


def test_each_weight_is_read_once_for_packed_tokens_and_the_head_sees_only_wanted_positions(monkeypatch):
    backend, seen, linear = MlxForward(tiny.model("llama")), [], nn.Linear.__call__
    caches = [backend.new_cache(), *decoding(backend, [4, 6])]
    monkeypatch.setattr(nn.Linear, "__call__", lambda layer, x: seen.append(x.shape[:2]) or linear(layer, x))
    backend.forward([Segment(c, range(n), wanted) for c, n, wanted in zip(caches, (5, 1, 3), (0, 1, 2), strict=True)])
    assert seen == [(1, 9)] * 7 * 2 + [(1, 3)]


def test_a_model_that_mixes_rows_in_silence_is_run_a_row_at_a_time():
    class Positional(nn.Embedding):
        def __call__(self, ids):
            return super().__call__(ids) + mx.arange(ids.shape[1])[:, None]

    network = tiny.model("llama")
    network.model.embed_tokens = Positional(tiny.WIDTH, 64)
    assert MlxForward(network).batching == Batching.NOTHING


def test_a_model_that_ignores_its_mask_while_it_decodes_shares_only_its_dense_layers():
    network = tiny.model("llama")

    class Unmasked(type(network.layers[0].self_attn)):
        def __call__(self, x, mask=None, cache=None):
            return super().__call__(x, mask if x.shape[1] > 1 else None, cache)

    network.layers[0].self_attn.__class__ = Unmasked
    assert MlxForward(network).batching == Batching.DENSE_LAYERS


def test_a_gpu_that_rounds_batches_to_tf32_still_runs_rows_together(monkeypatch):
    def to_tf32(x):
        return ((x.view(mx.uint32) + 0x1000) >> 13 << 13).view(mx.float32)

    def linear(layer, x):
        return x @ layer.weight.T if x.shape[1] == 1 else to_tf32(x) @ to_tf32(layer.weight).T

    monkeypatch.setattr(nn.Linear, "__call__", linear)
    monkeypatch.setattr(device, "on_gpu", lambda: False)
    assert MlxForward(tiny.model("llama")).batching == Batching.NOTHING
    monkeypatch.setattr(device, "on_gpu", lambda: True)
    assert MlxForward(tiny.model("llama")).batching == Batching.EVERYTHING


def test_a_16_bit_model_that_widens_its_logits_is_judged_by_its_16_bits():
    class Widening(nn.Linear):
        def __call__(self, x):
            """A product's rounding depends on its shape, as it does on a GPU."""
            rounding = 1 + 2**-8 * (x.shape[1] % 2)
            return super().__call__(x).astype(mx.float32) * rounding

    network = tiny.model("llama")
    network.lm_head = Widening(64, tiny.WIDTH, bias=False)
    network.set_dtype(mx.bfloat16)
    assert MlxForward(network).batching == Batching.EVERYTHING


@pytest.mark.parametrize(("given", "expected"), [({}, "0"), ({"MLX_ENABLE_CACHE_THRASHING_CHECK": "1"}, "1")])
def test_cudas_check_for_thrashing_is_off_before_mlx_is_imported_unless_the_program_wants_it(given, expected):
    script = """
import os, sys
def watch(event, arguments):
    if event == "import" and arguments[0].startswith("mlx"):
        print(os.environ["MLX_ENABLE_CACHE_THRASHING_CHECK"], flush=True)
        os._exit(0)
sys.addaudithook(watch)
import maskloop.engine.model.loading
"""
    clean = {name: value for name, value in os.environ.items() if not name.startswith("MLX_")}
    run = subprocess.run([sys.executable, "-c", script], env=clean | given, capture_output=True, text=True, check=True)
    assert run.stdout.strip() == expected
