"""Deterministic automata over characters, in which patterns, formats and lengths can be met and negated."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from maskloop import limits
from maskloop.grammar.compile.regular.charsets import ALL, Charset, spans

S = TypeVar("S", bound=Hashable)


class TooLargeError(Exception):
    """The automaton would have more states than it may."""


class State(NamedTuple):
    accepts: bool
    edges: Mapping[int, Charset]
    """For each next state, the characters that lead to it."""


@dataclass(frozen=True, eq=False)
class Automaton:
    """It starts in state 0. Every state leads to acceptance, so the empty language has no states."""

    states: tuple[State, ...]

    def accepts(self, text: str) -> bool:
        state = self.states[0] if self.states else None
        for code in map(ord, text):
            if state is None:
                return False
            state = next((self.states[to] for to, charset in state.edges.items() if charset >> code & 1), None)
        return state is not None and state.accepts

    def __and__(self, other: "Automaton") -> "Automaton":
        return other if self is EVERYTHING else _product(self, other, True)

    def __sub__(self, other: "Automaton") -> "Automaton":
        return _product(self, other, False) if other.states else self

    def __or__(self, other: "Automaton") -> "Automaton":
        return EVERYTHING - (EVERYTHING - self - other) if self.states else other

    def sized(self, low: int, high: int | None) -> "Automaton":
        """Those of its texts that have from `low` to `high` characters."""

        def step(pair: tuple[int, int]) -> tuple[bool, dict[tuple[int, int], Charset]]:
            (accepts, edges), count = self.states[pair[0]], pair[1]
            following = count + 1 if high is not None else min(count + 1, low)
            return accepts and count >= low, {} if count == high else {(to, following): on for to, on in edges.items()}

        return explore((0, 0), step) if self.states and (low or high is not None) else self


EVERYTHING = Automaton((State(True, {0: ALL}),))
NOTHING = Automaton(())


def explore(
    start: S, step: Callable[[S], tuple[bool, Mapping[S, Charset]]], most: int = limits.AUTOMATON_STATES
) -> Automaton:
    """The automaton that `step` describes: whether a state accepts, and where it leads. Raises `TooLargeError`."""
    numbers, found, states = {start: 0}, [start], []
    for state in found:
        if len(found) > most:
            raise TooLargeError
        accepts, moves = step(state)
        edges = {}
        for target, charset in moves.items():
            if spans(charset):
                if target not in numbers:
                    numbers[target] = len(found)
                    found.append(target)
                edges[numbers[target]] = charset
        states.append(State(accepts, edges))
    return _tidy(states)


@functools.lru_cache(256)
def runs(charset: Charset) -> Automaton:
    """Any number of these characters."""
    return Automaton((State(True, {0: charset}),))


def trie(texts: Iterable[str]) -> tuple[list[dict[str, int]], set[int]]:
    """Each state's edges, which lead to later states, and the states in which a text ends."""
    edges: list[dict[str, int]] = [{}]
    ends = set()
    for text in sorted(texts):
        state = 0
        for character in text:
            state = edges[state].setdefault(character, len(edges))
            if state == len(edges):
                edges.append({})
        ends.add(state)
    return edges, ends


@functools.lru_cache(256)
def words(texts: frozenset[str]) -> Automaton:
    """It takes room in proportion to its texts, so there is no limit."""
    edges, ends = trie(texts)
    return _tidy([State(n in ends, {to: 1 << ord(c) for c, to in out.items()}) for n, out in enumerate(edges)])


def union(automata: Iterable[Automaton]) -> Automaton:
    return functools.reduce(Automaton.__or__, automata, NOTHING)


@functools.lru_cache(256)
def _product(left: Automaton, right: Automaton, in_both: bool) -> Automaton:
    """The texts of `left` that `right` has too, or else those that it lacks. -1 is where `right` has failed."""

    def step(pair: tuple[int, int]) -> tuple[bool, dict[tuple[int, int], Charset]]:
        ours, theirs = left.states[pair[0]], right.states[pair[1]] if pair[1] >= 0 else State(False, {})
        moves = {}
        for target, charset in ours.edges.items():
            for their_target, their_charset in theirs.edges.items():
                if common := charset & their_charset:
                    moves[target, their_target] = common
                    charset ^= common
            if charset and not in_both:
                moves[target, -1] = charset
        return ours.accepts and theirs.accepts == in_both, moves

    if not (left.states and right.states):
        return NOTHING
    return explore((0, 0), step, max(limits.AUTOMATON_STATES, 2 * (len(left.states) + len(right.states))))


def _tidy(states: list[State]) -> Automaton:
    """Drops dead states, and merges those with equal futures. That is minimal, but for loops of several states."""
    live = _live(states)
    if 0 not in live:
        return NOTHING
    same = list(range(len(states)))
    known: dict[Hashable, int] = {}

    def edges(number: int) -> dict[int, Charset]:
        merged: dict[int, Charset] = defaultdict(int)
        for target, charset in states[number].edges.items():
            if target in live:
                merged[same[target]] |= charset
        return merged

    kept = []
    for number in _children_first(states, live):
        accepts, out = states[number].accepts, edges(number)
        plain = accepts, frozenset(out.items())
        looped = (accepts, frozenset((-1 if to == number else to, on) for to, on in out.items()))
        same[number] = known.get(looped, number)
        if same[number] == number:
            known[plain] = known[looped] = number
            kept.append(number)
    kept.sort(key=lambda number: number != same[0])
    place = {number: index for index, number in enumerate(kept)}
    return Automaton(tuple(State(states[n].accepts, {place[to]: on for to, on in edges(n).items()}) for n in kept))


def _live(states: list[State]) -> set[int]:
    sources = defaultdict(list)
    for number, state in enumerate(states):
        for target in state.edges:
            sources[target].append(number)
    pending = [number for number, state in enumerate(states) if state.accepts]
    live = set(pending)
    while pending:
        for source in sources[pending.pop()]:
            if source not in live:
                live.add(source)
                pending.append(source)
    return live


def _children_first(states: list[State], live: set[int]) -> list[int]:
    order, unseen, path = [], live - {0}, [(0, iter(states[0].edges))]
    while path:
        child = next((target for target in path[-1][1] if target in unseen), None)
        if child is None:
            order.append(path.pop()[0])
        else:
            unseen.remove(child)
            path.append((child, iter(states[child].edges)))
    return order
