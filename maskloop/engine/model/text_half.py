"""The language model inside a model that sees images, as an ordinary mlx-lm model. It needs no extra."""

import re
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx_lm.models import llama, qwen3_vl_moe

from maskloop.engine.backends.mlx.internals import Module
from maskloop.images import vision

_LLAMA = {"hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 11_008, "num_attention_heads": 32}
_LLAMA_DEFAULTS = _LLAMA | {"rms_norm_eps": 1e-6, "vocab_size": 32_000, "model_type": "llama"}
"""A nested config leaves out the settings that have transformers' defaults."""
_TEXT_WEIGHT = re.compile(r"(?:model\.text_model\.|language_model\.(?:model\.)?|(?=lm_head\.))(.*)")
"""As transformers and mlx-vlm name them."""
_EXPERTS = ("experts.gate_up_proj", "experts.down_proj")


class Idefics3Text(Module):
    """mlx-lm has such a wrapper for Qwen's models, but none for these."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        Module.__init__(self)
        self.model_type = config["model_type"]
        self.language_model = llama.Model(llama.ModelArgs.from_dict(_LLAMA_DEFAULTS | config["text_config"]))

    def __call__(self, inputs: mx.array, cache: Any = None) -> Any:
        return self.language_model(inputs, cache=cache)

    @property
    def layers(self) -> Any:
        return self.language_model.layers

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        found = {match[1]: weight for name, weight in weights.items() if (match := _TEXT_WEIGHT.fullmatch(name))}
        own = {name if name.startswith("lm_head.") else f"model.{name}": weight for name, weight in found.items()}
        return {f"language_model.{name}": weight for name, weight in self.language_model.sanitize(own).items()}


class Qwen3MoeText(qwen3_vl_moe.Model):
    """The published checkpoints have each expert's matrices transposed. Those that transformers 5 saves don't."""

    def sanitize(self, weights: dict[str, mx.array]) -> Any:
        downs = (weight for name, weight in weights.items() if name.endswith("experts.down_proj"))
        if any(down.shape[-1] != self.language_model.args.hidden_size for down in downs):
            weights = {name: w.swapaxes(1, 2) if name.endswith(_EXPERTS) else w for name, w in weights.items()}
        return qwen3_vl_moe.Model.sanitize(self, weights)


def settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's, in the one form that mlx-lm reads. transformers has moved them from version to version."""
    text = dict(config.get("text_config") or {key: value for key, value in config.items() if key != "vision_config"})
    text.setdefault("tie_word_embeddings", config.get("tie_word_embeddings", False))
    if "num_local_experts" in text:
        text.setdefault("num_experts", text["num_local_experts"])
    if rope := text.pop("rope_parameters", None):
        text["rope_theta"] = rope.get("rope_theta", text.get("rope_theta"))
        text["rope_scaling"] = text.get("rope_scaling") or rope
    return text


def loader_arguments(folder: Path) -> dict[str, Any]:
    """What mlx-lm's `load_model` needs for this model. For most, that is nothing."""
    if (family := vision.family_of(folder)) is None:
        return {}
    arguments: dict[str, Any] = {"model_config": {"text_config": settings(vision.settings_in(folder, "config.json"))}}
    if family == "qwen3_vl_moe":
        arguments["get_model_classes"] = lambda config: (Qwen3MoeText, qwen3_vl_moe.ModelArgs)
    elif not family.startswith("qwen"):
        arguments["get_model_classes"] = lambda config: (Idefics3Text, SimpleNamespace(from_dict=dict))
    return arguments
