"""A request with images gets the logits that the families' own implementations give."""

import asyncio
import json
import math
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_flatten

from maskloop import Runtime, limits
from maskloop.sizing import device
from tests.support import seeing, tiny
from tests.support.drawings import noise

pytestmark = pytest.mark.usefixtures("shared_workers")

PROMPTS = [
    [noise(1, (72, 40)), "What is this?"],
    ["Compare ", noise(2, (24, 88)), " with ", noise(3, (33, 31)), noise(4, (9, 7)), " closely."],
    ["Only text, of another length."],
    ["Short."],
]
OPTIONS = {"max_tokens": 6, "logprobs": 50, "logit_bias": dict.fromkeys(range(tiny.EOS, seeing.WIDTH), -math.inf)}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """A tile then takes several groups of patches, and several chunks of prompt."""
    monkeypatch.setattr(limits, "TOWER_PATCHES_CPU", 24)
    monkeypatch.setattr(limits, "PREFILL_TOKENS_CPU", 21)


def logits_of(model, tokens, arrays):
    arrays = {"pixel_values": None} | {name: mx.array(array) for name, array in arrays.items()}
    return np.array(model(mx.array([tokens]), **arrays).logits[0])


def check(result, folder, family, parts, oracle, error=5e-3):
    prompt, arrays = seeing.inputs(folder, family, parts)
    assert result.usage.prompt_tokens == len(prompt)
    assert len(result.logprobs) == OPTIONS["max_tokens"]
    logits = oracle(prompt + [entry.token for entry in result.logprobs[:-1]], arrays)[len(prompt) - 1 :, : tiny.EOS]
    expected = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    for entry, row in zip(result.logprobs, expected, strict=True):
        ours = [each.logprob for each in entry.top]
        np.testing.assert_allclose(ours, row[[each.token for each in entry.top]], atol=error)


@pytest.mark.parametrize("family", seeing.FAMILIES)
async def test_logits_are_mlx_vlms_alone_and_in_a_batch_with_text(tmp_path, family, path):
    folder = seeing.save(tmp_path, family)
    async with Runtime.open(folder) as runtime:
        alone = [await runtime.generate(seeing.message(parts), **OPTIONS) for parts in PROMPTS[:2]]
        # The text rows go on for long enough to share passes with the images' chunks, and with their answers.
        beside = [runtime.generate("x" * n, cache_salt=str(n), **OPTIONS | {"max_tokens": 150}) for n in (3, 40)]
        calls = (runtime.generate(seeing.message(parts), cache_salt="new", **OPTIONS) for parts in PROMPTS * 2)
        together = (await asyncio.gather(*beside, *calls))[2:]
    for result, parts in zip(alone + together, PROMPTS[:2] + PROMPTS * 2, strict=True):
        check(result, folder, family, parts, partial(logits_of, seeing.mlx_vlm_model(family)))


@pytest.mark.parametrize("family", [*seeing.FAMILIES, "smolvlm"])
async def test_a_checkpoint_of_transformers_gives_its_logits(tmp_path, family):
    import torch

    model = seeing.save_with_transformers(tmp_path, family)

    def oracle(tokens, arrays):
        given = {name: torch.tensor(array) for name, array in arrays.items()} | {"input_ids": torch.tensor([tokens])}
        if family.startswith("qwen"):
            given["mm_token_type_ids"] = (given["input_ids"] == seeing.PAD).int()
        with torch.no_grad():
            return model(**given).logits[0].numpy()

    async with Runtime.open(tmp_path) as runtime:
        result = await runtime.generate(seeing.message(PROMPTS[1]), **OPTIONS)
    check(result, tmp_path, family, PROMPTS[1], oracle)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_vl"])
async def test_a_converted_checkpoint_runs_in_its_own_types(tmp_path, family, path, monkeypatch):
    """Those for a Mac are quantised, in half precision, and often have a tied head. There MLX keeps those types."""
    folder, model = seeing.save(tmp_path, family), seeing.mlx_vlm_model(family)
    model.set_dtype(mx.float16)
    nn.quantize(model, 32, 8, class_predicate=lambda _, layer: hasattr(layer, "to_quantized"))
    weights, settings = dict(tree_flatten(model.parameters())), seeing.config(family)
    if family.startswith("qwen"):
        model.language_model.lm_head.update(model.language_model.model.embed_tokens.parameters())
        weights = {name: weight for name, weight in weights.items() if "lm_head" not in name}
        settings.get("text_config", settings)["tie_word_embeddings"] = True
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(settings | {"quantization": {"group_size": 32, "bits": 8}}))
    model.set_dtype(mx.float32)

    monkeypatch.setattr(device, "on_linux_cpu", lambda: path == "cpu")
    async with Runtime.open(folder) as runtime:
        result = await runtime.generate(seeing.message(PROMPTS[0]), **OPTIONS)
    check(result, folder, family, PROMPTS[0], partial(logits_of, model), error=0.1)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
async def test_a_model_with_an_adapter_sees_as_well(tmp_path, family, path):
    """On a CPU it runs mlx-lm's layers, and not the decoder. A new adapter changes no logit."""
    folder = seeing.save(tmp_path / "model", family)
    settings = {"num_layers": 2, "lora_parameters": {"rank": 2, "scale": 1, "dropout": 0}}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    name = "language_model.model.layers.2.self_attn.q_proj.lora_b"
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), {name: mx.zeros((2, 64))})
    async with Runtime.open(folder, adapter=tmp_path) as runtime:
        results = await asyncio.gather(*(runtime.generate(seeing.message(parts), **OPTIONS) for parts in PROMPTS))
    for result, parts in zip(results, PROMPTS, strict=True):
        check(result, folder, family, parts, partial(logits_of, seeing.mlx_vlm_model(family)))
