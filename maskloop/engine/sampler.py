"""Chooses a token at each position of a step, for all sequences at once.

The order is: logit bias, penalties, the grammar's mask, pooling, temperature, top-k, top-p, min-p. Logprobs are read
before the temperature. A choice depends only on the logits, the seed and the tokens before it. So the positions of a
draft can be sampled together, and neither the batch nor a rewind changes a draw.
"""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from maskloop import limits
from maskloop.engine import logits as ops
from maskloop.engine.backends.protocol import Array, TokenIds
from maskloop.grammar.match.pooling import may_be_empty, unbiased, unpacked
from maskloop.grammar.protocol import FREE_POSITION, Position, SequenceSpec, Unconstrained, Vocabulary, Weight, mask_of
from maskloop.grammar.steering.in_engine.inquiry import Odds, Path, log_sum
from maskloop.types import Alternatives, Logprob, with_alternatives

_LEAST_LEFT = 1e-6
"""A discount leaves a token this share of its probability at least, since only a mask may rule a token out."""


class Draw(NamedTuple):
    """A position to sample. It follows the first `start` tokens of the sampler's answer, and then `path`."""

    sampler: "Sampler"
    start: int
    path: Path = ()
    position: Position = FREE_POSITION
    among: Sequence[int] | None = None
    """The token must be one of these, unless the mask or the bias forbids them all."""


@dataclass(slots=True)
class Sample:
    token: int
    peak: float
    """The best logit that the mask leaves. Unless it is finite, the token means nothing."""
    own: int
    """The likeliest token with no mask, if the position `is_watched`."""
    read_odds: Callable[[], Odds]
    is_valid: bool
    """False if `top_p` needed more candidates than were examined. The next draw will examine more."""
    logprob: Logprob | None = None
    weight: Weight | None = None
    share: float = 1.0
    """The token's probability, if the answer may be repaired."""

    def odds(self) -> Odds:
        """Copies the position's own row to the host, once, and lets go of the batch's arrays."""
        odds = self.read_odds()
        self.read_odds = lambda: odds
        return odds


class Sampler:
    """One sequence's settings. It reads the sequence's `answer`, and keeps no copy that would have to be rewound."""

    def __init__(self, spec: SequenceSpec, vocabulary: Vocabulary, answer: Sequence[int]) -> None:
        sampling = self.sampling = spec.sampling
        self.vocabulary = vocabulary
        self.pools = not spec.options
        self.repairs = False
        """Whether the answer may be sent back for breaking a rule, so that each token's `share` is needed."""
        self.top_k = sampling.top_k if sampling.top_k < len(vocabulary.tokens) else 0
        self.candidates = self.top_k or (limits.NUCLEUS_TOKENS if sampling.top_p < 1 else 0)
        """How many of the likeliest tokens top-k and top-p examine."""
        self.free_mask: bytes | None = None
        """Free text has no grammar to forbid the ids that only pad the logits."""
        if vocabulary.padding_ids and isinstance(spec.guide, Unconstrained) and not spec.thought:
            width = len(vocabulary.tokens)
            padding = int.from_bytes(mask_of(vocabulary.padding_ids, width), "little")
            self.free_mask = mask_of((), width, (1 << width) - 1 ^ padding)
        self.is_penalised = bool(
            sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        )
        self._answer, self._prompt = answer, spec.prompt_text
        self._prompt_ids = np.unique(np.array(self._prompt if sampling.repetition_penalty != 1 else (), np.intp))
        self._bias = _sparse(sampling.logit_bias)
        self._discounts: dict[int, dict[int, float]] = {}
        """For each start of the answer, by its hash: the logarithm by which some next tokens are lowered."""

    def odds(self, start: int, path: Path, logits: Array, position: Position) -> Odds:
        """See `maskloop.grammar.steering.in_engine.inquiry.PathSampler`."""
        draws = [Draw(self, start, path, position)]
        with np.errstate(all="ignore"):
            own = _adjusted(logits[None], draws)
            return _odds(own, _allowed(own, draws, [None]), 0)

    def own_choice(self, start: int, path: Path, logits: Array) -> int:
        draws = [Draw(self, start, path)]
        with np.errstate(all="ignore"):
            own = _adjusted(logits[None], draws)
            while True:
                tokens, kept = _chosen(own, draws)
                if self.had_enough(int(kept[0]), self.candidates):
                    return int(tokens[0])

    def had_enough(self, kept: int, candidates: int) -> bool:
        """Whether top-p stopped before it ran out of `candidates`. If not, it gets more from now on."""
        if self.top_k or kept < candidates or not 0 < candidates < len(self.vocabulary.tokens):
            return True
        self.candidates = candidates * limits.NUCLEUS_GROWTH
        return False

    def blame(self, choices: Sequence[int], shares: Sequence[float]) -> None:
        """The answer's tokens at these indices led to a value that is now banned. Each loses the probability that went
        through it to that value. With the ban alone, the model would start the value again and garble its end."""
        lost = 1.0
        for index in reversed(choices):
            discounts, token = self._discounts.setdefault(hash(self._before(index)), {}), self._answer[index]
            discounts[token] = discounts.get(token, 0) + math.log(max(1 - lost, _LEAST_LEFT))
            lost *= shares[index]

    def discounts(self, draw: Draw) -> tuple[TokenIds, NDArray[np.float32]] | None:
        found = self._discounts and self._discounts.get(hash(self._before(draw.start, draw.path)))
        return _sparse(found) if found else None

    def bias(self, mask: bytes | None) -> tuple[TokenIds, NDArray[np.float32]]:
        """A token that the mask forbids gets no bias, or the model would seem to wish for it."""
        ids, amounts = self._bias
        if mask is None:
            return ids, amounts
        return ids, np.where(np.frombuffer(mask, np.uint8)[ids >> 3] >> (ids & 7) & 1, amounts, np.float32(0))

    def penalties(self, draw: Draw) -> tuple[TokenIds, NDArray[Any], NDArray[Any]]:
        """Tokens, with a factor and an amount for each. Repetition counts the prompt and the answer; presence and
        frequency count the answer alone. With a window, all three count that many of the last tokens."""
        sampling, counted, uncounted = self.sampling, self._before(draw.start, draw.path), self._prompt_ids
        if (window := sampling.penalty_window) is not None:
            counted, uncounted = (self._prompt[-window:] + counted)[-window:] if window else (), uncounted[:0]
        ids, counts = np.unique(np.array(counted, np.intp), return_counts=True)
        ids = np.concatenate([ids, np.setdiff1d(uncounted, ids, assume_unique=True)])
        amounts = np.zeros(len(ids))
        amounts[: len(counts)] = counts * sampling.frequency_penalty + sampling.presence_penalty
        return ids, np.full(len(ids), sampling.repetition_penalty), amounts

    def _before(self, start: int, path: Path = ()) -> Path:
        return (*self._answer[:start], *path)


def sample(logits: Array, draws: Sequence[Draw]) -> list[Sample]:
    """`logits` are `[draws, vocab]`. If they are MLX's, this is the step's one blocking evaluation."""
    with np.errstate(all="ignore"):  # `Sample.peak` shows the logits that aren't finite.
        own = _adjusted(logits, draws)
        among = [_choosable(draw) for draw in draws]
        allowed = _allowed(own, draws, among)
        discounts = {i: pair for i, draw in enumerate(draws) if (pair := draw.sampler.discounts(draw))}
        discounted = ops.biased(allowed, *_unzipped(discounts)) if discounts else allowed
        narrowed = ops.masked(discounted, [mask_of(tokens, logits.shape[1]) if tokens else None for tokens in among])
        tokens, kept = _chosen(narrowed, draws)
        wanted = {"token": tokens, "kept": kept, "peak": allowed.max(axis=1), "own": tokens}

        # The rest is computed only for the positions that need it.
        watched = [i for i, draw in enumerate(draws) if is_watched(draw.position)]
        repaired = [i for i, draw in enumerate(draws) if draw.sampler.repairs]
        weighed = [i for i, draw in enumerate(draws) if draw.sampler.sampling.confidence]
        listed = _positions_by([draw.sampler.sampling.logprobs for draw in draws])
        if watched:
            wanted["own"] = own.argmax(axis=1)
        if repaired:
            wanted["share"] = _logprobs(discounted, tokens, repaired)[0]
        if weighed:
            raw = ops.rows(logits, weighed)
            unpooled = ops.masked(raw, [draws[i].position.mask for i in weighed])
            wanted["allowed"] = ops.log_total(unpooled) - ops.log_total(raw)
            wanted["chosen"] = _logprobs(allowed, tokens, weighed)[0]
        for count, positions in listed.items():  # One count at a time, so that no other row decides between ties.
            wanted[f"logprob {count}"], logprobs = _logprobs(allowed, tokens, positions)
            wanted[f"top {count}"], wanted[f"ids {count}"] = _best(logprobs, max(count, 1))
    odds = _evaluate(wanted, own, allowed, [i for i in watched if (slot := draws[i].position.slot) and not slot.free])
    found = {name: values.tolist() for name, values in wanted.items()}

    candidates = [draw.sampler.candidates for draw in draws]
    is_valid = [draw.sampler.had_enough(*pair) for draw, *pair in zip(draws, found["kept"], candidates, strict=True)]
    samples = list(map(Sample, found["token"], found["peak"], found["own"], odds, is_valid))
    for n, i in enumerate(repaired):
        samples[i].share = math.exp(found["share"][n])
    for n, i in enumerate(weighed):
        samples[i].weight = Weight(found["chosen"][n], found["allowed"][n])
    for count, positions in listed.items():
        for n, i in enumerate(positions):
            top = list(zip(found[f"top {count}"][n], found[f"ids {count}"][n], strict=True))[:count]
            samples[i].logprob = _logprob(
                draws[i].sampler.vocabulary, samples[i].token, found[f"logprob {count}"][n], top
            )
    return samples


def is_watched(position: Position) -> bool:
    """Whether it matters what the model would have written with no mask. Inside a key, it doesn't."""
    slot = position.slot
    return slot is not None and not (slot.is_key and slot.size)


def few_tokens(position: Position, most: int) -> TokenIds | None:
    """The ids whose logits a position reads, if there are some, and no more than `most`. One may come twice."""
    if position.mask is None or is_watched(position):
        return None
    packed = np.frombuffer(position.mask, np.uint8)
    if not 0 < np.count_nonzero(packed) <= most:
        return None
    (places,) = packed.nonzero()
    rows, bits = np.unpackbits(packed[places, None], axis=1, bitorder="little").nonzero()
    ids: TokenIds = places[rows] * 8 + bits
    if position.pools:
        ids = np.concatenate([ids, unpacked(position.pools)[0]])
    return ids if len(ids) <= most else None


def _adjusted(logits: Array, draws: Sequence[Draw]) -> Array:
    """After the caller's bias and penalties."""
    if bias := {i: d.sampler.bias(d.position.mask) for i, d in enumerate(draws) if d.sampler.sampling.logit_bias}:
        logits = ops.biased(logits, *_unzipped(bias))
    penalties = {i: draw.sampler.penalties(draw) for i, draw in enumerate(draws) if draw.sampler.is_penalised}
    if penalties := {i: found for i, found in penalties.items() if len(found[0])}:
        logits = ops.penalised(logits, *_unzipped(penalties))
    return logits


def _choosable(draw: Draw) -> list[int] | None:
    bias = draw.sampler.sampling.logit_bias
    return [t for t in draw.among if draw.position.allows(t) and bias.get(t) != -math.inf] if draw.among else None


def _allowed(own: Array, draws: Sequence[Draw], among: Sequence[Sequence[int] | None]) -> Array:
    """After masks and pooling. A position isn't pooled if that would leave none of the tokens that it must be among."""
    allowed = ops.masked(own, [draw.position.mask or draw.sampler.free_mask for draw in draws])
    pools, opened = {}, []
    for i, ((sampler, _, _, position, _), tokens) in enumerate(zip(draws, among, strict=True)):
        moves, bias = position.pools, sampler.sampling.logit_bias
        if not (sampler.pools and position.mask) or (tokens and moves and np.isin(tokens, unpacked(moves)[0]).all()):
            continue
        if moves := unbiased(moves, bias) if moves and bias else moves:
            pools[i] = tuple(unpacked(moves))
        if may_be_empty(position, sampler.vocabulary):
            opened.append(i)
    if pools:
        allowed = ops.pooled(own, allowed, *_unzipped(pools))
    return ops.favouring_members(own, allowed, opened, draws[0].sampler.vocabulary) if opened else allowed


def _chosen(logits: Array, draws: Sequence[Draw]) -> tuple[Array, Array]:
    """`[positions]` tokens, and `[positions]` counts of the tokens that top-k and top-p kept, or else 0."""
    xp, random = ops.library(logits), [i for i, draw in enumerate(draws) if not draw.sampler.sampling.is_greedy]
    kept = xp.zeros(len(draws), xp.int32)
    if not random:
        return logits.argmax(axis=1), kept
    scores, samplers = ops.rows(logits, random), [draws[i].sampler for i in random]
    temperatures = ops.column(logits, [sampler.sampling.temperature for sampler in samplers])
    weights = xp.exp((scores - scores.max(axis=1, keepdims=True)) / temperatures)
    # Positions with many candidates go apart, so that they don't widen the sort of the others.
    for cut in _positions_by(
        [s.candidates > limits.NUCLEUS_TOKENS if s.candidates else None for s in samplers]
    ).values():
        top_k, top_p = [samplers[n].top_k for n in cut], [samplers[n].sampling.top_p for n in cut]
        found = ops.truncated(ops.rows(weights, cut), top_k, top_p, max(samplers[n].candidates for n in cut))
        weights[xp.array(cut)], kept[xp.array([random[n] for n in cut])] = found
    if any(floors := [sampler.sampling.min_p for sampler in samplers]):
        weights = weights * (weights >= ops.column(logits, floors))
    tokens = ops.drawn(weights, [(draws[i].sampler.sampling.seed, draws[i].start + len(draws[i].path)) for i in random])
    if len(random) < len(draws):
        tokens, some = logits.argmax(axis=1), tokens
        tokens[xp.array(random)] = some
    return tokens, kept


def _positions_by(settings: Sequence[int | None]) -> dict[int, list[int]]:
    return {
        each: [i for i, other in enumerate(settings) if other == each] for each in set(settings) if each is not None
    }


def _logprobs(logits: Array, tokens: Array, positions: Sequence[int]) -> tuple[Array, Array]:
    """At these positions: that of the token, and those of the whole vocabulary."""
    logits = ops.rows(logits, positions)
    logprobs = logits - ops.log_total(logits)[:, None]
    return ops.at(logprobs, ops.rows(tokens, positions)), logprobs


def _best(logprobs: Array, count: int) -> tuple[Array, Array]:
    xp, (values, tokens) = ops.library(logprobs), ops.largest(logprobs, count)
    order = xp.argsort(-values, axis=1)[:, :count]
    return xp.take_along_axis(values, order, axis=1), xp.take_along_axis(tokens, order, axis=1)


def _logprob(vocabulary: Vocabulary, token: int, logprob: float, top: list[tuple[float, int]]) -> Logprob | None:
    if not math.isfinite(logprob):
        return None  # No token could be chosen, so the sequence will fail.
    best = sorted((-value, other) for value, other in top if value > -math.inf)
    others, pieces = array("I", [other for _, other in best]), vocabulary.tokens
    values = array("f", [-value for value, _ in best])
    alternatives = Alternatives(others, tuple(pieces[other] for other in others), values)
    return with_alternatives(Logprob(token=token, bytes=pieces[token], logprob=logprob), alternatives)


def _evaluate(wanted: dict[str, Array], own: Array, allowed: Array, read: list[int]) -> list[Callable[[], Odds]]:
    """Gives each position's `Sample.odds`. On a device, those likely to be `read` are fetched in this evaluation."""
    odds: list[Callable[[], Odds]] = [partial(_odds, own, allowed, i) for i in range(len(own))]
    if isinstance(own, mx.array):
        fetched = [ops.rows(each, read) for each in (own, allowed) if read]
        mx.eval(wanted, fetched)
        for n, i in enumerate(read):
            odds[i] = partial(lambda n: _odds(np.asarray(fetched[0]), np.asarray(fetched[1]), n), n)
    return odds


def _odds(own: Array, allowed: Array, position: int) -> Odds:
    own, allowed = np.asarray(own[position]), np.asarray(allowed[position])
    with np.errstate(all="ignore"):
        total = np.float32(log_sum(own))
        return Odds(own - total, allowed - total)


def _sparse(amounts: Any) -> tuple[TokenIds, NDArray[np.float32]]:
    return np.array(list(amounts), np.intp), np.array(list(amounts.values()), np.float32)


def _unzipped(by_position: dict[int, Any]) -> list[ops.Sparse]:
    """From a tuple of arrays for each position, to a mapping for each place in the tuples."""
    return [dict(zip(by_position, arrays, strict=True)) for arrays in zip(*by_position.values(), strict=True)]
