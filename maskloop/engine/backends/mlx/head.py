"""Runs an mlx-lm model's output head for a few tokens only.

While it is narrowed, the head's layer holds those tokens' rows of its matrix. The model still applies it, and whatever
it does to the logits afterwards.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

from maskloop.engine.backends.cpu.layers import PackedEmbedding, PackedLinear
from maskloop.engine.backends.mlx.internals import Module
from maskloop.engine.backends.protocol import TokenIds

_PACKED = (PackedLinear, PackedEmbedding)
_TIMINGS = 3


class Head:
    def __init__(self, model: Module, width: int) -> None:
        """The head is one of the layers with `width` rows. MLX computes nothing for those that go unused."""
        self._layers: list[Any] = [layer for layer in model.modules() if _rows(layer) == width]

    @contextmanager
    def only(self, ids: TokenIds) -> Iterator[None]:
        """Narrows the head to these tokens. Enter it after the embedding has run, as that may be the same layer."""
        whole = [dict(layer) for layer in self._layers]
        try:
            for layer in self._layers:
                if isinstance(layer, _PACKED):
                    layer.only = ids
                else:
                    rows = {name: array[mx.array(ids)] for name, array in layer.items() if isinstance(array, mx.array)}
                    dict.update(layer, rows)
            yield
        finally:
            for layer, arrays in zip(self._layers, whole, strict=True):
                if isinstance(layer, _PACKED):
                    layer.only = None
                dict.update(layer, arrays)

    def seconds(self, hidden: mx.array, ids: TokenIds | None) -> float:
        """The head's best time for one position, with these tokens or with all."""
        layer, best = self._layers[0], float("inf")
        apply = getattr(layer, "as_linear", layer)
        for _ in range(_TIMINGS):
            started = time.perf_counter()
            if ids is None:
                mx.eval(apply(hidden))
            else:
                with self.only(ids):
                    mx.eval(apply(hidden))
            best = min(best, time.perf_counter() - started)
        return best


def _rows(layer: Any) -> int | None:
    if isinstance(layer, _PACKED):
        return layer.matrix.outputs
    return int(layer["weight"].shape[0]) if "weight" in layer and layer["weight"].ndim == 2 else None
