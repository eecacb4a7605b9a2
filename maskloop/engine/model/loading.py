"""Loads a model's tokenizer and weights, and builds the engine that runs them."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from importlib.metadata import distributions, version
from pathlib import Path
from typing import Any

import maskloop.engine.backends.mlx.prelude  # noqa: F401

# isort: split
import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from maskloop import limits
from maskloop.engine.backends.cpu import family
from maskloop.engine.backends.cpu.decoder import Decoder
from maskloop.engine.backends.cpu.kernel import Kernel
from maskloop.engine.backends.cpu.layers import tune
from maskloop.engine.backends.mlx.allocator import placement
from maskloop.engine.backends.mlx.forward import Batching, MlxForward
from maskloop.engine.backends.mlx.internals import Module, loaders
from maskloop.engine.backends.mlx.measure import estimate, estimate_decoder, layer_outputs
from maskloop.engine.backends.mlx.quantising import quantise
from maskloop.engine.backends.protocol import Backend
from maskloop.engine.loop import Engine
from maskloop.engine.model import files, text_half
from maskloop.engine.model.reading import reading
from maskloop.engine.model.tokenizer import Tokenizer
from maskloop.engine.vision.loading import find_tower
from maskloop.errors import ModelError
from maskloop.images.vision import Blind, Vision
from maskloop.log import logger
from maskloop.process import open_files
from maskloop.process.memory import trim
from maskloop.sizing import device
from maskloop.sizing.cost import Budget, Cost
from maskloop.sizing.model.cache import cache_for
from maskloop.sizing.model.config import Config
from maskloop.sizing.model.weights import FILES as WEIGHTS
from maskloop.sizing.model.weights import Weights
from maskloop.sizing.plan import Plan, seats
from maskloop.types import BackendName

Adapter = str | os.PathLike[str] | None

_TOKENIZER_FILES = ("tokenizer*", "vocab.json", "special_tokens_map.json", "added_tokens.json")


@dataclass(frozen=True)
class Loaded:
    source: files.Source
    engine: Engine
    tokenizer: Tokenizer
    plan: Plan
    """The source's plan, with the weights and the cache as they were measured."""
    budget: Budget
    prefill_tokens: int
    backend: BackendName
    seats: int
    """The most requests in a batch."""
    vision: Vision | Blind


@dataclass(frozen=True)
class Surveyed:
    tokenizer: Tokenizer
    plan: Plan
    weights: int
    """An estimate of their bytes once loaded, with the adapter's."""
    loading: int
    """An estimate of what the load takes beside them."""
    vision: Vision | Blind


def load(
    source: files.Source,
    adapter: Adapter = None,
    backend: str | None = None,
    *,
    tokenizer: Tokenizer | None = None,
    room: int | None = None,
) -> Loaded:
    """Call it on the thread that will run the engine. Without a `backend`, it uses the one that `files.find` chose.
    It reads the `tokenizer` unless it is given. Its budget is `room`, or else all that the weights leave.
    Raises `ModelError`, and what `device.choose_backend` does."""
    try:
        return _choose_and_load(source, adapter, backend, tokenizer, room)
    except Exception as error:
        # A caller or a notebook may keep the error, whose frames would keep the weights and their open files.
        cause: BaseException | None = error
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__cause__ or cause.__context__
        raise


def survey(source: files.Source, adapter: Adapter) -> Surveyed:
    """Builds the model and reads its tokenizer, but reads no weights. Raises `ModelError`."""
    model, config, plan = f"model {source.name!r}", Config.read(source.folder, strict=False), source.plan
    network, eos_token_ids = _build(source, adapter)
    with reading(source.folder, eos_token_ids) as read_tokenizer:
        with _blaming(model, source.folder):  # MLX is lazy, so it gives the logits' shape without computing them.
            logits = network(mx.array([[0]]), cache=make_prompt_cache(network)).shape[-1]
        tokenizer = _tokenizer(source, read_tokenizer, logits)
    weights = plan.weights.bytes if plan.weights else sum(file.stat().st_size for file in source.folder.glob(WEIGHTS))
    if adapter is not None:
        weights += (files.locate_adapter(adapter) / "adapters.safetensors").stat().st_size
    on_decoder = source.backend == "cpu" and family.serves(network)
    if source.backend == "cpu" and not on_decoder:  # Only the decoder has the 16-bit cache.
        plan = replace(plan, cache=cache_for(config, "float32"))
    stored: Any = tree_flatten(network.parameters())
    largest = max(int(weight.nbytes) for _, weight in stored)
    if on_decoder:  # It packs the embedding first, while the memory for the rest is still empty.
        largest = max(2 * largest - weights, 0)
    elif not source.quantize and source.backend == "mlx" and not device.on_linux_cpu():  # Nothing is converted.
        largest = 0
    loading = largest + min(int(weights * limits.LOADING_SHARE), limits.LOADING_BYTES)
    if isinstance(tower := find_tower(source.folder, source.backend), Blind):
        return Surveyed(tokenizer, plan, weights, loading, tower)
    return Surveyed(tokenizer, plan, weights + tower.kept_bytes, loading, tower.vision)


def _choose_and_load(
    source: files.Source, adapter: Adapter, backend: str | None, tokenizer: Tokenizer | None, room: int | None
) -> Loaded:
    chosen = source.backend if backend is None else device.choose_backend(backend)
    kernel = _open_kernel(chosen, is_asked_for=backend is not None)
    if (chosen := "cpu" if kernel else "mlx") != source.backend:
        memory = source.plan.memory
        given = memory.total if memory and memory.kind == "given" else None
        source = replace(files.find(source.folder, None, given, chosen, source.quantize), name=source.name)
    with placement(on_host=kernel is not None):
        return _load(source, adapter, kernel, tokenizer, room)


def _build(source: files.Source, adapter: Adapter) -> tuple[Module, Any]:
    """The network, whose weights are yet to be read, and the ids that its config gives for the end of an answer."""
    model = f"model {source.name!r}"
    # Adapters and a few architectures import the whole of mlx-lm, which would lower the limit on open files.
    with _blaming(model, source.folder, "config.json", WEIGHTS), open_files.only_raised():
        network, settings = loaders().load_model(source.folder, lazy=True, **text_half.loader_arguments(source.folder))
    if adapter is not None:
        folder = files.locate_adapter(adapter)
        with _blaming(f"adapter {os.fspath(adapter)!r} for {model}", folder, "adapter*"), open_files.only_raised():
            loaders().load_adapters(network, str(folder)).eval()
    return network, settings.get("eos_token_id")


def _tokenizer(source: files.Source, read: Callable[[], Any], width: int) -> Tokenizer:
    with _blaming(f"the tokenizer of model {source.name!r}", source.folder, *_TOKENIZER_FILES):
        inner = read()
    with _blaming(f"model {source.name!r}", source.folder):
        return Tokenizer(inner, width)


def _load(
    source: files.Source, adapter: Adapter, kernel: Kernel | None, tokenizer: Tokenizer | None, room: int | None
) -> Loaded:
    config, gpu = Config.read(source.folder, strict=False), device.uses_gpu(source.backend)
    network, eos_token_ids = _build(source, adapter)
    with nullcontext(lambda: None) if tokenizer else reading(source.folder, eos_token_ids) as read_tokenizer:
        with _blaming(f"model {source.name!r}", source.folder):
            tower = find_tower(source.folder, source.backend)
            vision, sight = (tower, None) if isinstance(tower, Blind) else (tower.vision, tower.load(kernel))
            forward, weight_bytes, cost = _prepare(network, config, kernel, source.quantize, bool(sight))
            weight_bytes += sight.encoder.nbytes if sight else 0
        tokenizer = tokenizer or _tokenizer(source, read_tokenizer, forward.width)
    if (width := len(tokenizer.vocabulary.tokens)) != forward.width:
        raise ModelError(f"model {source.name!r} gives {forward.width:,} logits, where it had {width:,} at the start")
    plan = replace(source.plan, weights=Weights(weight_bytes, estimated=False), cache=forward.layout)
    spare = (plan.budget or 0) if room is None else room
    batches = isinstance(forward, MlxForward) and forward.batching >= Batching.ATTENTION
    slack = min(int(spare * limits.SLACK_SHARE), limits.SLACK_BYTES)
    budget = Budget(spare, cost, slack, padding_share=limits.PADDING_SHARE * batches)
    plan.check_fit(source.name, least=cost.peak(2) + budget.slack)
    if isinstance(forward, MlxForward):
        forward.keep_within(budget)
    engine = Engine(forward, tokenizer.vocabulary, sight)
    trim()  # Reading a tokenizer frees more than it keeps.
    mx.reset_peak_memory()  # Or that of loading would hide those of the steps.
    prefill_tokens = limits.PREFILL_TOKENS_GPU if gpu else limits.PREFILL_TOKENS_CPU
    rows = seats(budget, on_gpu=gpu, batches=batches, cores=_cores())
    return Loaded(source, engine, tokenizer, plan, budget, prefill_tokens, source.backend, rows, vision)


def load_tokenizer(model: str) -> Tokenizer:
    """Downloads no weights. Raises `ModelError`."""
    folder = files.locate(model, weights=False)
    with _blaming(f"the tokenizer of model {model!r}", folder, "config.json", *_TOKENIZER_FILES):
        with reading(folder, loaders().load_config(folder).get("eos_token_id")) as read_tokenizer:
            inner = read_tokenizer()
        return Tokenizer(inner, max(inner.get_vocab().values()) + 1)


@contextmanager
def _blaming(part: str, folder: Path, *patterns: str) -> Iterator[None]:
    """Any error becomes a `ModelError` that names the `part`, which is read from the files that match."""
    try:
        yield
    except Exception as error:
        cause = files.damage(folder, *patterns) or files.reason(error)
        if "trust_remote_code" in str(error):
            cause = "it needs code from its own repository, which is never run"
        raise ModelError(f"{part} can't be loaded: {cause}") from error


def _prepare(
    network: Module, config: Config, kernel: Kernel | None, quantize: int | None, sees_images: bool
) -> tuple[Backend[Any], int, Cost]:
    """Reads the weights into the backend's form. Returns the backend, the weights' bytes, and a row's cost."""
    bos = bos if type(bos := config.get("bos_token_id")) is int else None
    if kernel and family.serves(network):
        decoder = Decoder(network, kernel, quantize, bos)
        mx.clear_cache()
        cost = estimate_decoder(decoder.layout, token_bytes=decoder.token_bytes, logits=decoder.width)
        return decoder, decoder.weight_bytes, cost
    outputs = layer_outputs(network, config)
    packed = tune(network, kernel, quantize, bos, config.number("vocab_size")) if kernel else 0
    if quantize and not kernel:
        quantise(network, quantize)
    if not kernel and device.on_linux_cpu():
        network.set_dtype(mx.float32)
    mx.eval(network.parameters())
    mx.clear_cache()
    forward = MlxForward(network, asynchronous=not kernel, on_kernel=bool(kernel), sees_images=sees_images)
    unpacked: Any = tree_flatten(network.parameters())
    cost = estimate(forward.layout, config, outputs=outputs, logits=forward.width, asynchronous=forward.asynchronous)
    return forward, packed + sum(int(weight.nbytes) for _, weight in unpacked), cost


def _open_kernel(backend: BackendName, *, is_asked_for: bool) -> Kernel | None:
    """None if MLX is to run the model. Where nobody chose a backend, it warns of what makes the model slow."""
    is_fallback = not is_asked_for and device.on_linux_cpu()
    if is_fallback and any(distributions(name="mlx-cuda-12")):
        logger().warning(
            "MLX's CUDA build is installed but the model runs on the CPU; mlx-cpu may have overwritten it, "
            f"so try `pip install --force-reinstall --no-deps mlx-cuda-12=={version('mlx')}`"
        )
    if backend == "mlx" and (device.has_kernel() or not is_fallback):
        return None
    try:
        return Kernel()
    except OSError as error:
        if is_asked_for:
            raise device.no_kernel(str(error)) from error
        logger().warning(
            "the CPU kernel is missing, so the model runs several times slower; "
            "install a C compiler, then reinstall maskloop",
            reason=str(error),
        )
        return None


def _cores() -> int:
    """The cores that this process may use, which on macOS is all of them."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
