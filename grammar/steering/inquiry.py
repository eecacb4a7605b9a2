"""How code that reconsiders an answer puts its questions to the model and the grammar.

An inquiry is a generator. It yields a question, is resumed once that is answered, and returns its conclusion. So it
reads as plain code, though its passes are spread over the steps of a batch that others share.

A path is the tokens that follow the first `start` of the answer, in place of those that were written there.
"""

from collections.abc import Callable, Generator, Sequence
from itertools import compress, count
from operator import ne
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from maskloop.grammar.protocol import Position

T = TypeVar("T")
Floats = NDArray[np.float32]
Path = tuple[int, ...]
Logits = Any
"""`[vocab]`, in the engine's own kind of array."""


class Branch(NamedTuple):
    path: Path
    wanted: int = 1
    """Logits are wanted after the path, and after its starts, for so many positions in all."""


class Probe(NamedTuple):
    """A question for the model. `read` gets each wanted start of a path with its logits, the shorter first."""

    start: int
    branches: Sequence[Branch]
    read: Callable[[Path, Logits], object]


Masks = Callable[[int, Path], Position]
Ask = Callable[[Masks], Any]
"""A question for the grammar. It runs off the model's thread, and its result resumes the inquiry."""


class Wait:
    """No question: the inquiry is resumed at the next step. Another row is working out its answer, or needs a turn."""


Question = Probe | Ask | Wait
Inquiry = Generator[Question, Any, T]


class Revision(NamedTuple):
    """Go back to the answer's first `keep` tokens. Then take one token from each of `picks` in turn."""

    keep: int
    picks: Sequence[Sequence[int]] = ()


Reconsidering = Inquiry[Revision | None]


class Odds(NamedTuple):
    """`[vocab]` log-probabilities, after the caller's bias and penalties."""

    own: Floats
    allowed: Floats
    """The same once they are pooled, with -inf where the mask forbids. They are not renormalised."""


class Model(Protocol):
    """What a row's sampler would make of the logits after a path."""

    def odds(self, start: int, path: Path, logits: Logits, position: Position) -> Odds: ...

    def own_choice(self, start: int, path: Path, logits: Logits) -> int:
        """The token that it would take with no mask."""


def log_sum(logs: NDArray[np.floating[Any]]) -> float:
    peak = float(logs.max(initial=-np.inf))
    return peak + float(np.log(np.exp(logs - peak).sum())) if np.isfinite(peak) else peak


def shared_start(first: Sequence[int], second: Sequence[int]) -> int:
    """The number of tokens that both begin with."""
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


def first_of(*steps: Callable[[], Reconsidering | None]) -> Reconsidering:
    """Takes the steps in turn, each with the inquiry that it gives, until one leads to a revision."""
    for step in steps:
        if (inquiry := step()) and (revision := (yield from inquiry)):
            return revision
    return None
