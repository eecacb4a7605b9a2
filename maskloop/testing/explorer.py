"""Runs a scenario on virtual time: once, or under many schedules."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress

from maskloop import limits
from maskloop.testing import trace
from maskloop.testing.loop import StopError, VirtualLoop
from maskloop.testing.playthrough import Playthrough
from maskloop.testing.schedule import Schedule
from maskloop.testing.simulation import Simulation

Scenario = Callable[[Simulation], Awaitable[object]]

__tracebackhide__ = True  # pytest shows the scenario's frames, and none of these.

REPLAY = "testing.run(scenario, seed={seed!r})"


def run(scenario: Scenario, *, seed: int | str = 0, rows: int = limits.ROWS) -> None:
    """Run `scenario` once, in a batch of `rows`, and check the invariants. A `seed` replays what `explore` found.

    Raises what the scenario raised, or `AssertionError`.
    """
    play(scenario, seed, rows, REPLAY)


def explore(
    scenario: Scenario, *, schedules: int = 200, cancels: int = 1000, faults: bool = True, rows: int = limits.ROWS
) -> int:
    """Run `scenario` quietly; then with each caller cancelled at each turn of the loop, up to `cancels` runs; then
    under random `schedules` of timing, cancellation and, unless told not to, `faults`. Returns the number of runs.

    The first failure is raised, with a note that gives its seed.
    """
    return search(scenario, REPLAY, schedules=schedules, cancels=cancels, faults=faults, rows=rows)


def search(
    scenario: Scenario,
    replay: str,
    *,
    schedules: int = 200,
    cancels: int = 1000,
    faults: bool = True,
    rows: int = limits.ROWS,
) -> int:
    points = play(scenario, 0, rows, replay).cancel_points
    if len(points) > cancels:
        points = random.Random(0).sample(points, cancels)
    seeds = [f"{caller}@{turn}" for caller, turn in points]
    seeds += [f"{number}{'f' if faults else ''}" for number in range(1, schedules + 1)]
    for seed in seeds:
        play(scenario, seed, rows, replay)
    return 1 + len(seeds)


def play(scenario: Scenario, seed: int | str, rows: int, replay: str) -> Playthrough:
    """`replay` tells the user how to run a `{seed}` again."""
    if rows < 1:
        raise ValueError(f"rows must be 1 or more, not {rows}")
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        raise TypeError("a simulation has an event loop of its own: start it from a plain function, or in a thread")
    schedule, loop, playthrough = Schedule(seed), VirtualLoop(), None

    async def main() -> None:
        async def act(simulation: Simulation) -> None:
            await scenario(simulation)

        nonlocal playthrough
        playthrough = loop.clock.watcher = Playthrough(schedule, rows)
        await playthrough.play(act(Simulation(playthrough)))

    runner = asyncio.Runner(loop_factory=lambda: loop, debug=False)
    try:
        try:
            runner.run(main())
        except StopError as breach:
            raise AssertionError(str(breach)) from None
    except BaseException as error:  # pytest's own failures aren't Exceptions.
        if playthrough:
            error.add_note(f"The simulation's trace:\n{trace.tail(playthrough.world.trace)}")
        if loop.clock.has_new_threads:
            error.add_note("The scenario used a thread. Virtual time doesn't wait for one while any timer is set.")
        error.add_note(f"It ran under seed {seed}. To replay it: {replay.format(seed=str(seed))}")
        raise
    finally:
        loop.clock.watcher = None
        with suppress(StopError):
            if playthrough:
                loop.run_until_complete(playthrough.close())
        with suppress(StopError):
            runner.close()
    assert playthrough is not None
    return playthrough
