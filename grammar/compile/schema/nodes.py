"""A subschema that has been read, and claims about a value."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, get_args

from maskloop.types import Rule

Kind = Literal["object", "array", "string", "number", "boolean", "null"]
KINDS: tuple[Kind, ...] = get_args(Kind)
_KIND_OF: dict[type, Kind] = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}

DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
"""In a node, each of these maps a key to a node."""


class Node(dict[str, Any]):
    """A subschema with only the keywords that are rules, as draft 2020-12 has them. It is equal only to itself.
    Patterns and formats are `Pattern`s, "type" is a list, and subschemas are nodes. A reference is one more member of
    "allOf", so nodes can form cycles."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__
    __ne__ = object.__ne__

    def __init__(self, pointer: str, **keywords: Any) -> None:
        super().__init__(keywords)
        self.pointer = pointer
        self.spelt: dict[str, str] = {}
        """For each keyword that the user wrote under another name, that name."""
        self.discriminators: list[str] = []
        """The keys by which Pydantic picks one of its branches."""

    def __repr__(self) -> str:
        return f"the schema at {self.pointer or 'the root'}"

    def under(self, keyword: str) -> list["Node"]:
        value = self[keyword]
        held = [value] if isinstance(value, Node) else value.values() if isinstance(value, dict) else value
        return [each for each in held if isinstance(each, Node)] if isinstance(held, Iterable) else []

    def rule(self, keyword: str) -> Rule:
        written = self.spelt.get(keyword, keyword)
        return Rule(f"{self.pointer}/{written}", written)


class Claim(NamedTuple):
    node: Node
    holds: bool = True
    blame: Rule | None = None
    """The rule to report if masks miss a part of this claim. With None, the part itself is reported."""
    is_condition: bool = False
    """Whether the node is under "if". It may then name keys, but doesn't declare what the value is for."""

    def for_node(self, node: Node, *, holds: bool = True) -> "Claim":
        return Claim(node, holds, self.blame, self.is_condition)

    def rule(self, keyword: str) -> Rule:
        """The rule to report if masks miss this keyword of the node."""
        return self.blame or self.node.rule(keyword)

    def negated(self, rule: Rule) -> "Claim":
        return Claim(self.node, not self.holds, self.blame or rule)


Goal = tuple[Claim, ...]
"""All that must be true of one value."""

NEVER = Claim(Node("", type=[]))


def goal(claims: Iterable[Claim]) -> Goal:
    """Joins claims into a goal in its plainest form, so that equal goals share their rules."""
    plain: dict[tuple[Node, bool], Claim] = {}
    for claim in claims:
        node = claim.node
        while len(node) == 1 and len(node.get("allOf", ())) == 1:
            node = node["allOf"][0]
        if (node, not claim.holds) in plain:
            return (NEVER,)
        if node or not claim.holds:
            plain.setdefault((node, claim.holds), claim._replace(node=node))
    return tuple(plain.values())


def kind_of(value: object) -> Kind:
    return _KIND_OF.get(type(value), "number")
