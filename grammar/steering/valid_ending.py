"""A short ending that the judge passes. The masks' own shortest may not: it would fill a set with one value."""

import heapq
import itertools
from collections import Counter
from typing import NamedTuple

from maskloop import limits
from maskloop.grammar.match.answers.scanning import Text
from maskloop.grammar.steering import multiples
from maskloop.grammar.steering.judge import Breach, Judge, Verdict
from maskloop.grammar.steering.parser import State

_FORKS_A_BYTE = 4
"""A container has many forks, and they count as work too."""


class _Point(NamedTuple):
    at: int
    state: State
    verdict: Verdict


class _Fork(NamedTuple):
    """Other text at a point of an ending that was `tried`. The latest value comes first, and then the shortest."""

    lateness: int
    repeats: int
    length: int
    order: int
    point: _Point
    tried: bytes
    onward: bytes
    in_container: bool


def witness(judge: Judge, text: Text, state: State, verdict: Verdict) -> bytes | None:
    """What to add to `text`, which `state` and `verdict` are about. None if a bounded search finds nothing.

    It takes the shortest ending until a value is in breach, and then tries the cheapest other bytes in that value.
    """
    start, text, forks = len(text), bytearray(text), _Forks()
    point, work = _Point(start, state, verdict), limits.WITNESS_WORK + 2 * state.cost
    while True:
        trail = _follow(judge, text, point)
        if not (breach := trail[-1].verdict.breach):
            return None if trail[-1].state.cost else bytes(text[start:])
        in_container = text.startswith((b"[", b"{"), breach.start) and not breach.earlier
        others = _others(text, trail, breach)
        forks.add(others, breach, bytes(text[start:]), in_container=in_container)
        inside = point.verdict.cursor.inside  # The judge may look at every level.
        work -= len(trail) + in_container * len(others) // _FORKS_A_BYTE + (inside.depth if inside else 0) ** 2 // 4
        if work < 0 or (fork := forks.take()) is None:
            return None
        text[start:] = fork.tried[: fork.point.at - start]
        point = _step(judge, text, fork.point, fork.onward)


def _others(text: Text, trail: list[_Point], breach: Breach) -> list[tuple[_Point, bytes]]:
    """The ways to change the value in breach, each from some point in it."""
    points = [point for point in trail if not point.verdict.breach and breach.start <= point.at <= breach.end]
    others = [(first, rest) for first in points[:1] for rest in multiples.nearest(text, breach, first.at, first.state)]
    return others or [
        (point, bytes([byte]))
        for point in points
        for byte in point.state.next_bytes[: limits.WITNESS_BYTES]
        if byte != point.state.cheapest or not point.state.cost
        if byte not in b" \t\r\n" or point.verdict.cursor.quote is not None or breach.whole
    ]


class _Forks:
    """A container mostly needs another shape, not other letters. So in one, moves that are new come before the rest."""

    def __init__(self) -> None:
        self._heap: list[_Fork] = []
        self._order = itertools.count()
        self._moves: Counter[tuple[State, State]] = Counter()

    def add(self, others: list[tuple[_Point, bytes]], breach: Breach, tried: bytes, *, in_container: bool) -> None:
        for point, onward in others:
            length = point.at + len(onward) + point.state.after_text(onward).cost
            fork = _Fork(-breach.start, 0, length, next(self._order), point, tried, onward, in_container)
            heapq.heappush(self._heap, fork)

    def take(self) -> _Fork | None:
        while self._heap:
            fork = heapq.heappop(self._heap)
            move = fork.point.state, fork.point.state.after_text(fork.onward)
            if not fork.in_container or fork.repeats == self._moves[move].bit_length():
                self._moves[move] += fork.in_container
                return fork
            heapq.heappush(self._heap, fork._replace(repeats=self._moves[move].bit_length()))
        return None


def _follow(judge: Judge, text: bytearray, point: _Point) -> list[_Point]:
    trail = [point]
    while point.state.cost and point.state.cheapest is not None and not point.verdict.breach:
        trail.append(point := _step(judge, text, point, bytes([point.state.cheapest])))
    if not point.state.cost:
        trail.append(point._replace(verdict=judge.read(point.verdict, text, len(text), final=True)))
    return trail


def _step(judge: Judge, text: bytearray, point: _Point, onward: bytes) -> _Point:
    text += onward
    return _Point(len(text), point.state.after_text(onward), judge.read(point.verdict, text, len(text)))
