"""Keeps the runtime's batch full from a lazy source, and saves each outcome as it comes."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import anyio

from maskloop import limits
from maskloop.cli.batch.lines import Line, Refusal, Request
from maskloop.cli.batch.progress import Progress
from maskloop.cli.batch.target import Target
from maskloop.errors import MaskloopError, OverloadedError, UnavailableError
from maskloop.lane import Lane
from maskloop.runtime.runtime import Runtime
from maskloop.runtime.threads import run_on
from maskloop.types import Result


async def answer(runtime: Runtime, model: str, lines: Iterator[Line], target: Target, progress: Progress) -> None:
    """Raises `UnavailableError` if a line is left without a record through no fault of its own."""
    try:
        await _Answering(runtime, model, target, progress).run(lines)
    except* MaskloopError as errors:
        raise errors.exceptions[0] from None


class _Answering:
    def __init__(self, runtime: Runtime, model: str, target: Target, progress: Progress) -> None:
        self._runtime = runtime
        self._model = model
        self._target = target
        self._progress = progress
        self._running = 0
        self._one_ended = anyio.Event()
        self._setback: MaskloopError | None = None
        self._setbacks_in_a_row = 0

    async def run(self, lines: Iterator[Line]) -> None:
        """Lines are read on a thread, so a pipe that waits doesn't hold back finished answers."""
        self._progress.start()
        with closing(Lane("lines")) as lane:
            async with anyio.create_task_group() as tasks:
                while line := await run_on(lane, lambda: next(lines, None)):
                    if isinstance(line, Refusal):
                        self._save(line, line.error)
                        continue
                    await self._room_for(line)
                    self._running += 1
                    tasks.start_soon(self._answer, line)
        if self._setback:
            raise UnavailableError(f"some lines have no record yet: {self._setback}")

    async def _room_for(self, request: Request) -> None:
        # A timeout includes queueing, so its clock must not start while our own lines hold every seat.
        while self._running >= (limits.ROWS if "timeout" in request.options else limits.READ_AHEAD):
            await self._one_ended.wait()

    async def _answer(self, request: Request) -> None:
        outcome: Result[Any] | MaskloopError
        output = request.shape.output if request.shape else None
        try:
            outcome = await self._runtime.generate(request.prompt, output=output, **request.options)
        except MaskloopError as error:
            outcome = error
        if isinstance(outcome, UnavailableError | OverloadedError):
            self._leave(outcome)
        else:
            self._setbacks_in_a_row = 0
            self._save(request, outcome)
        self._running -= 1
        self._one_ended.set()
        self._one_ended = anyio.Event()

    def _leave(self, error: MaskloopError) -> None:
        """The line is left for the next run. The rest go on, unless the runtime seems unable to serve any."""
        self._setback = error
        self._setbacks_in_a_row += 1
        if self._setbacks_in_a_row > limits.READ_AHEAD:
            raise UnavailableError(str(error))

    def _save(self, line: Line, outcome: Result[Any] | MaskloopError) -> None:
        self._target.append(line.record() if isinstance(line, Refusal) else line.record(outcome, self._model))
        constrained = isinstance(line, Request) and line.constrained
        self._progress.add(line.number, line.id, outcome, constrained=constrained)
