"""One model on a device: hands the actors its requests, logs how each goes, and loads and unloads it when told to."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, Self

import anyio

from maskloop import limits
from maskloop.actors import messages
from maskloop.actors.batch import BatchStepActor, RunnableModel
from maskloop.actors.compile import CompileService
from maskloop.actors.messages import Addresses, Labelled, Mailbox
from maskloop.actors.models import Stage
from maskloop.actors.policy.fairness import Party
from maskloop.actors.request import Order, RequestActor, ValidRequest
from maskloop.engine.protocol import Fault, RequestId
from maskloop.errors import MaskloopError, ModelError, UnavailableError, timeout_fault
from maskloop.log import logger
from maskloop.runtime.device import Device
from maskloop.sizing.several import ModelSize
from maskloop.types import Result, Stats

Observer = Callable[[RequestId, str], None]
"""An observer hears the name of each phase as it begins, and then how the request ended."""


class Loader(Protocol):
    """Whoever makes a loader unloads its model once the device has closed."""

    @property
    def loaded(self) -> RunnableModel | None: ...

    async def check(self) -> None:
        """Raises `ModelError` if a load is sure to fail, so that no other model is unloaded for nothing."""

    async def load(self) -> RunnableModel:
        """If it fails, it has given all its memory back."""

    async def unload(self) -> None:
        """Returns when the memory is free."""


@dataclass(frozen=True)
class _AlwaysLoaded:
    loaded: RunnableModel

    async def check(self) -> None:
        pass

    async def load(self) -> RunnableModel:
        return self.loaded

    async def unload(self) -> None:
        pass


class Host:
    """It lasts as long as its device. A request for a model that isn't loaded waits for that in its admission."""

    def __init__(
        self,
        device: Device,
        loader: Loader,
        compiler: CompileService,
        *,
        size: ModelSize,
        context: int,
        name: str | None = None,
        drafts: bool = True,
        observe: Observer | None = None,
    ) -> None:
        """`name` is for the logs. The model may be loaded already only if it is the device's one model."""
        self.device, self.owner = device, device.owner
        self.requests = device.requests
        """Those of all the device's models."""
        self.seats = limits.LEAST_SEATS
        """The most rows that run at once, beside the few whose masks are slow. It is known after the first load."""
        self.counts = Counter[str]()
        """Its open "requests", its "loads", and the "steps" and "evictions" of the loads that are over."""
        self.state = device.sizing.add(size)
        self._sizing = Labelled(device.sizing.inbox, self.state)
        self.addresses = Addresses(Labelled(device.compile.inbox, compiler), self._sizing, self.state.batch)
        self._loader = loader
        self._context = context
        self._names = {} if name is None else {"model": name}
        self._drafts = drafts
        self._observe = observe
        self._batch: BatchStepActor | None = None
        device.hosts.append(self)
        if loaded := loader.loaded:
            self.state.start_loaded(self._start_batch(loaded))

    @classmethod
    def alone(
        cls, model: RunnableModel, compiler: CompileService, *, context: int, observe: Observer | None = None
    ) -> Self:
        """A model that stays loaded, on a device of its own that no other program takes memory from."""
        size = ModelSize(model.weights, model.budget.bytes)
        device = Device(size.weights + size.room)
        return cls(device, _AlwaysLoaded(model), compiler, size=size, context=context, observe=observe)

    def running(self) -> AbstractAsyncContextManager[None]:
        """Runs its device, and so all of that one's models."""
        return self.device.running()

    @property
    def is_open(self) -> bool:
        return self.device.is_open

    @property
    def is_loaded(self) -> bool:
        return self.state.stage is Stage.LOADED

    @property
    def admitted(self) -> int:
        return self.state.seats.admitted if self.state.seats else 0

    @property
    def rows(self) -> int:
        return len(batch.rows) if (batch := self._batch) and self.is_open else 0

    @property
    def held_bytes(self) -> int:
        return self._batch.held_bytes if self._batch else 0

    def submit(self, order: Order) -> RequestActor:
        """Raises `OverloadedError` or `UnavailableError`."""
        self.device.check_room()
        id_, order = self.device.new_id(), replace(order, prepare=partial(self._prepare, order))
        log = _RequestLog(id_, self._observe, self._names)
        request = self.requests[id_] = RequestActor(id_, order, self.addresses, log.note)
        self.counts["requests"] += 1
        self.spawn(partial(self._serve, request))
        return request

    @contextmanager
    def call(self, caller: tuple[str, ...], answers: int) -> Iterator[Party]:
        """The party for a call whose `answers` share one request's part of the seats, and are kept until it leaves."""
        party = Party(caller, call=object(), kept=answers)
        try:
            yield party
        finally:
            self._sizing.send(messages.Delivered(party.call))

    @contextmanager
    def keeping_alive(self, seconds: float | None) -> Iterator[None]:
        """The model doesn't count as idle inside the block, and afterwards stays for `seconds`, or with None for as
        long as it would have. The block neither loads the model nor keeps its room from another."""
        id_ = self.device.new_id()
        self._sizing.send(messages.KeepAlive(id_, seconds))
        try:
            yield
        finally:
            self._sizing.send(messages.Release(id_))

    async def load(self, timeout: float | None = None) -> None:
        """Returns once the model is loaded. Raises `ModelError`, `DeadlineError` or `UnavailableError`."""
        id_, reply, scope = self.device.new_id(), Mailbox[messages.Ready | Fault](), anyio.CancelScope()

        async def watch_device() -> None:
            try:
                with scope:
                    await anyio.sleep_forever()
            finally:
                reply.send(Fault(id_, UnavailableError("the runtime closed before the model had loaded")))

        with reply, anyio.move_on_after(math.inf if timeout is None else timeout):
            try:
                self.spawn(watch_device)
                await self._check_files()
                self._sizing.send(messages.WantModel(id_, reply))
                if isinstance(outcome := await reply.receive(), Fault):
                    raise outcome.error
                return
            finally:
                scope.cancel()
                self._sizing.send(messages.Release(id_))
        raise timeout_fault(timeout or 0)

    def spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self.device.spawn(work)

    def stats(self) -> Stats:
        """The compiles and their cache are the device's."""
        self.owner.check()
        batch, seats, is_open = self._batch, self.state.seats, self.is_open
        return Stats(
            requests=self.counts["requests"] if self.requests else 0,
            rows=self.rows,
            compiles=self.device.compile.wanted if is_open else 0,
            waiting=len(self.state.pending) + (seats.waiting if seats else 0) if is_open else 0,
            context=self._context,
            steps=self.counts["steps"] + (batch.steps if batch else 0),
            grammar_cache_bytes=int(self.device.compile.cache.currsize),
            budget_bytes=seats.budget.now if seats else 0,
            cache_bytes=batch.cache_bytes if batch and is_open else 0,
            prefix_cache_bytes=batch.prefix_bytes if batch and is_open else 0,
            evictions=self.counts["evictions"] + (batch.evictions if batch else 0),
        )

    async def run(self) -> None:
        """Loads the model, runs its batch, and unloads it, each time that SizingActor says so."""
        with self.state.batch:
            while True:
                if self._batch:
                    await self._unload(await self._batch.run())
                elif isinstance(await self.state.batch.receive(), messages.Load):
                    await self._load()

    async def _load(self) -> None:
        log, began = logger().bind(**self._names), anyio.current_time()
        log.info("model loading")
        try:
            loaded = await self._loader.load()
        except Exception as error:
            fault = error if isinstance(error, MaskloopError) else ModelError(f"the model can't be loaded: {error!r}")
            log.error("model failed to load", reason=str(fault))
            self._sizing.send(messages.UnloadDone(fault))
        else:
            seconds = anyio.current_time() - began
            log.info("model loaded", weight_bytes=loaded.weights, total_ms=round(seconds * 1e3, 1))
            self._sizing.send(self._start_batch(loaded)._replace(seconds=seconds))

    def _start_batch(self, loaded: RunnableModel) -> messages.LoadDone:
        self.seats = loaded.seats
        self.counts["loads"] += 1
        self._batch = BatchStepActor(self.state.batch, loaded, self._sizing, drafts=self._drafts)
        return messages.LoadDone(loaded.budget, loaded.seats, loaded.weights)

    async def _unload(self, order: messages.Unload) -> None:
        await self._loader.unload()
        assert self._batch is not None
        self.counts.update(steps=self._batch.steps, evictions=self._batch.evictions)
        self._batch = None
        self._sizing.send(messages.UnloadDone())
        logger().info("model unloaded", **self._names, reason=order.reason)

    async def _prepare(self, order: Order) -> ValidRequest:
        request = await order.prepare()
        await self._check_files()
        return request

    async def _check_files(self) -> None:
        if self.state.stage is Stage.UNLOADED and not self.state.pending:
            try:
                await self._loader.check()
            except ModelError as error:
                logger().error("model failed to load", **self._names, reason=str(error))
                raise

    async def _serve(self, request: RequestActor) -> None:
        try:
            await request.run()
        finally:
            self.counts["requests"] -= 1
            self.device.forget(request.id)


class _RequestLog:
    """Times one request's phases. An error's message can quote the prompt or the answer, so only its type is logged."""

    def __init__(self, request: RequestId, observe: Observer | None, names: dict[str, str]) -> None:
        self._observe = observe or (lambda *_: None)
        self._log = logger().bind(request=request, **names)
        self._since = {"total": anyio.current_time()}
        self._seconds = defaultdict[str, float](float)

    def note(self, request: RequestActor) -> None:
        now, phases, outcome = anyio.current_time(), request.phases, request.answer.outcome
        left = [phase for phase in self._since if phase != "total" and phase not in phases]
        for phase in left if outcome is None else [*left, "total"]:
            self._seconds[phase] += now - self._since.pop(phase)
        for phase in phases:
            if phase not in self._since:
                self._since[phase] = now
                self._log.debug("phase began", phase=phase)
                self._observe(request.id, phase)
        if outcome is None:
            return
        details: dict[str, object] = {"phase": "+".join(left)}
        if isinstance(outcome, Result):
            usage = outcome.usage
            details = {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens}
        elif request.ending == "error":
            details["error"] = type(outcome).__name__
        details |= {f"{phase}_ms": round(seconds * 1e3, 1) for phase, seconds in self._seconds.items()}
        self._observe(request.id, request.ending)
        self._log.info("request ended", outcome=request.ending, **details)
