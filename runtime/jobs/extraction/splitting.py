"""Cuts a document into pieces at its own boundaries: headings, then paragraphs, lines, sentences and words."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from semantic_text_splitter import MarkdownSplitter

from maskloop import limits
from maskloop.types import Span

_HEADING = re.compile(r"(?:#+ .*+\s*+|.++\n[-=]{3,}+\s*+)++")
_AFTER_LEAD = "\n\n"
_WINDOW = 16
"""The splitter is shown this many pieces' worth at a time, since it can't be interrupted."""


class Piece(NamedTuple):
    """Offsets in the document. The piece goes on from `cut` to `end`, which the next piece has too. So a record that a
    cut runs through is whole in the piece in which it starts."""

    start: int
    cut: int
    end: int
    lead: Span = (0, 0)
    """Earlier text that is shown first: the head of the item that the piece is in the middle of."""

    def text(self, document: str) -> str:
        return (document[slice(*self.lead)] + _AFTER_LEAD) * any(self.lead) + document[self.start : self.end]

    def in_document(self, span: Span) -> Span | None:
        """A span of the piece's `text`, as one of the document. None if it runs on from the lead."""
        size = self.lead[1] - self.lead[0]
        if span[1] <= size:
            return span[0] + self.lead[0], span[1] + self.lead[0]
        shift = self.start - (size and size + len(_AFTER_LEAD))
        return (span[0] + shift, span[1] + shift) if span[0] + shift >= self.start else None


def pieces(text: str, whole: Piece, size: int, *, overlaps: bool = True) -> Iterator[Piece]:
    """Cuts a piece into smaller ones, of about `size` characters and their overlap. Only whitespace is left out."""
    overlap = max(int(size * limits.OVERLAP_SHARE), 1)
    splitter, tails = MarkdownSplitter(size), MarkdownSplitter(overlap)
    for start, cut in _packed(text, _parts(splitter, text, whole.start, whole.cut, size), size):
        following = _parts(tails, text, cut, min(cut + 2 * overlap, len(text)), overlap) if overlaps else ()
        end = max([cut, *(end for _, end in following if end - cut <= overlap + overlap // 2)])
        yield Piece(start, cut, end, whole.lead)


def _parts(splitter: MarkdownSplitter, text: str, start: int, end: int, size: int) -> Iterator[tuple[int, int]]:
    while start < end:
        stop = min(start + _WINDOW * size, end)
        found = [(start + at, start + at + len(part)) for at, part in splitter.chunk_indices(text[start:stop])]
        # The window's own end is no boundary of the text, so its last part is cut again with the next window.
        start = found.pop()[0] if stop < end and found and found[-1][0] > start else stop
        yield from found


def _packed(text: str, parts: Iterator[Span], size: int) -> Iterator[Span]:
    """Joins neighbours that fit together. The splitter leaves a heading alone if its whole section doesn't fit, so
    that is first joined to what follows it, even past the size."""
    held: Span | None = None
    heading: Span | None = None
    for start, end in parts:
        is_heading = _HEADING.fullmatch(text, start, end)
        if heading and end - heading[0] <= size + size // 4:
            start = heading[0]
        elif heading:
            yield from [held] if held else []
            held = heading
        heading = (start, end) if is_heading else None
        if not heading:
            yield from [held] if held and end - held[0] > size else []
            held = held[0] if held and end - held[0] <= size else start, end
    yield from filter(None, (held, heading))
