"""One forward pass over several rows: ragged where the model allows it, else a row at a time."""

from collections.abc import Sequence
from functools import partial

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from maskloop.engine.cache import LayerCaches
from maskloop.engine.freed import Freed
from maskloop.engine.modules import Module
from maskloop.engine.passes import Segment
from maskloop.engine.ragged import RaggedModel
from maskloop.log import logger

_PROBE = (([3, 1, 4], [5]), ([2, 7], [6, 8]))
"""Two rows, two steps each. The lengths differ, so a position or a mask that leaks between rows shows."""


class MlxForward:
    """Takes the model over, and probes it to learn its width and whether it can run ragged."""

    def __init__(self, model: Module) -> None:
        self._model = RaggedModel(model)
        self._make_layers = partial(make_prompt_cache, model)
        self.freed = Freed()
        self.few = 0
        self.ragged = False
        alone, cache = self._probe()
        self.width = alone.shape[-1]
        self.layout = cache.layout()
        self.ragged = True
        try:
            together, _ = self._probe()
            error = mx.linalg.norm((together - alone).astype(mx.float32)) / mx.linalg.norm(alone.astype(mx.float32))
            # In 16 bits, a different shape alone changes the rounding by a percent or two.
            if not float(error) <= (1e-4 if alone.dtype == mx.float32 else 0.05):
                raise ValueError(f"logits differ by {float(error):.2%}")
        except Exception as error:
            self.ragged = False
            logger().info("this model runs one row at a time", reason=str(error))

    def new_cache(self) -> LayerCaches:
        return LayerCaches(self._make_layers, self.freed)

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
        logits = self._model(tokens, caches, wanted or [0])
        for segment in segments:
            segment.cache.advance(len(segment.tokens))
        # A new array, so that MLX never runs the output head for a pass that wants nothing from it.
        return logits if wanted else mx.zeros((0, logits.shape[-1]), logits.dtype)

    def _probe(self) -> tuple[mx.array, LayerCaches]:
        caches = [self.new_cache() for _ in _PROBE]
        steps = zip(*_PROBE, strict=True)
        logits = mx.concatenate(
            [self([Segment(*row, wanted=1) for row in zip(caches, step, strict=True)]) for step in steps]
        )
        mx.eval(logits)
        return logits, caches[0]
