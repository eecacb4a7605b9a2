"""What to write in place of a value that breaks a rule.

A repair sends the answer back to the value, and `Bans` forbid it there. Bans are on text, not tokens, or the model
would spell the same value in another way. Where the model can't be left to choose, as when tokens are running out,
`valid_ending` searches for text that passes the judge as well as the masks.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskloop import limits
from maskloop.grammar.match.answers.scanning import EXACT, Text, parsed, plain_number
from maskloop.grammar.match.network import NEVER
from maskloop.grammar.match.parser import ParserState
from maskloop.grammar.protocol import Directions
from maskloop.grammar.steering.in_worker.endings import Spelling
from maskloop.grammar.steering.in_worker.judge import Breach, Judge, Verdict

_END = b"\xff"
"""Stands for a stop token. It is in no UTF-8 text."""

_SPACES = [b" ", b"\t", b"\r", b"\n"]
_CLOSERS = [b",", b"]", b"}", *_SPACES, _END]
_FORKS_A_BYTE = 4
"""This many forks in a container count as one byte of work, since a container has very many."""


class Bans:
    """The `dead` texts, which begin no valid answer. A text is also dead once every way to continue it is."""

    def __init__(self, text: bytes, breach: Breach, dead: set[bytes], state_at: Callable[[int], ParserState]) -> None:
        """`state_at` gives the parser's state at an offset in `text`."""
        self.dead = dead
        self._text, self._breach, self._state_at = text, breach, state_at
        self._before = text[: breach.start]

    @property
    def last(self) -> int:
        """The offset of the last byte to blame. A value's closing marks are not blamed, or the model would only make
        the value longer. The exception is a container whose shape is wrong."""
        breach = self._breach
        if breach.whole:
            return breach.end
        if self._text[breach.start] in b"[{" and not breach.earlier:
            return breach.end - 1
        return len(self._text[: breach.end].rstrip(b'"]} \t\r\n')) - 1

    def add_breach(self) -> tuple[bytes, bytes | None] | None:
        """Ban the value in breach. Returns the text that the answer goes on from, and a text that would end its
        array instead, if there is one. Returns None if nothing valid is left to write."""
        breach, before = self._breach, self._before
        self.dead.update(before + space for space in _SPACES if not breach.whole)
        value = self._text[: breach.end]
        endings = [_END] if breach.whole else _CLOSERS if value[-1:].isdigit() else [b""]
        found = [self._forbid(value + ending) for ending in endings]
        found += [self._forbid(before + item) for item in self._constants()]
        for number in nearest_multiples(self._text, breach, len(before), self._state_at(len(before))):
            if before + number + _END not in self.dead:
                self.dead.update(before + number + bytes([byte]) for byte in b"0123456789.eE")
                return before + number, None
        shortest = min(found, key=len)
        if len(shortest) <= len(before):
            shortest = self._forbid(shortest.rstrip()) if len(shortest) == len(before) else shortest
            return (shortest[:-1], None) if shortest else None
        free = choices(self._state_at(len(before)), self._text, len(before), breach.end)
        kept = self._text[: next(free, len(before))]
        if breach.earlier and b"]" in self._next(last := self._text[: breach.earlier[-1][1]]):
            return kept, last + b"]"  # A model that repeats itself may have run out of items.
        return kept, None

    def _constants(self) -> list[bytes]:
        """The array's earlier items that begin no other allowed item, and so can be banned from their first byte. A
        ban on any other item would act only at its end, and garble it."""
        items = (self._text[start:end] for start, end in self._breach.earlier)
        return [
            item
            for item in items
            if item[:1] not in b"[{"
            and (onward := self._next(self._before + item.removesuffix(b'"')))
            and (onward == [b'"'] if item.endswith(b'"') else set(onward) <= set(_CLOSERS))
        ]

    def _forbid(self, text: bytes) -> bytes:
        """Ban a text. Returns the shortest prefix of it that is now dead."""
        self.dead.add(text)
        while text and all(text[:-1] + byte in self.dead for byte in self._next(text[:-1])):
            self.dead.add(text := text[:-1])
        return text

    def _next(self, text: bytes) -> list[bytes]:
        shared = min(len(text), len(self._before))
        state = self._state_at(shared).after_text(text[shared:])
        return [bytes([byte]) for byte in state.next_bytes] + [_END] * (not state.cost)


def choices(state: ParserState, text: bytes, start: int, end: int) -> Iterator[int]:
    """The offsets at which the masks allowed something other than the text, layout aside. `state` is at `start`."""
    for at in range(start, end + 1):
        if not state.cost or set(state.next_bytes).difference(b" \t\r\n", text[at : at + 1]):
            yield at
        state = state.after_text(text[at : at + 1])


def allowed(
    directions: Directions, first: int | None, written: bytes, spelling: Spelling, stop_ids: Collection[int]
) -> NDArray[np.bool_]:
    """`[vocab]`: the tokens that a repair allows. `first` and `written` are the token and text from its `start`."""
    kept = directions.way_out[1] if directions.way_out and first != directions.way_out[0] else directions.kept
    tokens = np.full(len(spelling.pieces), written.startswith(kept))
    if kept.startswith(written):
        tokens[spelling.along(kept[len(written) :])] = tokens[spelling.starting_with(kept[len(written) :])] = True
    if directions.way_out and first is None:
        tokens[directions.way_out[0]] = True
    for rest in (text[len(written) :] for text in directions.dead if text.startswith(written) and text != written):
        tokens[list(stop_ids) if rest == _END else spelling.starting_with(rest)] = False
    return tokens


def nearest_multiples(text: Text, breach: Breach, start: int, state: ParserState) -> Iterator[bytes]:
    """Allowed replacements for a number that breaks `multipleOf`, nearest first, each as its text from `start` on,
    where the parser is in `state`. Masks leave only large steps unenforced, whose multiples are too rare to be found by
    banning the other numbers."""
    if breach.step is None:
        return
    ratio = Fraction(str(parsed(text[breach.start : breach.end]))) / Fraction(str(breach.step))
    counts = range(round(ratio) - limits.NEAR_MULTIPLES, round(ratio) + limits.NEAR_MULTIPLES + 1)
    kept = text[breach.start : start]
    for count in sorted(counts, key=lambda count: abs(count - ratio)):
        number = plain_number(EXACT.multiply(Decimal(str(breach.step)), count))
        if number.startswith(kept):
            after = state.after_text(rest := number[len(kept) :])
            if not after.cost or any(after.after(mark).cost < NEVER for mark in b",]}"):
                yield rest


class _EndingPoint(NamedTuple):
    at: int
    state: ParserState
    verdict: Verdict


class _Fork(NamedTuple):
    """Other text, `onward`, at a point of an ending that was `tried`. Forks sort by latest value, then by length."""

    lateness: int
    repeats: int
    length: int
    order: int
    point: _EndingPoint
    tried: bytes
    onward: bytes
    in_container: bool


def valid_ending(judge: Judge, text: Text, state: ParserState, verdict: Verdict) -> bytes | None:
    """A short ending for `text` that the judge passes, or None if a bounded search finds none. `state` and `verdict`
    are at the text's end. The masks' shortest ending may not pass, as when it fills a set with copies of one value. So
    this follows it until a value is in breach, and then tries the cheapest other bytes in that value."""
    start, text, forks, order = len(text), bytearray(text), list[_Fork](), itertools.count()
    moves: Counter[object] = Counter()
    point, work = _EndingPoint(start, state, verdict), limits.VALID_ENDING_WORK + 2 * state.cost
    while True:
        trail = _follow(judge, text, point)
        if not (breach := trail[-1].verdict.breach):
            return None if trail[-1].state.cost else bytes(text[start:])
        in_container = text.startswith((b"[", b"{"), breach.start) and not breach.earlier
        others, tried = _others(text, trail, breach), bytes(text[start:])
        for other, onward in others:
            length = other.at + len(onward) + other.state.after_text(onward).cost
            heapq.heappush(forks, _Fork(-breach.start, 0, length, next(order), other, tried, onward, in_container))
        inside = point.verdict.cursor.inside  # The judge's work grows with the depth, so that is charged too.
        work -= len(trail) + in_container * len(others) // _FORKS_A_BYTE + (inside.depth if inside else 0) ** 2 // 4
        if work < 0 or (fork := _next_fork(forks, moves)) is None:
            return None
        text[start:] = fork.tried[: fork.point.at - start]
        point = _step(judge, text, fork.point, fork.onward)


def _others(text: Text, trail: list[_EndingPoint], breach: Breach) -> list[tuple[_EndingPoint, bytes]]:
    """The ways to change the value in breach, each from some point in it."""
    points = [point for point in trail if not point.verdict.breach and breach.start <= point.at <= breach.end]
    others = [(first, rest) for first in points[:1] for rest in nearest_multiples(text, breach, first.at, first.state)]
    return others or [
        (point, bytes([byte]))
        for point in points
        for byte in point.state.next_bytes[: limits.VALID_ENDING_BYTES]
        if byte != point.state.cheapest or not point.state.cost
        if byte not in b" \t\r\n" or point.verdict.cursor.quote is not None or breach.whole
    ]


def _next_fork(heap: list[_Fork], moves: Counter[object]) -> _Fork | None:
    """The next fork to try. In a container untried `moves` come first, as it mostly needs a new shape."""
    while heap:
        fork = heapq.heappop(heap)
        move = fork.point.state, fork.point.state.after_text(fork.onward)
        if not fork.in_container or fork.repeats == moves[move].bit_length():
            moves[move] += fork.in_container
            return fork
        heapq.heappush(heap, fork._replace(repeats=moves[move].bit_length()))
    return None


def _follow(judge: Judge, text: bytearray, point: _EndingPoint) -> list[_EndingPoint]:
    trail = [point]
    while point.state.cost and point.state.cheapest is not None and not point.verdict.breach:
        trail.append(point := _step(judge, text, point, bytes([point.state.cheapest])))
    if not point.state.cost:
        trail.append(point._replace(verdict=judge.read(point.verdict, text, len(text), final=True)))
    return trail


def _step(judge: Judge, text: bytearray, point: _EndingPoint, onward: bytes) -> _EndingPoint:
    text += onward
    return _EndingPoint(len(text), point.state.after_text(onward), judge.read(point.verdict, text, len(text)))
