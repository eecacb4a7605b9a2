"""maskloop's speed relative to another contender, over the groups that both answered."""

import math
import statistics
from dataclasses import dataclass

from comparison.records import OURS

STUDENT = {2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 8: 2.31, 9: 2.26}
"""Two-sided 95% points of Student's t, by degrees of freedom. Beyond these, 1.96 + 2.7 / df is within 1%."""


@dataclass(frozen=True)
class Ratio:
    per_request: float
    per_token: float
    interval: tuple[float, float] | None
    """95%, of `claimed`. It takes three groups."""
    requests: int
    same: int
    tokens: tuple[int, int]
    """maskloop's, then the other's."""

    @property
    def claimed(self):
        """Short answers flatter the ratio per request, and long ones the ratio per token."""
        return min(self.per_request, self.per_token)


def against(cell, other):
    pairs = [(group[OURS], group[other]) for group in cell["groups"] if OURS in group and other in group]
    if not pairs:
        return None
    answers = [both for ours, theirs in pairs for both in zip(ours["answers"], theirs["answers"], strict=True)]
    same = sum(ours["text"] == theirs["text"] for ours, theirs in answers)
    return Ratio(*_ratios(pairs), _interval(pairs), len(answers), same, _tokens(pairs))


def _tokens(pairs):
    return tuple(sum(each["tokens"] for turn in side for each in turn["answers"]) for side in zip(*pairs, strict=True))


def _ratios(pairs):
    per_request = sum(theirs["seconds"] for _, theirs in pairs) / sum(ours["seconds"] for ours, _ in pairs)
    ours, theirs = _tokens(pairs)
    return per_request, per_request * max(ours, 1) / max(theirs, 1)


def _interval(pairs):
    """A jackknife over the groups. A bootstrap would be too narrow for so few."""
    freedom = len(pairs) - 1
    if freedom < min(STUDENT):
        return None
    whole = _ratios(pairs)
    lesser = whole.index(min(whole))
    without = [math.log(_ratios(pairs[:index] + pairs[index + 1 :])[lesser]) for index in range(len(pairs))]
    reach = STUDENT.get(freedom, 1.96 + 2.7 / freedom) * math.sqrt(freedom * statistics.pvariance(without))
    return whole[lesser] * math.exp(-reach), whole[lesser] * math.exp(reach)
