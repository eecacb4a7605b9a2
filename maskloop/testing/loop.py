"""An asyncio event loop on virtual time: when nothing is ready, the clock jumps to the next timer.

Callbacks run in asyncio's own order, so whatever happens here could happen on a real loop.
"""

import asyncio
import itertools
import math
import selectors
import threading
from typing import Any, Protocol

_MOST_TURNS = 1_000_000
_THREAD_SECONDS = 5.0
"""A thread that the scenario started has this much real time to come back, before the scenario counts as hung."""


class SimulationError(BaseException):
    """The run has hung, or broken an invariant. It leaves the loop, so no task can catch it."""


class LoopObserver(Protocol):
    def on_turn(self, turn: int) -> bool:
        """The loop is about to take a turn. Returns whether the observer gave it work."""

    def on_idle(self) -> None:
        """Nothing is ready, and time is about to pass."""

    def on_stuck(self) -> bool:
        """Nothing is ready, and no timer is set. Returns whether the observer gave it work."""


class VirtualLoop(asyncio.SelectorEventLoop):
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
        self.observer: LoopObserver | None = None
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
