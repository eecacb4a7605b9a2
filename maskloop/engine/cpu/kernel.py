"""The C kernel, and weight matrices packed for it. linear.c describes the layout."""

import ctypes
import importlib.util
import os
import weakref
from ctypes import c_bool, c_int, c_long, c_void_p

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from maskloop import limits

Floats = NDArray[np.float32]


class Kernel:
    """The library and its threads. One thread at a time may use it. Raises `OSError` if it wasn't built."""

    def __init__(self) -> None:
        spec = importlib.util.find_spec("maskloop.engine.cpu._kernel")
        if spec is None or spec.origin is None:
            raise OSError("it was not built when maskloop was installed")
        library = ctypes.CDLL(spec.origin)
        library.pool_open.restype = c_void_p
        library.pool_close.argtypes = [c_void_p]
        library.linear.argtypes = [c_void_p, c_int, *[c_void_p] * 3, *[c_long] * 3, c_bool]
        self.linear = library.linear
        self.lanes: int = library.linear_lanes()
        self.pool: int = library.pool_open(min(len(os.sched_getaffinity(0)), limits.KERNEL_THREADS))
        if not self.pool:
            raise MemoryError
        # Not at exit: a daemon thread may still be in a pass.
        weakref.finalize(self, library.pool_close, self.pool).atexit = False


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
            self._panels = _aligned((len(halves), self.inputs, 2, self._lanes), plain.dtype)
        else:
            self._panels = _aligned((len(halves), self.inputs, self._lanes, 2), plain.dtype)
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


def _aligned(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> NDArray[np.generic]:
    """An empty array that starts on a cache line, so that no vector load straddles two."""
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
