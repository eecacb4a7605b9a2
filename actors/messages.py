"""All that actors say to each other."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

from maskloop.actors.mailbox import Mailbox
from maskloop.actors.policy.fairness import Party
from maskloop.engine.protocol import Attach, Fault, Pause, Progress, RequestId
from maskloop.grammar.protocol import Grammar, GrammarSpec, SequenceSpec
from maskloop.sizing.cost import Cost, Taken

Seat = Literal["ordinary", "slow"]


@dataclass(frozen=True)
class Admitted:
    """There is room for the request, until its `Release`."""

    max_tokens: int
    """Fewer than it asked for, if a longer answer could never fit."""


@dataclass(frozen=True)
class Queued:
    """The constraint waits for the compile slot."""


@dataclass(frozen=True)
class Compiling:
    """The constraint has the compile slot."""


@dataclass(frozen=True)
class Compiled:
    grammar: Grammar


@dataclass(frozen=True)
class CaughtUp:
    """From a stream whose reader had fallen behind."""


ToRequest = Admitted | Queued | Compiling | Compiled | CaughtUp | Progress | Fault


@dataclass(frozen=True)
class Release:
    """Forget the request, in whatever phase it is. Safe to send twice, or for a request never seen."""

    request: RequestId


@dataclass(frozen=True)
class Compile:
    """Answered, in the end, with `Compiled` or `Fault`."""

    request: RequestId
    spec: GrammarSpec
    reply: Mailbox[ToRequest]
    patient: bool
    """Join the queue even if it is full."""
    caller: tuple[str, ...] = ()


@dataclass(frozen=True)
class Admit:
    """Answered with `Admitted`, once there is room and a seat in the batch; or at once with `Fault`."""

    request: RequestId
    spec: SequenceSpec
    awaits_grammar: bool
    reply: Mailbox[ToRequest]
    party: Party


@dataclass(frozen=True)
class Grew:
    request: RequestId
    answered: int


@dataclass(frozen=True)
class Corrected:
    """A step took more than was estimated. Rows cost this much from now on."""

    cost: Cost


@dataclass(frozen=True)
class Resized:
    """Rows have this much less than the whole budget from now on."""

    taken: Taken


@dataclass(frozen=True)
class Delivered:
    """The answers to this `Party.call` are no longer kept."""

    call: Hashable


@dataclass(frozen=True)
class HasGrammar:
    request: RequestId


@dataclass(frozen=True)
class WantSeat:
    """A row that has joined wants another kind of seat, or none. While it has none, the batch pauses it."""

    request: RequestId
    seat: Seat | None


@dataclass(frozen=True)
class Join:
    """Answered with `Progress` until one has a finish reason, or with `Fault`."""

    request: RequestId
    spec: SequenceSpec
    reply: Mailbox[ToRequest]


@dataclass(frozen=True)
class Resume:
    row: RequestId


@dataclass(frozen=True)
class SlotDone:
    """From the compile slot to its own actor. With no outcome, the compile has made way for another, or is unwanted."""

    outcome: Grammar | Exception | None


@dataclass(frozen=True)
class StepDone:
    """From the step to its own actor."""

    reports: Sequence[Progress | Fault]


ToCompile = Compile | Release | SlotDone
ToSizing = Admit | HasGrammar | Grew | Corrected | WantSeat | Release | Delivered
ToBatch = Join | Attach | Pause | Resume | Resized | Release | StepDone


@dataclass(frozen=True)
class Addresses:
    """The inboxes of the three long-lived actors."""

    compile: Mailbox[ToCompile]
    sizing: Mailbox[ToSizing]
    batch: Mailbox[ToBatch]
