"""Which subschemas may apply to a value, given the way to it from the document's root."""

from collections.abc import Iterable
from functools import lru_cache

from maskloop.grammar.compile.schema.nodes import Node
from maskloop.grammar.match.answers.scanning import Step


@lru_cache(256)
def applied(wanted: tuple[Node, ...]) -> list[Node]:
    """These, and the subschemas under them that are about the same value."""
    nodes, seen = list(wanted), set(wanted)
    for node in nodes:
        for keyword in ("allOf", "anyOf", "oneOf", "then", "else"):
            fresh = [part for part in (node.under(keyword) if keyword in node else ()) if part not in seen]
            nodes += fresh
            seen.update(fresh)
    return nodes


def members(node: Node, step: Step) -> list[Node]:
    """What a node asks of one key's value, or of one item."""
    if isinstance(step, int):
        rules, rest = node.get("prefixItems", [])[step : step + 1], "items"
    else:
        rules, rest = (
            [rule for p, rule in node.get("patternProperties", {}).items() if p.matches(step)],
            "additionalProperties",
        )
        rules += [node["properties"][step]] if step in node.get("properties", ()) else []
    return rules or ([node[rest]] if rest in node else [])


def of_member(nodes: Iterable[Node], step: Step) -> tuple[Node, ...]:
    """What any of the nodes asks of one key's value, or of one item."""
    return tuple(dict.fromkeys(rule for node in nodes for rule in members(node, step)))
