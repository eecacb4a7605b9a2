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
from mlx_lm.models import gemma3, llama
from mlx_lm.tuner.lora import LoRALinear

from maskloop import limits
from maskloop.engine.backends.cpu import family
from maskloop.engine.backends.cpu.cache import BlockCache, Shape
from maskloop.engine.backends.cpu.decoder import Decoder
from maskloop.engine.backends.cpu.kernel import Kernel
from maskloop.engine.backends.cpu.memory import pages
from maskloop.engine.backends.mlx.forward import MlxForward
from maskloop.engine.backends.protocol import Segment
from maskloop.engine.model import files, loading
from maskloop.sizing.model.cache import DECODER_FAMILIES, decoder_cache
from maskloop.sizing.model.config import Config
from tests.conftest import needs_kernel
from tests.support import tiny

pytestmark = needs_kernel

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 6, "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0]}
GEMMA = {"hidden_size": 72, "num_hidden_layers": 4, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA |= {"rope_local_base_freq": 100.0, "query_pre_attn_scalar": 90}
MODELS = {
    "llama3": ("llama", {}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_traditional": True, "rope_scaling": None}),
    "odd sizes": ("llama", {"hidden_size": 50, "intermediate_size": 71, "head_dim": 6, "vocab_size": 301}),
    "linear": ("qwen2", {"rope_scaling": {"type": "linear", "factor": 2.0}, "num_key_value_heads": 4}),
    "yarn": ("qwen3", {"rope_scaling": YARN, "head_dim": 80, "num_key_value_heads": 1}),
    "sliding llama": ("llama", {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}),
    "sliding smollm3": ("smollm3", {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}),
    "gemma 3": ("gemma3_text", GEMMA),
    "phi 4": (
        "phi3",
        {"partial_rotary_factor": 0.75, "rope_scaling": LONG_ROPE, "original_max_position_embeddings": 64},
    ),
    "odd phi 3": ("phi3", {"hidden_size": 72, "intermediate_size": 50, "tie_word_embeddings": True}),
    "granite with no positions": ("granitemoehybrid", {"position_embedding_type": "nope"}),
    "renormalised experts": ("qwen3_moe", {"norm_topk_prob": True, "num_experts": 40, "num_experts_per_tok": 7}),
    **{name: (name, {}) for name in ["mixtral", *tiny.OTHER_FAMILIES]},
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 32, "mamba_d_conv": 4, "mamba_n_groups": 1}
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


def assert_agrees(kernel, tokens, error, **options):
    oracle, ours = network(**options), network(**options)
    oracle.set_dtype(mx.float32)
    assert family.serves(ours)
    assert tiny.errors(logits_of(Decoder(ours, kernel), tokens), tiny.solo_logits(oracle, tokens)).max() < error


@pytest.fixture(scope="module")
def decoder():
    return Decoder(network(), Kernel())


@pytest.mark.parametrize("name", MODELS)
def test_logits_agree_with_mlx_lm(kernel, name):
    architecture, changes = MODELS[name]
    assert_agrees(kernel, TOKENS[:70], 1e-3, architecture=architecture, **changes)


def test_every_family_is_tested_and_known_to_sizing():
    assert {architecture for architecture, _ in MODELS.values()} == family.FAMILIES.keys()
    assert {Config({"model_type": name}).family for name in family.FAMILIES} == DECODER_FAMILIES


def test_the_text_half_of_a_gemma_that_sees_images_is_served():
    whole = gemma3.Model(gemma3.ModelArgs("gemma3", tiny.config("gemma3_text"), tiny.WIDTH))
    whole.language_model.tie_word_embeddings = True
    del whole.language_model["lm_head"]
    expected = tiny.solo_logits(whole, TOKENS[:20])
    assert family.serves(whole)
    assert tiny.errors(logits_of(Decoder(whole, Kernel()), TOKENS[:20]), expected).max() < 1e-3


@pytest.mark.parametrize(("architecture", "changes"), [("qwen3", {}), ("gemma3_text", {"sliding_window": 1100})])
def test_a_long_row_is_the_same_to_the_bit_however_its_keys_are_shared_out(architecture, changes):
    tokens, options = (TOKENS * 10)[:2060], {"architecture": architecture, "num_key_value_heads": 1, **changes}
    decoder = Decoder(network(**options), Kernel(threads=3))
    whole, cache = logits_of(decoder, tokens), decoder.new_cache()
    assert tiny.errors(whole, tiny.solo_logits(network(**options), tokens)).max() < 2e-3
    for position in (1023, 1024, 1500, 2047, 2048, 2059):
        decoder.forward([Segment(cache, tokens[cache.length : position], 0)])
        beside = Segment(decoder.new_cache(), tokens[:1], 1)
        assert np.array_equal(decoder.forward([beside, Segment(cache, [tokens[position]], 1)]), whole[[0, position]])


@pytest.mark.parametrize(("architecture", "dtype"), [("qwen2", mx.bfloat16), ("phi3", mx.float16)])
def test_a_quantised_model_whose_layers_differ_agrees_with_mlx_lm(kernel, architecture, dtype):
    def scheme(path):
        if "k_proj" in path:
            return False
        return (
            {"bits": 8, "group_size": 128} if "v_proj" in path or "up_proj" in path else {"bits": 4, "group_size": 32}
        )

    assert_agrees(kernel, TOKENS[:15], 0.03, architecture=architecture, hidden_size=128, dtype=dtype, quantise=scheme)


@pytest.mark.parametrize(
    ("architecture", "stored", "quantize"),
    [("qwen3", None, None), ("qwen3", 4, None), ("gemma3_text", 8, None), ("qwen3_moe", None, 4), ("phi", None, 8)],
)
def test_logits_are_the_same_to_the_bit_in_any_batch_and_on_any_threads(
    kernel, monkeypatch, architecture, stored, quantize
):
    monkeypatch.setattr(limits, "CACHE_BLOCK", 128)
    other, rng = Kernel(threads=3, instructions=kernel.instructions), random.Random(architecture)
    quantise = stored and (lambda _: {"bits": stored, "group_size": 32})
    first, second = (Decoder(network(architecture, mx.bfloat16, quantise), each, quantize) for each in (kernel, other))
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


@pytest.mark.parametrize("architecture", ["qwen3", "gemma3_text"])
def test_clones_and_rewinds_never_see_each_others_writes(monkeypatch, architecture):
    monkeypatch.setattr(limits, "CACHE_BLOCK", 64)
    decoder = Decoder(network(architecture), Kernel())
    rng, rows = random.Random(3), [(decoder.new_cache(), [])]
    for _ in range(120):
        cache, history = rng.choice(rows)
        if rng.random() < 0.3:
            cache, history = cache.clone(), history.copy()
            rows.append((cache, history))
            if len(rows) > 4:
                rows.pop(0)[0].close()
        del history[max(len(history) - rng.choice([0, 0, 1, 9, 9, 140]), 0) :]
        cache.rewind(len(history))
        if rng.random() < 0.5:
            cache.compact()
        history += rng.choices(range(tiny.WIDTH), k=rng.choice([1, 3, 20, 150]))
        assert np.array_equal(
            decoder.forward([Segment(cache, history[cache.length :], 1)])[0], logits_of(decoder, history)[-1]
        )


@pytest.mark.parametrize("architecture", ["qwen3", "gemma3_text"])
def test_the_cache_takes_16_bits_and_keeps_to_the_estimate(architecture):
    decoder, estimate = Decoder(network(architecture), Kernel()), decoder_cache(Config(tiny.config(architecture)))
    assert decoder.layout == estimate
    assert estimate.bytes_per_token == 2 * 2 * 2 * (16 + 1) * 2  # Layers, heads, a key and a value, each with a scale.
    cache = decoder.new_cache()
    for chunk in (1, 255, 1, 300, 1, 63, 1, 128, 1):
        decoder.forward([Segment(cache, [0] * chunk, 0)])
        assert estimate.bytes(cache.length, chunk) / 2 < cache.nbytes <= estimate.bytes(cache.length, chunk)


def test_a_short_row_takes_part_of_its_block_and_closing_gives_it_back():
    wide = Decoder(network(num_hidden_layers=16, head_dim=256, num_key_value_heads=4), Kernel())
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
        decoder.forward([Segment(BlockCache(Shape(256, 8)), [1], 1)])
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
    adapted, subclassed, extended = (tiny.model("llama") for _ in range(3))
    adapted.layers[1].mlp.up_proj = LoRALinear.from_base(adapted.layers[1].mlp.up_proj)
    subclassed.layers[1].mlp = type("MLP", (llama.MLP,), {})(subclassed.args)
    extended.layers[1].self_attn.q_norm = nn.RMSNorm(16)
    others = [
        tiny.model("gemma2"),
        tiny.model("granitemoehybrid", layer_types=["mamba", "attention"], **MAMBA),
        tiny.model("granitemoehybrid", num_local_experts=4, num_experts_per_tok=2, shared_intermediate_size=32),
        tiny.model("llama", rope_scaling={"type": "dynamic", "factor": 2.0}),
        network("mixtral", quantise=lambda _: {"bits": 4, "group_size": 32, "mode": "mxfp4"}),
    ]
    assert not any(map(family.serves, [adapted, subclassed, extended, *others]))


@pytest.mark.parametrize(("architecture", "kind"), [("qwen2", Decoder), ("gemma2", MlxForward)])
def test_loading_picks_the_pass_and_closing_frees_its_weights(tmp_path, monkeypatch, architecture, kind):
    slabs, take = [], pages

    def watched(size):
        slab = take(size)
        slabs.append(weakref.ref(slab.base))
        return slab

    monkeypatch.setattr("maskloop.engine.backends.cpu.memory.pages", watched)
    loaded = loading.load(files.find(tiny.save(tmp_path, tiny.model(architecture), tiny.config(architecture))))
    assert type(loaded.engine.backend) is kind
    (slab,) = slabs
    assert slab() is not None
    loaded.engine.close()
    assert slab() is None
