"""The tokens that could reach a comma or a key. No other token can be wrong because of the keys that were used."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.intp]

_SPACED_QUOTE = re.compile(rb'[ \t\r\n]+"')


class Suspects(NamedTuple):
    """Tokens that may get to a key from somewhere else."""

    anywhere: Ids
    in_string: Ids


class TokenIndex:
    """It is made once for a vocabulary, and threads may share it."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        self.tokens = tokens
        self._ids = sorted(range(len(tokens)), key=tokens.__getitem__)
        self._sorted = [tokens[token] for token in self._ids]
        self._spaced_quotes = np.flatnonzero([bool(_SPACED_QUOTE.match(text)) for text in tokens])
        self._bytes = np.frombuffer(b"".join(tokens), np.uint8)
        self._ends = np.cumsum(np.fromiter(map(len, tokens), np.intp))
        self._suspects: dict[tuple[frozenset[int], frozenset[int]], Suspects] = {}

    def is_prefix(self, text: bytes) -> bool:
        at = bisect_left(self._sorted, text)
        return at < len(self._sorted) and self._sorted[at].startswith(text)

    def starting_with(self, text: bytes) -> list[int]:
        start = end = bisect_left(self._sorted, text)
        while end < len(self._sorted) and self._sorted[end].startswith(text):
            end += 1
        return self._ids[start:end]

    def suspects(self, openers: frozenset[int], closers: frozenset[int]) -> Suspects:
        """`openers` are the bytes that can begin a second member, and `closers` those that can end a string."""
        if (openers, closers) not in self._suspects:
            opening = np.union1d(self._holding(openers), self._spaced_quotes)
            self._suspects[openers, closers] = Suspects(opening, np.intersect1d(opening, self._holding(closers)))
        return self._suspects[openers, closers]

    def _holding(self, wanted: frozenset[int]) -> Ids:
        places = np.flatnonzero(np.isin(self._bytes, list(wanted)))
        return np.unique(np.searchsorted(self._ends, places, side="right"))
