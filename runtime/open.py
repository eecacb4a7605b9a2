"""Joins the real engine, compiler and tokenizer to the actors."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial

from maskloop.errors import ArgumentError
from maskloop.grammar.workers.pool import Pool
from maskloop.log import logger
from maskloop.runtime.about import About, describe
from maskloop.runtime.compiler import IsolatedCompiler
from maskloop.runtime.host import Host
from maskloop.runtime.intake.options import Options
from maskloop.runtime.intake.prepared import Job
from maskloop.runtime.intake.request import Intake
from maskloop.runtime.intake.threads import IntakeLanes
from maskloop.runtime.model import Location, model_thread
from maskloop.runtime.threads import ThreadedEngine, finish, run_apart
from maskloop.sizing.headroom import Headroom
from maskloop.sizing.plan import setting
from maskloop.sizing.units import parse_bytes
from maskloop.types import Prompt

Prepare = Callable[[Prompt, object, Options], Awaitable[Job]]


@dataclass(frozen=True)
class Wired:
    host: Host
    prepare: Prepare
    about: Callable[[], About]


@asynccontextmanager
async def wire(
    model: Location | None,
    revision: str | None,
    adapter: Location | None,
    memory: int | str | None,
    context: int | None,
    drafts: bool = True,
) -> AsyncIterator[Wired]:
    if context is not None and (type(context) is not int or context < 0 or context == 1):
        raise ArgumentError(f"context must be a number of tokens, 2 or more, not {context!r}")
    if not isinstance(drafts, bool):
        raise ArgumentError(f"drafts must be True or False, not {drafts!r:.40}")
    setting()  # A bad one is refused before the model loads.
    memory_bytes = None if memory is None else parse_bytes(memory)
    async with AsyncExitStack() as stack:
        pool = Pool()
        stack.push_async_callback(finish, pool.close)
        loaded, model_lane = await stack.enter_async_context(model_thread(model, revision, adapter, memory_bytes))
        if memory_bytes and loaded.plan.memory and (total := loaded.plan.memory.total) < memory_bytes:
            logger().warning("memory is more than the device has, so the device's is used", total_bytes=total)
        chosen = loaded.plan.context(context)
        assert chosen is not None, "a loaded model's cache and memory are known"
        logger().info("context chosen", context=chosen.tokens, source=chosen.source, budget_bytes=loaded.budget.bytes)
        intake = Intake(loaded.tokenizer, chosen.tokens)
        await run_apart(lambda: pool.start(loaded.tokenizer.vocabulary))
        host = Host(
            ThreadedEngine(loaded.engine, model_lane),
            IsolatedCompiler(pool),
            context=intake.context,
            budget=loaded.budget,
            prefill_tokens=loaded.prefill_tokens,
            drafts=drafts,
            headroom=Headroom(loaded.budget.bytes, pool.worker_bytes),
        )
        lanes = stack.enter_context(closing(IntakeLanes(intake, lambda: host.stats().rows > 0)))
        yield Wired(host, lanes.prepare, partial(describe, loaded))
