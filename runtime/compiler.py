"""The grammar workers, behind the async protocols that actors know. Cancelling a call kills its work."""

from contextlib import closing, suppress
from typing import Any

import anyio

from maskloop import limits
from maskloop.errors import AnswerError, compile_fault
from maskloop.grammar.workers.messages import Build, Check, Recipe, Request
from maskloop.grammar.workers.pool import Job, Pool, RunawayError
from maskloop.grammar.workers.remote import RemoteGrammar
from maskloop.protocols import GrammarSpec
from maskloop.runtime.threads import run_apart
from maskloop.types import ToolCall


class IsolatedCompiler:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._quick_checks = anyio.Semaphore(limits.ROWS)
        self._slow_checks = anyio.Semaphore(limits.SLOW_CHECKS)

    async def compile(self, spec: GrammarSpec) -> "IsolatedGrammar":
        """CompileActor keeps the deadline."""
        try:
            built = await _call(Job(self.pool, spec, compiles=True), Build(spec), None)
        except RunawayError as error:
            raise compile_fault(spec.kind, error) from None
        return IsolatedGrammar(self, Recipe(spec, built))

    async def check(self, recipe: Recipe, text: str) -> Any:
        """A check that proves slow starts again among its like, so that quick ones never wait behind it."""
        async with self._quick_checks:
            with suppress(RunawayError):
                return await _call(Job(self.pool, recipe.spec), Check(recipe, text), limits.QUICK_CHECK_SECONDS)
        async with self._slow_checks:
            try:
                return await _call(Job(self.pool, recipe.spec), Check(recipe, text), limits.CHECK_SECONDS)
            except RunawayError as error:
                raise AnswerError(f"checking the answer {error}; simplify the {recipe.spec.kind}", text) from None


class IsolatedGrammar(RemoteGrammar):
    def __init__(self, compiler: IsolatedCompiler, recipe: Recipe) -> None:
        super().__init__(compiler.pool, recipe)
        self._compiler = compiler

    async def check(self, text: str) -> list[ToolCall]:
        return list(await self._compiler.check(self.recipe, text))


async def _call(job: Job, request: Request, seconds: float | None) -> Any:
    with closing(job):
        return await run_apart(lambda: job.call(lambda _: request, seconds))
