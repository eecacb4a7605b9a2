"""How much of a stream to hold back, so that it can be repaired like any other answer.

A repair goes back into the value that a broken rule is about. So the outermost open value that has a rule beyond the
masks is held whole, and all else is sent as it comes. An array whose only such rule is `uniqueItems` is held an item
at a time.
"""

from collections.abc import Collection
from functools import cache

from maskloop.grammar.compile.schema.nodes import Node
from maskloop.grammar.match.answers.scanning import Cursor
from maskloop.grammar.match.answers.subschemas import applied, of_member
from maskloop.types import Rule

_JUDGED_AS_THEY_END = ("properties", "patternProperties", "additionalProperties", "items", "prefixItems", "allOf")
"""Under any other keyword, a fault in a member may show only when its container ends."""


class Holding:
    def __init__(self, unmasked: Collection[Rule]) -> None:
        self._unmasked = unmasked
        self._risks = cache(self._find_risks)

    def held_from(self, root: Node, cursor: Cursor, item_ends: dict[int, int]) -> int | None:
        """The first byte that a repair may change. `item_ends` has, by an open array's start, its last item's end."""
        nodes = applied((root,))
        for container in cursor.containers:
            risks = {keyword for node in nodes for keyword in self._risks(node)}
            if risks == {"uniqueItems"} and not any(node.keys() & {"prefixItems", "contains"} for node in nodes):
                return item_ends.get(container.start, container.start)
            if risks:
                return container.start
            if container.member is None:
                return None
            nodes = applied(of_member(nodes, container.member))
        if any(map(self._risks, nodes)):
            return cursor.at if cursor.quote is None else cursor.quote
        return None

    def _find_risks(self, node: Node) -> list[str]:
        """The keywords for which the node's value may be blamed as a whole."""
        return [
            keyword
            for keyword in node
            if node.rule(keyword) in self._unmasked or (_hides(node, keyword) and self._reach(node.under(keyword)))
        ]

    def _reach(self, nodes: list[Node]) -> bool:
        seen = set(nodes)
        for node in (pending := list(nodes)):
            if any(node.rule(keyword) in self._unmasked for keyword in node):
                return True
            fresh = {inner for keyword in node for inner in node.under(keyword)} - seen
            pending += fresh
            seen |= fresh
        return False


def _hides(node: Node, keyword: str) -> bool:
    """Alternatives hide nothing if only one of them can be a container, as in an optional list."""
    if keyword in ("anyOf", "oneOf"):
        return sum(not {"object", "array"}.isdisjoint(each.get("type", ["object"])) for each in node[keyword]) > 1
    return keyword not in _JUDGED_AS_THEY_END
