"""The vocabulary as a trie, which finds the tokens that fit at every place in a text at once."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from maskloop.grammar.match.merges import WORD_BYTES

Tokens = NDArray[np.int32]

_BLOCK = 1 << 16
"""A text is walked this many places at a time, which stay in the CPU's cache."""


class TokenTrie:
    """The token `none`, one past the vocabulary, is the root. Tokens longer than a word are left out, which bounds the
    work at each place. It never changes, so threads may share it."""

    def __init__(self, ids: Mapping[bytes, int], width: int) -> None:
        pieces = [piece for piece in ids if len(piece) <= WORD_BYTES]
        tokens = np.array([ids[piece] for piece in pieces], np.int32)
        table = np.frombuffer(b"".join(piece.ljust(WORD_BYTES) for piece in pieces), np.uint8).reshape(-1, WORD_BYTES)
        self.none = width
        self.sizes = np.zeros(width + 1, np.int32)
        self.sizes[tokens] = list(map(len, pieces))
        self.parents = np.full(width + 1, width, np.int32)
        """For each token: the longest token that it begins with."""
        self._levels: list[tuple[NDArray[np.int32], Tokens]] = []
        """For each depth: the sorted keys of its nodes, each 256 times its parent's index plus its byte; and the
        longest token on the way to each node."""
        rows, nodes, longest = np.arange(len(pieces)), np.zeros(len(pieces), np.int32), np.array([width], np.int32)
        while len(rows):
            depth = len(self._levels)
            keys, inverse = np.unique(nodes * 256 + table[rows, depth], return_inverse=True)
            longest, ends = longest[keys >> 8], self.sizes[tokens[rows]] == depth + 1
            self.parents[tokens[rows[ends]]] = longest[inverse[ends]]
            longest[inverse[ends]] = tokens[rows[ends]]
            self._levels.append((keys, longest))
            rows, nodes = rows[~ends], inverse[~ends].astype(np.int32)

    def longest(self, text: NDArray[np.uint8]) -> Tokens:
        """For each offset in the text, its end included: the longest token that fits there."""
        found = np.full(len(text) + 1, self.none, np.int32)
        for start in range(0, len(text), _BLOCK):
            places = np.arange(start, min(start + _BLOCK, len(text)))
            nodes = np.zeros(len(places), np.int32)
            for depth, (keys, longest) in enumerate(self._levels):
                places = places[: places.searchsorted(len(text) - depth)]
                wanted = nodes[: len(places)] * 256 + text[places + depth]
                nodes = keys.searchsorted(wanted).astype(np.int32)
                fits = keys.take(nodes, mode="clip") == wanted
                places, nodes = places[fits], nodes[fits]
                found[places] = longest[nodes]
        return found

    def prefixes(self, tokens: Tokens, room: NDArray[np.int32]) -> NDArray[np.bool_]:
        """`[vocab]`: whether a token begins one of `tokens`, and is no longer than that one's `room`."""
        while (over := self.sizes[tokens] > room).any():
            tokens = np.where(over, self.parents[tokens], tokens)
        found = np.zeros(self.none + 1, bool)
        found[tokens] = found[self.none] = True
        tokens = tokens if len(tokens) < self.none else np.flatnonzero(found).astype(np.int32)
        while len(tokens := (parents := self.parents[tokens])[~found[parents]]):
            found[tokens] = True
        return found[:-1]
