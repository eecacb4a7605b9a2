"""Cuts a document into pieces at its own boundaries: headings, then paragraphs, lines, sentences and words."""

from collections.abc import Iterator
from typing import NamedTuple

from semantic_text_splitter import MarkdownSplitter

from maskloop import limits

_WINDOW = 16
"""The splitter is shown this many pieces' worth at a time, since it can't be interrupted."""


class Piece(NamedTuple):
    """Offsets in the document. The piece goes on from `cut` to `end`, which the next piece has too. So a record that a
    cut runs through is whole in the piece in which it starts."""

    start: int
    cut: int
    end: int


def pieces(text: str, whole: Piece, size: int) -> Iterator[Piece]:
    """Cuts a piece into smaller ones, of up to `size` characters and their overlap. Only whitespace is left out."""
    overlap = max(int(size * limits.OVERLAP_SHARE), 1)
    splitter, tails = MarkdownSplitter(size), MarkdownSplitter(overlap)
    for start, cut in _packed(_parts(splitter, text, whole.start, whole.cut, size), size):
        following = _parts(tails, text, cut, min(cut + 2 * overlap, len(text)), overlap)
        yield Piece(start, cut, max([cut, *(end for _, end in following if end - cut <= overlap + overlap // 2)]))


def _parts(splitter: MarkdownSplitter, text: str, start: int, end: int, size: int) -> Iterator[tuple[int, int]]:
    while start < end:
        stop = min(start + _WINDOW * size, end)
        found = [(start + at, start + at + len(part)) for at, part in splitter.chunk_indices(text[start:stop])]
        # The window's own end is no boundary of the text, so its last part is cut again with the next window.
        start = found.pop()[0] if stop < end and found and found[-1][0] > start else stop
        yield from found


def _packed(parts: Iterator[tuple[int, int]], size: int) -> Iterator[tuple[int, int]]:
    """Joins neighbours that fit together. The splitter leaves a heading alone if its whole section doesn't fit."""
    held = next(parts, None)
    for start, end in parts:
        assert held
        if end - held[0] > size:
            yield held
            held = start, end
        held = held[0], end
    yield from [held] if held else []
