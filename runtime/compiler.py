"""The grammar workers, behind the async protocols that actors know. Cancelling a call kills its work."""

import asyncio
import copy
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

import anyio

from maskloop import limits
from maskloop.errors import AnswerError, ConstraintError, compile_fault
from maskloop.grammar.protocol import GrammarSpec
from maskloop.grammar.workers.client import RunawayError, WorkerClient
from maskloop.grammar.workers.messages import Build, BuiltGrammar, Check, CheckPrefill, Shortest, Spans
from maskloop.grammar.workers.pool import Pool, PoolView
from maskloop.grammar.workers.remote import RemoteGrammar
from maskloop.process.threads import SerialThread
from maskloop.runtime.threads import run_apart
from maskloop.types import Span, ToolCall

_Question = Check | Spans | CheckPrefill | Shortest


class IsolatedCompiler:
    def __init__(self, pool: Pool) -> None:
        self.pool = PoolView(pool, 0)
        self._quick_checks = anyio.Semaphore(limits.QUICK_CHECKS)
        self._slow_checks = anyio.Semaphore(limits.SLOW_CHECKS)

    def for_vocabulary(self, number: int) -> "IsolatedCompiler":
        """A compiler for another of the pool's vocabularies. Its checks count against the same limits."""
        other = copy.copy(self)
        other.pool = PoolView(self.pool.pool, number)
        return other

    def start(self, spec: GrammarSpec) -> "IsolatedCompilation":
        return IsolatedCompilation(self, spec)

    async def ask(self, request: _Question) -> Any:
        """A request that proves slow starts again in a queue for slow ones, so quick ones never wait behind it."""
        async with self._quick_checks:
            with suppress(RunawayError):
                return await self._call(request, limits.QUICK_CHECK_SECONDS)
        async with self._slow_checks:
            return await self._call(request, limits.CHECK_SECONDS)

    async def _call(self, request: _Question, seconds: float) -> Any:
        with closing(WorkerClient(self.pool, request.built.spec)) as client:
            return await run_apart(lambda: client.call(request, seconds))


class IsolatedCompilation:
    def __init__(self, compiler: IsolatedCompiler, spec: GrammarSpec) -> None:
        self._compiler = compiler
        self._spec = spec
        self._client = WorkerClient(compiler.pool, spec, compiles=True)
        with closing(SerialThread("compile")) as thread:
            building = thread.submit(lambda: self._client.call(Build(spec), limits.COMPILE_SECONDS))
        self._built = asyncio.wrap_future(building)

    @property
    def spent(self) -> float:
        return self._client.spent

    async def run(self) -> "IsolatedGrammar | None":
        self._client.resume()
        await asyncio.wait([self._built], timeout=limits.DEADLINE_POLL_SECONDS)
        try:
            return IsolatedGrammar(self._compiler, self._built.result()) if self._built.done() else None
        except RunawayError as error:
            raise compile_fault(self._spec.kind, error) from None

    def suspend(self) -> None:
        self._client.suspend()

    def close(self) -> None:
        if not self._built.cancel() and not self._built.cancelled():
            self._built.exception()  # Or asyncio would log a failure that nobody waited for.
        self._client.close()


class IsolatedGrammar(RemoteGrammar):
    def __init__(self, compiler: IsolatedCompiler, built: BuiltGrammar) -> None:
        super().__init__(compiler.pool, built)
        self._compiler = compiler

    async def check(self, text: str, source: str | None) -> list[ToolCall]:
        return list(await self._examine(Check(self.built, text, source)))

    async def spans(self, text: str, source: str) -> dict[str, Span]:
        return dict(await self._examine(Spans(self.built, text, source)))

    async def _examine(self, request: Check | Spans) -> Any:
        try:
            return await self._compiler.ask(request)
        except RunawayError as error:
            raise AnswerError(f"checking the answer {error}; simplify the {self.spec.kind}", request.text) from None

    async def check_prefill(self, prefill: Sequence[int], source: str | None) -> None:
        try:
            await self._compiler.ask(CheckPrefill(self.built, tuple(prefill), source))
        except RunawayError as error:
            raise ConstraintError(f"reading the prefill {error}; simplify the {self.spec.kind}") from None

    async def shortest(self, room: int, source: str | None, prefill: Sequence[int]) -> int:
        try:
            return int(await self._compiler.ask(Shortest(self.built, room, source, tuple(prefill))))
        except RunawayError as error:
            raise ConstraintError(f"finding the shortest answer {error}; simplify the {self.spec.kind}") from None
