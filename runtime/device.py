"""What the models of one device share: the actors' task group, the compile slot, the budget, and the requests."""

import asyncio
import itertools
import math
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, Protocol

import anyio
from anyio.abc import TaskGroup

from maskloop import limits
from maskloop.actors.compile import CompileActor
from maskloop.actors.request import RequestActor
from maskloop.actors.sizing import Measure, SizingActor
from maskloop.engine.protocol import RequestId
from maskloop.errors import OverloadedError, UnavailableError
from maskloop.log import logger
from maskloop.process.threads import Owner


class HostedModel(Protocol):
    """A model's `Host`, as its device sees it."""

    @property
    def held_bytes(self) -> int: ...

    @property
    def rows(self) -> int: ...

    async def run(self) -> None: ...


class Device:
    def __init__(self, memory: int, *, keep_alive: float = math.inf, measure: Measure | None = None) -> None:
        """`measure` is given all that the models hold of `memory`. Make each `Host` before `running`."""
        self.requests: dict[RequestId, RequestActor] = {}
        self.hosts: list[HostedModel] = []
        self.closed = anyio.Event()
        self.owner = Owner()
        self.compile = CompileActor(limits.GRAMMAR_CACHE_BYTES)
        with_batches = measure and (lambda held: measure(held + sum(host.held_bytes for host in self.hosts)))
        self.sizing = SizingActor(memory, keep_alive, with_batches)
        self._ids = itertools.count(1)
        self._request_ended = anyio.Event()
        self._tasks: TaskGroup | None = None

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
    def is_busy(self) -> bool:
        """Whether any model has rows, whose steps need the GIL."""
        return any(host.rows for host in self.hosts)

    def new_id(self) -> RequestId:
        return RequestId(next(self._ids))

    def check_room(self) -> None:
        """Raises `OverloadedError` or `UnavailableError`."""
        self.check_open()
        if len(self.requests) >= limits.REQUESTS:
            raise OverloadedError(
                f"the runtime holds its limit of {limits.REQUESTS:,} requests; try later, or use generate_many"
            )

    async def room(self) -> None:
        """Wait until `check_room` won't find the runtime overloaded."""
        while len(self.requests) >= limits.REQUESTS:
            await self._request_ended.wait()

    def forget(self, request: RequestId) -> None:
        del self.requests[request]
        self._request_ended.set()
        self._request_ended = anyio.Event()

    def spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `work` until the runtime closes. It must not raise."""
        self.check_open().start_soon(work, name="maskloop request")

    def check_open(self) -> TaskGroup:
        self.owner.check()
        if self._tasks is None or not self.is_open:
            raise UnavailableError("the runtime is closed")
        return self._tasks

    async def _own(self, started: anyio.Event, stop: anyio.Event) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                for run in (self.compile.run, self.sizing.run, *(host.run for host in self.hosts)):
                    tasks.start_soon(run, name="maskloop actor")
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
