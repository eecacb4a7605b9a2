"""Intake off the event loop: ordinary requests on one thread, and large ones, at a gentle pace, on another."""

from collections.abc import Callable
from functools import partial

from maskloop import pace
from maskloop.lane import Lane
from maskloop.runtime.intake import Intake, Job
from maskloop.runtime.options import Options
from maskloop.runtime.threads import run_on
from maskloop.types import Prompt


class IntakeLanes:
    def __init__(self, intake: Intake, model_is_busy: Callable[[], bool]) -> None:
        self._intake = intake
        self._busy = model_is_busy
        self._quick = Lane("intake")
        self._bulk = Lane("bulk-intake")

    async def prepare(self, prompt: Prompt, output: object, options: Options) -> Job:
        call = partial(self._intake.prepare, prompt, output, options)
        wanted = True
        try:
            job = await run_on(self._quick, partial(pace.if_quick, call, self._busy))
            job = job or await run_on(self._bulk, partial(pace.slowly, call, self._busy, lambda: wanted))
        finally:
            wanted = False
        assert job is not None
        return job

    def close(self) -> None:
        self._quick.close()
        self._bulk.close()
