"""Which mlx-lm models the decoder runs, and their weights as it takes them.

It computes what mlx-lm's Llama, Qwen 2 and Qwen 3 classes compute, and nothing else. So every module must be of
exactly the class that it expects there: a subclass, an adapter or one more module may compute anything.
"""

import ctypes
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import RMSNorm
from mlx.nn.layers.positional_encoding import RoPE
from mlx.nn.layers.quantized import QuantizedEmbedding, QuantizedLinear
from mlx_lm.models import llama, qwen2, qwen3
from mlx_lm.models.rope_utils import Llama3RoPE, YarnRoPE
from numpy.typing import NDArray

from maskloop.engine.backends.cpu.kernel import CLayer, CModel, CNorm, Floats, Kernel, PackedMatrix, address
from maskloop.engine.backends.mlx.internals import rope_periods

_FAMILIES: dict[type, tuple[Any, type]] = {
    llama.Model: (llama, llama.LlamaModel),
    qwen2.Model: (qwen2, qwen2.Qwen2Model),
    qwen3.Model: (qwen3, qwen3.Qwen3Model),
}
_LINEAR = (Linear, QuantizedLinear)


def serves(network: Any) -> bool:
    if type(network) not in _FAMILIES:
        return False
    modules, expected = dict(network.named_modules()), dict(_expected(network))
    return (
        modules.keys() == expected.keys()
        and all(type(module) in expected[path] for path, module in modules.items())
        and all(module.mode == "affine" for module in modules.values() if "scales" in module)
        and not any(getattr(layer, "use_sliding", False) for layer in network.layers)
        and len({_shape_of(layer.self_attn) for layer in network.layers}) == 1
    )


class PackedModel:
    """Takes the weights of a model that the decoder `serves`, and leaves it empty. Given lazy weights, it holds only
    one unpacked matrix at a time. Raises `ValueError` if a shape disagrees with the config."""

    def __init__(self, network: Any, kernel: Kernel) -> None:
        self._kernel = kernel
        self._held: list[PackedMatrix | Floats] = []
        trunk, args, attention = network.model, network.args, network.layers[0].self_attn
        self._width, self._inner = args.hidden_size, args.intermediate_size
        self.heads, self.groups, self.head_size = attention.n_heads, attention.n_kv_heads, attention.rope.dims
        if self.head_size % 2 or self.heads % self.groups:
            raise ValueError(f"{self.heads} heads of size {self.head_size} can't share {self.groups} key heads")
        self._rates, amplitude = _rotation(attention.rope)
        self.embedding = self.head = self._matrix(trunk.embed_tokens, args.vocab_size, self._width)
        if not args.tie_word_embeddings:
            self.head = self._matrix(network.lm_head, args.vocab_size, self._width)
        self._layers = (CLayer * len(network.layers))(*map(self._layer, network.layers))
        self.job = CModel(
            *(self.embedding.job, self.head.job, self._norm(trunk.norm, self._width)),
            *(ctypes.addressof(self._layers), address(self._rates)),
            *(len(self._layers), self.heads, self.groups, self.head_size, attention.rope.traditional),
            *(amplitude, attention.scale),
        )
        self.nbytes = sum(part.nbytes for part in self._held)

    def _layer(self, layer: Any) -> CLayer:
        attention, mlp, width, inner, size = layer.self_attn, layer.mlp, self._width, self._inner, self.head_size
        return CLayer(
            query=self._matrix(attention.q_proj, self.heads * size, width).job,
            key=self._matrix(attention.k_proj, self.groups * size, width).job,
            value=self._matrix(attention.v_proj, self.groups * size, width).job,
            out=self._matrix(attention.o_proj, width, self.heads * size).job,
            gate=self._matrix(mlp.gate_proj, inner, width).job,
            up=self._matrix(mlp.up_proj, inner, width).job,
            down=self._matrix(mlp.down_proj, width, inner).job,
            attention_norm=self._norm(layer.input_layernorm, width),
            query_norm=self._norm(attention.get("q_norm"), size),
            key_norm=self._norm(attention.get("k_norm"), size),
            mlp_norm=self._norm(layer.post_attention_layernorm, width),
        )

    def _matrix(self, layer: Any, *shape: int) -> PackedMatrix:
        matrix = PackedMatrix.of(self._kernel, layer)
        _check((matrix.outputs, matrix.inputs), shape)
        layer.clear()
        self._held.append(matrix)
        return matrix

    def _norm(self, norm: Any, size: int) -> CNorm:
        if norm is None:
            return CNorm()
        _check(norm.weight.shape, (size,))
        weight = np.array(norm.weight.astype(mx.float32), order="C")
        self._held.append(weight)
        return CNorm(address(weight), norm.eps)


def _expected(network: Any) -> Iterator[tuple[str, tuple[type, ...]]]:
    """Each module's path, and the classes that it may have."""
    family, trunk = _FAMILIES[type(network)]
    yield from {"": (type(network),), "model": (trunk,), "model.norm": (RMSNorm,)}.items()
    yield "model.embed_tokens", (Embedding, QuantizedEmbedding)
    if not network.args.tie_word_embeddings:
        yield "lm_head", _LINEAR
    norms = ["input_layernorm", "post_attention_layernorm"]
    norms += ["self_attn.q_norm", "self_attn.k_norm"] if family is qwen3 else []
    for layer in (f"model.layers.{index}" for index in range(len(network.layers))):
        yield layer, (family.TransformerBlock,)
        yield f"{layer}.self_attn", (family.Attention,)
        yield f"{layer}.self_attn.rope", (RoPE, Llama3RoPE, YarnRoPE)
        yield f"{layer}.mlp", (family.MLP,)
        yield from ((f"{layer}.self_attn.{name}_proj", _LINEAR) for name in "qkvo")
        yield from ((f"{layer}.mlp.{name}_proj", _LINEAR) for name in ("gate", "up", "down"))
        yield from ((f"{layer}.{name}", (RMSNorm,)) for name in norms)


def _shape_of(attention: Any) -> tuple[object, ...]:
    """The settings that every layer's attention must share, since the decoder takes them only once."""
    rates, amplitude = _rotation(attention.rope)
    return attention.n_heads, attention.n_kv_heads, attention.scale, attention.rope.traditional, amplitude, *rates


def _rotation(rope: Any) -> tuple[NDArray[np.float64], float]:
    """The radians that each pair of features turns by for each token, and what the features are multiplied by."""
    periods = rope_periods(rope)
    if periods is None:
        periods = float(rope.base) ** (np.arange(0, rope.dims, 2) / rope.dims)
    _check(periods.shape, (-(-rope.dims // 2),))
    scale = rope.scale if type(rope) is RoPE else 1
    return scale / np.array(periods).astype(np.float64), rope.mscale if type(rope) is YarnRoPE else 1


def _check(shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if shape != expected:
        raise ValueError(f"it has weights of shape {shape} where its config gives {expected}")
