"""Finds which of a matrix's inputs are large, so that quantising to 4 bits can spare their weights.

A weight's error counts in proportion to its input, and a few inputs are many times the rest. So before a matrix is
rounded, each input's weights are multiplied by the root of its size, and at run time the input is divided by that. This
is the idea of AWQ (Lin et al., 2023). The large inputs are much the same for any text, so random tokens serve as well
as real ones, and favour no language.
"""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskloop import limits
from maskloop.engine.backends.cpu.cache import BlockCache, Shape
from maskloop.engine.backends.cpu.family import is_packable
from maskloop.engine.backends.cpu.jobs import CLayer, CModel, CPass, CSegment, Floats, address
from maskloop.engine.backends.cpu.kernel import Kernel
from maskloop.engine.backends.cpu.matrix import PackedMatrix, Stored
from maskloop.engine.backends.cpu.memory import Arena
from maskloop.sizing.model.cache import paged_cache

CALIBRATED_BITS = 4

_READS_AS = {"key": "query", "value": "query", "gate": "up"}
"""These matrices have another's inputs. With its balance too, they share the work of quantising them."""


def needs_calibration(network: Any, quantize: int | None) -> bool:
    layers = ((path, layer) for path, layer in network.named_modules() if "weight" in layer and is_packable(layer))
    return any(Stored.of(layer).narrowed(path, quantize) == CALIBRATED_BITS for path, layer in layers)


def sample_tokens(vocabulary: int, bos: int | None) -> NDArray[np.intp]:
    """`[2, tokens]`, the same every time. A text's first token has the largest inputs of all, and only some models
    start with their `bos`, so one row does and one doesn't. The lower ids of a vocabulary are its commoner tokens."""
    golden = (5**0.5 - 1) / 2  # Its multiples spread evenly, and depend on no library's generator.
    shares = np.arange(1, 2 * limits.CALIBRATION_TOKENS + 1) * golden % 1
    tokens = (shares * max(vocabulary // 3, 1)).astype(np.intp).reshape(2, -1)
    if bos is not None and 0 <= bos < vocabulary:
        tokens[0, 0] = bos
    return tokens


def balance_for(squares: Floats) -> Floats | None:
    """From each input's sum of squares, what to multiply it by. An input that the sample left small is treated almost
    as a middling one, since another text may use it. None if the sample shows nothing."""
    middling = np.median(squares)
    if not (np.isfinite(squares).all() and middling > 0):
        return None
    balance: Floats = ((1 + squares.astype(np.float64) / middling) ** -0.25).astype(np.float32)
    return balance


class Calibration:
    """Takes the sample through the decoder a layer at a time, as the layers are read."""

    def __init__(self, kernel: Kernel, model: CModel, embedded: Floats) -> None:
        """`embedded` is `[rows, tokens, width]`."""
        self._kernel, self._hidden = kernel, embedded * np.float32(model.embedding_scale)
        self._arena = Arena()
        self._model = CModel.from_buffer_copy(model)
        self._model.depth, self._model.sliding_depth = 1, 0

    def run(self, layer: CLayer, matrices: Mapping[str, tuple[Stored, int | None]]) -> dict[str, Floats | None]:
        """Runs the next layer, which has all but its matrices. Returns the balance for each of those."""
        layer = CLayer.from_buffer_copy(layer)
        self._arena.start_again()
        layer.slides = layer.ordinal = 0  # The sample is shorter than any real window.
        trial = {name: PackedMatrix(self._kernel, stored, arena=self._arena) for name, (stored, _) in matrices.items()}
        squares = {name: np.zeros(matrix.inputs, np.float32) for name, matrix in trial.items() if name not in _READS_AS}
        for name, matrix in trial.items():
            matrix.job.squares = address(squares.get(name))
            setattr(layer, name, matrix.job)
        self._model.layers = ctypes.addressof(layer)

        rows, tokens, _ = self._hidden.shape
        shape = Shape.of(paged_cache([(self._model.groups, self._model.head_size, None)]))
        caches = [BlockCache(shape) for _ in range(rows)]
        segments = (CSegment * rows)(*(cache.make_room(tokens, tokens) for cache in caches))
        job = CPass(ctypes.addressof(segments), hidden=address(self._hidden), segment_count=rows, count=rows * tokens)
        if not self._kernel.calls.decode(self._kernel.pool, self._model, job):
            raise MemoryError
        balances = {name: balance_for(each) for name, each in squares.items()}
        return {
            name: balances[_READS_AS.get(name, name)] for name, (_, bits) in matrices.items() if bits == CALIBRATED_BITS
        }
