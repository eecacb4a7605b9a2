"""The twins of the structures in native/jobs.h, which says what their fields are."""

from ctypes import CFUNCTYPE, POINTER, Structure, c_bool, c_char_p, c_double, c_long, c_void_p
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskloop import limits

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

CHUNK = limits.KERNEL_CHUNK

Format = IntEnum("Format", ["FLOAT32", "BFLOAT16", "FLOAT16", "BFLOAT16_DOT", "INT16", "BITS8", "BITS4"], start=0)
Activation = IntEnum("Activation", ["SILU", "GELU"], start=0)


def address(array: NDArray[Any] | None) -> int | None:
    """An address keeps nothing alive, so hold the array for as long as C may read it."""
    return None if array is None else array.ctypes.data


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class CMatrix(Structure):
    _fields_ = (
        *_fields(c_void_p, "weights bias balance squares scales"),
        *_fields(c_long, "inputs outputs experts panels panel_bytes format group run scale_format affine"),
    )


class CSource(Structure):
    _fields_ = (*_fields(c_void_p, "weights scales offsets"), ("format", c_long))


class CLinear(Structure):
    _fields_ = (*_fields(c_void_p, "x order routes needed y"), *_fields(c_long, "rows route_count"))


class CAttention(Structure):
    _fields_ = (
        *_fields(c_void_p, "queries keys values bias sinks out"),
        *_fields(c_long, "heads groups positions seen key_size value_size key_stride value_stride bias_stride causal"),
        ("scale", c_double),
    )


class CNorm(Structure):
    _fields_ = (*_fields(c_void_p, "weight bias"), ("epsilon", c_double))


class CRotation(Structure):
    _fields_ = (("rates", c_void_p), *_fields(c_long, "pairs traditional"), ("amplitude", c_double))


class CLayer(Structure):
    _fields_ = (
        *_fields(CMatrix, "query key value out gate up down router"),
        *_fields(CNorm, "attention_norm query_norm key_norm attention_out_norm mlp_norm mlp_out_norm"),
        *_fields(c_long, "rotation slides ordinal chosen"),
    )


class CModel(Structure):
    _fields_ = (
        *_fields(CMatrix, "embedding head"),
        ("norm", CNorm),
        *_fields(c_void_p, "layers rotations"),
        *_fields(c_long, "depth sliding_depth rotation_count heads groups head_size window activation"),
        *_fields(c_long, "parallel renormalise"),
        *_fields(c_double, "attention_scale embedding_scale residual_scale"),
    )


class CSegment(Structure):
    _fields_ = (("blocks", c_void_p * 2), ("block_tokens", c_long * 2), *_fields(c_long, "cached count wanted"))


class CPass(Structure):
    _fields_ = (
        *_fields(c_void_p, "segments tokens needed logits hidden feature_rows features positions axes"),
        *_fields(c_long, "segment_count count wanted feature_depth feature_count"),
    )


class CActivating(Structure):
    _fields_ = (*_fields(c_void_p, "x y"), *_fields(c_long, "count activation"))


class CKernels(Structure):
    _fields_ = (
        ("name", c_char_p),
        *_fields(c_long, "panel bfloat16_format"),
        ("pack", CFUNCTYPE(None, c_void_p, POINTER(CMatrix), POINTER(CSource))),
        ("look_up", CFUNCTYPE(None, POINTER(CMatrix), c_void_p, c_long, c_void_p)),
        ("linear", CFUNCTYPE(c_bool, c_void_p, POINTER(CMatrix), POINTER(CLinear))),
        ("attention", CFUNCTYPE(None, c_void_p, POINTER(CAttention))),
        ("activate", CFUNCTYPE(None, c_void_p, POINTER(CActivating))),
        ("token_bytes", CFUNCTYPE(c_long, POINTER(CModel))),
        ("decode", CFUNCTYPE(c_bool, c_void_p, POINTER(CModel), POINTER(CPass))),
    )
