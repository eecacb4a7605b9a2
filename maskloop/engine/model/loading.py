"""From a model's name to a running engine."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import maskloop.engine.backends.mlx.prelude  # noqa: F401

# isort: split
import mlx.core as mx
import mlx_lm
from mlx.utils import tree_flatten
from mlx_lm.utils import load_adapters, load_model

from maskloop import limits
from maskloop.engine.backends.cpu import family
from maskloop.engine.backends.cpu.decoder import Decoder
from maskloop.engine.backends.cpu.kernel import Kernel
from maskloop.engine.backends.cpu.layers import tune
from maskloop.engine.backends.mlx.forward import MlxForward
from maskloop.engine.backends.mlx.measure import estimate, estimate_decoder, layer_outputs
from maskloop.engine.backends.mlx.modules import Module
from maskloop.engine.backends.protocol import Backend
from maskloop.engine.loop import Engine
from maskloop.engine.model import files
from maskloop.engine.model.diagnosis import damage, reason
from maskloop.engine.model.tokenizer import Tokenizer
from maskloop.errors import ModelError
from maskloop.log import logger
from maskloop.sizing import device
from maskloop.sizing.cost import Budget, Cost
from maskloop.sizing.model.config import Config
from maskloop.sizing.model.weights import FILES as WEIGHTS
from maskloop.sizing.model.weights import Weights
from maskloop.sizing.plan import Plan
from maskloop.types import BackendName

_TOKENIZER_FILES = ("tokenizer*", "vocab.json", "special_tokens_map.json", "added_tokens.json")


@dataclass(frozen=True)
class Loaded:
    source: files.Source
    engine: Engine
    tokenizer: Tokenizer
    plan: Plan
    """With the weights and the cache as they were measured."""
    budget: Budget
    prefill_tokens: int
    backend: BackendName
    seats: int


def load(
    source: files.Source, adapter: str | os.PathLike[str] | None = None, backend: BackendName | None = None
) -> Loaded:
    """Call it on the thread that will run the engine. Raises `ModelError`."""
    try:
        return _load(source, adapter)
    except Exception as error:
        # A caller or a notebook may keep the error, whose frames would keep the weights and their open files.
        cause: BaseException | None = error
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__cause__ or cause.__context__
        raise


def _load(source: files.Source, adapter: str | os.PathLike[str] | None) -> Loaded:
    config, gpu = Config.read(source.folder, strict=False), device.on_gpu()
    model = f"model {source.name!r}"
    with _blaming(model, source.folder, "config.json", WEIGHTS):
        network, settings = load_model(source.folder, lazy=True)
    if adapter is not None:
        folder = files.locate_adapter(adapter)
        with _blaming(f"adapter {os.fspath(adapter)!r} for {model}", folder, "adapter*"):
            load_adapters(network, str(folder)).eval()
    with _blaming(f"the tokenizer of {model}", source.folder, *_TOKENIZER_FILES):
        inner_tokenizer = _read_tokenizer(source.folder, settings)
    with _blaming(model, source.folder):
        forward, weight_bytes, cost = _prepare(network, config)
        tokenizer = Tokenizer(inner_tokenizer, forward.width)
    plan = replace(source.plan, weights=Weights(weight_bytes, estimated=False), cache=forward.layout)
    spare = plan.budget or 0
    budget = Budget(spare, cost, slack=min(int(spare * limits.SLACK_SHARE), limits.SLACK_BYTES))
    plan.check_fit(source.name, least=cost.peak(2) + budget.slack)
    if isinstance(forward, MlxForward):
        forward.allocator.allowance = budget.slack // 2
    engine = Engine(forward, tokenizer.vocabulary)
    mx.reset_peak_memory()  # Or that of loading would hide those of the steps.
    prefill_tokens = limits.PREFILL_TOKENS_GPU if gpu else limits.PREFILL_TOKENS_CPU
    backend: BackendName = "mlx" if isinstance(forward, MlxForward) else "cpu"
    return Loaded(source, engine, tokenizer, plan, budget, prefill_tokens, backend, limits.ROWS)


def load_tokenizer(model: str) -> Tokenizer:
    """Downloads no weights. Raises `ModelError`."""
    folder = files.locate(model, weights=False)
    with _blaming(f"the tokenizer of model {model!r}", folder, "config.json", *_TOKENIZER_FILES):
        inner = _read_tokenizer(folder, mlx_lm.utils.load_config(folder))
        return Tokenizer(inner, max(inner.get_vocab().values()) + 1)


def _read_tokenizer(folder: Path, settings: dict[str, Any]) -> Any:
    # Unless it is told, transformers asks on standard input whether to run a repository's code.
    return mlx_lm.utils.load_tokenizer(folder, {"trust_remote_code": False}, settings.get("eos_token_id"))


@contextmanager
def _blaming(part: str, folder: Path, *patterns: str) -> Iterator[None]:
    """Any error becomes a `ModelError` that names the `part`, which is read from the files that match."""
    try:
        yield
    except Exception as error:
        cause = damage(folder, *patterns) or reason(error)
        if "trust_remote_code" in str(error):
            cause = "it needs code from its own repository, which is never run"
        raise ModelError(f"{part} can't be loaded: {cause}") from error


def _prepare(network: Module, config: Config) -> tuple[Backend[Any], int, Cost]:
    """Read the weights into the form that is fastest here. Returns the pass, the weights' bytes, and a row's cost."""
    on_linux_cpu = sys.platform == "linux" and not device.on_gpu()
    kernel = _open_kernel() if on_linux_cpu else None
    if kernel and family.serves(network):
        decoder = Decoder(network, kernel)
        mx.clear_cache()
        cost = estimate_decoder(decoder.layout, token_bytes=decoder.token_bytes, logits=decoder.width)
        return decoder, decoder.weight_bytes, cost
    outputs = layer_outputs(network, config)
    packed = tune(network, kernel) if kernel else 0
    if on_linux_cpu and not kernel:
        # MLX's CPU runs mixture-of-experts layers only in float32, and all others faster.
        network.set_dtype(mx.float32)
    mx.eval(network.parameters())
    mx.clear_cache()
    forward = MlxForward(network, asynchronous=device.on_gpu())
    unpacked: Any = tree_flatten(network.parameters())
    cost = estimate(forward.layout, config, outputs=outputs, logits=forward.width)
    return forward, packed + sum(int(weight.nbytes) for _, weight in unpacked), cost


def _open_kernel() -> Kernel | None:
    if any(distributions(name="mlx-cuda-12")):
        logger().warning(
            "MLX's CUDA build is installed but the model runs on the CPU; mlx-cpu may have overwritten it, "
            "so try `pip install --force-reinstall --no-deps mlx-cuda-12`"
        )
    try:
        return Kernel()
    except OSError as error:
        logger().warning(
            "the CPU kernel is missing, so the model runs several times slower; "
            "install a C compiler, then reinstall maskloop",
            reason=str(error),
        )
        return None
