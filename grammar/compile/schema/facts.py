"""What a schema can say of one kind of value, once its logic is multiplied out.

A case is a list of facts that all hold, and a schema is a list of cases of which one must. So "and" joins two
cases, and dropping a fact can only allow more. Facts are equal only to themselves.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from maskloop.grammar.compile.regular.pattern import Pattern
from maskloop.grammar.compile.schema.nodes import Claim, Node
from maskloop.types import Rule

if TYPE_CHECKING:
    from dataclasses import dataclass as fact
else:
    fact = dataclass(frozen=True, eq=False, slots=True)


@fact
class Among:
    """The value is one of these scalars, or none of them."""

    values: dict[Any, None]
    holds: bool
    rule: Rule


@fact
class Size:
    """In characters, items or keys."""

    low: int
    high: int | None
    rule: Rule


@fact
class Bound:
    value: float
    lower: bool
    exclusive: bool


@fact
class Integer:
    """As a multiple of 1, but it is also written without a point."""


@fact
class Multiple:
    step: Fraction
    holds: bool
    rule: Rule


@fact
class Matches:
    pattern: Pattern
    holds: bool
    rule: Rule


@fact
class Numeral:
    """The string holds a number, written as in JSON."""

    claim: Claim
    rule: Rule


@fact
class Item:
    """If the array reaches this index."""

    index: int
    claim: Claim


@fact
class Items:
    start: int
    claim: Claim


@fact
class Contains:
    """How many of the items from `start` on meet the claim."""

    start: int
    claim: Claim
    low: int
    high: int | None
    rule: Rule


@fact
class Unique:
    rule: Rule


@fact
class Members:
    """For those of the keys that are there."""

    claims: Mapping[str, Claim]


@fact
class Required:
    names: Collection[str]


@fact
class Keys:
    """The claim holds for each key of a set, or else for at least one.

    The set is the keys that match `pattern`, or with no pattern, those that the other two fields leave over.
    """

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


@fact
class Names:
    claim: Claim
    rule: Rule


@fact
class Unmasked:
    """A fact is missing here, and this rule can be broken."""

    rule: Rule
    rivals: Collection[Collection[str]] | None = None
    """If given, it can be broken only by an object that has all the keys of one of these."""


@fact
class Fork:
    """This rule made the case one of several."""

    rule: Rule


@fact
class Evaluated:
    """What the "unevaluated" keywords leave alone. If it is not `known`, they can't be masked."""

    names: Collection[str] = ()
    patterns: Collection[Pattern] = ()
    items: int = 0
    everything: bool = False
    known: bool = True


@fact
class Intent:
    """What the author had in mind, which decides what masks allow by default."""

    declared: Mapping[str, Node] | None = None
    """As in "properties"."""
    named: Collection[str] = ()
    leading: Collection[str] = ()
    """Required keys that come before any optional one, which would otherwise choose a branch unseen."""
    wants_more: bool = False
    """It asks for keys or items beyond the declared."""
    this_kind: bool = False
    other_kinds: bool = False


Fact = (Among | Size | Bound | Integer | Multiple | Matches | Numeral | Item | Items | Contains | Unique | Members) | (
    Required | Keys | Names | Unmasked | Fork | Evaluated | Intent
)
Case = tuple[Fact, ...]
