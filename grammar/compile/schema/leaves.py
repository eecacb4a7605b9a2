"""The cases in which a keyword holds, and those in which it fails, for keywords that have no logic of their own."""

from collections.abc import Iterator
from fractions import Fraction

from maskloop.grammar.compile.schema.facts import (
    Bound,
    Case,
    Contains,
    Evaluated,
    Fact,
    Integer,
    Intent,
    Item,
    Items,
    Keys,
    Matches,
    Members,
    Multiple,
    Names,
    Numeral,
    Required,
    Size,
    Unique,
    Unmasked,
)
from maskloop.grammar.compile.schema.nodes import NEVER, Claim, Kind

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
    """One case."""
    node, value, rule = claim.node, claim.node[keyword], claim.rule(keyword)
    match keyword:
        case "properties":
            yield Members({name: claim.about(child) for name, child in value.items()})
            # No properties at the root is a tool that takes no arguments. Anywhere else, it is a free-form object.
            yield from (Intent(declared=value if value or not node.pointer else None), Evaluated(names=value))
        case "required":
            yield from (Required(value), Intent(named=value, leading=node.discriminators))
        case "patternProperties":
            yield from (Keys(pattern, (), (), claim.about(child), True, rule) for pattern, child in value.items())
            yield from (Intent(declared={} if value else None), Evaluated(patterns=value))
        case "additionalProperties":
            yield from (_others(claim, holds=True), _WANTS_MORE, _EVERYTHING)
        case "propertyNames":
            yield Names(claim.about(value), rule)
        case "prefixItems":
            yield from (Item(index, claim.about(child)) for index, child in enumerate(value))
            yield from (Intent(declared={} if value else None), Evaluated(items=len(value)))
        case "items":
            yield from (Items(len(node.get("prefixItems", ())), claim.about(value)), _WANTS_MORE, _EVERYTHING)
        case "contains":
            yield Contains(
                0, claim._replace(node=value, blame=rule), node.get("minContains", 1), node.get("maxContains"), rule
            )
            yield from (_WANTS_MORE, _UNKNOWN)
        case "uniqueItems":
            yield Unique(rule)
        case "numeral":
            yield Numeral(claim.about(value), rule)
        case _:
            yield from _measured(claim, keyword)


def failing(claim: Claim, keyword: str) -> Iterator[Case]:
    node, value, rule = claim.node, claim.node[keyword], claim.rule(keyword)
    match keyword:
        case "properties":
            for name, child in value.items():
                yield Required([name]), Members({name: claim.about(child, holds=False)})
        case "required":
            yield from ((Members({name: NEVER}),) for name in value)
        case "patternProperties":
            for pattern, child in value.items():
                yield (Keys(pattern, (), (), claim.about(child, holds=False), False, rule),)
        case "additionalProperties":
            yield (_others(claim, holds=False),)
        case "prefixItems":
            for index, child in enumerate(value):
                yield Size(index + 1, None, rule), Item(index, claim.about(child, holds=False))
        case "items":
            yield (Contains(len(node.get("prefixItems", ())), claim.about(value, holds=False), 1, None, rule),)
        case "contains":
            if (fewest := node.get("minContains", 1)) > 0:
                yield (Contains(0, claim.about(value), 0, fewest - 1, rule),)
            if "maxContains" in node:
                yield (Contains(0, claim.about(value), node["maxContains"] + 1, None, rule),)
        case "propertyNames" | "uniqueItems" | "unevaluatedItems" | "unevaluatedProperties" | "numeral":
            yield (Unmasked(rule),)
        case _:
            yield from ((fact,) for fact in _measured(claim, keyword))


def unevaluated(claim: Claim, keyword: str, case: Case) -> Case:
    """`case`, which holds all of the node's other facts, and then the keyword."""
    seen = [fact for fact in case if isinstance(fact, Evaluated)]
    inner, rule = claim.about(claim.node[keyword]), claim.rule(keyword)
    if any(fact.everything for fact in seen):
        return case
    rest: Fact
    if not all(fact.known for fact in seen):
        rest = Unmasked(rule)
    elif keyword == "unevaluatedItems":
        rest = Items(max((fact.items for fact in seen), default=0), inner)
    else:
        names, patterns = {n for fact in seen for n in fact.names}, [p for fact in seen for p in fact.patterns]
        rest = Keys(None, names, patterns, inner, True, rule)
    return (*case, rest, _EVERYTHING, *([] if isinstance(rest, Unmasked) else [_WANTS_MORE]))


def _others(claim: Claim, *, holds: bool) -> Keys:
    node, rule = claim.node, claim.rule("additionalProperties")
    inner = claim.about(node["additionalProperties"], holds=holds)
    return Keys(None, node.get("properties", ()), node.get("patternProperties", ()), inner, holds, rule)


def _measured(claim: Claim, keyword: str) -> Iterator[Fact]:
    """The keywords whose negation is one fact of the same form. Nothing is yielded for one that can't fail."""
    value, holds, rule = claim.node[keyword], claim.holds, claim.rule(keyword)
    if keyword in ("pattern", "format"):
        yield Matches(value, holds, rule)
    elif keyword == "multipleOf":
        yield Multiple(Fraction(str(value)), holds, rule)
    elif keyword.endswith("imum"):
        yield Bound(value, keyword.endswith("inimum") == holds, keyword.startswith("exclusive") == holds)
    elif keyword.startswith("max"):
        yield Size(0, value, rule) if holds else Size(value + 1, None, rule)
    elif value:
        yield Size(value, None, rule) if holds else Size(0, value - 1, rule)
