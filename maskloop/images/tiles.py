"""What the actors and the engine know of a prompt's images."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class Tile:
    """What a tower encodes in one run: a square of a picture, or for some models all of it. In the prompt it has a
    placeholder token for each cell of its grid, from `start` on."""

    start: int
    rows: int
    columns: int
    size: tuple[int, int]
    """Its width and its height in pixels."""
    pixels: bytes = field(repr=False, compare=False)
    """In RGB, row by row."""
    key: bytes
    """A hash of its size and its pixels. Every tile has the same placeholders, so caches go by this."""

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


class ImageBytes(NamedTuple):
    """The memory that a request's images take, beside the cache of their tokens."""

    held: int = 0
    """Their tiles' pixels, which stay for as long as the request may have to compute its prompt again."""
    work: int = 0
    """Decoding the largest picture, or encoding the largest tile. One thing happens at a time."""
