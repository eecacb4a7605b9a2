"""A whole ragged pass in one call of the kernel, with no MLX operation. decoder.h is the pass itself.

Its cache has float32 keys and values in blocks, so growth copies nothing and clones share their past. decoder.h gives a
block's layout. All that matters here is that a block fills from its start, a page of tokens at a time.
"""

import ctypes
import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import numpy as np

from maskloop import limits
from maskloop.engine.backends.cpu.family import PackedModel
from maskloop.engine.backends.cpu.kernel import CHUNK, Bytes, CPass, CSegment, Floats, Kernel, address, pages
from maskloop.engine.backends.protocol import Segment
from maskloop.sizing.model.cache import Cache, Layer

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
        """This cache can be cut anywhere, so it needs no checkpoint."""

    def drop_checkpoint(self) -> None:
        """This cache keeps no checkpoint."""

    def rewind(self, length: int) -> None:
        self.length = max(min(self.length, length), 0)

    def clone(self) -> "BlockCache":
        twin = BlockCache(self.token_bytes)
        twin.block_tokens, twin.length, twin._blocks = self.block_tokens, self.length, self._blocks.copy()
        for block in self._blocks:
            block.holders.add(twin)
        return twin

    fork = clone

    def compact(self) -> None:
        while len(self._blocks) > self._blocks_for(self.length):
            self._blocks.pop().holders.discard(self)

    def close(self) -> None:
        self.length = 0
        self.compact()

    def make_room(self, count: int) -> list[int]:
        """Returns the addresses of its blocks. No clone shares those that the next `count` tokens go in."""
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


class Decoder:
    """A `Backend` that takes over a model that `family.serves`. A position's logits are the same to the bit whatever
    the batch, the chunks, the threads or `only`."""

    def __init__(self, network: Any, kernel: Kernel) -> None:
        self._kernel, self._lanes = kernel, kernel.lanes
        self._model = model = PackedModel(network, kernel)
        self.width: int = model.head.outputs
        self.layout = Cache((Layer(2 * 4 * model.groups * model.head_size),) * model.job.depth, 0, limits.CACHE_BLOCK)
        self.asynchronous = False
        self.few: int = model.head.panels // 2  # With more, a draft's positions need nearly every panel between them.
        self.weight_bytes = model.nbytes
        self.token_bytes: int = kernel.library.token_bytes(self._lanes, model.job)
        """The work space of a pass, for each token, apart from logits."""
        self._cached_bytes = self.layout.bytes_per_token

    def new_cache(self) -> BlockCache:
        return BlockCache(self._cached_bytes)

    def forward(self, segments: Sequence[Segment[BlockCache]]) -> Floats:
        """Raises `ValueError`, before any cache changes, for a segment or a token id that makes no sense."""
        self._check(segments)
        head, wanted = self._model.head, sum(segment.wanted for segment in segments)
        tokens = self._model.embedding.checked([token for segment in segments for token in segment.tokens])
        needed = self._needed(segments, wanted)
        logits = np.empty((wanted, head.panels * head.panel), np.float32)
        blocks = [np.array(segment.cache.make_room(len(segment.tokens)), np.uintp) for segment in segments]
        rows = (CSegment * len(segments))()
        for index, segment in enumerate(segments):
            cache, count = segment.cache, len(segment.tokens)
            sizes = cache.block_tokens, cache.page_tokens, cache.length, count, segment.wanted
            rows[index] = CSegment(address(blocks[index]), *sizes)
        job = CPass(ctypes.addressof(rows), *map(address, (tokens, needed, logits)), len(rows), len(tokens), wanted)
        if len(tokens) and not self._kernel.library.decode(self._kernel.pool, self._lanes, self._model.job, job):
            raise MemoryError
        for segment in segments:
            segment.cache.length += len(segment.tokens)
        return logits[:, : self.width]

    def tidy(self) -> None:
        """A closed cache's blocks have already gone back to the system."""

    def close(self) -> None:
        """The decoder changes nothing in the process."""

    def _check(self, segments: Sequence[Segment[BlockCache]]) -> None:
        if len({segment.cache for segment in segments}) < len(segments):
            raise ValueError("a cache can be in a pass only once")
        for segment in segments:
            count, wanted, only = len(segment.tokens), segment.wanted, len(segment.only)
            if segment.cache.token_bytes != self._cached_bytes:
                raise ValueError("the cache belongs to another model")
            if not 0 <= wanted <= count or only > wanted:
                raise ValueError(f"a segment of {count} tokens can't want {wanted} logits, with ids for {only}")

    def _needed(self, segments: Sequence[Segment[BlockCache]], wanted: int) -> Bytes | None:
        """`[wanted, panels]`: the parts of the head to compute, unless that is all of them."""
        if all(ids is None for segment in segments for ids in segment.only):
            return None
        needed, start = np.ones((wanted, self._model.head.panels), np.uint8), 0
        for segment in segments:
            for position, ids in enumerate(segment.only, start):
                if ids is not None:
                    needed[position] = self._model.head.panels_of(ids)
            start += segment.wanted
        return needed
