"""All that actors say to each other."""

from dataclasses import dataclass

from maskloop.actors.mailbox import Mailbox
from maskloop.protocols import Attach, Fault, Grammar, GrammarSpec, Progress, RequestId, RowSpec


@dataclass(frozen=True)
class Admitted:
    """There is room for the request, until its `Release`."""


@dataclass(frozen=True)
class Compiled:
    grammar: Grammar


ToRequest = Admitted | Compiled | Progress | Fault


@dataclass(frozen=True)
class Release:
    """Forget the request, in whatever phase it is. Safe to send twice, or for a request never seen."""

    request: RequestId


@dataclass(frozen=True)
class Compile:
    """Answered with `Compiled` or `Fault`."""

    request: RequestId
    spec: GrammarSpec
    reply: Mailbox[ToRequest]


@dataclass(frozen=True)
class Admit:
    """Answered with `Admitted`, once `tokens` fit."""

    request: RequestId
    tokens: int
    awaits_grammar: bool
    reply: Mailbox[ToRequest]


@dataclass(frozen=True)
class HasGrammar:
    request: RequestId


@dataclass(frozen=True)
class Join:
    """Answered with `Progress` until one has a finish reason, or with `Fault`."""

    request: RequestId
    spec: RowSpec
    reply: Mailbox[ToRequest]


@dataclass(frozen=True)
class SlotDone:
    """From the compile slot to its own actor."""

    spec: GrammarSpec
    outcome: Grammar | Exception


ToCompile = Compile | Release | SlotDone
ToSizing = Admit | HasGrammar | Release
ToBatch = Join | Attach | Release


@dataclass(frozen=True)
class Addresses:
    """The inboxes of the three long-lived actors."""

    compile: Mailbox[ToCompile]
    sizing: Mailbox[ToSizing]
    batch: Mailbox[ToBatch]
