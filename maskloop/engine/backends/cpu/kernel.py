"""The C library, with its threads, its memory and its packed matrices. jobs.h says what the structures' fields are."""

import contextlib
import ctypes
import importlib.util
import mmap
import os
import weakref
from ctypes import POINTER, Structure, c_bool, c_double, c_int, c_long, c_void_p
from enum import IntEnum
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import ArrayLike, NDArray

from maskloop import limits
from maskloop.process.threads import Owner
from maskloop.sizing.device import KERNEL

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

CHUNK = 64
"""The same as in jobs.h."""
_HUGE = 2 * limits.MIB
_LINE = 64

Format = IntEnum("Format", ["FLOAT32", "BFLOAT16", "FLOAT16", "BITS8", "BITS4"], start=0)
_FLOATS = {mx.float32: Format.FLOAT32, mx.bfloat16: Format.BFLOAT16, mx.float16: Format.FLOAT16}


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
    """Zeros straight from the system, so that freeing them gives them back. Raises `MemoryError`. They take memory as
    they are touched, up to `size`. Huge pages, where there are any, spare a stream of weights its TLB misses, and a new
    cache block most of its page faults."""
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


class PackedMatrix:
    """A weight matrix `[outputs, inputs]` and its bias, in as many bytes as they took, laid out as linear.h says.
    Quantised weights speed up a pass of one position, which waits for memory, but not one of many."""

    def __init__(self, kernel: Kernel, weight: mx.array, bias: mx.array | None = None, affine: Any = None) -> None:
        """`affine` is the weight's layer, if a weight there is its bits times its group's scale, plus an offset."""
        self._kernel, self._lanes = kernel, kernel.lanes
        self.outputs, self.inputs = weight.shape
        self.panel = 2 * self._lanes
        self.panels = -(-self.outputs // self.panel)
        self.job = CMatrix(outputs=self.outputs, panels=self.panels)
        self._weights = self._pack(self._floats(weight) if affine is None else self._quantised(weight, affine))
        self._bias = None
        if bias is not None:
            if bias.shape != (self.outputs,):
                raise ValueError(f"a layer of {self.outputs} outputs has a bias of shape {bias.shape}")
            self._bias = np.pad(np.asarray(bias.astype(mx.float32)), (0, -self.outputs % self.panel))
        self.job.weights, self.job.bias = address(self._weights), address(self._bias)
        self.job.inputs, self.job.panel_bytes = self.inputs, self._weights.nbytes // self.panels
        self.nbytes: int = self._weights.nbytes + (0 if self._bias is None else self._bias.nbytes)

    @classmethod
    def of(cls, kernel: Kernel, layer: Any) -> "PackedMatrix":
        """Packs a linear layer or an embedding. A quantisation that the kernel doesn't run widens to bfloat16."""
        weight, affine = layer.weight, None
        if "scales" in layer:
            bits, group, offsets = layer.bits, layer.group_size, layer.get("biases")
            if layer.mode == "affine" and bits in limits.KERNEL_BITS and group in limits.KERNEL_GROUPS:
                affine = layer
            else:
                weight = mx.dequantize(weight, layer.scales, offsets, group, bits, layer.mode).astype(mx.bfloat16)
        return cls(kernel, weight, layer.get("bias"), affine)

    def apply(self, x: Floats, columns: NDArray[np.intp] | None = None) -> Floats:
        """`[..., inputs]` to `[..., outputs]`; or to `[..., len(columns)]`, reading only the panels that hold those."""
        if x.shape[-1] != self.inputs:
            raise ValueError(f"a layer of {self.inputs} inputs was given {x.shape[-1]}")
        x = np.ascontiguousarray(x, np.float32)
        y = np.empty((*x.shape[:-1], self.panels * self.panel), np.float32)
        needed = None if columns is None else self.panels_of(columns)
        arguments = address(x), address(y), x.size // self.inputs, address(needed)
        if not self._kernel.library.linear(self._kernel.pool, self._lanes, self.job, *arguments):
            raise MemoryError
        return y[..., : self.outputs] if columns is None else y.take(columns, axis=-1)

    def rows(self, ids: ArrayLike) -> Floats:
        """The matrix's rows, `[*ids.shape, inputs]`: a tied embedding needs no second copy."""
        known = self.checked(ids)
        rows = np.empty((*known.shape, self.inputs), np.float32)
        self._kernel.library.look_up(self._lanes, self.job, address(known), known.size, address(rows))
        return rows

    def panels_of(self, ids: ArrayLike) -> Bytes:
        """For each panel, whether it holds one of these outputs."""
        needed = np.zeros(self.panels, np.uint8)
        needed[self.checked(ids) // self.panel] = 1
        return needed

    def checked(self, ids: ArrayLike) -> NDArray[np.intp]:
        """Ids of outputs, fit to hand to C. Raises `ValueError` if one is not."""
        known = np.asarray(ids, np.intp, order="C")
        if known.size and known.view(np.uintp).max() >= self.outputs:
            stray = known[(known < 0) | (known >= self.outputs)][0]
            raise ValueError(f"token id {stray} is outside the model's vocabulary of {self.outputs}")
        return known

    def _floats(self, weight: mx.array) -> list[NDArray[Any]]:
        if weight.dtype not in _FLOATS or (weight.dtype == mx.bfloat16 and self.inputs % 2):
            weight = weight.astype(mx.float32)
        self.job.format = _FLOATS[weight.dtype]
        bits = np.ascontiguousarray(_bits(weight))
        return [(bits if weight.dtype == mx.float16 else bits.view(np.uint32))[:, None]]

    def _quantised(self, words: mx.array, affine: Any) -> list[NDArray[Any]]:
        self.inputs = words.shape[1] * 32 // affine.bits
        scales, offsets = affine.scales, affine.get("biases")
        shape = self.outputs, self.inputs / affine.group_size
        if words.dtype != mx.uint32 or not scales.shape == offsets.shape == shape:
            raise ValueError(f"weights of shape {words.shape} in {affine.bits} bits can't have {scales.shape} scales")
        if scales.dtype != offsets.dtype or scales.dtype not in _FLOATS:
            scales, offsets = scales.astype(mx.float32), offsets.astype(mx.float32)
        self.job.format = {8: Format.BITS8, 4: Format.BITS4}[affine.bits]
        self.job.group, self.job.scale_format = affine.group_size, _FLOATS[scales.dtype]
        return [_bits(array).reshape(*scales.shape, -1) for array in (scales, offsets, words)]

    def _pack(self, parts: list[NDArray[Any]]) -> Bytes:
        """Each part is `[outputs, groups, units]`. A panel holds, for each group, each part's `[units, panel]`."""
        groups, whole = parts[0].shape[1], self.outputs // self.panel
        sizes = [part[0, 0].nbytes * self.panel for part in parts]
        packed = self._kernel.arena.take(self.panels * groups * sum(sizes)).reshape(self.panels, groups, -1)
        for part, place in zip(parts, np.split(packed, np.cumsum(sizes[:-1], dtype=int), axis=2), strict=True):
            target = place.view(part.dtype).reshape(self.panels, groups, -1, self.panel).transpose(0, 3, 1, 2)
            target[:whole] = part[: whole * self.panel].reshape(target[:whole].shape)
            target[whole:, : self.outputs % self.panel] = part[whole * self.panel :]
        return packed


def _bits(array: mx.array) -> NDArray[Any]:
    """The array in numpy, which has no bfloat16 and so takes that as 16-bit integers."""
    return np.asarray(array.view(mx.uint16) if array.dtype == mx.bfloat16 else array)
