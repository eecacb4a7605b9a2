"""What a step costs, learnt as steps run.

A pass reads the weights while it does its arithmetic, and takes about as long as the slower of the two. So a position
is nearly free in a narrow pass, and costs its full price in a wide one. Beside that, each row and each position that
wants logits has a cost of its own.
"""

import math
from typing import NamedTuple

_SHARPNESS = 3
"""The slower of the two is taken as this norm of them, so that each can be learnt while it is the faster."""
_LEARNING_RATE = 0.3
_MOST_SURPRISE = 2.0
"""The factor by which one step's time is believed to differ from its forecast. A stall teaches nothing of widths."""
_LEAST_PART = 0.002
"""Of the largest part. One that had faded to nothing could never grow again."""


class Parts(NamedTuple):
    weights: float
    position: float
    logits: float
    row: float


class Load(NamedTuple):
    """A step without its drafts."""

    rows: int
    prompt: int = 0
    """The tokens beyond one for each row."""


class StepTime:
    def __init__(self) -> None:
        self.known = False
        self._parts = Parts(1.0, 0.12, 0.05, 0.02)
        """In seconds once it is `known`, and until then only their proportions."""

    def seconds(self, rows: int, positions: float) -> float:
        """For a step whose positions all want logits."""
        return sum(self._shares(rows, positions, positions))

    def price(self, load: Load, each: float) -> float:
        """What one more position adds to a step with `each` for each row, over a row's part of one with no prompts."""
        rows, positions = load.rows, load.rows * each
        added = self.seconds(rows, positions + load.prompt + 1) - self.seconds(rows, positions + load.prompt)
        return added * rows / self.seconds(rows, positions)

    def learn(self, rows: int, positions: int, wanted: int, seconds: float) -> None:
        """Each part takes the blame for the error in proportion to its share of the forecast."""
        shares = self._shares(rows, positions, wanted)
        ratio = max(seconds, 1e-9) / sum(shares)
        if self.known:
            error = _LEARNING_RATE * math.log(min(max(ratio, 1 / _MOST_SURPRISE), _MOST_SURPRISE)) / sum(shares)
            parts = [part * math.exp(error * share) for part, share in zip(self._parts, shares, strict=True)]
        else:
            parts, self.known = [part * ratio for part in self._parts], True
        self._parts = Parts(*(max(part, max(parts) * _LEAST_PART) for part in parts))

    def _shares(self, rows: int, positions: float, wanted: float) -> Parts:
        parts = self._parts
        reading, arithmetic = parts.weights**_SHARPNESS, (parts.position * positions) ** _SHARPNESS
        each = (reading + arithmetic) ** (1 / _SHARPNESS - 1)
        return Parts(reading * each, arithmetic * each, parts.logits * wanted, parts.row * rows)
