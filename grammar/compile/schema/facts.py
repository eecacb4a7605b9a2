"""What a schema can say of one kind of value, once its logic is multiplied out.

A case is a list of facts that all hold, and a schema is a list of cases of which one must. So "and" joins two
cases, and dropping a fact can only allow more. Facts are equal only to themselves.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, dataclass_transform

from maskloop.grammar.compile.regular.pattern import Pattern
from maskloop.grammar.compile.rules import reachable
from maskloop.grammar.compile.schema.documents import LARK, REGEX
from maskloop.grammar.compile.schema.nodes import NEVER, Claim, Kind, Node
from maskloop.types import QUOTE_KEYWORD, Rule


@dataclass_transform(frozen_default=True, eq_default=False)
class Fact:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)


class Among(Fact):
    """The value is one of these scalars, or none of them."""

    values: dict[Any, None]
    holds: bool
    rule: Rule


class Size(Fact):
    """The value has from `low` to `high` characters, items or keys."""

    low: int
    high: int | None
    rule: Rule


class Bound(Fact):
    value: float
    lower: bool
    exclusive: bool


class Integer(Fact):
    """The number is a multiple of 1, and is written without a point."""


class Multiple(Fact):
    step: Fraction
    holds: bool
    rule: Rule


class Matches(Fact):
    pattern: Pattern
    holds: bool
    rule: Rule


class QuotedNumber(Fact):
    """The string holds a number, written as in JSON."""

    claim: Claim
    rule: Rule


class FromSource(Fact):
    """The string is a piece of the request's source."""

    rule: Rule


class ItemAt(Fact):
    """The item at `index` meets the claim, if the array is that long."""

    index: int
    claim: Claim


class ItemsFrom(Fact):
    start: int
    claim: Claim


class Contains(Fact):
    """From `low` to `high` of the items from `start` on meet the claim."""

    start: int
    claim: Claim
    low: int
    high: int | None
    rule: Rule


class Unique(Fact):
    rule: Rule


class Members(Fact):
    """Each of these keys that is present has a value that meets its claim."""

    claims: Mapping[str, Claim]


class Required(Fact):
    names: Collection[str]


class KeyRule(Fact):
    """The claim holds for the value of `each` key of a set, or else for that of at least one. The set is the keys that
    match `pattern` or, with no pattern, those outside `but_names` and `but_patterns`."""

    pattern: Pattern | None
    but_names: Collection[str]
    but_patterns: Collection[Pattern]
    claim: Claim
    each: bool
    rule: Rule

    def covers(self, name: str) -> bool:
        if self.pattern:
            return self.pattern.matches(name)
        return name not in self.but_names and not any(pattern.matches(name) for pattern in self.but_patterns)


class KeyNames(Fact):
    claim: Claim
    rule: Rule


class Unmasked(Fact):
    """Masks can't express `rule` in this case, so only the final check enforces it."""

    rule: Rule
    rivals: Collection[Collection[str]] | None = None
    """If given, the rule can be broken only by an object that has all the keys of one of these sets."""


class Branched(Fact):
    """This rule made the case one of several."""

    rule: Rule


class Evaluated(Fact):
    """The keys and items that "unevaluated" keywords skip. Unless they are `known`, those keywords can't be masked."""

    names: Collection[str] = ()
    patterns: Collection[Pattern] = ()
    items: int = 0
    everything: bool = False
    known: bool = True


class Intent(Fact):
    """What the author had in mind, which decides what masks allow by default."""

    declared: Mapping[str, Node] | None = None
    """The keys under "properties". It is None if the schema declares no keys or items."""
    named: Collection[str] = ()
    leading: Collection[str] = ()
    """Required keys that come before any optional one, which would otherwise choose a branch unseen."""
    wants_more: bool = False
    """Whether the schema asks for keys or items beyond the declared ones."""
    this_kind: bool = False
    other_kinds: bool = False


Case = tuple[Fact, ...]

THIS_KIND = Intent(this_kind=True)
_INTEGER = Integer()
_WANTS_MORE = Intent(wants_more=True)
_EVERYTHING = Evaluated(everything=True)
_UNKNOWN = Evaluated(known=False)


def of_type(claim: Claim, kind: Kind) -> list[Case]:
    """The cases in which the node's "type" holds, or fails, as the claim says."""
    types = claim.node["type"]
    if kind in types:
        return [(THIS_KIND,)] if claim.holds else []
    if kind == "number" and "integer" in types:
        rule = claim.rule("type")
        return [(THIS_KIND, _INTEGER)] if claim.holds else [(Multiple(Fraction(1), False, rule),)]
    return [] if claim.holds else [()]


def holding(claim: Claim, keyword: str) -> Iterator[Fact]:
    """Yields the facts of the one case in which a keyword holds, for a keyword with no logic of its own."""
    node, value, rule = claim.node, claim.node[keyword], claim.rule(keyword)
    match keyword:
        case "properties":
            yield Members({name: claim.for_node(child) for name, child in value.items()})
            # Empty "properties" means a tool with no arguments at the root, and a free-form object anywhere else.
            yield from (Intent(declared=value if value or not node.pointer else None), Evaluated(names=value))
        case "required":
            yield from (Required(value), Intent(named=value, leading=node.discriminators))
        case "patternProperties":
            yield from (KeyRule(pattern, (), (), claim.for_node(child), True, rule) for pattern, child in value.items())
            yield from (Intent(declared={} if value else None), Evaluated(patterns=value))
        case "additionalProperties":
            yield from (_others(claim, holds=True), _WANTS_MORE, _EVERYTHING)
        case "propertyNames":
            yield KeyNames(claim.for_node(value), rule)
            inside = reachable([value], lambda each: (inner for name in each for inner in each.under(name)))
            yield from [Unmasked(rule)] * any(QUOTE_KEYWORD in each for each in inside)
        case "prefixItems":
            yield from (ItemAt(index, claim.for_node(child)) for index, child in enumerate(value))
            yield from (Intent(declared={} if value else None), Evaluated(items=len(value)))
        case "items":
            yield from (ItemsFrom(len(node.get("prefixItems", ())), claim.for_node(value)), _WANTS_MORE, _EVERYTHING)
        case "contains":
            fewest, most = node.get("minContains", 1), node.get("maxContains")
            yield Contains(0, claim._replace(node=value, blame=rule), fewest, most, rule)
            yield from (_WANTS_MORE, _UNKNOWN)
        case "uniqueItems":
            yield Unique(rule)
        case "numeral":
            yield QuotedNumber(claim.for_node(value), rule)
        case "x-quote":
            yield FromSource(rule)
        case _:
            yield from _measured(claim, keyword)


def failing(claim: Claim, keyword: str) -> Iterator[Case]:
    node, value, rule = claim.node, claim.node[keyword], claim.rule(keyword)
    match keyword:
        case "properties":
            for name, child in value.items():
                yield Required([name]), Members({name: claim.for_node(child, holds=False)})
        case "required":
            yield from ((Members({name: NEVER}),) for name in value)
        case "patternProperties":
            for pattern, child in value.items():
                yield (KeyRule(pattern, (), (), claim.for_node(child, holds=False), False, rule),)
        case "additionalProperties":
            yield (_others(claim, holds=False),)
        case "prefixItems":
            for index, child in enumerate(value):
                yield Size(index + 1, None, rule), ItemAt(index, claim.for_node(child, holds=False))
        case "items":
            yield (Contains(len(node.get("prefixItems", ())), claim.for_node(value, holds=False), 1, None, rule),)
        case "contains":
            if (fewest := node.get("minContains", 1)) > 0:
                yield (Contains(0, claim.for_node(value), 0, fewest - 1, rule),)
            if "maxContains" in node:
                yield (Contains(0, claim.for_node(value), node["maxContains"] + 1, None, rule),)
        case "propertyNames" | "uniqueItems" | "unevaluatedItems" | "unevaluatedProperties" | "numeral" | "x-quote":
            yield (Unmasked(rule),)
        case _:
            yield from ((fact,) for fact in _measured(claim, keyword))


def unevaluated(claim: Claim, keyword: str, case: Case) -> Case:
    """Adds an "unevaluated" keyword to `case`, which must already hold all of the node's other facts."""
    seen = [fact for fact in case if isinstance(fact, Evaluated)]
    inner, rule = claim.for_node(claim.node[keyword]), claim.rule(keyword)
    if any(fact.everything for fact in seen):
        return case
    rest: Fact
    if not all(fact.known for fact in seen):
        rest = Unmasked(rule)
    elif keyword == "unevaluatedItems":
        rest = ItemsFrom(max((fact.items for fact in seen), default=0), inner)
    else:
        names, patterns = {n for fact in seen for n in fact.names}, [p for fact in seen for p in fact.patterns]
        rest = KeyRule(None, names, patterns, inner, True, rule)
    return (*case, rest, _EVERYTHING, *([] if isinstance(rest, Unmasked) else [_WANTS_MORE]))


def _others(claim: Claim, *, holds: bool) -> KeyRule:
    node, rule = claim.node, claim.rule("additionalProperties")
    inner = claim.for_node(node["additionalProperties"], holds=holds)
    return KeyRule(None, node.get("properties", ()), node.get("patternProperties", ()), inner, holds, rule)


def _measured(claim: Claim, keyword: str) -> Iterator[Fact]:
    """Yields the fact of a keyword whose negation has the same form, or nothing if the keyword says nothing."""
    value, holds, rule = claim.node[keyword], claim.holds, claim.rule(keyword)
    if keyword in ("pattern", "format", LARK, REGEX):
        yield Matches(value, holds, rule)
    elif keyword == "multipleOf":
        yield Multiple(Fraction(str(value)), holds, rule)
    elif keyword.endswith("imum"):
        yield Bound(value, keyword.endswith("inimum") == holds, keyword.startswith("exclusive") == holds)
    elif keyword.startswith("max"):
        yield Size(0, value, rule) if holds else Size(value + 1, None, rule)
    elif value:
        yield Size(value, None, rule) if holds else Size(0, value - 1, rule)
