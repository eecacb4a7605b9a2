"""SizingActor's record of one model: whether it is loaded, who waits for it, and how long it is to stay."""

import math
from enum import Enum, auto

import anyio

from maskloop import limits
from maskloop.actors import messages
from maskloop.actors.messages import Mailbox, ToBatch
from maskloop.actors.policy.admission import LogprobBytes
from maskloop.actors.policy.models import Resident
from maskloop.actors.seats import Seats
from maskloop.engine.protocol import Fault, RequestId
from maskloop.errors import MaskloopError
from maskloop.sizing.several import ModelSize


class Stage(Enum):
    UNLOADED = auto()
    RESERVED = auto()
    """It will load as soon as the other models' batches have given up its memory."""
    LOADING = auto()
    LOADED = auto()
    UNLOADING = auto()


class ModelState:
    """Only SizingActor changes it."""

    def __init__(self, size: ModelSize, keep_alive: float, logprobs: LogprobBytes) -> None:
        self.size = size
        self.batch = Mailbox[ToBatch]()
        self.stage = Stage.UNLOADED
        self.seats: Seats | None = None
        """It has these from the end of a load to the end of an unload."""
        self.is_draining = False
        """It is to make way for another model, so new requests wait while those that it has end."""
        self.pending: dict[RequestId, messages.Admit | messages.WantModel] = {}
        """The requests that wait for it to load, or to stop draining."""
        self.weights = size.weights
        """This is an estimate until the first load."""
        self.loaded_at = self._used_at = self._turn_ends_at = -math.inf
        self._keep_alive = self._default_keep_alive = keep_alive
        self._keepers: dict[RequestId, float | None] = {}
        """The open `KeepAlive` messages, and what each asked for."""
        self._logprobs = logprobs

    @property
    def requests(self) -> int:
        """Those that it must answer before it can be unloaded."""
        return self.seats.admitted + self.seats.waiting if self.seats else 0

    @property
    def fixed_bytes(self) -> int:
        """What it takes of the device's memory, apart from its share of the budget."""
        loading = self.size.loading if self.stage in (Stage.RESERVED, Stage.LOADING) else 0
        return 0 if self.stage is Stage.UNLOADED else self.weights + loading

    @property
    def is_idle(self) -> bool:
        return not (self.requests or self.pending or self._keepers)

    @property
    def expires_at(self) -> float:
        """When it will be unloaded if no request comes. For a model in use, this counts from now."""
        return (self._used_at if self.is_idle else anyio.current_time()) + self._keep_alive

    @property
    def has_expired(self) -> bool:
        return self.is_idle and anyio.current_time() >= self.expires_at

    @property
    def turn_ends_at(self) -> float:
        """Until then it makes way for no other model."""
        if self.stage is not Stage.LOADED:
            return math.inf
        return min(self._turn_ends_at, math.inf if self.requests else self._used_at + limits.MODEL_LINGER_SECONDS)

    def resident(self, newcomer: "ModelState") -> Resident:
        """Only a stream that is older than the newcomer's wait stalls it, or a flow of slow readers would for ever."""
        running = math.ceil(self.seats.running_bytes * limits.LEAST_SHARE_FACTOR) if self.seats else 0
        has_turn = anyio.current_time() < self.turn_ends_at
        seats, since = self.seats, next(iter(newcomer.pending))
        is_stalled = seats is not None and (seats.is_starved or seats.has_unread(before=since))
        return Resident(self.size, running, self.requests, self._used_at, has_turn, self.is_draining, is_stalled)

    def take(self, message: messages.ToSizing) -> None:
        match message:
            case messages.Admit() | messages.WantModel():
                self._ask(message)
            case messages.HasGrammar(request) if isinstance(ask := self.pending.get(request), messages.Admit):
                self.pending[request] = ask._replace(awaits_grammar=False)
            case messages.KeepAlive(request, seconds):
                if self.stage is not Stage.LOADED or self.has_expired:
                    self._forget_keep_alive()
                self._keepers[request] = seconds
                self._keep_alive = self._keep_alive if seconds is None else seconds
            case messages.Release(request):
                self._release(request)
            case messages.LoadDone():
                self._open(message)
            case messages.UnloadDone(error):
                self._close(error)
            case _ if self.seats:
                self.seats.take(message)

    def start_loaded(self, loaded: messages.LoadDone) -> None:
        """For a model that was loaded before the actors started, and is alone on its device."""
        self.stage, self._used_at = Stage.LOADED, anyio.current_time()
        self.seats = Seats(loaded.budget, loaded.seats, self.batch, self._logprobs)

    def load(self) -> None:
        self.stage = Stage.LOADING
        self.batch.send(messages.Load())

    def unload(self, reason: str) -> None:
        assert not self.requests, "a model is never unloaded under a request"
        self.stage, self.is_draining = Stage.UNLOADING, False
        self.batch.send(messages.Unload(reason))
        self._forget_keep_alive()

    def set_draining(self, is_draining: bool) -> None:
        self.is_draining = is_draining
        if self.stage is Stage.LOADED and not is_draining:
            pending, self.pending = self.pending, {}
            for ask in pending.values():
                self._ask(ask)

    def _ask(self, ask: messages.Admit | messages.WantModel) -> None:
        """The answers to one call may wait for each other, so a draining model takes all of them or none."""
        if self.stage is not Stage.LOADED or not self.seats:
            self.pending[ask.request] = ask
        elif isinstance(ask, messages.WantModel):
            self._used_at = anyio.current_time()
            ask.reply.send(messages.Ready())
        elif self.is_draining and not self.seats.serves(ask.party.call):
            self.pending[ask.request] = ask
        else:
            self.seats.queue(ask)

    def _release(self, request: RequestId) -> None:
        self.pending.pop(request, None)
        if request in self._keepers or (self.seats and self.seats.release(request)):
            self._used_at = anyio.current_time()
        self._keepers.pop(request, None)

    def _open(self, loaded: messages.LoadDone) -> None:
        self.stage, self.weights = Stage.LOADED, loaded.weights
        self.loaded_at = self._used_at = anyio.current_time()
        self._turn_ends_at = self.loaded_at + max(limits.MODEL_TURN_SECONDS, limits.MODEL_TURN_LOADS * loaded.seconds)
        self.seats = Seats(loaded.budget, loaded.seats, self.batch, self._logprobs)
        self.seats.start_empty()
        self.set_draining(False)

    def _close(self, error: MaskloopError | None) -> None:
        self.stage, self.seats = Stage.UNLOADED, None
        while error and self.pending:
            request = next(iter(self.pending))
            # Each caller gets an error of its own, since raising one changes it.
            self.pending.pop(request).reply.send(Fault(request, type(error)(*error.args)))

    def _forget_keep_alive(self) -> None:
        """As in Ollama, a request's `keep_alive` lasts until another gives one, or until the model is unloaded."""
        asked = [seconds for seconds in self._keepers.values() if seconds is not None]
        self._keep_alive = asked[-1] if asked else self._default_keep_alive
