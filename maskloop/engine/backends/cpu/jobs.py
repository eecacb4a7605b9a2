"""The twins of the structures in jobs.h, which says what each field is."""

from ctypes import Structure, c_double, c_long, c_void_p
from enum import IntEnum
from typing import Any

from numpy.typing import NDArray

CHUNK = 64


class Format(IntEnum):
    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    BITS8 = 3
    BITS4 = 4


def address(array: NDArray[Any] | None) -> int | None:
    """It keeps nothing alive: hold the array for as long as C may read it."""
    return None if array is None else array.ctypes.data


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = (
        *_fields(c_void_p, "weights bias"),
        *_fields(c_long, "inputs outputs panels panel_bytes format group scale_format"),
    )


class Attention(Structure):
    _fields_ = (
        *_fields(c_void_p, "queries keys values bias sinks out"),
        *_fields(c_long, "heads groups positions seen key_size value_size key_stride value_stride bias_stride causal"),
        ("scale", c_double),
    )


class Norm(Structure):
    _fields_ = (("weight", c_void_p), ("epsilon", c_double))


class Layer(Structure):
    _fields_ = (
        *_fields(Matrix, "query key value out gate up down"),
        *_fields(Norm, "attention_norm query_norm key_norm mlp_norm"),
    )


class Model(Structure):
    _fields_ = (
        *_fields(Matrix, "embedding head"),
        ("norm", Norm),
        *_fields(c_void_p, "layers rates"),
        *_fields(c_long, "depth heads groups head_size traditional"),
        *_fields(c_double, "amplitude scale"),
    )


class Segment(Structure):
    _fields_ = (("blocks", c_void_p), *_fields(c_long, "block_tokens page_tokens cached count wanted"))


class Pass(Structure):
    _fields_ = (*_fields(c_void_p, "segments tokens needed logits"), *_fields(c_long, "segment_count count wanted"))
