"""Intake off the event loop: ordinary requests on one thread, and larger ones, at a gentle pace, on others."""

from collections.abc import Callable
from functools import partial

from maskloop import limits
from maskloop.process import throttle
from maskloop.process.threads import SerialThread
from maskloop.runtime.intake.options import Options
from maskloop.runtime.intake.prepared import Job
from maskloop.runtime.intake.request import Intake
from maskloop.runtime.threads import run_on
from maskloop.types import Prompt


class IntakeLanes:
    def __init__(self, intake: Intake, model_is_busy: Callable[[], bool]) -> None:
        self._intake = intake
        self._busy = model_is_busy
        self._lanes = {SerialThread("intake"): spells for spells in limits.INTAKE_SPELLS}
        self._working: set[SerialThread] = set()

    async def prepare(self, prompt: Prompt, output: object, options: Options) -> Job:
        call = partial(self._intake.prepare, prompt, output, options)
        wanted = True
        try:
            for lane in self._lanes:
                if job := await run_on(lane, partial(self._attempt, lane, call, lambda: wanted)):
                    return job
        finally:
            wanted = False
        raise AssertionError("the last lane has no limit")

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()

    def _attempt(self, lane: SerialThread, call: Callable[[], Job], wanted: Callable[[], bool]) -> Job | None:
        self._working.add(lane)
        try:
            return throttle.within(self._lanes[lane], call, lambda: len(self._working) * self._busy(), wanted)
        finally:
            self._working.remove(lane)
