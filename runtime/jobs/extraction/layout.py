"""Uses a document's own layout to check a list against it, where its items have one.

In a changelog, a log or a price list, the items stand alike: each release after "## " at the start of a line, say. Once
most of the items found stand so, a line that looks the same but gave no item is worth a second look. And a record that
stands otherwise, with none of the other values that the rest have, is a passing mention that a small model took for an
item. Prose has no such layout, and is left alone.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from maskloop import limits
from maskloop.runtime.jobs.extraction.findings import Part, key_field

_RUNS = re.compile(r"(\d+)|([^\W\d_]+)|\r?\n|.", re.DOTALL)
_LONGEST_LEAD = 32
_SHAPE_RUNS = 2


class Layout(NamedTuple):
    key: str
    """The field that tells the items apart."""
    pattern: re.Pattern[str]
    """It matches from the start of an item's line. Its group is the start of the key."""


def layout_of(document: str, items: Sequence[Part]) -> Layout | None:
    """The way in which most of the sound items stand, if there is one. Those with equal keys count once."""
    key = key_field(sound := [item for item in items if item.is_sound])
    ways = {(item.found[key], _pattern(document, *item.spans[key])): None for item in sound if key in item.spans}
    for source, count in Counter(pattern for _, pattern in ways).most_common(1):
        if source and count >= max(limits.LAYOUT_ITEMS, limits.LAYOUT_SHARE * len(ways)):
            return Layout(key, re.compile(source, re.MULTILINE))
    return None


def without_strays(document: str, items: Sequence[Part]) -> list[Part]:
    if not (layout := layout_of(document, items)):
        return list(items)
    regular = {item: None for item in items if _is_regular(document, layout, item)}
    counts = Counter(name for item in regular for name in item.found if name != layout.key)
    usual = [name for name, count in counts.items() if count >= limits.LAYOUT_SHARE * len(regular)]
    # A stray may borrow its other values from the item that it stands under.
    lent = {(item.findings, name, item.found[name]) for item in regular for name in usual if name in item.found}
    keys = {item.found[layout.key] for item in regular}

    def is_stray(item: Part) -> bool:
        own = [name for name in usual if name in item.found and (item.findings, name, item.found[name]) not in lent]
        return not own and (item.found.get(layout.key) in keys or len(own) < len(usual))

    return [item for item in items if item in regular or not (usual and is_stray(item))]


def overlooked(document: str, items: Sequence[Part]) -> Iterator[tuple[int, int, int]]:
    """The lines that stand as the items do, but gave no sound one: each one's start, its key's, and the next one's."""
    if not (layout := layout_of(document, items)):
        return
    lines = list(layout.pattern.finditer(document))
    taken = {item.spans[layout.key][0] for item in items if layout.key in item.spans and item.is_sound}
    if sum(line.start(1) in taken for line in lines) >= limits.LAYOUT_COVER * len(lines):
        ends = [*(line.start() for line in lines[1:]), len(document)]
        yield from (
            (at.start(), at.start(1), end) for at, end in zip(lines, ends, strict=True) if at.start(1) not in taken
        )


def _is_regular(document: str, layout: Layout, item: Part) -> bool:
    span = item.spans.get(layout.key)
    return span is not None and _pattern(document, *span) == layout.pattern.pattern


def _pattern(document: str, start: int, end: int) -> str | None:
    """A regex for the line's text before a value, and for the kinds of character that the value begins with."""
    before = document[max(start - _LONGEST_LEAD - 1, 0) : start]
    if len(lead := before.rpartition("\n")[2]) > _LONGEST_LEAD:
        return None
    literal = "".join(r"\d+" if run[1] else re.escape(run[0]) for run in _RUNS.finditer(lead))
    runs = list(_RUNS.finditer(document, start, end))[:_SHAPE_RUNS]
    shape = "".join(r"\d+" if run[1] else r"[^\W\d_]+" if run[2] else re.escape(run[0]) for run in runs)
    return f"^{literal}({shape})"
