"""Several models on one device: which make way for one that waits, and how the loaded ones divide the budget."""

import bisect
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from maskloop.sizing.several import ModelSize, fit_together

K = TypeVar("K")


class Resident(NamedTuple):
    """A model that takes memory now."""

    size: ModelSize
    running: int
    """The bytes that its running rows claim."""
    requests: int
    used_at: float
    has_turn: bool = False
    """It is loading, or has lately loaded and is still in use."""
    is_draining: bool = False
    is_stalled: bool = False
    """A request of its waits for its reader or for other programs, so draining would only hold up the rest."""


def has_room(newcomers: Sequence[ModelSize], residents: Sequence[Resident], memory: int, taken: int) -> bool:
    """Whether the newcomers can load without taking memory from a running row. Rooms fill all that weights leave, so
    what other programs have `taken` may come out of them, while the budget stays as large as the weights."""
    in_use = sum(each.running for each in residents) + max(size.loading for size in newcomers)
    sizes = [*newcomers, *(each.size for each in residents)]
    weights = sum(size.weights for size in sizes)
    least_budget = max(in_use, min(weights, max(size.room for size in sizes)))
    return fit_together(sizes, memory, in_use) and weights + least_budget <= memory - taken


def must_leave(newcomer: ModelSize, residents: Mapping[K, Resident], memory: int, taken: int) -> list[K]:
    """The models to unload for the newcomer: idle ones first, the longest idle first, and then the least busy. One that
    is draining goes on until another is less busy, or two could take turns at it for ever. Stalled ones come last."""

    def order(key: K) -> tuple[bool, bool, int, bool, float]:
        each = residents[key]
        return each.is_stalled, each.has_turn, each.requests, not each.is_draining, each.used_at

    def is_enough(leaving: Sequence[K]) -> bool:
        return has_room([newcomer], [each for key, each in residents.items() if key not in leaving], memory, taken)

    leaving: list[K] = []
    for key in sorted(residents, key=order):
        if not is_enough(leaving):
            leaving.append(key)
    for key in reversed(leaving[:-1]):  # A large model that was chosen late may make an earlier one needless.
        if is_enough(fewer := [other for other in leaving if other != key]):
            leaving = fewer
    return leaving


class Need(NamedTuple):
    """What a loaded model asks of the budget."""

    least: int = 0
    """With this much, its oldest request can run."""
    ample: int = 0
    """With this much, all of them can."""


def divide(budget: int, needs: Sequence[Need]) -> list[int]:
    """A share for each model. The first has the oldest request, which always runs: if its least doesn't fit, it gets
    all that there is. Shares are equal wherever the needs allow, so that they seldom change while memory is ample."""
    shares: list[int] = []
    for need in needs:
        shares.append(need.least if sum(shares) + need.least <= budget else 0 if shares else budget)
    shares = _levelled(shares, [need.ample for need in needs], budget)
    return _levelled(shares, [math.inf] * len(needs), budget)


def _levelled(shares: Sequence[int], most: Sequence[float], budget: int) -> list[int]:
    """Raises the smallest shares together, each up to its `most`, until the budget is spent."""

    def raised(level: int) -> list[int]:
        return [max(share, int(min(level, cap))) for share, cap in zip(shares, most, strict=True)]

    return raised(bisect.bisect(range(1, budget + 1), budget, key=lambda level: sum(raised(level))))
