"""The bytes that a model's weights take once loaded: from its files' headers, or else estimated from its config."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from maskloop import limits
from maskloop.sizing.config import Config
from maskloop.sizing.layers import Kind, kinds, mixers

FILES = "model*.safetensors"

_NOT_LOADED = re.compile(r"(^|\.)(vision\w*|visual|audio\w*|embed_(vision|audio)|multi_modal_projector|mtp)\.")
_FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 2}
"""mlx-lm widens 8-bit floats as it loads them."""
_UNGATED = {"gpt2", "gpt_bigcode", "gpt_neox", "gptj", "phi", "starcoder2", "nemotron", "nemotron_h", "nanochat"}
_UNGATED |= {"apertus", "rwkv7"}
_TIED = ("gemma", "gpt2", "gpt_bigcode", "cohere", "lfm2", "mamba", "starcoder2", "recurrent_gemma", "openelm")
"""Unless their configs say otherwise, these use their embedding as their output head."""

Form = Literal["stored", "packed", "float32", "float16"]
"""How a device holds weights. The CPU kernel packs matrices, as `maskloop.engine.cpu` describes."""


@dataclass(frozen=True)
class Weights:
    bytes: int
    estimated: bool


@dataclass(frozen=True)
class _Tensor:
    elements: int
    bytes: float
    """Of one element as it is stored, with its share of the scales."""
    dense: bool
    """It is a linear layer's or an embedding's matrix, and not an expert's."""
    bfloat16: bool
    scale_bytes: float = 0
    """That share, if the scales are 16-bit floats."""

    def loaded(self, form: Form) -> float:
        quantised = self.bytes < 2
        if form == "packed" and self.dense and (quantised or self.bfloat16):
            return 2 * self.elements
        if form == "stored" or (quantised and form == "float16"):
            return self.elements * self.bytes
        return self.elements * (self.bytes + self.scale_bytes if quantised else 2 if form == "float16" else 4)


def weigh(folder: Path, config: Config, form: Form) -> Weights | None:
    """Every expert counts, since any token may need it. None if nothing says."""
    try:
        tensors = list(_stored(folder, config))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        tensors = []  # Files that can't be read are the loader's to report.
    total = sum(tensor.loaded(form) for tensor in tensors or _estimated(config))
    return Weights(math.ceil(total), estimated=not tensors) if total else None


def parameters(config: Config) -> tuple[int, int]:
    """Those in dense matrices, and those in routed experts."""
    width, vocabulary, layers = config.number("width"), config.number("vocab_size"), mixers(config)
    dense = sum(mixer.parameters for layer in layers for mixer in layer)
    if not dense:
        return 0, 0
    tied = config.get("tie_word_embeddings")
    dense += vocabulary * width * (1 if tied or (tied is None and config.family.startswith(_TIED)) else 2)
    dense += len(layers) * config.number("hidden_size_per_layer_input") * (vocabulary + 3 * width)
    matrices = 2 if config.family in _UNGATED else 3
    inner = [_inner_widths(config, kind, layer) for layer, kind in enumerate(kinds(config))]
    own, routed = (matrices * width * sum(widths) for widths in zip(*inner, strict=True))
    return dense + own, routed


def _inner_widths(config: Config, kind: Kind, layer: int) -> tuple[int, int]:
    """Of the layer's own feed-forward, and of all its routed experts together."""
    inner = config.number("inner", layer) or 4 * config.number("width")
    if config.family in ("mamba", "mamba2") or (config.family == "nemotron_h" and kind not in ("mlp", "moe")):
        return 0, 0
    if config.family in ("qwen", "recurrent_gemma"):
        inner //= 2
    if config.get("block_auto_adjust_ff_dim"):
        inner = 2 * inner // 3
    if config.get("use_double_wide_mlp") and layer >= config.number("layers") - config.number("num_kv_shared_layers"):
        inner *= 2
    experts = config.number("experts", layer)
    first = config.number("first_k_dense_replace") or config.number("num_dense_layers")
    period = config.number("expert_layer_period") or config.number("interleave_moe_layer_step") or 1
    if experts < 2 or kind == "mlp" or layer < first or (layer + 1) % period:
        return config.number("intermediate_size_mlp") or config.number("shared_intermediate_size") or inner, 0
    each = config.number("expert_inner", layer) or inner
    shared = next(filter(None, map(config.number, _SHARED_WIDTHS)), 0)
    shared = shared or each * next(filter(None, map(config.number, _SHARED_COUNTS)), 0)
    return shared or (inner if config.family in ("gemma4", "llama4_text") else 0), each * experts


_SHARED_WIDTHS = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size")
_SHARED_COUNTS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")


def _estimated(config: Config) -> Iterator[_Tensor]:
    dense, routed = parameters(config)
    stored, scheme = config.dtype, _scheme(config)
    plain = 4 if stored == "float32" else 2
    bits = 4 if scheme.get("quant_method") == "mxfp4" else scheme.number("bits")
    scale_bits = 32 if scheme.get("mode") in (None, "affine") and not scheme.get("quant_method") else 8
    quantised = (bits + scale_bits / (scheme.number("group_size") or 32)) / 8 if bits else plain
    experts_alone = scheme.get("quant_method") == "mxfp4" and not config.get("quantization")
    scales = quantised - bits / 8 if bits and scale_bits > 8 else 0
    yield _Tensor(dense, plain if experts_alone else quantised, True, stored == "bfloat16", scales)
    yield _Tensor(routed, quantised, False, stored == "bfloat16", scales)


def _scheme(config: Config) -> Config:
    scheme = config.get("quantization") or config.get("quantization_config")
    return Config(scheme if isinstance(scheme, Mapping) else {})


def _stored(folder: Path, config: Config) -> Iterator[_Tensor]:
    """Nothing, while a download has yet to bring some of the shards."""
    paths = sorted(folder.glob(FILES))
    if any((shards := re.search(r"-of-(\d+)", path.name)) and int(shards[1]) > len(paths) for path in paths):
        return
    tensors = {name: entry for path in paths for name, entry in _header(path).items() if name != "__metadata__"}
    group = _scheme(config).number("group_size") or 64
    for name, entry in tensors.items():
        stem, _, leaf = name.rpartition(".")
        if _NOT_LOADED.search(name) or (leaf in ("scales", "biases") and f"{stem}.weight" in tensors):
            continue
        dense, elements = len(entry["shape"]) == 2 and ".experts." not in name, math.prod(entry["shape"])
        if entry["dtype"] in _FLOAT_BYTES:
            yield _Tensor(elements, _FLOAT_BYTES[entry["dtype"]], dense, entry["dtype"] in ("BF16", "F8_E4M3"))
        elif leaf == "weight" and f"{stem}.scales" in tensors:
            parts = [tensors[key] for part in ("weight", "scales", "biases") if (key := f"{stem}.{part}") in tensors]
            elements = max(math.prod(parts[1]["shape"]) * group, 1)
            scales = sum(_size(part) for part in parts if part["dtype"] in ("F16", "BF16"))
            yield _Tensor(elements, sum(map(_size, parts)) / elements, dense, False, scales / elements)
        else:
            yield _Tensor(_size(entry), 1, dense=False, bfloat16=False)


def _size(entry: Mapping[str, Any]) -> int:
    start, end = entry["data_offsets"]
    return int(end - start)


def _header(path: Path) -> Any:
    """A safetensors file begins with the length of a JSON table of its tensors."""
    with path.open("rb") as file:
        return json.loads(file.read(min(int.from_bytes(file.read(8), "little"), limits.CONFIG_BYTES)))
