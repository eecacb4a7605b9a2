"""The bytes that a model's weights take once loaded: from its files' headers, or else estimated from its config."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from maskloop import limits
from maskloop.images.vision import why_blind
from maskloop.sizing.model.cache import LayerKind, kinds, mixers
from maskloop.sizing.model.config import Config
from maskloop.sizing.model.quantising import bits_for

FILES = "model*.safetensors"

_NOT_LOADED = re.compile(
    r"(^|\.)(vision\w*|visual|audio\w*|embed_(vision|audio)|multi_modal_projector|connector|mtp)\."
)
_TOWER = re.compile(r"(^|\.)(vision_\w+|visual|connector)\.")
_EXPERTS = re.compile(r"\.(experts|switch_\w+)\.|moe\.(input|output)_linear\.")
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}

Form = Literal["stored", "packed", "float32", "float16"]
"""How a device holds weights. The CPU kernel packs matrices as they are. If it doesn't run their quantisation, it
widens them to bfloat16, but leaves a mixture's experts to MLX. All other floats there are float32."""

_UNGATED = {"gpt2", "gpt_bigcode", "gpt_neox", "gptj", "phi", "starcoder2", "nemotron", "nemotron_h", "nanochat"}
_UNGATED |= {"apertus", "falcon", "rwkv7"}
"""These families' feed-forward layers have two matrices, not three."""
_TIED = ("gemma", "gpt2", "gpt_bigcode", "cohere", "lfm2", "mamba", "starcoder2", "recurrent_gemma", "openelm")
"""Unless their configs say otherwise, these families use their embedding as their output head."""
_SHARED_WIDTHS = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size")
_SHARED_COUNTS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")


@dataclass(frozen=True)
class Weights:
    bytes: int
    estimated: bool
    dtype: str | None = None
    """The type of most of the model's floats."""


@dataclass(frozen=True)
class _Tensor:
    elements: float
    kind: Literal["dense", "experts", "other"]
    """A dense one is a linear layer's or an embedding's matrix."""
    dtype: str | None
    """This is None for a quantised tensor."""
    quantised_bytes: float = 0
    float_scales: float = 0
    native: bool = False
    """Whether the CPU kernel runs its quantisation as it is stored."""
    narrowed: int | None = None
    """The bits that `quantize` gives it, if it has more."""

    def loaded(self, form: Form) -> float:
        is_packed = form == "packed" and self.kind != "other" and (self.kind == "dense" or self.dtype or self.native)
        is_widened = is_packed and not (self.dtype or self.native)
        wide = form in ("packed", "float32") or (form == "stored" and self.dtype == "float32")
        bits = self.narrowed
        if bits and (self.dtype or is_widened or self.quantised_bytes > self.elements * (bits + 0.5) / 8):
            if is_packed:
                return self.elements * (bits / 8 + 2 / limits.KERNEL_CHUNK)
            if form != "packed":
                return self.elements * (bits / 8 + 2 * (4 if wide else 2) / limits.MLX_GROUPS[bits])
        if is_packed:
            return 2 * self.elements if is_widened else replace(self, narrowed=None).loaded("stored")
        return self.quantised_bytes + (self.elements if self.dtype else self.float_scales) * (4 if wide else 2)


@dataclass(frozen=True)
class _Scheme:
    """A quantisation, as mlx-lm holds it. mlx-lm widens the others, such as most 8-bit floats."""

    bits: float = 0
    group: float = 32
    affine: bool = False
    """A group has a float for its scale and one for its bias, rather than one byte."""
    covers: tuple[str, ...] = ("layers", "experts")

    def is_native(self, bits: float) -> bool:
        return self.affine and bits in limits.KERNEL_BITS and self.group in limits.KERNEL_GROUPS

    @classmethod
    def of(cls, config: Config) -> "_Scheme":
        own, theirs = config.get("quantization"), config.get("quantization_config")
        given = next((scheme for scheme in (own, theirs) if isinstance(scheme, Mapping)), {})
        bits, group = (_positive(given.get(key)) for key in ("bits", "group_size"))
        match given.get("quant_method"):
            case None if bits:
                is_affine = given.get("mode") in (None, "affine")
                return cls(bits, group or 64, is_affine, ("embeddings", "layers", "experts"))
            case "mxfp4":
                return cls(4, covers=("experts",))
            case "mxfp8":
                return cls(8)
            case "fp8" if given.get("scale_fmt") == "ue8m0" and given.get("weight_block_size") == [32, 32]:
                return cls(8)
            case "compressed-tensors" | "modelopt":
                return cls(4, affine=given.get("format") == "pack-quantized")
            case "bitnet":
                return cls(2, math.inf)
        return cls(bits, group or (math.inf if "group_size" in given else 128), affine=True)


def weigh(folder: Path, config: Config, form: Form, quantize: int | None = None) -> Weights | None:
    """The weights' size once loaded, or None if neither the files nor the config give it."""
    scheme = _Scheme.of(config)
    try:
        headers = _headers(folder)
        tensors = list(_stored({n: e for n, e in headers.items() if not _NOT_LOADED.search(n)}, scheme, quantize))
        if not why_blind(folder):  # `quantize` leaves a vision tower as it is.
            tensors += _stored({name: entry for name, entry in headers.items() if _TOWER.search(name)}, scheme, None)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        tensors = []  # Files that can't be read are the loader's to report.
    floats = Counter[str]()
    for tensor in tensors:
        floats.update({tensor.dtype: int(tensor.elements)} if tensor.dtype else {})
    total = sum(tensor.loaded(form) for tensor in tensors or _estimated(config, scheme, quantize))
    return Weights(math.ceil(total), not tensors, max(floats, key=floats.__getitem__, default=None)) if total else None


def leaves_experts_to_mlx(config: Config) -> bool:
    """Whether it is a mixture in a quantisation that the CPU kernel doesn't run."""
    scheme = _Scheme.of(config)
    return bool(config.number("experts") and scheme.bits and not scheme.is_native(scheme.bits))


def _estimated(config: Config, scheme: _Scheme, quantize: int | None) -> Iterator[_Tensor]:
    width = config.number("width")
    for part, count in parameters(config).items():
        tensor = _Tensor(count, "experts" if part == "experts" else "dense", config.dtype)
        groups, size = count / scheme.group, count * scheme.bits / 8
        if scheme.bits and part in scheme.covers:
            own = (size, 2 * groups, scheme.is_native(scheme.bits)) if scheme.affine else (size + groups, 0, False)
            tensor = _Tensor(count, tensor.kind, None, *own)
        yield replace(tensor, narrowed=bits_for(part, width, width, quantize))


def _stored(tensors: Mapping[str, Any], scheme: _Scheme, quantize: int | None) -> Iterator[_Tensor]:
    for name, entry in tensors.items():
        stem, _, leaf = name.rpartition(".")
        if leaf in ("scales", "biases") and f"{stem}.weight" in tensors:
            continue
        tensor = _tensor(name, entry, tensors.get(f"{stem}.scales") if leaf == "weight" else None, scheme)
        if tensor.kind != "other" and tensor.elements:
            inputs = round(tensor.elements / (math.prod(entry["shape"][:-1]) or 1))
            tensor = replace(tensor, narrowed=bits_for(stem, entry["shape"][-2], inputs, quantize))
        yield tensor


def _tensor(name: str, entry: Mapping[str, Any], scales: Mapping[str, Any] | None, scheme: _Scheme) -> _Tensor:
    start, end = map(_count, entry["data_offsets"])
    size, axes = _count(end - start), len(entry["shape"])
    is_expert = axes > 1 and _EXPERTS.search(name) and not name.endswith("bias")
    kind: Any = "experts" if is_expert else "dense" if axes == 2 else "other"
    if entry["dtype"] in _FLOATS:
        return _Tensor(_elements(entry), kind, _FLOATS[entry["dtype"]])
    if entry["dtype"].startswith("F8") and not scheme.bits:
        return _Tensor(_elements(entry), kind, "bfloat16")
    if scales:  # This is MLX's own quantisation, whose layers may differ in their bits.
        groups, floats = _elements(scales), scales["dtype"] in _FLOATS
        elements = groups * scheme.group if scheme.group < math.inf else size * 2
        native = floats and scheme.is_native(8 * size / (elements or 1))
        return _Tensor(elements, kind, None, size + groups * (not floats), 2 * groups * floats, native)
    is_matrix = name.rpartition(".")[2] in ("weight", "qweight", "weight_packed")
    elements = size * 8 / (scheme.bits or 8)
    return _Tensor(elements, kind if is_matrix else "other", None, size, native=scheme.is_native(scheme.bits))


def _headers(folder: Path) -> dict[str, Any]:
    """Each tensor's entry in its file's header. There are none while a download has yet to bring some shards."""
    paths = sorted(folder.glob(FILES))
    names, index = {path.name for path in paths}, folder / "model.safetensors.index.json"
    listed = set(json.loads(index.read_bytes())["weight_map"].values()) if index.is_file() else set()
    counts = [int(shards[1]) for name in names if (shards := re.search(r"-of-(\d+)", name))]
    if (listed & names and listed - names) or max(counts, default=0) > len(counts):
        return {}
    return {name: entry for path in paths for name, entry in _header(path).items() if name != "__metadata__"}


def _header(path: Path) -> Any:
    """A safetensors file begins with the length of a JSON table of its tensors."""
    with path.open("rb") as file:
        return json.loads(file.read(min(int.from_bytes(file.read(8), "little"), limits.CONFIG_BYTES)))


def _elements(entry: Mapping[str, Any]) -> int:
    return _count(math.prod(map(_count, entry["shape"])))


def _count(value: object) -> int:
    if not isinstance(value, int) or not 0 <= value < 2**64:
        raise ValueError(f"{value!r:.40} is not a count")
    return value


def _positive(value: object) -> float:
    return value if isinstance(value, int | float) and 1 <= value < 2**32 else 0


def parameters(config: Config) -> dict[str, int]:
    """How many parameters each part of a model has, from its config alone. Norms and biases are too few to count. The
    embeddings include the output head, and every routed expert counts, since any token may need it."""
    width, vocabulary, layers = config.number("width"), config.number("vocab_size"), mixers(config)
    dense = sum(mixer.parameters for layer in layers for mixer in layer)
    if not dense:
        return {}
    tied = config.get("tie_word_embeddings")
    embeddings = vocabulary * width * (1 if tied or (tied is None and config.family.startswith(_TIED)) else 2)
    dense += len(layers) * config.number("hidden_size_per_layer_input") * (vocabulary + 3 * width)
    matrices = 2 if config.family in _UNGATED else 3
    inner = [_inner_widths(config, kind, layer) for layer, kind in enumerate(kinds(config))]
    own, routed = (matrices * width * sum(widths) for widths in zip(*inner, strict=True))
    return {"embeddings": embeddings, "layers": dense + own, "experts": routed}


def _inner_widths(config: Config, kind: LayerKind, layer: int) -> tuple[int, int]:
    """The inner width of the layer's own feed-forward, and that of all its routed experts together."""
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
