"""One row's cache, and the ways to take it back to an earlier token.

A cache has a *part* for each layer, or several for a layer that has several mixers. Full attention can be cut anywhere.
A sliding window can be cut only while it still holds the tokens before the cut. Recurrent state can't be cut at all, so
it goes back to a checkpoint, or to the start, and the row replays the tokens between.

A row that runs alone holds ordinary mlx-lm caches. While it decodes beside others, its attention parts are in a slot
(see slots.py), and its recurrent state is one row of arrays that it shares with them.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, CacheList, ChunkedKVCache, KVCache, RotatingKVCache, make_prompt_cache

from maskloop import limits
from maskloop.engine.backends.mlx import internals
from maskloop.engine.backends.mlx.allocator import Allocator, placement
from maskloop.sizing.model.cache import Cache, Layer

if TYPE_CHECKING:
    from maskloop.engine.backends.mlx.slots import RowSlot

Parts = dict[int, Any]
"""mlx-lm's cache objects, by their place among the model's parts."""


class ModelCaches:
    def __init__(self, model: internals.Module, allocator: Allocator) -> None:
        self.allocator = allocator
        self._model = model
        self.template = self.empty_layers()
        """An empty cache for each layer, as the model wants them nested."""
        parts = self.empty_parts()
        self.count = len(parts)
        self.recurrent = [i for i, part in parts.items() if type(part) is ArraysCache]
        self.sliding = [i for i, part in parts.items() if type(part) is RotatingKVCache]
        self.windows: dict[int, int | None] = {i: None for i, part in parts.items() if type(part) is KVCache}
        """The parts that a slot can hold, each with its window."""
        self.all_full = len(self.windows) == self.count
        self.all_attention = len(self.windows) + len(self.sliding) == self.count
        self.windows |= {i: parts[i].max_size for i in self.sliding if not parts[i].keep}
        self.all_known = len(self.windows) + len(self.recurrent) == self.count
        self.least_window: float = min((parts[i].max_size for i in self.sliding), default=float("inf"))
        self.layout = Cache(())
        """How a cache grows. It is known once the model has run."""
        self._open = WeakValueDictionary[int, LayerCaches]()
        self._serials = count()

    def empty_layers(self) -> list[Any]:
        return make_prompt_cache(self._model)

    def empty_parts(self) -> Parts:
        return dict(enumerate(part for layer in self.empty_layers() for part in parts_of(layer)))

    def register(self, cache: "LayerCaches") -> None:
        self._open[next(self._serials)] = cache

    def open(self) -> list["LayerCaches"]:
        """The open caches, oldest first, without any that was dropped unclosed."""
        return [cache for cache in self._open.values() if cache.length]


@dataclass(eq=False)
class RecurrentState:
    """One row's state in every recurrent part. A pass makes a new one, so clones and checkpoints just share it."""

    parts: Parts
    """Their arrays are `[rows, ...]`, for all the rows that ran together."""
    index: int = 0
    rows: int = 1

    @classmethod
    def stack(cls, states: Sequence["RecurrentState"]) -> Parts:
        """Parts for a pass to write to, with the rows in this order. Rows that ran together last time aren't copied."""
        first = states[0]
        if first.rows == len(states) and all(s.parts is first.parts and s.index == i for i, s in enumerate(states)):
            return {i: _copy(part) for i, part in first.parts.items()}
        stacked = {i: copy.copy(part) for i, part in first.parts.items()}
        for i, part in stacked.items():
            part.cache = [
                None if array is None else mx.concatenate([s.parts[i][n][s.index : s.index + 1] for s in states])
                for n, array in enumerate(part.cache)
            ]
        return stacked

    @property
    def nbytes(self) -> int:
        return int(sum(part.nbytes for part in self.parts.values())) // self.rows

    def separate(self) -> None:
        """Copies the row out, so that it no longer keeps the other rows' state alive. A slice would be only a view."""
        index, self.parts = mx.array([self.index]), {i: copy.copy(part) for i, part in self.parts.items()}
        for part in self.parts.values():
            part.cache = [None if array is None else array[index] for array in part.cache]
        self.index, self.rows = 0, 1


@dataclass(frozen=True)
class _CacheCheckpoint:
    length: int
    state: RecurrentState
    parts: Parts
    """Copies of those that can't be cut back. Sliding parts that are in a slot are copied only if they have to be."""
    needs_sliding: bool


class LayerCaches:
    """See `maskloop.engine.backends.protocol.RowCache`."""

    def __init__(self, model: ModelCaches) -> None:
        self._model, self.cuts_anywhere = model, model.all_full
        self.clear()
        model.register(self)

    def clear(self) -> None:
        self.length = 0
        self.own = self._model.empty_parts()
        """The parts that the row holds itself: those that are neither recurrent nor in its slot."""
        self.state = RecurrentState({i: self.own.pop(i) for i in self._model.recurrent})
        self.slot: RowSlot | None = None
        self.last_width = 0
        """The tokens of its last pass, until it is rewound."""
        self._checkpoints: dict[bool, _CacheCheckpoint] = {}
        """By whether it is the lasting one."""
        self._nbytes: int | None = None

    close = clear

    @property
    def nbytes(self) -> int:
        """In a slot, they are the bytes that the row would hold alone. groups.py accounts for the padding."""
        if self.slot:
            return self._model.layout.bytes(self.length, max(self.last_width, 1))
        if self._nbytes is None:
            self._nbytes = self.state.nbytes + sum(part.nbytes for part in self.own.values())
        return self._nbytes

    @property
    def checkpoint_bytes(self) -> int:
        """An upper bound."""
        return self.nbytes if True in self._checkpoints else 0

    @property
    def trims(self) -> bool:
        if self.slot and self.slot.floor:
            return False
        return self._model.all_attention and self.length < self._model.least_window

    def checkpoint(self, *, lasting: bool = False) -> None:
        # Attention alone can always be cut back into its last pass.
        needs_copies = lasting or not self._model.all_attention
        saved = {i: part for i, part in self.own.items() if type(part) is not KVCache} if needs_copies else {}
        saved = _copies(saved)
        with placement(on_host=self._model.allocator.on_host):
            if shed := [array for part in saved.values() for array in internals.shed(part)]:
                mx.async_eval(shed)
        self._checkpoints[lasting] = _CacheCheckpoint(self.length, self.state, saved, needs_copies)

    def drop_checkpoint(self) -> None:
        self._checkpoints.pop(True, None)

    def rewind(self, length: int) -> None:
        if length >= self.length or (length > 0 and not self.state.parts and self._cut(length, {})):
            return
        brief = self._checkpoints.pop(False, None)
        earlier = [each for each in (brief, self._checkpoints.get(True)) if each and 0 < each.length <= length]
        for checkpoint in sorted(earlier, key=lambda each: -each.length):
            if self._cut(checkpoint.length, checkpoint.parts):
                self.state = checkpoint.state
                return
        self.clear()

    def clone(self) -> "LayerCaches":
        """MLX copies an array only when one of the two writes to it. A slot is copied before the next pass."""
        twin = copy.copy(self)
        twin.own, twin._checkpoints = _copies(self.own), {}
        twin.slot = self.slot and replace(self.slot, must_leave=True)
        self._model.register(twin)
        return twin

    def fork(self) -> "LayerCaches":
        twin = self.clone()
        twin._checkpoints = {lasting: each for lasting, each in self._checkpoints.items() if lasting}
        return twin

    def compact(self) -> None:
        if self.slot:  # Another request may be taking the cache over, and must not inherit what was cut off.
            self.slot.must_leave = True
        tokens = (self.length // limits.CACHE_BLOCK + 1) * limits.CACHE_BLOCK
        for part in self.own.values():
            if type(part) in (KVCache, RotatingKVCache) and part.keys is not None and part.keys.shape[2] > tokens:
                self._resize(part, tokens)

    def make_room(self, count: int) -> None:
        """Grows to fit `count` more tokens, in whole blocks, so that the bytes held depend on the length alone."""
        tokens = -(-(self.length + count) // limits.CACHE_BLOCK) * limits.CACHE_BLOCK
        for part in self.own.values():
            part.step = tokens - self.length  # This is what mlx-lm adds when a layer is full.
            if type(part) is KVCache and part.keys is not None and part.offset + count > part.keys.shape[2]:
                self._resize(part, tokens)

    def advance(self, count: int, state: RecurrentState) -> None:
        """The model has just run `count` tokens through the layers."""
        if False in self._checkpoints and self._checkpoints[False].length < self.length:
            del self._checkpoints[False]
        self.length, self.last_width, self.state, self._nbytes = self.length + count, count, state, None
        if self.slot:
            self.slot.floor = self.floor_at(self.length)

    def leave_slot(self) -> None:
        """Call it once the row holds all its parts again."""
        self.slot, self._nbytes = None, None

    def floor_at(self, length: int) -> int:
        """What `RowSlot.floor` will be, once the slot has been filled to `length`."""
        assert self.slot
        wraps = length > self._model.least_window + limits.WINDOW_MARGIN
        return max(self.slot.floor, length - limits.WINDOW_MARGIN if wraps else 0)

    def checkpoints_in_slot(self) -> list[_CacheCheckpoint]:
        """The checkpoints that count on the slot for their sliding parts."""
        if not (self.slot and self._model.sliding):
            return []
        first, floor = self._model.sliding[0], max(self.slot.floor, 1)
        return [c for c in self._checkpoints.values() if c.needs_sliding and first not in c.parts and c.length >= floor]

    def states(self) -> Iterator[RecurrentState]:
        yield self.state
        yield from (checkpoint.state for checkpoint in self._checkpoints.values())

    def layout(self) -> Cache:
        """How caches like this one grow. It must hold some tokens, and have no slot."""
        layers, state = [], self.state.nbytes
        for part in self.own.values():
            if isinstance(getattr(part, "keys", None), mx.array):
                window = getattr(part, "max_size", None)
                if isinstance(part, ChunkedKVCache):
                    window = part.chunk_size + limits.CACHE_BLOCK
                layers.append(Layer(part.nbytes // part.keys.shape[2], window))
            elif isinstance(part, ArraysCache):
                state += part.nbytes
            elif part.nbytes:  # This kind is one model's own. It is taken to grow as it has so far.
                layers.append(Layer(part.nbytes // limits.CACHE_BLOCK))
                state += part.nbytes
        return Cache(tuple(layers), state, limits.CACHE_BLOCK)

    def _cut(self, length: int, saved: Parts) -> bool:
        """Goes back to `length`, with the `saved` parts in place of its own, if all the others can be cut."""
        count = self.length - length
        if not all(i in saved or internals.can_cut(part, count) for i, part in self.own.items()):
            return False
        slides_in_slot = any(i not in saved and i not in self.own for i in self._model.sliding[:1])
        if self.slot and slides_in_slot and length < self.slot.floor:
            return False
        for i in self.own.keys() - saved.keys():
            internals.cut(self.own[i], count)
        self.own |= _copies(saved)
        self._checkpoints = {lasting: each for lasting, each in self._checkpoints.items() if each.length <= length}
        self.length, self.last_width, self._nbytes = length, 0, None
        return True

    def _resize(self, part: Any, tokens: int) -> None:
        """One array at a time, and its old buffer is let go. Within a pass, the whole cache could exist twice."""
        padding = [(0, 0), (0, 0), (0, tokens - part.offset), (0, 0)]
        with placement(on_host=self._model.allocator.on_host):
            for name in ("keys", "values"):
                setattr(part, name, mx.pad(getattr(part, name)[..., : part.offset, :], padding))
                mx.eval(getattr(part, name))
                self._model.allocator.give_back()
        self._nbytes = None


def parts_of(layer: Any) -> Sequence[Any]:
    return layer.caches if isinstance(layer, CacheList) else (layer,)


def layer_of(template: Any, parts: Sequence[Any]) -> Any:
    """The reverse of `parts_of`."""
    if not isinstance(template, CacheList):
        return parts[0]
    layer = copy.copy(template)
    layer.caches = tuple(parts)
    return layer


def _copies(parts: Parts) -> Parts:
    """The copies share their memory with the originals until either is written to."""
    if all(type(part) in (KVCache, RotatingKVCache) for part in parts.values()):
        return {i: _copy(part) for i, part in parts.items()}
    return copy.deepcopy(parts)


def _copy(part: Any) -> Any:
    """The same as `copy.deepcopy`, and several times quicker. Writing to an array changes its Python object."""
    twin = copy.copy(part)
    if type(part) is ArraysCache:
        twin.cache = [copy.copy(array) for array in part.cache]
    else:
        twin.keys, twin.values = copy.copy(part.keys), copy.copy(part.values)
    return twin
