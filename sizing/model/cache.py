"""The bytes that one sequence's cache holds as it grows, worked out from the model's config.

A layer's cache belongs to its mixer: its attention or its recurrence. This module follows what mlx-lm runs, which is
not always what a config says: Mistral, Gemma 2 and Phi-3 declare a sliding window, yet keep every token. An unknown
architecture is taken to keep every token in every attention layer.
"""

import bisect
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from maskloop import limits
from maskloop.errors import ArgumentError
from maskloop.sizing.model.config import Config, each_layer

_FLOAT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_QUANTISED_BYTES = {"q8_0": 34 / 32, "q4_0": 18 / 32, "int8": 68 / 64, "int4": 36 / 64}
"""Ollama keeps a 16-bit scale for each 32 elements. mlx-lm keeps a scale and a bias for each 64."""
_SPELLINGS = {"f32": "float32", "fp32": "float32", "bf16": "bfloat16", "f16": "float16", "fp16": "float16"}

_MOST_TOKENS = 2**40

LayerKind = Literal["full", "sliding", "chunked", "recurrent", "parallel", "mlp", "moe"]

_KINDS: dict[str, LayerKind] = {
    **dict.fromkeys(["sliding_attention", "L"], "sliding"),
    **dict.fromkeys(["linear_attention", "mamba", "conv", "recurrent", "M"], "recurrent"),
    **dict.fromkeys(["mlp", "-"], "mlp"),
    **dict.fromkeys(["moe", "E"], "moe"),
}

_SLIDE_BY_PATTERN = {"gemma3", "cohere2", "exaone4"}
"""mlx-lm ignores the `layer_types` of these families."""
_SLIDE = _SLIDE_BY_PATTERN | {
    *("afmoe", "exaone_moe", "gemma3n", "gemma4", "gpt_oss", "laguna", "llama", "mellum", "ministral3"),
    *("muse_glimmer", "olmo3", "recurrent_gemma", "step3p5", "mimo_v2_flash"),
}
_EXPAND_LATENTS = {"deepseek_v2", "minicpm3", "youtu_llm"}
"""mlx-lm caches whole keys and values for these families, not the latent that they are made from."""

DECODER_FAMILIES = {
    *("llama", "smollm3", "mixtral", "qwen2", "qwen3", "qwen3_moe"),
    *("granite", "granitemoe", "granitemoehybrid", "gemma3", "phi", "phi3"),
}
"""The CPU decoder runs these, unless they have recurrent layers, shared experts or one of these rotary embeddings."""
_OTHER_ROPES = ("dynamic", "proportional")


@dataclass(frozen=True)
class Dtype:
    name: str

    @classmethod
    def named(cls, name: str) -> "Dtype":
        known = _SPELLINGS.get(str(name).lower(), str(name).lower())
        if known not in (names := _FLOAT_BYTES | _QUANTISED_BYTES):
            raise ArgumentError(f"dtype must be one of {', '.join(names)}, not {name!r:.40}")
        return cls(known)

    @property
    def float_bytes(self) -> int:
        """The bytes in each value that the model computes. Beside a quantised cache those values have 16 bits."""
        return _FLOAT_BYTES.get(self.name, 2)

    def bytes(self, elements: int) -> int:
        return math.ceil(elements * _QUANTISED_BYTES.get(self.name, self.float_bytes))


@dataclass(frozen=True)
class Layer:
    """A layer that keeps keys and values: for every token, or for the last `window`."""

    bytes_per_token: int
    window: int | None = None


@dataclass(frozen=True)
class Cache:
    """The size of one sequence's cache. `bytes`, `fit` and `bytes_per_token` are public."""

    layers: tuple[Layer, ...]
    state_bytes: int = 0
    """What recurrent layers hold, however long the sequence."""
    block: int = limits.CACHE_BLOCK

    @property
    def bytes_per_token(self) -> int:
        """What each token costs while no sliding window is full."""
        return self.growth(0)

    @property
    def keeps_all(self) -> bool:
        """Whether every layer keeps every token."""
        return not self.state_bytes and all(window is None for window, _ in self._by_window)

    def growth(self, tokens: float) -> int:
        """What one more token costs after this many."""
        return sum(cost for window, cost in self._by_window if window is None or window > tokens)

    def bytes(self, tokens: int, chunk: int = 1) -> int:
        """The size at `tokens`. A sliding layer keeps the last pass's `chunk` of them beside its window."""
        return self.state_bytes + sum(cost * self.slots(tokens, window, chunk) for window, cost in self._by_window)

    def slots(self, tokens: int, window: int | None = None, chunk: int = 1) -> int:
        """The tokens that a layer has room for."""
        whole = -(-tokens // self.block) * self.block
        return whole if window is None else min(whole, window + chunk - 1)

    def fit(self, budget: int) -> float:
        """The most tokens that `budget` bytes hold. Infinite if the cache stops growing within it."""
        tokens = bisect.bisect(range(1, _MOST_TOKENS + 1), budget, key=self.bytes)
        return math.inf if tokens == _MOST_TOKENS else tokens

    @cached_property
    def _by_window(self) -> list[tuple[int | None, int]]:
        costs = Counter[int | None]()
        for layer in self.layers:
            costs[layer.window] += layer.bytes_per_token
        return list(costs.items())


@dataclass(frozen=True)
class Mixer:
    """One layer's attention or recurrence. Its sizes count elements, not bytes."""

    parameters: int = 0
    per_token: int = 0
    window: int | None = None
    state: int = 0
    float32_state: int = 0
    kv_heads: int = 0


def cache_for(config: Mapping[str, Any] | Config, dtype: str = "bfloat16") -> Cache | None:
    """The cache of the model with this config.json, when it runs in `dtype`. None if its dimensions are unknown."""
    element = Dtype.named(dtype)
    found = [mixer for layer in mixers(config if isinstance(config, Config) else Config(config)) for mixer in layer]
    if not any(mixer.per_token or mixer.state for mixer in found):
        return None
    # mlx-lm can't quantise a sliding cache.
    unquantised = Dtype("float16") if element.name.startswith("int") else element
    keeping = [mixer for mixer in found if mixer.per_token]
    layers = (Layer((unquantised if each.window else element).bytes(each.per_token), each.window) for each in keeping)
    return Cache(tuple(layers), sum(mixer.state * element.float_bytes + mixer.float32_state * 4 for mixer in found))


def decoder_cache(config: Config) -> Cache | None:
    """The cache that the CPU decoder keeps. None for a model that it doesn't run, whose cache there is float32."""
    found = [mixer for layer in mixers(config) for mixer in layer]
    if config.family not in DECODER_FAMILIES or not found or not all(mixer.kv_heads for mixer in found):
        return None
    rope = scaling if isinstance(scaling := config.get("rope_scaling"), Mapping) else {}
    shares_experts = config.family == "granitemoehybrid" and config.number("experts")
    if shares_experts or (rope.get("type") or rope.get("rope_type")) in _OTHER_ROPES:
        return None
    return paged_cache((each.kv_heads, each.per_token // (2 * each.kv_heads), each.window) for each in found)


def paged_cache(layers: Iterable[tuple[int, int, int | None]]) -> Cache:
    """From each layer's key heads, head size and window. A key or a value has a scale, and all are of 16 bits. Beyond
    its window a layer keeps a margin, and the rest of its first and last pages."""
    page, beyond = limits.KERNEL_CHUNK, limits.WINDOW_MARGIN + 2 * limits.KERNEL_CHUNK
    paged = (Layer(heads * 2 * 2 * (size + 1), window and window + beyond) for heads, size, window in layers)
    return Cache(tuple(paged), 0, -(-limits.CACHE_BLOCK // page) * page)


def mixers(config: Config) -> list[list[Mixer]]:
    return [list(_mixers(config, kind, layer)) for layer, kind in enumerate(kinds(config))]


def kinds(config: Config) -> list[LayerKind]:
    named = config.items("hybrid_override_pattern", "layers_block_type", "layer_types", "block_types", "_block_types")
    layers = each_layer(config.number("layers") or len(named))
    if config.family in _SLIDE_BY_PATTERN:
        named = config.items("sliding_window_pattern")
    return [_kind(config, layer, str(named[layer % len(named)]) if named else None) for layer in layers]


def _kind(config: Config, layer: int, name: str | None) -> LayerKind:
    def ends(period: str) -> bool:
        return (layer + 1) % (config.number(period) or 1) == 0

    if config.family == "falcon_h1":
        return "parallel"
    if config.family in ("mamba", "mamba2", "rwkv7"):
        return "recurrent"
    if config.family == "llama4_text" and config.nested and config.number("attention_chunk_size") and (layer + 1) % 4:
        return "chunked"
    if name is not None:
        return _KINDS.get(name, "sliding" if config.family == "recurrent_gemma" else "full")
    if config.items("full_attn_idxs"):
        return "full" if layer in config.items("full_attn_idxs") else "recurrent"
    if isinstance(linear := config.get("linear_attn_config"), Mapping):
        return "recurrent" if layer + 1 in Config(linear).items("kda_layers") else "full"
    if period := config.number("attn_layer_period"):
        return "full" if layer % period == config.number("attn_layer_offset") else "recurrent"
    if not ends("full_attention_interval"):
        return "recurrent"
    if config.family in _SLIDE and (config.number("hybrid_layer_pattern", layer) or not ends("sliding_window_pattern")):
        return "sliding"
    return "full"


def _mixers(config: Config, kind: LayerKind, layer: int) -> Iterator[Mixer]:
    if kind in ("recurrent", "parallel"):
        yield _recurrence(config) or _attention(config, "full", layer)
    if kind in ("full", "sliding", "chunked", "parallel"):
        mixer = _latent(config) if config.number("kv_lora_rank") else _attention(config, kind, layer)
        if layer >= config.number("layers") - config.number("num_kv_shared_layers") > 0:
            mixer = replace(mixer, per_token=0)
        yield from [mixer] * (2 if config.family.startswith("longcat") else 1)
        # A model that loops over its layers keeps a cache for each turn.
        loops = min(config.number("num_loops") or config.number("loop_num"), limits.MODEL_LOOPS)
        yield from [replace(mixer, parameters=0)] * (loops - 1)


def _attention(config: Config, kind: LayerKind, layer: int) -> Mixer:
    width, heads = config.number("width"), config.number("heads", layer)
    if not heads:
        return Mixer()
    one_head = config.get("multi_query") is True and not config.get("new_decoder_architecture")
    one_head = one_head or config.family == "recurrent_gemma"
    kv_heads = 1 if one_head else config.number("kv_heads", layer) or heads
    size = config.number("head_size") or width // heads
    value_size = config.number("v_head_dim") or size
    window = None
    if kind == "full" and config.number("global_head_dim"):
        size = value_size = config.number("global_head_dim")
        kv_heads = (config.get("attention_k_eq_v") and config.number("num_global_key_value_heads")) or kv_heads
    elif kind == "sliding" and config.family in _SLIDE:
        kv_heads = config.number("swa_num_key_value_heads") or kv_heads
        window = config.number("sliding") or None
    elif kind == "chunked":
        window = config.number("attention_chunk_size") + limits.CACHE_BLOCK
    per_token = kv_heads * (size + value_size)
    return Mixer(width * (heads * (size + value_size) + per_token), per_token, window, kv_heads=kv_heads)


def _latent(config: Config) -> Mixer:
    """Multi-head latent attention. A sparse one keeps an indexer's keys too, which mlx-lm stores twice."""
    width, heads, rank = config.number("width"), config.number("heads"), config.number("kv_lora_rank")
    plain, turned, value = (config.number(f"{name}_head_dim") for name in ("qk_nope", "qk_rope", "v"))
    value = value or width // (heads or 1)
    query_rank, queries = config.number("q_lora_rank"), heads * (plain + turned)
    parameters = query_rank * (width + queries) if query_rank else width * queries
    parameters += width * (rank + turned) + rank * heads * (plain + value) + heads * value * width
    if config.family in _EXPAND_LATENTS:
        return Mixer(parameters, queries + heads * value)
    return Mixer(parameters, rank + turned + 2 * config.number("index_head_dim"))


def _recurrence(config: Config) -> Mixer | None:
    """Most recurrent layers keep a short convolution's last inputs, and a matrix of state for each head."""
    width, past, state = config.number("width"), max(config.number("conv") - 1, 0), config.number("state")
    if heads := config.number("linear_num_value_heads"):  # The gated delta rule.
        key_size, values = config.number("linear_key_head_dim"), heads * config.number("linear_value_head_dim")
        mixed = 2 * config.number("linear_num_key_heads") * key_size + values
        return Mixer(width * (mixed + 2 * values), state=past * mixed, float32_state=values * key_size)
    if isinstance(settings := config.get("linear_attn_config"), Mapping):  # Kimi's form of the gated delta rule.
        linear = Config(settings)
        size, past = linear.number("head_size"), max(linear.number("short_conv_kernel_size") or 4, 1) - 1
        inner = linear.number("heads") * size
        return Mixer(4 * width * inner, state=3 * past * inner, float32_state=inner * size)
    if config.family == "rwkv7":
        return Mixer(4 * width * width, state=width * (config.number("head_size") + 2))
    if config.family in ("mamba", "jamba"):
        inner = config.number("mamba_expand") * width or config.number("inner") or 2 * width
        return Mixer(3 * width * inner + inner * (width // 8 + 3 * state), state=inner * (past + state))
    if state:  # Mamba 2.
        heads = config.number("mamba_n_heads") or config.number("mamba_num_heads") or config.number("num_heads")
        size = config.number("mamba_d_head") or config.number("mamba_head_dim") or config.number("head_size")
        inner = config.number("mamba_d_ssm") or heads * size
        mixed = inner + 2 * state * (config.number("mamba_n_groups") or config.number("n_groups") or 1)
        return Mixer(width * (mixed + 2 * inner + heads), state=past * mixed, float32_state=inner * state)
    if config.family == "recurrent_gemma":
        return Mixer(3 * width * width, state=width * (past + 1))
    return Mixer(4 * width * width, state=past * width) if past else None
