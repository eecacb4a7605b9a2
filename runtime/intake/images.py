"""A request's images, from their headers to their tiles.

The headers alone give the tokens and the memory, so a request is refused or queued without a pixel being decoded. It is
decoded once it has been admitted, and its memory is counted.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Self

from maskloop import limits
from maskloop.errors import ArgumentError
from maskloop.images import sources
from maskloop.images.layouts import Layout
from maskloop.images.tiles import ImageBytes, Tile
from maskloop.images.vision import Blind, Vision
from maskloop.process import throttle
from maskloop.runtime.intake.attachments import Attachments

if TYPE_CHECKING:
    from maskloop.images.pictures import Picture


@dataclass
class PlacedImage:
    picture: "Picture"
    layout: Layout
    starts: Sequence[int]
    _tiles: tuple[Tile, ...] = ()

    def tiles(self) -> tuple[Tile, ...]:
        """The samples of one prompt share them. Raises `ArgumentError`."""
        self._tiles = self._tiles or tuple(self.layout.cut(self.picture.pixels(), self.starts))
        return self._tiles


@dataclass
class PromptImages:
    """It is an `ImageWriter` for one prompt."""

    attachments: Attachments
    vision: Vision
    _images: list[tuple["Picture", Layout]]
    _written: list[int] = field(default_factory=list)
    """The images' indices, in the order that the prompt has them."""

    @classmethod
    def open(cls, attachments: Attachments, vision: Vision | Blind, detail: str | None) -> Self:
        """`detail` is for the images that have none of their own. Raises `ArgumentError`."""
        if isinstance(vision, Blind):
            raise ArgumentError(vision.reason)
        from maskloop.images.pictures import Picture

        most = {"low": limits.IMAGE_PIXELS_LOW, "auto": vision.usual_pixels, "high": math.inf}
        images, nbytes = [], 0
        for index, each in enumerate(attachments.images):
            throttle.spend(len(each.source) // 256 if isinstance(each.source, str | bytes) else 1)
            source = sources.read(each.source, name := sources.name_of(each.source, index))
            if (nbytes := nbytes + (len(source) if isinstance(source, bytes) else 0)) > limits.IMAGES_BYTES:
                raise ArgumentError(
                    f"the images together are over the limit of {limits.IMAGES_BYTES // limits.MIB} MiB"
                )
            picture = Picture.open(source, name)
            images.append((picture, vision.processor.layout(picture.size, most[each.detail or detail or "auto"])))
        return cls(attachments, vision, images)

    @property
    def placeholder(self) -> str:
        return self.vision.processor.placeholder

    @property
    def nbytes(self) -> ImageBytes:
        each = [self.vision.bytes_for(picture.size, layout) for picture, layout in self._images]
        return ImageBytes(sum(one.held for one in each), max(one.work for one in each))

    @property
    def tokens(self) -> int:
        return sum(layout.tokens for _, layout in self._images)

    def as_parts(self, text: str) -> str | list[dict[str, str]]:
        """Each mark stays, as text straight after its part, to say which image that is."""
        starts = [mark.start() for mark in self.attachments.mark.finditer(text)]
        if not starts:
            return text
        parts = [{"type": "text", "text": text[: starts[0]]}] if starts[0] else []
        for start, end in pairwise([*starts, len(text)]):
            parts += [{"type": "image"}, {"type": "text", "text": text[start:end]}]
        return parts

    def in_raw(self, text: str) -> str:
        """A raw prompt has the model's own placeholder for each image. Raises `ArgumentError`."""
        marks = (mark[0] for mark in self.attachments.mark.finditer(text))
        first, *pieces = self.attachments.without_marks(text).split(self.placeholder)
        if len(pieces) != len(self._images):
            problem = f"a raw prompt must have {self.placeholder} once for each image"
            raise ArgumentError(f"{problem}, but it has {len(pieces)} for {len(self._images)}")
        return self.written(first + "".join(mark + piece for mark, piece in zip(marks, pieces, strict=True)))

    def written(self, text: str) -> str:
        """Puts each image's tokens in place of its mark, and of what the template wrote for it."""

        def write(mark: re.Match[str]) -> str:
            self._written.append(int(mark[1]))
            return self._images[int(mark[1])][1].text

        text = re.sub(f"(?:{re.escape(self.placeholder)})?{self.attachments.mark.pattern}", write, text)
        if lost := set(range(len(self._images))).difference(self._written):
            name = self._images[min(lost)][0].name
            raise ArgumentError(f"the model's chat template leaves {name} out; put it in a user's message")
        return text

    def placed(self, tokens: Sequence[int], special_ids: Mapping[str, int]) -> list[PlacedImage]:
        """Finds the tiles among the tokens of the text that was `written`. Raises `ArgumentError`."""
        token, images = self.vision.processor.token, [self._images[index] for index in self._written]
        places = [place for place, each in enumerate(tokens) if each == special_ids[token]]
        if len(places) != sum(layout.tokens for _, layout in images):
            raise ArgumentError(f"the prompt has a {token} that stands for no image; take it out")
        placed = []
        for picture, layout in images:
            placed.append(PlacedImage(picture, layout, places[: layout.tokens : layout.tile_tokens]))
            del places[: layout.tokens]
        return placed
