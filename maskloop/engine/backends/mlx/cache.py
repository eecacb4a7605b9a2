"""One row's ordinary mlx-lm caches, and the ways to take them back to an earlier token.

Plain attention trims. A sliding window trims until it wraps; after that only the tail of a step of several
tokens can come off. Recurrent state can't be cut at all, so it goes back to a checkpoint, or to the start,
and the row replays the tokens between.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any, cast

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, CacheList, ChunkedKVCache, KVCache, RotatingKVCache

from maskloop import limits
from maskloop.engine.backends.mlx.allocator import Allocator
from maskloop.sizing.model.cache import Cache, Layer


class LayerCaches:
    """See `maskloop.engine.backends.protocol.RowCache`."""

    def __init__(self, make_layers: Callable[[], list[Any]], allocator: Allocator) -> None:
        self._allocator = allocator
        self._make_layers = make_layers
        self.layers = make_layers()
        self.length = 0
        self._last_step = 0
        self._checkpoints: dict[bool, tuple[int, dict[int, Any]]] = {}
        """By whether it is the lasting one: a length, and the layers' state there."""

    def advance(self, count: int) -> None:
        """The model has just run `count` tokens through the layers."""
        self.length += count
        self._last_step = count

    def state(self) -> list[Any]:
        """A tree of arrays."""
        return [part.state for part in self._parts()]

    def settle(self) -> None:
        """Call it after every step, or unevaluated state piles up a graph."""
        mx.eval(self.state())

    def close(self) -> None:
        self.layers.clear()
        self._checkpoints = {}

    @property
    def trims(self) -> bool:
        return all(type(part) in (KVCache, RotatingKVCache) and part.is_trimmable() for part in self._parts())

    @property
    def cuts_anywhere(self) -> bool:
        return all(type(part) is KVCache for part in self._parts())

    def checkpoint(self, *, lasting: bool = False) -> None:
        parts = list(self._parts())
        saved = {}
        if lasting or any(type(part) not in (KVCache, RotatingKVCache) for part in parts):
            saved = {i: copy.deepcopy(part) for i, part in enumerate(parts) if type(part) is not KVCache}
        self._checkpoints[lasting] = self.length, saved

    def drop_checkpoint(self) -> None:
        self._checkpoints.pop(True, None)

    def rewind(self, length: int) -> None:
        if length >= self.length or self._cut(length, {}):
            return
        brief = self._checkpoints.pop(False, None)
        earlier = [each for each in (brief, self._checkpoints.get(True)) if each and each[0] <= length]
        if not any(self._cut(*each) for each in sorted(earlier, key=lambda each: -each[0])):
            self.layers, self.length, self._last_step, self._checkpoints = self._make_layers(), 0, 0, {}

    def clone(self) -> "LayerCaches":
        """MLX copies an array's memory only when one of the two caches writes to it."""
        twin = copy.copy(self)
        twin.layers, twin._checkpoints = copy.deepcopy(self.layers), {}
        return twin

    def fork(self) -> "LayerCaches":
        twin = self.clone()
        twin._checkpoints = {lasting: each for lasting, each in self._checkpoints.items() if lasting}
        return twin

    def make_room(self, count: int) -> None:
        """For `count` more tokens, in whole blocks, so that the bytes held depend on the length alone."""
        slots = -(-(self.length + count) // limits.CACHE_BLOCK) * limits.CACHE_BLOCK
        for part in self._parts():
            part.step = slots - self.length  # What mlx-lm adds when a layer is full.
            if type(part) is KVCache and part.keys is not None and part.offset + count > part.keys.shape[2]:
                _resize(part, slots, self._allocator)

    def compact(self) -> None:
        slots = (self.length // limits.CACHE_BLOCK + 1) * limits.CACHE_BLOCK
        for part in self._parts():
            if type(part) in (KVCache, RotatingKVCache) and part.keys is not None and part.keys.shape[2] > slots:
                _resize(part, slots, self._allocator)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts())

    def layout(self) -> Cache:
        """How caches like this one grow. It must hold some tokens."""
        layers, state = [], 0
        for part in self._parts():
            if isinstance(getattr(part, "keys", None), mx.array):
                window = getattr(part, "max_size", None)
                if isinstance(part, ChunkedKVCache):
                    window = part.chunk_size + limits.CACHE_BLOCK
                layers.append(Layer(part.nbytes // part.keys.shape[2], window))
            elif isinstance(part, ArraysCache):
                state += part.nbytes
            elif part.nbytes:  # One model's own kind. It is taken to grow as it has so far.
                layers.append(Layer(part.nbytes // limits.CACHE_BLOCK))
                state += part.nbytes
        return Cache(tuple(layers), state, limits.CACHE_BLOCK)

    def _cut(self, length: int, saved: dict[int, Any]) -> bool:
        count = self.length - length
        parts = list(self._parts())
        if not all(i in saved or self._can_cut(part, count) for i, part in enumerate(parts)):
            return False
        for i, part in enumerate(parts):
            if i in saved:
                part.__dict__ = copy.deepcopy(saved[i]).__dict__
            elif part.is_trimmable():
                part.trim(count)
            else:
                part.keys, part.values = part.keys[..., :-count, :], part.values[..., :-count, :]
                part.offset -= count
                part._idx -= count
        self._checkpoints = {lasting: each for lasting, each in self._checkpoints.items() if each[0] <= length}
        self.length, self._last_step = length, 0
        return True

    def _can_cut(self, part: Any, count: int) -> bool:
        if type(part) is RotatingKVCache:
            return bool(part.is_trimmable()) or count < self._last_step
        return type(part) is KVCache

    def _parts(self) -> Iterator[Any]:
        for layer in self.layers:
            yield from layer.caches if isinstance(layer, CacheList) else (layer,)


def settle(output: mx.array, part: ArraysCache) -> mx.array:
    """A recurrent layer's output, made to wait for its new state. Left for later, every layer's state would keep
    that layer's activations until the pass ended, and a slice of its input would keep all of it for longer."""
    state: list[Any] = [None if array is None else mx.contiguous(array) for array in part.cache]
    part.cache = state
    waiting: Any = mx.depends([output], [array for array in state if array is not None])
    return cast(mx.array, waiting[0])


def _resize(part: Any, slots: int, allocator: Allocator) -> None:
    """One array at a time, and its old buffer is let go. Within a pass, the whole cache could exist twice."""
    padding = [(0, 0), (0, 0), (0, slots - part.offset), (0, 0)]
    for name in ("keys", "values"):
        setattr(part, name, mx.pad(getattr(part, name)[..., : part.offset, :], padding))
        mx.eval(getattr(part, name))
        allocator.give_back()
