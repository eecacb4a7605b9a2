"""What the engine asks of a model: caches that can be copied and cut, and one pass over several rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from maskloop.sizing.model.cache import Cache

Array = Any
"""An `mx.array` if the backend is `asynchronous`, or else a numpy array."""

TokenIds = NDArray[np.intp]


class RowCache(Protocol):
    """What a model remembers of one row's first `length` tokens."""

    length: int

    @property
    def nbytes(self) -> int:
        """Memory that it shares with a clone counts for both. A batch's padding doesn't count: see `Budget`."""

    @property
    def trims(self) -> bool:
        """Whether a clone could be rewound to any length exactly."""

    @property
    def cuts_anywhere(self) -> bool:
        """Whether it always `trims`, however long it grows."""

    def checkpoint(self, *, lasting: bool = False) -> None:
        """Saves the state that can't be cut, so that a rewind to here or later needn't start again. Unless it is
        `lasting`, it is sure to serve only a rewind into the next pass. One of each kind is kept."""

    def drop_checkpoint(self) -> None:
        """Free the lasting checkpoint."""

    def rewind(self, length: int) -> None:
        """Go back to `length` tokens, or further if that can't be done exactly: read `.length` afterwards."""

    def clone(self) -> Self:
        """A copy that takes no memory until the next pass or `tidy`. Neither sees the other's writes."""

    def fork(self) -> Self:
        """A clone that has the lasting checkpoint too."""

    def compact(self) -> None:
        """Give back what a rewind has cut off. Call it when another request takes the cache over."""

    def close(self) -> None:
        """Free its memory, whoever still holds it."""


C = TypeVar("C", bound=RowCache)


class Features(NamedTuple):
    """What a vision tower gives for a run of a segment's tokens, from `start` on."""

    start: int
    array: Any
    """An `mx.array` of `[depth, tokens, width]`: their embeddings, and what is added after each of the first layers."""


class Positions(NamedTuple):
    """Some models place a token in three dimensions, and then its place in its row is no longer its position."""

    places: NDArray[np.intp]
    """`[tokens, 3]`: each one's time, row and column."""
    axes: NDArray[np.intp]
    """`[pairs]`: which of the three each pair of a head's features turns by."""


@dataclass(frozen=True)
class Segment(Generic[C]):
    """A row's part of a pass. Its last `wanted` positions need logits."""

    cache: C
    tokens: Sequence[int]
    wanted: int
    only: Sequence[TokenIds | None] = ()
    """For each of those, if its mask is known and allows few tokens: their rising ids. No other logit is read."""
    features: Sequence[Features] = ()
    positions: Positions | None = None


def packed_features(segments: Sequence[Segment[Any]]) -> tuple[NDArray[np.intp], list[Any]] | None:
    """Which of all the segments' tokens have features, and the arrays that hold those."""
    starts = accumulate((len(segment.tokens) for segment in segments), initial=0)
    runs = [(start + at, array) for start, each in zip(starts, segments, strict=False) for at, array in each.features]
    if not runs:
        return None
    return np.concatenate([np.arange(at, at + array.shape[1]) for at, array in runs]), [array for _, array in runs]


def packed_positions(segments: Sequence[Segment[Any]]) -> Positions | None:
    """Those of all the segments' tokens, if any segment has its own."""
    if (first := next((segment.positions for segment in segments if segment.positions), None)) is None:
        return None

    def places(segment: Segment[Any]) -> NDArray[np.intp]:
        indices = segment.cache.length + np.arange(len(segment.tokens))
        return segment.positions.places if segment.positions else np.repeat(indices[:, None], 3, axis=1)

    return Positions(np.concatenate(list(map(places, segments))), first.axes)


class Backend(Protocol[C]):
    width: int
    """The number of logits at each position."""
    layout: Cache
    few: int
    """The most tokens for which `Segment.only` saves time."""
    asynchronous: bool
    """Whether `forward` only starts the pass, and gives an MLX array that sampling joins. Else it gives numpy's."""

    def new_cache(self) -> C: ...

    def forward(self, segments: Sequence[Segment[C]]) -> Array:
        """Advances each cache. Returns the wanted logits of all the segments in order: `[wanted, vocab]`, in float32.

        If it raises, the segments' caches are half advanced and no longer of use. Other caches stay correct. But if
        the device itself failed, a row that sat out of its batch may have been emptied, as by `rewind(0)`.
        """

    def tidy(self) -> None:
        """Between passes: gives back the memory of caches that have closed, and of buffers that have been freed."""

    def close(self) -> None:
        """Undoes what it has changed in the process."""
