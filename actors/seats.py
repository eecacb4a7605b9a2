"""SizingActor's part for one loaded model: it admits requests while their bytes fit and a seat is free.

A request keeps its seat only while it can use it well, and while its party has no more than a fair share. One whose
reader has stopped has none, and those with slow masks take turns in a few. `policy.admission` has the rules.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

import anyio

from maskloop import limits
from maskloop.actors import messages
from maskloop.actors.messages import Mailbox, ToBatch, ToRequest
from maskloop.actors.policy.admission import LogprobBytes, Seat, SeatClaim, in_debt, next_seated, running_bytes
from maskloop.actors.policy.fairness import FairQueue
from maskloop.actors.policy.memory import fits
from maskloop.actors.policy.models import Need
from maskloop.engine.protocol import Fault, Pause, RequestId
from maskloop.errors import BudgetError
from maskloop.sizing.cost import Budget, Taken


class Seats:
    def __init__(self, own: Budget, max_rows: int, batch: Mailbox[ToBatch], logprobs: LogprobBytes) -> None:
        self.own = own
        """The model's fixed room. It decides what is refused, so that doesn't depend on which others are loaded."""
        self.budget = own
        """The model's share now."""
        self._seats = {Seat.ORDINARY: max_rows, Seat.SLOW: limits.SLOW_ROWS}
        self._batch = batch
        self._waiting: dict[RequestId, SeatClaim] = {}
        self._replies: dict[RequestId, Mailbox[ToRequest]] = {}
        self._claims: dict[RequestId, SeatClaim] = {}
        self._paused: set[RequestId] = set()
        """The rows that the batch has been told to pause."""
        self._unread: set[RequestId] = set()
        """The rows that want no seat, since their readers have stopped."""
        self._line = FairQueue[SeatClaim]()
        """The claims that want an ordinary seat, and have no seat."""
        self._moving: dict[RequestId, Seat] = {}
        """The seat that each row wants, if that is a slow one, or if it has a slow one and wants an ordinary one."""
        self._logprobs = logprobs
        self._shares = itertools.count()
        self._unconfirmed: dict[int, int] = {}
        """For each cut in the share that the batch has yet to confirm, the bytes that it had before."""

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def admitted(self) -> int:
        return len(self._claims)

    @property
    def running_bytes(self) -> int:
        return running_bytes(self._claims.values())

    @property
    def most_held(self) -> int:
        """The bytes that the batch may be using, which no other model can be given."""
        return max([self.budget.bytes, *self._unconfirmed.values()])

    @property
    def is_starved(self) -> bool:
        """Whether a request waits for memory that other programs have taken."""
        return self.budget.taken.programs > 0 and not all(c.seat or self.budget.affords(c.bytes) for c in self._all())

    @property
    def next_turn_at(self) -> float:
        return anyio.current_time() + limits.SLOW_SECONDS if Seat.SLOW in self._moving.values() else math.inf

    def serves(self, call: Hashable) -> bool:
        """Whether it has a request of this `Party.call`."""
        return call is not None and any(claim.party.call == call for claim in self._all())

    def has_unread(self, before: RequestId) -> bool:
        """Whether the reader of an earlier request has stopped."""
        return any(request < before for request in self._unread)

    def need(self, budget: int, taken: Taken) -> tuple[float, Need]:
        """The id of its oldest request that could run if it had the whole `budget`, and the share that it asks for."""
        alone = replace(self.own.resized(budget), taken=taken)

        def could_run(claim: SeatClaim) -> bool:
            is_held_up = claim.awaits_grammar or claim.request in self._unread
            is_afforded = alone.affords(claim.least_bytes if claim.seat else claim.bytes)
            return is_afforded and not is_held_up and self._logprobs.fit(claim, self.own)

        waiting = itertools.islice(filter(could_run, self._waiting.values()), self._seats[Seat.ORDINARY])
        if not (claims := [*filter(could_run, self._claims.values()), *waiting]):
            return math.inf, Need()
        oldest = min(claims, key=lambda claim: claim.request)
        largest = max(claim.bytes for claim in claims if claim.seat or claim is oldest)
        least = min(math.ceil(largest * limits.LEAST_SHARE_FACTOR), self.own.bytes)
        return oldest.request, Need(least, sum(claim.bytes for claim in claims) * limits.AMPLE_SHARE_FACTOR)

    def start_empty(self) -> None:
        """A batch that has just started holds nothing, so it has no cut to confirm."""
        self.budget = replace(self.own.resized(0), is_partial=True)
        self._batch.send(messages.NewShare(self.budget, None))

    def resize(self, nbytes: int, taken: Taken, *, is_partial: bool) -> None:
        """Gives the model a share of `nbytes`, and tells its batch of any change."""
        before = self.budget
        if (nbytes, is_partial) != (before.bytes, before.is_partial):
            self.budget = replace(self.own.resized(nbytes), taken=taken, is_partial=is_partial)
            cut = next(self._shares) if nbytes < before.bytes else None
            if cut is not None:
                self._unconfirmed[cut] = before.bytes
            self._batch.send(messages.NewShare(self.budget, cut))
        elif taken != before.taken:
            self.budget = replace(before, taken=taken)
            self._batch.send(messages.Resized(taken))

    def take(self, message: messages.ToSizing) -> None:
        match message:
            case messages.HasGrammar(request) if claim := self._claims.get(request) or self._waiting.get(request):
                claim.awaits_grammar = False
            case messages.Grew(request, answered):
                self._claims[request].answered = answered
                self._claims[request].price(self.budget.cost)
                self._logprobs.note(self._claims[request])
            case messages.Corrected(cost):
                self.own, self.budget = replace(self.own, cost=cost), replace(self.budget, cost=cost)
                for claim in self._all():
                    claim.price(cost)
            case messages.Shrank(cut):
                self._unconfirmed = {later: nbytes for later, nbytes in self._unconfirmed.items() if later > cut}
            case messages.WantSeat(request, seat):
                self._want(self._claims[request], seat)

    def queue(self, ask: messages.Admit) -> None:
        """Puts a request in line, or refuses it if it could not run even alone."""
        spec, prompt = ask.spec, len(ask.spec.prompt)
        each = self.own.cost.logprob(spec.sampling.logprobs)
        try:
            own = self.own.beside_images(sum(spec.image_bytes))
            room = own.answer_room(prompt, spec.max_tokens, spec.asked_tokens, each * max(ask.party.kept, 1))
        except BudgetError as error:
            ask.reply.send(Fault(ask.request, error))
        else:
            claim = SeatClaim(ask.request, ask.party, prompt, room, each, ask.awaits_grammar, spec.image_bytes)
            claim.price(self.own.cost)
            self._waiting[ask.request], self._replies[ask.request] = claim, ask.reply
            self._line.add(claim.path, claim)

    def release(self, request: RequestId) -> bool:
        """Returns whether it had the request."""
        if claim := self._claims.pop(request, None) or self._waiting.pop(request, None):
            self._line.discard(claim.path, claim)
            self._moving.pop(request, None)
            self._replies.pop(request, None)
            self._unread.discard(request)
            self._logprobs.free(request)
        return claim is not None

    def arrange(self, on_logprobs: Callable[[], None]) -> None:
        """Hands the seats out. It calls `on_logprobs` when a newcomer's logprobs have changed the budget."""
        self._end_slow_turns()
        self._change_seats()
        self._relieve()
        self._admit(on_logprobs)
        self._pause_the_seatless()

    def _all(self) -> Iterator[SeatClaim]:
        return itertools.chain(self._claims.values(), self._waiting.values())

    def _want(self, claim: SeatClaim, seat: Seat | None) -> None:
        self._line.discard(claim.path, claim)
        self._moving.pop(claim.request, None)
        (self._unread.discard if seat else self._unread.add)(claim.request)
        if seat is Seat.ORDINARY and claim.seat is None:
            self._line.add(claim.path, claim, first=True)
        elif seat and seat != claim.seat:
            self._moving[claim.request] = seat
        if seat is None or (seat is Seat.SLOW and claim.seat is Seat.ORDINARY):
            claim.seat = None

    def _end_slow_turns(self) -> None:
        """A mask that is cut short starts again, so turns grow until it fits. The shortest turn goes first."""
        seated = [claim for claim in self._claims.values() if claim.seat is Seat.SLOW]
        seated.sort(key=lambda claim: -claim.seated_at)  # The row that was seated last has the least work to lose.
        turns = sorted(self._claims[request].turn for request, seat in self._moving.items() if seat is Seat.SLOW)
        for turn in turns[self._seats[Seat.SLOW] - len(seated) :][: len(seated)]:
            for claim in seated:
                over = anyio.current_time() >= claim.seated_at + min(turn, claim.turn)
                if over and claim.request not in self._moving:
                    claim.seat, claim.turn = None, min(2 * claim.turn, 2 * limits.MASK_SECONDS)
                    self._moving[claim.request] = Seat.SLOW
                    break

    def _change_seats(self) -> None:
        """A row that has sped up keeps its slow seat while it waits for an ordinary one."""
        taken = Counter(claim.seat for claim in self._claims.values())
        # Slow seats are given last, as a row that moves to an ordinary one may free one.
        for request, seat in sorted(self._moving.items(), key=lambda m: (m[1] is Seat.SLOW) * self._claims[m[0]].turn):
            claim = self._claims[request]
            if taken[seat] < self._seats[seat]:
                taken[claim.seat] -= 1
                taken[seat] += 1
                del self._moving[request]
                claim.seat, claim.seated_at = seat, anyio.current_time()

    def _relieve(self) -> None:
        """When rows outgrow the budget, a party with more than its share gives way before the batch evicts another. A
        row that needs memory which other programs or models have taken waits for it without a seat."""
        for claim in self._claims.values():
            if claim.seat and not (claim.awaits_grammar or self.budget.affords(claim.least_bytes)):
                self._moving.pop(claim.request, None)
                self._displace(claim)
        while not fits(0, running_bytes(self._claims.values()), self.budget):  # Not even an empty row would fit.
            seated = [claim for claim in self._claims.values() if claim.seat is Seat.ORDINARY]
            if (debtor := in_debt(seated, seated)) is None:
                return
            self._displace(debtor)

    def _admit(self, on_logprobs: Callable[[], None]) -> None:
        line, seats, admitted = self._line, self._seats[Seat.ORDINARY], self._claims.values()
        while line and (chosen := next_seated(line, admitted, seats, self.budget, self._logprobs, self.own)):
            claim, leaving = chosen
            self._line.discard(claim.path, claim, had_turn=True)
            for debtor in leaving:
                self._displace(debtor)
            claim.seat = Seat.ORDINARY
            if claim.request in self._waiting:
                self._claims[claim.request] = self._waiting.pop(claim.request)
                if claim.logprob_bytes:
                    self._logprobs.note(claim)
                    on_logprobs()
                self._replies.pop(claim.request).send(messages.Admitted(claim.max_tokens))

    def _displace(self, claim: SeatClaim) -> None:
        claim.seat = None
        self._line.add(claim.path, claim, first=True)

    def _pause_the_seatless(self) -> None:
        """The batch hears only where each row has ended up, so one that changes seats is never paused."""
        for request, claim in self._claims.items():
            if (claim.seat is None) != (request in self._paused):
                self._batch.send(messages.Resume(request) if claim.seat else Pause(request))
        self._paused = {request for request, claim in self._claims.items() if claim.seat is None}
