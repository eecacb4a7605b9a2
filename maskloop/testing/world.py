"""The simulated machine: work takes virtual time, and can be held open or made to fail."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

from maskloop import limits
from maskloop.engine.protocol import RequestId
from maskloop.errors import ConstraintError, ModelError
from maskloop.grammar.protocol import GrammarSpec
from maskloop.testing.doubles import Work
from maskloop.testing.schedule import Schedule
from maskloop.testing.trace import Event


class Hold:
    """Keeps work from ending until `release()`, or the end of its `with` block."""

    def __init__(self, work: Work, spec: GrammarSpec | None) -> None:
        self._work = work
        self._spec = spec
        self._released = asyncio.Event()

    def release(self) -> None:
        self._released.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _holds(self, work: Work, spec: GrammarSpec | None) -> bool:
        unscoped = spec and replace(spec, scope="")
        return work == self._work and self._spec in (None, unscoped) and not self._released.is_set()


class World:
    def __init__(self, schedule: Schedule) -> None:
        self.trace: list[Event] = []
        self.holds: list[Hold] = []
        self.faults: list[tuple[Work, Exception]] = []
        self.running = Counter[Work]()
        self.disturbed = False
        """The schedule has cancelled a caller or injected a fault."""
        self.hurt: set[RequestId | GrammarSpec | None] = set()
        """The requests and constraints that a fault has struck."""
        self.listeners: list[Callable[[Event], None]] = []
        self._schedule = schedule
        self._late_since: dict[RequestId, float] = {}

    def note(self, name: str, requests: Sequence[int] = ()) -> None:
        self.trace.append(event := Event(asyncio.get_running_loop().time(), name, tuple(requests)))
        for listener in self.listeners.copy():
            listener(event)

    async def do(self, work: Work, spec: GrammarSpec | None = None, rows: Sequence[RequestId] = ()) -> None:
        now = asyncio.get_running_loop().time
        started = now()
        if work in ("compile", "step"):
            self.note("step" if work == "step" else "compile started", rows)
        self.running[work] += 1
        try:
            await self._take_time(work, spec)
        except asyncio.CancelledError:
            if work == "compile":
                self.note("compile stopped")
                if now() - started >= limits.COMPILE_SECONDS - 1e-6:
                    self.hurt.add(spec)
            raise
        finally:
            self.running[work] -= 1
        if fault := self._fault(work):
            self.hurt.update([spec, *rows])
            self.note(f"{work} failed", rows)
            raise fault
        if work == "compile":
            self.note("compile ended")

    def mask_is_late(self, row: RequestId, spec: GrammarSpec) -> bool:
        if not any(hold._holds("mask", spec) for hold in self.holds):
            self._late_since.pop(row, None)
            return self._schedule.fails("mask")
        now = asyncio.get_running_loop().time()
        if now - self._late_since.setdefault(row, now) > limits.MASK_SECONDS:
            self.hurt.add(row)
            raise ConstraintError(f"a mask took over {limits.MASK_SECONDS:g} s; simplify the constraint")
        return True

    async def _take_time(self, work: Work, spec: GrammarSpec | None) -> None:
        seconds, turns = self._schedule.delay(work)
        # A step always takes time, or rows that wait for a mask would keep the clock from moving.
        await asyncio.sleep(max(seconds, 1e-3) if work == "step" and self.holds else seconds)
        for _ in range(turns):
            await asyncio.sleep(0)
        while hold := next((hold for hold in self.holds if hold._holds(work, spec)), None):
            await hold._released.wait()

    def _fault(self, work: Work) -> Exception | None:
        for index, (kind, _) in enumerate(self.faults):
            if kind == work:
                return self.faults.pop(index)[1]
        if self._schedule.fails(work):
            self.disturbed = True
            return default_fault(work)
        return None


def default_fault(work: Work) -> Exception:
    if work == "compile":
        return ConstraintError("compiling the constraint crashed the simulated grammar engine")
    return ModelError("the model's step failed: a simulated fault")
