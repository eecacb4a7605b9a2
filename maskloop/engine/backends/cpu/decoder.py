"""A whole ragged pass in one call of the kernel, with no MLX operation. decoder.h is the pass itself."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from maskloop import limits
from maskloop.engine.backends.cpu import jobs
from maskloop.engine.backends.cpu.blocks import BlockCache
from maskloop.engine.backends.cpu.family import PackedModel
from maskloop.engine.backends.cpu.kernel import Floats, Kernel
from maskloop.engine.backends.cpu.pages import Bytes
from maskloop.engine.backends.protocol import Segment
from maskloop.sizing.model.cache import Cache, Layer


class Decoder:
    """See `maskloop.engine.backends.protocol.Forward`. It takes over a model that `family.serves`.

    A position's logits are the same to the bit whatever the batch, the chunks, the threads or `only`.
    """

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
        rows = (jobs.Segment * len(segments))()
        for index, segment in enumerate(segments):
            cache, count = segment.cache, len(segment.tokens)
            sizes = cache.block_tokens, cache.page_tokens, cache.length, count, segment.wanted
            rows[index] = jobs.Segment(jobs.address(blocks[index]), *sizes)
        job = jobs.Pass(
            ctypes.addressof(rows), *map(jobs.address, (tokens, needed, logits)), len(rows), len(tokens), wanted
        )
        if len(tokens) and not self._kernel.library.decode(self._kernel.pool, self._lanes, self._model.job, job):
            raise MemoryError
        for segment in segments:
            segment.cache.length += len(segment.tokens)
        return logits[:, : self.width]

    def tidy(self) -> None:
        """Its blocks go straight back to the system."""

    def close(self) -> None:
        """It has changed nothing."""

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
