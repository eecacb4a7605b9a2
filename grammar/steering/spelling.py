"""Tokens, where the parser knows only bytes: the fewest that spell a text, and where each one leads from a state."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from maskloop.grammar.protocol import Vocabulary
from maskloop.grammar.steering.network import NEVER
from maskloop.grammar.steering.parser import State

Ids = NDArray[np.intp]


class Spelling:
    """It never changes, so threads may share it."""

    def __init__(self, vocabulary: Vocabulary, markers: Mapping[int, bytes]) -> None:
        """`markers` are special tokens that have text under this grammar."""
        self.pieces = list(vocabulary.tokens)
        for token, text in markers.items():
            self.pieces[token] = text
        self.ids = {**vocabulary.ids, **{text: t for t, text in markers.items()}} if markers else vocabulary.ids
        self._sizes = np.fromiter(map(len, self.pieces), np.intp)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._bytes = np.frombuffer(b"".join(self.pieces), np.uint8)
        self._with_text = np.flatnonzero(self._sizes)
        self.longest = int(self._sizes.max())

    def counts(self, text: bytes, known: Sequence[int]) -> list[tuple[int, int]]:
        """For each place in the text: the fewest tokens from there on, and the first of them.

        `known` has those counts for the last places, the very end included, and they get none here.
        """
        counts, best = [NEVER] * (len(text) + 1 - len(known)) + list(known), []
        for start in reversed(range(len(text) + 1 - len(known))):
            ends = range(start + 1, min(start + self.longest, len(text)) + 1)
            ways = [(counts[end] + 1, self.ids[text[start:end]]) for end in ends if text[start:end] in self.ids]
            best.append(min([(NEVER, 0), *ways]))
            counts[start] = best[-1][0]
        return best[::-1]

    def spell(self, text: bytes) -> list[int] | None:
        """The fewest tokens, if any do."""
        counts, tokens, at = self.counts(text, [0]), [], 0
        while at < len(text):
            if counts[at][0] >= NEVER:
                return None
            tokens.append(counts[at][1])
            at += len(self.pieces[tokens[-1]])
        return tokens

    def starting_with(self, text: bytes) -> Ids:
        tokens = np.flatnonzero(self._sizes >= max(len(text), 1))
        for depth, byte in enumerate(text[: self.longest]):
            tokens = tokens[self._bytes[self._starts[tokens] + depth] == byte]
        return tokens

    def along(self, text: bytes) -> list[int]:
        """The tokens that the text starts with."""
        return [self.ids[text[:end]] for end in range(1, min(len(text), self.longest) + 1) if text[:end] in self.ids]

    def successors(self, state: State) -> tuple[list[State], Ids]:
        """The states that one token leads to; and `[vocab]`, each token's index among them, or -1."""
        found: dict[State, int] = {}
        outcomes = np.full(len(self.pieces), -1, np.intp)
        tokens, layer, depth = self._with_text, [state], 0
        places = np.zeros(len(tokens), np.intp)
        while len(tokens):  # All tokens advance a byte at a time, so the parser sees each state and byte once.
            moves = places * 256 + self._bytes[self._starts[tokens] + depth]
            table = np.full(len(layer) * 256, -1, np.intp)
            table[moves] = 0
            reached: dict[State, int] = {}
            for move in np.flatnonzero(table == 0).tolist():
                onward = layer[move >> 8].after(move & 255)
                table[move] = reached.setdefault(onward, len(reached)) if onward.cost < NEVER else -1
            places, layer, depth = table[moves], list(reached), depth + 1
            ended = (places >= 0) & (self._sizes[tokens] == depth)
            numbers = np.zeros(len(layer), np.intp)
            for place in np.unique(places[ended]).tolist():
                numbers[place] = found.setdefault(layer[place], len(found))
            outcomes[tokens[ended]] = numbers[places[ended]]
            going = (places >= 0) & ~ended
            tokens, places = tokens[going], places[going]
        for token in sorted(frozenset().union(*(tokens for tokens, _ in state.named))):
            outcomes[token] = found.setdefault(state.after_token(token, self.pieces[token]), len(found))
        return list(found), outcomes
