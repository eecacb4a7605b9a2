"""A whole ragged pass in one call of the kernel, with no MLX operation. native/decoder.h is the pass itself."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskloop.engine.backends.cpu.cache import BlockCache, Shape
from maskloop.engine.backends.cpu.jobs import Bytes, CPass, CSegment, Floats, address
from maskloop.engine.backends.cpu.kernel import Kernel
from maskloop.engine.backends.cpu.layers import host
from maskloop.engine.backends.cpu.model import PackedModel
from maskloop.engine.backends.protocol import Segment, packed_features, packed_positions
from maskloop.sizing.model.cache import paged_cache


class Decoder:
    """A `Backend` that takes over a model that `family.serves`. A position's logits are the same to the bit whatever
    the batch, the chunks, the threads or `only`."""

    def __init__(self, network: Any, kernel: Kernel, quantize: int | None = None, bos: int | None = None) -> None:
        self._kernel = kernel
        self._model = model = PackedModel(network, kernel, quantize, bos)
        self.width: int = model.head.outputs
        self.asynchronous = False
        self.few: int = model.head.panels // 2  # With more, a draft's positions need nearly every panel between them.
        self.weight_bytes = model.nbytes
        self.token_bytes: int = kernel.calls.token_bytes(model.job)
        """The work space of a pass, for each token, apart from logits."""
        job = model.job
        self.layout = paged_cache(
            (job.groups, job.head_size, job.window if each.slides else None) for each in model.layers
        )
        self._shape = Shape.of(self.layout, job.window)

    def new_cache(self) -> BlockCache:
        return BlockCache(self._shape)

    def forward(self, segments: Sequence[Segment[BlockCache]]) -> Floats:
        """Raises `ValueError`, before any cache changes, for a segment or a token id that makes no sense."""
        self._check(segments)
        head, wanted = self._model.head, sum(segment.wanted for segment in segments)
        tokens = self._model.embedding.checked([token for segment in segments for token in segment.tokens])
        needed, images = self._needed(segments, wanted), self._images(segments, len(tokens))
        logits = np.empty((wanted, head.panels * head.panel), np.float32)
        rows = (CSegment * len(segments))(*(each.cache.make_room(len(each.tokens), each.wanted) for each in segments))
        arrays = map(address, (tokens, needed, logits))
        job = CPass(ctypes.addressof(rows), *arrays, segment_count=len(rows), count=len(tokens), wanted=wanted)
        for name, array in images.items():
            setattr(job, name, address(array))
        job.feature_depth, job.feature_count, _ = images["features"].shape if "features" in images else (0, 0, 0)
        if len(tokens) and not self._kernel.calls.decode(self._kernel.pool, self._model.job, job):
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
            if segment.cache.shape != self._shape:
                raise ValueError("the cache belongs to another model")
            if not 0 <= wanted <= count or only > wanted:
                raise ValueError(f"a segment of {count} tokens can't want {wanted} logits, with ids for {only}")

    def _images(self, segments: Sequence[Segment[BlockCache]], count: int) -> dict[str, NDArray[Any]]:
        """The arrays of `CPass` that only a pass with images has, by name."""
        arrays: dict[str, NDArray[Any]] = {}
        if features := packed_features(segments):
            tokens, runs = features
            arrays["features"] = np.ascontiguousarray(np.concatenate(list(map(host, runs)), axis=1))
            if arrays["features"].shape[1:] != (len(tokens), self._model.embedding.inputs):
                raise ValueError(f"the model can't take an image's features of shape {runs[0].shape}")
            arrays["feature_rows"] = np.full(count, -1, np.intp)
            arrays["feature_rows"][tokens] = np.arange(len(tokens))
        if positions := packed_positions(segments):
            places, axes = (np.ascontiguousarray(array, np.intp) for array in positions)
            if places.shape != (count, 3) or 2 * len(axes) != self._model.job.head_size or not set(axes) <= {0, 1, 2}:
                raise ValueError(f"the model can't take positions of shape {places.shape} for {len(axes)} pairs")
            arrays |= {"positions": places, "axes": axes}
        return arrays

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
