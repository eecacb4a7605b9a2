"""One run of a scenario under one schedule: its callers, their cancellation, and the verdict."""

import asyncio
from collections.abc import Awaitable, Coroutine, Iterable
from contextlib import AsyncExitStack
from contextvars import ContextVar
from typing import Any, TypeVar, get_args

from maskloop import limits
from maskloop.actors.journal import Phase
from maskloop.engine.protocol import RequestId
from maskloop.errors import MaskloopError
from maskloop.testing import invariants
from maskloop.testing.loop import StopError
from maskloop.testing.rig import Record, Rig
from maskloop.testing.schedule import Schedule
from maskloop.testing.script import Call, Reply, Script
from maskloop.testing.world import World

T = TypeVar("T")

INSTANT = 1e-6
_ORPHAN_SECONDS = 10.0
"""For a task that has outlived the callers to make a request, as one that waits to retry would."""

_caller: ContextVar["asyncio.Task[Any]"] = ContextVar("caller")


class Playthrough:
    """A caller is the scenario, or a task that it began with `start`. Their own tasks' requests count as theirs."""

    def __init__(self, schedule: Schedule, rows: int) -> None:
        self.world = World(schedule)
        self.rig = Rig(self.world, self._reply, rows=rows, observe=self._observe, on_submit=self._register)
        self.script: Script | None = None
        self.calls: list[Call] = []
        self.caller_of: dict[RequestId, asyncio.Task[Any]] = {}
        self.awaited: list[asyncio.Future[int]] = []
        """Waits for a phase, which a disturbed request may never reach."""
        self.cancel_points: list[tuple[int, int]] = []
        """Each caller with each turn of the loop in which it was alive."""
        self._schedule = schedule
        self._open = AsyncExitStack()
        self._closed = False
        self._records: dict[RequestId, Record] = {}
        self._callers: list[asyncio.Task[Any]] = []
        self._alive: dict[int, asyncio.Task[Any]] = {}
        self._breaches: list[str] = []
        self._struck: dict[asyncio.Task[Any], bool] = {}
        """Callers that the explorer has cancelled, and whether that has reached a request of theirs."""

    @property
    def may_have_timed_out(self) -> bool:
        """Random times can outlast a timeout that the quiet run meets."""
        return self._schedule.is_random and any(event.name in ("timeout", "cancelled") for event in self.world.trace)

    async def play(self, scenario: Coroutine[Any, Any, object]) -> None:
        async with self._open:
            await self._open.enter_async_context(self.rig.host.running())
            await asyncio.wait([self.start(scenario)])
            for hold in self.world.holds:
                hold.release()
            self._judge(self._callers[0])
            while self._alive:
                await asyncio.wait(self._alive.values())
            for caller in self._callers[1:]:
                self._judge(caller)
            await asyncio.sleep(INSTANT)
            if any(
                not task.get_name().startswith("maskloop") for task in asyncio.all_tasks() - {asyncio.current_task()}
            ):
                await asyncio.sleep(_ORPHAN_SECONDS)
            while self.world.disturbed and (requests := list(self.rig.host.requests.values())):
                await requests[0].answer.wait()  # An error can leave its siblings running, as in `gather`.
            await self.assert_clean()

    def start(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        def ended(_: object) -> None:
            del self._alive[number]
            if not task.cancelled():
                task.exception()  # It is judged later, so asyncio need not report it.
            work.close()  # It may have been cancelled before it began.

        number, task = len(self._callers), asyncio.create_task(_as_caller(work))
        task.add_done_callback(ended)
        self._callers.append(task)
        self._alive[number] = task
        return task

    async def assert_clean(self) -> None:
        await asyncio.sleep(INSTANT)
        if not self.rig.host.requests and any(invariants.leftovers(self.rig, self.world)):
            await asyncio.sleep(limits.COMPILE_GRACE_SECONDS + INSTANT)
        if not self._closed and (left := list(invariants.leftovers(self.rig, self.world))):
            raise AssertionError(f"left behind: {', '.join(left)}")

    async def close(self) -> None:
        self._closed = True
        await self._open.aclose()

    def on_turn(self, turn: int) -> bool:
        self._stop_at(self._breaches)
        if self._schedule.is_quiet:
            self.cancel_points += [(number, turn) for number in self._alive]
        victims = [number for number in self._alive if self._schedule.cancels(number, turn)]
        for number in victims:
            if self._alive[number].cancel():
                self.world.disturbed = True
                self._struck.setdefault(self._alive[number], False)
                self.world.note(f"caller {number} cancelled")
        return bool(victims)

    def on_idle(self) -> None:
        if not (self._closed or self.rig.host.is_open):
            self._stop_at(["an actor failed, and the runtime closed"])
        self._stop_at(invariants.when_idle(self.rig, self.world, self.caller_of))

    def on_stuck(self) -> bool:
        return self.world.disturbed and any([wait.cancel() for wait in self.awaited])  # noqa: C419

    def _stop_at(self, breaches: Iterable[str]) -> None:
        for breach in breaches:
            raise StopError(breach)

    def _judge(self, caller: "asyncio.Task[Any]") -> None:
        """Cancellation and the runtime's own errors may end any caller but an undisturbed scenario."""
        excused = caller is not self._callers[0] or self.world.disturbed
        if caller.cancelled():
            if not excused:
                raise AssertionError("the scenario raised CancelledError")
        elif error := caller.exception():
            allowed: tuple[type[Exception], ...] = (TimeoutError,) if self._schedule.is_random else ()
            if not _comes_from(error, (MaskloopError, TimeoutError) if excused else allowed):
                raise error

    def _reply(self, call: Call) -> Reply | None:
        self.calls.append(call)
        return self.script.reply(call) if self.script else None

    def _register(self, record: Record) -> None:
        self._records[record.request.id] = record
        caller = self.caller_of[record.request.id] = _caller.get()
        if self._struck.get(caller) and caller is asyncio.current_task() and not self._schedule.is_random:
            self._breaches.append(f"request {record.request.id} was made by a caller that swallowed its cancellation")

    def _observe(self, request: RequestId, name: str) -> None:
        self.world.note(name, [request])
        if name == "cancelled" and self.caller_of[request] in self._struck:
            self._struck[self.caller_of[request]] = True
        if name not in get_args(Phase):
            self._breaches += invariants.at_end(self._records.pop(request), name, self.world)


def _comes_from(error: BaseException, kinds: tuple[type[Exception], ...]) -> bool:
    """A program may wrap the runtime's errors in its own, with `raise ... from`."""
    if isinstance(error, BaseExceptionGroup):
        return all(_comes_from(inner, kinds) for inner in error.exceptions)
    if isinstance(error, kinds):
        return True
    return error.__cause__ is not None and not isinstance(error, AssertionError) and _comes_from(error.__cause__, kinds)


async def _as_caller(work: Awaitable[T]) -> T:
    task = asyncio.current_task()
    assert task is not None
    _caller.set(task)
    return await work
