"""Which waiting request is seated next, and which rows make way for it. Whether their bytes fit is for `memory` to say.

When rows outgrow the budget, the batch evicts one, and nobody is admitted until all fit again. A row that can't run,
for want of a seat or a grammar, has no claim to memory against one that can.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from maskloop import limits
from maskloop.actors.policy.fairness import FairQueue, Party, Path, Shares
from maskloop.actors.policy.memory import claimed_tokens, fits, starting_bytes
from maskloop.engine.protocol import RequestId
from maskloop.images.tiles import ImageBytes
from maskloop.sizing.cost import Budget, Cost


class Seat(Enum):
    """A row's right to run. Rows whose masks are slow have a few seats of their own, so they never fill the batch."""

    ORDINARY = auto()
    SLOW = auto()


@dataclass(eq=False)
class SeatClaim:
    """One request's claim to a seat and to memory, from its `Admit` to its `Release`."""

    request: RequestId
    party: Party
    prompt: int
    max_tokens: int
    logprob_bytes: int = 0
    """What the logprobs of one token of its answer take."""
    awaits_grammar: bool = False
    images: ImageBytes = ImageBytes()  # noqa: RUF009
    answered: int = 0
    bytes: int = 0
    least_bytes: int = 0
    """What it needs to take its next token."""
    seat: Seat | None = None
    seated_at: float = 0.0
    turn: float = limits.SLOW_TURN_SECONDS
    """How long it may keep a slow seat from others. This doubles each time that it has to make way."""

    @cached_property
    def path(self) -> Path:
        return *self.party.caller, self.request if self.party.call is None else self.party.call

    def price(self, cost: Cost) -> None:
        images = self.images.held + self.images.work * (not self.answered)
        self.bytes = starting_bytes(cost, self.prompt, self.answered, self.max_tokens) + images
        self.least_bytes = cost.peak(self.prompt + self.answered + 1) + images


class LogprobBytes:
    """Logprobs can't be evicted. So a call that wants them is promised room for all of its own before it starts, from
    their part of the budget. The rest of the budget loses only what they have filled."""

    def __init__(self) -> None:
        self.filled = 0
        self._filled: dict[Hashable, dict[RequestId, int]] = {}
        self._promised: dict[Hashable, tuple[Hashable, int]] = {}
        """Each call's caller, and the bytes that the call is promised."""
        self._by_caller = Counter[Hashable]()

    def fit(self, claim: SeatClaim, budget: Budget) -> bool:
        """No call is promised over half of what is left, so there is always room for a smaller one."""
        if not claim.logprob_bytes or _holder(claim) in self._promised:
            return True
        room = budget.whole * limits.LOGPROBS_SHARE
        is_greedy = self._by_caller[claim.path[0]] + _promise(claim) > room / 2
        return _promise(claim) <= (room - self._by_caller.total()) * (limits.FEW_LOGPROBS_SHARE if is_greedy else 1 / 2)

    def note(self, claim: SeatClaim) -> None:
        """Counts the logprobs of a claim that has been admitted, or has grown."""
        if claim.logprob_bytes:
            call, nbytes = _holder(claim), claim.logprob_bytes * claimed_tokens(claim.answered, claim.max_tokens)
            if (more := _promise(claim) - self._promised.get(call, (None, 0))[1]) > 0:
                self._promised[call] = claim.path[0], _promise(claim)
                self._by_caller[claim.path[0]] += more
            answers = self._filled.setdefault(call, {})
            self.filled += nbytes - answers.get(claim.request, 0)
            answers[claim.request] = nbytes

    def free(self, call: Hashable) -> None:
        """Takes a `Party.call`, or the id of a request whose answer is not kept."""
        if call in self._promised:
            self._by_caller -= Counter(dict([self._promised.pop(call)]))
            self.filled -= sum(self._filled.pop(call).values())


def next_seated(
    queue: FairQueue[SeatClaim],
    admitted: Collection[SeatClaim],
    seats: int,
    budget: Budget,
    logprobs: LogprobBytes,
    own: Budget | None = None,
) -> tuple[SeatClaim, list[SeatClaim]] | None:
    """The claim to seat next, and the rows that must give up their seats for it. Nobody passes a request that waits for
    memory which others hold, or small ones could starve a large one. Requests that await a grammar take only what is
    unused, and at most half of the seats and the memory, so that a slow compile never fills the batch. Where
    `budget` is a model's share, logprobs are promised from its `own` room, which doesn't change."""
    seated = [claim for claim in admitted if claim.seat is Seat.ORDINARY]
    pending = [claim.bytes for claim in admitted if claim.awaits_grammar]
    pending_room = budget.shared // 2 - sum(pending) if len(seated) < seats and len(pending) < seats // 2 else -1
    claimed, running = sum(claim.bytes for claim in admitted), running_bytes(admitted)
    shares = Shares(claim.path for claim in seated)

    def may_start(claim: SeatClaim) -> bool:
        if claim.awaits_grammar and not (claim.bytes <= pending_room and fits(claim.bytes, claimed, budget, idle=True)):
            return False
        return (claim.awaits_grammar or budget.affords(claim.bytes)) and logprobs.fit(claim, own or budget)

    for claim in queue.candidates(shares, may_start):
        staying, leaving = seated, list[SeatClaim]()
        while len(staying) >= seats or not fits(claim.bytes, running - running_bytes(leaving), budget):
            # Mostly nobody owes the claim a seat, which `shares` tells without a pass over the rows.
            if not shares.owing([claim.path]) or (debtor := in_debt(staying, [claim])) is None:
                break
            staying, leaving = [each for each in staying if each is not debtor], [*leaving, debtor]
        else:
            return claim, leaving
        if len(staying) < seats:
            break
    return None


def in_debt(seated: Sequence[SeatClaim], creditors: Sequence[SeatClaim]) -> SeatClaim | None:
    """A row that owes its seat to one of the `creditors`: of the party with most, the one with least work to lose."""
    shares = Shares(claim.path for claim in seated)
    owing = shares.owing(claim.path for claim in creditors)
    debtors = (c for c in seated if not c.awaits_grammar and any(c.path[: n + 1] in owing for n in range(len(c.path))))
    return max(debtors, key=lambda claim: (shares.held(claim.path), claim.request), default=None)


def running_bytes(claims: Collection[SeatClaim]) -> int:
    return sum(claim.bytes for claim in claims if claim.seat and not claim.awaits_grammar)


def _holder(claim: SeatClaim) -> Hashable:
    """The call or the request whose end frees the claim's logprobs."""
    return claim.party.call if claim.party.kept else claim.request


def _promise(claim: SeatClaim) -> int:
    return claim.logprob_bytes * claim.max_tokens * max(claim.party.kept, 1)
