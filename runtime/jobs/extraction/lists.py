"""Puts the items of all the pieces in the document's order, and finds those that are one thing read twice."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from maskloop import limits
from maskloop.runtime.jobs.extraction.findings import Part, key_field, ranking

Readings = list[Part]
"""One item, as each piece that has it read it, the best first."""


def without_echoes(items: Sequence[Part]) -> list[Part]:
    """A model may say an item more often than its piece has the item's strings. The surplus has an earlier's places."""
    seen, kept = Counter[object](), []
    for item in items:
        seen[mark := (item.findings, item.text, *item.spans.values())] += 1
        has_strings = any(isinstance(part.value, str) and part.spans for part in item.walk())
        kept += [item] * (seen[mark] == 1 or not has_strings)
    return kept


def in_order(items: Sequence[Part]) -> list[Readings]:
    """`items` come piece by piece. One with no place of its own stays after the one before it."""
    key, rank, placed = key_field(items), ranking(items), list[tuple[int, Readings]]()
    earlier: list[int] = []
    for findings, group in groupby(items, lambda item: item.findings):
        own, piece = list(group), findings.piece
        first = min(piece.start, *(item.extent[0] for item in own))  # An item may begin in the piece's lead.
        earlier = [index for index in earlier if placed[index][1][-1].findings.piece.end > first]
        twins, at = _twins(own, {index: placed[index][1][-1] for index in earlier}, key), piece.start
        for item in own:
            at = item.spans[key][0] if key in item.spans else at
            if (twin := twins.get(item)) is None:
                earlier.append(len(placed))
                placed.append((at, [item]))
            else:
                placed[twin][1].append(item)
                placed[twin] = at if rank(item) > rank(placed[twin][1][0]) else placed[twin][0], placed[twin][1]
    return [sorted(readings, key=rank, reverse=True) for _, readings in sorted(placed, key=lambda pair: pair[0])]


def _twins(items: list[Part], earlier: dict[int, Part], key: str) -> dict[Part, int]:
    """Pairs one piece's items with those of earlier pieces, each at most once."""
    sizes = Counter(item.findings for item in earlier.values())
    # Items with no place can be twins only among the first few of this piece, and the last few of the other.
    few = math.ceil(2 * limits.OVERLAP_SHARE * max([len(items), *sizes.values()]))
    at_edges = {*items[:few], *list(earlier.values())[-few:]}

    def is_at_one_place(one: Part, other: Part) -> bool:
        ours, theirs = one.spans.get(key), other.spans.get(key)
        return bool(ours and theirs and ours[0] < theirs[1] and theirs[0] < ours[1])

    def is_equal(one: Part, other: Part) -> bool:
        """An item's text may stand at several places, and then the two pieces may each have taken another."""
        is_in_overlap = one.extent[1] <= other.findings.piece.end if one.spans else {one, other} <= at_edges
        return one.text == other.text and is_in_overlap

    found: dict[Part, int] = {}
    for tests in ((is_at_one_place, is_equal), (is_at_one_place,), (is_equal,)):
        for item in (item for item in items if item not in found):
            same = (index for index in reversed(earlier) if all(test(item, earlier[index]) for test in tests))
            if (twin := next(same, None)) is not None:
                found[item] = twin
                del earlier[twin]
    return found
