"""Finds the allowed value that the model finds likeliest as a whole, or draws one by its probability.

A mask renormalises at each token, so a legal start that leads only to absurd endings wins. Here a prefix is scored
by the product of its unmasked probabilities instead. A score only falls as its prefix grows, so the search may stop
once a finished value beats every open prefix.

Above temperature 0 a prefix is ranked by a random time: that of the first arrival among all its continuations, each
of which arrives at a rate equal to its probability. Times only rise as a prefix grows, so the same search finds the
first allowed value to arrive, which is an exact draw. This is A* sampling (Maddison, Tarlow and Minka, 2014).

The tokens that the sampler writes are the first path through the tree. For as long as that path is the best, which is
nearly always, the search costs no pass.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from maskloop import limits
from maskloop.grammar.protocol import Sampling
from maskloop.grammar.steering.inquiry import Inquiry, Path, log_sum

END = -1
"""Stands for all the tokens that end a value without adding to it."""
_TIE = 5e-5
"""What the sampler's own token wins by, so that rounding doesn't decide between equal values."""

Penalty = Callable[[bytes, bool], float]
"""What to take from the score of a text, given whether it is finished. It may only grow as the text does."""


class Step(NamedTuple):
    """A way to go on from a prefix."""

    token: int
    text: bytes
    finished: bool
    weight: float
    """Its log-probability, at the temperature."""
    sampled: float
    """The part of that by which the sampler would choose it. A forbidden token may count for the rest."""


@dataclass(eq=False)
class Prefix:
    path: Path
    text: bytes
    score: float = 0.0
    rank: float = 0.0
    """The score, or else minus the logarithm of its time."""
    finished: bool = False


class Tree:
    """The prefixes of one value. `start` tells its random times from those of the answer's other values."""

    def __init__(self, text: bytes, sampling: Sampling, start: int, *, listed: bool) -> None:
        self.root = Prefix((), text)
        self.is_whole = listed
        """Values are compared as wholes. Until then, the model's own tokens stand wherever the masks allow them."""
        self._sampling = sampling
        self._start = start
        self._open = {self.root.path: self.root}
        self._finished: list[Prefix] = []
        self._penalty: Penalty = lambda text, finished: 0
        # Above 1, tempered values outweigh their prefix, so that no prefix bounds what lies under it.
        self._unbounded = listed and sampling.temperature > 1 and not sampling.is_greedy

    def penalise(self, penalty: Penalty) -> None:
        """From now on, and for the prefixes so far. It may be set once."""
        self._penalty = penalty
        for prefix in (*self._open.values(), *self._finished):
            prefix.score -= (amount := penalty(prefix.text, prefix.finished))
            prefix.rank -= amount

    def open_at(self, path: Path) -> Prefix | None:
        return self._open.get(path)

    def expand(self, prefix: Prefix, steps: Sequence[Step], taken: int | None = None) -> dict[int, Prefix]:
        """Gives the longer prefixes by their tokens. `taken` is the one that the sampler chose, if it was here."""
        del self._open[prefix.path]
        paid, children = self._penalty(prefix.text, False), {}
        for step, rank in zip(steps, self._ranks(prefix, steps, taken), strict=True):
            more, tie = self._penalty(step.text, step.finished) - paid, _TIE * (step.token == taken)
            path, score = (*prefix.path, step.token), prefix.score + step.weight - more + tie
            child = children[step.token] = Prefix(path, step.text, score, rank - more + tie, step.finished)
            if step.finished:
                self._finished.append(child)
            else:
                self._open[path] = child
        return children

    def finish(self, prefix: Prefix) -> None:
        """It goes on as free text, so it stands for all that it begins."""
        del self._open[prefix.path]
        prefix.finished = True
        self._finished.append(prefix)
        if self._unbounded:
            prefix.rank = prefix.score + self._random(prefix, 1).gumbel()

    def best(self) -> Prefix | None:
        """Of the finished values."""
        return max(self._filtered() if self._filters else self._finished, key=_order, default=None)

    def rivals(self, of: Prefix | None) -> list[Prefix]:
        """The open prefixes that may lead to a better value, or to one that filters it out."""
        score = of.score if of and self._filters else math.inf
        return [each for each in self._open.values() if not of or each.rank > of.rank or each.score > score]

    def is_beaten(self, prefix: Prefix) -> bool:
        if self._sampling.is_greedy and not self.is_whole:
            return False
        best = self.best()
        is_outranked = best is not None and best is not prefix and (prefix.finished or best.rank > prefix.rank)
        return is_outranked or bool(self.rivals(prefix))

    @property
    def _filters(self) -> bool:
        sampling = self._sampling
        return self.is_whole and not sampling.is_greedy and bool(sampling.top_k or sampling.top_p < 1 or sampling.min_p)

    def _filtered(self) -> list[Prefix]:
        """`top_k`, `top_p` and `min_p`, over the values found."""
        sampling = self._sampling
        found = sorted(self._finished, key=lambda each: (-each.score, each.path))[: sampling.top_k or None]
        if not found:
            return []
        shares = np.exp(np.array([each.score for each in found]) - found[0].score)
        kept = (np.cumsum(shares) - shares < sampling.top_p * shares.sum()) & (shares >= sampling.min_p)
        return found[: max(int(kept.sum()), 1)]

    def _ranks(self, prefix: Prefix, steps: Sequence[Step], taken: int | None) -> list[float]:
        if self._sampling.is_greedy or not steps:
            return [prefix.score + step.weight for step in steps]
        random = self._random(prefix, 0)
        weights, sampled = np.array([[step.weight, step.sampled] for step in steps], float).T
        with np.errstate(all="ignore"):
            if self._unbounded:
                ranks = prefix.score + weights + random.gumbel(size=len(steps))
                return [rank if step.finished else math.inf for step, rank in zip(steps, ranks.tolist(), strict=True)]
            # A weight plus Gumbel noise is minus the logarithm of a time of arrival.
            ranks = sampled + random.gumbel(size=len(steps))
            if taken is not None:  # The sampler's choice was the first to arrive of those that it knew.
                first = log_sum(sampled) + random.gumbel()
                ranks = -np.logaddexp(-first, -ranks)
                ranks[[step.token for step in steps].index(taken)] = first
            unsampled = weights + np.log1p(-np.exp(np.minimum(sampled - weights, 0)))
            ranks = np.maximum(ranks, unsampled + random.gumbel(size=len(steps)))
            forbidden = np.log1p(-min(math.exp(min(log_sum(weights), 0)), 1)) + random.gumbel()
            delays = np.log1p(-np.exp(ranks - max(ranks.max(), forbidden))) - ranks - prefix.score
            return list((-np.logaddexp(-prefix.rank, delays)).tolist())

    def _random(self, prefix: Prefix, use: int) -> np.random.Generator:
        """It depends on nothing but the seed and the place, so the order of the work changes no draw."""
        return np.random.default_rng([self._sampling.seed, self._start, use, len(prefix.path), *prefix.path])


Expansion = Callable[[list[Prefix]], Inquiry[Prefix | None]]
"""Expands the prefixes in one pass, and gives the best that came of the first."""


def best_first(tree: Tree, expand: Expansion, lead: Prefix, rounds: int) -> Inquiry[Prefix]:
    """The best value found in so many rounds; or, if none has finished, the `lead` as far as it has come.

    One branch of each round follows the lead's best continuation, so that a value finishes early to bound the rest.
    """
    for _ in range(rounds):
        if not (rivals := tree.rivals(tree.best())):
            break
        due = heapq.nlargest(limits.BRANCHES, rivals, key=lambda each: (each is lead, *_order(each)))
        lead = (yield from expand(due)) or lead
    return tree.best() or lead


def _order(prefix: Prefix) -> tuple[float, float, Path]:
    return prefix.rank, prefix.score, prefix.path
