"""Where logits are masked and sampled.

The sampler is written once, against the functions that numpy and MLX share (`xp`). On a GPU those are MLX's,
and join the forward pass's graph. On a CPU they are numpy's, over the same memory: MLX's sort, softmax and
select are several times slower there. This module holds what the two do differently.
"""

from types import ModuleType
from typing import Any, Protocol

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from maskloop.grammar.match.pooling import unpacked
from maskloop.grammar.protocol import Pools, Position

Array = Any
"""An `mx.array` or a numpy array, by the backend."""

TokenIds = NDArray[np.intp]

_MINUS_INFINITY = np.float32(-np.inf).view(np.int32)


def is_watched(position: Position) -> bool:
    """Whether it matters what the model would have written with no mask. Inside a key, it doesn't."""
    slot = position.slot
    return slot is not None and not (slot.is_key and slot.size)


def few_tokens(position: Position, most: int) -> TokenIds | None:
    """The ids whose logits a position reads, if there are some, and no more than `most`. One may come twice."""
    if position.mask is None or is_watched(position):
        return None
    packed = np.frombuffer(position.mask, np.uint8)
    if not 0 < np.count_nonzero(packed) <= most:
        return None
    (places,) = packed.nonzero()
    rows, bits = np.unpackbits(packed[places, None], axis=1, bitorder="little").nonzero()
    ids: TokenIds = places[rows] * 8 + bits
    if position.pools:
        ids = np.concatenate([ids, unpacked(position.pools)[0]])
    return ids if len(ids) <= most else None


def on_host(logits: Array) -> NDArray[np.float32]:
    return np.asarray(logits, np.float32)


def log_total(xp: ModuleType, logits: Array) -> Array:
    """The logarithm of the sum of their exponentials."""
    peak = logits.max()
    return peak + xp.log(xp.exp(logits - peak).sum())


class Backend(Protocol):
    xp: ModuleType

    def take(self, logits: Array) -> Array:
        """The model's logits, as float32."""

    def allow(self, logits: Array, mask: bytes, pools: Pools | None = None) -> Array:
        """`[vocab]` logits, pooled, and with -inf where the packed mask has a 0. Selects, since inf - inf is NaN."""

    def gumbel(self, seed: int, position: int, size: int) -> Array:
        """Finite Gumbel noise that depends on nothing but its arguments."""

    def finish(self, *arrays: Array) -> None:
        """Compute all of `arrays`, in one go."""


class DeviceBackend:
    xp: ModuleType = mx

    def __init__(self) -> None:
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
        self._bits_of_byte = mx.array(bits.astype(bool))

    def take(self, logits: mx.array) -> mx.array:
        return logits.astype(mx.float32)

    def allow(self, logits: mx.array, mask: bytes, pools: Pools | None = None) -> mx.array:
        allowed = self._bits_of_byte[mx.array(np.frombuffer(mask, np.uint8))]
        masked = mx.where(allowed.reshape(-1)[: logits.size], logits, -mx.inf)
        if pools:
            donors, heirs = mx.array(unpacked(pools))
            peaks = mx.maximum(masked, -1e30).at[heirs].maximum(logits[donors])
            masked = peaks + mx.log(mx.exp(masked - peaks).at[heirs].add(mx.exp(logits[donors] - peaks[heirs])))
            masked[donors] = -mx.inf
        return masked

    def gumbel(self, seed: int, position: int, size: int) -> mx.array:
        key = mx.array(np.random.SeedSequence([seed, position]).generate_state(2))
        return -mx.log(-mx.log(mx.maximum(mx.random.uniform(shape=(size,), key=key), 1e-30)))

    def finish(self, *arrays: mx.array) -> None:
        mx.eval(arrays)


class HostBackend:
    xp: ModuleType = np

    def take(self, logits: Array) -> Array:
        return np.asarray(logits.astype(mx.float32)) if isinstance(logits, mx.array) else logits

    def allow(self, logits: Array, mask: bytes, pools: Pools | None = None) -> Array:
        allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=logits.size, bitorder="little")
        bits = np.asarray(logits, np.float32).view(np.int32) ^ _MINUS_INFINITY  # `np.where` takes twice as long.
        bits *= allowed
        bits ^= _MINUS_INFINITY
        masked = bits.view(np.float32)
        if pools:
            donors, heirs = unpacked(pools)
            np.logaddexp.at(masked, heirs, logits[donors])
            masked[donors] = -np.inf
        return masked

    def gumbel(self, seed: int, position: int, size: int) -> Array:
        uniform = np.random.default_rng([seed, position]).random(size, np.float32)
        return -np.log(-np.log(np.maximum(uniform, 1e-30)))

    def finish(self, *arrays: Array) -> None:
        """numpy has computed them already."""
