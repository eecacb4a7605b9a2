"""Which waiting request is seated next, and which rows make way for it. No I/O.

A request claims room for its tokens and the next few, not for its longest answer. When rows outgrow the budget, the
batch evicts one, and nobody is admitted until all fit again. One that can't run has no claim against one that can.
"""

import bisect
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass

from maskloop import limits
from maskloop.actors.fairness import Party, Shares
from maskloop.actors.mailbox import Mailbox
from maskloop.actors.messages import Seat, ToRequest
from maskloop.protocols import RequestId
from maskloop.sizing.cost import Budget, Cost


@dataclass(eq=False)
class Claim:
    request: RequestId
    party: Party
    arrival: int
    prompt: int
    max_tokens: int
    logprob_bytes: int
    """For each token of its answer."""
    awaits_grammar: bool
    reply: Mailbox[ToRequest]
    admitted: bool = False
    answered: int = 0
    bytes: int = 0
    least_bytes: int = 0
    """What it needs to take its next token."""
    seat: Seat | None = None
    seated_at: float = 0.0
    turn: float = limits.SLOW_TURN_SECONDS
    """How long it may keep a slow seat from others. It doubles each time that the row has to make way."""
    paused: bool = False

    @property
    def claimed_tokens(self) -> int:
        """Of its answer."""
        return min(self.answered + limits.GROWTH_AHEAD, self.max_tokens)

    @property
    def place(self) -> tuple[bool, int]:
        """In its queue. Rows that have begun come before those that haven't."""
        return not self.admitted, self.arrival

    def price(self, cost: Cost) -> None:
        """Until it has answered, it needs room for the peak of its prefill too."""
        prefill = 0 if self.answered else cost.peak(self.prompt, min(self.prompt, limits.LEAST_CHUNK))
        self.bytes = max(cost.peak(self.prompt + self.claimed_tokens), prefill)
        self.least_bytes = cost.peak(self.prompt + self.answered + 1)


class Queues:
    """The claims that want an ordinary seat, in a queue for each party."""

    def __init__(self) -> None:
        self._queues: dict[Party, list[Claim]] = {}

    def add(self, claim: Claim) -> None:
        bisect.insort(self._queues.setdefault(claim.party, []), claim, key=lambda each: each.place)

    def discard(self, claim: Claim) -> None:
        if claim in (queue := self._queues.get(claim.party, [])):
            queue.remove(claim)
            if not queue:
                del self._queues[claim.party]

    def heads(self, may_start: Callable[[Claim], bool]) -> Iterator[Claim]:
        """The first of each queue that may start."""
        return filter(None, (next(filter(may_start, queue), None) for queue in self._queues.values()))


class LogprobBytes:
    """Logprobs can't be evicted. So a call that wants them starts only if all of its own fit in their part of the
    budget, beside all those of the calls that have started. The rest of the budget loses only what they have filled."""

    def __init__(self) -> None:
        self.filled = 0
        self._filled: dict[Hashable, dict[RequestId, int]] = {}
        self._promised: dict[Hashable, int] = {}

    def fit(self, claim: Claim, budget: Budget) -> bool:
        if not claim.logprob_bytes or _call(claim) in self._promised:
            return True
        return sum(self._promised.values()) + _most(claim) <= budget.whole * limits.LOGPROBS_SHARE

    def note(self, claim: Claim) -> None:
        """It has been admitted, or has grown."""
        if claim.logprob_bytes:
            call, nbytes = _call(claim), claim.logprob_bytes * claim.claimed_tokens
            self._promised[call] = max(self._promised.get(call, 0), _most(claim))
            answers = self._filled.setdefault(call, {})
            self.filled += nbytes - answers.get(claim.request, 0)
            answers[claim.request] = nbytes

    def free(self, call: Hashable) -> None:
        """Takes an `Party.call`, or the id of a request whose answer is not kept."""
        self._promised.pop(call, None)
        self.filled -= sum(self._filled.pop(call, {}).values())


def next_seated(
    queues: Queues, admitted: Collection[Claim], seats: int, budget: Budget, logprobs: LogprobBytes
) -> tuple[Claim, list[Claim]] | None:
    """A claim, and the rows that must give up their seats for it.

    Nobody passes a request that waits for memory which other requests hold, or small ones could starve a large one.
    Those that await a grammar take only what is unused, and half the room at most, so that a slow compile never fills
    the batch.
    """
    seated = [claim for claim in admitted if claim.seat == "ordinary"]
    pending = [claim.bytes for claim in admitted if claim.awaits_grammar]
    spare = min(budget.shared - sum(claim.bytes for claim in admitted), budget.shared // 2 - sum(pending))
    takes_pending = len(seated) < seats and len(pending) < seats // 2
    running, shares = running_bytes(admitted), Shares(claim.party for claim in seated)

    def may_start(claim: Claim) -> bool:
        fits = takes_pending and claim.bytes <= spare if claim.awaits_grammar else budget.affords(claim.least_bytes)
        return fits and logprobs.fit(claim, budget)

    def has_room(claim: Claim, leaving: Sequence[Claim]) -> bool:
        others = running - running_bytes(leaving)
        return claim.awaits_grammar or not others or others + claim.bytes <= budget.shared

    tried: set[tuple[Hashable, ...]] = set()
    for claim in sorted(queues.heads(may_start), key=lambda claim: (shares.held(claim.party), claim.place)):
        standing = claim.party.caller, shares.held(claim.party)
        if standing in tried:  # Nobody owes it a seat either.
            continue
        tried.add(standing)
        leaving: list[Claim] = []
        while len(seated) - len(leaving) >= seats or not has_room(claim, leaving):
            if (debtor := in_debt([each for each in seated if each not in leaving], [claim])) is None:
                break
            leaving.append(debtor)
        else:
            return claim, leaving
        if len(seated) - len(leaving) < seats:
            break
    return None


def in_debt(seated: Sequence[Claim], creditors: Sequence[Claim]) -> Claim | None:
    """A row that owes its seat to one of the `creditors`: of the party with most, the one with least work to lose."""
    shares = Shares(claim.party for claim in seated)
    parties = {claim.party for claim in creditors}
    debtors = (c for c in seated if not c.awaits_grammar and any(shares.owes(c.party, party) for party in parties))
    return max(debtors, key=lambda claim: (shares.held(claim.party), claim.arrival), default=None)


def running_bytes(claims: Collection[Claim]) -> int:
    return sum(claim.bytes for claim in claims if claim.seat and not claim.awaits_grammar)


def _call(claim: Claim) -> Hashable:
    return claim.party.call if claim.party.kept else claim.request


def _most(claim: Claim) -> int:
    return claim.logprob_bytes * claim.max_tokens * max(claim.party.kept, 1)
