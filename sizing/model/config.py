"""A model's config.json, read as mlx-lm reads it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from maskloop import limits
from maskloop.errors import ModelError

_NESTS = ("text_config", "language_config", "llm_config", "attn_config", "ffn_config")

_SPELLINGS = {
    "layers": "num_hidden_layers n_layer n_layers num_layers num_transformer_layers",
    "width": "hidden_size n_embd d_model model_dim hidden_dim",
    "heads": "num_attention_heads n_head n_heads num_heads num_query_heads",
    "kv_heads": "num_key_value_heads n_kv_heads num_kv_heads kv_n_heads num_attention_groups multi_query_group_num",
    "head_size": "head_dim hidden_size_per_head kv_channels",
    "inner": "intermediate_size block_ff_dim ffn_hidden_size n_inner",
    "experts": "num_local_experts num_experts n_routed_experts moe_num_experts",
    "expert_inner": "moe_intermediate_size expert_ffn_hidden_size",
    "window": "max_position_embeddings n_positions max_seq_len seq_length max_sequence_length max_context_length "
    "model_max_length",
    "sliding": "sliding_window sliding_window_size attention_window_size window_size",
    "state": "mamba_d_state ssm_state_size state_size d_state",
    "conv": "mamba_d_conv conv_kernel d_conv linear_conv_kernel_dim conv_L_cache conv1d_width",
}

_FAMILIES = {
    "mistral": "llama",
    "falcon_mamba": "mamba",
    "gemma3_text": "gemma3",
    "gemma3n_text": "gemma3n",
    **dict.fromkeys(["gemma4_text", "gemma4_unified_text"], "gemma4"),
    **dict.fromkeys(["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"], "qwen3_next"),
    **dict.fromkeys(["qwen2_5_vl", "qwen2_5_vl_text"], "qwen2"),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_text"], "qwen3"),
    **dict.fromkeys(["qwen3_vl_moe", "qwen3_vl_moe_text"], "qwen3_moe"),
    **dict.fromkeys(["idefics3", "smolvlm"], "llama"),
    "muse_glimmer_text": "muse_glimmer",
}

_GEMMA = {"head_size": 256, "sliding": 512, "vocab_size": 262_144}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma3": _GEMMA | {"heads": 8, "kv_heads": 4, "sliding_window_pattern": 6, "window": 131_072},
    "gemma4": _GEMMA | {"heads": 8, "kv_heads": 1, "sliding_window_pattern": 5, "global_head_dim": 512},
    "cohere2": {"sliding": 4096, "sliding_window_pattern": 4},
    "olmo3": {"sliding_window_pattern": 4},
    "gpt_oss": {"head_size": 64, "sliding": 128, "sliding_window_pattern": 2},
    "qwen3_next": {"full_attention_interval": 4},
    "deepseek_v32": {"index_head_dim": 128},
    "gpt_bigcode": {"multi_query": True},
}
"""The settings that each family's published configs leave out."""
_LLAMA = {"layers": 32, "width": 4096, "heads": 32, "inner": 11_008, "vocab_size": 32_000}
"""The settings that vision models' configs leave out for the Llama inside them."""


class Config:
    """The language model's settings, under one name for each of those that have several spellings. Unless it is
    `strict`, a bad number reads as unset: whether a model can load is for mlx-lm to say."""

    def __init__(self, settings: Mapping[str, Any], *, strict: bool = True) -> None:
        self._strict = strict
        if not isinstance(settings, Mapping):
            raise ModelError(f"a model's config must be a JSON object, not {settings!r:.40}")
        self._settings = _set(settings)
        for nest in _NESTS:
            if isinstance(inner := self._settings.get(nest), Mapping):
                self._settings |= _set(inner)
        self.nested = any(nest in settings for nest in _NESTS[:3])
        kind = str(self._settings.get("model_type") or settings.get("model_type"))
        self.family = _FAMILIES.get(kind, kind)
        self._defaults = _LLAMA if self.nested and self.family == "llama" else _DEFAULTS.get(self.family, {})
        if self._defaults is _LLAMA and kind == "mistral":
            self._defaults = _LLAMA | {"kv_heads": 8, "inner": 14_336}

    @classmethod
    def read(cls, folder: Path, *, strict: bool) -> "Config":
        path = folder / "config.json"
        try:
            with path.open("rb") as file:
                text = file.read(limits.CONFIG_BYTES + 1)
            if len(text) > limits.CONFIG_BYTES:
                raise ValueError(f"it is over {limits.CONFIG_BYTES:,} bytes")
            return cls(json.loads(text), strict=strict)
        except (OSError, ValueError, RecursionError) as error:
            raise ModelError(f"{path} can't be read as JSON: {error}") from None

    def get(self, name: str) -> Any:
        return self._find(name)[1]

    def number(self, name: str, layer: int = 0) -> int:
        """A whole-number setting, or 0 if it is not set. Some models give a list, with a value for each layer."""
        key, value = self._find(name)
        if isinstance(value, list):
            value = value[layer % len(value)] if value else None
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if value is not None and (type(value) is not int or not 0 <= value < 2**128):
            if not self._strict:
                return 0
            raise ModelError(f'"{key}" in the model\'s config must be a whole number, 0 or more, not {value!r:.40}')
        return value or 0

    def items(self, *names: str) -> list[Any]:
        """The first of the named settings that is a list, or a pattern of letters. It is empty if none is."""
        return next((list(value) for name in names if isinstance(value := self.get(name), list | str) and value), [])

    @property
    def window(self) -> int | None:
        """The most tokens that the model was made for. A huge number stands for "no limit", and gives None."""
        return window if 0 < (window := self.number("window")) < 2**40 else None

    @property
    def dtype(self) -> str:
        """The type that the weights were saved in."""
        named = self.get("dtype") or self.get("torch_dtype")
        return str(named) if named in ("float32", "float16") else "bfloat16"

    def _find(self, name: str) -> tuple[str, Any]:
        keys = [key for key in _SPELLINGS.get(name, name).split() if key in self._settings]
        return (keys[0], self._settings[keys[0]]) if keys else (name, self._defaults.get(name))


def each_layer(count: int) -> range:
    """The layers' indexes. Raises `ModelError` for more layers than any model has."""
    if count > limits.MODEL_LAYERS:
        raise ModelError(f"the model has {count:,} layers, and the limit is {limits.MODEL_LAYERS:,}")
    return range(count)


def _set(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None and value != ""}
