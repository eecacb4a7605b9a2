"""A compiled grammar and its matchers, as the program sees them. The work happens in workers."""

import sys
import time
from dataclasses import dataclass
from typing import Any

from maskloop import limits
from maskloop.errors import ConstraintError
from maskloop.grammar.protocol import Directions, DraftPlan, GrammarSpec, MaskReply, Position, Review, ReviewRequest
from maskloop.grammar.workers.messages import Interim, Recipe, Start, Walk
from maskloop.grammar.workers.pool import Job, Pool, RunawayError

_ENTRY_BYTES = 1024
"""Roughly what the objects around a cached recipe take."""


@dataclass(frozen=True)
class _Fatal:
    """Where a mask ran away. Only that answer is refused: other callers' answers may be cheap."""

    tokens: tuple[int, ...]
    message: str
    until: float


class RemoteGrammar:
    def __init__(self, pool: Pool, recipe: Recipe) -> None:
        self.pool = pool
        self.recipe = recipe
        self.fatal: _Fatal | None = None
        self.no_drafts_until = 0.0

    @property
    def spec(self) -> GrammarSpec:
        return self.recipe.spec

    @property
    def nbytes(self) -> int:
        return sys.getsizeof(self.recipe.grammar) + sys.getsizeof(self.recipe.spec.text) + _ENTRY_BYTES

    @property
    def repairable(self) -> bool:
        return self.recipe.repairable

    def matcher(self, stop_ids: frozenset[int] = frozenset()) -> "RemoteMatcher":
        return RemoteMatcher(self, stop_ids)


class RemoteMatcher:
    """Its whole state is `tokens` and its course. Each question brings the worker up to date, so any can take over."""

    def __init__(self, grammar: RemoteGrammar, stop_ids: frozenset[int]) -> None:
        self.tokens: list[int] = []
        self._grammar = grammar
        self._stop_ids = stop_ids
        self._job = Job(grammar.pool, grammar.recipe.spec)
        self._sent = 0
        self._text_sent = b""
        self._complete: bool | None = None
        self._steering: tuple[Directions, int] | None = None

    @property
    def complete(self) -> bool:
        return self.complete_without(0) if self._complete is None else self._complete

    def position(self) -> Position:
        position: Position = self._ask()
        self._complete = position.complete
        return position

    def mask(self) -> bytes | None:
        return self.position().mask

    def ahead(self, plan: DraftPlan) -> MaskReply:
        """A position that may never be reached can't fail the answer."""
        reply = self._ask(plan=plan if time.monotonic() >= self._grammar.no_drafts_until else None)
        if isinstance(reply, Interim):
            self._grammar.no_drafts_until = time.monotonic() + limits.REFUSAL_SECONDS
            reply = reply.reply
        outlook = reply if isinstance(reply, MaskReply) else MaskReply([reply])
        self._complete = outlook.positions[0].complete
        return outlook

    def complete_without(self, count: int) -> bool:
        position: Position = self._ask(cut=count)
        return position.complete

    def review(self, query: ReviewRequest) -> Review:
        review: Review = self._ask(query=query)
        self._steering = review.directions, len(self.tokens) + query.left
        return review

    def accept(self, token: int) -> bool:
        """If the grammar forbids the token, the next question raises `ConstraintError`."""
        self.tokens.append(token)
        self._complete = None
        return True

    def rollback(self, count: int) -> None:
        if not 0 <= count <= len(self.tokens):
            raise ValueError(f"can't roll back {count} tokens of {len(self.tokens)}")
        if count:
            del self.tokens[-count:]
            self._sent = min(self._sent, len(self.tokens))
            self._complete = None

    def close(self) -> None:
        self._job.close()

    def _ask(self, cut: int | None = None, plan: DraftPlan | None = None, query: ReviewRequest | None = None) -> Any:
        def walk(new_line: bool) -> Walk:
            if new_line:
                self._text_sent = b""
                return Walk(
                    Start(self._grammar.recipe, self._stop_ids, self._steering), 0, self.tokens, cut, query, plan
                )
            known = len(self._text_sent) if plan and plan.text.startswith(self._text_sent) else 0
            news = plan and plan._replace(text=plan.text[known:])
            return Walk(None, self._sent, self.tokens[self._sent :], cut, query, news, known)

        fatal = self._grammar.fatal
        is_there = fatal and len(fatal.tokens) == len(self.tokens) and fatal.tokens == tuple(self.tokens)
        if fatal and is_there and cut is None and time.monotonic() < fatal.until:
            raise ConstraintError(fatal.message)
        try:
            reply = self._job.call(walk, limits.MASK_SECONDS)
        except RunawayError as error:
            message = f"the mask after the answer's first {len(self.tokens)} tokens {error}; simplify the constraint"
            if not (query or self._steering):  # Steering may be the cause, and others may do without it.
                self._grammar.fatal = _Fatal(tuple(self.tokens), message, time.monotonic() + limits.REFUSAL_SECONDS)
            raise ConstraintError(message) from None
        self._sent = len(self.tokens)
        self._text_sent = plan.text if plan else self._text_sent
        return reply
