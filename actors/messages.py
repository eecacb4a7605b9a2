"""All that actors say to each other and to callers, and the channels that they say it on."""

import asyncio
import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from enum import Enum
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import anyio

from maskloop import limits
from maskloop.actors.policy.admission import Seat
from maskloop.actors.policy.fairness import Party
from maskloop.engine.protocol import Attach, Fault, Pause, Progress, RequestId
from maskloop.errors import MaskloopError
from maskloop.grammar.protocol import Grammar, GrammarSpec, SequenceSpec
from maskloop.process.threads import Owner
from maskloop.sizing.cost import Budget, Cost, Taken
from maskloop.types import Chunk, Result

M = TypeVar("M")
M_contra = TypeVar("M_contra", contravariant=True)
L = TypeVar("L")
Outcome = Result[Any] | MaskloopError


class Mailbox(Generic[M]):
    """An actor's inbox. It is unbounded, so sending never waits and works inside a cancelled scope."""

    def __init__(self) -> None:
        self._sender, self._receiver = anyio.create_memory_object_stream[M](math.inf)

    def send(self, message: M) -> None:
        """Drops the message if the actor has ended, since that actor releases all that it held anyway."""
        with suppress(anyio.ClosedResourceError):
            self._sender.send_nowait(message)

    async def receive(self) -> M:
        return await self._receiver.receive()

    async def receive_all(self, deadline: float = math.inf) -> list[M]:
        """Waits for a message, or until the `deadline`. Either way it returns all that have come."""
        messages = []
        with anyio.CancelScope(deadline=deadline):
            messages.append(await self._receiver.receive())
        with suppress(anyio.WouldBlock):
            while True:
                messages.append(self._receiver.receive_nowait())
        return messages

    def __enter__(self) -> None:
        """The owner holds the mailbox open for as long as it runs."""

    def __exit__(self, *_: object) -> None:
        self._sender.close()
        self._receiver.close()


class Sender(Protocol[M_contra]):
    def send(self, message: M_contra) -> None: ...


class Labelled(Generic[L, M]):
    """One model's address for an actor that serves them all. Each message goes with a label that says whose it is."""

    def __init__(self, mailbox: Mailbox[tuple[L, M]], label: L) -> None:
        self._mailbox, self._label = mailbox, label

    def send(self, message: M) -> None:
        self._mailbox.send((self._label, message))


class Answer:
    """Where RequestActor leaves a request's chunks and outcome for its caller. It is not a memory stream, since a
    native cancel of a task that waits on one can lose the item that was just sent to it."""

    def __init__(self) -> None:
        self.started = False
        """The request has been admitted, and has its grammar."""
        self.chunks: list[Chunk] = []
        self.outcome: Outcome | None = None
        self.on_end: Callable[[], None] | None = None
        self.on_catching_up: Callable[[], None] | None = None
        self.owner = Owner()
        self._read = 0
        self._changed = asyncio.Event()
        """One event serves every chunk. anyio's can't be cleared, and making a new one each time is slow."""

    @property
    def unread(self) -> int:
        return len(self.chunks) - self._read

    def start(self) -> None:
        self.started = True
        self._changed.set()

    def write(self, chunk: Chunk | None) -> None:
        if chunk:
            self.chunks.append(chunk)
            self._changed.set()

    def end(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self._changed.set()
        on_end, self.on_end, self.on_catching_up = self.on_end, None, None
        if on_end:
            on_end()

    def read(self) -> Chunk:
        self._read += 1
        if self.on_catching_up and self.unread <= limits.UNREAD_CHUNKS // 2:
            self.on_catching_up()
            self.on_catching_up = None
        return self.chunks[self._read - 1]

    async def wait(self, until: Callable[[], bool] = lambda: False) -> None:
        """Return once `until()` holds or the request has ended."""
        self.owner.check()
        while self.outcome is None and not until():
            self._changed.clear()
            await self._changed.wait()


class Admitted(NamedTuple):
    """There is room for the request, until its `Release`."""

    max_tokens: int
    """This is fewer than the request asked for if a longer answer could never fit."""


class GrammarPhase(Enum):
    """How far a request's compile has got. CompileActor sends each as it begins. Logs show the values."""

    QUEUE = "queue"
    COMPILE = "compile"


class Compiled(NamedTuple):
    grammar: Grammar


class CaughtUp:
    """The reader of a paused stream has read enough for its row to go on."""


ToRequest = Admitted | GrammarPhase | Compiled | CaughtUp | Progress | Fault


class Release(NamedTuple):
    """Forget the request, in whatever phase it is. Safe to send twice, or for a request never seen."""

    request: RequestId


class WantGrammar(NamedTuple):
    """CompileActor answers, in the end, with `Compiled` or `Fault`."""

    request: RequestId
    spec: GrammarSpec
    reply: Mailbox[ToRequest]
    patient: bool
    """Join the queue even if it is full."""
    caller: tuple[str, ...] = ()


class Admit(NamedTuple):
    """SizingActor answers with `Admitted` once there is room and a seat in the batch, or at once with `Fault`."""

    request: RequestId
    spec: SequenceSpec
    awaits_grammar: bool
    reply: Mailbox[ToRequest]
    party: Party


class Ready:
    """The model is loaded."""


class WantModel(NamedTuple):
    """Have the model loaded, with no work for it. SizingActor answers with `Ready` or `Fault`."""

    request: RequestId
    reply: Mailbox[Ready | Fault]


class KeepAlive(NamedTuple):
    """The model isn't idle until this `Release`, and may then be for so many seconds. None leaves that as it is."""

    request: RequestId
    seconds: float | None


class Load:
    """The model's memory is free. The answer is `LoadDone`, or `UnloadDone` with an error."""


class LoadDone(NamedTuple):
    budget: Budget
    """The model's own room, and what its rows cost."""
    seats: int
    weights: int
    seconds: float = 0


class Unload(NamedTuple):
    """The model has no request. The answer is `UnloadDone`."""

    reason: str


class UnloadDone(NamedTuple):
    """All of the model's memory is free."""

    error: MaskloopError | None = None
    """Why it failed to load."""


class NewShare(NamedTuple):
    """The model has this part of the device's budget from now on."""

    budget: Budget
    cut: int | None
    """A share that is smaller than the last has a number, and BatchStepActor answers with `Shrank`."""


class Shrank(NamedTuple):
    """The batch holds no more than it was left by this cut."""

    cut: int


class Grew(NamedTuple):
    request: RequestId
    answered: int


class Corrected(NamedTuple):
    """A step took more than was estimated. Rows cost this much from now on."""

    cost: Cost


class Resized(NamedTuple):
    """Rows have this much less than the whole budget from now on."""

    taken: Taken


class Delivered(NamedTuple):
    """The answers to this `Party.call` are no longer kept."""

    call: Hashable


class HasGrammar(NamedTuple):
    request: RequestId


class WantSeat(NamedTuple):
    """A row that has joined wants another kind of seat, or none. While it has none, the batch pauses it."""

    request: RequestId
    seat: Seat | None


class Join(NamedTuple):
    """BatchStepActor answers with `Progress` until one has a finish reason, or with `Fault`."""

    request: RequestId
    spec: SequenceSpec
    reply: Mailbox[ToRequest]


class Resume(NamedTuple):
    row: RequestId


class SlotDone(NamedTuple):
    """The compile slot is free. With no outcome, its compile has made way for another, or is unwanted."""

    outcome: Grammar | Exception | None


class Streamed(NamedTuple):
    """The engine has news of streamed rows, in the middle of a run of steps."""

    reports: Sequence[Progress]


class StepDone(NamedTuple):
    """The engine has ended its step or its run, or has raised."""

    outcome: Sequence[Progress | Fault] | Exception


ToCompile = WantGrammar | Release | SlotDone
_AboutModel = WantModel | KeepAlive | LoadDone | UnloadDone | Shrank | Corrected
ToSizing = Admit | HasGrammar | Grew | WantSeat | Release | Delivered | _AboutModel
ToBatch = Load | Unload | NewShare | Resized | Join | Attach | Pause | Resume | Release | Streamed | StepDone


class Addresses(NamedTuple):
    compile: Sender[ToCompile]
    sizing: Sender[ToSizing]
    batch: Sender[ToBatch]
