"""Opening a runtime: loads the model on its own thread, and joins the engine, compiler and tokenizer to the actors.

MLX is imported only when a model is asked for.
"""

import atexit
import hashlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import wait
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from maskloop.engine.model.files import Source, find, locate_adapter
from maskloop.engine.model.fingerprint import fingerprint
from maskloop.engine.model.generation import recommended_sampling
from maskloop.errors import ArgumentError, ModelError, UnavailableError, fork_fault
from maskloop.grammar.workers.pool import Pool
from maskloop.log import logger
from maskloop.process.threads import Owner, SerialThread
from maskloop.runtime.compiler import IsolatedCompiler
from maskloop.runtime.host import Host
from maskloop.runtime.intake.options import Options
from maskloop.runtime.intake.request import Intake, IntakeThreads, PreparedRequest
from maskloop.runtime.threads import ThreadedEngine, finish, run_apart, run_on
from maskloop.sizing.device import Headroom, choose_backend, uses_gpu
from maskloop.sizing.model.config import Config
from maskloop.sizing.model.quantising import check_quantize
from maskloop.sizing.model.weights import FILES, parameters
from maskloop.sizing.plan import setting
from maskloop.sizing.units import parse_bytes
from maskloop.types import BackendName, Prompt

if TYPE_CHECKING:
    from maskloop.engine.model.loading import Loaded

Prepare = Callable[[Prompt, object, Options], Awaitable[PreparedRequest]]

Location = str | os.PathLike[str]

_loaders: list[Owner] = []
"""The process that first loaded a model. MLX reads weights on threads that it starts only once, so its forks can't."""


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What the daemon tells its clients of the loaded model."""

    name: str
    digest: str
    """A hash of the config, the weight files' names and sizes, and `quantize`, on which replicas of one model agree."""
    fingerprint: str
    """Unlike `digest`, it samples the weights and the adapter, so it tells one model's fine-tunes apart."""
    quantize: int | None
    modified: float
    architecture: str
    dimensions: dict[str, int]
    """The keys are `Config`'s names, and 0 means unknown."""
    parameters: int
    precision: str
    weight_bytes: int
    on_gpu: bool
    thinks: bool
    sampling: dict[str, float]
    """The sampling options that the model's makers recommend."""


def _describe(loaded: "Loaded", adapter: Location | None) -> ModelInfo:
    folder = loaded.source.folder
    files = {file.name: file.stat() for file in sorted(folder.glob(FILES))}
    identity = (folder / "config.json").read_bytes() + repr([(n, s.st_size) for n, s in files.items()]).encode()
    config = Config.read(folder, strict=False)
    try:
        count = sum(parameters(config).values())
    except (ModelError, ArithmeticError):
        count = 0
    quantisation, quantize = config.get("quantization"), loaded.source.quantize
    bits = quantisation.get("bits") if isinstance(quantisation, dict) else None
    if quantize:
        bits = min(bits, quantize) if isinstance(bits, int) else quantize
        identity += b" quantize %d" % quantize
    return ModelInfo(
        name=loaded.source.name,
        digest=hashlib.sha256(identity).hexdigest(),
        fingerprint=fingerprint(folder, None if adapter is None else locate_adapter(adapter)),
        quantize=quantize,
        modified=max(stat.st_mtime for stat in files.values()),
        architecture=str(config.get("model_type")),
        dimensions={name: config.number(name) for name in ("layers", "width", "heads", "kv_heads", "head_size")},
        parameters=count,
        precision=f"Q{bits}" if bits else config.dtype,
        weight_bytes=loaded.plan.weights.bytes if loaded.plan.weights else 0,
        on_gpu=uses_gpu(loaded.backend),
        thinks=loaded.tokenizer.dialect.thinks,
        sampling=recommended_sampling(folder),
    )


@asynccontextmanager
async def start(
    model: Location | None,
    revision: str | None,
    adapter: Location | None,
    memory: int | str | None,
    context: int | None,
    drafts: bool,
    backend: BackendName | None,
    quantize: int | None,
) -> AsyncIterator[tuple[Host, Intake, Prepare, Callable[[], ModelInfo]]]:
    """The running parts of a `Runtime`. Every argument is checked before the model is looked for."""
    if backend is not None:  # Choosing by the device imports MLX, which is left to the model's thread.
        choose_backend(backend)
    if context is not None and (type(context) is not int or context < 0 or context == 1):
        raise ArgumentError(f"context must be a number of tokens, 2 or more, not {context!r}")
    if not isinstance(drafts, bool):
        raise ArgumentError(f"drafts must be True or False, not {drafts!r:.40}")
    check_quantize(quantize)
    setting()  # This raises if MASKLOOP_CONTEXT is bad.
    memory_bytes = None if memory is None else parse_bytes(memory)
    async with AsyncExitStack() as stack:
        pool = Pool()
        stack.push_async_callback(finish, pool.close)
        opening = model_thread(model, revision, adapter, memory_bytes, backend, quantize)
        loaded, thread = await stack.enter_async_context(opening)
        logger().info("backend chosen", backend=loaded.backend, seats=loaded.seats)
        if memory_bytes and loaded.plan.memory and (total := loaded.plan.memory.total) < memory_bytes:
            logger().warning("memory is more than the device has, so the device's is used", total_bytes=total)
        chosen = loaded.plan.context(context)
        assert chosen is not None, "a loaded model's cache and memory are known"
        logger().info("context chosen", context=chosen.tokens, source=chosen.source, budget_bytes=loaded.budget.bytes)
        intake = Intake(loaded.tokenizer, chosen.tokens)
        await run_apart(lambda: pool.start(loaded.tokenizer.vocabulary))
        host = Host(
            ThreadedEngine(loaded.engine, thread),
            IsolatedCompiler(pool),
            context=intake.context,
            budget=loaded.budget,
            prefill_tokens=loaded.prefill_tokens,
            rows=loaded.seats,
            drafts=drafts,
            headroom=Headroom(loaded.budget.bytes, pool.worker_bytes, loaded.backend),
        )
        intake_threads = stack.enter_context(closing(IntakeThreads(intake, lambda: host.stats().rows > 0)))
        await stack.enter_async_context(host.running())
        yield host, intake, intake_threads.prepare, partial(_describe, loaded, adapter)


@asynccontextmanager
async def model_thread(
    model: Location | None,
    revision: str | None,
    adapter: Location | None,
    memory: int | None,
    backend: BackendName | None = None,
    quantize: int | None = None,
) -> AsyncIterator[tuple["Loaded", SerialThread]]:
    """The loaded model, and the one thread that may run it. Cancelling a load returns at once. The program's exit waits
    for that load, but not for a download."""
    if _loaders and not _loaders[0].is_here:
        raise fork_fault("MLX loaded a model")
    owner = Owner()

    def find_model() -> Source:
        try:
            import_module("maskloop.engine.model.loading")  # The import is slow, so it is kept off the event loop.
        except ImportError as error:
            raise UnavailableError(f"MLX can't be loaded; it needs Apple silicon or Linux: {error}") from error
        if adapter is not None:
            locate_adapter(adapter)  # A wrong adapter is reported before the model's download.
        return find(model, revision, memory, backend, quantize)

    with closing(SerialThread("model")) as thread:
        source = await run_on(thread, find_model)
        from maskloop.engine.backends.mlx.allocator import enter_thread, give_all_back, leave_thread
        from maskloop.engine.model.loading import load

        made: list[Loaded] = []  # If the call returned the model, its future would keep it after a cancellation.

        def enter_and_load() -> None:
            enter_thread()
            made.append(load(source, adapter, backend=backend))

        def abandon() -> None:
            made.clear()
            give_all_back()
            leave_thread()

        _loaders[:] = [owner]
        try:
            await run_on(thread, enter_and_load)
        except BaseException as error:
            leaving = thread.submit(abandon)
            hold_exit = atexit.register(lambda: owner.is_here and wait([leaving]))
            leaving.add_done_callback(lambda _: atexit.unregister(hold_exit))
            if isinstance(error, Exception):  # The load is over, so its memory is free before the caller tries another.
                await run_on(thread, leaving.result)
            raise
        (loaded,) = made

        def unload() -> None:
            loaded.engine.close()
            leave_thread()

        try:
            yield loaded, thread
        finally:
            if owner.is_here:
                await finish(unload, thread)
