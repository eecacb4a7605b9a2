"""Which rows may hold memory, and how much of their work the next step can take.

`fits` is the one rule by which a row gets or keeps its room. SizingActor asks it before it seats a request, and
BatchStepActor before each step, so a new request and an evicted row start on the same terms:

- A row starts when it, and the rows ahead of it, have their `starting_bytes`. That is room to finish a prompt and to
  grow for a while, but not for the longest answer.
- It stays while there is room for the tokens that it has. Idle rows are evicted first, and then the youngest.
- The oldest row that can run always fits, so there is no deadlock. Among several models, `models.divide` sees to that.

What the rows leave goes to larger chunks of prompt, then to kept prefixes, then to branches, drafts and runs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from maskloop import limits
from maskloop.actors.policy.scheduler import BatchRow, Rows
from maskloop.engine.protocol import Feed, Progress, RequestId
from maskloop.sizing.cost import Budget, Cost


def fits(nbytes: int, ahead: int, budget: Budget, *, idle: bool = False) -> bool:
    """Whether a row may have `nbytes`, when the rows that come before it have `ahead`."""
    return ahead + nbytes <= budget.shared or not (ahead or idle or budget.is_partial)


def claimed_tokens(answered: int, max_tokens: int) -> int:
    """The length of answer that a row counts as. It rises only when SizingActor is told, so both actors agree."""
    return min(answered - answered % limits.GROWTH_REPORT + limits.GROWTH_AHEAD, max_tokens)


def starting_bytes(cost: Cost, prompt: int, answered: int, max_tokens: int) -> int:
    prefill = cost.peak(prompt, min(prompt, limits.LEAST_CHUNK)) if answered < limits.GROWTH_REPORT else 0
    return max(cost.peak(prompt + claimed_tokens(answered, max_tokens)), prefill)


def grant(rows: Rows, budget: Budget) -> dict[RequestId, int]:
    """The bytes set aside for each row that keeps or gains its room. No row starts while one ahead of it waits."""
    cost, granted = budget.cost, {}
    wanting = {id_: row for id_, row in rows.items() if row.has_room or not row.paused}
    any_starts = not all(row.has_room for row in wanting.values())
    held, claimed, somebody_waits = 0, 0, False
    for id_, row in sorted(wanting.items(), key=lambda pair: pair[1].idle):
        need = cost.peak(row.tokens)
        if excess := _excess(row, cost):  # A sliding layer still holds the last chunk, and drops it as the rest comes.
            need = max(need, cost.peak(min(row.cached + 1, row.tokens)) + excess)
        to_start = starting_bytes(cost, row.prompt, row.tokens - row.prompt, row.max_tokens) if any_starts else 0
        need, claim = need + row.image_bytes, max(need, to_start) + row.image_bytes
        nbytes, ahead = (need, held) if row.has_room else (claim, claimed)
        if (row.has_room or not somebody_waits) and fits(nbytes, ahead, budget, idle=row.idle):
            granted[id_], held, claimed = need, held + need, claimed + claim
        else:
            somebody_waits = True
    return granted


def shrink(
    feeds: Sequence[Feed], rows: Rows, granted: Mapping[RequestId, int], budget: Budget
) -> tuple[list[Feed], int]:
    """Cuts each chunk of a prompt to fit in its row's room and what nobody was granted. Also returns the bytes left."""
    cost, free, fitted = budget.cost, budget.shared - sum(granted.values()), []
    for feed in feeds:
        if feed.tokens > 1:
            row = rows[feed.row]
            own = granted[feed.row] - _excess(row, cost) - row.image_bytes
            feed = replace(feed, tokens=cost.chunk(row.cached, feed.tokens, own + max(free, 0)))
            free -= max(cost.peak(row.cached + feed.tokens + 1, feed.tokens) - own, 0)
        fitted.append(feed)
    return fitted, free


def allow_branches(feeds: Sequence[Feed], rows: Rows, cost: Cost, free: int, most: int) -> tuple[list[Feed], int]:
    """Gives rows the branches that they want and that fit in `free` bytes. Also returns the bytes left. Beyond one for
    each row, a step has `most` in all, so that searches don't stall the other rows."""
    allowed = []
    for feed in feeds:
        if (row := rows[feed.row]).branches:
            each = _branch_bytes(row.tokens, cost)
            feed = replace(feed, branches=max(min(row.branches, most + 1, free // each), 0))
            free, most = free - feed.branches * each, most - max(feed.branches - 1, 0)
        allowed.append(feed)
    return allowed, free


def allow_drafts(feeds: Sequence[Feed], rows: Rows, cost: Cost, free: int, most: int) -> list[Feed]:
    """Gives each row that will sample the longest draft, up to `most`, that fits in `free` bytes."""
    allowed = []
    longest = max((rows[feed.row].tokens for feed in feeds), default=0) + most
    widest = max((feed.tokens for feed in feeds), default=0) + most
    # Mostly every draft fits, and one bound for them all is far quicker than the cost of each.
    ample = len(feeds) * (cost.peak(longest, widest) + cost.logits(most)) <= free
    for feed in feeds:
        row = rows[feed.row]
        draft = min(most, row.most - row.tokens - 1) if feed.tokens and row.samples_after(feed) else 0
        while draft > 0:
            wider = Feed(feed.row, feed.tokens, draft, feed.branches)
            extra = 0 if ample else _pass_bytes(wider, row, cost) - _pass_bytes(feed, row, cost)
            if extra <= free:
                feed, free = wider, free - extra
                break
            draft //= 2
        allowed.append(feed)
    return allowed


@dataclass(frozen=True)
class Forecast:
    """The most that a step or a run should take: the cache of each row that it feeds, and the work space of all."""

    held: Mapping[RequestId, int]
    work: int
    run: int
    """The `Run.tokens` that it covers. A single step has 1."""

    @classmethod
    def of(cls, feeds: Sequence[Feed], rows: Rows, cost: Cost, run: int = 1) -> Self:
        held, work = {}, 0
        for feed in feeds:
            row = rows[feed.row]
            tokens, new = _pass(feed, row.cached)
            last = min(row.tokens + run - 1, row.most)  # The row may have this many tokens when the last step begins.
            if run > 1:
                later = _pass(Feed(feed.row, 1, feed.draft, feed.branches), last - 1)
                tokens, new = max(tokens, later[0]), max(new, later[1])
            held[feed.row] = cost.held(tokens, new) + _excess(row, cost)
            work += cost.work(tokens, new) + cost.logits(feed.draft) + row.image_bytes
            work += feed.branches * _branch_bytes(last, cost) if feed.branches else 0
        return cls(held, work, run)

    @classmethod
    def longest(cls, feeds: Sequence[Feed], rows: Rows, cost: Cost, room: int, most: int) -> Self:
        """The forecast for a run of `most` tokens, halved until it fits in `room` bytes or is a single step."""
        while (forecast := cls.of(feeds, rows, cost, most)).nbytes > room and most > 1:
            most //= 2
        return forecast

    @property
    def nbytes(self) -> int:
        return sum(self.held.values()) + self.work

    def corrected(self, cost: Cost, reports: Sequence[Progress]) -> Cost:
        """`cost`, raised if the `reports` measured more than was forecast from it."""
        held = max((report.cache_bytes / max(self.held[report.row], 1) for report in reports), default=0)
        work = max((report.work_bytes for report in reports), default=0) / max(self.work, 1)
        return cost.corrected(held, work) if max(held, work) > 1 else cost


def _excess(row: BatchRow, cost: Cost) -> int:
    """What the row's cache was measured to hold beyond the estimate for its tokens."""
    return max(row.cache_bytes - cost.held(row.cached), 0)


def _pass(feed: Feed, cached: int) -> tuple[int, int]:
    """The tokens that the row's cache will hold after `feed`, and how many of them are new."""
    new = max(feed.tokens + feed.draft, limits.BRANCH_TOKENS if feed.branches else 0)
    return cached + new, max(new, 1)


def _pass_bytes(feed: Feed, row: BatchRow, cost: Cost) -> int:
    return cost.peak(*_pass(feed, row.cached)) + cost.logits(feed.draft)


def _branch_bytes(tokens: int, cost: Cost) -> int:
    """A branch takes a copy of its row's cache, a value's length further on, and a pass over it."""
    return cost.peak(tokens + limits.VALUE_TOKENS, limits.BRANCH_TOKENS) + cost.logits(limits.BRANCH_TOKENS)
