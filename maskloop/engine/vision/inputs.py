"""Brings a sequence's images into its part of a pass.

The scheduler knows only tokens. When a sequence's next token belongs to a tile that is yet to be encoded, the tokens
that it was granted are spent on the tower instead, at the price of a token of the text model. So a picture shares the
steps as a long prompt does, gives way to readers as one does, and is cancelled between any two steps.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskloop.engine.backends.protocol import Features, Positions, RowCache, Segment
from maskloop.engine.vision.encoder import Encoder, Encoding
from maskloop.grammar.protocol import SequenceSpec
from maskloop.images.tiles import Tile


@dataclass(frozen=True)
class Sight:
    """A loaded model's means to see."""

    encoder: Encoder
    token_multiplications: int
    """What a token costs the text model."""
    axes: NDArray[np.intp] | None
    """See `Positions`. None if a tile's tokens have places in one line, as text has."""


class ImageInputs:
    def __init__(self, sight: Sight, spec: SequenceSpec) -> None:
        self._sight, self._tiles, self._scope = sight, spec.tiles, spec.scope
        self._places = None if sight.axes is None else _places(spec.tiles)
        self._current: Encoding | None = None

    def fill(self, segment: Segment[RowCache], granted: int) -> Segment[RowCache] | None:
        """The segment with its features, cut short at the first tile that has none yet. If that leaves nothing, it
        works on that tile for `granted` tokens."""
        start = segment.cache.length
        end, features = start + len(segment.tokens), []
        before, self._current = self._current, None  # `before` keeps an encoding alive until it is looked up again.
        for tile in (tile for tile in self._tiles if start < tile.end and tile.start < end):
            self._current = encoding = self._sight.encoder.encoding(tile, self._scope)
            if encoding.features is None and tile.start <= start:
                self._sight.encoder.advance(encoding, granted * self._sight.token_multiplications)
                return None
            if encoding.features is None:
                segment, end = Segment(segment.cache, segment.tokens[: tile.start - start], 0), tile.start
                break
            first = max(start, tile.start)
            features.append(Features(first - start, encoding.features[:, first - tile.start : end - tile.start]))
        del before
        return replace(segment, features=features, positions=self._positions(start, end))

    def release(self) -> None:
        self._current = None

    def _positions(self, start: int, end: int) -> Positions | None:
        if self._places is None or self._sight.axes is None:
            return None
        indices, known = np.arange(start, end), len(self._places)
        beyond = self._places[-1].max() + 1 + (indices[indices >= known] - known)
        return Positions(np.concatenate([self._places[start:end], np.repeat(beyond[:, None], 3, 1)]), self._sight.axes)


def _places(tiles: Sequence[Tile]) -> NDArray[np.intp]:
    """`[tokens, 3]`, to the last tile's end. A tile's tokens share a time, and have their own rows and columns. Text
    has one number for all three, which goes on from the highest so far."""
    parts, index, place = [], 0, 0
    for tile in tiles:
        parts.append(np.repeat(np.arange(place, place := place + tile.start - index)[:, None], 3, 1))
        parts.append(place + np.indices((1, tile.rows, tile.columns)).reshape(3, -1).T)
        index, place = tile.end, place + max(tile.rows, tile.columns)
    return np.concatenate(parts)


def rotary_axes(family: str, rope: Mapping[str, Any], pairs: int) -> NDArray[np.intp] | None:
    """Qwen2.5-VL gives each axis a run of a head's pairs. Qwen3-VL deals them out in turn, and the rest are time's."""
    if not family.startswith("qwen"):
        return None
    counts, axes = rope.get("mrope_section"), np.zeros(pairs, np.intp)
    if family == "qwen2_5_vl":
        time, rows, _ = counts or (16, 24, 24)
        axes[time:], axes[time + rows :] = 1, 2
    else:
        _, rows, columns = counts or (24, 20, 20)
        axes[1 : 3 * rows : 3], axes[2 : 3 * columns : 3] = 1, 2
    return axes
