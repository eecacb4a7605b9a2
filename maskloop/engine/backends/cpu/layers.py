"""Puts the kernel and some numpy operations into one loaded mlx-lm model.

Only that model's own layers change. MLX, mlx-lm and any other model in the process stay as they are.

The numpy operations are twins of the MLX ones that are slow on a Linux CPU, where MLX builds each from a dozen or more
primitives, and multiplies attention in the reference BLAS. They have the same signatures, and take and give float32.
"""

import copy
from functools import lru_cache, partial
from types import FunctionType, SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn
import numpy as np
from mlx.nn.layers.activations import gelu as exact_gelu
from mlx.nn.layers.activations import gelu_approx
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.quantized import QuantizedEmbedding, QuantizedLinear
from mlx.utils import tree_map_with_path
from mlx_lm.models import activations, base
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear
from numpy.typing import NDArray

from maskloop.engine.backends.cpu.calibration import CALIBRATED_BITS, balance_for, needs_calibration, sample_tokens
from maskloop.engine.backends.cpu.family import is_packable
from maskloop.engine.backends.cpu.jobs import Activation, CActivating, CAttention, Floats, address
from maskloop.engine.backends.cpu.kernel import Kernel
from maskloop.engine.backends.cpu.matrix import IntegerMatrix, PackedMatrix, Stored
from maskloop.engine.backends.mlx.internals import Module
from maskloop.engine.backends.protocol import TokenIds


class PackedLayer(Module):
    """It packs its matrix at first use, since the inputs that it then meets may calibrate its quantisation."""

    only: TokenIds | None
    """While it is set, `as_linear` gives just these outputs."""

    def __init__(self, kernel: Kernel, layer: Any, bits: int | None = None, *, many_rows: bool = False) -> None:
        Module.__init__(self)
        stored = Stored.of(layer)
        self._matrix: PackedMatrix | partial[PackedMatrix] = partial(PackedMatrix, kernel, stored, bits)
        if many_rows and not bits and IntegerMatrix.suits(stored):
            self._matrix = IntegerMatrix(kernel, stored)
        self._calibrates = bits == CALIBRATED_BITS
        self.only = None
        if "bias" in layer:
            self.bias = layer.bias  # The matrix adds it. This is for a model that reads it.

    def packed(self, x: Floats | None = None) -> PackedMatrix:
        if not isinstance(self._matrix, PackedMatrix):
            squares = None if x is None or not self._calibrates else np.square(x).reshape(-1, x.shape[-1]).sum(axis=0)
            self._matrix = self._matrix(None if squares is None else balance_for(squares))
        return self._matrix

    @property
    def matrix(self) -> PackedMatrix:
        return self.packed()

    @property
    def weight(self) -> mx.array:
        """Unpacks the whole matrix, slowly, for the few models that read a layer's weight themselves."""
        return mx.array(self.matrix.rows(np.arange(self.matrix.experts * self.matrix.outputs)))

    def as_linear(self, x: mx.array) -> mx.array:
        inputs = host(x)
        return mx.array(self.packed(inputs).apply(inputs, self.only))


class PackedLinear(PackedLayer):
    __call__ = PackedLayer.as_linear


class PackedEmbedding(PackedLayer):
    def __call__(self, ids: mx.array) -> mx.array:
        return mx.array(self.matrix.rows(np.asarray(ids)))


class PackedExperts(PackedLayer):
    @property
    def weight(self) -> mx.array:
        return super().weight.reshape(self.matrix.experts, self.matrix.outputs, -1)

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        """`x` is `[..., positions, inputs]`, and its leading axes broadcast with `indices`."""
        inputs = host(x)
        return mx.array(self.packed(inputs).apply_experts(inputs, np.asarray(indices)[..., None]))


_LOWEST = np.finfo(np.float32).min

_LEAST_PACKED = 128
"""A smaller matrix gains nothing, and is the kind that a model rewrites as it runs (Gemma 3n does)."""

_PACKED: dict[type, type[PackedLayer]] = {
    Linear: PackedLinear,
    QuantizedLinear: PackedLinear,
    Embedding: PackedEmbedding,
    QuantizedEmbedding: PackedEmbedding,
    SwitchLinear: PackedExperts,
    QuantizedSwitchLinear: PackedExperts,
}


def tune(
    model: Module,
    kernel: Kernel,
    quantize: int | None = None,
    bos: int | None = None,
    vocabulary: int = 0,
    *,
    many_rows: bool = False,
) -> int:
    """Changes `model` to run on the kernel, in float32, and returns the bytes of the weights that it packed. Given lazy
    weights, it holds only one unpacked matrix at a time. `bos` and `vocabulary` are from its config, for calibration.
    Where that gives no vocabulary, the largest embedding is taken to be the tokens'. `many_rows` says that every pass
    will have those, as a vision tower's does."""
    layers: list[PackedLayer] = []
    calibrates = needs_calibration(model, quantize)

    def replace(path: str, layer: Module) -> Module:
        if not is_packable(layer) or layer.weight.size < _LEAST_PACKED:
            return copy.copy(layer)  # Some leaves are default arguments, which every model shares.
        layers.append(
            _PACKED[type(layer)](kernel, layer, Stored.of(layer).narrowed(path, quantize), many_rows=many_rows)
        )
        layer.clear()
        return layers[-1]

    model.update_modules(tree_map_with_path(replace, model.leaf_modules(), is_leaf=Module.is_module))
    model.set_dtype(mx.float32)
    kinds = [(module, type(module)) for module in model.modules()]
    twins = {kind: _with_fast_ops(kind, kernel) for kind in {kind for _, kind in kinds}}
    for module, kind in kinds:
        object.__setattr__(module, "__class__", twins[kind])
    if calibrates:
        embeddings = [layer.matrix.outputs for layer in layers if isinstance(layer, PackedEmbedding)]
        sample = sample_tokens(vocabulary or max(embeddings, default=1), bos)
        mx.eval(model(mx.array(sample.astype(np.int32)), cache=make_prompt_cache(model)))
    return sum(layer.matrix.nbytes for layer in layers)


def _with_fast_ops(kind: type, kernel: Kernel) -> type:
    """A subclass whose `__call__` is the same code, looking its operations up in another namespace."""
    call = next((vars(owner)["__call__"] for owner in kind.__mro__ if "__call__" in vars(owner)), None)
    if not isinstance(call, FunctionType):
        return kind
    used = {name: call.__globals__.get(name) for name in call.__code__.co_names}
    swaps: dict[str, object] = {}
    for name, value in used.items():
        if value is base.scaled_dot_product_attention:
            swaps[name] = partial(attention, kernel)
        elif value is activations.swiglu:
            swaps[name] = swiglu
        elif value is mlx.nn and "silu" in used:
            swaps[name] = SimpleNamespace(**vars(mlx.nn) | {"silu": partial(activate, kernel, Activation.SILU)})
        elif value is gelu_approx:
            swaps[name] = partial(activate, kernel, Activation.GELU)
        elif value is exact_gelu:
            swaps[name] = gelu
        elif value is mx and "fast" in used:
            fast = SimpleNamespace(**vars(mx.fast) | {"rope": rope, "rms_norm": rms_norm, "layer_norm": layer_norm})
            swaps[name] = SimpleNamespace(**vars(mx) | {"fast": fast})
    if not swaps:
        return kind
    twin = FunctionType(call.__code__, call.__globals__ | swaps, None, call.__defaults__, call.__closure__)
    twin.__kwdefaults__ = call.__kwdefaults__
    return type(kind.__name__, (kind,), {"__call__": twin})


def host(array: mx.array) -> Floats:
    """A view of the array's memory. Keep it briefly: while it lives, MLX copies rather than updates."""
    return np.asarray(array if array.dtype == mx.float32 else array.astype(mx.float32))


def rms_norm(x: mx.array, weight: mx.array | None, eps: float) -> mx.array:
    return mx.array(_normed(host(x), weight, eps))


def layer_norm(x: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float) -> mx.array:
    values = host(x)
    normed = _normed(values - values.mean(axis=-1, keepdims=True), weight, eps)
    if bias is not None:
        normed += host(bias)
    return mx.array(normed)


def _normed(values: Floats, weight: mx.array | None, eps: float) -> Floats:
    normed: Floats = values / np.sqrt(np.vecdot(values, values) / values.shape[-1] + eps)[..., None]
    if weight is not None:
        normed *= host(weight)
    return normed


def activate(kernel: Kernel, activation: Activation, x: mx.array) -> mx.array:
    values, result = np.ascontiguousarray(host(x)), np.empty(x.shape, np.float32)
    kernel.calls.activate(kernel.pool, CActivating(address(values), address(result), values.size, activation))
    return mx.array(result)


def gelu(x: mx.array) -> mx.array:
    """MLX's own is compiled, which on a CPU runs the C++ compiler in the middle of a step."""
    return x * (1 + mx.erf(x * 0.5**0.5)) / 2


def swiglu(gate: mx.array, x: mx.array) -> mx.array:
    gates = host(gate)
    # The bound keeps exp finite, and moves no result by more than 1e-30.
    return mx.array(gates / (1 + np.exp(np.minimum(-gates, 85))) * host(x))


def rope(
    a: mx.array,
    dims: int,
    *,
    traditional: bool,
    base: float | None,
    scale: float,
    offset: int | mx.array,
    freqs: mx.array | None = None,
) -> mx.array:
    """`a` is `[batch, ..., positions, size]`. Its first `dims` features turn, in pairs."""
    if isinstance(offset, mx.array) and offset.size > 1:
        return mx.fast.rope(a, dims, traditional=traditional, base=base, scale=scale, offset=offset, freqs=freqs)
    x = host(a)
    periods = base if freqs is None else host(freqs).tobytes()
    cos, sin, partner = _turns(periods, dims, traditional, scale, int(offset), *x.shape[-2:])
    return mx.array(x * cos + x.take(partner, axis=-1) * sin)


@lru_cache(maxsize=64)
def _turns(
    periods: float | bytes, dims: int, traditional: bool, scale: float, offset: int, positions: int, size: int
) -> tuple[Floats, Floats, NDArray[np.intp]]:
    """Cosines and signed sines, `[positions, size]`, and each feature's partner. Every layer asks for the same."""
    if isinstance(periods, bytes):
        rates = 1 / np.frombuffer(periods, np.float32).astype(np.float64)
    else:
        rates = float(periods) ** (-np.arange(0, dims, 2) / dims)
    first, second = np.arange(dims).reshape(-1, 2).T if traditional else np.arange(dims).reshape(2, -1)
    partner, angles = np.arange(size), np.zeros((positions, size))
    partner[first], partner[second] = second, first
    angles[:, second] = np.outer(np.arange(offset, offset + positions) * scale, rates)
    angles[:, first] = -angles[:, second]
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32), partner


def attention(
    kernel: Kernel,
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    cache: object = None,
    scale: float = 1.0,
    mask: mx.array | str | None = None,
    sinks: mx.array | None = None,
) -> mx.array:
    """Queries are `[batch, heads, positions, size]`; keys and values `[batch, groups, seen, size]`."""
    mx.eval(queries, keys, values)
    q, k, v = host(queries), host(keys), host(values)
    bias = None
    if isinstance(mask, mx.array):
        bias = np.where(np.asarray(mask), np.float32(0), _LOWEST) if mask.dtype == mx.bool_ else host(mask)
        bias = np.broadcast_to(bias, (*q.shape[:3], k.shape[2]))
    (_, heads, positions, size), (_, groups, seen, value_size) = q.shape, v.shape
    causal, sink_logits = isinstance(mask, str), None if sinks is None else np.ascontiguousarray(host(sinks))
    fits = k.shape[1:] == (groups, seen, size) and heads % groups == 0 and (positions <= seen or not causal)
    if not fits or (sinks is not None and sinks.shape != (heads,)):
        raise ValueError(f"attention can't take queries {q.shape[1:]}, keys {k.shape[1:]} and values {v.shape[1:]}")
    out = np.empty((*q.shape[:3], value_size), np.float32)
    sizes = heads, groups, positions, seen, size, value_size
    for i in range(len(q)):
        strided = _by_head(k[i]), _by_head(v[i]), None if bias is None else _by_head(bias[i])
        arrays = np.ascontiguousarray(q[i]), *strided, sink_logits, out[i]
        strides = [0 if array is None else array.strides[0] // 4 for array in strided]
        job = CAttention(*map(address, arrays), *sizes, *strides, causal, scale)
        kernel.calls.attention(kernel.pool, job)
    return mx.array(out)


def _by_head(array: Floats) -> Floats:
    """The array, made contiguous within each head. The filled part of a cache is so already, and isn't copied."""
    return array if array[0].flags.c_contiguous else np.ascontiguousarray(array)
