"""Tells an answer that was cut off because the model loops from one that only needed more room."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from maskloop import limits
from maskloop.grammar.match.answers import scanning
from maskloop.grammar.spec.bounds import pointer
from maskloop.runtime.jobs.extraction import places
from maskloop.runtime.jobs.extraction.findings import stand_ins
from maskloop.runtime.jobs.extraction.plan import ListPlan
from maskloop.types import Result


def looping(result: Result[Any], lists: Mapping[str, ListPlan], text: str) -> Iterator[tuple[str, int]]:
    """Of the `lists`, each in which a cut-off answer repeats items more often than the text does, and its length before
    that. The model has nothing to add to it, so that list can be made to end there."""
    written, forced, items = result.text.encode(), stand_ins(result), dict[str, list[bytes]]()
    for path, value in scanning.spans(written, final=False):
        if path and (at := pointer("", *path[:-1])) in lists:
            items.setdefault(at, []).append(written[value.start : value.end])
        elif value.is_container:
            items.pop(pointer("", *path), None)
    for at, texts in items.items():
        left, size = {item: _occurrences(item, text, forced, lists[at]) for item in set(texts)}, 0
        for index, item in enumerate(texts):
            left[item] -= 1
            size = index + 1 if left[item] >= 0 else size
        if len(texts) - size >= limits.LOOPING_ITEMS:
            yield at, size


def _occurrences(item: bytes, text: str, forced: Collection[object], plan: ListPlan) -> int:
    """How often the text could have an item: as often as its rarest value that is there."""
    scalars = (
        scanning.parsed(item[each.start : each.end]) for _, each in scanning.spans(item) if not each.is_container
    )
    values = [value for value in scalars if value not in ("", None)]
    counts = (min(text.count(str(value)), 1 if value in forced else len(text)) for value in values)
    if count := min(filter(None, counts), default=0):
        return count
    strings = [value for value in values if isinstance(value, str)]
    if plan.has_only_labels or not strings:  # Each clause may have a label, or a number in words.
        return 1 + sum(map(text.count, "\n.!?,;"))
    # Strings in the model's own words may be a summary, but not of a scrap of text, or with a date that the text lacks.
    days = filter(None, map(places.ISO_DAY.match, strings))
    return int(len(text) > 2 * limits.LEAST_PIECE_CHARACTERS and all(places.dates(text, day) for day in days))
