"""What our parser must know of a grammar beyond its rules: the objects whose keys may come in any order, and the
quotes. They are listed in a comment in the grammar's text."""

import json
import re
from itertools import starmap
from typing import NamedTuple

_COMMENT = "# keys "
_LINE = re.compile(rf"\n{_COMMENT}(.*)")


class Member(NamedTuple):
    name: str
    spellings: list[str]
    """The ways to write the key, from just after its opening quote."""
    rule: str
    """The rule for all that lies between the key and the next comma."""


class Group(NamedTuple):
    """A rule that matches any one of some members."""

    rule: str
    members: list[int]
    is_owed: bool
    """Whether all of them must come, which the grammar checks only by their number."""


class Punctuation(NamedTuple):
    comma: str
    key_start: str
    key_end: str
    """The text that shows a key to be over, in a notation where its spelling doesn't."""
    colon: str
    closers: str
    """Text can't get from inside a string, or from inside a key, to the next key without one of these characters."""


class FreeObject(NamedTuple):
    rule: str
    members: list[Member]
    groups: list[Group]
    punctuation: Punctuation


class QuoteRule(NamedTuple):
    """The rule for what follows a quote's opening mark."""

    rule: str
    low: int
    high: int | None
    has_pattern: bool
    """The rule says more of the string than that it has from `low` to `high` characters."""


class Listing(NamedTuple):
    objects: list[FreeObject]
    counted_strings: list[str]
    """Rules for what follows the opening quote of a JSON string whose length is bounded."""
    quotes: list[QuoteRule]

    def written(self) -> str:
        return f"\n{_COMMENT}{json.dumps(self)}" if self.objects or self.quotes else ""


def read(grammar: str) -> Listing:
    """The listing in a grammar's text. A grammar for tools has a comment for each schema, and those are joined."""
    listing = Listing([], [], [])
    for objects, strings, quotes in map(json.loads, _LINE.findall(grammar)):
        listing.counted_strings.extend(strings)
        listing.quotes.extend(starmap(QuoteRule, quotes))
        for rule, members, groups, marks in objects:
            parts = list(starmap(Member, members)), list(starmap(Group, groups)), Punctuation(*marks)
            listing.objects.append(FreeObject(rule, *parts))
    return listing
