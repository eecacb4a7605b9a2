"""From the model's scores to probabilities that are free of its bias. Scores are natural logarithms.

A model likes some answers whatever the text: short ones, common ones, "Yes". Contextual calibration measures that on
texts that say nothing, and takes it off. "N/A" and the empty string make poor texts for this, since a label such as
"other" is rightly their answer and would be punished for it. So the texts here are ordinary sentences with no topic,
and texts that stand for the *other* labels.
"""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from maskloop import limits

Scores = Sequence[float]

PLAIN_TEXTS = (
    "I have a question about this.",
    "That was really good, thank you!",
    "This is bad, and I am not happy.",
    "The report was published on Monday.",
    "Call now to find out more!",
    "Can you help me with something?",
)

_LISTED_WEIGHT = 2 / 3
"""A small model does about as well with any weight. A larger one does better by the listed question, most of all for
labels that are no topics, such as "positive"."""
_LISTED_CORRECTION = 0.5
"""The listed question has shown each label as an answer, which evens them out. Much of what plain texts then measure is
no bias, so taking all of it off loses accuracy. Taking none off leaves the lean that examples give."""
_NOISE_MARGIN = 1.75
"""To apply, a label must pass its usual score by this many standard deviations. About 4% of noise does."""
_LEAST_NOISE = 0.1
"""Without a floor, a model that scores all plain texts alike would have a label apply by a rounding error."""


def logarithms(probabilities: Iterable[float]) -> list[float]:
    """A probability that has underflowed to 0 counts as the least that a float holds."""
    return [math.log(max(probability, sys.float_info.min)) for probability in probabilities]


def sampled(count: int) -> range:
    """The indices of the labels whose own texts are scored, spread evenly over all `count`."""
    return range(0, count, math.ceil(count / limits.CALIBRATED_LABELS))


def bias(plain: Sequence[Scores], own: Mapping[int, Scores]) -> list[float]:
    """Each label's usual score where it is not the answer. `own` has the scores for some labels' own texts."""

    def usual(label: int) -> float:
        on_plain = fmean(scores[label] for scores in plain)
        on_others = [scores[label] for index, scores in own.items() if index != label]
        return (on_plain + fmean(on_others)) / 2 if on_others else on_plain

    return [usual(label) for label in range(len(plain[0]))]


def shares(unlisted: Scores, listed: Scores, biases: tuple[Scores, Scores]) -> list[float]:
    """Probabilities that sum to 1, from the scores and the biases of the open question and of the listed one.

    The two are averaged, since they are not independent evidence.
    """
    scores = [
        (1 - _LISTED_WEIGHT) * (first - first_bias) + _LISTED_WEIGHT * (second - _LISTED_CORRECTION * second_bias)
        for first, second, first_bias, second_bias in zip(unlisted, listed, *biases, strict=True)
    ]
    best = max(scores)
    weights = [math.exp(score - best) for score in scores]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


@dataclass(frozen=True)
class Thresholds:
    """The log-odds of "Yes" above which each label applies."""

    odds: Scores
    scale: float
    """A small model's log-odds barely move, so they are divided by this to spread them over the probabilities."""

    def probabilities(self, odds: Scores) -> list[float]:
        above = ((each - threshold) / self.scale for each, threshold in zip(odds, self.odds, strict=True))
        return [(1 + math.tanh(each / 2)) / 2 for each in above]


def thresholds(plain: Sequence[Scores], own: Scores) -> Thresholds:
    """From each label's log-odds for each plain text, and for its own text.

    A threshold stands clear of the noise among the plain texts, which decides for a small model. It is also at least
    half way to the labels' own texts, which decides for a model that tells them apart well.
    """
    usual = [fmean(column) for column in zip(*plain, strict=True)]
    squares = [(odds - mean) ** 2 for row in plain for odds, mean in zip(row, usual, strict=True)]
    noise = max(math.sqrt(fmean(squares)), _LEAST_NOISE)
    margin = max(_NOISE_MARGIN * noise, (fmean(own) - fmean(usual)) / 2)
    return Thresholds([mean + margin for mean in usual], scale=min(noise / 2, 1))
