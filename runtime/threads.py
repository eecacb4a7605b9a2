"""Blocking work on a thread of its own, awaited from the event loop."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, TypeVar

import anyio

from maskloop.engine.protocol import Change, Fault, Feed, Progress, Run
from maskloop.process.threads import SerialThread

if TYPE_CHECKING:
    from maskloop.engine.loop import Engine

T = TypeVar("T")


async def run_on(thread: SerialThread, call: Callable[[], T]) -> T:
    """Cancelling returns at once. A call that has not begun is skipped; one that has runs to its end."""
    return await asyncio.wrap_future(thread.submit(call))


async def run_apart(call: Callable[[], T]) -> T:
    """As `run_on`, on a new thread. A shared pool of threads could be full of the program's own work."""
    with closing(SerialThread("call")) as thread:
        return await run_on(thread, call)


async def finish(call: Callable[[], None], thread: SerialThread | None = None) -> None:
    """Runs `call` to its end, whether anyio or asyncio cancels the task that waits for it."""
    with anyio.CancelScope(shield=True), closing(SerialThread("close")) as spare:
        await asyncio.shield(asyncio.wrap_future((thread or spare).submit(call)))
        spare.join()  # The thread is idle, so this is instant. A closed runtime must leave no thread behind.


class ThreadedEngine:
    def __init__(self, engine: "Engine", thread: SerialThread) -> None:
        self._engine = engine
        self._thread = thread

    async def step(
        self, changes: Sequence[Change], feeds: Sequence[Feed], run: Run | None = None
    ) -> Sequence[Progress | Fault]:
        if run:
            deliver, loop = run.deliver, asyncio.get_running_loop()

            def cross(news: Sequence[Progress]) -> None:
                """The step's result reaches the loop by the same queue, so all news comes before it, in order."""
                loop.call_soon_threadsafe(deliver, news)

            run.deliver = cross  # A copy of the run would not see the actor end it.
        return await run_on(self._thread, lambda: self._engine.step(changes, feeds, run))
