"""Operations on `[positions, vocab]` logits. Each leaves its input as it was.

They are written once, against the functions that numpy and MLX share. On an MLX array they only add to the graph of the
pass, so that a whole step is one evaluation.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from types import ModuleType
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from maskloop.engine.backends.protocol import Array
from maskloop.grammar.protocol import Vocabulary

GROUP = 64
"""The vocabulary is split into groups of this many tokens, so that work on all of it can start with the groups."""

_LOWEST, _MOST_RAISED = -1e30, 60
"""These bounds keep sums finite where nearly every token is forbidden."""

_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little").astype(bool)
_CEILINGS = np.where(_BITS, np.float32(np.inf), np.float32(-np.inf))
"""Both are `[256, 8]`: what each byte of a packed mask means for its eight tokens."""

Sparse = Mapping[int, NDArray[Any]]
"""For some positions, a value for each of a few tokens."""


def library(logits: Array) -> ModuleType:
    return mx if isinstance(logits, mx.array) else np


def rows(logits: Array, positions: Sequence[int]) -> Array:
    """The logits at `positions`, which must be in rising order."""
    return logits if len(positions) == len(logits) else logits[library(logits).array(list(positions))]


def column(like: Array, values: Sequence[float]) -> Array:
    """`[positions, 1]`, to apply a setting to each position."""
    return library(like).array(np.array(values, np.float32)[:, None])


def at(logits: Array, tokens: Array) -> Array:
    """`[positions]`: the logit of one token at each."""
    return library(logits).take_along_axis(logits, tokens[:, None], axis=1)[:, 0]


def log_total(logits: Array) -> Array:
    """`[positions]`: the logarithm of the sum of their exponentials."""
    xp, peak = library(logits), logits.max(axis=1, keepdims=True)
    return peak[:, 0] + xp.log(xp.exp(logits - peak).sum(axis=1))


def biased(logits: Array, tokens: Sparse, amounts: Sparse) -> Array:
    places = _places(logits, tokens)
    return _put(logits, places, logits.reshape(-1)[places] + _joined(logits, amounts))


def penalised(logits: Array, tokens: Sparse, factors: Sparse, amounts: Sparse) -> Array:
    """Each logit is made less likely by its factor, and then lowered by its amount."""
    places, factor = _places(logits, tokens), _joined(logits, factors)
    old = logits.reshape(-1)[places]
    return _put(logits, places, library(logits).where(old > 0, old / factor, old * factor) - _joined(logits, amounts))


def masked(logits: Array, masks: Sequence[bytes | None]) -> Array:
    """A forbidden logit becomes -inf, whatever it was: a pass may not even have computed it."""
    if not any(masks):
        return logits
    count, width = logits.shape
    anything = b"\xff" * len(next(filter(None, masks)))
    packed = np.frombuffer(b"".join(mask or anything for mask in masks), np.uint8)
    if isinstance(logits, mx.array):
        return mx.where(_bits()[mx.array(packed)].reshape(count, -1)[:, :width], logits, -mx.inf)
    ceilings = _CEILINGS.take(packed, axis=0, mode="wrap").reshape(count, -1)[:, :width]
    return np.fmin(ceilings, logits, out=ceilings)  # This takes a fraction of the time of `np.where`.


def pooled(logits: Array, allowed: Array, donors: Sparse, heirs: Sparse) -> Array:
    """The `allowed` logits, with the probability that each donor has in `logits` moved to its heir. Unlike the other
    operations, this may write to `allowed`, which must be what `masked` has just given."""
    givers = _places(logits, donors)
    given = logits.reshape(-1)[givers]
    if not isinstance(logits, mx.array):
        flat = allowed.reshape(-1)
        np.logaddexp.at(flat, _places(logits, heirs), given)
        flat[givers] = -np.inf
        return flat.reshape(logits.shape)
    takers, taker_of = (mx.array(each) for each in np.unique(_flat(heirs, logits.shape[1]), return_inverse=True))
    own = allowed.reshape(-1)[takers]
    peaks = mx.maximum(own, _LOWEST).at[taker_of].maximum(given)
    totals = mx.exp(own - peaks).at[taker_of].add(mx.exp(given - peaks[taker_of]))
    return _put(_put(allowed, takers, peaks + mx.log(totals)), givers, -mx.inf)


def favouring_members(logits: Array, allowed: Array, positions: Sequence[int], vocabulary: Vocabulary) -> Array:
    """At these positions a bracket has just opened. Masks alone would weigh the closing bracket against the few legal
    starts of a member, and so favour an empty list. So a line break counts for a first member too, and so does any
    token that the model prefers to the closing bracket."""
    xp, before = library(logits), rows(allowed, positions)
    closers, breaks = xp.array(vocabulary.closing_brackets), xp.array(vocabulary.line_breaks, xp.int32)
    own, legal = xp.maximum(rows(logits, positions), _LOWEST), xp.maximum(before, _LOWEST)
    counted = xp.where((own > log_total(own[:, closers])[:, None]) | (legal > _LOWEST), own, _LOWEST)
    counted[:, breaks] = own[:, breaks]
    unraised = xp.array([*vocabulary.closing_brackets, *vocabulary.string_ends])
    counted[:, unraised] = legal[:, unraised] = _LOWEST
    raised = before + xp.clip(log_total(counted) - log_total(legal), 0, _MOST_RAISED)[:, None]
    raised[:, unraised] = before[:, unraised]
    result = xp.array(allowed)
    result[xp.array(list(positions))] = raised
    return result


def largest(values: Array, count: int) -> tuple[Array, Array]:
    """`[positions, some]` values and their tokens, in no order, among which are the `count` largest. MLX partitions on
    a GPU by sorting, so this partitions only the groups' maxima: the largest values all lie in the groups with the
    largest maxima."""
    xp, (positions, width) = library(values), values.shape
    size = min(1 << max(width // count, 1).bit_length() // 2, GROUP)
    groups = _grouped(values, size, -np.inf)
    if count >= groups.shape[2]:
        return values, xp.broadcast_to(xp.arange(width), values.shape)
    best = xp.argpartition(-groups.max(axis=1), count - 1, axis=1)[:, None, :count]
    tokens = (best + xp.arange(size)[:, None] * groups.shape[2]).reshape(positions, -1)
    return xp.take_along_axis(groups.reshape(positions, -1), tokens, axis=1), tokens


def truncated(weights: Array, top_k: Sequence[int], top_p: Sequence[float], most: int) -> tuple[Array, Array]:
    """Keeps the `top_k` heaviest tokens (all for 0), then the fewest of those that have `top_p` of their weight. It
    examines only the `most` heaviest. Gives the weights, and the number of tokens kept at each position."""
    xp = library(weights)
    best = -xp.sort(-largest(weights, most)[0], axis=1)[:, :most]
    k, p = column(weights, top_k), column(weights, [p if p < 1 else np.inf for p in top_p])
    best = xp.where((xp.arange(best.shape[1]) < k) | (k == 0), best, 0)
    total = xp.where(k > 0, best.sum(axis=1, keepdims=True), weights.sum(axis=1, keepdims=True))
    is_kept = (xp.cumsum(best, axis=1) - best < p * total) & (best > 0)
    count = xp.maximum(is_kept.sum(axis=1, keepdims=True), 1)
    least = xp.take_along_axis(best, count - 1, axis=1)
    kept = weights >= least
    if xp is mx or np.count_nonzero(kept) > count.sum():  # Ties, which are common in 16 bits, go by id.
        room = count - (best > least).sum(axis=1, keepdims=True)
        kept = (weights > least) | (kept & (xp.cumsum((weights == least).astype(xp.int32), axis=1) <= room))
    return weights * kept, count[:, 0]


def drawn(weights: Array, keys: Sequence[Sequence[int]]) -> Array:
    """`[positions]` tokens, each drawn in proportion to its weight, with noise that depends on its key alone. The
    largest weight, once each is divided by exponential noise, is a fair draw that rounding seldom changes. Drawing a
    group first, and then a token in it, needs far less noise than the vocabulary is wide."""
    xp, groups = library(weights), _grouped(weights, GROUP, 0)
    count = groups.shape[2]
    noise = np.stack([np.random.default_rng(key).standard_exponential(count + GROUP, np.float32) for key in keys])
    noise = xp.array(np.maximum(noise, 1e-30))
    group = (groups.sum(axis=1) / noise[:, :count]).argmax(axis=1)
    members = xp.take_along_axis(groups, group[:, None, None], axis=2)[:, :, 0]
    return (members / noise[:, count:]).argmax(axis=1) * count + group


def _grouped(values: Array, size: int, filler: float) -> Array:
    """`[positions, size, groups]`. A group's tokens lie far apart, so that a sum over each runs along memory."""
    if spare := -values.shape[1] % size:
        values = library(values).pad(values, [(0, 0), (0, spare)], constant_values=filler)
    return values.reshape(len(values), size, -1)


def _flat(tokens: Sparse, width: int) -> NDArray[np.int32]:
    return np.concatenate([ids + position * width for position, ids in tokens.items()], dtype=np.int32)


def _places(logits: Array, tokens: Sparse) -> Array:
    """Indices into the flattened logits."""
    return library(logits).array(_flat(tokens, logits.shape[1]))


def _joined(like: Array, values: Sparse) -> Array:
    return library(like).array(np.concatenate(list(values.values()), dtype=np.float32))


def _put(logits: Array, places: Array, values: Array) -> Array:
    flat = library(logits).array(logits).reshape(-1)
    flat[places] = values
    return flat.reshape(logits.shape)


@cache
def _bits() -> mx.array:
    return mx.array(_BITS)
