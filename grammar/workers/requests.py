"""A request for masks: what it means, and how it and its reply cross to a worker.

The program keeps only an answer's tokens and its steering. A worker keeps a replica, which is a real matcher, and each
request brings that up to date. So any worker can take over at any point.

Both sides do this for every row of every step. They send plain tuples, since pickle looks up the class of each named
tuple and enum, and calls Python to make it.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from maskloop.errors import ConstraintError
from maskloop.grammar import protocol
from maskloop.grammar.match.guessing import FORCED
from maskloop.grammar.protocol import Directions, DraftPlan, Guess, MaskReply, Matcher, Position, Slot

Packed = tuple[Any, ...]

_PLACES = tuple(protocol.Place)
_new: Callable[..., Any] = tuple.__new__
"""Makes a named tuple from all of its fields, without the call to Python that its constructor is."""


class MaskRequest(NamedTuple):
    plan: DraftPlan | None = None
    """Draft by this plan, and give the masks along the draft too."""
    cuts: Sequence[int] = ()
    """Where stop strings would end the answer, in bytes back. The first that leaves it complete is the whole reply."""
    review: protocol.ReviewRequest | None = None
    """This comes first. If it is final, or sends the answer back, nothing else is done."""
    last: bool = False
    """No more tokens may follow, so a mask matters only if the answer is complete."""
    picked: Sequence[int] = ()
    """Tokens that are already chosen. They stand in for the draft."""


def reply_to(matcher: Matcher, request: MaskRequest) -> MaskReply:
    """Answers the request, and leaves the matcher where it was."""
    plan, cuts, query, last, picked = request
    review = matcher.review(query) if query else None
    if query and review and (review.back or query.final):
        return MaskReply(review=review)
    for cut in cuts:
        if matcher.complete_without(cut):
            return MaskReply(cut=cut, review=review)
    if last and not matcher.complete:
        return MaskReply(review=review)
    if plan and not picked:
        return matcher.ahead(plan)._replace(review=review)
    positions, guesses = [matcher.position()], []
    for token in picked:
        if not (positions[-1].allows(token) and matcher.accept(token)):
            break
        positions.append(matcher.position())
        guesses.append(Guess(token, FORCED, drafted=True))
    matcher.rollback(len(guesses))
    return MaskReply(positions, guesses, review=review)


class ReplicaRecord:
    """In the program: what one replica has been sent."""

    _ids = itertools.count()

    def __init__(self, stop_ids: frozenset[int], source: str | None) -> None:
        self.id = next(self._ids)
        self.tokens = 0
        """So many of the replica's tokens are still the answer's."""
        self.steering: tuple[Directions, int] | None = None
        self.failed = False
        """A request failed, so the replica may be anywhere and must not be used again."""
        self._unsent: tuple[frozenset[int], str | None] | None = stop_ids, source
        self._text = b""

    def update(self, tokens: list[int], steering: tuple[Directions, int] | None, request: MaskRequest) -> Packed:
        """The request, with what has changed since the last. `Replica.serve` reads it."""
        plan, cuts, query, last, picked = request
        draft = None
        if plan:
            known = len(self._text) if plan.text.startswith(self._text) else 0
            draft, self._text = (known, plan.text[known:], plan[1:]), plan.text
        turn = None if steering is self.steering else steering
        move = self._unsent, turn, self.tokens, tokens[self.tokens :]
        self._unsent, self.steering, self.tokens = None, steering, len(tokens)
        return move, draft, tuple(cuts), query and (tuple(query.directions), *query[1:]), last, tuple(picked)


class _RealMatcher(Matcher, Protocol):
    """See `maskloop.grammar.match.matcher`, which the program can't import without xgrammar."""

    tokens: list[int]

    def ahead(self, plan: DraftPlan, first: Position | None = None) -> MaskReply: ...


class Replica:
    """In a worker: the real matcher of one answer."""

    def __init__(self, new_matcher: Callable[[frozenset[int], str | None], _RealMatcher]) -> None:
        self.last_seconds = float("inf")
        """What its last request took. The first may have to load the grammar."""
        self._new_matcher = new_matcher
        self._text = b""

    def serve(self, update: Packed, before_draft: Callable[[MaskReply], object]) -> Packed:
        """`before_draft` is given the reply as it stands when a draft begins."""
        (opening, steering, keep, tokens), draft, cuts, query, last, picked = update
        if opening:
            self._matcher = self._new_matcher(*opening)
        matcher = self._matcher
        matcher.rollback(len(matcher.tokens) - keep)
        if steering:
            matcher.follow(*steering)
        for token in tokens:
            if not matcher.accept(token):
                raise ConstraintError(f"the grammar rejects token {token}, which its own mask allowed")
        query = query and protocol.ReviewRequest(_new(Directions, query[0]), *query[1:])
        reply = reply_to(matcher, _new(MaskRequest, (None, cuts, query, last, picked)))
        positions, guesses = reply.positions, reply.guesses
        if draft:
            known, text, rest = draft
            self._text = self._text[:known] + text
            if positions and not picked:
                before_draft(reply)
                drafted = matcher.ahead(DraftPlan(self._text, *rest), positions[0])
                positions, guesses = drafted.positions, drafted.guesses
        return (
            [(*head, slot and (_PLACES.index(slot.place), *slot[1:])) for *head, slot in positions],
            list(map(tuple, guesses)),
            reply.cut,
            reply.review and (tuple(reply.review.directions), *reply.review[1:]),
        )


def unpack_reply(packed: Packed) -> MaskReply:
    positions, guesses, cut, review = packed
    return MaskReply(
        [_new(Position, (*head, slot and _new(Slot, (_PLACES[slot[0]], *slot[1:])))) for *head, slot in positions],
        [_new(Guess, guess) for guess in guesses],
        cut,
        review and protocol.Review(_new(Directions, review[0]), *review[1:]),
    )
