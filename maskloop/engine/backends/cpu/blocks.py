"""The decoder's cache: float32 keys and values in blocks, so growth copies nothing and clones share their past.

decoder.h gives a block's layout. All that matters here is that it fills from its start, a page of tokens at a time.
"""

import math
from weakref import WeakSet

from maskloop import limits
from maskloop.engine.backends.cpu.jobs import CHUNK
from maskloop.engine.backends.cpu.pages import pages

_OVERREAD = 128
"""Attention reads up to a panel past the last value."""


class _Block:
    def __init__(self, size: int, holder: "BlockCache") -> None:
        self.memory = pages(size + _OVERREAD)
        self.address: int = self.memory.ctypes.data
        self.holders = WeakSet([holder])


class BlockCache:
    """See `maskloop.engine.backends.protocol.RowCache`."""

    trims = cuts_anywhere = True

    def __init__(self, token_bytes: int) -> None:
        self.token_bytes = token_bytes
        self.block_tokens = limits.CACHE_BLOCK
        self.length = 0
        self._blocks: list[_Block] = []

    @property
    def page_tokens(self) -> int:
        return math.gcd(self.block_tokens, CHUNK)

    @property
    def nbytes(self) -> int:
        return len(self._blocks) * self.block_tokens * self.token_bytes

    def checkpoint(self, *, lasting: bool = False) -> None:
        """Any length can be gone back to."""

    def drop_checkpoint(self) -> None:
        """It has none."""

    def rewind(self, length: int) -> None:
        self.length = max(min(self.length, length), 0)

    def clone(self) -> "BlockCache":
        twin = BlockCache(self.token_bytes)
        twin.block_tokens, twin.length, twin._blocks = self.block_tokens, self.length, self._blocks.copy()
        for block in self._blocks:
            block.holders.add(twin)
        return twin

    def fork(self) -> "BlockCache":
        return self.clone()

    def compact(self) -> None:
        while len(self._blocks) > self._blocks_for(self.length):
            self._blocks.pop().holders.discard(self)

    def close(self) -> None:
        self.length = 0
        self.compact()

    def make_room(self, count: int) -> list[int]:
        """Returns the addresses of its blocks. Those that the next `count` tokens go in are its alone."""
        end = self._blocks_for(self.length + count)
        for index in range(self.length // self.block_tokens, end if count else 0):
            if index == len(self._blocks):
                self._blocks.append(_Block(self._bytes_for(self.block_tokens), self))
            elif len((shared := self._blocks[index]).holders) > 1:
                own = self._blocks[index] = _Block(self._bytes_for(self.block_tokens), self)
                filled = self._bytes_for(max(self.length - index * self.block_tokens, 0))
                own.memory[:filled] = shared.memory[:filled]
                shared.holders.discard(self)
        return [block.address for block in self._blocks[:end]]

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def _bytes_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens) * self.page_tokens * self.token_bytes
