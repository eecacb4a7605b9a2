"""SizingActor: admits requests, first come first served, while their tokens fit the budget and a seat is free.

A request keeps its seat only while it can use it well: one whose reader has stopped has none, and those with slow
masks take turns in a few. One that can't run keeps its tokens only until another needs them.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import anyio

from maskloop import limits
from maskloop.actors.mailbox import Mailbox
from maskloop.actors.messages import (
    Admit,
    Admitted,
    HasGrammar,
    Joined,
    Release,
    Resume,
    Seat,
    ToBatch,
    ToSizing,
    WantSeat,
)
from maskloop.protocols import Pause, RequestId


@dataclass
class _Claim:
    """A request reserves its prompt and its longest answer, so a running row never runs out of room."""

    tokens: int
    seat: Seat | None = "ordinary"
    seated_at: float = 0.0
    turn: float = 0.0
    """How long it may keep a slow seat from others. It doubles each time that the row has to make way."""
    joined: bool = False
    paused: bool = False
    evicted: bool = False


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
                with anyio.move_on_after(limits.SLOW_SECONDS if "slow" in self._moving.values() else None):
                    self._take(await self.inbox.receive())
                for message in self.inbox.drain():
                    self._take(message)
                self._end_turns()
                if self._reseat():
                    self._admit_in_order()

    def _take(self, message: ToSizing) -> None:
        match message:
            case Admit(request):
                self._waiting[request] = message
                if message.awaits_grammar:
                    self._awaiting_grammar.add(request)
            case Joined(request):
                self._claims[request].joined = True
            case HasGrammar(request):
                self._awaiting_grammar.discard(request)
                if request in self._claims and self._claims[request].evicted:
                    self._moving[request] = "ordinary"
            case WantSeat(request, seat):
                self._moving[request] = seat
                if seat != "ordinary":  # A row that has sped up stays seated while it waits.
                    self._claims[request].seat = None
            case Release(request):
                for table in (self._waiting, self._claims, self._moving):
                    table.pop(request, None)
                self._awaiting_grammar.discard(request)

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

    def _reseat(self) -> bool:
        """Rows that have begun come before those that haven't. Returns False if one of them waits for tokens."""
        taken, has_room = Counter(claim.seat for claim in self._claims.values()), True
        # Slow seats last, as a row that moves to an ordinary one may free one.
        for request, seat in sorted(self._moving.items(), key=lambda m: (m[1] == "slow") * self._claims[m[0]].turn):
            claim = self._claims[request]
            has_seat = seat is None or seat == claim.seat or taken[seat] < self._seats[seat]
            if seat and has_seat and claim.evicted:
                has_room = has_room and self._make_room(claim.tokens)
                claim.evicted, has_seat = not has_room, has_room
            if has_seat:
                taken[claim.seat] -= 1
                taken[seat] += 1
                claim.seat, claim.seated_at = seat, anyio.current_time()
                del self._moving[request]
            if claim.paused != (claim.seat is None):
                claim.paused = claim.seat is None
                self._batch.send(Pause(request) if claim.paused else Resume(request))
        return has_room

    def _admit_in_order(self) -> None:
        """Nobody passes a request that could run, or small ones could starve a large one.

        Those that await a grammar get half the room at most, so that a slow compile never fills the batch.
        """
        seats = self._seats["ordinary"] - sum(claim.seat == "ordinary" for claim in self._claims.values())
        idle = [claim.tokens for request, claim in self._claims.items() if request in self._awaiting_grammar]
        spare = self._spare()
        admitted: list[Admit] = []
        for ask in self._waiting.values():
            if len(admitted) >= seats:
                break
            if ask.request in self._awaiting_grammar:
                if ask.tokens > spare or not self._fits_in_half(ask, idle):
                    continue
                idle.append(ask.tokens)
            elif not self._make_room(ask.tokens):
                break
            self._claims[ask.request] = _Claim(ask.tokens, turn=limits.SLOW_TURN_SECONDS)
            spare = self._spare()
            admitted.append(ask)
        for ask in admitted:
            del self._waiting[ask.request]
            ask.reply.send(Admitted())

    def _make_room(self, tokens: int) -> bool:
        """Evicts rows that can't run, the youngest first, but only if that is enough."""
        if (lacking := tokens - self._spare()) <= 0:
            return True
        idle = [
            (request, claim)
            for request, claim in self._claims.items()
            if not claim.evicted and (claim.seat is None or (claim.joined and request in self._awaiting_grammar))
        ]
        if sum(claim.tokens for _, claim in idle) < lacking:
            return False
        while lacking > 0:
            request, claim = idle.pop()
            claim.seat, claim.paused, claim.evicted = None, True, True
            self._batch.send(Pause(request, evict=True))
            lacking -= claim.tokens
        return True

    def _spare(self) -> int:
        return self._token_budget - sum(claim.tokens for claim in self._claims.values() if not claim.evicted)

    def _fits_in_half(self, ask: Admit, beside: Collection[int]) -> bool:
        return len(beside) < self._seats["ordinary"] // 2 and sum(beside) + ask.tokens <= self._token_budget // 2
