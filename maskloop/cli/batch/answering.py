"""Keeps the runtime's batch full from a lazy source, and saves each outcome as it comes."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import anyio

from maskloop import limits
from maskloop.cli.batch import records
from maskloop.cli.batch.lines import Envelope, Line, Refusal, Request
from maskloop.cli.batch.progress import Progress
from maskloop.cli.batch.records import Origin
from maskloop.cli.batch.target import Target
from maskloop.errors import MaskloopError, OverloadedError, UnavailableError
from maskloop.process.threads import SerialThread
from maskloop.runtime.api import Runtime
from maskloop.runtime.threads import run_on
from maskloop.server.service import Service
from maskloop.server.settings import Settings
from maskloop.types import Json, JsonSchema, Result


async def answer(runtime: Runtime, origin: Origin, lines: Iterator[Line], target: Target, progress: Progress) -> None:
    """Raises `UnavailableError` if a line is left without a record through no fault of its own."""
    try:
        await _Answering(runtime, origin, target, progress).run(lines)
    except* MaskloopError as errors:
        raise errors.exceptions[0] from None


class _Answering:
    def __init__(self, runtime: Runtime, origin: Origin, target: Target, progress: Progress) -> None:
        self._runtime = runtime
        self._origin = origin
        self._target = target
        self._progress = progress
        self._running = 0
        self._one_ended = anyio.Event()
        self._setback: MaskloopError | None = None
        self._setbacks_in_a_row = 0

    async def run(self, lines: Iterator[Line]) -> None:
        """Lines are read on a thread, so a pipe that waits doesn't hold back finished answers."""
        self._progress.start()
        with closing(SerialThread("lines")) as lane:
            async with anyio.create_task_group() as tasks:
                while line := await run_on(lane, lambda: next(lines, None)):
                    if isinstance(line, Refusal):
                        self._fail(line, line.error)
                        continue
                    await self._room_for(line)
                    self._running += line.count
                    tasks.start_soon(self._answer, line)
        if self._setback:
            raise UnavailableError(f"some lines have no record yet: {self._setback}")

    async def _room_for(self, request: Request | Envelope) -> None:
        # A timeout includes queueing, so its clock must not start while our own lines hold every seat.
        while self._running >= (limits.ROWS if "timeout" in request.options else limits.READ_AHEAD):
            await self._one_ended.wait()

    async def _answer(self, request: Request | Envelope) -> None:
        try:
            results, more = await self._generate(request)
        except (UnavailableError, OverloadedError) as error:
            self._leave(error)
        except MaskloopError as error:
            self._setbacks_in_a_row = 0
            self._fail(request, error)
        else:
            self._setbacks_in_a_row = 0
            self._save(request, results, more)
        self._running -= request.count
        self._one_ended.set()
        self._one_ended = anyio.Event()

    async def _generate(self, request: Request | Envelope) -> tuple[list[Result[Any]], dict[str, Any]]:
        """Its answers, and what else its record holds."""
        if isinstance(request, Request):
            return [await self._runtime.generate(request.prompt, output=request.output, **request.options)], {}
        results, reply = await request.body.answer(self._service, request.output)
        return results, {"response": b'{"status_code": 200, "body": %s}' % reply}

    @cached_property
    def _service(self) -> Service:
        assert self._runtime._about is not None, "the runtime has loaded a model"
        return Service(self._runtime, replace(self._runtime._about(), name=self._origin.model), Settings())

    def _leave(self, error: MaskloopError) -> None:
        """The line is left for the next run. The rest go on, unless the runtime seems unable to serve any."""
        self._setback = error
        self._setbacks_in_a_row += 1
        if self._setbacks_in_a_row > limits.READ_AHEAD:
            raise UnavailableError(str(error))

    def _save(self, request: Request | Envelope, results: list[Result[Any]], more: dict[str, Any]) -> None:
        is_json = isinstance(request.output, JsonSchema | Json)
        self._target.append(
            records.of_result(request.head, results[0], is_json=is_json, **asdict(self._origin), **more)
        )
        worst = max(results, key=lambda result: (result.finish_reason == "length", result.closed_early))
        self._progress.add(request.number, request.id, worst, constrained=request.constrained)

    def _fail(self, line: Line, error: MaskloopError) -> None:
        self._target.append(records.of_error(line.head, error))
        self._progress.add(line.number, line.id, error, constrained=False)
