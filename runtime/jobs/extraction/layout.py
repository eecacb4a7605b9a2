"""Uses a document's own layout to check a list against it, where its items have one.

In a changelog, a log or a price list, the items stand alike: each release after "## " at the start of a line, say. Once
most of the items found stand so, a line that looks the same but gave no item is worth a second look. And a record that
stands otherwise, with none of the other values that the rest have, is a passing mention that a small model took for an
item. Prose has no such layout, and is left alone.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from maskloop import limits
from maskloop.runtime.jobs.extraction.findings import Part, key_field, ranking
from maskloop.types import Span

_RUNS = re.compile(r"(\d+)|([^\W\d_]+)|\r?\n|.", re.DOTALL)
_LONGEST_LEAD = 32
_SHAPE_RUNS = 2
_SURE = 0.9


class Layout(NamedTuple):
    key: str
    """The field that tells the items apart."""
    pattern: re.Pattern[str]
    """It matches from the start of an item's line. Its group is the start of the key."""


class Stretch(NamedTuple):
    """The offsets of a line that stands as the items do, of its key, and of the next such line."""

    start: int
    key: int
    end: int


def layout_of(document: str, items: Sequence[Part]) -> Layout | None:
    """The way in which most of the sound items stand, if there is one. Those with equal keys count once."""
    key = key_field(sound := [item for item in items if item.is_sound])
    spans = (item.spans[key] for item in sound if key in item.spans)
    ways = {(document[start:end], _pattern(document, start, end)): None for start, end in spans}
    for source, count in Counter(pattern for _, pattern in ways).most_common(1):
        if source and count >= max(limits.LAYOUT_ITEMS, limits.LAYOUT_SHARE * len(ways)):
            return Layout(key, re.compile(source, re.MULTILINE))
    return None


def without_strays(document: str, items: Sequence[Part]) -> list[Part]:
    """A stray is not the best item at a regular place, and each of its other values is missing or is such an item's.
    One that is new, and that the model was sure of, stays."""
    if not (layout := layout_of(document, items)):
        return list(items)
    best: dict[Span, Part] = {}
    for item in sorted(items, key=ranking(items), reverse=True):
        if (span := item.spans.get(layout.key)) and _pattern(document, *span) == layout.pattern.pattern:
            best.setdefault(span, item)
    counts = Counter(name for item in best.values() for name in item.own_spans if name != layout.key)
    usual = [name for name, count in counts.items() if count >= limits.LAYOUT_SHARE * len(best)]
    regular, taken = set(best.values()), {item.spans.get(name) for item in best.values() for name in usual} | {None}
    keys = {document[start:end] for start, end in best}

    def is_sure(item: Part) -> bool:
        span, scalars = item.spans.get(layout.key), (part for part in item.walk() if not part.members)
        is_new = span is not None and document[slice(*span)] not in keys
        return is_new and item.is_sound and all(part.probability >= _SURE for part in scalars)

    def is_stray(item: Part) -> bool:
        return item not in regular and all(item.spans.get(name) in taken for name in usual) and not is_sure(item)

    return [item for item in items if not (usual and is_stray(item))]


def overlooked(document: str, items: Sequence[Part]) -> list[Stretch]:
    """The stretches that begin as the items do, but gave no good one."""
    if not (layout := layout_of(document, items)):
        return []
    lines = list(layout.pattern.finditer(document))
    ends = [*(line.start() for line in lines[1:]), len(document)]
    stretches = {
        line.start(1): Stretch(line.start(), line.start(1), end) for line, end in zip(lines, ends, strict=True)
    }
    sound = [item for item in items if item.is_sound and layout.key in item.spans]
    found = [(item, stretches[key]) for item in sound if (key := item.spans[layout.key][0]) in stretches]
    if len({stretch for _, stretch in found}) < limits.LAYOUT_COVER * len(lines):
        return []
    # Where items mostly have all their values in their own stretch, one that doesn't has missed or borrowed some.
    most = Counter(len(item.own_spans) for item, _ in found).most_common(1)[0][0]
    own = [
        at
        for item, at in found
        if len(item.own_spans) >= most and at.start <= item.extent[0] <= item.extent[1] <= at.end
    ]
    done = set(own if len(own) >= limits.LAYOUT_SHARE * len(found) else (stretch for _, stretch in found))
    return [stretch for stretch in stretches.values() if stretch not in done]


def heads(document: str, items: Sequence[Part]) -> list[Span]:
    """For each sound item, in order: the text that has its own values, from the start of their line."""
    found = set()
    for item in without_strays(document, [item for item in items if item.is_sound and item.own_spans]):
        start, end = min(item.own_spans.values())[0], max(item.own_spans.values())[1]
        line = document.rfind("\n", max(start - _LONGEST_LEAD, 0), start) + 1
        first = line if line or start <= _LONGEST_LEAD else start
        found.add((first, min(end, first + limits.SECOND_LOOK_CHARACTERS)))
    return sorted(found)


def _pattern(document: str, start: int, end: int) -> str | None:
    """A regex for the line's text before a value, and for the kinds of character that the value begins with."""
    before = document[max(start - _LONGEST_LEAD - 1, 0) : start]
    if len(lead := before.rpartition("\n")[2]) > _LONGEST_LEAD:
        return None
    literal = "".join(r"\d+" if run[1] else re.escape(run[0]) for run in _RUNS.finditer(lead))
    runs = list(_RUNS.finditer(document, start, end))[:_SHAPE_RUNS]
    shape = "".join(r"\d+" if run[1] else r"[^\W\d_]+" if run[2] else re.escape(run[0]) for run in runs)
    return f"^{literal}({shape})"
