"""The C library, its threads and memory, and the twins of the structures in jobs.h, which says what each field is."""

import contextlib
import ctypes
import importlib.util
import mmap
import os
import weakref
from ctypes import POINTER, Structure, c_bool, c_double, c_int, c_long, c_void_p
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskloop import limits
from maskloop.process.threads import Owner
from maskloop.sizing.device import KERNEL

Floats = NDArray[np.float32]

CHUNK = 64
"""The same as in jobs.h."""
Bytes = NDArray[np.uint8]

_HUGE = 2 * limits.MIB
_LINE = 64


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


def _close(library: ctypes.CDLL, pool: int, owner: Owner) -> None:
    if owner.is_here:
        library.pool_close(pool)


def pages(size: int) -> Bytes:
    """Zeros straight from the system, so that freeing them gives them back. Raises `MemoryError`.

    They take memory as they are touched, and never more than `size`. Huge pages, where there are any, spare a stream
    of weights its TLB misses, and a new cache block most of its page faults.
    """
    try:
        mapping = mmap.mmap(-1, size + _HUGE * (size >= _HUGE), flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"the system refused {size:,} bytes") from error
    whole = np.frombuffer(mapping, np.uint8)
    if size < _HUGE:
        return whole
    start = -whole.ctypes.data % _HUGE
    with contextlib.suppress(OSError, AttributeError):  # A system without huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size // _HUGE * _HUGE)
    return whole[start : start + size]


class Arena:
    """Lays arrays end to end, so that small ones share huge pages. A slab is freed with the last of its arrays."""

    def __init__(self) -> None:
        self._rest: Bytes = np.empty(0, np.uint8)

    def take(self, size: int) -> Bytes:
        """Zeros, from the start of a cache line."""
        if size >= limits.KERNEL_SLAB_BYTES:
            return pages(size)
        if size > len(self._rest):
            self._rest = pages(limits.KERNEL_SLAB_BYTES)
        taken, self._rest = self._rest[:size], self._rest[size + -size % _LINE :]
        return taken
