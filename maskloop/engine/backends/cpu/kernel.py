"""The C library and its threads."""

import ctypes
import importlib.util
import os
import weakref
from ctypes import POINTER, c_bool, c_int, c_long, c_void_p

import numpy as np
from numpy.typing import NDArray

from maskloop import limits
from maskloop.engine.backends.cpu import jobs
from maskloop.engine.backends.cpu.pages import Arena
from maskloop.process.owner import Owner
from maskloop.sizing.device import KERNEL

Floats = NDArray[np.float32]

_SIGNATURES = {
    "pool_open": (c_void_p, [c_int]),
    "pool_close": (None, [c_void_p]),
    "linear": (c_bool, [c_void_p, c_int, POINTER(jobs.Matrix), c_void_p, c_void_p, c_long, c_void_p]),
    "look_up": (None, [c_int, POINTER(jobs.Matrix), c_void_p, c_long, c_void_p]),
    "attention": (None, [c_void_p, c_int, POINTER(jobs.Attention)]),
    "token_bytes": (c_long, [c_int, POINTER(jobs.Model)]),
    "decode": (c_bool, [c_void_p, c_int, POINTER(jobs.Model), POINTER(jobs.Pass)]),
}


class Kernel:
    """One thread at a time may use it. Raises `OSError` if it wasn't built, or was built from other sources."""

    def __init__(self, threads: int | None = None) -> None:
        spec = importlib.util.find_spec(KERNEL)
        if spec is None or spec.origin is None:
            raise OSError("it was not built when maskloop was installed")
        self.library = library = ctypes.CDLL(spec.origin)
        for name, (result, arguments) in _SIGNATURES.items():
            if (function := getattr(library, name, None)) is None:
                raise OSError("it was built for another version of maskloop")
            function.restype, function.argtypes = result, arguments
        self.lanes: int = library.widest_lanes()
        self.arena = Arena()
        self.pool: int = library.pool_open(threads or min(len(os.sched_getaffinity(0)), limits.KERNEL_THREADS))
        if not self.pool:
            raise MemoryError
        # Not at exit: a daemon thread may still be in a pass.
        weakref.finalize(self, _close, library, self.pool, Owner()).atexit = False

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
        """Fills `out`, which is contiguous. jobs.h gives the shapes."""
        (heads, positions, size), (groups, seen, value_size) = q.shape, v.shape
        fits = k.shape == (groups, seen, size) and heads % groups == 0 and (positions <= seen or not causal)
        if not fits or (sinks is not None and sinks.shape != (heads,)):
            raise ValueError(f"attention can't take queries {q.shape}, keys {k.shape} and values {v.shape}")
        k, v, bias = _by_head(k), _by_head(v), None if bias is None else _by_head(bias)
        arrays = np.ascontiguousarray(q), k, v, bias, None if sinks is None else np.ascontiguousarray(sinks), out
        job = jobs.Attention(
            *map(jobs.address, arrays),
            *(heads, groups, positions, seen, size, value_size),
            *[0 if array is None else array.strides[0] // 4 for array in (k, v, bias)],
            causal,
            scale,
        )
        self.library.attention(self.pool, self.lanes, job)


def _close(library: ctypes.CDLL, pool: int, owner: Owner) -> None:
    if owner.is_here:
        library.pool_close(pool)


def _by_head(array: Floats) -> Floats:
    """Contiguous within each head. The filled part of a cache is so already, and isn't copied."""
    return array if array[0].flags.c_contiguous else np.ascontiguousarray(array)
