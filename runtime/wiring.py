"""Joins the real engine, compiler and tokenizer to the actors. Only this imports MLX, and only when called."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from typing import TYPE_CHECKING

import anyio

from maskloop.errors import ArgumentError, UnavailableError
from maskloop.grammar.workers.pool import Pool
from maskloop.lane import Lane
from maskloop.protocols import Job
from maskloop.runtime.compiler import IsolatedCompiler
from maskloop.runtime.host import Host
from maskloop.runtime.intake import Intake
from maskloop.runtime.lanes import IntakeLanes
from maskloop.runtime.options import Options
from maskloop.runtime.threads import ThreadedEngine, run_apart, run_on
from maskloop.sizing.context import choose_context, token_budget
from maskloop.types import Prompt

if TYPE_CHECKING:
    from maskloop.engine.loading import Loaded

Location = str | os.PathLike[str]
Prepare = Callable[[Prompt, object, Options], Awaitable[Job]]


@asynccontextmanager
async def wire(
    model: Location | None, revision: str | None, adapter: Location | None, context: int | None
) -> AsyncIterator[tuple[Host, Prepare]]:
    if context is not None and (not isinstance(context, int) or context < 2):
        raise ArgumentError(f"context must be a number of tokens, 2 or more, not {context!r}")
    async with AsyncExitStack() as stack:
        model_lane = stack.enter_context(closing(Lane("model")))
        pool = Pool()
        stack.push_async_callback(_finish, pool.close)
        loaded = await run_on(model_lane, lambda: _load(model, revision, adapter))
        stack.push_async_callback(_finish, loaded.engine.close, model_lane)
        intake = Intake(loaded.tokenizer, choose_context(loaded.window, context))
        await run_apart(lambda: pool.start(loaded.tokenizer.vocabulary))
        host = Host(
            ThreadedEngine(loaded.engine, model_lane),
            IsolatedCompiler(pool),
            context=intake.context,
            token_budget=token_budget(
                intake.context, loaded.memory_bytes, loaded.weight_bytes, loaded.cache_bytes_per_token
            ),
            prefill_tokens=loaded.prefill_tokens,
        )
        yield host, stack.enter_context(closing(IntakeLanes(intake, lambda: host.stats().rows > 0))).prepare


async def _finish(call: Callable[[], None], lane: Lane | None = None) -> None:
    """No cancellation, of either kind, keeps the call from running."""
    with anyio.CancelScope(shield=True), closing(Lane("close")) as spare:
        await asyncio.shield(asyncio.wrap_future((lane or spare).submit(call)))


def _load(model: Location | None, revision: str | None, adapter: Location | None) -> "Loaded":
    try:
        from maskloop.engine.loading import load
    except ImportError as error:
        raise UnavailableError(f"MLX can't be loaded; it needs Apple silicon or Linux: {error}") from error
    return load(model, revision, adapter)
