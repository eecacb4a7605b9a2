"""numpy twins of the MLX operations that are slow on a Linux CPU, with the same signatures.

MLX builds each of these from a dozen or more primitive operations, and its attention multiplies in the
reference BLAS. All of them take and give float32.
"""

import functools
from typing import Any

import mlx.core as mx
import numpy as np

from maskloop.engine.cpu.kernel import Floats


def host(array: mx.array) -> Floats:
    """A view of the array's memory. Keep it briefly: while it lives, MLX copies rather than updates."""
    return np.asarray(array if array.dtype == mx.float32 else array.astype(mx.float32))


def rms_norm(x: mx.array, weight: mx.array | None, eps: float) -> mx.array:
    values = host(x)
    normed = values / np.sqrt(np.vecdot(values, values) / values.shape[-1] + eps)[..., None]
    if weight is not None:
        normed *= host(weight)
    return mx.array(normed)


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
    cos, sin = _turns(periods, dims, scale, int(offset), x.shape[-2])
    first, second = (np.s_[..., 0:dims:2], np.s_[..., 1:dims:2]) if traditional else _halves(dims)
    turned = x.copy()
    turned[first] = x[first] * cos - x[second] * sin
    turned[second] = x[first] * sin + x[second] * cos
    return mx.array(turned)


def _halves(dims: int) -> tuple[Any, Any]:
    return np.s_[..., : dims // 2], np.s_[..., dims // 2 : dims]


@functools.lru_cache(maxsize=64)
def _turns(periods: float | bytes, dims: int, scale: float, offset: int, count: int) -> tuple[Floats, Floats]:
    """Cosines and sines, `[count, dims / 2]`. Every layer of a pass asks for the same ones."""
    if isinstance(periods, bytes):
        rates = 1 / np.frombuffer(periods, np.float32).astype(np.float64)
    else:
        rates = float(periods) ** (-np.arange(0, dims, 2) / dims)
    angles = np.outer(np.arange(offset, offset + count) * scale, rates)
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def attention(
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
    batch, heads, positions, size = q.shape
    groups, seen = k.shape[1:3]
    grouped = (q * scale).reshape(batch, groups, -1, size) @ k.swapaxes(-1, -2)
    scores = grouped.reshape(batch, heads, positions, seen)

    lowest = np.finfo(np.float32).min
    if isinstance(mask, str):
        np.copyto(scores[..., seen - positions :], lowest, where=~np.tri(positions, dtype=bool))
    elif mask is not None and mask.dtype == mx.bool_:
        np.copyto(scores, lowest, where=~np.asarray(mask))
    elif mask is not None:
        scores += host(mask)

    peak = scores.max(axis=-1, keepdims=True)
    if sinks is not None:
        peak = np.maximum(peak, host(sinks)[:, None, None])
    scores -= peak
    total = np.exp(scores, out=scores).sum(axis=-1, keepdims=True)
    if sinks is not None:
        total += np.exp(host(sinks)[:, None, None] - peak)
    return mx.array((grouped @ v).reshape(batch, heads, positions, -1) / total)
