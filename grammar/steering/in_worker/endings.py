"""Counting the tokens that it takes to end an answer, for closing it within its limit.

The parser knows the shortest ending in bytes. `Spelling` turns bytes into tokens, and `Endings` keeps a count for each
state. A count may not be the least possible, but it can always be met: some token leads to a state with a lower one.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from maskloop import limits
from maskloop.grammar.match.network import NEVER
from maskloop.grammar.match.parser import Parser, ParserState
from maskloop.grammar.protocol import Vocabulary

Ids = NDArray[np.intp]


class Spelling:
    """Finds the tokens for bytes, which are all that the parser knows. It never changes, so threads may share it."""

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
        """For each offset in the text: the fewest tokens from there to the end, and the first of them. `known` gives
        the counts for the last few offsets, the very end included, and the result leaves those out."""
        counts, best = [NEVER] * (len(text) + 1 - len(known)) + list(known), []
        for start in reversed(range(len(text) + 1 - len(known))):
            ends = range(start + 1, min(start + self.longest, len(text)) + 1)
            ways = [(counts[end] + 1, self.ids[text[start:end]]) for end in ends if text[start:end] in self.ids]
            best.append(min([(NEVER, 0), *ways]))
            counts[start] = best[-1][0]
        return best[::-1]

    def spell(self, text: bytes) -> list[int] | None:
        """The fewest tokens that spell the text, or None if the vocabulary can't."""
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

    def successors(self, state: ParserState) -> tuple[list[ParserState], Ids]:
        """The states that one token leads to; and `[vocab]`, each token's index among them, or -1."""
        found: dict[ParserState, int] = {}
        outcomes = np.full(len(self.pieces), -1, np.intp)
        tokens, layer, depth = self._with_text, [state], 0
        places = np.zeros(len(tokens), np.intp)
        while len(tokens):  # All tokens advance a byte at a time, so the parser sees each state and byte once.
            moves = places * 256 + self._bytes[self._starts[tokens] + depth]
            table = np.full(len(layer) * 256, -1, np.intp)
            table[moves] = 0
            reached: dict[ParserState, int] = {}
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


class Endings:
    def __init__(self, parser: Parser, spelling: Spelling) -> None:
        self._parser = parser
        self._spelling = spelling
        self._counts: dict[ParserState, int] = {}

    def fits(self, state: ParserState, tokens: int) -> bool:
        """Whether the answer can end within so many tokens. Its cost in bytes settles most cases without a count."""
        if state.cost > tokens * self._spelling.longest:
            return False
        return state.cost <= tokens or self.count(state) <= tokens

    def fitting(self, state: ParserState, tokens: int) -> NDArray[np.bool_]:
        """`[vocab]`: for each token, whether the answer can end within `tokens` if that one is the first of them."""
        states, outcomes = self._spelling.successors(state)
        return np.array([*(self.fits(each, tokens - 1) for each in states), False])[outcomes]

    def count(self, state: ParserState) -> int:
        """The tokens in the ending with the fewest bytes. This is mostly quick, as endings soon join a known one."""
        if state.cost > limits.CLOSING_BYTES:
            return NEVER
        stretches = []
        onward = state
        while onward.cost and onward not in self._counts:
            stretches.append(stretch := self._stretch(onward))
            onward = stretch[0][-1]
            if onward.cost and onward.cheapest is None:
                onward = self._after_named(onward)
        for states, text in reversed(stretches):
            self._count_along(states, text)
        return self._counts.get(state, 0)

    def search(self, start: ParserState) -> int:
        """Beam-search for an ending with fewer tokens than `count` found, though more bytes, and lower the counts along
        it. It is bounded by work and not by time, so that every worker finds the same ending."""
        best, end, before = self.count(start), start, {start: start}
        beam, depth, walks, made = [start], 1, 0, self._parser.states
        while beam and depth < best and walks < limits.CLOSING_WALKS and len(made) < limits.CLOSING_STATES:
            reached = {new: old for old in beam for new in self._spelling.successors(old)[0] if new not in before}
            walks += len(beam)
            beam = sorted(reached, key=lambda state: (self.count(state), state.cost))[: limits.CLOSING_BEAM]
            before |= {state: reached[state] for state in beam}
            if beam and depth + self.count(beam[0]) < best:
                best, end = depth + self.count(beam[0]), beam[0]
            depth += 1
        while end is not start:
            self._counts[before[end]] = min(self.count(before[end]), self.count(end) + 1)
            end = before[end]
        return best

    def _stretch(self, state: ParserState) -> tuple[list[ParserState], bytes]:
        """The shortest ending's states and bytes, up to its end, a named token, or a token's length of known states."""
        states, text, known = [state], bytearray(), 0
        while state.cost and state.cheapest is not None and known < self._spelling.longest:
            text.append(state.cheapest)
            states.append(state := state.after(state.cheapest))
            known += state in self._counts
        return states, bytes(text)

    def _count_along(self, states: list[ParserState], text: bytes) -> None:
        last = states[-1]
        if last.cost and last not in self._counts:
            self._counts[last] = self._counts.get(self._after_named(last), 0) + 1
        first_known = next(at for at, state in enumerate(states) if state in self._counts or not state.cost)
        known = [self._counts.get(state, 0) for state in states[first_known:]]
        for state, (count, _) in zip(states, self._spelling.counts(text, known), strict=False):
            self._counts[state] = count

    def _after_named(self, state: ParserState) -> ParserState:
        token = min(min(tokens) for tokens, item in state.named if self._parser.cost(item) + 1 == state.cost)
        return state.after_token(token, self._spelling.pieces[token])
