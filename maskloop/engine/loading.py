"""From a model's name to a running engine."""

import os
import sys
from dataclasses import dataclass, replace
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx.utils import tree_flatten

from maskloop import limits
from maskloop.engine import files
from maskloop.engine.arrays import DeviceBackend, HostBackend
from maskloop.engine.cpu import family
from maskloop.engine.cpu.decoder import Decoder
from maskloop.engine.cpu.kernel import Kernel
from maskloop.engine.cpu.layers import tune
from maskloop.engine.engine import Engine
from maskloop.engine.forward import MlxForward
from maskloop.engine.measure import estimate, estimate_decoder, layer_outputs
from maskloop.engine.modules import Module
from maskloop.engine.passes import Forward
from maskloop.engine.tokenizer import Tokenizer
from maskloop.errors import ModelError
from maskloop.log import logger
from maskloop.sizing import device
from maskloop.sizing.config import Config
from maskloop.sizing.cost import Budget, Cost
from maskloop.sizing.plan import Plan
from maskloop.sizing.weights import Weights


@dataclass(frozen=True)
class Loaded:
    source: files.Source
    engine: Engine
    tokenizer: Tokenizer
    plan: Plan
    """With the weights and the cache as they were measured."""
    budget: Budget
    prefill_tokens: int


def load(source: files.Source, adapter: str | os.PathLike[str] | None = None) -> Loaded:
    """Call it on the thread that will run the engine, and `leave_thread` at the end. Raises `ModelError`."""
    adapter_folder = None if adapter is None else str(Path(adapter).expanduser())
    config, gpu = Config.read(source.folder, strict=False), device.on_gpu()
    try:
        loaded: Any = mlx_lm.load(str(source.folder), adapter_path=adapter_folder, lazy=True)
        network, inner_tokenizer = loaded
        forward, weight_bytes, cost = _prepare(network, config)
        tokenizer = Tokenizer(inner_tokenizer, forward.width)
    except Exception as error:
        raise _unloadable(source.name, error) from error
    plan = replace(source.plan, weights=Weights(weight_bytes, estimated=False), cache=forward.layout)
    spare = plan.budget or 0
    budget = Budget(spare, cost, slack=min(int(spare * limits.SLACK_SHARE), limits.SLACK_BYTES))
    plan.check_fit(source.name, least=cost.peak(2) + budget.slack)
    forward.freed.allowance = budget.slack // 2
    engine = Engine(forward, DeviceBackend() if gpu else HostBackend(), tokenizer.vocabulary)
    mx.reset_peak_memory()  # Or that of loading would hide those of the steps.
    prefill_tokens = limits.PREFILL_TOKENS_GPU if gpu else limits.PREFILL_TOKENS_CPU
    return Loaded(source, engine, tokenizer, plan, budget, prefill_tokens)


def leave_thread() -> None:
    """MLX aborts the process if the interpreter exits while a thread is inside it or holds its compiled functions."""
    mx.clear_streams()


def load_tokenizer(model: str) -> Tokenizer:
    """Downloads no weights. Raises `ModelError`."""
    folder = files.locate(model, weights=False)
    try:
        inner = mlx_lm.utils.load_tokenizer(folder, eos_token_ids=mlx_lm.utils.load_config(folder).get("eos_token_id"))
        return Tokenizer(inner, max(inner.get_vocab().values()) + 1)
    except Exception as error:
        raise _unloadable(model, error) from error


def _unloadable(name: str, error: Exception) -> ModelError:
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return ModelError(f"model {name!r} can't be loaded: {reason}")


def _prepare(network: Module, config: Config) -> tuple[Forward[Any], int, Cost]:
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
    forward = MlxForward(network)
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
