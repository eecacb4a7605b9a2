"""What a loaded model's rows cost, read from its real layers and caches, and what a step really took."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from maskloop import limits
from maskloop.engine.backends.mlx.internals import Module
from maskloop.sizing.cost import Cost
from maskloop.sizing.model.cache import Cache
from maskloop.sizing.model.config import Config

_ACTIVATIONS = 4
"""For each output of a layer's matrices, the float32 values alive at once. MLX runs ahead of what it has freed."""
_SCAN_ACTIVATIONS = 16
"""The same, where a layer is recurrent."""
_SCORES = 3
"""Copies of attention's scores, as any model may compute them itself: scaled, masked, and after the softmax."""
_MASK_BYTES = 16
"""What building a mask takes, for each query and each key."""
_HEAD_LOGITS = 3
"""Copies of a position's logits before the sampler: as the head gives them, capped or scaled, and widened."""
_SAMPLER_LOGITS = 14
"""The sampler's own copies of them, when every stage is on."""
_SLIDING_COPIES = 4
"""Of a window that mlx-lm slides: the old one, put in order, trimmed, and joined to the new tokens."""

_excused = ContextVar("excused", default=0)


def layer_outputs(network: Module, config: Config) -> int:
    """The outputs of the widest layer's matrices, for one token. Call it before the weights are packed."""
    experts = config.number("num_experts_per_tok") or 8

    def outputs(layer: Module) -> int:
        weights: Any = tree_flatten(layer.parameters())
        shapes = [weight.shape for name, weight in weights if name.endswith("weight") and weight.ndim > 1]
        return sum(shape[-2] * (min(shape[0], experts) if len(shape) > 2 else 1) for shape in shapes)

    return max(map(outputs, network.layers))


def estimate(cache: Cache, config: Config, *, outputs: int, logits: int, asynchronous: bool) -> Cost:
    """For a model that MLX runs. `outputs` is from `layer_outputs`, and `logits` is the vocabulary's width."""
    heads = config.number("heads") or 64
    scores = _SCORES * 4 * heads
    expanded = heads * (config.number("qk_nope_head_dim") + config.number("v_head_dim"))
    return Cost(
        cache,
        token_bytes=(_SCAN_ACTIVATIONS if cache.state_bytes else _ACTIVATIONS) * 4 * outputs,
        seen_bytes=_ACTIVATIONS * 4 * expanded,
        pair_bytes=scores + _MASK_BYTES if cache.layers else 0,
        row_bytes=(_HEAD_LOGITS + _SAMPLER_LOGITS) * 4 * logits + cache.state_bytes,
        logit_bytes=_HEAD_LOGITS * 4 * logits,
        sampler_bytes=_SAMPLER_LOGITS * 4 * logits,
        sampler_positions=None if asynchronous else limits.SAMPLED_POSITIONS_CPU,
        growing_copies=1 if config.number("kv_lora_rank") else 0.5,  # Keys, then values; but a latent is most of both.
        sliding_copies=_SLIDING_COPIES,
    )


def estimate_decoder(cache: Cache, *, token_bytes: int, logits: int) -> Cost:
    """The decoder keeps no scores and grows without a copy. Any token of a pass may want logits, as a draft's do."""
    return Cost(
        cache,
        token_bytes=token_bytes + 4 * logits,
        row_bytes=(1 + _SAMPLER_LOGITS) * 4 * logits,
        sampler_bytes=_SAMPLER_LOGITS * 4 * logits,
        sampler_positions=limits.SAMPLED_POSITIONS_CPU,
    )


def excuse(nbytes: int) -> None:
    """The current step takes this much for a batch's padding, which must not be read as a row passing its estimate."""
    _excused.set(max(_excused.get(), nbytes))


class _Activity:
    """The steps, loads and unloads in progress. MLX counts memory for the whole process, so one model's would pass for
    another's work space."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = self._begun = 0

    @contextmanager
    def __call__(self) -> Iterator[Callable[[], bool]]:
        """Gives a call that says whether the block has had MLX to itself so far."""
        with self._lock:
            self._running += 1
            self._begun += 1
            began_alone, begun = self._running == 1, self._begun
        try:
            yield lambda: began_alone and self._begun == begun
        finally:
            with self._lock:
                self._running -= 1


using_mlx = _Activity()


def work_of(step: Callable[[], None]) -> int:
    """Runs the step, and returns the bytes that it took and gave back, or 0 if that can't be told. MLX's peak belongs
    to the whole program, so only loading resets it. A step is measured if it sets a new peak, as the first to pass the
    budget must, unless the program's other work with MLX has set a higher one, or another model was busy meanwhile."""
    with using_mlx() as is_alone:
        peak, before = mx.get_peak_memory(), mx.get_active_memory()
        _excused.set(0)
        step()
        new_peak, after = mx.get_peak_memory(), mx.get_active_memory()
        return max(new_peak - max(before, after) - _excused.get(), 0) if new_peak > peak and is_alone() else 0
