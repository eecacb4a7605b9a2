"""The grammar workers, behind the async protocols that actors know. Cancelling a call kills its work."""

import asyncio
from contextlib import closing, suppress
from typing import Any

import anyio

from maskloop import limits
from maskloop.errors import AnswerError, ConstraintError, compile_fault
from maskloop.grammar.protocol import GrammarSpec
from maskloop.grammar.workers.messages import Build, Check, Recipe, Request, Shortest
from maskloop.grammar.workers.pool import Job, Pool, RunawayError
from maskloop.grammar.workers.remote import RemoteGrammar
from maskloop.process.threads import SerialThread
from maskloop.runtime.threads import run_apart
from maskloop.types import ToolCall


class IsolatedCompiler:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._quick_checks = anyio.Semaphore(limits.ROWS)
        self._slow_checks = anyio.Semaphore(limits.SLOW_CHECKS)

    def start(self, spec: GrammarSpec) -> "IsolatedCompilation":
        return IsolatedCompilation(self, spec)

    async def ask(self, request: Check | Shortest) -> Any:
        """One that proves slow starts again among its like, so that quick ones never wait behind it."""
        spec = request.recipe.spec
        async with self._quick_checks:
            with suppress(RunawayError):
                return await _call(Job(self.pool, spec), request, limits.QUICK_CHECK_SECONDS)
        async with self._slow_checks:
            return await _call(Job(self.pool, spec), request, limits.CHECK_SECONDS)


class IsolatedCompilation:
    """See `maskloop.actors.compile.Compilation`."""

    def __init__(self, compiler: IsolatedCompiler, spec: GrammarSpec) -> None:
        self._compiler = compiler
        self._spec = spec
        self._job = Job(compiler.pool, spec, compiles=True)
        with closing(SerialThread("compile")) as lane:
            building = lane.submit(lambda: self._job.call(lambda _: Build(spec), limits.COMPILE_SECONDS))
        self._recipe = asyncio.wrap_future(building)

    @property
    def spent(self) -> float:
        return self._job.spent

    async def run(self) -> "IsolatedGrammar | None":
        self._job.resume()
        await asyncio.wait([self._recipe], timeout=limits.DEADLINE_POLL_SECONDS)
        try:
            return IsolatedGrammar(self._compiler, self._recipe.result()) if self._recipe.done() else None
        except RunawayError as error:
            raise compile_fault(self._spec.kind, error) from None

    def suspend(self) -> None:
        self._job.suspend()

    def close(self) -> None:
        if not self._recipe.cancel() and not self._recipe.cancelled():
            self._recipe.exception()  # Or asyncio would log a failure that nobody waited for.
        self._job.close()


class IsolatedGrammar(RemoteGrammar):
    def __init__(self, compiler: IsolatedCompiler, recipe: Recipe) -> None:
        super().__init__(compiler.pool, recipe)
        self._compiler = compiler

    async def check(self, text: str) -> list[ToolCall]:
        try:
            return list(await self._compiler.ask(Check(self.recipe, text)))
        except RunawayError as error:
            raise AnswerError(f"checking the answer {error}; simplify the {self.recipe.spec.kind}", text) from None

    async def shortest(self, room: int) -> int:
        try:
            return int(await self._compiler.ask(Shortest(self.recipe, room)))
        except RunawayError as error:
            raise ConstraintError(
                f"finding the shortest answer {error}; simplify the {self.recipe.spec.kind}"
            ) from None


async def _call(job: Job, request: Request, seconds: float) -> Any:
    with closing(job):
        return await run_apart(lambda: job.call(lambda _: request, seconds))
