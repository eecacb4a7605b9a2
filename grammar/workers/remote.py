"""A compiled grammar and its matchers, as the program sees them. The work happens in workers."""

import sys
import time
from functools import partial
from typing import Any, NamedTuple

from maskloop import limits
from maskloop.errors import ConstraintError
from maskloop.grammar.protocol import Directions, DraftPlan, MaskReply, Position, Review, ReviewRequest
from maskloop.grammar.workers.batching import BatchConnection, Batcher, Ticket
from maskloop.grammar.workers.client import RunawayError, WorkerClient, raise_if_failed
from maskloop.grammar.workers.messages import Advance, BeforeDraft, BuiltGrammar
from maskloop.grammar.workers.pool import Workers
from maskloop.grammar.workers.requests import MaskRequest, ReplicaRecord, unpack_reply

_ENTRY_BYTES = 1024
"""Roughly what the objects around a cached grammar take."""


class _RunawayMask(NamedTuple):
    """The tokens after which a mask ran away. Only that answer is refused: other callers' answers may be cheap."""

    tokens: list[int]
    message: str
    until: float


class RemoteGrammar:
    def __init__(self, pool: Workers, built: BuiltGrammar) -> None:
        self.pool = pool
        self.built = built
        self.spec, self.repairable = built.spec, built.repairable
        self.nbytes = sys.getsizeof(built.grammar) + sys.getsizeof(built.spec.text) + _ENTRY_BYTES
        self.runaway: _RunawayMask | None = None
        self.no_drafts_until = 0.0

    def matcher(self, stop_ids: frozenset[int] = frozenset(), source: str | None = None) -> "RemoteMatcher":
        return RemoteMatcher(self, stop_ids, source)


class RemoteMatcher:
    """A `Matcher` whose whole state is its tokens and its steering. The engine's steps use `submit` and `collect`,
    which never block. The other questions wait for their answer, on a connection of the matcher's own. Each of the two
    ways has its own replica."""

    def __init__(self, grammar: RemoteGrammar, stop_ids: frozenset[int], source: str | None) -> None:
        self.tokens: list[int] = []
        self._steering: tuple[Directions, int] | None = None
        """The arguments of `Matcher.follow`, as the last review left them."""
        self._grammar = grammar
        self._source = source
        self._new_record = partial(ReplicaRecord, stop_ids, source)
        self._client = WorkerClient(grammar.pool, grammar.spec)
        self._connection: BatchConnection | None = None
        self._called, self._batched = self._new_record(), self._new_record()

    def accept(self, token: int) -> bool:
        """If the grammar forbids the token, the next question raises `ConstraintError`."""
        self.tokens.append(token)
        return True

    def rollback(self, count: int) -> None:
        if not 0 <= count <= len(self.tokens):
            raise ValueError(f"can't roll back {count} tokens of {len(self.tokens)}")
        if count:
            del self.tokens[-count:]
            for replica in (self._called, self._batched):
                replica.tokens = min(replica.tokens, len(self.tokens))

    def submit(self, batcher: Batcher, request: MaskRequest) -> Ticket:
        request = self._vetted(request)
        if self._connection is None or self._connection.closed:
            self._connection = batcher.connection(self._grammar.pool, self._grammar.built, self._client.private_key)
            self._batched = self._new_record()
        return self._connection.add(self._batched.id, self._batched.update(self.tokens, self._steering, request))

    def collect(self, ticket: Ticket, request: MaskRequest) -> MaskReply:
        """The reply of a ticket that has its outcome."""
        outcome: object = ticket.outcome
        if not isinstance(outcome, tuple):
            self.leave_batch()
            outcome = ticket.before_draft or outcome
            try:
                raise_if_failed(outcome, limits.MASK_SECONDS)
            except RunawayError as error:
                raise self._refusal(request, error) from None
        return self._received(outcome, request, self._batched)

    def leave_batch(self) -> None:
        """Frees the batch's replica, and stops its work."""
        if self._connection:
            self._connection.release(self._batched.id)
            self._connection = None

    def call_alone(self, request: MaskRequest) -> MaskReply:
        """Tries a request again whose batch has lost its worker. The matcher has a worker to itself from then on."""
        self._client.isolate()
        reply = self._call(request)
        self._client.disconnect()  # The next request is batched again, and two replicas might not fit in memory.
        return reply

    def position(self) -> Position:
        return self._call(MaskRequest()).positions[0]

    def mask(self) -> bytes | None:
        return self.position().mask

    def ahead(self, plan: DraftPlan) -> MaskReply:
        return self._call(MaskRequest(plan))

    @property
    def complete(self) -> bool:
        return self.complete_without(0)

    def complete_without(self, count: int) -> bool:
        return self._call(MaskRequest(cuts=[count], last=True)).cut is not None

    def review(self, query: ReviewRequest) -> Review:
        review = self._call(MaskRequest(review=query, last=True)).review
        assert review, "a request for a review is answered with one"
        return review

    def follow(self, directions: Directions, room: int) -> None:
        self._steering = directions, room

    def close(self) -> None:
        """If it has been in a batch, only that batch's thread may call this."""
        self._client.close()
        self.leave_batch()

    def _call(self, request: MaskRequest) -> MaskReply:
        def advance(is_new: bool) -> Advance:
            if is_new := is_new or self._called.failed:
                self._called = self._new_record()
            built = self._grammar.built if is_new else None
            return Advance(built, self._called.update(self.tokens, self._steering, request))

        request = self._vetted(request)
        try:
            outcome = self._client.call(advance, limits.MASK_SECONDS)
        except RunawayError as error:
            raise self._refusal(request, error) from None
        except Exception:
            self._called.failed = True
            raise
        return self._received(outcome, request, self._called)

    def _vetted(self, request: MaskRequest) -> MaskRequest:
        """Spares the workers what has lately run away: that mask is refused, and that grammar gets no draft."""
        runaway, now = self._grammar.runaway, time.monotonic()
        if runaway and now < runaway.until and runaway.tokens == self.tokens and not (request.cuts or request.last):
            raise ConstraintError(runaway.message)
        return request._replace(plan=None) if now < self._grammar.no_drafts_until else request

    def _received(self, outcome: Any, request: MaskRequest, replica: ReplicaRecord) -> MaskReply:
        if isinstance(outcome, BeforeDraft):  # A position that may never be reached can't fail the answer.
            self._grammar.no_drafts_until = time.monotonic() + limits.REFUSAL_SECONDS
            reply = outcome.reply
        else:
            reply = unpack_reply(outcome)
        if request.review and reply.review:
            self._steering = replica.steering = reply.review.directions, len(self.tokens) + request.review.left
        return reply

    def _refusal(self, request: MaskRequest, error: RunawayError) -> ConstraintError:
        message = f"the mask after the answer's first {len(self.tokens)} tokens {error}; simplify the constraint"
        # Steering, picked tokens or a source may be the cause, and other answers may do without them.
        if not (request.review or self._steering or request.picked or self._source):
            self._grammar.runaway = _RunawayMask(self.tokens.copy(), message, time.monotonic() + limits.REFUSAL_SECONDS)
        return ConstraintError(message)
