"""Which waiting request is seated next, and which rows make way for it. No I/O.

A request claims room for its tokens and the next few, not for its longest answer. When rows outgrow the budget, the
batch evicts one, and nobody is admitted until all fit again. One that can't run has no claim against one that can.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from maskloop import limits
from maskloop.actors.mailbox import Mailbox
from maskloop.actors.messages import Seat, ToRequest
from maskloop.actors.policy.fairness import FairQueue, Party, Path, Shares
from maskloop.engine.protocol import RequestId
from maskloop.sizing.cost import Budget, Cost


@dataclass(eq=False)
class Claim:
    request: RequestId
    party: Party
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

    @cached_property
    def path(self) -> Path:
        return *self.party.caller, self.request if self.party.call is None else self.party.call

    def price(self, cost: Cost) -> None:
        """Until it has answered, it needs room for the peak of its prefill too."""
        prefill = 0 if self.answered else cost.peak(self.prompt, min(self.prompt, limits.LEAST_CHUNK))
        self.bytes = max(cost.peak(self.prompt + self.claimed_tokens), prefill)
        self.least_bytes = cost.peak(self.prompt + self.answered + 1)


class LogprobBytes:
    """Logprobs can't be evicted. So a call that wants them is promised room for all of its own before it starts, from
    their part of the budget. The rest of the budget loses only what they have filled."""

    def __init__(self) -> None:
        self.filled = 0
        self._filled: dict[Hashable, dict[RequestId, int]] = {}
        self._promised: dict[Hashable, tuple[Hashable, int]] = {}
        """For each call, with its caller."""
        self._by_caller = Counter[Hashable]()

    def fit(self, claim: Claim, budget: Budget) -> bool:
        """No call is promised over half of what is left, so there is always room for a smaller one."""
        if not claim.logprob_bytes or _call(claim) in self._promised:
            return True
        room = budget.whole * limits.LOGPROBS_SHARE
        is_greedy = self._by_caller[claim.path[0]] + _most(claim) > room / 2
        return _most(claim) <= (room - self._by_caller.total()) * (limits.FEW_LOGPROBS_SHARE if is_greedy else 1 / 2)

    def note(self, claim: Claim) -> None:
        """It has been admitted, or has grown."""
        if claim.logprob_bytes:
            call, nbytes = _call(claim), claim.logprob_bytes * claim.claimed_tokens
            if (more := _most(claim) - self._promised.get(call, (None, 0))[1]) > 0:
                self._promised[call] = claim.path[0], _most(claim)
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
    queue: FairQueue[Claim], admitted: Collection[Claim], seats: int, budget: Budget, logprobs: LogprobBytes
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
    running, shares = running_bytes(admitted), Shares(claim.path for claim in seated)

    def may_start(claim: Claim) -> bool:
        fits = takes_pending and claim.bytes <= spare if claim.awaits_grammar else budget.affords(claim.bytes)
        return fits and logprobs.fit(claim, budget)

    def has_room(claim: Claim, leaving: Sequence[Claim]) -> bool:
        others = running - running_bytes(leaving)
        return claim.awaits_grammar or not others or others + claim.bytes <= budget.shared

    for claim in queue.candidates(shares, may_start):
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
    shares = Shares(claim.path for claim in seated)
    debtors = (c for c in seated if not c.awaits_grammar and any(shares.owes(c.path, each.path) for each in creditors))
    return max(debtors, key=lambda claim: (shares.held(claim.path), claim.request), default=None)


def running_bytes(claims: Collection[Claim]) -> int:
    return sum(claim.bytes for claim in claims if claim.seat and not claim.awaits_grammar)


def _call(claim: Claim) -> Hashable:
    return claim.party.call if claim.party.kept else claim.request


def _most(claim: Claim) -> int:
    return claim.logprob_bytes * claim.max_tokens * max(claim.party.kept, 1)
