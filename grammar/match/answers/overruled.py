"""From the places where the model was overruled to the values that they changed."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from maskloop.grammar.match.answers.documents import Documents
from maskloop.grammar.match.answers.fields import Field, fields
from maskloop.grammar.protocol import GrammarSpec, Mark
from maskloop.types import Reason

_SEPARATORS = re.compile(rb"[\s,:]*")
_WEIGHT: dict[Reason, int] = {"constraint": 0, "repair": 1, "closing": 2}
"""Repair and closing act through the masks, so they look like the constraint too. The heavier reason is the cause."""


class Changed(NamedTuple):
    field: Field
    reason: Reason
    offset: int
    """The first byte that is not the model's own. It may be before the value."""


def changed(spec: GrammarSpec, text: bytes, marks: Sequence[Mark], *, finished: bool) -> list[Changed]:
    """In the order of the text. An answer with no fields has the empty pointer alone."""
    documents = Documents(spec)
    values = list(fields(documents, text, finished=finished))
    if spec.kind not in ("schema", "tools"):
        first = min(mark.offset for mark in marks)
        return [Changed(Field("", 0, len(text)), max((mark.reason for mark in marks), key=_WEIGHT.__getitem__), first)]
    starts, found = [value.start for value in values], dict[Field, Changed]()
    for offset, reason in sorted(marks, key=lambda mark: (_WEIGHT[mark.reason], mark.offset)):
        hit = _closed(values, text, offset) if reason == "closing" else _marked(values, starts, text, offset)
        for value in hit:
            found[value] = Changed(value, reason, min(offset, found[value].offset) if value in found else offset)
    return [found[value] for value in values if value in found]


def _marked(values: list[Field], starts: list[int], text: bytes, offset: int) -> Iterator[Field]:
    """A mark inside a scalar or on a closing bracket is that value's. Any other is the next value's, with all that it
    holds: the model didn't mean to begin it."""
    index = bisect_right(starts, offset) - 1
    if index >= 0 and not values[index].is_container and offset < values[index].end + (not values[index].is_json):
        yield values[index]
        return
    if skipped := _SEPARATORS.match(text, offset):
        offset = skipped.end()
    index = bisect_right(starts, offset) - 1
    if index >= 0 and starts[index] == offset:
        yield from takewhile(lambda inner: inner.start < values[index].end, islice(values, index, None))
    else:
        yield from islice((values[at] for at in range(index, -1, -1) if offset < values[at].end), 1)


def _closed(values: list[Field], text: bytes, offset: int) -> Iterator[Field]:
    """All that ends after closing began. A number ends only with what follows it. An object is left to its members."""
    for value in values:
        is_object = value.is_container and text[value.start] == ord("{")
        if is_object and text[value.start + 1 : value.end - 1].strip():
            continue
        if offset < value.end + text[value.end - 1 : value.end].isdigit():
            yield value
