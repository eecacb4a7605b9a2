"""The C kernel, and weight matrices packed for it. linear.h describes the layout."""

import ctypes
import importlib.util
import mmap
import os
import weakref
from ctypes import c_bool, c_float, c_int, c_long, c_void_p

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from maskloop import limits
from maskloop.sizing.device import KERNEL

Floats = NDArray[np.float32]


class _Attention(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("queries", "keys", "values", "bias", "sinks", "out")),
        *((name, c_long) for name in ("heads", "groups", "positions", "seen", "key_size", "value_size")),
        *((name, c_long) for name in ("key_stride", "value_stride", "bias_stride")),
        ("scale", c_float),
        ("causal", c_bool),
    )


class Kernel:
    """The library and its threads. One thread at a time may use it. Raises `OSError` if it wasn't built."""

    def __init__(self) -> None:
        spec = importlib.util.find_spec(KERNEL)
        if spec is None or spec.origin is None:
            raise OSError("it was not built when maskloop was installed")
        library = ctypes.CDLL(spec.origin)
        library.pool_open.restype = c_void_p
        library.pool_close.argtypes = [c_void_p]
        library.linear.argtypes = [c_void_p, c_int, *[c_void_p] * 3, *[c_long] * 3, c_bool]
        library.attention.argtypes = [c_void_p, c_int, ctypes.POINTER(_Attention)]
        self.linear = library.linear
        self._attention = library.attention
        self.lanes: int = library.widest_lanes()
        self.pool: int = library.pool_open(min(len(os.sched_getaffinity(0)), limits.KERNEL_THREADS))
        if not self.pool:
            raise MemoryError
        # Not at exit: a daemon thread may still be in a pass.
        weakref.finalize(self, library.pool_close, self.pool).atexit = False

    def attend(
        self,
        q: Floats,
        k: Floats,
        v: Floats,
        out: Floats,
        *,
        scale: float,
        causal: bool,
        bias: Floats | None,
        sinks: Floats | None,
    ) -> None:
        """Fills `out`, which is contiguous. kernel.c gives the shapes."""
        (heads, positions, size), (groups, seen, value_size) = q.shape, v.shape
        fits = k.shape == (groups, seen, size) and heads % groups == 0 and (positions <= seen or not causal)
        if not fits or (sinks is not None and sinks.shape != (heads,)):
            raise ValueError(f"attention can't take queries {q.shape}, keys {k.shape} and values {v.shape}")
        k, v, bias = _by_head(k), _by_head(v), None if bias is None else _by_head(bias)
        arrays = np.ascontiguousarray(q), k, v, bias, None if sinks is None else np.ascontiguousarray(sinks), out
        job = _Attention(
            *[None if array is None else array.ctypes.data for array in arrays],
            *(heads, groups, positions, seen, size, value_size),
            *[0 if array is None else array.strides[0] // 4 for array in (k, v, bias)],
            scale,
            causal,
        )
        self._attention(self.pool, self.lanes, job)


class PackedMatrix:
    """A weight matrix `[outputs, inputs]`. bfloat16 stays as it is; other types widen to float32."""

    def __init__(self, kernel: Kernel, weight: mx.array) -> None:
        self._kernel = kernel
        self._lanes = kernel.lanes
        self._wide = weight.dtype != mx.bfloat16
        self.outputs, self.inputs = weight.shape
        plain = np.asarray(weight.astype(mx.float32) if self._wide else weight.view(mx.uint16))
        if padding := -self.outputs % (4 * self._lanes):
            plain = np.pad(plain, [(0, padding), (0, 0)])
        halves = plain.reshape(-1, 2, self._lanes, self.inputs)
        if self._wide:
            self._panels = _pages((len(halves), self.inputs, 2, self._lanes), plain.dtype)
        else:
            self._panels = _pages((len(halves), self.inputs, self._lanes, 2), plain.dtype)
        for half in range(2):
            place = np.s_[:, :, half] if self._wide else np.s_[..., half]
            self._panels[place] = halves[:, half].swapaxes(1, 2)
        self._address = self._panels.ctypes.data

    @property
    def nbytes(self) -> int:
        return self._panels.nbytes

    def apply(self, x: Floats) -> Floats:
        """`[..., inputs]` to `[..., outputs]`."""
        if x.shape[-1] != self.inputs:
            raise ValueError(f"a layer of {self.inputs} inputs was given {x.shape[-1]}")
        x = np.ascontiguousarray(x, np.float32)
        panels, rows = len(self._panels), x.size // self.inputs
        y = np.empty((*x.shape[:-1], panels * 2 * self._lanes), np.float32)
        arrays = x.ctypes.data, self._address, y.ctypes.data
        self._kernel.linear(self._kernel.pool, self._lanes, *arrays, rows, self.inputs, panels, self._wide)
        return y[..., : self.outputs]

    def rows(self, ids: NDArray[np.integer]) -> Floats:
        """The matrix's rows, `[*ids.shape, inputs]`: a tied embedding needs no second copy."""
        panel, column = np.divmod(ids, 2 * self._lanes)
        half, lane = np.divmod(column, self._lanes)
        if self._wide:
            return np.asarray(self._panels[panel, :, half, lane], np.float32)
        return (self._panels[panel, :, lane, half].astype(np.uint32) << 16).view(np.float32)


def _by_head(array: Floats) -> Floats:
    """Contiguous within each head. The filled part of a cache is so already, and isn't copied."""
    return array if array[0].flags.c_contiguous else np.ascontiguousarray(array)


def _pages(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> NDArray[np.generic]:
    """An array in pages of its own: no vector load straddles a cache line, and freeing it returns the memory."""
    pages = mmap.mmap(-1, int(np.prod(shape)) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return np.frombuffer(pages, dtype).reshape(shape)
