"""A model's cache and weights in Ollama, from the GGUF metadata and tensors that /api/show gives."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from maskloop.sizing.model.cache import Cache, Dtype, Layer
from maskloop.sizing.model.config import Config, each_layer
from maskloop.sizing.model.weights import Weights

PER_LAYER = (".attention.head_count", ".attention.head_count_kv", ".attention.sliding_window_pattern")
"""These keys may hold arrays, which /api/show leaves empty unless it is asked to be verbose."""

_KEYS = re.compile(r"^(?!.*(vision|visual|audio)).*k_proj\.weight$")
_SLIDING_PERIODS = {"gemma3": 6, "gemma3n": 5, "gptoss": 2, "gpt-oss": 2, "cohere2": 4}
"""Where the metadata has no pattern, the last layer of each run of this many is global, and the others slide."""
_BATCH = 512
"""Ollama's default `num_batch`. A sliding layer keeps a batch beside its window."""

_BITS = {
    **{"F32": 32, "F16": 16, "BF16": 16, "Q8_0": 8.5, "Q6_K": 6.5625, "Q5_1": 6, "Q5_0": 5.5, "Q5_K": 5.5, "Q4_1": 5},
    **{"Q4_0": 4.5, "Q4_K": 4.5, "IQ4_NL": 4.5, "NVFP4": 4.5, "IQ4_XS": 4.25, "MXFP4": 4.25, "Q3_K": 3.4375},
    **{"IQ3_S": 3.4375, "IQ3_XXS": 3.0625, "Q2_K": 2.625, "IQ2_S": 2.5625, "IQ2_XS": 2.3125, "IQ2_XXS": 2.0625},
    **{"IQ1_M": 1.75, "IQ1_S": 1.5625},
    **{"INT4": 4.5, "INT8": 8.5, "MXFP8": 8.25},
}
"""The bits that each weight takes, in ggml's types and MLX's."""
_MIXED = 1.1
"""A file of a type such as Q4_K_M keeps some of its tensors in more bits."""


def settings(info: Mapping[str, Any], tensors: Sequence[Mapping[str, Any]]) -> Config:
    """The language model's own metadata, without the architecture's name before each key."""
    prefix = f"{info.get('general.architecture')}."
    own = {key.removeprefix(prefix): value for key, value in info.items() if key.startswith(prefix)}
    # For a safetensors model Ollama gives no head size, but the keys' projection shows it.
    keys = max((tensor["shape"][0] for tensor in tensors if _KEYS.search(tensor.get("name", ""))), default=0)
    if keys and (heads := Config(own).number("attention.head_count_kv") or Config(own).number("attention.head_count")):
        own = dict.fromkeys(["attention.key_length", "attention.value_length"], keys // heads) | own
    return Config(own | {"model_type": prefix[:-1]})


def cache(model: Config, dtype: Dtype) -> Cache | None:
    """Ollama keeps recurrent state in float32, whatever the type of its cache."""
    count = model.number("block_count")
    attention = [_attention(model, layer, dtype) for layer in each_layer(count)]
    recurrent = sum(
        (layer is None or model.family == "falcon-h1") and not _is_only_feed_forward(model, index)
        for index, layer in enumerate(attention)
    )
    own = attention[: max(count - model.number("attention.shared_kv_layers"), 0)]
    found = Cache(tuple(filter(None, own)), recurrent * 4 * _state(model))
    return found if found.bytes(1) else None


def weights(shown: Mapping[str, Any], info: Mapping[str, Any], details: Mapping[str, Any]) -> Weights | None:
    tensors = [tensor | {"type": tensor["type"].upper()} for tensor in shown.get("tensors") or ()]
    if tensors and all(tensor["type"] in _BITS for tensor in tensors):
        bits = sum(math.prod(map(int, tensor["shape"])) * _BITS[tensor["type"]] for tensor in tensors)
        return Weights(math.ceil(bits / 8), estimated=False)
    level = str(details.get("quantization_level")).upper()
    each = _BITS.get(level) or _BITS.get(level.rpartition("_")[0], 0) * _MIXED
    count = Config(info).number("general.parameter_count")
    return Weights(math.ceil(count * each / 8), estimated=True) if count and each else None


def _attention(model: Config, layer: int, dtype: Dtype) -> Layer | None:
    heads = model.number("attention.head_count", layer)
    declared = model.get("attention.head_count_kv") not in (None, [])
    kv_heads = model.number("attention.head_count_kv", layer) if declared else heads
    if not (heads and kv_heads) or (layer + 1) % (model.number("full_attention_interval") or 1):
        return None
    if model.number("attention.key_length_mla"):  # One latent serves as keys and as values.
        return Layer(dtype.bytes(model.number("attention.kv_lora_rank") + model.number("rope.dimension_count")))
    window = model.number("attention.sliding_window") if _slides(model, layer) else 0
    key, value = (
        (window and model.number(f"attention.{name}_length_swa"))
        or model.number(f"attention.{name}_length")
        or model.number("embedding_length") // heads
        for name in ("key", "value")
    )
    return Layer(dtype.bytes(kv_heads * (key + value)), window + _BATCH if window else None)


def _slides(model: Config, layer: int) -> bool:
    if pattern := model.items("attention.sliding_window_pattern"):
        return bool(pattern[layer % len(pattern)])
    period = model.number("attention.sliding_window_pattern") or _SLIDING_PERIODS.get(model.family, 1)
    return (layer + 1) % period != 0


def _is_only_feed_forward(model: Config, layer: int) -> bool:
    return model.family.startswith("nemotron_h") and model.number("feed_forward_length", layer) > 0


def _state(model: Config) -> int:
    """The elements of one recurrent layer."""
    if kernel := model.number("shortconv.l_cache"):
        return (kernel - 1) * model.number("embedding_length")
    inner, state = model.number("ssm.inner_size"), model.number("ssm.state_size")
    past = max(model.number("ssm.conv_kernel") - 1, 0)
    return past * (inner + 2 * model.number("ssm.group_count") * state) + state * inner
