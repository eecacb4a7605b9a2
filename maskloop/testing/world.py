"""The simulated machine: work takes virtual time, and can be held open or made to fail. A seed decides the rest."""

import asyncio
import random
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Literal

from maskloop import limits
from maskloop.engine.protocol import RequestId
from maskloop.errors import ConstraintError, ModelError
from maskloop.grammar.protocol import GrammarSpec

Work = Literal["intake", "compile", "step", "mask", "check", "load", "unload"]

SECONDS: dict[Work, float] = {
    "intake": 0.001,
    "compile": 0.05,
    "step": 0.01,
    "check": 0.001,
    "load": 0.2,
    "unload": 0.02,
}

_SEED = re.compile(r"(\d+)(f?)|(\d+)@(\d+)")


class Schedule:
    """How long each piece of work takes in one simulation, what fails, and who is cancelled when. Seed `0` is the quiet
    run. `2@57` is that run, with caller 2 cancelled in turn 57 of the loop. Any other number draws times and
    cancellations at random, and with an `f` after it, faults too."""

    def __init__(self, seed: int | str) -> None:
        if not (parts := _SEED.fullmatch(str(seed))):
            raise ValueError(f"a seed looks like 17, 17f or 2@57, not {seed!r}")
        self.is_random = bool(int(parts[1] or 0))
        self._planned = (int(parts[3]), int(parts[4])) if parts[3] else None
        self.is_quiet = not self.is_random and self._planned is None
        self._rng = random.Random(str(seed))
        self._cancel_rate = self._rng.choice([0, 0.002, 0.005, 0.02]) if self.is_random else 0
        self._fault_rate = self._rng.choice([0, 0.02, 0.1]) if self.is_random and parts[2] else 0

    def delay(self, work: Work) -> tuple[float, int]:
        """Work takes seconds and then turns of the loop. Round numbers make events meet, and the turns shuffle them."""
        if not self.is_random:
            return SECONDS[work], 0
        slow = limits.COMPILE_GRACE_SECONDS * 4 if work in ("compile", "load") else 0.05
        seconds = self._rng.choice([0, 0.01, 0.01, SECONDS[work], self._rng.uniform(0, slow)])
        return seconds, self._rng.randrange(4)

    def cancels(self, caller: int, turn: int) -> bool:
        """Caller 0 is the scenario itself. It is spared more often, since its end ends most other callers."""
        if self._planned:
            return self._planned == (caller, turn)
        return self._cancel_rate > 0 and self._rng.random() < self._cancel_rate / (1 if caller else 4)

    def fails(self, work: Work) -> bool:
        """A mask that fails is only late. A compile or a load is rarer than a step, so it fails more often."""
        weight = {"step": 0.5, "compile": 3, "mask": 2, "load": 3}.get(work, 0)
        return self._fault_rate * weight > 0 and self._rng.random() < self._fault_rate * weight


@dataclass(frozen=True)
class Event:
    """One thing that happened in a simulation. Its `requests` are numbered from 1, in the order they were made."""

    time: float
    name: str
    requests: tuple[int, ...] = ()

    def __str__(self) -> str:
        whose = f"  request {', '.join(map(str, self.requests))}" if self.requests else ""
        return f"{self.time * 1e3:10.1f} ms  {self.name:<18}{whose}".rstrip()


class InstantWorld:
    """The world of `scripted`, in which work takes one turn of the loop and never fails."""

    async def do(self, work: Work, spec: GrammarSpec | None = None, rows: Sequence[RequestId] = ()) -> None:
        await asyncio.sleep(0)

    def mask_is_late(self, row: RequestId, spec: GrammarSpec) -> bool:
        return False


class Hold(AbstractContextManager["Hold"]):
    """Keeps work from ending until `release()`, or the end of its `with` block."""

    def __init__(self, work: Work, spec: GrammarSpec | None) -> None:
        self._work = work
        self._spec = spec
        self._released = asyncio.Event()

    def release(self) -> None:
        self._released.set()

    def __exit__(self, *_: object) -> None:
        self.release()

    def _holds(self, work: Work, spec: GrammarSpec | None) -> bool:
        unscoped = spec and replace(spec, scope="")
        return work == self._work and self._spec in (None, unscoped) and not self._released.is_set()


class World:
    """The world of a simulation. It keeps the trace, and knows whom its faults have struck."""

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
        self.schedule = schedule
        self._late_since: dict[RequestId, float] = {}

    def note(self, name: str, requests: Sequence[int] = ()) -> None:
        self.trace.append(event := Event(asyncio.get_running_loop().time(), name, tuple(requests)))
        for listener in self.listeners.copy():
            listener(event)

    async def do(self, work: Work, spec: GrammarSpec | None = None, rows: Sequence[RequestId] = ()) -> None:
        now = asyncio.get_running_loop().time
        started = now()
        if work in ("compile", "step", "load", "unload"):
            self.note("step" if work == "step" else f"{work} started", rows)
        self.running[work] += 1
        try:
            seconds, turns = self.schedule.delay(work)
            # A step always takes time, or rows that wait for a mask would keep the clock from moving.
            await asyncio.sleep(max(seconds, 1e-3) if work == "step" and self.holds else seconds)
            for _ in range(turns):
                await asyncio.sleep(0)
            while hold := next((hold for hold in self.holds if hold._holds(work, spec)), None):
                await hold._released.wait()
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
        if work in ("compile", "load", "unload"):
            self.note(f"{work} ended")

    def mask_is_late(self, row: RequestId, spec: GrammarSpec) -> bool:
        """Raises the row's error once its mask has been held past the deadline."""
        if not any(hold._holds("mask", spec) for hold in self.holds):
            self._late_since.pop(row, None)
            return self.schedule.fails("mask")
        now = asyncio.get_running_loop().time()
        if now - self._late_since.setdefault(row, now) > limits.MASK_SECONDS:
            self.hurt.add(row)
            raise ConstraintError(f"a mask took over {limits.MASK_SECONDS:g} s; simplify the constraint")
        return True

    def _fault(self, work: Work) -> Exception | None:
        for index, (kind, _) in enumerate(self.faults):
            if kind == work:
                return self.faults.pop(index)[1]
        if self.schedule.fails(work):
            self.disturbed = True
            return default_fault(work)
        return None


def default_fault(work: Work) -> Exception:
    if work == "compile":
        return ConstraintError("compiling the constraint crashed the simulated grammar engine")
    if work == "load":
        return ModelError("the model can't be loaded: a simulated fault")
    return ModelError("the model's step failed: a simulated fault")
