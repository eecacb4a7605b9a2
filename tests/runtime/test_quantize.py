"""`quantize`, from the caller to the weights, on each backend."""

import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

import maskloop
from maskloop.engine.backends.protocol import Segment
from maskloop.engine.model import files, loading
from maskloop.sizing.model.config import Config
from maskloop.sizing.model.quantising import bits_for
from maskloop.sizing.model.weights import weigh
from tests.conftest import needs_kernel
from tests.support import tiny

WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
TOKENS = list(range(1, 200, 7))


def saved(folder, architecture, bits=None, **changes):
    network, settings = tiny.model(architecture, **WIDE | changes), tiny.config(architecture, **WIDE | changes)
    network.set_dtype(mx.bfloat16)
    if bits:
        settings["quantization"] = {"group_size": 64, "bits": bits}
        nn.quantize(network, **settings["quantization"])
    return tiny.save(folder, network, settings)


def load(folder, quantize=None, **options):
    return loading.load(files.find(folder, quantize=quantize), **options)


def logits_of(loaded, tokens=TOKENS):
    backend = loaded.engine.backend
    return np.array(backend.forward([Segment(backend.new_cache(), tokens, len(tokens))]))


@pytest.mark.parametrize("quantize", [0, 2, 16, 4.0, "4", True])
def test_another_width_is_refused_before_the_model_is_looked_for(quantize, tmp_path):
    with pytest.raises(ValueError, match="quantize must be 8 or 4"):
        maskloop.load(tmp_path, quantize=quantize)


@pytest.mark.parametrize("architecture", ["llama", "phi3", "mixtral", "gemma2", "lfm2"])
def test_a_model_takes_what_sizing_says_and_stays_close_to_the_checkpoint(tmp_path, architecture, path):
    folder = saved(tmp_path, architecture, **{"block_dim": 256} if architecture == "lfm2" else {})
    whole = load(folder)
    expected, before, least = logits_of(whole), whole.plan.weights.bytes, 0
    for quantize, most in [(8, 0.04), (4, 0.3)]:
        loaded = load(folder, quantize)
        assert loaded.source.plan.weights.bytes == pytest.approx(loaded.plan.weights.bytes, rel=0.04)
        assert loaded.plan.weights.bytes < 0.75 * before
        assert 2 * least < (least := np.median(tiny.errors(logits_of(loaded), expected))) < most
        before = loaded.plan.weights.bytes


@pytest.mark.parametrize("form", ["packed", "stored"])
@pytest.mark.parametrize("quantize", [8, 4])
def test_the_config_alone_gives_the_size_before_any_download(tmp_path, form, quantize):
    config = Config.read(folder := saved(tmp_path, "llama"), strict=True)
    estimated, counted = (weigh(each, config, form, quantize) for each in (tmp_path / "nowhere", folder))
    assert (estimated.estimated, estimated.bytes) == (True, pytest.approx(counted.bytes, rel=0.01))


@pytest.mark.parametrize(("stored", "quantize", "changes"), [(4, 4, False), (4, 8, False), (8, 8, False), (8, 4, True)])
def test_a_quantised_checkpoint_is_only_ever_narrowed(tmp_path, stored, quantize, changes, path):
    folder = saved(tmp_path, "llama", stored)
    plain, loaded = load(folder), load(folder, quantize)
    assert loaded.source.plan.weights.bytes == pytest.approx(loaded.plan.weights.bytes, rel=0.04)
    assert (loaded.plan.weights.bytes < plain.plan.weights.bytes) == changes
    assert (0 < tiny.errors(logits_of(loaded), logits_of(plain)).max() < 0.3) == changes


@needs_kernel
@pytest.mark.parametrize(
    ("architecture", "bits", "changes"),
    [
        ("mixtral", 4, {}),
        ("mixtral", 6, {}),
        ("llama", 6, {}),
        ("llama", None, {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
        ("granitemoehybrid", None, {"num_local_experts": 4, "num_experts_per_tok": 2, "shared_intermediate_size": 64}),
    ],
)
def test_sizing_knows_which_models_get_the_16_bit_cache(tmp_path, architecture, bits, changes):
    loaded = loading.load(files.find(saved(tmp_path, architecture, bits, **changes), backend="cpu"))
    assert loaded.source.plan.cache.bytes_per_token == loaded.plan.cache.bytes_per_token


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("seed_oss", {"tie_word_embeddings": True}),
        ("gpt2", {"n_embd": 128, "n_positions": 4096}),
    ],
    ids=["it reads its embedding's weight", "its largest embedding is of positions"],
)
def test_a_model_with_an_unusual_embedding_is_quantised(tmp_path, architecture, changes, path):
    folder = saved(tmp_path, architecture, **changes)
    assert 0 < np.median(tiny.errors(logits_of(load(folder, 4)), logits_of(load(folder)))) < 0.3


def test_an_adapter_still_applies(tmp_path, path):
    folder, network = saved(tmp_path / "model", "llama"), tiny.model("llama", **WIDE)
    linear_to_lora_layers(network, 2, {"rank": 4, "scale": 2.0, "dropout": 0.0})
    weights = {
        name: mx.random.normal(each.shape) / 8 for name, each in tree_flatten(network.parameters()) if "lora" in name
    }
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), weights)
    settings = '{"num_layers": 2, "lora_parameters": {"rank": 4, "scale": 2.0, "dropout": 0.0}}'
    (tmp_path / "adapter_config.json").write_text(settings)
    expected = logits_of(load(folder, adapter=tmp_path))
    error = tiny.errors(logits_of(load(folder, 4, adapter=tmp_path)), expected).mean()
    assert error < tiny.errors(logits_of(load(folder, 4)), expected).mean() / 3


def test_a_model_that_fits_only_when_quantised_loads(tmp_path, path):
    folder = saved(tmp_path, "llama", num_hidden_layers=16, intermediate_size=2048)
    memory = (folder / "model.safetensors").stat().st_size
    with pytest.raises(maskloop.BudgetError):
        maskloop.load(folder, memory=memory)
    with maskloop.load(folder, memory=memory, quantize=4) as llm:
        assert llm.generate("go", output=maskloop.Regex("ok")).text == "ok"


PEAK = """
import re, sys
from maskloop.engine.model import files, loading
def kib(name): return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
before = kib("VmRSS")
loading.load(files.find(sys.argv[1], backend=sys.argv[2], quantize=4))
print(1024 * (kib("VmHWM") - before))
"""


@needs_kernel
@pytest.mark.parametrize(
    ("architecture", "backend", "share"), [("llama", "cpu", 0.42), ("gemma2", "cpu", 0.47), ("llama", "mlx", 0.7)]
)
def test_loading_needs_no_room_for_the_unquantised_model(tmp_path, architecture, backend, share):
    """The kernel's 4 bits take 0.28 of the file, so its shares leave no room for a heap that grows with each layer."""
    settings = tiny.config(architecture, **WIDE | {"num_hidden_layers": 40, "intermediate_size": 4096})
    network = tiny.model(architecture, **WIDE | {"num_hidden_layers": 1, "intermediate_size": 4096})
    network.set_dtype(mx.bfloat16)
    network.model.layers *= 40
    folder = tiny.save(tmp_path, network, settings)
    peak = subprocess.run([sys.executable, "-c", PEAK, folder, backend], capture_output=True, check=True).stdout
    assert int(peak) < share * (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("path", "bits"),
    [
        *(("model.layers.0.mlp.gate_proj", 4), ("backbone.layers.1.mixer.out_proj", 4), ("moe.output_linear", 4)),
        *(("model.embed_tokens", 8), ("lm_head", 8), ("transformer.wte", 8)),
        *(("model.layers.0.mlp.gate", None), ("block_sparse_moe.router.layer", None)),
    ],
)
def test_routers_stay_whole_and_the_vocabulary_keeps_8_bits(path, bits):
    assert bits_for(path, 128, 128, 4) == bits


def test_the_flag_reaches_the_loader(run, monkeypatch):
    asked = []
    monkeypatch.setattr(
        loading,
        "load",
        lambda source, *given, real=loading.load, **named: (
            asked.append(source.quantize) or real(source, *given, **named)
        ),
    )
    assert (run("--quantize", "8", "--regex", "ok", "go")[:2], asked) == ((0, "ok\n"), [8])
