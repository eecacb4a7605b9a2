"""The C library, its threads, and the twins of the structures in jobs.h, which says what each field is."""

import ctypes
import importlib.util
import os
import weakref
from ctypes import POINTER, Structure, c_bool, c_double, c_int, c_long, c_void_p
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskloop import limits
from maskloop.engine.backends.cpu.pages import Arena
from maskloop.process.owner import Owner
from maskloop.sizing.device import KERNEL

Floats = NDArray[np.float32]

CHUNK = 64
"""The same as in jobs.h."""


class Format(IntEnum):
    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    BITS8 = 3
    BITS4 = 4


def address(array: NDArray[Any] | None) -> int | None:
    """An address keeps nothing alive, so hold the array for as long as C may read it."""
    return None if array is None else array.ctypes.data


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class CMatrix(Structure):
    _fields_ = (
        *_fields(c_void_p, "weights bias"),
        *_fields(c_long, "inputs outputs panels panel_bytes format group scale_format"),
    )


class CAttention(Structure):
    _fields_ = (
        *_fields(c_void_p, "queries keys values bias sinks out"),
        *_fields(c_long, "heads groups positions seen key_size value_size key_stride value_stride bias_stride causal"),
        ("scale", c_double),
    )


class CNorm(Structure):
    _fields_ = (("weight", c_void_p), ("epsilon", c_double))


class CLayer(Structure):
    _fields_ = (
        *_fields(CMatrix, "query key value out gate up down"),
        *_fields(CNorm, "attention_norm query_norm key_norm mlp_norm"),
    )


class CModel(Structure):
    _fields_ = (
        *_fields(CMatrix, "embedding head"),
        ("norm", CNorm),
        *_fields(c_void_p, "layers rates"),
        *_fields(c_long, "depth heads groups head_size traditional"),
        *_fields(c_double, "amplitude scale"),
    )


class CSegment(Structure):
    _fields_ = (("blocks", c_void_p), *_fields(c_long, "block_tokens page_tokens cached count wanted"))


class CPass(Structure):
    _fields_ = (*_fields(c_void_p, "segments tokens needed logits"), *_fields(c_long, "segment_count count wanted"))


_SIGNATURES = {
    "pool_open": (c_void_p, [c_int]),
    "pool_close": (None, [c_void_p]),
    "linear": (c_bool, [c_void_p, c_int, POINTER(CMatrix), c_void_p, c_void_p, c_long, c_void_p]),
    "look_up": (None, [c_int, POINTER(CMatrix), c_void_p, c_long, c_void_p]),
    "attention": (None, [c_void_p, c_int, POINTER(CAttention)]),
    "token_bytes": (c_long, [c_int, POINTER(CModel)]),
    "decode": (c_bool, [c_void_p, c_int, POINTER(CModel), POINTER(CPass)]),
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
        # The pool stays open at exit, since a daemon thread may still be in a pass.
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
        job = CAttention(
            *map(address, arrays),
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
    """The array, made contiguous within each head. The filled part of a cache is so already, and isn't copied."""
    return array if array[0].flags.c_contiguous else np.ascontiguousarray(array)
