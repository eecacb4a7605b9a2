"""What the model found in one piece of a document, and where in the document each value stands."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, cached_property
from typing import Any

from maskloop.grammar.match.answers import scanning
from maskloop.grammar.match.quotes.source import Source
from maskloop.grammar.match.quotes.spans import members, placed
from maskloop.grammar.spec.bounds import pointer
from maskloop.grammar.steering.in_engine.alignment import nearest
from maskloop.runtime.jobs.extraction.splitting import Piece
from maskloop.types import Result, Span

_NUMBER = re.compile(
    r"(?<![\d.])(?<!\d,(?=\d{3}(?!\d)))(?P<sign>(?<!\w)-)?"
    r"(?:(?P<english>\d{1,3}(?:,\d{3})+(?:\.\d+)?)|(?P<german>\d{1,3}(?:\.\d{3})+,\d+)|(?P<plain>\d+(?:\.\d+)?))(?!\.?\d)"
)
_DAY = re.compile(r"\d{4}-\d\d-\d\d")
_NEARLY = 0.9
_DECIMAL_COMMA = re.compile(r"(?<![\d.,])\d+,\d\d?(?![.,]?\d)")


class Findings:
    def __init__(self, document: str, piece: Piece, result: Result[Any], capped: Collection[str]) -> None:
        """`capped` has the lists that the job made shorter, which doesn't count as overruling the model."""
        self.piece, self.result = piece, result
        self.overruled = {at: reason for at, reason in result.overruled.items() if at not in capped}
        text = document[piece.start : piece.end]
        written = result.text.encode()
        self.texts = {pointer("", *path): written[at.start : at.end].decode() for path, at in scanning.spans(written)}
        """Each value as the model wrote it, by pointer. Parsing and writing it again could lose a number's digits."""
        value, find, numbers = json.loads(result.text, parse_float=Decimal), cache(Source(text).find), _numbers(text)

        def places(at: str, scalar: object) -> Sequence[Span]:
            if isinstance(scalar, str):
                return [(start, start + len(scalar)) for start in find(scalar)] or list(
                    filter(None, [result.spans.get(at)])
                )
            return (
                numbers.get(Decimal(scalar), ())
                if isinstance(scalar, int | Decimal) and not isinstance(scalar, bool)
                else ()
            )

        self.spans = {
            at: (piece.start + start, piece.start + end) for at, (start, end) in placed(value, places).items()
        }
        self.stand_ins = stand_ins(result)
        self.root = Part(self, "", value)
        self.has_date = cache(lambda day: bool(nearest(day, text)))
        """Whether the piece has a date in any form."""

    def part(self, at: str) -> "Part | None":
        return next((part for part in self.root.walk() if part.at == at), None)

    def items(self, at: str) -> list["Part"]:
        return list(part.members.values()) if (part := self.part(at)) else []

    def only(self, at: str) -> "Findings":
        """These findings, with nothing but the value at the pointer."""
        for part in self.root.walk():
            if at.startswith(f"{part.at}/"):
                kept = {step: each for step, each in part.members.items() if f"{at}/".startswith(f"{each.at}/")}
                vars(part)["members"] = kept
        return self


@dataclass(frozen=True, eq=False)
class Part:
    """One value of a piece's answer."""

    findings: Findings
    at: str
    value: Any

    @property
    def text(self) -> str:
        return self.findings.texts[self.at]

    @property
    def probability(self) -> float:
        """How sure the model was. One value with no fields has its confidence under the empty pointer."""
        confidence = (self.findings.result.confidence or {}).get(self.at)
        return confidence.probability if confidence else 1.0

    @cached_property
    def spans(self) -> dict[str, Span]:
        """The spans in this value, by their pointers from it."""
        spans = self.findings.spans
        return {part.at[len(self.at) :]: spans[part.at] for part in self.walk() if part.at in spans}

    @cached_property
    def found(self) -> dict[str, str]:
        """The texts of the values in this one that the piece has, in any form, by their pointers from it."""
        parts = (part for part in self.walk() if part.at in self.findings.spans or (part.day and not part.is_guess))
        return {part.at[len(self.at) :]: part.text for part in parts}

    @property
    def day(self) -> str | None:
        return found[0] if isinstance(self.value, str) and (found := _DAY.match(self.value)) else None

    @property
    def is_guess(self) -> bool:
        """Whether this is a date that its piece doesn't have."""
        return self.day is not None and not self.findings.has_date(self.day)

    @cached_property
    def is_sound(self) -> bool:
        """Whether it has all its values, and none that is made up."""
        return not (self.is_made_up or any(part.value is None or part.is_guess for part in self.walk()))

    def holds(self, offset: int) -> bool:
        return any(start <= offset < end for start, end in self.spans.values())

    @cached_property
    def is_made_up(self) -> bool:
        """Whether one of its own quotes stands in for something that the source doesn't say at all."""
        if isinstance(self.value, dict):
            return any(member.is_made_up for member in self.members.values())
        return self.at in self.findings.result.spans and self.value in self.findings.stand_ins

    @cached_property
    def members(self) -> dict[str | int, "Part"]:
        return {step: Part(self.findings, pointer(self.at, step), member) for step, member in members(self.value)}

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


def key_field(items: Sequence[Part]) -> str:
    """The field that best tells the items apart: the first of those that stand at nearly the most places."""
    places = defaultdict(set)
    for item in items:
        for name, span in item.spans.items():
            places[name].add(span)
    most = max(map(len, places.values()), default=0)
    return next((name for name, spans in places.items() if len(spans) >= _NEARLY * most), "")


def _numbers(text: str) -> dict[Decimal, list[Span]]:
    """The places of the numbers in a text, in the usual ways of writing them."""
    found = defaultdict(list)
    for each in _NUMBER.finditer(text):
        digits = each["plain"] or (each["english"] or each["german"].replace(".", "").replace(",", ".")).replace(
            ",", ""
        )
        found[Decimal(digits)].append((each.end("sign") if each["sign"] else each.start(), each.end()))
        if each["sign"]:
            found[-Decimal(digits)].append(each.span())
    for each in _DECIMAL_COMMA.finditer(text):
        found[Decimal(each[0].replace(",", "."))].append(each.span())
    return {number: sorted(spans) for number, spans in found.items()}
