"""The real actors on virtual time, as a scenario sees them."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Literal, TypeVar, get_args

from maskloop.actors.journal import Phase
from maskloop.engine.protocol import RequestId
from maskloop.grammar.spec.constraint import resolve
from maskloop.runtime.api import Runtime
from maskloop.testing.playthrough import INSTANT, Playthrough
from maskloop.testing.script import Answers, Call, Script
from maskloop.testing.trace import Event
from maskloop.testing.world import Hold, default_fault

T = TypeVar("T")


class Simulation:
    """`run`, `explore` and the `maskloop_sim` fixture each hand one to a scenario."""

    def __init__(self, _play: Playthrough, /) -> None:
        self._play = _play
        self._world = _play.world

    @property
    def runtime(self) -> Runtime:
        return self._play.rig

    @property
    def calls(self) -> list[Call]:
        """Every call so far, in order."""
        return self._play.calls

    @property
    def trace(self) -> list[Event]:
        return self._world.trace

    @property
    def disturbed(self) -> bool:
        """Whether the explorer has cancelled a caller, injected a fault or outlasted a timeout in this run."""
        return self._world.disturbed or self._play.may_have_timed_out

    def events(self, request: int) -> list[str]:
        """The phases that a request has entered, and then how it ended."""
        return [event.name for event in self.trace if request in event.requests and "step" not in event.name]

    def script(self, answers: Answers) -> None:
        """As for `scripted`. With no script, the model gives a short answer that fits each constraint."""
        self._play.script = Script(answers)

    def start(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Run `work` as a caller of its own, which the explorer may cancel. The run waits for it."""
        return self._play.start(work)

    def hold(self, work: Literal["compile", "step", "mask", "check"], *, output: object = None) -> Hold:
        """Keep that work from ending, for every constraint or for `output` alone. Deadlines still apply."""
        _check_name(work, ("compile", "step", "mask", "check"))
        if work == "step" and output is not None:
            raise ValueError("a step serves the whole batch, so it can't be held for one output")
        self._world.holds.append(hold := Hold(work, None if output is None else resolve(output).spec))
        return hold

    def fail(self, work: Literal["compile", "step"], error: Exception | None = None) -> None:
        """Make the next compile or step to end raise `error`."""
        _check_name(work, ("compile", "step"))
        self._world.faults.append((work, error or default_fault(work)))

    async def reached(self, phase: Phase, request: int | None = None) -> int:
        """Wait until that request, or any, is in `phase`. Returns its number."""
        _check_name(phase, get_args(Phase))
        for id_, actor in self._play.rig.host.requests.items():
            if request in (None, id_) and phase in actor.journal.current:
                return id_
        found: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._play.awaited.append(found)

        def entered(id_: RequestId) -> None:
            if request in (None, id_) and not found.done():
                found.set_result(id_)

        with self._on_entering(phase, entered):
            return await found

    async def cancel_in(self, phase: Phase, work: Coroutine[Any, Any, object]) -> None:
        """Run `work`, cancel its task as a request that it made enters `phase`, and wait for it to end.

        Raises `AssertionError` if it never got there, or if it swallowed the cancellation.
        """
        hit = False

        def entered(id_: RequestId) -> None:
            nonlocal hit
            hit = hit or (self._play.caller_of[id_] is task and task.cancel())

        if phase not in get_args(Phase):
            with closing(work):
                _check_name(phase, get_args(Phase))
        with ExitStack() as stack:
            if phase == "queue":
                spec = stack.enter_context(self._play.rig.slot_taken())
                self._world.holds.append(stack.enter_context(Hold("compile", spec)))
            stack.callback((task := self.start(work)).cancel)
            stack.enter_context(self._on_entering(phase, entered))
            await asyncio.wait([task])
        if not task.cancelled():
            task.result()
        if not (hit and task.cancelled()) and not self._world.disturbed:
            fault = f"went on after it was cancelled in {phase}" if hit else f"ended without entering {phase}"
            raise AssertionError(f"the work {fault}")

    async def settle(self) -> None:
        """Wait until nothing more can happen without time passing."""
        await asyncio.sleep(INSTANT)

    async def assert_clean(self) -> None:
        """Assert that nothing is left. It first lets the step in progress end, and an abandoned compile stop."""
        await self._play.assert_clean()

    async def close(self) -> None:
        """Close the runtime, as leaving `Runtime.open` does."""
        await self._play.close()

    @contextmanager
    def _on_entering(self, phase: Phase, call: Callable[[RequestId], None]) -> Iterator[None]:
        def listen(event: Event) -> None:
            if event.name == phase:
                call(RequestId(event.requests[0]))

        self._world.listeners.append(listen)
        try:
            yield
        finally:
            self._world.listeners.remove(listen)


def _check_name(name: str, names: tuple[str, ...]) -> None:
    if name not in names:
        raise ValueError(f"{name!r} is not one of {', '.join(names)}")
