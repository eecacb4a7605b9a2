"""What the engine asks of a model: caches that can be copied and cut, and one pass over several rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, Self, TypeVar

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


@dataclass(frozen=True)
class Segment(Generic[C]):
    """A row's part of a pass. Its last `wanted` positions need logits."""

    cache: C
    tokens: Sequence[int]
    wanted: int
    only: Sequence[TokenIds | None] = ()
    """For each of those, if its mask is known and allows few tokens: their rising ids. No other logit is read."""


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
