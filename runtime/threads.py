"""The blocking parts (model, compiler, tokenizer), each on a thread of its own behind an async protocol."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from maskloop.errors import UnavailableError
from maskloop.lane import Lane
from maskloop.protocols import Change, Fault, Feed, Grammar, GrammarSpec, Progress, Vocabulary

if TYPE_CHECKING:
    from maskloop.engine.engine import Engine
    from maskloop.grammar.compiler import Compiler

T = TypeVar("T")


async def run_on(lane: Lane, call: Callable[[], T]) -> T:
    """Cancelling returns at once. A call that has not begun is skipped; one that has runs to its end."""
    return await asyncio.wrap_future(lane.submit(call))


class ThreadedEngine:
    def __init__(self, engine: "Engine", lane: Lane) -> None:
        self._engine = engine
        self._lane = lane

    async def step(self, changes: Sequence[Change], feeds: Sequence[Feed]) -> Sequence[Progress | Fault]:
        return await run_on(self._lane, lambda: self._engine.step(changes, feeds))


class ThreadedCompiler:
    """xgrammar is imported on the lane, so plain requests work without it."""

    def __init__(self, vocabulary: Vocabulary, lane: Lane) -> None:
        self._lane = lane
        self._compiler = lane.submit(lambda: _load_compiler(vocabulary))

    async def ready(self) -> None:
        await run_on(self._lane, lambda: None)

    async def compile(self, spec: GrammarSpec) -> Grammar:
        return await run_on(self._lane, lambda: self._compiler.result().compile(spec))


def _load_compiler(vocabulary: Vocabulary) -> "Compiler":
    try:
        from maskloop.grammar.compiler import Compiler

        return Compiler(vocabulary)
    except Exception as error:
        raise UnavailableError(f"constraints need xgrammar, which can't be loaded: {error}") from error
