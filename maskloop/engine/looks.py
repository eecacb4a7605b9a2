"""When rows ask for their drafts and masks, and how long a step waits for them.

A draft must be there before its pass. So it is asked for as soon as the last pass has been sampled, and is made while
the actors take their turn. Waiting holds up every row, so it is brief. A draft that misses its pass serves the next,
and a row whose last masks were slow asks for none. A mask alone needn't come before the pass, and fills beside it.
"""

from collections.abc import Iterable, Mapping
from functools import partial

from maskloop import limits
from maskloop.engine.masks import MaskChannel, Masks
from maskloop.engine.protocol import Feed
from maskloop.engine.sequence import Row
from maskloop.engine.timing import Load, StepTime
from maskloop.grammar.protocol import DraftPlan


class Looks:
    def __init__(self) -> None:
        self.time = StepTime()
        self._early: set[MaskChannel] = set()
        self.masks = Masks()

    def before_pass(self, fed: Mapping[Row, Feed]) -> list[Row]:
        """Returns the rows whose masks are new to this step."""
        lead, load = self._lead(len(fed)), _load(fed)
        drafting: list[Row] = []
        masking: list[Row] = []
        for row, feed in fed.items():
            if row.filling in self._early:
                drafting.append(row)
                continue
            plan = self._plan(row, feed, load, lead)
            if row.attempt(partial(row.start_masks, feed, plan)):
                (drafting if plan or row.reconsiders else masking).append(row)
        self._early.clear()
        # A row's first look opens its line to a worker, which is too slow for others to wait for.
        wait_for(self.masks, (row for row in drafting if row.answered or len(fed) == 1), lead)
        quick = [row for row in masking if row.answered and not row.slow and _keeps_up(row, lead)]
        wait_for(self.masks, quick, min(limits.MASK_LEAD_SECONDS * len(quick), lead))
        return drafting + masking

    def after_sampling(self, fed: Mapping[Row, Feed]) -> None:
        """The next step will most likely have the same room for drafts."""
        lead, load = self._lead(len(fed)), _load(fed)
        for row, last in fed.items():
            feed = Feed(row.id, 1, last.draft)
            plan = self._plan(row, feed, load, lead) if row.answered and row.guided else None
            if (plan or row.reconsiders) and (future := row.attempt(partial(row.start_masks, feed, plan))):
                self._early.add(future)
        self.masks.send()

    def _lead(self, rows: int) -> float:
        """A lone row holds up nobody."""
        share = limits.DRAFT_LEAD_SHARE * self.time.seconds(rows, rows) if rows and self.time.known else 0
        return max(share, limits.DRAFT_SECONDS if rows == 1 else 0, limits.MASK_LEAD_SECONDS)

    def _plan(self, row: Row, feed: Feed, load: Load, lead: float) -> DraftPlan | None:
        if not feed.draft or not _keeps_up(row, lead):
            return None
        return row.attempt(partial(row.plan, feed, self.time, load))


def _keeps_up(row: Row, lead: float) -> bool:
    """Whether its last masks came soon enough that the next are worth waiting for."""
    return row.mask_seconds <= 2 * lead


def _load(fed: Mapping[Row, Feed]) -> Load:
    """A lone row's prompt ends in the pass that it drafts for, so that is no guide to its later ones."""
    return Load(len(fed), sum(max(feed.tokens - 1, 0) for feed in fed.values()) if len(fed) > 1 else 0)


def wait_for(masks: Masks, rows: Iterable[Row], seconds: float) -> float:
    """For their masks. Returns the time that it took."""
    masks.send()
    return masks.wait([channel for row in rows if (channel := row.filling)], seconds)
