"""One row's chain of stages: grammar, logit bias, penalties, temperature, top-k, top-p, min-p."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from maskloop.engine import stages
from maskloop.engine.arrays import Array, Backend, log_total
from maskloop.errors import ModelError
from maskloop.protocols import Matcher, Sampling, Vocabulary, Weight
from maskloop.types import Logprob

_GREEDY_BELOW = 1e-5
"""Smaller temperatures choose as 0 does, but can overflow on the way."""


@dataclass(frozen=True)
class Draw:
    """A choice that may not have been computed yet, so that a whole batch's can be computed at once."""

    token: Array
    peak: Array
    """The best logit that the grammar and the bias leave."""
    logprobs: tuple[Array, ...] = ()
    """The token's log-probability, then the likeliest ids and theirs."""
    weight: tuple[Array, ...] = ()
    share: tuple[Array, ...] = ()
    """The token's log-probability after the discount."""

    @property
    def arrays(self) -> list[Array]:
        return [self.token, self.peak, *self.logprobs, *self.weight, *self.share]


class Sampler:
    """`matcher` is None only for free text. Logprobs are read after the penalties, before the temperature."""

    def __init__(
        self,
        backend: Backend,
        vocabulary: Vocabulary,
        sampling: Sampling,
        prompt: Sequence[int],
        matcher: Matcher | None,
        *,
        repairs: bool = False,
    ) -> None:
        xp = self._xp = backend.xp
        self._token_bytes = vocabulary.tokens
        self._top = sampling.logprobs
        self._weighs = sampling.confidence

        self._scoring: list[stages.Stage] = []
        if matcher is not None:
            # A bias speaks of single tokens, so each must stand for itself.
            self._scoring.append(stages.GrammarStage(backend, matcher, pooled=not sampling.logit_bias))
        elif vocabulary.padding_ids:
            self._scoring.append(stages.Ban(xp, vocabulary.padding_ids))
        if sampling.logit_bias:
            self._scoring.append(stages.Bias(xp, sampling.logit_bias))
        if sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty:
            self._scoring.append(stages.Penalties(xp, sampling, prompt))

        self.discount = stages.Discount(xp) if repairs else None
        self._drawing: list[stages.Stage] = []
        if sampling.temperature >= _GREEDY_BELOW:
            self._drawing.append(stages.Temperature(sampling.temperature))
            if sampling.top_k:
                self._drawing.append(stages.TopK(xp, sampling.top_k))
            if sampling.top_p < 1:
                self._drawing.append(stages.TopP(xp, sampling.top_p))
            if sampling.min_p:
                self._drawing.append(stages.MinP(xp, sampling.min_p))
            self._drawing.append(stages.Noise(backend, sampling.seed))
        self._stages = [*self._scoring, *filter(None, [self.discount]), *self._drawing]

    @property
    def grammar(self) -> stages.GrammarStage | None:
        first = self._scoring[0] if self._scoring else None
        return first if isinstance(first, stages.GrammarStage) else None

    def draw(self, logits: Array) -> Draw:
        """Choose from `[vocab]` logits. Changes no state."""
        with np.errstate(all="ignore"):  # `settle` reports logits that aren't finite.
            xp, raw = self._xp, logits
            for stage in self._scoring:
                logits = stage.apply(logits)
            scores, peak = logits, logits.max()
            discounted = logits = self.discount.apply(logits) if self.discount else logits
            for stage in self._drawing:
                logits = stage.apply(logits)
            token = logits.argmax()
            share = (discounted[token] - log_total(xp, discounted),) if self.discount else ()
            if self._top is None and not self._weighs:
                return Draw(token, peak, share=share)
            logprobs = scores - peak - xp.log(xp.exp(scores - peak).sum())
            weight = (logprobs[token], self._allowed(raw)) if self._weighs else ()
            if self._top is None:
                return Draw(token, peak, (), weight, share)
            count = min(self._top, scores.size)
            best = xp.argpartition(-logprobs, max(count - 1, 0))[:count]
            return Draw(token, peak, (logprobs[token], best, logprobs[best]), weight, share)

    def commit(self, draw: Draw) -> tuple[int, Logprob | None, Weight | None]:
        """Accept a draw. Gives what `settle` does, and its weight if that was asked for."""
        token, logprob = self.settle(draw)
        self.accept(token)
        if self.discount:
            self.discount.note(math.exp(draw.share[0].item()))
        return token, logprob, Weight(*(array.item() for array in draw.weight)) if draw.weight else None

    def settle(self, draw: Draw) -> tuple[int, Logprob | None]:
        """The token of a draw, and its logprob if that was asked for."""
        if not math.isfinite(peak := draw.peak.item()):
            raise ModelError(f"no token can be chosen: the best logit among the allowed tokens is {peak}")
        token = int(draw.token.item())
        if not draw.logprobs:
            return token, None
        own, ids, values = (array.tolist() for array in draw.logprobs)
        top = tuple(
            Logprob(token=other, bytes=self._token_bytes[other], logprob=value)
            for other, value in sorted(zip(ids, values, strict=True), key=lambda pair: (-pair[1], pair[0]))
            if value > -math.inf
        )
        return token, Logprob(token=token, bytes=self._token_bytes[token], logprob=own, top=top)

    def accept(self, token: int) -> None:
        for stage in self._stages:
            stage.accept(token)

    def rollback(self, count: int) -> None:
        for stage in self._stages:
            stage.rollback(count)

    def _allowed(self, logits: Array) -> Array:
        masked = self.grammar.mask_alone(logits) if self.grammar else logits
        return log_total(self._xp, masked) - log_total(self._xp, logits)
