"""How many tokens it takes to end an answer. Each count can be met: some token leads to a state that needs fewer."""

import numpy as np
from numpy.typing import NDArray

from maskloop import limits
from maskloop.grammar.steering.network import NEVER
from maskloop.grammar.steering.parser import Parser, State
from maskloop.grammar.steering.spelling import Spelling


class Endings:
    def __init__(self, parser: Parser, spelling: Spelling) -> None:
        self._parser = parser
        self._spelling = spelling
        self._counts: dict[State, int] = {}

    def fits(self, state: State, tokens: int) -> bool:
        """A byte never takes more than a token, which settles most cases."""
        if state.cost > tokens * self._spelling.longest:
            return False
        return state.cost <= tokens or self.count(state) <= tokens

    def fitting(self, state: State, tokens: int) -> NDArray[np.bool_]:
        """`[vocab]`: whether the answer can end within `tokens`, if this is the first of them."""
        states, outcomes = self._spelling.successors(state)
        return np.array([*(self.fits(each, tokens - 1) for each in states), False])[outcomes]

    def count(self, state: State) -> int:
        """The tokens of its shortest ending in bytes. Endings soon join one that is known, so this is mostly quick."""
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

    def search(self, start: State) -> int:
        """Looks for an ending with fewer tokens than `count` found, though more bytes, and makes it count.

        It is a beam search, bounded by its work and not by time, so every worker finds the same.
        """
        best, end, before = self.count(start), start, {start: start}
        beam, depth, walks = [start], 1, 0
        while (
            beam and depth < best and walks < limits.CLOSING_WALKS and len(self._parser.states) < limits.CLOSING_STATES
        ):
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

    def _stretch(self, state: State) -> tuple[list[State], bytes]:
        """Along the shortest ending: to its end, to a token that is named, or a token's length into what is known."""
        states, text, known = [state], bytearray(), 0
        while state.cost and state.cheapest is not None and known < self._spelling.longest:
            text.append(state.cheapest)
            states.append(state := state.after(state.cheapest))
            known += state in self._counts
        return states, bytes(text)

    def _count_along(self, states: list[State], text: bytes) -> None:
        last = states[-1]
        if last.cost and last not in self._counts:
            self._counts[last] = self._counts.get(self._after_named(last), 0) + 1
        first_known = next(at for at, state in enumerate(states) if state in self._counts or not state.cost)
        known = [self._counts.get(state, 0) for state in states[first_known:]]
        for state, (count, _) in zip(states, self._spelling.counts(text, known), strict=False):
            self._counts[state] = count

    def _after_named(self, state: State) -> State:
        return state.after_token(state.cheapest_token, self._spelling.pieces[state.cheapest_token])
