"""The stages of the sampler. Each maps `[vocab]` logits to new logits, and leaves its input as it was."""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from types import ModuleType

import numpy as np

from maskloop.engine.arrays import Array, Backend, log_total
from maskloop.errors import ConstraintError
from maskloop.grammar.match.pooling import may_be_empty, unbiased
from maskloop.grammar.protocol import Matcher, Position, Sampling, Vocabulary

_LEAST_LEFT = 1e-6
"""Float32 can't tell a smaller remainder from none, and only a mask may rule a token out."""
_LOWEST, _MOST_RAISED = -1e30, 60
"""They keep sums finite where every token but a bracket is banned."""


class Stage:
    """The defaults suit a stage with no state."""

    def apply(self, logits: Array) -> Array:
        raise NotImplementedError

    def accept(self, token: int) -> None:
        """`token` was chosen."""

    def rollback(self, count: int) -> None:
        """Forget the last `count` tokens."""


class GrammarStage(Stage):
    """Applies masks that were filled ahead, one for each position of the step."""

    def __init__(
        self, backend: Backend, vocabulary: Vocabulary, matcher: Matcher, bias: Mapping[int, float], *, pooled: bool
    ) -> None:
        self._backend = backend
        self._vocabulary = vocabulary
        self._bias = bias
        self._pooled = pooled
        self.matcher = matcher
        self.positions: deque[Position] = deque()

    def allow(self, logits: Array, position: Position, *, pooled: bool = True) -> Array:
        if position.mask is None:
            return logits
        if not (pooled and self._pooled):
            return self._backend.allow(logits, position.mask)
        pools = unbiased(position.pools, self._bias) if position.pools and self._bias else position.pools
        masked = self._backend.allow(logits, position.mask, pools)
        return self._for_a_first_member(logits, masked) if may_be_empty(position, self._vocabulary) else masked

    def _for_a_first_member(self, logits: Array, masked: Array) -> Array:
        """After an opening bracket, a line break counts for a first member, and so does any token that the model
        prefers to closing it. Masks alone would weigh the closing bracket against the few legal starts."""
        xp, vocabulary = self._backend.xp, self._vocabulary
        closers, breaks = xp.array(vocabulary.closing_brackets), xp.array(vocabulary.line_breaks, xp.int32)
        own, legal = xp.maximum(logits, _LOWEST), xp.maximum(masked, _LOWEST)
        counted = xp.where((own > log_total(xp, own[closers])) | (legal > _LOWEST), own, _LOWEST)
        counted[breaks] = own[breaks]
        unraised = xp.array([*vocabulary.closing_brackets, *vocabulary.string_ends])
        counted[unraised] = legal[unraised] = _LOWEST
        gain = xp.clip(log_total(xp, counted) - log_total(xp, legal), 0, _MOST_RAISED)
        raised = masked + gain
        raised[unraised] = masked[unraised]
        return raised

    def accept(self, token: int) -> None:
        if not self.matcher.accept(token):
            raise ConstraintError(f"the grammar rejects token {token}, which its own mask allowed")
        self.positions.popleft()

    def rollback(self, count: int) -> None:
        self.matcher.rollback(count)
        self.positions.clear()


class Ban(Stage):
    def __init__(self, xp: ModuleType, tokens: Sequence[int]) -> None:
        self._xp = xp
        self._tokens = xp.array(list(tokens))

    def apply(self, logits: Array) -> Array:
        logits = self._xp.array(logits)
        logits[self._tokens] = -math.inf
        return logits


class Only(Stage):
    def __init__(self, xp: ModuleType, tokens: Sequence[int]) -> None:
        self._xp = xp
        self._tokens = xp.array(list(tokens))

    def apply(self, logits: Array) -> Array:
        kept = self._xp.full(logits.shape, -math.inf, logits.dtype)
        kept[self._tokens] = logits[self._tokens]
        return kept


class Bias(Stage):
    def __init__(self, xp: ModuleType, bias: Mapping[int, float]) -> None:
        self._xp = xp
        self._tokens = xp.array(list(bias))
        self._ids = np.array(list(bias))
        self._amounts = np.array(list(bias.values()), np.float32)

    def apply(self, logits: Array, mask: bytes | None = None) -> Array:
        """A token that the mask forbids gets no bias, or the model would seem to wish for it."""
        amounts = self._amounts
        if mask is not None:
            amounts = np.where(np.frombuffer(mask, np.uint8)[self._ids >> 3] >> (self._ids & 7) & 1, amounts, 0)
        logits = self._xp.array(logits)
        logits[self._tokens] = logits[self._tokens] + self._xp.array(amounts)
        return logits


class Penalties(Stage):
    """Repetition counts the prompt and the answer; presence and frequency count the answer alone.

    With a window, all three count only that many of the last tokens, wherever they are.
    """

    def __init__(self, xp: ModuleType, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._xp = xp
        self._sampling = sampling
        self._prompt = frozenset(prompt if sampling.repetition_penalty != 1 else ())
        self._lead = list(prompt[max(len(prompt) - (sampling.penalty_window or 0), 0) :])
        self._answer: list[int] = []
        self._counts: Counter[int] = Counter()

    def apply(self, logits: Array) -> Array:
        xp, sampling = self._xp, self._sampling
        if (window := sampling.penalty_window) is None:
            counted = self._counts
            seen = [*counted, *self._prompt.difference(counted)]
        else:
            counted = Counter((self._lead + self._answer[-window:])[-window:] if window else ())
            seen = list(counted)
        if not seen:
            return logits
        tokens = xp.array(seen)
        counts = xp.array([*counted.values(), *[0] * (len(seen) - len(counted))], dtype=xp.float32)
        scores = logits[tokens]
        scores = xp.where(scores > 0, scores / sampling.repetition_penalty, scores * sampling.repetition_penalty)
        logits = xp.array(logits)
        logits[tokens] = (
            scores - counts * sampling.frequency_penalty - xp.minimum(counts, 1) * sampling.presence_penalty
        )
        return logits

    def accept(self, token: int) -> None:
        self._answer.append(token)
        self._counts[token] += 1

    def rollback(self, count: int) -> None:
        for _ in range(count):
            token = self._answer.pop()
            self._counts[token] -= 1
            if not self._counts[token]:
                del self._counts[token]


class _Path:
    """The tokens up to some position."""

    def __init__(self) -> None:
        self.onward: dict[int, _Path] = {}
        self.share = 1.0
        """The probability of its last token, when that was last chosen."""
        self.discount = 0.0


class Discount(Stage):
    """Takes from each token the probability that went through it to a value which was then forbidden.

    With a ban alone, the model would start the same value again, and be forced to garble its end.
    """

    def __init__(self, xp: ModuleType) -> None:
        self._xp = xp
        self._paths = [_Path()]

    def apply(self, logits: Array) -> Array:
        discounts = {token: path.discount for token, path in self._paths[-1].onward.items() if path.discount}
        return Bias(self._xp, discounts).apply(logits) if discounts else logits

    def accept(self, token: int) -> None:
        self._paths.append(self._paths[-1].onward.setdefault(token, _Path()))

    def rollback(self, count: int) -> None:
        del self._paths[len(self._paths) - count :]

    def note(self, share: float) -> None:
        """Of the last token."""
        self._paths[-1].share = share

    def blame(self, back: int, choices: Sequence[int]) -> None:
        """Of the last `back` tokens, these led to a breach. The rest were only ways to spell what had to come."""
        lost = 1.0
        for path in (self._paths[index - back] for index in reversed(choices)):
            path.discount += math.log(max(1 - lost, _LEAST_LEFT))
            lost *= path.share


class Temperature(Stage):
    """Also moves the best logit to 0, which the filters after it rely on."""

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature

    def apply(self, logits: Array) -> Array:
        return (logits - logits.max()) / self._temperature


class TopK(Stage):
    def __init__(self, xp: ModuleType, k: int) -> None:
        self._xp = xp
        self._k = k

    def apply(self, logits: Array) -> Array:
        if self._k >= logits.size:
            return logits
        least = self._xp.sort(logits)[-self._k]
        return _keep_best(self._xp, logits, self._k, least)


class TopP(Stage):
    """Keeps the fewest best tokens whose probabilities reach `p`, and always the best one."""

    def __init__(self, xp: ModuleType, p: float) -> None:
        self._xp = xp
        self._p = p

    def apply(self, logits: Array) -> Array:
        xp = self._xp
        # Summed from the unlikely end, where float32 would otherwise lose the small terms.
        rising = xp.sort(logits)
        mass = xp.cumsum(xp.exp(rising))
        dropped = xp.minimum((mass <= mass[-1] * (1 - self._p)).sum(), logits.size - 1)
        return _keep_best(xp, logits, logits.size - dropped, rising[dropped])


class MinP(Stage):
    def __init__(self, xp: ModuleType, p: float) -> None:
        self._xp = xp
        self._least = math.log(p)

    def apply(self, logits: Array) -> Array:
        return self._xp.where(logits >= self._least, logits, -math.inf)


class Noise(Stage):
    """The best logit after Gumbel noise is a draw from the softmax.

    The noise depends only on the seed and the position, so neither the batch nor a rewind changes a draw.
    """

    def __init__(self, backend: Backend, seed: int) -> None:
        self._backend = backend
        self.seed = seed
        self._position = 0

    def apply(self, logits: Array) -> Array:
        return logits + self._backend.gumbel(self.seed, self._position, logits.size)

    def accept(self, token: int) -> None:
        self._position += 1

    def rollback(self, count: int) -> None:
        self._position -= count


def _keep_best(xp: ModuleType, logits: Array, count: Array, least: Array) -> Array:
    """Exactly `count` tokens, of which `least` is the lowest logit. Ties, common in 16 bits, go by id."""
    above, tied = logits > least, logits == least
    kept = above | (tied & (xp.cumsum(tied) <= count - above.sum()))
    return xp.where(kept, logits, -math.inf)
