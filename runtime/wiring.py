"""Joins the real engine, compiler and tokenizer to the actors."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing

from maskloop.errors import ArgumentError
from maskloop.grammar.workers.pool import Pool
from maskloop.protocols import Job
from maskloop.runtime.compiler import IsolatedCompiler
from maskloop.runtime.host import Host
from maskloop.runtime.intake import Intake
from maskloop.runtime.lanes import IntakeLanes
from maskloop.runtime.model import Location, model_thread
from maskloop.runtime.options import Options
from maskloop.runtime.threads import ThreadedEngine, finish, run_apart
from maskloop.sizing.context import choose_context, token_budget
from maskloop.types import Prompt

Prepare = Callable[[Prompt, object, Options], Awaitable[Job]]


@asynccontextmanager
async def wire(
    model: Location | None, revision: str | None, adapter: Location | None, context: int | None
) -> AsyncIterator[tuple[Host, Prepare]]:
    if context is not None and (not isinstance(context, int) or context < 2):
        raise ArgumentError(f"context must be a number of tokens, 2 or more, not {context!r}")
    async with AsyncExitStack() as stack:
        pool = Pool()
        stack.push_async_callback(finish, pool.close)
        loaded, model_lane = await stack.enter_async_context(model_thread(model, revision, adapter))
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
