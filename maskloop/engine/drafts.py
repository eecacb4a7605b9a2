"""How much to draft, from what a wider step costs and how often each kind of guess has held.

A guess that holds saves the time that a token usually takes, and any guess costs one position. So it is drafted if the
chance that it is reached, and right, is more than the ratio of the two.
"""

from collections.abc import Sequence

from maskloop import limits
from maskloop.engine.timing import Load, StepTime
from maskloop.grammar.match.guessing import COPIED, PRIORS
from maskloop.grammar.protocol import DraftPlan, Guess, Vocabulary

_MARGIN = 1.1
"""In a close call, don't draft."""
_LEAST_IN_COMPANY = 0.5
"""For free text in a batch. Its guesses seldom save a whole step, and every row waits for those that fail."""
_LEAST_EDGE = 0.1
_HOPE = 0.6
"""Guessing has a cost too, so it is skipped unless the best kind of guess pays by that much. Rates are learnt only from
guesses, so the best is never taken to be under this."""
_ROW_MEMORY, _SHARED_MEMORY, _PRIOR_WEIGHT = 32, 256, 4
"""The latest guesses of a kind that a row's rate, and the rate that rows start from, rest on; and what a start is
worth."""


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

    def __init__(self, shared: Record, vocabulary: Vocabulary, *, guided: bool, replays: bool) -> None:
        """A model that `replays` runs the guesses that held again, after one that didn't."""
        self._records = Record(shared), shared
        self._pieces = vocabulary.tokens
        self.replays = replays
        self._guided = guided
        self._text = b""
        self._read = 0

    def plan(self, tokens: Sequence[int], most: int, time: StepTime, load: Load) -> DraftPlan | None:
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

    def judge(self, guess: Guess, token: int) -> bool:
        for record in self._records:
            record.guessed(guess.kind, guess.token == token)
        return guess.token == token

    def passed(self, tokens: int, positions: int) -> None:
        for record in self._records:
            record.passed(tokens, positions)
