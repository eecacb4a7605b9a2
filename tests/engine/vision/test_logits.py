"""A request with images gets the logits that the families' own implementations give."""

import asyncio
import math

import mlx.core as mx
import numpy as np
import pytest

from maskloop import Runtime, limits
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


def check(result, folder, family, parts, oracle):
    prompt, arrays = seeing.inputs(folder, family, parts)
    assert result.usage.prompt_tokens == len(prompt)
    assert len(result.logprobs) == OPTIONS["max_tokens"]
    logits = oracle(prompt + [entry.token for entry in result.logprobs[:-1]], arrays)[len(prompt) - 1 :, : tiny.EOS]
    expected = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    for entry, row in zip(result.logprobs, expected, strict=True):
        ours = [each.logprob for each in entry.top]
        np.testing.assert_allclose(ours, row[[each.token for each in entry.top]], atol=5e-3)


@pytest.mark.parametrize("family", seeing.FAMILIES)
async def test_logits_are_mlx_vlms_alone_and_in_a_batch_with_text(tmp_path, family, path):
    folder = seeing.save(tmp_path, family)

    def oracle(tokens, arrays):
        arrays = {"pixel_values": None} | {name: mx.array(array) for name, array in arrays.items()}
        return np.array(seeing.mlx_vlm_model(family)(mx.array([tokens]), **arrays).logits[0])

    async with Runtime.open(folder) as runtime:
        alone = [await runtime.generate(seeing.message(parts), **OPTIONS) for parts in PROMPTS[:2]]
        # The text rows go on for long enough to share passes with the images' chunks, and with their answers.
        beside = [runtime.generate("x" * n, cache_salt=str(n), **OPTIONS | {"max_tokens": 150}) for n in (3, 40)]
        calls = (runtime.generate(seeing.message(parts), cache_salt="new", **OPTIONS) for parts in PROMPTS * 2)
        together = (await asyncio.gather(*beside, *calls))[2:]
    for result, parts in zip(alone + together, PROMPTS[:2] + PROMPTS * 2, strict=True):
        check(result, folder, family, parts, oracle)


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
