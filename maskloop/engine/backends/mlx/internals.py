"""Every use of a private name of mlx-lm or of MLX's layers, so that a new release can break only this module."""

import builtins
import functools
import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, cast

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx_lm.models.cache import KVCache, RotatingKVCache

from maskloop.process import open_files

__all__ = ["Module"]  # `mlx.nn` exports it in a way that type checkers can't follow.


@functools.cache
def loaders() -> ModuleType:
    """`mlx_lm.utils`, for all but tokenizers, whose module would bring in torch. Unless the program has imported
    mlx-lm, this is a copy of that module, which `sys.modules` doesn't list."""
    if "mlx_lm" in sys.modules:
        return import_module("mlx_lm.utils")

    def import_all_but_tokenizers(name: str, *more: Any, **named: Any) -> Any:
        if name == "tokenizer_utils":
            return SimpleNamespace(TokenizerWrapper=None, load=None)
        return builtins.__import__(name, *more, **named)

    models = Path(import_module("mlx_lm.models").__path__[0])
    spec = spec_from_file_location("mlx_lm.utils", models.with_name("utils.py"))
    if spec is None or spec.loader is None:
        raise ImportError("mlx_lm.utils has no loader")
    module = module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_all_but_tokenizers}
    with open_files.only_raised():  # The module sets the limit on open files, and raises if it may not.
        spec.loader.exec_module(module)
    return module


def renders_with_jinja(tokenizer: Any) -> bool:
    """Whether mlx-lm's tokenizer leaves chats to transformers' usual code. A few models have Python in its place."""
    has_own_renderer = import_module("mlx_lm.tokenizer_utils")._infer_thinking_kwarg(tokenizer._tokenizer)[1]
    return tokenizer._chat_template is None and not has_own_renderer


def rope_periods(rope: Any) -> mx.array | None:
    """`[pairs]`: the tokens in which each pair of features turns by one radian. None if the base alone gives them."""
    return getattr(rope, "_freqs", None)


def rope_amplitude(rope: Any) -> float:
    """What the features that turn are multiplied by."""
    return float(getattr(rope, "mscale", getattr(rope, "_scale", 1)))


def in_order(part: Any) -> list[mx.array]:
    """An attention cache's keys and values, each `[1, heads, tokens, size]`, from its oldest token to its latest."""
    if type(part) is RotatingKVCache:
        return [part._temporal_order(array) for array in (part.keys, part.values)]
    return [array[..., : part.offset, :] for array in (part.keys, part.values)]


def attention_cache(keys: mx.array, values: mx.array, length: int, window: int | None) -> Any:
    """The reverse of `in_order`. Without a window, the arrays may have room beyond `length`."""
    part: Any = KVCache() if window is None else RotatingKVCache(window)
    part.keys, part.values, part.offset = keys, values, length
    if window is not None:
        part._idx = keys.shape[2]
    return part


def shed(part: Any) -> list[mx.array]:
    """Drops what a chunk has left in a sliding layer beyond its window. Gives the new arrays, to be evaluated."""
    if type(part) is not RotatingKVCache or part.keep or part.keys is None or part.keys.shape[2] <= part.max_size:
        return []
    part.keys, part.values = (mx.contiguous(array[..., -part.max_size :, :]) for array in in_order(part))
    part._idx = part.keys.shape[2]
    return [part.keys, part.values]


def can_cut(part: Any, count: int) -> bool:
    """Whether a layer's cache would still hold all that attention needs, without its last `count` tokens."""
    if type(part) is not RotatingKVCache:
        return type(part) is KVCache
    if part.is_trimmable():
        return True
    held = cast(mx.array, part.keys).shape[2]
    return bool(part._idx == held and (held == part.offset or held - count >= part.max_size))


def cut(part: Any, count: int) -> None:
    """mlx-lm refuses to trim a window that is full, even where `can_cut` shows that it is safe."""
    if not part.is_trimmable():
        part.keys, part.values = part.keys[..., :-count, :], part.values[..., :-count, :]
    part.trim(count)
