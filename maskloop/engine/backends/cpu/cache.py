"""The decoder's cache: 16-bit keys and values in blocks, so growth copies nothing and clones share their past.

native/cached.h gives a block's layout. All that matters here is that a block fills from its start, a page of `CHUNK`
tokens at a time.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakSet

import numpy as np

from maskloop import limits
from maskloop.engine.backends.cpu.jobs import CHUNK, CSegment
from maskloop.engine.backends.cpu.memory import pages
from maskloop.sizing.model.cache import Cache

_OVERREAD = 128
"""Attention reads up to a panel past the last value."""


@dataclass(frozen=True)
class Shape:
    """The bytes of one token in all the layers that keep every token, and in all those that see only a `window`. The
    first kind's blocks have `block_tokens`, and the second's are single pages."""

    block_tokens: int
    full_bytes: int
    sliding_bytes: int = 0
    window: int = 0

    @classmethod
    def of(cls, layout: Cache, window: int = 0) -> "Shape":
        return cls(layout.block, layout.growth(math.inf), layout.bytes_per_token - layout.growth(math.inf), window)

    @property
    def reach(self) -> int:
        """How far back a sliding layer's tokens are kept, so that a short rewind needn't start again."""
        return self.window + limits.WINDOW_MARGIN


class _Block:
    def __init__(self, size: int, holder: "Blocks") -> None:
        self.memory = pages(size + _OVERREAD)
        self.address: int = self.memory.ctypes.data
        self.holders = WeakSet([holder])


class Blocks:
    """One row's blocks, for one kind of layer, each under its place in the row."""

    def __init__(self, token_bytes: int, block_tokens: int) -> None:
        self._token_bytes, self.block_tokens = token_bytes, block_tokens
        self._held: dict[int, _Block] = {}

    @property
    def nbytes(self) -> int:
        return len(self._held) * self.block_tokens * self._token_bytes

    def covering(self, first: int, last: int) -> range:
        """The places of the blocks that these tokens are in."""
        first = max(first, 0)
        return range(
            first // self.block_tokens, -(-last // self.block_tokens) if last > first and self._token_bytes else 0
        )

    def holds(self, first: int, last: int) -> bool:
        return all(place in self._held for place in self.covering(first, last))

    def keep(self, places: Iterable[int]) -> None:
        for place in self._held.keys() - set(places):
            self._held.pop(place).holders.discard(self)

    def clone(self) -> "Blocks":
        twin = Blocks(self._token_bytes, self.block_tokens)
        twin._held = self._held.copy()
        for block in self._held.values():
            block.holders.add(twin)
        return twin

    def make_room(self, length: int, count: int) -> list[int]:
        """Returns the addresses of the blocks, with 0 for one that is gone. No clone shares those that the `count`
        tokens after `length` go in."""
        for place in self.covering(length, length + count):
            shared = self._held.get(place)
            if shared is None or len(shared.holders) > 1:
                own = self._held[place] = _Block(self.block_tokens * self._token_bytes, self)
                if shared is not None:
                    filled = -(-max(length - place * self.block_tokens, 0) // CHUNK) * CHUNK * self._token_bytes
                    own.memory[:filled] = shared.memory[:filled]
                    shared.holders.discard(self)
        return [self._held[place].address if place in self._held else 0 for place in self.covering(0, length + count)]


class BlockCache:
    """See `maskloop.engine.backends.protocol.RowCache`."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.length = 0
        self.cuts_anywhere = not shape.sliding_bytes
        self.full, self.sliding = Blocks(shape.full_bytes, shape.block_tokens), Blocks(shape.sliding_bytes, CHUNK)
        self._anchor = 0
        """The length at the lasting checkpoint. The window before it is kept."""

    @property
    def nbytes(self) -> int:
        return self.full.nbytes + self.sliding.nbytes

    @property
    def trims(self) -> bool:
        return self.sliding.holds(0, self.length)

    def checkpoint(self, *, lasting: bool = False) -> None:
        """Blocks leave the window only as a pass starts, so a rewind into that pass needs no checkpoint."""
        if lasting:
            self._anchor = self.length

    def drop_checkpoint(self) -> None:
        self._anchor = 0

    def rewind(self, length: int) -> None:
        length = max(min(self.length, length), 0)
        if length < self._anchor:
            self._anchor = 0
        self.length = length if self.sliding.holds(length - self.shape.window, length) else self._anchor

    def clone(self) -> "BlockCache":
        twin = BlockCache(self.shape)
        twin.length, twin.full, twin.sliding = self.length, self.full.clone(), self.sliding.clone()
        return twin

    def fork(self) -> "BlockCache":
        twin = self.clone()
        twin._anchor = self._anchor
        return twin

    def compact(self) -> None:
        for blocks in (self.full, self.sliding):
            blocks.keep(blocks.covering(0, self.length))

    def close(self) -> None:
        self.length = self._anchor = 0
        self.compact()

    def make_room(self, count: int, wanted: int) -> CSegment:
        """Its part of a pass of `count` more tokens, which is valid until the next call."""
        if not self.cuts_anywhere:
            recent = self.sliding.covering(self.length - self.shape.reach, self.length + count)
            self.sliding.keep([*recent, *self.sliding.covering(self._anchor - self.shape.window, self._anchor)])
        full, sliding = self.full.make_room(self.length, count), self.sliding.make_room(self.length, count)
        self._addresses = np.array(full + sliding, np.uintp)
        start = self._addresses.ctypes.data
        tables = start, start + len(full) * self._addresses.itemsize
        return CSegment(tables, (self.full.block_tokens, self.sliding.block_tokens), self.length, count, wanted)
