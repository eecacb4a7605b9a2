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
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from maskloop import limits
from maskloop.grammar.protocol import Sampling
from maskloop.grammar.steering.in_engine.inquiry import Inquiry, Path, log_sum

END = -1
"""Stands for all the tokens that end a value without adding to it."""
_TIE = 5e-5
"""The margin that the sampler's own token gets, so that rounding doesn't decide between equal values."""

Penalty = Callable[[bytes, bool], float]
"""What to take from the score of a text, given whether it is finished. It may only grow as the text does."""


class SearchStep(NamedTuple):
    """One way to extend a prefix: a token, or END."""

    token: int
    text: bytes
    finished: bool
    weight: float
    """The step's log-probability, at the sampling temperature."""
    sampled: float
    """The part of `weight` by which the sampler would choose the step. Forbidden tokens may account for the rest."""


@dataclass(eq=False, slots=True)
class ValuePrefix:
    path: Path
    text: bytes
    score: float = 0.0
    rank: float = 0.0
    """The order of the search: the score when greedy, and otherwise minus the logarithm of the time of arrival."""
    finished: bool = False


class Tree:
    """The prefixes of one value. `start` seeds its random times, so that they differ from those of other values."""

    def __init__(self, text: bytes, sampling: Sampling, start: int, *, listed: bool) -> None:
        self.root = ValuePrefix((), text)
        self.is_whole = listed
        """Values are compared as wholes. Until this is set, greedy tokens stand wherever the masks allow them."""
        self._sampling = sampling
        self._start = start
        self.open = {self.root.path: self.root}
        self._finished: list[ValuePrefix] = []
        self._penalty: Penalty = lambda text, finished: 0
        self._has_filters = not sampling.is_greedy and bool(sampling.top_k or sampling.top_p < 1 or sampling.min_p)
        # Above temperature 1 a prefix's values can outweigh it, so its score is no bound on theirs.
        self._unbounded = listed and sampling.temperature > 1 and not sampling.is_greedy

    def penalise(self, penalty: Penalty) -> None:
        """Apply a penalty to the prefixes so far, and to all later ones. Call this at most once."""
        self._penalty = penalty
        for prefix in (*self.open.values(), *self._finished):
            prefix.score -= (amount := penalty(prefix.text, prefix.finished))
            prefix.rank -= amount

    def expand(self, prefix: ValuePrefix, steps: list[SearchStep], taken: int | None = None) -> dict[int, ValuePrefix]:
        """Replace an open prefix by its children, and return them by token. `taken` is the sampler's choice, if any."""
        del self.open[prefix.path]
        paid, children = self._penalty(prefix.text, False), {}
        for step, rank in zip(steps, self._ranks(prefix, steps, taken), strict=True):
            more, tie = self._penalty(step.text, step.finished) - paid, _TIE * (step.token == taken)
            path, score = (*prefix.path, step.token), prefix.score + step.weight - more + tie
            child = children[step.token] = ValuePrefix(path, step.text, score, rank - more + tie, step.finished)
            if step.finished:
                self._finished.append(child)
            else:
                self.open[path] = child
        return children

    def finish(self, prefix: ValuePrefix) -> None:
        """Count a prefix as finished, because free text follows it. It stands for all the values that it begins."""
        del self.open[prefix.path]
        prefix.finished = True
        self._finished.append(prefix)
        if self._unbounded:
            prefix.rank = prefix.score + self._random(prefix, 1).gumbel()

    def best(self) -> ValuePrefix | None:
        found = self._filtered() if self.is_whole and self._has_filters else self._finished
        return max(found, key=_order, default=None)

    def rivals(self, of: ValuePrefix | None) -> list[ValuePrefix]:
        """The open prefixes that may lead to a better value than `of`, or to one that filters it out."""
        score = of.score if of and self.is_whole and self._has_filters else math.inf
        return [each for each in self.open.values() if not of or each.rank > of.rank or each.score > score]

    def is_beaten(self, prefix: ValuePrefix) -> bool:
        if self._sampling.is_greedy and not self.is_whole:
            return False
        best = self.best()
        is_outranked = best is not None and best is not prefix and (prefix.finished or best.rank > prefix.rank)
        return is_outranked or bool(self.rivals(prefix))

    def _filtered(self) -> list[ValuePrefix]:
        sampling = self._sampling
        found = sorted(self._finished, key=lambda each: (-each.score, each.path))[: sampling.top_k or None]
        if not found:
            return []
        shares = np.exp(np.array([each.score for each in found]) - found[0].score)
        kept = (np.cumsum(shares) - shares < sampling.top_p * shares.sum()) & (shares >= sampling.min_p)
        return found[: max(int(kept.sum()), 1)]

    def _ranks(self, prefix: ValuePrefix, steps: list[SearchStep], taken: int | None) -> list[float]:
        """Each child's rank. When sampling, the children's times are drawn given the time of their parent."""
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
            if taken is not None:  # The sampler's choice must be the first to arrive of the steps that it knew.
                first = log_sum(sampled) + random.gumbel()
                ranks = -np.logaddexp(-first, -ranks)
                ranks[[step.token for step in steps].index(taken)] = first
            unsampled = weights + np.log1p(-np.exp(np.minimum(sampled - weights, 0)))
            ranks = np.maximum(ranks, unsampled + random.gumbel(size=len(steps)))
            forbidden = np.log1p(-min(math.exp(min(log_sum(weights), 0)), 1)) + random.gumbel()
            delays = np.log1p(-np.exp(ranks - max(ranks.max(), forbidden))) - ranks - prefix.score
            return list((-np.logaddexp(-prefix.rank, delays)).tolist())

    def _random(self, prefix: ValuePrefix, use: int) -> np.random.Generator:
        """A generator that depends only on the seed and the prefix, so that the order of the work changes no draw."""
        return np.random.default_rng([self._sampling.seed, self._start, use, len(prefix.path), *prefix.path])


Expansion = Callable[[list[ValuePrefix]], Inquiry[ValuePrefix | None]]
"""Expands some prefixes in one pass, and returns the best child of the first."""


def best_first(tree: Tree, expand: Expansion, lead: ValuePrefix, rounds: int) -> Inquiry[ValuePrefix]:
    """The best value found in so many rounds or, if none has finished, the `lead` prefix as far as it has come. One
    branch of each round follows the lead's best child, so that some value finishes early and bounds the rest."""
    for _ in range(rounds):
        if not (rivals := tree.rivals(tree.best())):
            break
        due = heapq.nlargest(limits.BRANCHES, rivals, key=lambda each: (each is lead, *_order(each)))
        lead = (yield from expand(due)) or lead
    return tree.best() or lead


def _order(prefix: ValuePrefix) -> tuple[float, float, Path]:
    return prefix.rank, prefix.score, prefix.path
