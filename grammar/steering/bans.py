"""What a repair forbids. Bans are on text, not tokens, or the model would spell the same value in another way."""

from collections.abc import Callable, Collection, Iterator

import numpy as np
from numpy.typing import NDArray

from maskloop.grammar.protocol import Directions
from maskloop.grammar.steering import multiples
from maskloop.grammar.steering.judge import Breach
from maskloop.grammar.steering.parser import State
from maskloop.grammar.steering.spelling import Spelling

_END = b"\xff"
"""Stands for a stop token. It is in no UTF-8 text."""

_SPACES = [b" ", b"\t", b"\r", b"\n"]
_CLOSERS = [b",", b"]", b"}", *_SPACES, _END]


class Bans:
    """`dead` texts begin no valid answer. A text is dead too, once all that the masks allow after it is."""

    def __init__(self, text: bytes, breach: Breach, dead: set[bytes], state_at: Callable[[int], State]) -> None:
        """`state_at` takes a place in `text`."""
        self.dead = dead
        self._text, self._breach, self._state_at = text, breach, state_at
        self._before = text[: breach.start]

    @property
    def last(self) -> int:
        """The place of the last byte to blame. How a value ends isn't, or the model would only make it longer; unless
        it is a container whose shape is wrong."""
        breach = self._breach
        if breach.whole:
            return breach.end
        if self._text[breach.start] in b"[{" and not breach.earlier:
            return breach.end - 1
        return len(self._text[: breach.end].rstrip(b'"]} \t\r\n')) - 1

    def add_breach(self) -> tuple[bytes, bytes | None] | None:
        """Gives the text that the answer goes on from, and a way out of its array. None if nothing can follow."""
        breach, before = self._breach, self._before
        self.dead.update(before + space for space in _SPACES if not breach.whole)
        value = self._text[: breach.end]
        endings = [_END] if breach.whole else _CLOSERS if value[-1:].isdigit() else [b""]
        found = [self._forbid(value + ending) for ending in endings]
        found += [self._forbid(before + item) for item in self._constants()]
        for number in multiples.nearest(self._text, breach, len(before), self._state_at(len(before))):
            if before + number + _END not in self.dead:
                self.dead.update(before + number + bytes([byte]) for byte in b"0123456789.eE")
                return before + number, None
        shortest = min(found, key=len)
        if len(shortest) <= len(before):
            shortest = self._forbid(shortest.rstrip()) if len(shortest) == len(before) else shortest
            return (shortest[:-1], None) if shortest else None
        kept = self._text[
            : next(choices(self._state_at(len(before)), self._text, len(before), breach.end), len(before))
        ]
        if breach.earlier and b"]" in self._next(last := self._text[: breach.earlier[-1][1]]):
            return kept, last + b"]"  # A model that repeats itself may have run out of items.
        return kept, None

    def _constants(self) -> list[bytes]:
        """The earlier items that begin no other. A ban on any else would bite only at its end, and garble it."""
        items = (self._text[start:end] for start, end in self._breach.earlier)
        return [
            item
            for item in items
            if item[:1] not in b"[{"
            and (onward := self._next(self._before + item.removesuffix(b'"')))
            and (onward == [b'"'] if item.endswith(b'"') else set(onward) <= set(_CLOSERS))
        ]

    def _forbid(self, text: bytes) -> bytes:
        """Gives the shortest start of it that is now dead."""
        self.dead.add(text)
        while text and all(text[:-1] + byte in self.dead for byte in self._next(text[:-1])):
            self.dead.add(text := text[:-1])
        return text

    def _next(self, text: bytes) -> list[bytes]:
        shared = min(len(text), len(self._before))
        state = self._state_at(shared).after_text(text[shared:])
        return [bytes([byte]) for byte in state.next_bytes] + [_END] * (not state.cost)


def choices(state: State, text: bytes, start: int, end: int) -> Iterator[int]:
    """The places where the masks allowed something else than the text has, layout aside. `state` is at `start`."""
    for at in range(start, end + 1):
        if not state.cost or set(state.next_bytes).difference(b" \t\r\n", text[at : at + 1]):
            yield at
        state = state.after_text(text[at : at + 1])


def allowed(
    directions: Directions, first: int | None, written: bytes, spelling: Spelling, stop_ids: Collection[int]
) -> NDArray[np.bool_]:
    """`[vocab]`. `written` is the text since the course's start, and `first` is its first token."""
    kept = directions.way_out[1] if directions.way_out and first != directions.way_out[0] else directions.kept
    tokens = np.full(len(spelling.pieces), written.startswith(kept))
    if kept.startswith(written):
        tokens[spelling.along(kept[len(written) :])] = tokens[spelling.starting_with(kept[len(written) :])] = True
    if directions.way_out and first is None:
        tokens[directions.way_out[0]] = True
    for rest in (text[len(written) :] for text in directions.dead if text.startswith(written) and text != written):
        tokens[list(stop_ids) if rest == _END else spelling.starting_with(rest)] = False
    return tokens
