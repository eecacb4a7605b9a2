"""The blocking parts (model, compiler, tokenizer), each on a thread of its own behind an async protocol."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from maskloop.errors import UnavailableError
from maskloop.protocols import Change, Fault, Feed, Grammar, GrammarSpec, Progress, Vocabulary

if TYPE_CHECKING:
    from maskloop.engine.engine import Engine
    from maskloop.grammar.compiler import Compiler

T = TypeVar("T")


class Lane:
    """One thread that runs calls in order.

    Unlike an executor's, the thread has the stack that is asked for, and a long call doesn't stop the
    interpreter from exiting.
    """

    def __init__(self, name: str, stack_bytes: int = 0) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        usual = threading.stack_size(stack_bytes)
        try:
            threading.Thread(target=self._work, name=f"maskloop-{name}", daemon=True).start()
        finally:
            threading.stack_size(usual)

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, call))
        return future

    async def run(self, call: Callable[[], T]) -> T:
        """Cancelling returns at once. A call that has not begun is skipped; one that has runs to its end."""
        return await asyncio.wrap_future(self.submit(call))

    def close(self) -> None:
        """The thread ends after the calls that it has."""
        self._calls.put(None)

    def _work(self) -> None:
        while item := self._calls.get():
            future, call = item
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
            del item, future, call


class ThreadedEngine:
    def __init__(self, engine: "Engine", lane: Lane) -> None:
        self._engine = engine
        self._lane = lane

    async def step(self, changes: Sequence[Change], feeds: Sequence[Feed]) -> Sequence[Progress | Fault]:
        return await self._lane.run(lambda: self._engine.step(changes, feeds))


class ThreadedCompiler:
    """xgrammar is imported on the lane, so plain requests work without it."""

    def __init__(self, vocabulary: Vocabulary, lane: Lane) -> None:
        self._lane = lane
        self._compiler = lane.submit(lambda: _load_compiler(vocabulary))

    async def ready(self) -> None:
        await self._lane.run(lambda: None)

    async def compile(self, spec: GrammarSpec) -> Grammar:
        return await self._lane.run(lambda: self._compiler.result().compile(spec))


def _load_compiler(vocabulary: Vocabulary) -> "Compiler":
    try:
        from maskloop.grammar.compiler import Compiler

        return Compiler(vocabulary)
    except Exception as error:
        raise UnavailableError(f"constraints need xgrammar, which can't be loaded: {error}") from error
