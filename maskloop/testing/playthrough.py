"""One run of a scenario under one schedule: its callers, their cancellation, and the invariants that must hold."""

import asyncio
from collections.abc import Awaitable, Coroutine, Iterable, Iterator
from contextlib import AsyncExitStack
from contextvars import ContextVar
from typing import Any, TypeVar

from maskloop import limits
from maskloop.engine.protocol import RequestId
from maskloop.errors import AnswerError, ConstraintError, MaskloopError, OverloadedError
from maskloop.grammar.protocol import GrammarSpec
from maskloop.grammar.tools.offer import Offer
from maskloop.grammar.tools.reader import Speech
from maskloop.testing import doubles
from maskloop.testing.notes import Answer
from maskloop.testing.rig import Rig, Submission
from maskloop.testing.script import Call, Script
from maskloop.testing.world import Schedule, World
from maskloop.types import Result

T = TypeVar("T")

INSTANT = 1e-6
_ORPHAN_SECONDS = 10.0
"""A task that outlives the callers is given this long to make a request, as one that waits to retry would."""

_caller: ContextVar["asyncio.Task[Any]"] = ContextVar("caller")


class SimulationError(BaseException):
    """The run has hung, or broken an invariant. It leaves the loop, so no task can catch it."""


class Playthrough:
    """A caller is the scenario, or a task that it began with `start`. Their own tasks' requests count as theirs."""

    def __init__(self, schedule: Schedule, rows: int) -> None:
        self.world = World(schedule)
        self.rig = Rig(self.world, self._reply, rows=rows, observe=self._observe, on_submit=self._register)
        self.script: Script | None = None
        self.calls: list[Call] = []
        self.caller_of: dict[RequestId, asyncio.Task[Any]] = {}
        self.awaited: list[asyncio.Future[int]] = []
        """Each of these waits for a phase, which a disturbed request may never reach."""
        self.cancel_points: list[tuple[int, int]] = []
        """Each caller with each turn of the loop in which it was alive."""
        self._open = AsyncExitStack()
        self._closed = False
        self._submissions: dict[RequestId, Submission] = {}
        self._callers: list[asyncio.Task[Any]] = []
        self._alive: dict[int, asyncio.Task[Any]] = {}
        self._breaches: list[str] = []
        self._struck: dict[asyncio.Task[Any], bool] = {}
        """Callers that the explorer has cancelled, and whether that has reached a request of theirs."""

    async def play(self, scenario: Coroutine[Any, Any, object]) -> None:
        async with self._open:
            await self._open.enter_async_context(self.rig.host.running())
            await asyncio.wait([self.start(scenario)])
            for hold in self.world.holds:
                hold.release()
            self._check_ending(self._callers[0])
            while self._alive:
                await asyncio.wait(self._alive.values())
            for caller in self._callers[1:]:
                self._check_ending(caller)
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
        if not self.rig.host.requests and self._leftovers():
            await asyncio.sleep(limits.COMPILE_GRACE_SECONDS + INSTANT)
        if not self._closed and (left := self._leftovers()):
            raise AssertionError(f"left behind: {', '.join(left)}")

    async def close(self) -> None:
        self._closed = True
        await self._open.aclose()

    def on_turn(self, turn: int) -> bool:
        """The loop is about to take a turn. Returns whether this gave it work."""
        self._stop_at(self._breaches)
        if self.world.schedule.is_quiet:
            self.cancel_points += [(number, turn) for number in self._alive]
        victims = [number for number in self._alive if self.world.schedule.cancels(number, turn)]
        for number in victims:
            if self._alive[number].cancel():
                self.world.disturbed = True
                self._struck.setdefault(self._alive[number], False)
                self.world.note(f"caller {number} cancelled")
        return bool(victims)

    def on_idle(self) -> None:
        if not (self._closed or self.rig.host.is_open):
            self._stop_at(["an actor failed, and the runtime closed"])
        self._stop_at(self._breaches_when_idle())

    def on_stuck(self) -> bool:
        """Nothing is ready, and no timer is set. Returns whether this gave the loop work."""
        return self.world.disturbed and any([wait.cancel() for wait in self.awaited])  # noqa: C419

    def _stop_at(self, breaches: Iterable[str]) -> None:
        for breach in breaches:
            raise SimulationError(breach)

    def _check_ending(self, caller: "asyncio.Task[Any]") -> None:
        """Cancellation and the runtime's own errors may end any caller but an undisturbed scenario."""
        excused = caller is not self._callers[0] or self.world.disturbed
        if caller.cancelled():
            if not excused:
                raise AssertionError("the scenario raised CancelledError")
        elif error := caller.exception():
            allowed: tuple[type[Exception], ...] = (TimeoutError,) if self.world.schedule.is_random else ()
            if not _comes_from(error, (MaskloopError, TimeoutError) if excused else allowed):
                raise error

    def _reply(self, call: Call) -> Answer | None:
        self.calls.append(call)
        return self.script.reply(call) if self.script else None

    def _register(self, submission: Submission) -> None:
        self._submissions[id_ := submission.request.id] = submission
        caller = self.caller_of[id_] = _caller.get()
        if self._struck.get(caller) and caller is asyncio.current_task() and not self.world.schedule.is_random:
            self._breaches.append(f"request {id_} was made by a caller that swallowed its cancellation")

    def _observe(self, request: RequestId, name: str) -> None:
        self.world.note(name, [request])
        if name == "cancelled" and self.caller_of[request] in self._struck:
            self._struck[self.caller_of[request]] = True
        if self._submissions[request].request.ending:
            self._breaches += _breaches_at_end(self._submissions.pop(request), self.world)

    def _breaches_when_idle(self) -> Iterator[str]:
        """What is wrong, given that every message has been handled and time is about to pass."""
        for id_, request in self.rig.host.requests.items():
            if request.cancelled:
                yield f"request {id_} was cancelled, but has not ended"
            if request.phases in (["prefill"], ["decode"]) and not self.world.running["step"]:
                yield f"request {id_} is ready to run, but the step loop is waiting for something else"
            caller = self.caller_of[id_]
            if caller.done() and (caller.cancelled() or not self.world.disturbed):
                yield (
                    f"request {id_} runs on after its caller {'was cancelled' if caller.cancelled() else 'ended'}; "
                    "cancel the task that made it, or start that task with sim.start"
                )
        if self.world.running["compile"] > 1:
            yield "two compiles are running at once"

    def _leftovers(self) -> list[str]:
        stats = self.rig.stats()
        counts = {
            "request(s)": stats.requests,
            "row(s) in the batch": stats.rows,
            "wanted compile(s)": stats.compiles,
            "request(s) awaiting admission": stats.waiting,
            "reservation(s) of memory": self.rig.host.admitted,
            "cache(s) in the engine": len(self.rig.engine.rows),
            "running compile(s)": self.world.running["compile"],
        }
        return [f"{count} {what}" for what, count in counts.items() if count]


def _breaches_at_end(submission: Submission, world: World) -> Iterator[str]:
    """A survivor's answer must be the scripted one, and a failure must have a cause of its own."""
    id_, outcome, row = submission.request.id, submission.request.answer.outcome, submission.row
    text = "".join(chunk.text for chunk in submission.request.answer.chunks)
    expected = "".join(row.pieces[: None if row.is_closed_early else row.max_tokens]) if row else ""
    if row and isinstance(row.constraint, GrammarSpec) and row.constraint.kind == "tools":
        expected = Speech(Offer.of(row.constraint)).feed(expected, final=True)[0]
    if not (text == expected if isinstance(outcome, Result) else expected.startswith(text)):
        yield f"request {id_} got {text!r:.80}, where the model under its constraint gives {expected!r:.80}"
    if type(outcome) is MaskloopError and outcome.__cause__:
        yield f"request {id_}: {outcome}"
    if row is None:
        return
    is_own = outcome is row.ending or isinstance(outcome, AnswerError | OverloadedError)
    has_cause = is_own or world.hurt & {id_, row.constraint}
    if submission.request.ending == "error" and not (has_cause or _is_malformed(row.constraint)):
        yield f"request {id_} failed, though no fault struck it: {outcome!r}"


def _is_malformed(constraint: object) -> bool:
    try:
        if isinstance(constraint, GrammarSpec):
            doubles.vet(constraint)
    except ConstraintError:
        return True
    return False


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
