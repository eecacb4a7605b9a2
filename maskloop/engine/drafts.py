"""How much to draft, from what a wider step costs and how often each kind of guess has held.

A guess that holds saves the time that a token usually takes, and any guess costs one position. So it is drafted if the
chance that it is reached, and right, is more than the ratio of the two.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from maskloop import limits
from maskloop.grammar.match.guessing import COPIED, PRIORS
from maskloop.grammar.protocol import DraftPlan, Guess, Vocabulary

_MARGIN = 1.1
"""In a close call, don't draft."""
_LEAST_IN_COMPANY = 0.5
"""Free text in a batch drafts only at this chance or more: its guesses seldom save a step, and all wait for them."""
_LEAST_EDGE = 0.1
"""Guessing has a cost of its own, so it is skipped unless the best kind of guess beats the needed chance by this."""
_HOPE = 0.6
"""The best kind of guess is taken to hold this often at least. Rates are learnt by guessing, so it must not stop."""
_ROW_MEMORY, _SHARED_MEMORY, _PRIOR_WEIGHT = 32, 256, 4
"""In order: how many guesses a sequence's rates average, how many the rates that new sequences start from average, and
how many a starting rate counts as."""

_SHARPNESS = 3
"""The slower of reading and arithmetic is taken as this norm of the two, so that the faster can be learnt too."""
_LEARNING_RATE = 0.3
_MOST_SURPRISE = 2.0
"""The factor by which one step's time is believed to differ from its forecast. A stall teaches nothing of widths."""
_LEAST_PART = 0.002
"""No part of a step's cost falls below this share of the largest, or it could never grow again."""


class _StepParts(NamedTuple):
    weights: float
    position: float
    logits: float
    row: float


class StepLoad(NamedTuple):
    """A step without its drafts."""

    rows: int
    prompt: int = 0
    """The tokens beyond one for each row."""


class StepTime:
    """What a step costs, learnt as steps run. A pass reads the weights while it does its arithmetic, and takes about as
    long as the slower of the two. So a position is nearly free in a narrow pass, and costs its full price in a wide
    one. Each row, and each position that wants logits, also has a cost of its own."""

    def __init__(self) -> None:
        self.known = False
        self._parts = _StepParts(1.0, 0.12, 0.05, 0.02)
        """In seconds once it is `known`, and until then only their proportions."""

    def seconds(self, rows: int, positions: float) -> float:
        """For a step whose positions all want logits."""
        return sum(self._shares(rows, positions, positions))

    def price(self, load: StepLoad, each: float) -> float:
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
        self._parts = _StepParts(*(max(part, max(parts) * _LEAST_PART) for part in parts))

    def _shares(self, rows: int, positions: float, wanted: float) -> _StepParts:
        parts = self._parts
        reading, arithmetic = parts.weights**_SHARPNESS, (parts.position * positions) ** _SHARPNESS
        each = (reading + arithmetic) ** (1 / _SHARPNESS - 1)
        return _StepParts(reading * each, arithmetic * each, parts.logits * wanted, parts.row * rows)


class DraftRecord:
    """Running means: the rate at which each kind of guess holds, and the tokens and the positions of a pass."""

    def __init__(self, start: "DraftRecord | None" = None) -> None:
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
    """Plans one sequence's drafts. It starts from the `shared` record of sequences like it, and adds to that too."""

    def __init__(self, shared: DraftRecord, vocabulary: Vocabulary, *, guided: bool, replays: bool) -> None:
        """A model that `replays` runs the guesses that held again, after one that didn't."""
        self._records = DraftRecord(shared), shared
        self._pieces = vocabulary.tokens
        self.replays = replays
        self._guided = guided
        self._text = b""
        self._read = 0

    def plan(self, tokens: Sequence[int], most: int, time: StepTime, load: StepLoad) -> DraftPlan | None:
        """None if guessing wouldn't pay. `tokens` may only have grown since the last call, or `forget`."""
        record = self._records[0]
        least = _MARGIN * (2 if self.replays else 1) * record.tokens * time.price(load, record.positions)
        if load.rows > 1 and not self._guided:
            least = max(least, _LEAST_IN_COMPANY)
        if most < 1 or least + _LEAST_EDGE > max(_HOPE, *record.rates[0 if self._guided else COPIED :]):
            return None
        unread = tokens[max(self._read, len(tokens) - limits.DRAFT_SOURCE_BYTES) :]
        self._text += b"".join(self._pieces[token] for token in unread)
        self._read = len(tokens)
        if len(self._text) > limits.DRAFT_SOURCE_BYTES:  # By half, so that a worker is seldom sent all of it again.
            self._text = self._text[-limits.DRAFT_SOURCE_BYTES // 2 :]
        return DraftPlan(self._text, tuple(record.rates), least, most)

    def forget(self) -> None:
        self._text, self._read = b"", 0

    def verify(self, guess: Guess, token: int) -> bool:
        for record in self._records:
            record.guessed(guess.kind, guess.token == token)
        return guess.token == token

    def passed(self, tokens: int, positions: int) -> None:
        for record in self._records:
            record.passed(tokens, positions)
