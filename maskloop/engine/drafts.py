"""How much to draft: what a wider step costs, and how often each kind of guess holds. Both are learnt as steps run.

A guess that holds saves the time that a token usually takes, and any guess costs one position. So it is drafted if the
chance that it is reached, and right, is more than the ratio of the two.
"""

import math
from collections.abc import Sequence

from maskloop import limits
from maskloop.grammar.guessing import PRIORS
from maskloop.protocols import DraftPlan, Guess, Vocabulary

_LEARNING_RATE = 0.3
_MOST_SURPRISE = 2.0
"""The factor by which one step's time is believed to differ from its forecast. A stall teaches nothing of widths."""
_LEAST_PART = 0.002
"""Of the largest part. One that had faded to nothing could never grow again."""
_MARGIN = 1.1
"""In a close call, don't draft."""
_ROW_MEMORY, _SHARED_MEMORY, _PRIOR_WEIGHT = 32, 256, 4
"""The latest guesses of a kind that a row's rate, and the rate that rows start from, rest on; and what a start is
worth."""


class StepTime:
    """A step's seconds: a fixed part, which is mostly reading the weights, and a part for each row and position."""

    def __init__(self) -> None:
        self._parts: list[float] | None = None

    def expected(self, rows: int, positions: int) -> float:
        return sum(self._terms(rows, positions)) if self._parts else 0.0

    def overhead(self, rows: int) -> float:
        """What a row pays for a pass beside its positions, in positions."""
        fixed, row, position = self._parts or _SHAPE
        return (fixed / rows + row) / position

    def learn(self, rows: int, positions: int, seconds: float) -> None:
        """Each part takes the blame for the error in proportion to its share of the forecast."""
        terms = self._terms(rows, positions)
        ratio = max(seconds, 1e-9) / sum(terms)
        if self._parts is None:
            self._parts = [part * ratio for part in _SHAPE]
            return
        error = _LEARNING_RATE * math.log(min(max(ratio, 1 / _MOST_SURPRISE), _MOST_SURPRISE))
        parts = [part * math.exp(error * term / sum(terms)) for part, term in zip(self._parts, terms, strict=True)]
        self._parts = [max(part, max(parts) * _LEAST_PART) for part in parts]

    def _terms(self, rows: int, positions: int) -> list[float]:
        return [part * count for part, count in zip(self._parts or _SHAPE, (1, rows, positions), strict=True)]


_SHAPE = (1.0, 0.05, 0.1)
"""The parts, until a step has been timed."""


class Record:
    """Running means: the rate at which each kind of guess holds, and the tokens and the positions of a pass."""

    def __init__(self, start: "Record | None" = None) -> None:
        self.rates: list[float] = list(start.rates if start else PRIORS)
        self.tokens: float = start.tokens if start else 1.0
        self.positions: float = start.positions if start else 1.0
        self._memory = _ROW_MEMORY if start else _SHARED_MEMORY
        self._guesses = [_PRIOR_WEIGHT] * len(PRIORS)
        self._passes = _PRIOR_WEIGHT

    def guessed(self, kind: int, held: bool) -> None:
        self._guesses[kind] = min(self._guesses[kind] + 1, self._memory)
        self.rates[kind] += (held - self.rates[kind]) / self._guesses[kind]

    def passed(self, tokens: int, positions: int) -> None:
        self._passes = min(self._passes + 1, self._memory)
        self.tokens += (tokens - self.tokens) / self._passes
        self.positions += (positions - self.positions) / self._passes


class Drafter:
    """One row's text and record. It starts from the `shared` record of rows like it, and adds to that too."""

    def __init__(self, shared: Record, vocabulary: Vocabulary, *, replays: bool) -> None:
        """A model that `replays` runs the guesses that held again, after one that didn't."""
        self._records = Record(shared), shared
        self._pieces = vocabulary.tokens
        self.replays = replays
        self._text = b""
        self._read = 0

    def plan(self, tokens: Sequence[int], most: int, overhead: float) -> DraftPlan | None:
        """None if even a sure guess wouldn't pay. `tokens` may only have grown since the last call, or `forget`."""
        record = self._records[0]
        least = _MARGIN * (2 if self.replays else 1) * record.tokens / (overhead + record.positions)
        if most < 1 or least > 1:
            return None
        unread = tokens[max(self._read, len(tokens) - limits.DRAFT_SOURCE_BYTES) :]
        self._text += b"".join(self._pieces[token] for token in unread)
        self._read = len(tokens)
        if len(self._text) > limits.DRAFT_SOURCE_BYTES:  # By half, so that a worker is seldom sent all of it again.
            self._text = self._text[-limits.DRAFT_SOURCE_BYTES // 2 :]
        return DraftPlan(self._text, tuple(record.rates), least, most)

    def forget(self) -> None:
        self._text, self._read = b"", 0

    def judge(self, guess: Guess, token: int) -> bool:
        for record in self._records:
            record.guessed(guess.kind, guess.token == token)
        return guess.token == token

    def passed(self, tokens: int, positions: int) -> None:
        for record in self._records:
            record.passed(tokens, positions)
