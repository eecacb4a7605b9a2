"""Joins the real engine, compiler and tokenizer to the actors. Only this imports MLX, and only when called."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, closing
from typing import TYPE_CHECKING

import anyio

from maskloop import limits
from maskloop.errors import ArgumentError, UnavailableError
from maskloop.lane import Lane
from maskloop.protocols import Job
from maskloop.runtime.host import Host
from maskloop.runtime.intake import Intake
from maskloop.runtime.options import Options
from maskloop.runtime.threads import ThreadedCompiler, ThreadedEngine, run_on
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
    with ExitStack() as lanes:
        model_lane = lanes.enter_context(closing(Lane("model")))
        intake_lane = lanes.enter_context(closing(Lane("intake")))
        compile_lane = lanes.enter_context(closing(Lane("compile", limits.COMPILE_STACK_BYTES)))
        loaded = await run_on(model_lane, lambda: _load(model, revision, adapter))
        try:
            intake = Intake(loaded.tokenizer, choose_context(loaded.window, context))
            compiler = ThreadedCompiler(loaded.tokenizer.vocabulary, compile_lane)
            await compiler.ready()
            host = Host(
                ThreadedEngine(loaded.engine, model_lane),
                compiler,
                context=intake.context,
                token_budget=token_budget(
                    intake.context, loaded.memory_bytes, loaded.weight_bytes, loaded.cache_bytes_per_token
                ),
                prefill_tokens=loaded.prefill_tokens,
            )
            yield host, lambda *request: run_on(intake_lane, lambda: intake.prepare(*request))
        finally:
            with anyio.CancelScope(shield=True):
                await run_on(model_lane, loaded.engine.close)


def _load(model: Location | None, revision: str | None, adapter: Location | None) -> "Loaded":
    try:
        from maskloop.engine.loading import load
    except ImportError as error:
        raise UnavailableError(f"MLX can't be loaded; it needs Apple silicon or Linux: {error}") from error
    return load(model, revision, adapter)
