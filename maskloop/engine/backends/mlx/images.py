"""Gives an unmodified mlx-lm model what tokens can't: a tile's features, and positions in three dimensions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import numpy as np

from maskloop.engine.backends.mlx.internals import Module
from maskloop.engine.backends.mlx.ragged import RaggedModel
from maskloop.engine.backends.protocol import Positions, Segment, packed_features, packed_positions


class ImageHooks:
    """It wraps the embedding, the layers and the rotary embeddings of a model of Llama's build. Outside `given`, and
    in a pass that has no images, they do as they always did."""

    def __init__(self, ragged: RaggedModel) -> None:
        self._ragged = ragged
        self._features: tuple[mx.array, mx.array] | None = None
        """The packed tokens that have features, and those features."""
        self._positions: Positions | None = None
        model = ragged.model
        self._depths = {id(layer): depth for depth, layer in enumerate(model.layers, 1)}
        ragged.wrap(next(each for path, each in model.named_modules() if path.endswith("embed_tokens")), self._embed)
        for layer in model.layers:
            ragged.wrap(layer, self._add)
            ragged.wrap(layer.self_attn.rope, self._rotate)

    @contextmanager
    def given(self, packed: Sequence[Segment[Any]]) -> Iterator[None]:
        """`packed` are a pass's segments, in the order of its tokens."""
        if features := packed_features(packed):
            self._features = mx.array(features[0], mx.int32), mx.concatenate(features[1], axis=1)
        self._positions = packed_positions(packed)
        try:
            yield
        finally:
            self._features = self._positions = None

    def _embed(self, call: Callable[..., Any], layer: Module, ids: mx.array) -> Any:
        embedded = call(layer, ids)
        if self._features:
            tokens, features = self._features
            embedded[0, tokens] = features[0].astype(embedded.dtype)
        return embedded

    def _add(self, call: Callable[..., Any], layer: Module, *args: Any, **kwargs: Any) -> Any:
        hidden, depth = call(layer, *args, **kwargs), self._depths[id(layer)]
        if self._features and depth < len(self._features[1]):
            tokens, features = self._features
            hidden = hidden.at[0, tokens].add(features[depth].astype(hidden.dtype))
        return hidden

    def _rotate(self, call: Callable[..., Any], rope: Module, x: mx.array, offset: Any = 0) -> Any:
        """`x` is `[rows, heads, width, size]`. Text after an image needs only another offset for each row."""
        if self._positions is None:
            return call(rope, x, offset)
        (packed, axes), indices = self._positions, self._ragged.current_places()
        rows, heads, width, size = x.shape
        places = packed[None] if indices is None else packed[indices]
        is_real = np.ones((rows, width), bool) if indices is None else indices >= 0
        firsts = places[:, 0, 0]
        if (places == (firsts[:, None] + np.arange(width))[..., None])[is_real].all():
            return call(rope, x, int(firsts[0]) if rows == 1 else mx.array(firsts, mx.int32))
        by_token = x.swapaxes(1, 2).reshape(rows * width, heads, 1, size)
        time, row, column = (call(rope, by_token, mx.array(places[..., i].ravel(), mx.int32)) for i in range(3))
        axis = mx.array(np.tile(axes, 2), mx.int32)
        rotated = mx.where(axis == 0, time, mx.where(axis == 1, row, column))
        return rotated.reshape(rows, width, heads, size).swapaxes(1, 2)
