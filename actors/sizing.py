"""SizingActor: admits requests, first come first served, while their tokens fit the budget and a seat is free.

A request keeps its tokens until it ends. It keeps its seat only while it can use it well: one whose reader has
stopped has none, and one with slow masks competes with its like.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from maskloop import limits
from maskloop.actors.mailbox import Mailbox
from maskloop.actors.messages import Admit, Admitted, HasGrammar, Release, Resume, Seat, ToBatch, ToSizing, WantSeat
from maskloop.protocols import Pause, RequestId


@dataclass
class _Claim:
    """A request reserves its prompt and its longest answer, so an admitted row never runs out of room."""

    tokens: int
    seat: Seat | None = "ordinary"
    paused: bool = False


class SizingActor:
    def __init__(self, token_budget: int, max_rows: int, batch: Mailbox[ToBatch]) -> None:
        self.inbox = Mailbox[ToSizing]()
        self._token_budget = token_budget
        self._seats: dict[Seat, int] = {"ordinary": max_rows, "slow": limits.SLOW_ROWS}
        self._batch = batch
        self._waiting: dict[RequestId, Admit] = {}
        self._claims: dict[RequestId, _Claim] = {}
        self._moving: dict[RequestId, Seat | None] = {}
        self._awaiting_grammar: set[RequestId] = set()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def admitted(self) -> int:
        return len(self._claims)

    async def run(self) -> None:
        with self.inbox:
            while True:
                for message in [await self.inbox.receive(), *self.inbox.drain()]:
                    match message:
                        case Admit(request):
                            self._waiting[request] = message
                            if message.awaits_grammar:
                                self._awaiting_grammar.add(request)
                        case HasGrammar(request):
                            self._awaiting_grammar.discard(request)
                        case WantSeat(request, seat):
                            self._moving[request] = seat
                            if seat != "ordinary":  # A row that has sped up stays seated while it waits.
                                self._claims[request].seat = None
                        case Release(request):
                            for table in (self._waiting, self._claims, self._moving):
                                table.pop(request, None)
                            self._awaiting_grammar.discard(request)
                self._admit_in_order(self._reseat())

    def _reseat(self) -> int:
        """Rows that have begun come before those that haven't. Returns the ordinary seats that are left."""
        taken = Counter(claim.seat for claim in self._claims.values())
        # Slow seats last, as a row that moves to an ordinary one may free one.
        for request, seat in sorted(self._moving.items(), key=lambda move: move[1] == "slow"):
            claim = self._claims[request]
            if seat is None or seat == claim.seat or taken[seat] < self._seats[seat]:
                taken[claim.seat] -= 1
                taken[seat] += 1
                claim.seat = seat
                del self._moving[request]
            if claim.paused != (claim.seat is None):
                claim.paused = claim.seat is None
                self._batch.send(Pause(request) if claim.paused else Resume(request))
        return self._seats["ordinary"] - taken["ordinary"]

    def _admit_in_order(self, seats: int) -> None:
        """Nobody passes a request that could run, or small ones could starve a large one.

        Those that await a grammar get half the room at most, so that a slow compile never fills the batch.
        """
        spare = self._token_budget - sum(claim.tokens for claim in self._claims.values())
        idle = [claim.tokens for request, claim in self._claims.items() if request in self._awaiting_grammar]
        admitted: list[Admit] = []
        for ask in self._waiting.values():
            if ask.request in self._awaiting_grammar:
                if not self._fits_in_half(ask, idle):
                    continue
                idle.append(ask.tokens)
            if len(admitted) >= seats or ask.tokens > spare:
                break
            spare -= ask.tokens
            admitted.append(ask)
        for ask in admitted:
            del self._waiting[ask.request]
            self._claims[ask.request] = _Claim(ask.tokens)
            ask.reply.send(Admitted())

    def _fits_in_half(self, ask: Admit, beside: Collection[int]) -> bool:
        return len(beside) < self._seats["ordinary"] // 2 and sum(beside) + ask.tokens <= self._token_budget // 2
