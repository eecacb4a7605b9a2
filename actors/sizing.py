"""SizingActor: owns the budget and the seats. It admits requests while their bytes fit and a seat is free.

A request keeps its seat only while it can use it well, and while its party has no more than a fair share. One whose
reader has stopped has none, and those with slow masks take turns in a few. `policy.admission` has the rules.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import anyio

from maskloop import limits
from maskloop.actors import messages
from maskloop.actors.messages import Mailbox, ToBatch, ToRequest, ToSizing
from maskloop.actors.policy.admission import LogprobBytes, Seat, SeatClaim, in_debt, next_seated, running_bytes
from maskloop.actors.policy.fairness import FairQueue
from maskloop.actors.policy.memory import fits
from maskloop.engine.protocol import Fault, Pause, RequestId
from maskloop.errors import BudgetError
from maskloop.log import logger
from maskloop.sizing.cost import Budget, Taken

Measure = Callable[[int], Taken]
"""What others have taken from the budget, given what logprobs hold. A simulation measures nothing."""


class SizingActor:
    def __init__(
        self, inbox: Mailbox[ToSizing], budget: Budget, max_rows: int, batch: Mailbox[ToBatch], measure: Measure | None
    ) -> None:
        self.inbox = inbox
        self.budget = budget
        self._seats = {Seat.ORDINARY: max_rows, Seat.SLOW: limits.SLOW_ROWS}
        self._batch = batch
        self._measure = measure
        self._measure_at = -math.inf if measure else math.inf
        self._starved = False
        self._waiting: dict[RequestId, SeatClaim] = {}
        self._replies: dict[RequestId, Mailbox[ToRequest]] = {}
        self._claims: dict[RequestId, SeatClaim] = {}
        self._paused: set[RequestId] = set()
        """The rows that the batch has been told to pause."""
        self._line = FairQueue[SeatClaim]()
        """The claims that want an ordinary seat, and have no seat."""
        self._moving: dict[RequestId, Seat] = {}
        """The seat that each row wants, if that is a slow one, or if it has a slow one and wants an ordinary one."""
        self._logprobs = LogprobBytes()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def admitted(self) -> int:
        return len(self._claims)

    async def run(self) -> None:
        with self.inbox:
            while True:
                turn_due = limits.SLOW_SECONDS if Seat.SLOW in self._moving.values() else math.inf
                for message in await self.inbox.receive_all(min(anyio.current_time() + turn_due, self._measure_at)):
                    self._take(message)
                self._resize()
                self._end_slow_turns()
                self._change_seats()
                self._relieve()
                self._admit()
                self._pause_the_seatless()

    def _take(self, message: ToSizing) -> None:
        match message:
            case messages.Admit():
                self._queue(message)
            case messages.HasGrammar(request) if claim := self._claims.get(request) or self._waiting.get(request):
                claim.awaits_grammar = False
            case messages.Grew(request, answered):
                self._claims[request].answered = answered
                self._claims[request].price(self.budget.cost)
                self._logprobs.note(self._claims[request])
            case messages.Corrected(cost):
                self.budget = replace(self.budget, cost=cost)
                for claim in (self._claims | self._waiting).values():
                    claim.price(cost)
            case messages.WantSeat(request, seat):
                self._want(self._claims[request], seat)
            case messages.Release(id_) if claim := self._claims.pop(id_, None) or self._waiting.pop(id_, None):
                self._line.discard(claim.path, claim)
                self._moving.pop(id_, None)
                self._replies.pop(id_, None)
                self._logprobs.free(id_)
            case messages.Delivered(call):
                self._logprobs.free(call)

    def _queue(self, ask: messages.Admit) -> None:
        """Puts a request in line, or refuses it if it could not run even alone."""
        spec, prompt = ask.spec, len(ask.spec.prompt)
        each = self.budget.cost.logprob(spec.sampling.logprobs)
        try:
            room = self.budget.answer_room(prompt, spec.max_tokens, spec.asked_tokens, each * max(ask.party.kept, 1))
        except BudgetError as error:
            ask.reply.send(Fault(ask.request, error))
        else:
            claim = SeatClaim(ask.request, ask.party, prompt, room, each, ask.awaits_grammar)
            claim.price(self.budget.cost)
            self._waiting[ask.request], self._replies[ask.request] = claim, ask.reply
            self._line.add(claim.path, claim)

    def _want(self, claim: SeatClaim, seat: Seat | None) -> None:
        self._line.discard(claim.path, claim)
        self._moving.pop(claim.request, None)
        if seat is Seat.ORDINARY and claim.seat is None:
            self._line.add(claim.path, claim, first=True)
        elif seat and seat != claim.seat:
            self._moving[claim.request] = seat
        if seat is None or (seat is Seat.SLOW and claim.seat is Seat.ORDINARY):
            claim.seat = None

    def _resize(self) -> None:
        taken, now = self.budget.taken, anyio.current_time()
        if self._measure and now >= self._measure_at:
            taken, self._measure_at = self._measure(self._logprobs.filled), now + limits.MEMORY_POLL_SECONDS
            self._warn_if_starved(replace(self.budget, taken=taken))
        if (taken := taken._replace(logprobs=self._logprobs.filled)) != self.budget.taken:
            self.budget = replace(self.budget, taken=taken)
            self._batch.send(messages.Resized(taken))

    def _warn_if_starved(self, budget: Budget) -> None:
        claims = itertools.chain(self._claims.values(), self._waiting.values())
        starved = budget.taken.programs > 0 and not all(claim.seat or budget.affords(claim.bytes) for claim in claims)
        if starved and not self._starved:
            logger().warning("a request waits for memory that other programs have taken", budget_bytes=budget.now)
        self._starved = starved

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
        row that needs memory which other programs have taken waits for it without a seat."""
        for claim in self._claims.values():
            if claim.seat and not (claim.awaits_grammar or self.budget.affords(claim.least_bytes)):
                self._moving.pop(claim.request, None)
                self._displace(claim)
        while not fits(0, running_bytes(self._claims.values()), self.budget):  # Not even an empty row would fit.
            seated = [claim for claim in self._claims.values() if claim.seat is Seat.ORDINARY]
            if (debtor := in_debt(seated, seated)) is None:
                return
            self._displace(debtor)

    def _admit(self) -> None:
        seats, admitted = self._seats[Seat.ORDINARY], self._claims.values()
        while self._line and (chosen := next_seated(self._line, admitted, seats, self.budget, self._logprobs)):
            claim, leaving = chosen
            self._line.discard(claim.path, claim, had_turn=True)
            for debtor in leaving:
                self._displace(debtor)
            claim.seat = Seat.ORDINARY
            if claim.request in self._waiting:
                self._claims[claim.request] = self._waiting.pop(claim.request)
                self._logprobs.note(claim)
                self._resize()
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
