"""The terms in which steering talks to the engine: what it sees of each token, what it asks, and what it concludes.

An *inquiry* is a generator. It yields a question for the model or the grammar, is resumed with the answer, and returns
its conclusion. So it reads as plain code, though its passes are spread over the steps of a shared batch.

A *path* is a run of tokens that might follow the answer's first `start` tokens, in place of those written there.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Generator, Sequence
from functools import cached_property
from itertools import compress, count
from operator import ne
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from maskloop.grammar.protocol import Mark, Position

T = TypeVar("T")
Floats = NDArray[np.float32]
Path = tuple[int, ...]
Logits = Any
"""`[vocab]`, in the engine's own kind of array."""
CLEAR = math.log(0.2)
"""A forbidden token shows what the model meant only if it is at least this likely."""
SURE = math.log(0.5)
"""The higher bar, for conclusions that would do more harm if they were wrong."""


class Branch(NamedTuple):
    path: Path
    wanted: int = 1
    """How many positions' logits are wanted: those after the whole path, and after its longest prefixes."""


class Probe(NamedTuple):
    """A question for the model. `read` gets each wanted prefix of each branch with its logits, the shorter first."""

    start: int
    branches: Sequence[Branch]
    read: Callable[[Path, Logits], object]


Masks = Callable[[int, Path], Position]
"""Gives the position after the answer's first so many tokens, followed by a path."""
Ask = Callable[[Masks], Any]
"""A question for the grammar. It runs off the model's thread, and its result resumes the inquiry."""


class Wait:
    """Resume the inquiry at the next step. Another sequence is computing what this one needs, or should have a turn."""


Question = Probe | Ask | Wait
Inquiry = Generator[Question, Any, T]


class Revision(NamedTuple):
    """Go back to the answer's first `keep` tokens. Then take one token from each of `picks` in turn."""

    keep: int
    picks: Sequence[Sequence[int]] = ()
    mark: int | None = None
    """The offset of a byte among the picks at which the model is overruled."""


Reconsidering = Inquiry[Revision | None]


class Odds(NamedTuple):
    """`[vocab]` log-probabilities, after the caller's bias and penalties."""

    own: Floats
    allowed: Floats
    """`own` after pooling, with -inf where the mask forbids. These are not renormalised."""


class PathSampler(Protocol):
    """What a sequence's sampler would make of the logits after a path."""

    def odds(self, start: int, path: Path, logits: Logits, position: Position) -> Odds: ...

    def own_choice(self, start: int, path: Path, logits: Logits) -> int:
        """The token that the sampler would take with no mask."""


def log_sum(logs: NDArray[np.floating[Any]]) -> float:
    """The logarithm of the sum of their exponentials."""
    peak = float(logs.max(initial=-np.inf))
    if logs.size == 1 or not math.isfinite(peak):
        return peak
    shifted = logs - peak
    return peak + math.log(np.exp(shifted, out=shifted).sum())


def shared_start(first: Sequence[int], second: Sequence[int]) -> int:
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


def first_of(*steps: Callable[[], Reconsidering | None]) -> Reconsidering | None:
    """Call the steps in turn, run the inquiry that each returns, if any, and stop at the first revision. If no step has
    an inquiry, as for most tokens, all are called at once and the result is None."""
    for index, step in enumerate(steps):
        if inquiry := step():
            return _or_else(inquiry, steps[index + 1 :])
    return None


def _or_else(inquiry: Reconsidering, steps: Sequence[Callable[[], Reconsidering | None]]) -> Reconsidering:
    if (revision := (yield from inquiry)) or not (rest := first_of(*steps)):
        return revision
    return (yield from rest)


class Seen:
    """One position of the answer: the `token` that was taken, and the model's `own` likeliest token with no mask."""

    def __init__(self, position: Position, token: int, own: int, odds: Callable[[], Odds]) -> None:
        self.position, self.token, self.own = position, token, own
        self._odds = odds

    @cached_property
    def odds(self) -> Odds:
        return self._odds()

    @cached_property
    def has_wish(self) -> bool:
        """Whether the model's own token is forbidden, and is likelier than every allowed one even after pooling."""
        return not self.position.allows(self.own) and bool(self.odds.own[self.own] > self.odds.allowed.max())

    def wishes_above(self, log_probability: float) -> bool:
        return self.has_wish and bool(self.odds.own[self.own] > log_probability)


class WrittenText:
    """The answer's bytes by token, and the places where the model was overruled."""

    def __init__(self, prefill: bytes = b"") -> None:
        """The text starts with the `prefill`, which is in none of its tokens."""
        self.text = bytearray(prefill)
        self.offsets = [len(prefill)]
        """Where each token starts in the text, and then where the text ends."""
        self.marks: list[Mark] = []
        self.floor = 0
        """No inquiry may go back before this token: earlier text may have been sent, or a review steers from here."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def last_start(self) -> int:
        return self.offsets[-2]

    def between(self, start: int, end: int | None = None) -> bytes:
        return bytes(self.text[start:end])

    def token_at(self, offset: int) -> int:
        return bisect_right(self.offsets, offset) - 1

    def add(self, piece: bytes) -> None:
        self.text += piece
        self.offsets.append(len(self.text))

    def mark(self, offset: int) -> None:
        self.marks.append(Mark(offset, "constraint"))

    def rewind(self, keep: int) -> None:
        """Keep so many tokens. Marks of repair and closing stay, as they may lie in the first token written again."""
        self.floor = min(self.floor, keep)
        del self.offsets[keep + 1 :]
        del self.text[self.offsets[-1] :]
        self.marks = [mark for mark in self.marks if mark.offset <= len(self.text) or mark.reason != "constraint"]
