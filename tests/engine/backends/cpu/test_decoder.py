"""The decoder, against ordinary calls of an untouched model."""

import gc
import random
import weakref

import mlx.core as mx
import numpy as np
import psutil
import pytest
from mlx import nn
from mlx.utils import tree_map_with_path
from mlx_lm.models import llama
from mlx_lm.tuner.lora import LoRALinear

from maskloop import limits
from maskloop.engine.backends.cpu import family
from maskloop.engine.backends.cpu.decoder import BlockCache, Decoder
from maskloop.engine.backends.cpu.kernel import Kernel, pages
from maskloop.engine.backends.mlx.forward import MlxForward
from maskloop.engine.backends.protocol import Segment
from maskloop.engine.model import files, loading
from maskloop.sizing import cache_for
from tests.conftest import needs_kernel
from tests.support import tiny

pytestmark = needs_kernel

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
MODELS = {
    "llama3": ("llama", {}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_traditional": True, "rope_scaling": None}),
    "odd sizes": ("llama", {"hidden_size": 50, "intermediate_size": 71, "head_dim": 6, "vocab_size": 301}),
    "linear": ("qwen2", {"rope_scaling": {"type": "linear", "factor": 2.0}, "num_key_value_heads": 4}),
    "yarn": ("qwen3", {"rope_scaling": YARN, "head_dim": 80, "num_key_value_heads": 1}),
}
TOKENS = random.Random(0).choices(range(tiny.WIDTH), k=210)


def network(architecture="qwen3", dtype=mx.float32, quantise=None, **changes):
    """A new model's norms are all ones, which would hide one that was left out or swapped."""
    built = tiny.model(architecture, **changes)

    def varied(path, weight):
        return mx.random.uniform(0.5, 2, weight.shape) if "norm" in path else weight

    built.update(tree_map_with_path(varied, built.parameters()))
    built.set_dtype(dtype)
    if quantise:
        nn.quantize(built, class_predicate=lambda path, layer: hasattr(layer, "to_quantized") and quantise(path))
    return built


def logits_of(decoder, tokens):
    return decoder.forward([Segment(decoder.new_cache(), tokens, len(tokens))])


def assert_agrees(kernel, tokens, **options):
    oracle, ours = network(**options), network(**options)
    oracle.set_dtype(mx.float32)
    assert family.serves(ours)
    np.testing.assert_allclose(logits_of(Decoder(ours, kernel), tokens), tiny.solo_logits(oracle, tokens), atol=1e-4)


@pytest.fixture(scope="module")
def decoder():
    return Decoder(network(), Kernel())


@pytest.mark.parametrize("name", MODELS)
def test_logits_agree_with_mlx_lm(kernel, name):
    architecture, changes = MODELS[name]
    assert_agrees(kernel, TOKENS[:70], architecture=architecture, **changes)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_a_quantised_model_whose_layers_differ_agrees_with_mlx_lm(kernel, dtype):
    def scheme(path):
        if "k_proj" in path:
            return False
        return (
            {"bits": 8, "group_size": 128} if "v_proj" in path or "up_proj" in path else {"bits": 4, "group_size": 32}
        )

    assert_agrees(kernel, TOKENS[:15], architecture="qwen2", hidden_size=128, dtype=dtype, quantise=scheme)


@pytest.mark.parametrize("quantise", [None, lambda _: {"bits": 4, "group_size": 32}], ids=["bfloat16", "4 bits"])
@pytest.mark.parametrize("block", [5, 100, 256])
def test_logits_are_the_same_to_the_bit_in_any_batch_and_on_any_threads(kernel, monkeypatch, quantise, block):
    monkeypatch.setattr(limits, "CACHE_BLOCK", block)
    other, rng = Kernel(threads=3), random.Random(block)
    other.lanes = kernel.lanes
    first, second = (Decoder(network(dtype=mx.bfloat16, quantise=quantise), each) for each in (kernel, other))
    texts = [TOKENS, TOKENS[::-1], TOKENS[100:]]
    rows = [(second.new_cache(), text, logits_of(first, text)) for text in texts]
    while rows := [row for row in rows if row[0].length < len(row[1])]:
        segments, expected = [], []
        for cache, text, alone in rng.sample(rows, rng.randint(1, len(rows))):
            tokens = text[cache.length :][: rng.choice([1, 1, 2, 7, 13, 40])]
            wanted, end = rng.randint(0, len(tokens)), cache.length + len(tokens)
            only = [rng.choice([None, np.array(sorted(rng.sample(range(tiny.WIDTH), 3)))]) for _ in range(wanted)]
            segments.append(Segment(cache, tokens, wanted, only))
            expected += zip(alone[end - wanted : end], only, strict=True)
        for ours, (theirs, ids) in zip(second.forward(segments), expected, strict=True):
            assert np.array_equal(ours, theirs) if ids is None else np.array_equal(ours[ids], theirs[ids])


def test_the_head_is_skipped_where_no_allowed_token_is(decoder):
    only = [np.array([3]), None, np.array([], np.intp)]
    some, every, none = decoder.forward([Segment(decoder.new_cache(), [1, 2, 3], 3, only)])
    assert (some[3] != 0, some[32:].any(), every.all(), none.any()) == (True, False, True, False)


@pytest.mark.parametrize("block", [4, 256])
def test_clones_and_rewinds_never_see_each_others_writes(decoder, monkeypatch, block):
    monkeypatch.setattr(limits, "CACHE_BLOCK", block)
    rng, rows = random.Random(3), [(decoder.new_cache(), [])]
    for _ in range(120):
        cache, history = rng.choice(rows)
        if rng.random() < 0.3:
            cache, history = cache.clone(), history.copy()
            rows.append((cache, history))
            if len(rows) > 4:
                rows.pop(0)[0].close()
        del history[max(len(history) - rng.choice([0, 0, 1, 9]), 0) :]
        cache.rewind(len(history))
        if rng.random() < 0.5:
            cache.compact()
        history += rng.choices(range(tiny.WIDTH), k=rng.choice([1, 3, 20]))
        assert np.array_equal(
            decoder.forward([Segment(cache, history[cache.length :], 1)])[0], logits_of(decoder, history)[-1]
        )


def test_a_clone_copies_only_the_block_that_it_writes_to_and_the_last_holder_none():
    first = BlockCache(64)
    before, first.length = first.make_room(600), 600
    second = first.clone()
    assert [ours == theirs for ours, theirs in zip(second.make_room(1), before, strict=True)] == [True, True, False]
    assert first.make_room(1) == before


def test_the_cache_keeps_to_the_estimate(decoder):
    estimate, cache = cache_for(tiny.config("qwen3"), "float32"), decoder.new_cache()
    assert decoder.layout == estimate
    for chunk in (1, 255, 1, 300):
        decoder.forward([Segment(cache, [0] * chunk, 0)])
        assert cache.nbytes == estimate.bytes(cache.length)
    cache.rewind(256)
    cache.compact()
    assert cache.nbytes == estimate.bytes(256)


def test_a_short_row_takes_part_of_its_block_and_closing_gives_it_back():
    wide = Decoder(network(num_hidden_layers=16, head_dim=128, num_key_value_heads=4), Kernel())
    logits_of(wide, TOKENS[:64])
    gc.collect()
    caches, process = [wide.new_cache() for _ in range(8)], psutil.Process()
    before = process.memory_info().rss
    for cache in caches:
        wide.forward([Segment(cache, TOKENS[:64], 0)])
    taken, counted = process.memory_info().rss - before, sum(cache.nbytes for cache in caches)
    assert counted / 5 < taken < counted / 2
    for cache in caches:
        cache.close()
    assert process.memory_info().rss - before < taken / 4


@pytest.mark.parametrize(
    ("tokens", "wanted", "only", "message"),
    [
        ([1, tiny.WIDTH], 1, (), "token id 288 is outside"),
        ([-1], 1, (), "token id -1 is outside"),
        ([1], 1, [np.array([0, tiny.WIDTH])], "token id 288 is outside"),
        ([1], 2, (), "can't want 2"),
        ([1], -1, (), "can't want -1"),
        ([1], 1, [None, None], "ids for 2"),
    ],
)
def test_a_bad_segment_never_reaches_the_c_code(decoder, tokens, wanted, only, message):
    with pytest.raises(ValueError, match=message):
        decoder.forward([Segment(decoder.new_cache(), tokens, wanted, only)])


def test_a_cache_that_is_not_the_rows_own_is_refused(decoder):
    with pytest.raises(ValueError, match="another model"):
        decoder.forward([Segment(BlockCache(8), [1], 1)])
    with pytest.raises(ValueError, match="only once"):
        decoder.forward([Segment(decoder.new_cache(), [1], 1)] * 2)


@pytest.mark.parametrize("path", ["self_attn.k_proj", "mlp.down_proj", "self_attn.q_norm", "input_layernorm"])
def test_weights_that_disagree_with_the_config_are_refused(path):
    wrong = network()
    module = dict(wrong.layers[1].named_modules())[path]
    module.weight = module.weight[:-2]
    with pytest.raises(ValueError, match="where its config gives"):
        Decoder(wrong, Kernel())


def test_whatever_it_would_not_compute_exactly_is_left_to_mlx_lm():
    adapted, subclassed, extended, uneven = (tiny.model("llama") for _ in range(4))
    adapted.layers[1].mlp.up_proj = LoRALinear.from_base(adapted.layers[1].mlp.up_proj)
    subclassed.layers[1].mlp = type("MLP", (llama.MLP,), {})(subclassed.args)
    extended.layers[1].self_attn.q_norm = nn.RMSNorm(16)
    uneven.layers[1].self_attn.rope = nn.RoPE(16)
    others = [
        tiny.model("mixtral"),
        tiny.model("llama", layer_types=["full_attention", "sliding_attention"], sliding_window=8),
        tiny.model("llama", rope_scaling={"type": "dynamic", "factor": 2.0}),
        network(quantise=lambda _: {"bits": 4, "group_size": 32, "mode": "mxfp4"}),
    ]
    assert not any(map(family.serves, [adapted, subclassed, extended, uneven, *others]))


@pytest.mark.parametrize(("architecture", "kind"), [("qwen2", Decoder), ("gemma3_text", MlxForward)])
def test_loading_picks_the_pass_and_closing_frees_its_weights(tmp_path, monkeypatch, architecture, kind):
    slabs, take = [], pages

    def watched(size):
        slab = take(size)
        slabs.append(weakref.ref(slab.base))
        return slab

    monkeypatch.setattr("maskloop.engine.backends.cpu.kernel.pages", watched)
    loaded = loading.load(files.find(tiny.save(tmp_path, tiny.model(architecture), tiny.config(architecture))))
    assert type(loaded.engine.backend) is kind
    (slab,) = slabs
    assert slab() is not None
    loaded.engine.close()
    assert slab() is None
