"""One row's chain of stages: logit bias, penalties, grammar, temperature, top-k, top-p, min-p."""

import math
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from maskloop.engine import stages
from maskloop.engine.arrays import Array, Backend, log_total, on_host
from maskloop.errors import ModelError
from maskloop.grammar.match.pooling import unpacked
from maskloop.grammar.protocol import Matcher, Position, Sampling, Vocabulary, Weight
from maskloop.grammar.steering.in_engine.inquiry import Odds, Path, log_sum
from maskloop.types import Alternatives, Logprob, with_alternatives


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
    watched: tuple[Array, ...] = ()
    """Under a grammar: the likeliest token with no mask, and the logits before and after the mask."""

    @property
    def arrays(self) -> list[Array]:
        return [self.token, self.peak, *self.logprobs, *self.weight, *self.share, *self.watched]


class Sampler:
    """`matcher` is None only for free text. Logprobs are read after the mask, before the temperature."""

    def __init__(
        self,
        backend: Backend,
        vocabulary: Vocabulary,
        sampling: Sampling,
        prompt: Sequence[int],
        matcher: Matcher | None,
        *,
        repairs: bool = False,
        pooled: bool = True,
    ) -> None:
        xp = self._xp = backend.xp
        self._token_bytes = vocabulary.tokens
        self._top = sampling.logprobs
        self._weighs = sampling.confidence
        self._banned = {token for token, bias in sampling.logit_bias.items() if bias == -math.inf}

        self._adjusting: list[stages.Stage] = []
        if matcher is None and vocabulary.padding_ids:
            self._adjusting.append(stages.Ban(xp, vocabulary.padding_ids))
        self._bias = stages.Bias(xp, sampling.logit_bias) if sampling.logit_bias else None
        if sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty:
            self._adjusting.append(stages.Penalties(xp, sampling, prompt))
        self.grammar = None
        if matcher is not None:
            self.grammar = stages.GrammarStage(backend, vocabulary, matcher, sampling.logit_bias, pooled=pooled)

        self.discount = stages.Discount(xp) if repairs else None
        self._drawing: list[stages.Stage] = []
        if not sampling.is_greedy:
            self._drawing.append(stages.Temperature(sampling.temperature))
            if sampling.top_k:
                self._drawing.append(stages.TopK(xp, sampling.top_k))
            if sampling.top_p < 1:
                self._drawing.append(stages.TopP(xp, sampling.top_p))
            if sampling.min_p:
                self._drawing.append(stages.MinP(xp, sampling.min_p))
            self._drawing.append(stages.Noise(backend, sampling.seed))
        self._stages = [*self._adjusting, *filter(None, [self.grammar, self.discount]), *self._drawing]
        self._tokens: list[int] = []

    def draw(self, logits: Array, among: Sequence[int] | None = None) -> Draw:
        """Choose from `[vocab]` logits, and `among` these tokens if the mask allows any. Changes no state."""
        with np.errstate(all="ignore"):  # `settle` reports logits that aren't finite.
            xp, raw = self._xp, logits
            own = self._adjusted(logits, self.grammar.positions[0].mask if self.grammar else None)
            logits, among = self._masked(own, among)
            scores, peak = logits, logits.max()
            discounted = logits = self.discount.apply(logits) if self.discount else logits
            logits = stages.Only(xp, among).apply(logits) if among else logits
            token = _through(self._drawing, logits).argmax()
            draw = Draw(token, peak, watched=(own.argmax(), own, scores) if self.grammar else ())
            if self.discount:
                draw = replace(draw, share=(discounted[token] - log_total(xp, discounted),))
            if self._top is None and not self._weighs:
                return draw
            logprobs = scores - peak - xp.log(xp.exp(scores - peak).sum())
            if self._weighs:
                draw = replace(draw, weight=(logprobs[token], self._allowed(raw)))
            if self._top is None:
                return draw
            count = min(self._top, scores.size)
            best = xp.argpartition(-logprobs, max(count - 1, 0))[:count]
            return replace(draw, logprobs=(logprobs[token], best, logprobs[best]))

    def commit(self, draw: Draw) -> tuple[int, Logprob | None, Weight | None]:
        """Accept a draw. Gives what `settle` does, and its weight if that was asked for."""
        token, logprob = self.settle(draw)
        self.accept(token)
        if self.discount:
            self.discount.note(math.exp(draw.share[0].item()))
        return token, logprob, Weight(*(each.item() for each in draw.weight)) if draw.weight else None

    def settle(self, draw: Draw) -> tuple[int, Logprob | None]:
        """The token of a draw, and its logprob if that was asked for."""
        if not math.isfinite(peak := draw.peak.item()):
            raise ModelError(f"no token can be chosen: the best logit among the allowed tokens is {peak}")
        token = int(draw.token.item())
        if not draw.logprobs:
            return token, None
        own, ids, values = (each.tolist() for each in draw.logprobs)
        best = sorted((-value, other) for other, value in zip(ids, values, strict=True) if value > -math.inf)
        others = array("I", [other for _, other in best])
        pieces = tuple(self._token_bytes[other] for other in others)
        top = Alternatives(others, pieces, array("f", [-value for value, _ in best]))
        return token, with_alternatives(Logprob(token=token, bytes=self._token_bytes[token], logprob=own), top)

    def accept(self, token: int) -> None:
        self._tokens.append(token)
        for stage in self._stages:
            stage.accept(token)

    def rollback(self, count: int) -> None:
        del self._tokens[len(self._tokens) - count :]
        for stage in self._stages:
            stage.rollback(count)

    def odds(self, start: int, path: Path, logits: Array, position: Position) -> Odds:
        """See `maskloop.grammar.steering.in_engine.inquiry.Model`."""
        with self._moved(start, path):
            own = self._adjusted(logits, position.mask)
            return normalised(own, self.grammar.allow(own, position) if self.grammar else own)

    def own_choice(self, start: int, path: Path, logits: Array) -> int:
        with self._moved(start, path):
            return int(_through(self._drawing, self._adjusted(logits, None)).argmax().item())

    @contextmanager
    def _moved(self, start: int, path: Path) -> Iterator[None]:
        """The penalties and the noise are as they would be after the path."""

        def move(back: int, tokens: Sequence[int]) -> None:
            for stage in (*self._adjusting, *self._drawing):
                stage.rollback(back)
                for token in tokens:
                    stage.accept(token)

        move(len(self._tokens) - start, path)
        try:
            with np.errstate(all="ignore"):
                yield
        finally:
            move(len(path), self._tokens[start:])

    def _adjusted(self, logits: Array, mask: bytes | None) -> Array:
        return _through(self._adjusting, self._bias.apply(logits, mask) if self._bias else logits)

    def _masked(self, logits: Array, among: Sequence[int] | None) -> tuple[Array, Sequence[int] | None]:
        """And those of `among` that may be chosen. If pooling would leave none of them, it is left out."""
        if self.grammar is None:
            return logits, among
        position = self.grammar.positions[0]
        among = among and [token for token in among if position.allows(token) and token not in self._banned]
        is_given_away = among and position.pools and np.isin(among, unpacked(position.pools)[0]).all()
        return self.grammar.allow(logits, position, pooled=not is_given_away), among

    def _allowed(self, logits: Array) -> Array:
        masked = self.grammar.allow(logits, self.grammar.positions[0], pooled=False) if self.grammar else logits
        return log_total(self._xp, masked) - log_total(self._xp, logits)


def normalised(own: Array, allowed: Array) -> Odds:
    own, allowed = on_host(own), on_host(allowed)
    with np.errstate(all="ignore"):
        total = np.float32(log_sum(own))
        return Odds(own - total, allowed - total)


def _through(chain: Sequence[stages.Stage], logits: Array) -> Array:
    for stage in chain:
        logits = stage.apply(logits)
    return logits
