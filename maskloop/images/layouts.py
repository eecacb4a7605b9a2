"""How each family of models wants a picture: resized, cut into tiles, and written into the prompt.

The rules are those of the families' processors, and the tests compare pixels and tokens with them. The processors are
not used here. They need every pixel to say how many tokens a picture has, they import torch, and importing mlx-vlm's
turns `trust_remote_code` on for transformers' `AutoProcessor` in the whole program.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from maskloop.images.tiles import Tile

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]
"""A width and a height."""

_LANCZOS, _BICUBIC = 1, 3
"""Pillow's numbers for its filters, which the processors' settings use too."""


@dataclass(frozen=True)
class Layout:
    """What becomes of one picture."""

    resizes: tuple[Size, ...]
    """It is resized to each in turn. If the last is larger than a tile, it is cut up, and a small copy follows."""
    resample: int
    tile: Size
    rows: int
    columns: int
    """A tile's grid of tokens."""
    count: int
    text: str
    """What stands for it in the prompt."""

    @property
    def tile_tokens(self) -> int:
        return self.rows * self.columns

    @property
    def tokens(self) -> int:
        return self.count * self.tile_tokens

    def cut(self, image: "Image", starts: Sequence[int]) -> Iterator[Tile]:
        """`starts` are the tiles' places in the prompt."""
        for size in self.resizes:
            image = image.resize(size, self.resample)
        for start, part in zip(starts, self._parts(image), strict=True):
            key = hashlib.sha256(b"%d %d " % self.tile)
            key.update(pixels := part.tobytes())
            yield Tile(start, self.rows, self.columns, self.tile, pixels, key.digest())

    def _parts(self, image: "Image") -> Iterator["Image"]:
        width, height = self.tile
        if self.count > 1:
            for top in range(0, image.height, height):
                yield from (image.crop((x, top, x + width, top + height)) for x in range(0, image.width, width))
        yield image.resize(self.tile, self.resample)


@dataclass(frozen=True)
class SquareTiles:
    """Idefics3 and SmolVLM scale a picture's long side to a fixed length, and stretch it to a grid of squares."""

    token: ClassVar[str] = "<image>"
    placeholder: ClassVar[str] = token
    """What the chat template writes for an image."""

    side: int
    longest: int
    splits: bool
    grid: int
    resample: int

    @classmethod
    def read(cls, settings: Mapping[str, Any], patch: int, merge: int) -> Self:
        side = int(settings.get("max_image_size", {}).get("longest_edge", 364))
        longest = int(settings.get("size", {}).get("longest_edge", 4 * side))
        splits = bool(settings.get("do_image_splitting", True))
        return cls(side, longest, splits, side // patch // merge, int(settings.get("resample", _LANCZOS)))

    def layout(self, size: Size, most_pixels: float) -> Layout:
        """Where the tiles would have more than `most_pixels`, the long side is shortened by a tile at a time."""
        for longest in [*range(self.longest, self.side, -self.side), min(self.side, self.longest)]:
            scaled = _with_long_side(size, longest)
            columns, rows = self._squares(scaled) if self.splits else (1, 1)
            if columns * rows == 1 or columns * rows * self.side**2 <= most_pixels:
                break
        mark, tokens = "<fake_token_around_image>", self.token * self.grid**2
        text, count = f"{mark}<global-img>{tokens}{mark}", 1
        if columns * rows > 1:
            lines = ("".join(f"{mark}<row_{y + 1}_col_{x + 1}>{tokens}" for x in range(columns)) for y in range(rows))
            text, count = "\n".join([*lines, "", text]), columns * rows + 1
        resizes = scaled, (columns * self.side, rows * self.side)
        return Layout(resizes, self.resample, (self.side, self.side), self.grid, self.grid, count, text)

    def _squares(self, size: Size) -> Size:
        along = math.ceil(max(size) / self.side)
        across = max(math.ceil(_short_side(size, along * self.side) / self.side), 1)
        return (along, across) if size[0] >= size[1] else (across, along)


@dataclass(frozen=True)
class WholePicture:
    """Qwen's models keep a picture's shape and, within limits, its size. It is one tile, of whole cells."""

    token: ClassVar[str] = "<|image_pad|>"
    placeholder: ClassVar[str] = f"<|vision_start|>{token}<|vision_end|>"

    cell: int
    least_pixels: int
    most_pixels: int

    @classmethod
    def read(cls, settings: Mapping[str, Any], patch: int, merge: int) -> Self:
        size = settings.get("size") or {}
        least = settings.get("min_pixels") or size.get("shortest_edge") or 56 * 56
        most = settings.get("max_pixels") or size.get("longest_edge") or 28 * 28 * 1280
        return cls(patch * merge, int(least), int(most))

    def layout(self, size: Size, most_pixels: float) -> Layout:
        most, cell, pixels = min(most_pixels, self.most_pixels), self.cell, math.prod(size)
        least = min(self.least_pixels, most)
        columns, rows = (round(side / cell) for side in size)
        if columns * rows * cell**2 > most:
            columns, rows = (max(math.floor(side / math.sqrt(pixels / most) / cell), 1) for side in size)
        elif columns * rows * cell**2 < least:
            columns, rows = (math.ceil(side * math.sqrt(least / pixels) / cell) for side in size)
        tile, text = (columns * cell, rows * cell), self.placeholder.replace(self.token, self.token * (rows * columns))
        return Layout((tile,), _BICUBIC, tile, rows, columns, 1, text)


Processor = SquareTiles | WholePicture


def _with_long_side(size: Size, length: int) -> Size:
    short = _short_side(size, length)
    short = max(short + short % 2, 1)
    return (length, short) if size[0] >= size[1] else (short, length)


def _short_side(size: Size, long: int) -> int:
    """It rounds as the processor does, since one pixel more can mean another row of tiles."""
    aspect = size[0] / size[1]
    return int(long / aspect if size[0] >= size[1] else long * aspect)
