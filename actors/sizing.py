"""SizingActor: owns the budget and the seats. It admits requests while their bytes fit and a seat is free.

A request keeps its seat only while it can use it well, and while its party has no more than a fair share. One whose
reader has stopped has none, and those with slow masks take turns in a few. `admission` has the rules.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import anyio

from maskloop import limits
from maskloop.actors.mailbox import Mailbox
from maskloop.actors.messages import (
    Admit,
    Admitted,
    Corrected,
    Delivered,
    Grew,
    HasGrammar,
    Release,
    Resized,
    Resume,
    Seat,
    ToBatch,
    ToSizing,
    WantSeat,
)
from maskloop.actors.policy.admission import Claim, LogprobBytes, in_debt, next_seated, running_bytes
from maskloop.actors.policy.fairness import FairQueue
from maskloop.engine.protocol import Fault, Pause, RequestId
from maskloop.errors import BudgetError
from maskloop.log import logger
from maskloop.sizing.cost import Budget, Taken


class SizingActor:
    """`measure` says what others have taken from the budget, given what logprobs hold. A simulation has none."""

    def __init__(
        self,
        inbox: Mailbox[ToSizing],
        budget: Budget,
        max_rows: int,
        batch: Mailbox[ToBatch],
        measure: Callable[[int], Taken] | None,
    ) -> None:
        self.inbox = inbox
        self.budget = budget
        self._seats: dict[Seat, int] = {"ordinary": max_rows, "slow": limits.SLOW_ROWS}
        self._batch = batch
        self._measure = measure
        self._measure_at = -math.inf if measure else math.inf
        self._starved = False
        self._waiting: dict[RequestId, Claim] = {}
        self._claims: dict[RequestId, Claim] = {}
        self._line = FairQueue[Claim]()
        """Those that want an ordinary seat, and have none."""
        self._moving: dict[RequestId, Seat] = {}
        """Rows that want a slow seat, and those that have one and want an ordinary one."""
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
                turns_at = anyio.current_time() + (limits.SLOW_SECONDS if "slow" in self._moving.values() else math.inf)
                with anyio.CancelScope(deadline=min(turns_at, self._measure_at)):
                    self._take(await self.inbox.receive())
                for message in self.inbox.drain():
                    self._take(message)
                self._resize()
                self._end_turns()
                self._move()
                self._relieve()
                self._admit()

    def _take(self, message: ToSizing) -> None:
        match message:
            case Admit():
                self._queue(message)
            case HasGrammar(request) if claim := self._claims.get(request) or self._waiting.get(request):
                claim.awaits_grammar = False
            case Grew(request, answered):
                self._claims[request].answered = answered
                self._claims[request].price(self.budget.cost)
                self._logprobs.note(self._claims[request])
            case Corrected(cost):
                self.budget = replace(self.budget, cost=cost)
                for claim in (self._claims | self._waiting).values():
                    claim.price(cost)
            case WantSeat(request, seat):
                self._want(self._claims[request], seat)
            case Release(request) if claim := self._claims.pop(request, None) or self._waiting.pop(request, None):
                self._line.discard(claim.path, claim)
                self._moving.pop(request, None)
                self._logprobs.free(request)
            case Delivered(call):
                self._logprobs.free(call)

    def _queue(self, ask: Admit) -> None:
        """What could not run even alone is refused."""
        spec, prompt = ask.spec, len(ask.spec.prompt)
        each = self.budget.cost.logprob(spec.sampling.logprobs)
        try:
            room = self.budget.answer_room(prompt, spec.max_tokens, spec.asked_tokens, each * max(ask.party.kept, 1))
        except BudgetError as error:
            ask.reply.send(Fault(ask.request, error))
        else:
            claim = Claim(ask.request, ask.party, prompt, room, each, ask.awaits_grammar, ask.reply)
            claim.price(self.budget.cost)
            self._waiting[ask.request] = claim
            self._line.add(claim.path, claim)

    def _want(self, claim: Claim, seat: Seat | None) -> None:
        self._line.discard(claim.path, claim)
        self._moving.pop(claim.request, None)
        if seat == "ordinary" and claim.seat is None:
            self._line.add(claim.path, claim, first=True)
        elif seat and seat != claim.seat:
            self._moving[claim.request] = seat
        if seat is None:
            self._seat(claim, None)
        elif seat == "slow" and claim.seat == "ordinary":
            claim.seat = None  # It is paused only if no slow seat is free.

    def _resize(self) -> None:
        taken, now = self.budget.taken, anyio.current_time()
        if self._measure and now >= self._measure_at:
            taken, self._measure_at = self._measure(self._logprobs.filled), now + limits.MEMORY_POLL_SECONDS
            self._warn_if_starved(replace(self.budget, taken=taken))
        if (taken := taken._replace(logprobs=self._logprobs.filled)) != self.budget.taken:
            self.budget = replace(self.budget, taken=taken)
            self._batch.send(Resized(taken))

    def _warn_if_starved(self, budget: Budget) -> None:
        claims = itertools.chain(self._claims.values(), self._waiting.values())
        starved = budget.taken.programs > 0 and not all(claim.seat or budget.affords(claim.bytes) for claim in claims)
        if starved and not self._starved:
            logger().warning("a request waits for memory that other programs have taken", budget_bytes=budget.now)
        self._starved = starved

    def _end_turns(self) -> None:
        """A mask that is cut short starts again, so turns grow until it fits. The shortest turn goes first."""
        seated = [claim for claim in self._claims.values() if claim.seat == "slow"]
        seated.sort(key=lambda claim: -claim.seated_at)  # The latest has the least work to lose.
        turns = sorted(self._claims[request].turn for request, seat in self._moving.items() if seat == "slow")
        for turn in turns[self._seats["slow"] - len(seated) :][: len(seated)]:
            for claim in seated:
                over = anyio.current_time() >= claim.seated_at + min(turn, claim.turn)
                if over and claim.request not in self._moving:
                    claim.seat, claim.turn = None, min(2 * claim.turn, 2 * limits.MASK_SECONDS)
                    self._moving[claim.request] = "slow"
                    break

    def _move(self) -> None:
        """A row that has sped up keeps its slow seat while it waits for an ordinary one."""
        taken = Counter(claim.seat for claim in self._claims.values())
        # Slow seats last, as a row that moves to an ordinary one may free one.
        for request, seat in sorted(self._moving.items(), key=lambda m: (m[1] == "slow") * self._claims[m[0]].turn):
            claim = self._claims[request]
            if taken[seat] < self._seats[seat]:
                taken[claim.seat] -= 1
                taken[seat] += 1
                del self._moving[request]
                self._seat(claim, seat)
            elif claim.seat is None:
                self._seat(claim, None)

    def _relieve(self) -> None:
        """When rows outgrow the budget, a party with more than its share gives way before the batch evicts another.

        A row that needs memory which other programs have taken waits for that without a seat.
        """
        for claim in self._claims.values():
            if claim.seat and not (claim.awaits_grammar or self.budget.affords(claim.least_bytes)):
                self._moving.pop(claim.request, None)
                self._displace(claim)
        while running_bytes(self._claims.values()) > self.budget.shared:
            seated = [claim for claim in self._claims.values() if claim.seat == "ordinary"]
            if (debtor := in_debt(seated, seated)) is None:
                return
            self._displace(debtor)

    def _admit(self) -> None:
        seats = self._seats["ordinary"]
        while chosen := next_seated(self._line, self._claims.values(), seats, self.budget, self._logprobs):
            claim, leaving = chosen
            self._line.discard(claim.path, claim, had_turn=True)
            for debtor in leaving:
                self._displace(debtor)
            self._seat(claim, "ordinary")
            if not claim.admitted:
                claim.admitted, self._claims[claim.request] = True, self._waiting.pop(claim.request)
                self._logprobs.note(claim)
                self._resize()
                claim.reply.send(Admitted(claim.max_tokens))

    def _displace(self, claim: Claim) -> None:
        """Its row is paused, and keeps its cache for as long as nobody needs the room."""
        self._seat(claim, None)
        self._line.add(claim.path, claim, first=True)

    def _seat(self, claim: Claim, seat: Seat | None) -> None:
        claim.seat, claim.seated_at = seat, anyio.current_time()
        if claim.paused != (seat is None):
            claim.paused = seat is None
            self._batch.send(Pause(claim.request) if claim.paused else Resume(claim.request))
