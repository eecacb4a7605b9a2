"""Where an answer's values stand in the source.

A text may stand there many times, and the model doesn't say which it meant. So the members of one record are taken to
lie near each other, and the items of a list to come in order, each at a place of its own.
"""

import json
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from maskloop.grammar.compile.schema.nodes import Node
from maskloop.grammar.match import checks
from maskloop.grammar.match.answers.documents import applied, of_member
from maskloop.grammar.match.quotes.source import Source
from maskloop.grammar.protocol import GrammarSpec
from maskloop.grammar.spec.bounds import pointer
from maskloop.grammar.tools import parsing
from maskloop.grammar.tools.offer import Offer
from maskloop.grammar.tools.reader import Speech
from maskloop.types import QUOTE_KEYWORD, Span

Places = Callable[[str, Any], Sequence[Span]]
"""For the pointer and the value of a scalar: its possible spans, in order."""

_ANCHORS = 32
"""The most places that are compared for one record."""
_LINE = 80


def of_quotes(spec: GrammarSpec, text: str, source: Source) -> dict[str, Span]:
    """The span of each quote in an answer that has passed its final check."""
    if spec.kind == "schema":
        return _of_quotes(json.loads(text), "", spec, source)
    offer, found = Offer.of(spec), dict[str, Span]()
    for index, call in enumerate(calls := parsing.check(spec, text, source.text)):
        found |= _of_quotes(call.arguments, pointer("", index), offer.tools[call.name], source)
    if offer.output and not calls:
        return _of_quotes(json.loads(Speech(offer).feed(text, final=True)[0]), "", offer.output, source)
    return found


def _of_quotes(value: object, root: str, spec: GrammarSpec, source: Source) -> dict[str, Span]:
    quotes = set(_quotes(value, root, (checks.schema(spec).root,)))

    @cache
    def places(text: str) -> list[Span]:
        # A quote that was only checked afterwards may start or end inside a word.
        starts = source.find(text) or [source.text.find(text)]
        return [(start, start + len(text)) for start in starts if text and start >= 0]

    return placed(value, lambda at, text: places(text) if at in quotes else (), root)


def _quotes(value: object, at: str, wanted: tuple[Node, ...]) -> Iterator[str]:
    nodes = applied(wanted)
    if isinstance(value, str) and any(QUOTE_KEYWORD in node for node in nodes):
        yield at
    for step, member in members(value):
        yield from _quotes(member, pointer(at, step), of_member(nodes, step))


def members(value: object) -> Iterator[tuple[str | int, Any]]:
    yield from value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list) else ()


def placed(value: object, places: Places, root: str = "") -> dict[str, Span]:
    """A span for each scalar that has a possible one, by pointer."""
    found: dict[str, Span] = {}
    _place(value, root, places, found, 0, set())
    return found


def _place(value: object, at: str, places: Places, found: dict[str, Span], after: int, used: set[Span]) -> int:
    """Places one record, at or past `after` if it can be, and gives its start. `used` has its siblings' spans."""
    parts = list(_parts(value, at))
    choices = {name: spans for name, part in parts if not isinstance(part, list) and (spans := places(name, part))}
    start = after
    if choices:
        rarest = min(choices.values(), key=len)
        anchor = min(_unused(rarest, after, used), key=lambda span: _spread(span, choices))
        found |= {name: anchor if spans is rarest else _beside(spans, anchor, used) for name, spans in choices.items()}
        used.update(found[name] for name in choices)
        start = min(found[name][0] for name in choices)
    for name, items in parts:
        if isinstance(items, list):
            last, taken = start, set[Span]()
            for index, item in enumerate(items):
                last = _place(item, pointer(name, index), places, found, last, taken)
    return start


def _parts(value: object, at: str) -> Iterator[tuple[str, Any]]:
    """The scalars and the lists of a record, with those of the objects in it."""
    if isinstance(value, Mapping):
        for key, member in value.items():
            yield from _parts(member, pointer(at, key))
    else:
        yield at, value


def _unused(spans: Sequence[Span], after: int, used: set[Span]) -> list[Span]:
    """The first few free spans from `after` on, and round from the start. If none is free, the first of all."""
    first, free = bisect_left(spans, (after, 0)), list[Span]()
    for index in range(len(spans)):
        if (span := spans[(first + index) % len(spans)]) not in used:
            free.append(span)
            if len(free) == _ANCHORS:
                break
    return free or [spans[0]]


def _spread(anchor: Span, choices: Mapping[str, Sequence[Span]]) -> int:
    return sum(_gap(_nearest(spans, anchor), anchor) for spans in choices.values())


def _beside(spans: Sequence[Span], anchor: Span, used: set[Span]) -> Span:
    """The nearest span, unless a sibling has that one and a free one is nearly as near."""
    index, nearest = bisect_left(spans, anchor), _nearest(spans, anchor)
    free = [span for span in spans[max(index - 1, 0) : index + 1] if span not in used]
    return free[0] if nearest in used and free and _gap(free[0], anchor) <= _gap(nearest, anchor) + _LINE else nearest


def _nearest(spans: Sequence[Span], anchor: Span) -> Span:
    index = bisect_left(spans, anchor)
    return min(reversed(spans[max(index - 1, 0) : index + 1]), key=lambda span: (_gap(span, anchor), span != anchor))


def _gap(one: Span, other: Span) -> int:
    return max(one[0] - other[1], other[0] - one[1], 0)
