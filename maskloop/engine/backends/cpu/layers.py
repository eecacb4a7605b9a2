"""Puts the kernel and the numpy operations into one loaded mlx-lm model.

Only that model's own layers change. MLX, mlx-lm and any other model in the process stay as they are.
"""

import copy
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.quantized import QuantizedEmbedding, QuantizedLinear
from mlx.utils import tree_map
from mlx_lm.models import activations, base

from maskloop.engine.backends.cpu import ops
from maskloop.engine.backends.cpu.kernel import Kernel
from maskloop.engine.backends.cpu.matrix import PackedMatrix
from maskloop.engine.backends.mlx.internals import Module
from maskloop.engine.backends.protocol import TokenIds


class _Packed(Module):
    only: TokenIds | None
    """While it is set, `as_linear` gives just these outputs."""

    def __init__(self, kernel: Kernel, layer: Any) -> None:
        Module.__init__(self)
        self.matrix = PackedMatrix.of(kernel, layer)
        self.only = None
        if "bias" in layer:
            self.bias = layer.bias  # The matrix adds it. This is for a model that reads it.

    @property
    def weight(self) -> mx.array:
        """For the few models that read a layer's weight themselves. Slow."""
        return mx.array(self.matrix.rows(np.arange(self.matrix.outputs)))

    def as_linear(self, x: mx.array) -> mx.array:
        return mx.array(self.matrix.apply(ops.host(x), self.only))


class PackedLinear(_Packed):
    __call__ = _Packed.as_linear


class PackedEmbedding(_Packed):
    def __call__(self, ids: mx.array) -> mx.array:
        return mx.array(self.matrix.rows(np.asarray(ids)))


_LEAST_PACKED = 128
"""A smaller matrix gains nothing, and is the kind that a model rewrites as it runs (Gemma 3n does)."""

_PACKED: dict[type, type[_Packed]] = {
    Linear: PackedLinear,
    QuantizedLinear: PackedLinear,
    Embedding: PackedEmbedding,
    QuantizedEmbedding: PackedEmbedding,
}


def tune(model: Module, kernel: Kernel) -> int:
    """Change `model` to run on the kernel, in float32. Returns the bytes of the weights that it packed.

    Given lazy weights, this holds only one unpacked matrix at a time.
    """
    packed = 0

    def pack(layer: Module) -> Module:
        nonlocal packed
        if type(layer) not in _PACKED or layer.weight.size < _LEAST_PACKED:
            return copy.copy(layer)  # Some leaves are default arguments, which every model shares.
        twin = _PACKED[type(layer)](kernel, layer)
        packed += twin.matrix.nbytes
        layer.clear()
        return twin

    model.update_modules(tree_map(pack, model.leaf_modules(), is_leaf=Module.is_module))
    model.set_dtype(mx.float32)
    kinds = [(module, type(module)) for module in model.modules()]
    twins = {kind: _with_fast_ops(kind, kernel) for kind in {kind for _, kind in kinds}}
    for module, kind in kinds:
        object.__setattr__(module, "__class__", twins[kind])
    return packed


def _with_fast_ops(kind: type, kernel: Kernel) -> type:
    """A subclass whose `__call__` is the same code, looking its operations up in another namespace."""
    call = next((vars(owner)["__call__"] for owner in kind.__mro__ if "__call__" in vars(owner)), None)
    if not isinstance(call, FunctionType):
        return kind
    used = {name: call.__globals__.get(name) for name in call.__code__.co_names}
    swaps: dict[str, object] = {}
    for name, value in used.items():
        if value is base.scaled_dot_product_attention:
            swaps[name] = partial(ops.attention, kernel)
        elif value is activations.swiglu:
            swaps[name] = ops.swiglu
        elif value is mx and "fast" in used:
            fast = SimpleNamespace(**vars(mx.fast) | {"rope": ops.rope, "rms_norm": ops.rms_norm})
            swaps[name] = SimpleNamespace(**vars(mx) | {"fast": fast})
    if not swaps:
        return kind
    twin = FunctionType(call.__code__, call.__globals__ | swaps, None, call.__defaults__, call.__closure__)
    twin.__kwdefaults__ = call.__kwdefaults__
    return type(kind.__name__, (kind,), {"__call__": twin})
