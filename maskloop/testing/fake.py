"""A runtime for an application's own tests: scripted answers, at once, on whatever event loop calls it."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import ExitStack, aclosing, asynccontextmanager
from typing import Any, Self

from anyio.from_thread import start_blocking_portal
from anyio.lowlevel import checkpoint

from maskloop.engine.protocol import RequestId
from maskloop.grammar.protocol import GrammarSpec
from maskloop.runtime.api import Runtime, Stream
from maskloop.runtime.blocking import BlockingRuntime, Loop
from maskloop.runtime.intake.options import Options
from maskloop.testing.doubles import Work
from maskloop.testing.rig import BUDGET, CONTEXT, Rig
from maskloop.testing.script import Answers, Call, Reply, Script
from maskloop.types import Prompt, Stats


def scripted(answers: Answers) -> "ScriptedRuntime":
    """A `Runtime` that gives `answers`: a list, taken in order; a mapping from a part of the prompt; or a function.

    An answer is text, a value to write as JSON, a `ToolCall` or a list of them, a `CutOff`, or an error. One that
    doesn't fit the call's `output` or `tools` raises `AnswerError`. A call that the script doesn't cover raises
    `AssertionError`.
    """
    return ScriptedRuntime(Script(answers))


class _Instant:
    async def do(self, work: Work, spec: GrammarSpec | None = None, rows: Sequence[RequestId] = ()) -> None:
        await checkpoint()

    def mask_is_late(self, row: RequestId, spec: GrammarSpec) -> bool:
        return False


class ScriptedRuntime(Runtime):
    """Each call has actors of its own, so the runtime belongs to no loop, and needs no opening or closing."""

    def __init__(self, _script: Script, /) -> None:
        self.calls: list[Call] = []
        """Every call so far, in order."""
        self._script = _script
        self._rigs: list[Rig] = []
        self._steps = 0

    @property
    def unused(self) -> list[object]:
        """The answers of a list that no call has taken."""
        return self._script.unused

    async def generate(self, prompt: Prompt, *, output: object = None, **options: Any) -> Any:
        async with self._rig() as rig:
            return await rig.generate(prompt, output=output, **options)

    def stats(self) -> Stats:
        each = [rig.stats() for rig in self._rigs.copy()]
        return Stats(
            requests=sum(stats.requests for stats in each),
            rows=sum(stats.rows for stats in each),
            compiles=sum(stats.compiles for stats in each),
            waiting=sum(stats.waiting for stats in each),
            context=CONTEXT,
            steps=self._steps + sum(stats.steps for stats in each),
            grammar_cache_bytes=0,
            budget_bytes=BUDGET.bytes,
            cache_bytes=0,
            evictions=0,
        )

    def blocking(self) -> BlockingRuntime:
        """The same script and record, in place of what `maskloop.load` returns."""
        stack = ExitStack()
        return BlockingRuntime(Loop(stack.enter_context(start_blocking_portal())), self, stack)

    async def __aenter__(self) -> Self:
        """So that it can stand in for `Runtime.open(...)`."""
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    @asynccontextmanager
    async def _stream(self, prompt: Prompt, output: object, options: Options) -> AsyncIterator[Stream[Any]]:
        async with self._rig() as rig, rig.stream(prompt, output=output, **options) as stream:
            yield stream

    async def _many(self, prompts: Any, output: object, options: Options, call: object) -> AsyncGenerator[Any]:
        async with self._rig() as rig, aclosing(rig.generate_many(prompts, output=output, **options)) as outcomes:
            async for outcome in outcomes:
                yield outcome

    @asynccontextmanager
    async def _rig(self) -> AsyncIterator[Rig]:
        self._rigs.append(rig := Rig(_Instant(), self._reply))
        try:
            async with rig.host.running():
                yield rig
        finally:
            self._rigs.remove(rig)
            self._steps += rig.stats().steps

    def _reply(self, call: Call) -> Reply:
        self.calls.append(call)
        return self._script.reply(call)
