"""What the watcher keeps of an answer, and what it sees at each position."""

import math
from bisect import bisect_right
from collections.abc import Callable
from functools import cached_property

from maskloop.grammar.protocol import Mark, Position
from maskloop.grammar.steering.inquiry import Odds

CLEAR = math.log(0.2)
SURE = math.log(0.5)
"""A forbidden token says what the model meant only if it is this likely; and some conclusions take more."""


class Seen:
    """One position: the token that was taken, and the model's `own` likeliest with no mask."""

    def __init__(self, position: Position, token: int, own: int, odds: Callable[[], Odds]) -> None:
        self.position, self.token, self.own = position, token, own
        self._odds = odds

    @cached_property
    def odds(self) -> Odds:
        return self._odds()

    @cached_property
    def has_wish(self) -> bool:
        """Whether its own token is forbidden, and is likelier than every allowed one even after pooling."""
        return not self.position.allows(self.own) and bool(self.odds.own[self.own] > self.odds.allowed.max())

    def wishes_above(self, log_probability: float) -> bool:
        return self.has_wish and bool(self.odds.own[self.own] > log_probability)


class Written:
    """The answer's bytes by token, and the places where the model was overruled."""

    def __init__(self) -> None:
        self.text = bytearray()
        self.offsets = [0]
        """Of each token in the text, and of its end."""
        self.marks: list[Mark] = []
        self.floor = 0
        """No inquiry may go back behind this token: it was settled, or repair or closing narrowed the masks here."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def last_start(self) -> int:
        """The offset of the last token."""
        return self.offsets[-2]

    def between(self, start: int, end: int | None = None) -> bytes:
        return bytes(self.text[start:end])

    def token_at(self, offset: int) -> int:
        """The index of the token that holds this byte."""
        return bisect_right(self.offsets, offset) - 1

    def add(self, piece: bytes) -> None:
        self.text += piece
        self.offsets.append(len(self.text))

    def mark(self, offset: int) -> None:
        self.marks.append(Mark(offset, "constraint"))

    def rewind(self, keep: int) -> None:
        """The mark of a repair may lie inside the first token that is written again, so it stays."""
        self.floor = min(self.floor, keep)
        del self.offsets[keep + 1 :]
        del self.text[self.offsets[-1] :]
        self.marks = [mark for mark in self.marks if mark.offset <= len(self.text) or mark.reason != "constraint"]
