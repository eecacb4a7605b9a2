"""SizingActor: admits requests, first come first served, while their bytes fit the budget and a seat is free.

A request claims room for its tokens and the next few, not for its longest answer. When rows outgrow the budget, the
batch evicts one, and nobody is admitted until all fit again. One that can't run has no claim against one that can.

A request keeps its seat only while it can use it well: one whose reader has stopped has none, and those with slow
masks take turns in a few.
"""

from collections import Counter
from dataclasses import dataclass

import anyio

from maskloop import limits
from maskloop.actors.mailbox import Mailbox
from maskloop.actors.messages import (
    Admit,
    Admitted,
    Corrected,
    Grew,
    HasGrammar,
    Release,
    Resume,
    Seat,
    ToBatch,
    ToRequest,
    ToSizing,
    WantSeat,
)
from maskloop.errors import BudgetError
from maskloop.protocols import Fault, Pause, RequestId
from maskloop.sizing.cost import Budget, Cost


@dataclass
class _Claim:
    prompt: int
    max_tokens: int
    awaits_grammar: bool
    reply: Mailbox[ToRequest]
    answered: int = 0
    bytes: int = 0
    seat: Seat | None = "ordinary"
    seated_at: float = 0.0
    turn: float = 0.0
    """How long it may keep a slow seat from others. It doubles each time that the row has to make way."""
    paused: bool = False

    def price(self, cost: Cost) -> None:
        """Until it has answered, it needs room for the peak of its prefill too."""
        tokens = self.prompt + min(self.answered + limits.GROWTH_AHEAD, self.max_tokens)
        prefill = 0 if self.answered else cost.peak(self.prompt, min(self.prompt, limits.LEAST_CHUNK))
        self.bytes = max(cost.peak(tokens), prefill)


class SizingActor:
    def __init__(self, inbox: Mailbox[ToSizing], budget: Budget, max_rows: int, batch: Mailbox[ToBatch]) -> None:
        self.inbox = inbox
        self._budget = budget
        self._seats: dict[Seat, int] = {"ordinary": max_rows, "slow": limits.SLOW_ROWS}
        self._batch = batch
        self._waiting: dict[RequestId, _Claim] = {}
        self._claims: dict[RequestId, _Claim] = {}
        self._moving: dict[RequestId, Seat | None] = {}

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def admitted(self) -> int:
        return len(self._claims)

    async def run(self) -> None:
        with self.inbox:
            while True:
                with anyio.move_on_after(limits.SLOW_SECONDS if "slow" in self._moving.values() else None):
                    self._take(await self.inbox.receive())
                for message in self.inbox.drain():
                    self._take(message)
                self._end_turns()
                self._reseat()
                self._admit_in_order()

    def _take(self, message: ToSizing) -> None:
        match message:
            case Admit():
                self._queue(message)
            case HasGrammar(request) if claim := self._claims.get(request) or self._waiting.get(request):
                claim.awaits_grammar = False
            case Grew(request, answered):
                self._claims[request].answered = answered
                self._claims[request].price(self._budget.cost)
            case Corrected(budget):
                self._budget = budget
                for claim in (self._claims | self._waiting).values():
                    claim.price(budget.cost)
            case WantSeat(request, seat):
                self._moving[request] = seat
                if seat != "ordinary":  # A row that has sped up stays seated while it waits.
                    self._claims[request].seat = None
            case Release(request):
                for table in (self._waiting, self._claims, self._moving):
                    table.pop(request, None)

    def _queue(self, ask: Admit) -> None:
        """What could not run even alone is refused."""
        prompt = len(ask.spec.prompt)
        try:
            room = self._budget.answer_room(prompt, ask.spec.max_tokens, ask.spec.asked_tokens)
        except BudgetError as error:
            ask.reply.send(Fault(ask.request, error))
        else:
            claim = _Claim(prompt, room, ask.awaits_grammar, ask.reply, turn=limits.SLOW_TURN_SECONDS)
            claim.price(self._budget.cost)
            self._waiting[ask.request] = claim

    def _end_turns(self) -> None:
        """A mask that is cut short starts again, so turns grow until it fits. The shortest turn goes first."""
        seated = [(request, claim) for request, claim in self._claims.items() if claim.seat == "slow"]
        seated.sort(key=lambda pair: -pair[1].seated_at)  # The latest has the least work to lose.
        turns = sorted(self._claims[request].turn for request, seat in self._moving.items() if seat == "slow")
        for turn in turns[self._seats["slow"] - len(seated) :][: len(seated)]:
            for request, claim in seated:
                over = anyio.current_time() >= claim.seated_at + min(turn, claim.turn)
                if over and request not in self._moving:
                    claim.seat, claim.turn = None, min(2 * claim.turn, 2 * limits.MASK_SECONDS)
                    self._moving[request] = "slow"
                    break

    def _reseat(self) -> None:
        """Rows that have begun come before those that haven't."""
        taken = Counter(claim.seat for claim in self._claims.values())
        # Slow seats last, as a row that moves to an ordinary one may free one.
        for request, seat in sorted(self._moving.items(), key=lambda m: (m[1] == "slow") * self._claims[m[0]].turn):
            claim = self._claims[request]
            if seat is None or seat == claim.seat or taken[seat] < self._seats[seat]:
                taken[claim.seat] -= 1
                taken[seat] += 1
                claim.seat, claim.seated_at = seat, anyio.current_time()
                del self._moving[request]
            if claim.paused != (claim.seat is None):
                claim.paused = claim.seat is None
                self._batch.send(Pause(request) if claim.paused else Resume(request))

    def _admit_in_order(self) -> None:
        """Nobody passes a request that could run, or small ones could starve a large one.

        Those that await a grammar take only what is unused, and half the room at most, so that a slow compile never
        fills the batch.
        """
        claims, room = self._claims.values(), self._budget.shared
        seats = self._seats["ordinary"] - sum(claim.seat == "ordinary" for claim in claims)
        pending = [claim.bytes for claim in claims if claim.awaits_grammar]
        running = sum(claim.bytes for claim in claims if claim.seat and not claim.awaits_grammar)
        unused = room - sum(claim.bytes for claim in claims)
        admitted: list[RequestId] = []
        for request, claim in self._waiting.items():
            if len(admitted) >= seats:
                break
            if claim.awaits_grammar:
                if len(pending) >= self._seats["ordinary"] // 2 or claim.bytes > min(unused, room // 2 - sum(pending)):
                    continue
                pending.append(claim.bytes)
            elif running and running + claim.bytes > room:
                break
            else:
                running += claim.bytes
            unused -= claim.bytes
            admitted.append(request)
        for request in admitted:
            claim = self._claims[request] = self._waiting.pop(request)
            claim.reply.send(Admitted(claim.max_tokens))
