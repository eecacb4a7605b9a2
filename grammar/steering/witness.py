"""A short ending that the judge passes. The masks' own shortest may not: it would fill a set with one value."""

import heapq
import itertools
from typing import NamedTuple

from maskloop import limits
from maskloop.grammar.answers.scanning import Text
from maskloop.grammar.steering.judge import Judge, Verdict
from maskloop.grammar.steering.parser import State


class _Point(NamedTuple):
    at: int
    state: State
    verdict: Verdict


def witness(judge: Judge, text: Text, state: State, verdict: Verdict) -> bytes | None:
    """What to add to `text`, which `state` and `verdict` are about. None if a bounded search finds nothing.

    It takes the shortest ending until a value is in breach, and then tries the cheapest other bytes in that value.
    """
    start, text, order = len(text), bytearray(text), itertools.count()
    point, work = _Point(start, state, verdict), 0
    others: list[tuple[int, int, int, _Point, bytes, int]] = []
    while True:
        trail = _follow(judge, text, point)
        if not (breach := trail[-1].verdict.breach):
            return None if trail[-1].state.cost else bytes(text[start:])
        tried = bytes(text[start:])
        for fork in (fork for fork in trail if breach.start <= fork.at <= breach.end and not fork.verdict.breach):
            for byte in fork.state.next_bytes[: limits.WITNESS_BYTES]:
                if byte != fork.state.cheapest or not fork.state.cost:
                    length = fork.at + fork.state.after(byte).cost
                    heapq.heappush(others, (-breach.start, length, next(order), fork, tried, byte))
        work += len(trail)
        if not others or work > limits.WITNESS_WORK + 2 * state.cost:
            return None
        *_, fork, tried, byte = heapq.heappop(others)
        text[start:] = tried[: fork.at - start]
        point = _step(judge, text, fork, byte)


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
