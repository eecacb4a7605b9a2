"""A short ending that the judge passes. The masks' own shortest may not: it would fill a set with one value."""

import heapq
import itertools
from collections import Counter
from typing import NamedTuple

from maskloop import limits
from maskloop.grammar.answers.scanning import Text
from maskloop.grammar.steering.judge import Breach, Judge, Verdict
from maskloop.grammar.steering.parser import State

_FORKS_A_BYTE = 4
"""A container has many forks, and they count as work too."""


class _Point(NamedTuple):
    at: int
    state: State
    verdict: Verdict


class _Fork(NamedTuple):
    """Another byte at a point of an ending that was `tried`. The latest value comes first, and then the shortest."""

    lateness: int
    repeats: int
    length: int
    order: int
    point: _Point
    tried: bytes
    byte: int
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
        added = forks.add(trail, breach, bytes(text[start:]), in_container=in_container)
        inside = point.verdict.cursor.inside  # The judge may look at every level.
        work -= len(trail) + in_container * added // _FORKS_A_BYTE + (inside.depth if inside else 0) ** 2 // 4
        if work < 0 or (fork := forks.take()) is None:
            return None
        text[start:] = fork.tried[: fork.point.at - start]
        point = _step(judge, text, fork.point, fork.byte)


class _Forks:
    """A container mostly needs another shape, not other letters. So in one, moves that are new come before the rest."""

    def __init__(self) -> None:
        self._heap: list[_Fork] = []
        self._order = itertools.count()
        self._moves: Counter[tuple[State, State]] = Counter()

    def add(self, trail: list[_Point], breach: Breach, tried: bytes, *, in_container: bool) -> int:
        """Gives their number."""
        before = len(self._heap)
        for point in trail:
            state, cursor = point.state, point.verdict.cursor
            if point.verdict.breach or not breach.start <= point.at <= breach.end:
                continue
            spaces = b" \t\r\n" if cursor.quote is None and not breach.whole else b""
            for byte in state.next_bytes[: limits.WITNESS_BYTES]:
                if (byte != state.cheapest or not state.cost) and byte not in spaces:
                    length = point.at + state.after(byte).cost
                    fork = _Fork(-breach.start, 0, length, next(self._order), point, tried, byte, in_container)
                    heapq.heappush(self._heap, fork)
        return len(self._heap) - before

    def take(self) -> _Fork | None:
        while self._heap:
            fork = heapq.heappop(self._heap)
            move = fork.point.state, fork.point.state.after(fork.byte)
            if not fork.in_container or fork.repeats == self._moves[move].bit_length():
                self._moves[move] += fork.in_container
                return fork
            heapq.heappush(self._heap, fork._replace(repeats=self._moves[move].bit_length()))
        return None


def _follow(judge: Judge, text: bytearray, point: _Point) -> list[_Point]:
    trail = [point]
    while point.state.cost and point.state.cheapest is not None and not point.verdict.breach:
        trail.append(point := _step(judge, text, point, point.state.cheapest))
    if not point.state.cost:
        trail.append(point._replace(verdict=judge.read(point.verdict, text, len(text), final=True)))
    return trail


def _step(judge: Judge, text: bytearray, point: _Point, byte: int) -> _Point:
    text.append(byte)
    return _Point(len(text), point.state.after(byte), judge.read(point.verdict, text, len(text)))
