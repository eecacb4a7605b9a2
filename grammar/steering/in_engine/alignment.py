"""Finds the pieces of a source that say what a model wrote in its own words.

Texts are compared as bags of words, with no regard to case, spacing or order. So `2018-12-25` finds `25/12/2018`, and a
sentence with one word changed finds itself. A text of which the source has under half finds nothing.
"""

import math
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import islice

import regex

from maskloop import limits
from maskloop.grammar.match.quotes.source import UNSPACED, Source
from maskloop.grammar.steering.in_engine.dates import MONTHS

_AMOUNT = r"(?<![\d.,])\d+(?:,\d{3})*[.,]\d+(?![.,]?\d)"
"""An amount is one word, since half of it says nothing. A date or a version is several."""
_WORD = regex.compile(rf"{_AMOUNT}|\d+|[[\p{{L}}\p{{M}}]--[{UNSPACED}]]+|\S", regex.VERSION1)
_THOUSANDS = regex.compile(r",(?=\d{3}(?!\d))")
_JOINT = regex.compile(r"(?<=\d)[-/.:](?=\d)")
_MORE_DIGITS = regex.compile(r"(?<=\d)(?:[-/.:]\d+)*")
_EARLIER_DIGITS = regex.compile(r"(?r)(?:\d+[-/.:])*\d")
_ALIKE = str.maketrans(dict.fromkeys("'`\u2018\u2019\u201c\u201d", '"') | dict.fromkeys("\u2013\u2014\u2212", "-"))
_STEM = 4
"""A word matches another that begins with it, if it has this many letters, and most of the other's."""
_MARK_WEIGHT = 0.2
_LEAST_SHARE = 0.5
_MARGIN = 64
"""The characters that are read on each side of a place, beyond twice the length of the model's text."""


def nearest(said: str, source: str, kept: str = "") -> list[str]:
    """The pieces that come nearest to `said`, the best first. If a quote has begun with `kept`, each piece begins so,
    and `said` is what the model goes on with."""
    bag, scores = _Bag(said), dict[str, float]()
    reach, spaced = 2 * len(said) + _MARGIN, (kept + said).split()
    for at in _ends_of(kept, said, source) if kept else bag.places(source):
        left = max(at - (_MARGIN if kept else reach), 0)
        excerpt = Source(source[left : at + reach])
        for score, matched, start, end in bag.windows(excerpt.text, at - left, fixed=bool(kept)):
            start, end = _widened(excerpt, start, end)
            piece = kept + excerpt.text[at - left : end] if kept else excerpt.text[start:end]
            size = sum(map(_weight, _WORD.findall(piece[len(kept) :])))
            # A model makes up an address from names that the source does have.
            if matched >= _LEAST_SHARE * size and ("@" in piece or "@" not in said):
                scores.setdefault(piece, score + (piece.split() == spaced))
    return sorted(scores, key=scores.__getitem__, reverse=True)[: limits.ALIGNED_PIECES]


def _ends_of(kept: str, said: str, source: str) -> list[int]:
    """Where the source has the quote so far: first where it goes on with the model's first few words."""
    words = [regex.escape(word) for word in _WORD.findall(said)]
    onward = (r"\s*".join(["", *words[:count]]) for count in (_STEM, 1, 0))
    places = dict.fromkeys(at for each in onward for at in _search(f"(?-i:{regex.escape(kept)}){each}", source))
    return [at + len(kept) for at in islice(places, limits.ALIGNED_PLACES)]


def _widened(source: Source, start: int, end: int) -> tuple[int, int]:
    """The span, grown to where a quote may start and end, and to the whole of a date or a time."""
    start, end = start + bool(_JOINT.match(source.text, start)), end - bool(_JOINT.match(source.text, end - 1))
    if before := _EARLIER_DIGITS.match(source.text, 0, start + 1):
        start = before.start()
    end = found.end() if (found := _MORE_DIGITS.match(source.text, end)) else end
    while start and not source.may_start[start]:
        start -= 1
    while end < len(source.text) and not source.may_end[end]:
        end += 1
    return start, end


class _Bag:
    """The words and marks of what the model wrote."""

    def __init__(self, said: str) -> None:
        self._words = _WORD.findall(said)
        self._runs = [run for word in self._words for run in regex.findall(r"\w+", word)]
        self._counts = Counter(map(_key, self._words))
        self._total = sum(map(_weight, self._words))
        self._match = cache(self._find_match)

    def places(self, source: str) -> list[int]:
        """Offsets in the source that are worth a look: those of the whole text, and then of its rarest words."""
        stems = {word.lstrip("0")[: max(_STEM, len(word) * 2 // 3)] for word in self._runs}
        whole = r"\s*".join(map(regex.escape, self._words))
        found = [
            _search(rf"(?<!\d)0*{stem}" if stem.isdigit() else regex.escape(stem), source) for stem in stems if stem
        ]
        ranked = [_search(whole, source), *sorted(found, key=lambda places: (len(places), places))] if whole else []
        return list(islice(dict.fromkeys(at for places in ranked for at in places), limits.ALIGNED_PLACES))

    def windows(self, text: str, at: int, *, fixed: bool) -> Iterator[tuple[float, float, int, int]]:
        """The best run of words that holds the offset, or starts there if it is `fixed`: its F1 score, the weight of
        its words that match, and its span."""
        words = [(self._match(word[0]), _weight(word[0]), *word.span()) for word in _WORD.finditer(text, at * fixed)]
        firsts = [0] if fixed else [index for index, word in enumerate(words) if word[0] and word[2] <= at]
        best = None
        for first in firsts:
            left, matched, size = self._counts.copy(), 0.0, 0.0
            for key, weight, _, end in words[first:]:
                size += weight
                if key and left[key]:
                    left[key] -= 1
                    matched += weight
                    score = 2 * min(matched, self._total) / (self._total + size)
                    is_near = matched >= _LEAST_SHARE * max(self._total, size) and end > at
                    if is_near and (best is None or score > best[0]):
                        best = score, matched, words[first][2], end
        yield from [best] if best else []

    def _find_match(self, word: str) -> str | None:
        """The model's word that a word of the source stands for, if any."""
        if (key := _key(word)) in self._counts:
            return key
        for own in self._counts:
            short, long = sorted((key, own), key=len)
            if short.isalpha() and len(short) >= max(_STEM, len(long) * 2 // 3) and long.startswith(short):
                return own
        return None


def _search(pattern: str, source: str) -> list[int]:
    found = regex.finditer(pattern, source, regex.IGNORECASE, concurrent=True)
    return [each.start() for each in islice(found, limits.ALIGNED_PLACES)]


def _key(word: str) -> str:
    """A model that writes a date in another form mostly writes its month as a number."""
    word = word.casefold().translate(_ALIKE)
    if not word[0].isdigit():
        return str(MONTHS.get(word, word))
    whole, _, fraction = _THOUSANDS.sub("", word).replace(",", ".").partition(".")
    return f"{whole.lstrip('0') or 0}.{fraction}".rstrip("0").rstrip(".")


def _weight(word: str) -> float:
    """Short words are common, so they count for less."""
    return math.sqrt(min(len(word), _STEM)) if word[0].isalnum() else _MARK_WEIGHT
