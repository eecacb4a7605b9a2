"""One row's ordinary mlx-lm caches, and the ways to take them back to an earlier token.

Plain attention trims. A sliding window trims until it wraps; after that only the tail of a step of several
tokens can come off. Recurrent state can't be cut at all, so it goes back to a checkpoint, or to the start,
and the row replays the tokens between.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import CacheList, KVCache, RotatingKVCache


class RowCache:
    def __init__(self, make_layers: Callable[[], list[Any]]) -> None:
        self._make_layers = make_layers
        self.layers = make_layers()
        self.length = 0
        self._last_step = 0
        self._checkpoint: tuple[int, dict[int, Any]] | None = None

    def advance(self, count: int) -> None:
        """The model has just run `count` tokens through the layers."""
        self.length += count
        self._last_step = count

    def state(self) -> list[Any]:
        """A tree of arrays. Evaluate it after every step, or unevaluated state piles up a graph."""
        return [part.state for part in self._parts()]

    def checkpoint(self) -> None:
        """Save the state that can't be cut, so that a rewind to here or later needn't start again."""
        parts = list(self._parts())
        saved = {}
        if any(type(part) not in (KVCache, RotatingKVCache) for part in parts):
            saved = {i: copy.deepcopy(part) for i, part in enumerate(parts) if type(part) is not KVCache}
        self._checkpoint = self.length, saved

    def rewind(self, length: int) -> None:
        """Go back to `length` tokens, or further if that can't be done exactly: read `.length` afterwards."""
        if length >= self.length or self._cut(length, {}):
            return
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint is None or checkpoint[0] > length or not self._cut(*checkpoint):
            self.layers, self.length, self._last_step = self._make_layers(), 0, 0

    def clone(self) -> "RowCache":
        """MLX copies an array's memory only when one of the two caches writes to it."""
        twin = copy.copy(self)
        twin.layers, twin._checkpoint = copy.deepcopy(self.layers), None
        return twin

    def bytes_per_token(self) -> int:
        """What one more token costs in the layers that grow, taking none to slide."""
        grown = [part for part in self._parts() if isinstance(getattr(part, "keys", None), mx.array)]
        return sum(part.nbytes // part.keys.shape[2] for part in grown)

    def _cut(self, length: int, saved: dict[int, Any]) -> bool:
        count = self.length - length
        parts = list(self._parts())
        if not all(i in saved or self._can_cut(part, count) for i, part in enumerate(parts)):
            return False
        for i, part in enumerate(parts):
            if i in saved:
                part.__dict__ = saved[i].__dict__
            elif part.is_trimmable():
                part.trim(count)
            else:
                part.keys, part.values = part.keys[..., :-count, :], part.values[..., :-count, :]
                part.offset -= count
                part._idx -= count
        if self._checkpoint and self._checkpoint[0] > length:
            self._checkpoint = None
        self.length, self._last_step = length, 0
        return True

    def _can_cut(self, part: Any, count: int) -> bool:
        if type(part) is RotatingKVCache:
            return bool(part.is_trimmable()) or count < self._last_step
        return type(part) is KVCache

    def _parts(self) -> Iterator[Any]:
        for layer in self.layers:
            yield from layer.caches if isinstance(layer, CacheList) else (layer,)
