"""All that the program, the supervisor and the workers say to each other."""

import pickle
import socket
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal

from maskloop.grammar.protocol import Directions, DraftPlan, GrammarSpec, ReviewRequest

NEW_JOB = struct.Struct("16s?")
"""To the supervisor, with a line and a leash: the key of the job's grammar, and whether it is a compile."""

TAKEN = struct.Struct("i")
"""The supervisor's answer: the process id of the job's worker."""

WORKER_BYTES = struct.Struct("q")
"""A datagram that the supervisor keeps sending to the program: the memory that all the workers have added."""

ABANDONED = b"a"
"""On a leash, from the program: the job is over, but its worker is still busy with it."""


@dataclass(frozen=True)
class Death:
    """On a leash, from the supervisor: why the job's worker is gone."""

    cause: Literal["crash", "memory", "time", "crowded", "killed"]
    """The last two are not the job's fault: the workers together had too much memory, or something else ended it."""
    shared: bool = False
    """The worker had other jobs, so this one may be innocent."""


@dataclass(frozen=True)
class Recipe:
    """A constraint that has been vetted and built. Any worker can compile it, mostly in a millisecond."""

    spec: GrammarSpec
    grammar: str
    repairable: bool


@dataclass(frozen=True)
class Verify:
    """Find the faults that need no vocabulary."""

    spec: GrammarSpec


@dataclass(frozen=True)
class Build:
    """Answered with its `Recipe`."""

    spec: GrammarSpec


@dataclass(frozen=True)
class Explain:
    """A `Build` that is answered with the whole `Lowered`."""

    spec: GrammarSpec


@dataclass(frozen=True)
class Admits:
    """Whether the grammar matches the text."""

    recipe: Recipe
    text: str


@dataclass(frozen=True)
class Check:
    """The final check. Answered with the calls that the text makes."""

    recipe: Recipe
    text: str


@dataclass(frozen=True)
class Shortest:
    """See `maskloop.grammar.protocol.Grammar`."""

    recipe: Recipe
    room: int


@dataclass(frozen=True)
class Start:
    recipe: Recipe
    stop_ids: frozenset[int]
    steering: tuple[Directions, int] | None = None
    """See `Matcher.follow`."""


@dataclass(frozen=True)
class Walk:
    """Move the line's matcher: back to its first `keep` tokens, then along `tokens`.

    Answered with the next `Position`; or, given a `cut`, with one that has no mask, and says whether the answer
    would be complete with that many bytes taken off. Given a `plan`, that is an `Interim`, and an `MaskReply` follows.
    Given a `query`, the answer is a `Review` alone.
    """

    start: Start | None
    keep: int
    tokens: list[int]
    cut: int | None
    query: ReviewRequest | None = None
    plan: DraftPlan | None = None
    known: int = 0
    """The plan's text goes after this many bytes of the last plan's."""


@dataclass(frozen=True)
class Interim:
    """The part of a reply that is needed. The rest is a gain, and is given up if it is slow or fatal."""

    reply: object


Request = Verify | Build | Explain | Admits | Check | Shortest | Walk
"""Any of them may be answered with a `MaskloopError`."""


NO_SIGNAL: int = getattr(socket, "MSG_NOSIGNAL", 0)
"""A program that has restored SIGPIPE, as commands do, would otherwise die with its worker."""


def send(to: socket.socket, message: object) -> None:
    to.sendall(pickle.dumps(message), NO_SIGNAL)


def receive(source: BinaryIO) -> Any:
    """Raises `EOFError` if the other side has gone, even in mid-message."""
    try:
        return pickle.load(source)
    except (pickle.UnpicklingError, ConnectionError) as error:
        raise EOFError from error
