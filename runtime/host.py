"""The actors' task group: starts them, hands them requests, logs how each request goes, and stops them."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import anyio
from anyio.abc import TaskGroup

from maskloop import limits
from maskloop.actors.batch import BatchStepActor
from maskloop.actors.compile import CompileActor, CompileService
from maskloop.actors.messages import Addresses, Delivered, Mailbox, ToSizing
from maskloop.actors.policy.fairness import Party
from maskloop.actors.request import Order, RequestActor
from maskloop.actors.sizing import SizingActor
from maskloop.engine.protocol import Engine, RequestId
from maskloop.errors import OverloadedError, UnavailableError
from maskloop.log import logger
from maskloop.process.threads import Owner
from maskloop.sizing.cost import Budget
from maskloop.sizing.device import Headroom
from maskloop.types import Result, Stats

Observer = Callable[[RequestId, str], None]
"""An observer hears the name of each phase as it begins, and then how the request ended."""


class Host:
    def __init__(
        self,
        engine: Engine,
        compiler: CompileService,
        *,
        context: int,
        budget: Budget,
        prefill_tokens: int,
        rows: int = limits.SIMULATED_ROWS,
        drafts: bool = True,
        observe: Observer | None = None,
        headroom: Headroom | None = None,
    ) -> None:
        self.requests: dict[RequestId, RequestActor] = {}
        self.closed = anyio.Event()
        self._context = context
        self.seats = rows
        """The most rows that run at once, beside the few whose masks are slow."""
        self._observe = observe
        self._compile = CompileActor(compiler, limits.GRAMMAR_CACHE_BYTES)
        to_sizing = Mailbox[ToSizing]()
        self._batch = BatchStepActor(engine, budget, prefill_tokens, to_sizing, drafts=drafts)
        measure = (lambda logprobs: headroom.measure(self._batch.held_bytes + logprobs)) if headroom else None
        self._sizing = SizingActor(to_sizing, budget, rows, self._batch.inbox, measure)
        self.addresses = Addresses(self._compile.inbox, self._sizing.inbox, self._batch.inbox)
        self._ids = itertools.count(1)
        self._request_ended = anyio.Event()
        self._tasks: TaskGroup | None = None
        self.owner = Owner()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The group lives in a task of its own. So the caller's exceptions never pass through it, and the
        block may be entered in one task and left in another, as fixtures and lifespans do."""
        started, stop = anyio.Event(), anyio.Event()
        owner = asyncio.create_task(self._own(started, stop), name="maskloop")
        try:
            await started.wait()
            yield
        finally:
            self._tasks = None
            if self.owner.is_here:
                stop.set()
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([owner])

    @property
    def is_open(self) -> bool:
        return self._tasks is not None and not self._tasks.cancel_scope.cancel_called

    @property
    def admitted(self) -> int:
        return self._sizing.admitted

    def submit(self, order: Order) -> RequestActor:
        """Raises `OverloadedError` or `UnavailableError`."""
        self._check_open()
        if len(self.requests) >= limits.REQUESTS:
            raise OverloadedError(
                f"the runtime holds its limit of {limits.REQUESTS:,} requests; try later, or use generate_many"
            )
        id_ = RequestId(next(self._ids))
        request = self.requests[id_] = RequestActor(id_, order, self.addresses, _RequestLog(id_, self._observe).note)
        self.spawn(lambda: self._serve(request))
        return request

    @contextmanager
    def call(self, caller: tuple[str, ...], answers: int) -> Iterator[Party]:
        """The party for a call whose `answers` share one request's part of the seats, and are kept until it leaves."""
        party = Party(caller, call=object(), kept=answers)
        try:
            yield party
        finally:
            self.addresses.sizing.send(Delivered(party.call))

    def spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `work` until the runtime closes. It must not raise."""
        self._check_open().start_soon(work, name="maskloop request")

    async def room(self) -> None:
        """Wait until `submit` won't find the runtime overloaded."""
        while len(self.requests) >= limits.REQUESTS:
            await self._request_ended.wait()

    def stats(self) -> Stats:
        self.owner.check()
        return Stats(
            requests=len(self.requests),
            rows=len(self._batch.rows) if self.is_open else 0,
            compiles=self._compile.wanted if self.is_open else 0,
            waiting=self._sizing.waiting if self.is_open else 0,
            context=self._context,
            steps=self._batch.steps,
            grammar_cache_bytes=int(self._compile.cache.currsize),
            budget_bytes=self._sizing.budget.now,
            cache_bytes=self._batch.cache_bytes if self.is_open else 0,
            prefix_cache_bytes=self._batch.prefix_bytes if self.is_open else 0,
            evictions=self._batch.evictions,
        )

    def _check_open(self) -> TaskGroup:
        self.owner.check()
        if self._tasks is None or not self.is_open:
            raise UnavailableError("the runtime is closed")
        return self._tasks

    async def _own(self, started: anyio.Event, stop: anyio.Event) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                for actor in (self._compile, self._sizing, self._batch):
                    tasks.start_soon(actor.run, name="maskloop actor")
                self._tasks = tasks
                started.set()
                await stop.wait()
                for request in self.requests.values():  # Cancelling the group would end them in no fixed order.
                    request.close()
                tasks.cancel_scope.cancel()
        except Exception:
            logger().exception("an actor failed, so the runtime has closed")
        finally:
            self._tasks = None
            while self.requests:  # A loop that is shutting down cancels tasks that have not begun.
                self.requests.popitem()[1].close()
            self.closed.set()

    async def _serve(self, request: RequestActor) -> None:
        try:
            await request.run()
        finally:
            del self.requests[request.id]
            self._request_ended.set()
            self._request_ended = anyio.Event()


class _RequestLog:
    """Times one request's phases. An error's message can quote the prompt or the answer, so only its type is logged."""

    def __init__(self, request: RequestId, observe: Observer | None) -> None:
        self._observe = observe or (lambda *_: None)
        self._log = logger().bind(request=request)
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
