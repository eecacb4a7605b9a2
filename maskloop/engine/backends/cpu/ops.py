"""Twins of the MLX operations that are slow on a Linux CPU, with the same signatures.

MLX builds each of these from a dozen or more primitive operations, and its attention multiplies in the
reference BLAS. All of them take and give float32.
"""

import functools

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from maskloop.engine.backends.cpu.kernel import Floats, Kernel

_LOWEST = np.finfo(np.float32).min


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
    cos, sin, partner = _turns(periods, dims, traditional, scale, int(offset), *x.shape[-2:])
    return mx.array(x * cos + x.take(partner, axis=-1) * sin)


@functools.lru_cache(maxsize=64)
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
    out = np.empty((*q.shape[:3], v.shape[3]), np.float32)
    for i in range(len(q)):
        kernel.attend(
            q[i],
            k[i],
            v[i],
            out[i],
            scale=scale,
            causal=isinstance(mask, str),
            bias=None if bias is None else bias[i],
            sinks=None if sinks is None else host(sinks),
        )
    return mx.array(out)
