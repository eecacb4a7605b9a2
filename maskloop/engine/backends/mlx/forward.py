"""One forward pass over several rows: ragged where the model allows it, else a row at a time."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from maskloop.engine.backends.mlx.allocator import Allocator
from maskloop.engine.backends.mlx.cache import LayerCaches
from maskloop.engine.backends.mlx.head import Head
from maskloop.engine.backends.mlx.modules import Module
from maskloop.engine.backends.mlx.ragged import RaggedModel
from maskloop.engine.backends.protocol import Segment, TokenIds
from maskloop.log import logger
from maskloop.sizing import device

_PROBE = (([3, 1, 4], [5]), ([2, 7], [6, 8]))
"""Two rows, two steps each. The lengths differ, so a position or a mask that leaks between rows shows."""

_FEW = (1024, 256, 32)
_LEAST_GAIN = 2
"""The head is narrowed up to the first of those numbers of tokens at which it measures this many times as fast."""


class MlxForward:
    """Takes the model over, and probes it to learn its width, and whether it can run ragged and narrowed."""

    def __init__(self, model: Module, *, asynchronous: bool = False) -> None:
        self.asynchronous = asynchronous
        self._model = RaggedModel(model)
        self._make_layers = partial(make_prompt_cache, model)
        self._tolerance = _tolerance(model)
        self.allocator = Allocator()
        self.few = 0
        self.ragged = False
        alone, cache = self._probe()
        self.width = alone.shape[-1]
        self.layout = cache.layout()
        self.ragged = True
        try:
            together, _ = self._probe()
            self._check_close(together, alone)
        except Exception as error:
            self.ragged = False
            logger().info("this model runs one row at a time", reason=str(error))
        self._head = Head(model, self.width)
        with suppress(Exception):  # Then it runs its whole head.
            self.few = self._probe_head()

    def new_cache(self) -> LayerCaches:
        return LayerCaches(self._make_layers, self.allocator)

    def forward(self, segments: Sequence[Segment[LayerCaches]]) -> Any:
        logits = self(segments).astype(mx.float32)
        states = [segment.cache.state() for segment in segments]
        if self.asynchronous:
            mx.async_eval(logits, states)
            return logits
        mx.eval(logits, states)
        return np.asarray(logits)

    def tidy(self) -> None:
        self.allocator.give_back()

    def close(self) -> None:
        pass

    def __call__(self, segments: Sequence[Segment[LayerCaches]]) -> mx.array:
        if len(segments) > 1 and not self.ragged:
            return mx.concatenate([self([segment]) for segment in segments])
        wanted: list[int] = []
        end = 0
        for segment in segments:
            segment.cache.make_room(len(segment.tokens))
            end += len(segment.tokens)
            wanted += range(end - segment.wanted, end)
        tokens, caches = (
            [segment.tokens for segment in segments],
            [segment.cache.layers for segment in segments],
        )
        ids = self._narrowed(segments)
        logits = self._run(tokens, caches, wanted or [0], ids)
        if ids is not None:
            logits, some = mx.zeros((len(wanted), self.width), logits.dtype), logits
            logits[:, mx.array(ids)] = some
        for segment in segments:
            segment.cache.advance(len(segment.tokens))
        # A new array, so that MLX never runs the output head for a pass that wants nothing from it.
        return logits if wanted else mx.zeros((0, logits.shape[-1]), logits.dtype)

    def _run(
        self, tokens: Sequence[Sequence[int]], caches: Sequence[list[Any]], wanted: list[int], ids: TokenIds | None
    ) -> mx.array:
        if ids is None:
            return self._model(tokens, caches, wanted)
        with ExitStack() as stack:
            return self._model(tokens, caches, wanted, lambda _: stack.enter_context(self._head.only(ids)))

    def _narrowed(self, segments: Sequence[Segment[LayerCaches]]) -> TokenIds | None:
        """The head reads its whole matrix for one position as for many, so all must do with few tokens."""
        known = [ids for segment in segments for ids in segment.only if ids is not None]
        if not known or len(known) < sum(segment.wanted for segment in segments):
            return None
        ids = np.unique(np.concatenate(known))
        return ids if len(ids) <= self.few else None

    def _probe_head(self) -> int:
        hidden: list[mx.array] = []
        whole = self._model([[1]], [self._make_layers()], [0], hidden.append)
        mx.eval(whole, hidden)
        seconds = self._head.seconds(hidden[0], None)
        for count in (count for count in _FEW if count < self.width):
            ids = np.linspace(0, self.width - 1, count).astype(np.intp)
            if self._head.seconds(hidden[0], ids) * _LEAST_GAIN < seconds:
                self._check_close(self._run([[1]], [self._make_layers()], [0], ids), whole[:, mx.array(ids)])
                return count
        return 0

    def _probe(self) -> tuple[mx.array, LayerCaches]:
        caches = [self.new_cache() for _ in _PROBE]
        steps = zip(*_PROBE, strict=True)
        logits = mx.concatenate(
            [self([Segment(*row, wanted=1) for row in zip(caches, step, strict=True)]) for step in steps]
        )
        mx.eval(logits)
        return logits, caches[0]

    def _check_close(self, logits: mx.array, expected: mx.array) -> None:
        error = mx.linalg.norm((logits - expected).astype(mx.float32)) / mx.linalg.norm(expected.astype(mx.float32))
        if not float(error) <= self._tolerance:
            raise ValueError(f"logits differ by {float(error):.2%}")


def _tolerance(model: Module) -> float:
    """How far rounding alone may move the logits when a pass changes its shape. A leak between rows moves them more."""
    weights: Any = tree_flatten(model.parameters())
    if any(weight.dtype in (mx.float16, mx.bfloat16) for _, weight in weights):
        return 0.05  # In 16 bits it is a percent or two, even if the model widens its logits at the end.
    # A GPU may multiply in TF32, if the program asks for that or has used MLX before us. It has 3 bits over bfloat16.
    return 0.05 / 2**3 if device.on_gpu() else 1e-4
