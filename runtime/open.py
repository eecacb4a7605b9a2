"""Opening a device: finds and sizes its models, and joins their engines, compilers and tokenizers to the actors.

A lone model is loaded at once, and its context follows from what it measures. Each of several is only checked, and
sized from its files. MLX is imported only when a model is asked for.
"""

import hashlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from maskloop.engine.model.generation import recommended_sampling
from maskloop.errors import ArgumentError, ContextError, ModelError
from maskloop.grammar.protocol import Vocabulary
from maskloop.grammar.workers.pool import Pool
from maskloop.images.vision import Vision
from maskloop.log import logger
from maskloop.runtime.compiler import IsolatedCompiler
from maskloop.runtime.device import Device
from maskloop.runtime.host import Host
from maskloop.runtime.intake.options import Options
from maskloop.runtime.intake.request import Intake, IntakeThreads, PreparedRequest
from maskloop.runtime.loader import ModelChoice, ModelLoader
from maskloop.runtime.threads import finish, run_apart
from maskloop.sizing.context import Context
from maskloop.sizing.device import Headroom, choose_backend, model_memory, uses_gpu
from maskloop.sizing.model.config import Config
from maskloop.sizing.model.quantising import check_quantize
from maskloop.sizing.model.weights import FILES, parameters
from maskloop.sizing.plan import setting
from maskloop.sizing.several import ModelSize, size_together
from maskloop.sizing.units import parse_bytes
from maskloop.types import BackendName, Prompt

Prepare = Callable[[Prompt, object, Options], Awaitable[PreparedRequest]]


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What the daemon tells its clients of a model, whether or not it is loaded."""

    name: str
    digest: str
    """A hash of the config, the weights, the adapter and `quantize`, on which replicas of one model agree."""
    fingerprint: str
    """It samples the weights and the adapter, so it tells one model's fine-tunes apart. `quantize` is not in it."""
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
    sees_images: bool
    sampling: dict[str, float]
    """The sampling options that the model's makers recommend."""


def _describe(loader: ModelLoader, weight_bytes: int) -> ModelInfo:
    source = loader.source
    folder = source.folder
    files = {file.name: file.stat() for file in sorted(folder.glob(FILES))}
    identity = (folder / "config.json").read_bytes() + repr([(n, s.st_size) for n, s in files.items()]).encode()
    config = Config.read(folder, strict=False)
    try:
        count = sum(parameters(config).values())
    except (ModelError, ArithmeticError):
        count = 0
    quantisation, quantize = config.get("quantization"), source.quantize
    bits = quantisation.get("bits") if isinstance(quantisation, dict) else None
    if quantize:
        bits = min(bits, quantize) if isinstance(bits, int) else quantize
        identity += b" quantize %d" % quantize
    return ModelInfo(
        name=source.name,
        digest=hashlib.sha256(identity + loader.fingerprint.encode()).hexdigest(),
        fingerprint=loader.fingerprint,
        quantize=quantize,
        modified=max(stat.st_mtime for stat in files.values()),
        architecture=str(config.get("model_type")),
        dimensions={name: config.number(name) for name in ("layers", "width", "heads", "kv_heads", "head_size")},
        parameters=count,
        precision=f"Q{bits}" if bits else config.dtype,
        weight_bytes=weight_bytes,
        on_gpu=uses_gpu(source.backend),
        thinks=loader.tokenizer.dialect.thinks,
        sees_images=isinstance(loader.vision, Vision),
        sampling=recommended_sampling(folder),
    )


class RuntimeParts(NamedTuple):
    """The running parts of a `Runtime`."""

    host: Host
    intake: Intake
    prepare: Prepare
    model_info: Callable[[], ModelInfo]


@asynccontextmanager
async def start(
    choices: Sequence[ModelChoice],
    memory: int | str | None,
    backend: BackendName | None,
    *,
    drafts: bool = True,
    keep_alive: float = math.inf,
) -> AsyncIterator[list[RuntimeParts]]:
    """The parts for each model. Every argument is checked before any model is looked for."""
    _check(choices, backend, drafts)
    memory_bytes = None if memory is None else parse_bytes(memory)
    async with AsyncExitStack() as stack:
        pool = Pool()
        stack.push_async_callback(finish, pool.close)
        loaders = [await ModelLoader.find(choice, memory_bytes, backend) for choice in choices]
        for loader in loaders:
            stack.push_async_callback(loader.unload)
        usable, sized = await (_load_alone(*loaders) if len(loaders) == 1 else _size_several(loaders))
        seen = loaders[0].source.plan.memory
        if memory_bytes and seen and seen.total < memory_bytes:
            logger().warning("memory is more than the device has, so the device's is used", total_bytes=seen.total)
        compilers = await _start_workers(pool, [loader.tokenizer.vocabulary for loader in loaders])
        weights = sum(loader.loaded.weights for loader in loaders if loader.loaded)
        headroom = Headroom(usable - weights, pool.worker_bytes, loaders[0].source.backend)
        device = Device(usable, keep_alive=keep_alive, measure=lambda held: headroom.measure(held - weights))
        parts = []
        for loader, compiler, (size, context) in zip(loaders, compilers, sized, strict=True):
            name, tokens = loader.choice.name, context.tokens
            log = logger() if name is None else logger().bind(model=name)
            log.info("context chosen", context=tokens, source=context.source, budget_bytes=size.room)
            host = Host(device, loader, compiler, size=size, context=tokens, name=name, drafts=drafts)
            intake = Intake(loader.tokenizer, tokens, loader.vision)
            threads = stack.enter_context(closing(IntakeThreads(intake, lambda: device.is_busy)))
            parts.append(RuntimeParts(host, intake, threads.prepare, cache(partial(_describe, loader, size.weights))))
        await stack.enter_async_context(device.running())
        yield parts


def _check(choices: Sequence[ModelChoice], backend: BackendName | None, drafts: bool) -> None:
    if backend is not None:  # Choosing by the device imports MLX, which is kept off the event loop.
        choose_backend(backend)
    for choice in choices:
        if (context := choice.context) is not None and (type(context) is not int or context < 0 or context == 1):
            raise ArgumentError(f"context must be a number of tokens, 2 or more, not {context!r}")
        check_quantize(choice.quantize)
    if not isinstance(drafts, bool):
        raise ArgumentError(f"drafts must be True or False, not {drafts!r:.40}")
    setting()  # This raises if MASKLOOP_CONTEXT is bad.


async def _load_alone(loader: ModelLoader) -> tuple[int, list[tuple[ModelSize, Context]]]:
    """Returns the memory for weights and the budget, and the model's size and context."""
    loaded = await loader.load()
    logger().info("backend chosen", backend=loader.source.backend, seats=loaded.seats)
    context = loader.source.plan.context(loader.choice.context)
    assert context is not None, "a loaded model's cache and memory are known"
    return loaded.weights + loaded.budget.bytes, [(ModelSize(loaded.weights, loaded.budget.bytes), context)]


async def _size_several(loaders: Sequence[ModelLoader]) -> tuple[int, list[tuple[ModelSize, Context]]]:
    """As `_load_alone`. What is free is read last, when the tokenizers have taken their part."""
    candidates = [await loader.survey() for loader in loaders]
    first = loaders[0].source
    memory = first.plan.memory
    if not (memory and memory.kind == "given"):
        memory = await run_apart(partial(model_memory, first.backend))
    for loader, candidate in zip(loaders, candidates, strict=True):
        loader.plan_for(memory)
        try:
            candidate.context_in(0)
        except ContextError as error:
            raise ContextError(f"model {loader.source.name!r}: {error}") from None
    sized = size_together(candidates, memory.usable)
    for loader, (size, _) in zip(loaders, sized, strict=True):
        loader.room = size.room
    logger().info("backend chosen", backend=first.backend)
    return memory.usable, sized


async def _start_workers(pool: Pool, vocabularies: Sequence[Vocabulary]) -> list[IsolatedCompiler]:
    """A compiler for each model. Those with equal vocabularies get the same one, and so share their grammars."""
    distinct = [each for index, each in enumerate(vocabularies) if each not in vocabularies[:index]]
    await run_apart(lambda: pool.start(*distinct))
    compilers = list(map(IsolatedCompiler(pool).for_vocabulary, range(len(distinct))))
    return [compilers[distinct.index(each)] for each in vocabularies]
