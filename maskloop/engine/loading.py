"""From a model's name to a running engine."""

import os
import sys
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx.utils import tree_flatten

from maskloop import limits
from maskloop.engine import files
from maskloop.engine.arrays import DeviceBackend, HostBackend
from maskloop.engine.cpu.kernel import Kernel
from maskloop.engine.cpu.layers import tune
from maskloop.engine.engine import Engine
from maskloop.engine.forward import Forward
from maskloop.engine.modules import Module
from maskloop.engine.tokenizer import Tokenizer
from maskloop.errors import ModelError
from maskloop.log import logger

_WINDOW_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length")


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path


@dataclass(frozen=True)
class Loaded:
    engine: Engine
    tokenizer: Tokenizer
    window: int | None
    """The most tokens that the model was made for, if its config says."""
    prefill_tokens: int
    memory_bytes: int
    weight_bytes: int
    cache_bytes_per_token: int


def find(model: str | os.PathLike[str] | None, revision: str | None = None) -> Source:
    """Downloads what is missing. Raises `ModelError`."""
    name = files.default_model() if model is None else os.fspath(model)
    return Source(name, files.locate(name, revision))


def load(source: Source, adapter: str | os.PathLike[str] | None = None) -> Loaded:
    """Call it on the thread that will run the engine, and `leave_thread` at the end. Raises `ModelError`."""
    adapter_folder = None if adapter is None else str(Path(adapter).expanduser())
    try:
        loaded: Any = mlx_lm.load(str(source.folder), adapter_path=adapter_folder, lazy=True, return_config=True)
        network, inner_tokenizer, config = loaded
        weight_bytes = _place_weights(network)
        forward = Forward(network)
        tokenizer = Tokenizer(inner_tokenizer, forward.width)
    except Exception as error:
        raise _unloadable(source.name, error) from error
    config = config | (config.get("text_config") or {})
    gpu = files.on_gpu()
    return Loaded(
        engine=Engine(forward, DeviceBackend() if gpu else HostBackend(), tokenizer.vocabulary),
        tokenizer=tokenizer,
        window=next((config[key] for key in _WINDOW_KEYS if config.get(key)), None),
        prefill_tokens=limits.PREFILL_TOKENS_GPU if gpu else limits.PREFILL_TOKENS_CPU,
        memory_bytes=_memory_bytes(),
        weight_bytes=weight_bytes,
        cache_bytes_per_token=forward.cache_bytes_per_token,
    )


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


def _place_weights(network: Module) -> int:
    """Read the weights into the form that is fastest here. Returns their bytes."""
    packed = 0
    if sys.platform == "linux" and not files.on_gpu():
        if any(distributions(name="mlx-cuda-12")):
            logger().warning(
                "MLX's CUDA build is installed but the model runs on the CPU; mlx-cpu may have overwritten it, "
                "so try `pip install --force-reinstall --no-deps mlx-cuda-12`"
            )
        try:
            kernel = Kernel()
        except OSError as error:
            logger().warning(
                "the CPU kernel is missing, so the model runs several times slower; "
                "install a C compiler, then reinstall maskloop",
                reason=str(error),
            )
            # MLX's CPU runs mixture-of-experts layers only in float32, and all others faster.
            network.set_dtype(mx.float32)
        else:
            packed = tune(network, kernel)
    mx.eval(network.parameters())
    mx.clear_cache()
    weights: Any = tree_flatten(network.parameters())
    return packed + sum(int(weight.nbytes) for _, weight in weights)


def _memory_bytes() -> int:
    device = mx.device_info() if files.on_gpu() else {}
    known = device.get("max_recommended_working_set_size") or device.get("total_memory")
    return int(known or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
