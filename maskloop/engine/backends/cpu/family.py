"""The families of mlx-lm models that the decoder runs, each described by where its parts are and by a few settings.

The decoder computes what those classes compute, and nothing else. So every module must be of exactly a class that it
expects: a subclass, an adapter or one more module may compute anything.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import LayerNorm, RMSNorm
from mlx.nn.layers.positional_encoding import RoPE
from mlx.nn.layers.quantized import QuantizedEmbedding, QuantizedLinear
from mlx_lm.models.rope_utils import Llama3RoPE, SuScaledRoPE, YarnRoPE
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwiGLU, SwitchGLU, SwitchLinear

from maskloop.engine.backends.cpu.jobs import Activation
from maskloop.engine.backends.cpu.matrix import Stored
from maskloop.images import vision

Paths = Mapping[str, str]
"""From a part's name in the decoder to its module's path. A name with spaces is several matrices in one module."""

_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
_HEAD_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
_ATTENTION = {name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "out")}


def _mlp(path: str) -> Paths:
    return {name: f"{path}.{name}_proj" for name in ("gate", "up", "down")}


def _mixture(path: str, router: str) -> Paths:
    return {"router": f"{path}.{router}", **_mlp(f"{path}.switch_mlp")}


@dataclass(frozen=True)
class Settings:
    embedding_scale: float = 1
    residual_scale: float = 1
    logit_scale: float = 1
    renormalise: bool = True
    """Whether the weights of a token's chosen experts sum to 1."""


@dataclass(frozen=True)
class Family:
    """The defaults are Llama's. Each layer's rotary embedding and sliding window are read from the model itself."""

    attention: Paths = field(default_factory=_ATTENTION.copy)
    mlp: Paths = field(default_factory=lambda: _mlp("mlp"))
    mixture: Paths = field(default_factory=dict)
    """It takes the place of `mlp` in a layer that has its router."""
    norms: Paths = field(default_factory=_NORMS.copy)
    """Without an `mlp_norm`, the MLP reads what attention reads."""
    final_norm: str = "norm"
    norm_offset: float = 0
    """What is added to the weights of a norm."""
    activation: Activation = Activation.SILU
    settings: Callable[[Any], Settings] = lambda _: Settings()
    """From the model's config."""
    borrows: str = ""
    """Another family, whose classes it uses."""


_GRANITE = Family(
    settings=lambda args: Settings(args.embedding_multiplier, args.residual_multiplier, 1 / args.logits_scaling)
)
FAMILIES = {
    "llama": Family(),
    "smollm3": Family(borrows="llama"),
    "mixtral": Family(mixture=_mixture("block_sparse_moe", "gate")),
    "qwen2": Family(),
    "qwen3": Family(norms=_NORMS | _HEAD_NORMS),
    "qwen3_moe": Family(
        norms=_NORMS | _HEAD_NORMS,
        mixture=_mixture("mlp", "gate"),
        settings=lambda args: Settings(renormalise=args.norm_topk_prob),
    ),
    "granite": _GRANITE,
    "granitemoehybrid": _GRANITE,
    "granitemoe": replace(_GRANITE, mixture=_mixture("block_sparse_moe", "router.layer")),
    "gemma3_text": Family(
        norms={
            "attention_norm": "input_layernorm",
            "attention_out_norm": "post_attention_layernorm",
            "mlp_norm": "pre_feedforward_layernorm",
            "mlp_out_norm": "post_feedforward_layernorm",
            **_HEAD_NORMS,
        },
        norm_offset=1,
        activation=Activation.GELU,
        settings=lambda args: Settings(float(mx.array(args.hidden_size**0.5, mx.bfloat16))),
    ),
    "phi3": Family(
        attention={"query key value": "self_attn.qkv_proj", "out": "self_attn.o_proj"},
        mlp={"gate up": "mlp.gate_up_proj", "down": "mlp.down_proj"},
    ),
    "phi": Family(
        attention=_ATTENTION | {"out": "self_attn.dense"},
        mlp={"up": "mlp.fc1", "down": "mlp.fc2"},
        norms={"attention_norm": "input_layernorm"},
        final_norm="final_layernorm",
        activation=Activation.GELU,
    ),
}

_PACKAGE = "mlx_lm.models."
_MATRICES = (Linear, QuantizedLinear, SwitchLinear, QuantizedSwitchLinear, Embedding, QuantizedEmbedding)
_OTHERS = (RMSNorm, LayerNorm, SwitchGLU, SwiGLU, RoPE, Llama3RoPE, YarnRoPE, SuScaledRoPE)


def text_model(network: Any) -> Any:
    """A model that sees images too is loaded as a wrapper around its text half."""
    return network.language_model if getattr(network, "model_type", None) in ("gemma3", *vision.FAMILIES) else network


def family_of(network: Any) -> Family | None:
    return FAMILIES.get(type(network).__module__.removeprefix(_PACKAGE))


def matrices_of(family: Family, layer: Any) -> Paths:
    is_routed = family.mixture.get("router") in dict(layer.named_modules())
    return {**family.attention, **(family.mixture if is_routed else family.mlp)}


def serves(network: Any) -> bool:
    network = text_model(network)
    if (family := family_of(network)) is None:
        return False
    homes, modules = (type(network).__module__, _PACKAGE + family.borrows), dict(network.named_modules())
    expected = {"model.embed_tokens", f"model.{family.final_norm}", *modules.keys() & {"lm_head"}}
    for index, layer in enumerate(network.layers):
        paths = *matrices_of(family, layer).values(), *family.norms.values()
        expected.update(f"model.layers.{index}.{path}" for path in paths)
    return (
        expected == {path for path, module in modules.items() if "weight" in module}
        and all(type(module) in _MATRICES + _OTHERS or type(module).__module__ in homes for module in modules.values())
        and all(is_packable(module) for module in modules.values() if type(module) in _MATRICES)
    )


def is_packable(layer: Any) -> bool:
    """Experts in a quantisation that the kernel doesn't run stay with MLX. They are most of their model, which would
    take several times the memory if they were widened."""
    return type(layer) in _MATRICES and (layer.weight.ndim == 2 or Stored.of(layer).is_native)
