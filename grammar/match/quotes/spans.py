"""Where an answer's values stand in the source.

A text may stand there many times, and the model doesn't say which it meant. So the members of one record are taken to
lie near each other, and the items of a list to come in order, each at a place of its own.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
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
_WORD = 8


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

    return placed(value, lambda at, text: places(text) if at in quotes else (), source.text, root)


def _quotes(value: object, at: str, wanted: tuple[Node, ...]) -> Iterator[str]:
    nodes = applied(wanted)
    if isinstance(value, str) and any(QUOTE_KEYWORD in node for node in nodes):
        yield at
    for step, member in members(value):
        yield from _quotes(member, pointer(at, step), of_member(nodes, step))


def members(value: object) -> Iterator[tuple[str | int, Any]]:
    yield from value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list) else ()


def placed(value: object, places: Places, text: str, root: str = "") -> dict[str, Span]:
    """A span of the text for each scalar that has a possible one, by pointer."""
    placer = _Placer(places, [found.start() for found in re.finditer("\n", text)])
    placer.place(value, root, 0, set())
    return placer.found


@dataclass
class _Placer:
    _places: Places
    _line_breaks: list[int]
    found: dict[str, Span] = field(default_factory=dict)

    def place(self, value: object, at: str, after: int, used: set[Span]) -> int:
        """Places one record, at or past `after` if it can be, and gives its start. `used` has its siblings' spans."""
        parts = list(_parts(value, at))
        scalars = ((name, self._places(name, part)) for name, part in parts if not isinstance(part, list))
        start = after
        if choices := {name: spans for name, spans in scalars if spans}:
            rarest = min(choices.values(), key=len)
            anchor = self._anchor(_unused(rarest, after, used), choices.values())
            chosen = {
                name: anchor if each is rarest else self._beside(each, anchor, used) for name, each in choices.items()
            }
            self.found |= chosen
            used.update(chosen.values())
            start = min(chosen.values())[0]
        for name, items in parts:
            if isinstance(items, list):
                last, taken = start, set[Span]()
                for index, item in enumerate(items):
                    last = self.place(item, pointer(name, index), last, taken)
        return start

    def _anchor(self, spans: list[Span], choices: Collection[Sequence[Span]]) -> Span:
        """The first span round which the record's values lie on the fewest lines, and nearly as close as round any."""
        spreads = []
        for span in spans:
            lines, gaps = zip(*(self._distance(self._beside(each, span, ()), span) for each in choices), strict=True)
            spreads.append((sum(lines), sum(gaps)))
        lines_, gap = min(spreads)
        return next(span for span, spread in zip(spans, spreads, strict=True) if spread <= (lines_, 2 * gap + _WORD))

    def _beside(self, spans: Sequence[Span], anchor: Span, used: Collection[Span]) -> Span:
        """The nearest span, unless a sibling has that one, and a free one is at most two lines further."""

        def cost(span: Span) -> tuple[int, bool, int]:
            lines, gap = self._distance(span, anchor)
            return lines + 2 * (span in used and lines > 0), span in used, gap

        index = bisect_left(spans, anchor)
        return min(reversed(spans[max(index - 1, 0) : index + 1]), key=cost)

    def _distance(self, one: Span, other: Span) -> tuple[int, int]:
        """The line breaks between two spans, and the characters."""
        start, end = min(one[1], other[1]), max(one[0], other[0])
        lines = bisect_left(self._line_breaks, end) - bisect_left(self._line_breaks, start)
        return max(lines, 0), max(end - start, 0)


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
