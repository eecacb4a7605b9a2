"""Which decoding rows share an attention call, and the shape of their arrays. Pure functions.

Fewer groups mean fewer calls, but more padding: slots that no row has, and room beyond a row's own length and draft.
The budget charges a row only for itself, so all the padding together must fit in `room` bytes. Where it doesn't, the
groups become tighter, and in the end each row runs alone.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from maskloop import limits
from maskloop.sizing.cost import Cost

R = TypeVar("R")


class Extent(NamedTuple):
    """How much of a slot a row uses in one pass."""

    end: int
    """Its length after the pass."""
    width: int
    """Its tokens in the pass. A row that sits out has none."""


class GroupShape(NamedTuple):
    slots: int
    tokens: int


@dataclass(eq=False)
class Grouping(Generic[R]):
    shape: GroupShape
    rows: list[R]


def bucket(count: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24... A GPU builds a kernel or a graph for each shape that it meets."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if count <= power * 3 // 4 else power


class GroupPlanner(Generic[R]):
    """For one pass. `extents` has each row that may have a slot."""

    def __init__(self, extents: Mapping[R, Extent], cost: Cost, room: float) -> None:
        self._extents, self._cost, self._room = extents, cost, room
        self._charged = {row: cost.peak(*each) if each.width else cost.held(each.end) for row, each in extents.items()}

    def regroup(self, groups: Sequence[Grouping[R]]) -> list[Grouping[R]]:
        """The groups for this pass; a row that is in none runs alone. Building a group copies all its rows, so one of
        the existing `groups` is kept (the same object, with its `rows` changed) unless new ones would save a call."""
        kept = [group for group in groups if self._still_serves(group, groups)]
        alone = self._shed(kept)
        placed = {row for group in kept for row in group.rows}.union(alone)
        left = [row for row in self._extents if row not in placed and not self._join(row, kept)]
        if len(kept) + len(left) < 2:
            return kept
        fresh = self._afresh([*(row for group in kept for row in group.rows), *left])
        if len(fresh) >= len(kept) + len(left):
            return kept
        same = {(group.shape, frozenset(group.rows)): group for group in kept}
        return [same.get((group.shape, frozenset(group.rows)), group) for group in fresh if len(group.rows) > 1]

    def worth_keeping(self, groups: Sequence[Grouping[R]]) -> list[Grouping[R]]:
        """Between passes: the groups that are used enough, as far as their padding fits."""
        kept = [group for group in groups if self._still_serves(group, groups)]
        self._shed(kept)
        return kept

    def padding(self, shape: GroupShape, rows: Sequence[R]) -> int:
        """The bytes that a group and its attention call take, beyond what its rows are charged."""
        width = max((self._extents[row].width for row in rows), default=0)
        return self._size(shape, width) - sum(self._charged[row] for row in rows)

    def spare(self, groups: Sequence[Grouping[R]]) -> float:
        return self._room - sum(self.padding(group.shape, group.rows) for group in groups)

    def _still_serves(self, group: Grouping[R], groups: Sequence[Grouping[R]]) -> bool:
        """Whether its rows fit in it, and they and the rows that have no slot yet would use a fair part of it."""
        if not group.rows:
            return False
        longest = self._longest(group.rows)
        rows = len(self._extents) - sum(len(other.rows) for other in groups if other is not group)
        fits = longest <= group.shape.tokens and _alike(longest, group.shape.tokens)
        return fits and rows > 1 and rows * limits.GROUP_SPREAD >= group.shape.slots

    def _shed(self, groups: list[Grouping[R]]) -> list[R]:
        """Makes the padding fit. Returns the rows that must run alone, because their drafts widen a whole call."""
        alone: list[R] = []
        while groups and self.spare(groups) < 0:
            group = max(groups, key=lambda group: self.padding(group.shape, group.rows))
            widest = max(self._extents[row].width for row in group.rows)
            narrower = [row for row in group.rows if self._extents[row].width < widest]
            if widest > 1 and narrower and self.padding(group.shape, narrower) < self.padding(group.shape, group.rows):
                alone += (row for row in group.rows if row not in narrower)
                group.rows = narrower
            else:
                groups.remove(group)
        return alone

    def _join(self, row: R, groups: Sequence[Grouping[R]]) -> bool:
        end = self._extents[row].end
        for group in sorted(groups, key=lambda group: group.shape.tokens):
            if len(group.rows) < group.shape.slots and end <= group.shape.tokens:
                group.rows.append(row)
                if _alike(end, self._longest(group.rows)) and self.spare(groups) >= 0:
                    return True
                group.rows.pop()
        return False

    def _afresh(self, rows: Sequence[R]) -> list[Grouping[R]]:
        """From the longest row down, each group takes all the rows that it can. It may be left with only one."""
        block, room = self._cost.cache.block, self._room * limits.NEW_PADDING_SHARE
        groups: list[Grouping[R]] = []
        waiting = sorted(rows, key=lambda row: -self._extents[row].end)
        while waiting:
            blocks = -(-self._extents[waiting[0]].end // block)
            count = self._most_that_fit(waiting, blocks * block, room)
            group, waiting = Grouping(GroupShape(count, blocks * block), waiting[:count]), waiting[count:]
            groups.append(group)
            if count > 1:
                # Room to grow, as far as it can be afforded, keeps the next rebuild far off.
                slots, tokens = max(1 << (count - 1).bit_length(), limits.GROUP_SPREAD), bucket(blocks) * block
                roomier = GroupShape(slots, tokens), GroupShape(slots, blocks * block)
                group.shape = next((each for each in roomier if self.padding(each, group.rows) <= room), group.shape)
                room -= self.padding(group.shape, group.rows)
        return groups

    def _most_that_fit(self, rows: Sequence[R], tokens: int, room: float) -> int:
        """How many of these rows, which are longest first, can share a group."""
        charged, widest, longest = 0, 0, self._extents[rows[0]].end
        for count, row in enumerate(rows):
            end, width = self._extents[row]
            charged, widest = charged + self._charged[row], max(widest, width)
            padding = self._size(GroupShape(count + 1, tokens), widest) - charged
            if count and (padding > room or not _alike(end, longest)):
                return count
        return len(rows)

    def _longest(self, rows: Sequence[R]) -> int:
        return max(self._extents[row].end for row in rows)

    def _size(self, shape: GroupShape, width: int) -> int:
        held = self._cost.held(shape.tokens, 1 + limits.WINDOW_MARGIN)
        return shape.slots * (held + (self._cost.work(shape.tokens, bucket(width)) if width else 0))


def attention_cost(cost: Cost) -> Cost:
    """The part of a row's cost that a slot pads: not its logits, nor its recurrent state."""
    return replace(cost, row_bytes=0, cache=replace(cost.cache, state_bytes=0))


def _alike(shorter: int, longer: int) -> bool:
    return longer <= max(shorter * limits.GROUP_SPREAD, limits.SHORT_ROW_TOKENS)
