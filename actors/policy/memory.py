"""Which rows may hold memory in the next step, and how many of their tokens that step can take. Pure functions.

A row is granted room for all the tokens that it has, so a prompt that starts can always be finished, and it asks again
for each token that it gains. The oldest row that can run is always granted its room, so there is no deadlock.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from maskloop import limits
from maskloop.engine.protocol import Feed, Progress, RequestId
from maskloop.sizing.cost import Budget, Cost


@dataclass(frozen=True)
class Tenant:
    tokens: int
    """Its prompt and its answer so far."""
    most: int
    """The tokens that it may come to have."""
    cached: int = 0
    excess: int = 0
    """What its cache was measured to hold beyond the estimate for `cached` tokens."""
    resident: bool = False
    """It was granted room for the last step."""
    idle: bool = False
    """It waits for its reader or its grammar."""
    forks: bool = False
    """Another row will copy its cache, which a draft would take past the place where they part."""
    branches: int = 0
    """Those that it would like room for."""


@dataclass(frozen=True)
class Forecast:
    """What a step should take at most: the cache of each row that it feeds, and the work space of all."""

    held: Mapping[RequestId, int]
    work: int

    @classmethod
    def of(cls, feeds: Sequence[Feed], tenants: Mapping[RequestId, Tenant], cost: Cost) -> "Forecast":
        passes = {feed.row: _pass(feed, tenants[feed.row]) for feed in feeds}
        held = {row: cost.held(*pass_) + tenants[row].excess for row, pass_ in passes.items()}
        more = sum(cost.logits(feed.draft) + feed.branches * _branch_bytes(tenants[feed.row], cost) for feed in feeds)
        return cls(held, sum(cost.work(*pass_) for pass_ in passes.values()) + more)

    def corrected(self, cost: Cost, reports: Sequence[Progress]) -> Cost:
        held = max((report.cache_bytes / max(self.held[report.row], 1) for report in reports), default=0)
        work = max((report.work_bytes for report in reports), default=0) / max(self.work, 1)
        return cost.corrected(held, work) if max(held, work) > 1 else cost


def grant(tenants: Mapping[RequestId, Tenant], budget: Budget) -> dict[RequestId, int]:
    """The bytes set aside for each row that keeps or gains its room. `tenants` are oldest first.

    So idle rows lose theirs first, and then the youngest. No row starts while one ahead of it waits.
    """
    granted: dict[RequestId, int] = {}
    free, somebody_waits = budget.shared, False
    for row, tenant in sorted(tenants.items(), key=lambda pair: pair[1].idle):
        need = budget.cost.peak(tenant.tokens)
        if tenant.excess:  # The last chunk, which a sliding layer drops as the rest comes.
            need = max(need, budget.cost.peak(min(tenant.cached + 1, tenant.tokens)) + tenant.excess)
        if tenant.resident:
            fits = need <= free
        else:
            fits = (
                not somebody_waits and budget.cost.peak(min(tenant.tokens + limits.GROWTH_AHEAD, tenant.most)) <= free
            )
        if fits or not (granted or tenant.idle):
            granted[row] = need
            free -= need
        else:
            somebody_waits = True
    return granted


def shrink(
    feeds: Sequence[Feed], tenants: Mapping[RequestId, Tenant], granted: Mapping[RequestId, int], budget: Budget
) -> list[Feed]:
    """Cuts each chunk of a prompt until its peak fits in the row's own room and what nobody was granted."""
    free = max(budget.shared - sum(granted.values()), 0)
    fitted = []
    for feed in feeds:
        if feed.tokens > 1:
            tenant = tenants[feed.row]
            own = granted[feed.row] - tenant.excess
            feed = replace(feed, tokens=budget.cost.chunk(tenant.cached, feed.tokens, own + free))
            free -= _beyond_room(feed, tenant, granted[feed.row], budget.cost)
        fitted.append(feed)
    return fitted


def unused(
    feeds: Sequence[Feed], tenants: Mapping[RequestId, Tenant], granted: Mapping[RequestId, int], budget: Budget
) -> int:
    """The bytes that a step leaves for prefixes, and then for branches and drafts."""
    chunks = (_beyond_room(f, tenants[f.row], granted[f.row], budget.cost) for f in feeds if f.tokens > 1)
    return budget.shared - sum(granted.values()) - sum(chunks)


def allow_branches(
    feeds: Sequence[Feed], tenants: Mapping[RequestId, Tenant], cost: Cost, free: int, most: int
) -> tuple[list[Feed], int]:
    """Gives rows the branches that they want, as far as they fit in `free` bytes. Returns the bytes left too.

    Beyond one for each row, a step has `most` in all, so that searches don't stall the other rows.
    """
    allowed = []
    for feed in feeds:
        if (tenant := tenants[feed.row]).branches:
            each = _branch_bytes(tenant, cost)
            feed = replace(feed, branches=max(min(tenant.branches, most + 1, free // each), 0))
            free, most = free - feed.branches * each, most - max(feed.branches - 1, 0)
        allowed.append(feed)
    return allowed, free


def allow_drafts(
    feeds: Sequence[Feed], tenants: Mapping[RequestId, Tenant], cost: Cost, free: int, most: int
) -> list[Feed]:
    """Gives each row that will sample the longest draft, up to `most`, that fits in `free` bytes."""
    allowed = []
    longest = max((tenants[feed.row].tokens for feed in feeds), default=0) + most
    widest = max((feed.tokens for feed in feeds), default=0) + most
    ample = len(feeds) * (cost.peak(longest, widest) + cost.logits(most)) <= free  # Mostly so, and far quicker.
    for feed in feeds:
        tenant = tenants[feed.row]
        finishes = feed.tokens and tenant.cached + feed.tokens == tenant.tokens and not (tenant.idle or tenant.forks)
        draft = min(most, tenant.most - tenant.tokens - 1) if finishes else 0
        while draft > 0:
            wider = replace(feed, draft=draft)
            extra = 0 if ample else _bytes(wider, tenant, cost) - _bytes(feed, tenant, cost)
            if extra <= free:
                feed, free = wider, free - extra
                break
            draft //= 2
        allowed.append(feed)
    return allowed


def _pass(feed: Feed, tenant: Tenant) -> tuple[int, int]:
    """The tokens that its cache will hold, and how many of them are new."""
    new = max(feed.tokens + feed.draft, limits.BRANCH_TOKENS if feed.branches else 0)
    return tenant.cached + new, max(new, 1)


def _branch_bytes(tenant: Tenant, cost: Cost) -> int:
    """A copy of the row's cache, a value's length further on, and a pass over it."""
    tokens = tenant.tokens + limits.VALUE_TOKENS
    return cost.peak(tokens, limits.BRANCH_TOKENS) + cost.logits(limits.BRANCH_TOKENS)


def _bytes(feed: Feed, tenant: Tenant, cost: Cost) -> int:
    return cost.peak(*_pass(feed, tenant)) + cost.logits(feed.draft)


def _beyond_room(feed: Feed, tenant: Tenant, granted: int, cost: Cost) -> int:
    return max(cost.peak(tenant.cached + feed.tokens + 1, feed.tokens) - granted + tenant.excess, 0)
