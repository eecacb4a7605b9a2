"""What the model found in one piece of a document, and where in the document each value stands."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, cached_property
from typing import Any

from maskloop.grammar.match.answers import scanning
from maskloop.grammar.match.quotes.source import Source
from maskloop.grammar.match.quotes.spans import members, placed
from maskloop.grammar.spec.bounds import pointer
from maskloop.grammar.steering.in_engine.alignment import nearest
from maskloop.runtime.jobs.extraction import places
from maskloop.runtime.jobs.extraction.plan import Looseness
from maskloop.runtime.jobs.extraction.splitting import Piece
from maskloop.types import Result, Span

_NEARLY = 0.9


class Findings:
    def __init__(self, document: str, piece: Piece, result: Result[Any], loose: Looseness | None) -> None:
        self.piece, self.result = piece, result
        self.is_whole = loose is None
        """The piece is the whole document, and was read with the caller's own schema."""
        capped = loose.most if loose else ()  # It was the job that ended these lists, and not the caller's schema.
        self.overruled = {at: reason for at, reason in result.overruled.items() if at not in capped}
        self.stand_ins = stand_ins(result)
        written, value = result.text.encode(), json.loads(result.text, parse_float=Decimal)
        self.texts = {pointer("", *path): written[at.start : at.end].decode() for path, at in scanning.spans(written)}
        """Each value as the model wrote it, by pointer. Parsing and writing it again could lose a number's digits."""
        text = piece.text(document)
        spans = _spans(text, value, result.spans)
        self.spans = {at: found for at, span in spans.items() if (found := piece.in_document(span))}
        """These include the dates that the piece has in another form."""
        self.root = Part(self, "", value)

    def part(self, at: str) -> "Part | None":
        return next((part for part in self.root.walk() if part.at == at), None)

    def items(self, at: str) -> list["Part"]:
        return list(part.members.values()) if (part := self.part(at)) else []

    def keep_only(self, at: str) -> None:
        """Drops all but the value at the pointer."""
        for part in self.root.walk():
            if at.startswith(f"{part.at}/"):
                for step in [step for step, each in part.members.items() if not f"{at}/".startswith(f"{each.at}/")]:
                    del part.members[step]


@dataclass(frozen=True, eq=False)
class Part:
    """One value of a piece's answer."""

    findings: Findings
    at: str
    value: Any
    is_item: bool = False

    @property
    def text(self) -> str:
        return self.findings.texts[self.at]

    @property
    def probability(self) -> float:
        confidence = (self.findings.result.confidence or {}).get(self.at)
        return confidence.probability if confidence else 1.0

    @cached_property
    def members(self) -> dict[str | int, "Part"]:
        return {
            step: Part(self.findings, pointer(self.at, step), member, isinstance(step, int))
            for step, member in members(self.value)
        }

    @cached_property
    def spans(self) -> dict[str, Span]:
        """The spans in this value, by their pointers from it."""
        spans = self.findings.spans
        return {part.at[len(self.at) :]: spans[part.at] for part in self.walk() if part.at in spans}

    @cached_property
    def own_spans(self) -> dict[str, Span]:
        """The same, without those in a record's lists."""
        if not isinstance(self.value, dict):
            return self.spans
        parts = (each for each in self.members.values() if not isinstance(each.value, list))
        return {each.at[len(self.at) :] + at: span for each in parts for at, span in each.own_spans.items()}

    @property
    def extent(self) -> Span:
        """From the first of its spans to the last, or its piece's start if it has none."""
        edges = [edge for span in self.spans.values() for edge in span] or [self.findings.piece.start]
        return min(edges), max(edges)

    @property
    def is_guess(self) -> bool:
        """Whether this is a date that its piece doesn't have."""
        return isinstance(self.value, str) and bool(places.ISO_DAY.match(self.value)) and not self.spans

    @cached_property
    def is_made_up(self) -> bool:
        """Whether one of its own quotes stands in for something that the source doesn't say at all."""
        if isinstance(self.value, dict):
            return any(member.is_made_up for member in self.members.values())
        # In a list of bare quotes, a quote that stands in for another is the next one that the model meant.
        is_stray = self.value in self.findings.stand_ins and not self.is_item if isinstance(self.value, str) else False
        return self.at in self.findings.result.spans and (is_stray or not self.spans)

    @cached_property
    def is_sound(self) -> bool:
        return not (self.is_made_up or any(part.is_guess for part in self.walk()))

    def walk(self) -> Iterator["Part"]:
        yield self
        for member in self.members.values():
            yield from member.walk()


def stand_ins(result: Result[Any]) -> set[str]:
    """The strings that an answer has in place of quite other ones. Once it has one, a model repeats it unforced."""
    written, confidence, found = result.text.encode(), result.confidence or {}, set()
    for path, each in scanning.spans(written, final=result.finish_reason == "stop"):
        wanted = field.wanted if (field := confidence.get(pointer("", *path))) else None
        value = None if wanted is None or each.is_container else scanning.parsed(written[each.start : each.end])
        if wanted is not None and isinstance(value, str) and not nearest(wanted[: 2 * len(value) + 16], value):
            found.add(value)
    return found


def ranking(items: Sequence[Part]) -> Callable[[Part], tuple[int, int, int, bool, float]]:
    """Of two readings of an item, the better has more values in the source, in the order that the items mostly have
    them in, closer together, and before its piece's overlap."""

    def order(item: Part) -> tuple[str, ...]:
        return tuple(sorted(item.spans, key=item.spans.__getitem__))

    def rank(item: Part) -> tuple[int, int, int, bool, float]:
        start, end = item.extent
        return len(item.spans), orders[order(item)], start - end, end <= item.findings.piece.cut, item.probability

    orders = Counter(map(order, items))
    return rank


def key_field(items: Sequence[Part]) -> str:
    """The field that best tells the items apart: the first of those that stand at nearly the most places."""
    spans = defaultdict(set)
    for item in items:
        for name, span in item.own_spans.items():
            spans[name].add(span)
    most = max(map(len, spans.values()), default=0)
    return next((name for name, each in spans.items() if len(each) >= _NEARLY * most), "")


def _spans(text: str, value: object, quotes: dict[str, Span]) -> dict[str, Span]:
    source, numbers = Source(text), places.numbers(text)

    @cache
    def of_string(string: str) -> list[Span]:
        found, day = source.find(string), places.ISO_DAY.match(string)
        return places.dates(text, day) if day and not found else [(start, start + len(string)) for start in found]

    def of_scalar(at: str, scalar: object) -> Sequence[Span]:
        if isinstance(scalar, str):
            return of_string(scalar) or ([quotes[at]] if at in quotes else [])
        return numbers.get(Decimal(scalar), []) if type(scalar) is int or isinstance(scalar, Decimal) else []

    return placed(value, of_scalar, text)
