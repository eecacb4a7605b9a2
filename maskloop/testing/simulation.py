"""Runs a scenario against the real actors on virtual time, once or under many schedules."""

import asyncio
import itertools
import math
import random
import selectors
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, Literal, TypeVar, get_args

from maskloop import limits
from maskloop.engine.protocol import RequestId
from maskloop.grammar.spec.constraint import resolve
from maskloop.runtime.api import Runtime
from maskloop.testing.playthrough import INSTANT, Playthrough, SimulationError
from maskloop.testing.script import Answers, Call, Script
from maskloop.testing.world import Event, Hold, Schedule, default_fault

T = TypeVar("T")
Phase = Literal["admission", "queue", "compile", "prefill", "decode", "paused", "delivery"]
Scenario = Callable[["Simulation"], Awaitable[object]]

__tracebackhide__ = True  # pytest shows the scenario's frames, and none of these.

_REPLAY = "testing.run(scenario, seed={seed!r})"
_EVENTS_SHOWN = 40
_MOST_TURNS = 1_000_000
_THREAD_SECONDS = 5.0
"""A thread that the scenario started has this much real time to come back, before the scenario counts as hung."""


class Simulation:
    """`run`, `explore` and the `maskloop_sim` fixture each hand one to a scenario.

    A compile keeps the slot to its end, and no other program takes memory. Masks are not computed, so valid JSON in any
    layout passes. Under `on_limit="close"`, a scripted answer that is too long comes whole, as closed early.
    """

    def __init__(self, _play: Playthrough, /) -> None:
        self._play = _play
        self._world = _play.world
        self.runtime: Runtime = _play.rig
        self.trace: list[Event] = _play.world.trace
        self.calls: list[Call] = _play.calls
        """Every call so far, in order."""

    @property
    def disturbed(self) -> bool:
        """Whether the explorer has cancelled a caller, injected a fault or outlasted a timeout in this run."""
        timed_out = (event.name in ("timeout", "cancelled") for event in self.trace)
        return self._world.disturbed or (self._world.schedule.is_random and any(timed_out))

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
            if request in (None, id_) and phase in actor.phases:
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


MakeSimulation = Callable[[Schedule, int], Simulation]
"""Makes the simulation for one run, from its schedule and its rows."""


def _one_model(schedule: Schedule, rows: int) -> Simulation:
    return Simulation(Playthrough(schedule, rows))


def _check_name(name: str, names: tuple[str, ...]) -> None:
    if name not in names:
        raise ValueError(f"{name!r} is not one of {', '.join(names)}")


def run(scenario: Scenario, *, seed: int | str = 0, rows: int = limits.SIMULATED_ROWS) -> None:
    """Run `scenario` once, in a batch of `rows`, and check the invariants. A `seed` replays what `explore` found.

    Raises what the scenario raised, or `AssertionError`.
    """
    play(scenario, seed, rows, _REPLAY)


def explore(
    scenario: Scenario,
    *,
    schedules: int = 200,
    cancels: int = 1000,
    faults: bool = True,
    rows: int = limits.SIMULATED_ROWS,
) -> int:
    """Run `scenario` quietly; then with each caller cancelled at each turn of the loop, up to `cancels` runs; then
    under random `schedules` of timing, cancellation and, unless told not to, `faults`. Returns the number of runs.

    The first failure is raised, with a note that gives its seed. A run may end in the cancellation, fault or timeout
    that the explorer caused. A replay can differ for code that depends on the order in which anyio cancels tasks.
    """
    return search(scenario, _REPLAY, schedules=schedules, cancels=cancels, faults=faults, rows=rows)


def search(
    scenario: Scenario,
    replay: str,
    *,
    rows: int,
    schedules: int = 200,
    cancels: int = 1000,
    faults: bool = True,
    make: MakeSimulation = _one_model,
) -> int:
    points = play(scenario, 0, rows, replay, make).cancel_points
    if len(points) > cancels:
        points = random.Random(0).sample(points, cancels)
    seeds = [f"{caller}@{turn}" for caller, turn in points]
    seeds += [f"{number}{'f' if faults else ''}" for number in range(1, schedules + 1)]
    for seed in seeds:
        play(scenario, seed, rows, replay, make)
    return 1 + len(seeds)


def play(scenario: Scenario, seed: int | str, rows: int, replay: str, make: MakeSimulation = _one_model) -> Playthrough:
    """Runs `scenario` under one seed. `replay` tells the user how to run a `{seed}` again."""
    if rows < 1:
        raise ValueError(f"rows must be 1 or more, not {rows}")
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        raise TypeError("a simulation has an event loop of its own: start it from a plain function, or in a thread")
    schedule, loop, playthrough = Schedule(seed), _VirtualLoop(), None

    async def main() -> None:
        async def act(simulation: Simulation) -> None:
            await scenario(simulation)

        nonlocal playthrough
        simulation = make(schedule, rows)
        playthrough = loop.clock.observer = simulation._play
        await playthrough.play(act(simulation))

    runner = asyncio.Runner(loop_factory=lambda: loop, debug=False)
    try:
        try:
            runner.run(main())
        except SimulationError as breach:
            raise AssertionError(str(breach)) from None
    except BaseException as error:  # pytest's own failures aren't Exceptions.
        if playthrough:
            trace = playthrough.world.trace
            earlier = [f"  ... {len(trace) - _EVENTS_SHOWN} earlier events"] if len(trace) > _EVENTS_SHOWN else []
            error.add_note("\n".join(["The simulation's trace:", *earlier, *map(str, trace[-_EVENTS_SHOWN:])]))
        if loop.clock.has_new_threads:
            error.add_note("The scenario used a thread. Virtual time doesn't wait for one while any timer is set.")
        error.add_note(f"It ran under seed {seed}. To replay it: {replay.format(seed=str(seed))}")
        raise
    finally:
        loop.clock.observer = None
        with suppress(SimulationError):
            if playthrough:
                loop.run_until_complete(playthrough.close())
        with suppress(SimulationError):
            runner.close()
    assert playthrough is not None
    return playthrough


class _VirtualLoop(asyncio.SelectorEventLoop):
    """When nothing is ready, the clock jumps to the next timer. Callbacks run in asyncio's own order, so whatever
    happens here could happen on a real loop."""

    def __init__(self) -> None:
        self.clock = _VirtualClock()
        self._last_at: dict[float, float] = {}
        super().__init__(self.clock)
        numbers = itertools.count()
        self.set_task_factory(
            lambda loop, coroutine, **options: _NumberedTask(next(numbers), coroutine, loop=loop, **options)
        )

    def time(self) -> float:
        return self.clock.now

    def call_at(self, when: float, *arguments: Any, **options: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        """Timers for one moment fire in the order that they were set, as they do when a real clock moves on."""
        self._last_at[when] = math.nextafter(self._last_at.get(when, when), math.inf)
        return super().call_at(self._last_at[when], *arguments, **options)


class _NumberedTask(asyncio.Task[Any]):
    """Task groups cancel a set of tasks. Hashed by address, its order would differ when a seed is replayed."""

    def __init__(self, number: int, *arguments: Any, **options: Any) -> None:
        self._number = number
        super().__init__(*arguments, **options)

    def __hash__(self) -> int:
        return self._number


class _VirtualClock(selectors.SelectSelector):
    def __init__(self) -> None:
        super().__init__()
        self.now = 0.0
        self.turn = 0
        self.observer: Playthrough | None = None
        self._threads = threading.active_count()

    @property
    def has_new_threads(self) -> bool:
        return threading.active_count() > self._threads

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, Any]]:
        self.turn += 1
        if self.turn % _MOST_TURNS == 0:
            raise SimulationError(f"the scenario was still going after {_MOST_TURNS:,} turns of the event loop")
        woken = self.observer is not None and self.observer.on_turn(self.turn)
        if (ready := super().select(0)) or woken or timeout == 0:
            return ready
        if self.observer:
            self.observer.on_idle()
        if timeout is not None:
            self.now = math.nextafter(self.now + timeout, math.inf)  # Rounding must not leave it short of the timer.
            return []
        if self.has_new_threads and (ready := super().select(_THREAD_SECONDS)):
            return ready
        if self.observer and self.observer.on_stuck():
            return []
        raise SimulationError("every task is waiting, and nothing will wake any of them")
