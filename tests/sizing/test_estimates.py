"""What sizing reads from a config, against the caches, passes and weights of real mlx-lm models."""

import mlx.core as mx
import pytest
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from maskloop.engine.backends.mlx.forward import MlxForward
from maskloop.engine.backends.protocol import Segment
from maskloop.engine.model import files, loading
from maskloop.sizing import cache_for
from maskloop.sizing.model.config import Config
from maskloop.sizing.model.weights import weigh
from tests.support import tiny

EVERY = [*tiny.ARCHITECTURES, *tiny.OTHER_CACHES]
WINDOW = 300


def changes_for(architecture):
    """A head size that is not the width over the heads, and a window that spans a block."""
    changes = {"head_dim": 32} if architecture in ("llama", "qwen3", "gemma3_text") else {}
    return changes | ({"sliding_window": WINDOW} if "sliding_window" in tiny.config(architecture) else {})


def assert_just_above(estimate, real):
    assert 0 < real <= estimate <= 1.1 * real


@pytest.mark.parametrize("architecture", EVERY)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_estimate_is_just_above_the_real_cache_below_and_above_the_window(architecture, dtype):
    """mlx-lm's own cache, untouched. Nothing is computed, since an array knows its size."""
    changes = changes_for(architecture)
    estimate = cache_for(tiny.config(architecture, **changes), dtype)
    network = tiny.model(architecture, **changes)
    network.set_dtype(getattr(mx, dtype))
    for chunks in ([1, 1], [256], [WINDOW, 1], [700, 1]):
        stock = make_prompt_cache(network)
        for chunk in chunks:
            network(mx.zeros((1, chunk), mx.int32), cache=stock)
        assert_just_above(estimate.bytes(sum(chunks)), sum(layer.nbytes for layer in stock))


@pytest.mark.parametrize("architecture", EVERY)
def test_the_runtimes_cache_keeps_to_the_estimate_in_whatever_chunks_it_is_fed(architecture):
    changes = changes_for(architecture) | {"n_positions": 1024}
    estimate = cache_for(tiny.config(architecture, **changes), "float32")
    forward = MlxForward(tiny.model(architecture, **changes))
    assert [forward.layout.bytes(tokens) for tokens in (1, 5000)] == [estimate.bytes(tokens) for tokens in (1, 5000)]
    ours = forward.new_cache()
    for chunk in (7, 128, 120, 1, 1, 42, 1, 1, 128, 99):
        forward.forward([Segment(ours, [0] * chunk, 0)])
        forward.forward([Segment(ours, [0], 1)])
        assert_just_above(estimate.bytes(ours.length), ours.nbytes)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_cache_is_counted_with_its_scales(bits):
    network = tiny.model("llama", head_dim=64)
    network.set_dtype(mx.float16)
    layers = [layer.to_quantized(bits=bits) for layer in make_prompt_cache(network)]
    network(mx.zeros((1, 500), mx.int32), cache=layers)
    estimate = cache_for(tiny.config("llama", head_dim=64), f"int{bits}")
    assert_just_above(estimate.bytes(500), sum(layer.nbytes for layer in layers))


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt_oss", "qwen3_5", "deepseek_v3", "mamba2"])
def test_no_pass_takes_more_than_its_estimate(tmp_path, path, architecture, monkeypatch):
    changes = changes_for(architecture) | {"num_hidden_layers": 8}
    folder = tiny.save(tmp_path, tiny.model(architecture, **changes), tiny.config(architecture, **changes))
    monkeypatch.setattr(loading.family, "serves", lambda _: False)  # MLX counts none of the decoder's memory.
    loaded = loading.load(files.find(folder))
    forward, cost = loaded.engine.backend, loaded.budget.cost
    cache, before = forward.new_cache(), mx.get_active_memory()
    for chunk in (16, 128, 1, 128, 4, 128, 1):
        mx.reset_peak_memory()
        forward.forward([Segment(cache, [1] * chunk, 1)])
        mx.synchronize()
        assert mx.get_peak_memory() - before <= cost.peak(cache.length, chunk)


@pytest.mark.parametrize("architecture", EVERY)
def test_a_config_alone_gives_the_weights_to_within_a_tenth(tmp_path, architecture):
    real = sum(weight.nbytes for _, weight in tree_flatten(tiny.model(architecture).parameters()))
    settings = tiny.config(architecture, torch_dtype="float32")
    if architecture in ("gpt2", "gemma2"):
        del settings["tie_word_embeddings"]
    if architecture == "gpt2":  # It has its own names, and ignores these.
        settings |= {"intermediate_size": None, "vocab_size": tiny.WIDTH + 512}
    weights = weigh(tmp_path, Config(settings), "stored")
    assert weights.estimated
    assert weights.bytes == pytest.approx(real, rel=0.1)


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
@pytest.mark.parametrize("stored", ["bfloat16", "float16", "4 bits", "6 bits", "8 bits"])
def test_the_headers_give_the_weights_as_this_machine_holds_them(tmp_path, architecture, stored, path):
    changes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "vocab_size": 512}
    network, settings = tiny.model(architecture, **changes), tiny.config(architecture, **changes)
    network.set_dtype(mx.float16 if stored == "float16" else mx.bfloat16)
    settings["torch_dtype"] = "float16" if stored == "float16" else "bfloat16"
    if stored.endswith("bits"):
        settings["quantization"] = {"group_size": 32, "bits": int(stored[0])}
        nn.quantize(network, **settings["quantization"])
    source = files.find(tiny.save(tmp_path, network, settings))
    assert not source.plan.weights.estimated
    assert source.plan.weights.bytes == pytest.approx(loading.load(source).plan.weights.bytes, rel=0.05)
    on_disk = (tmp_path / "model.safetensors").stat().st_size
    assert weigh(tmp_path / "nowhere", Config(settings), "stored").bytes == pytest.approx(on_disk, rel=0.03)
