"""Pydantic reads a JSON number as a float before it makes a `Decimal`. From a string, it keeps every digit."""

import json
from collections.abc import Iterator
from typing import Any

from maskloop.grammar.schema.documents import EXTENSION

MARK = f'"{EXTENSION}":{{"decimal":true'
"""It is in the text of a schema that has a `Decimal`."""

_NEVER_NUMERIC = ("date", "date-time", "time", "uuid", "uri", "email", "ipv4", "ipv6")


class _Digits(str):
    """A number with a point or an exponent, as it was written."""


def quoted(text: str, root: dict[str, Any]) -> str:
    """The answer, with each number that its schema takes only as a `Decimal` made a string."""

    def leaves(node: Any, value: object) -> Iterator[dict[str, Any]]:
        """The branches that `value` may have taken."""
        if not isinstance(node, dict):
            yield from [{}] if node else []
        elif "$ref" in node:
            yield from leaves(root.get("$defs", {}).get(node["$ref"].rpartition("/")[2], root), value)
        elif branches := node.get("anyOf") or node.get("oneOf"):
            yield from (leaf for branch in branches for leaf in leaves(branch, value))
        elif not isinstance(value, dict) or _may_fit(node, value):
            yield node

    def rewritten(value: Any, nodes: list[Any]) -> Any:
        nodes = list({id(leaf): leaf for node in nodes for leaf in leaves(node, value)}.values())
        if isinstance(value, dict):
            objects = [node for node in nodes if node.get("type", "object") == "object"]
            return {key: rewritten(inner, [_member(node, key) for node in objects]) for key, inner in value.items()}
        if isinstance(value, list):
            arrays = [node for node in nodes if node.get("type", "array") == "array"]
            return [rewritten(item, [_item(node, index) for node in arrays]) for index, item in enumerate(value)]
        if isinstance(value, _Digits):
            takers = [node.get(EXTENSION, {}) for node in nodes if _may_take(node, value)]
            is_decimal = takers and all("decimal" in taker or "numeral" in taker for taker in takers)
            return str(value) if is_decimal else float(value)
        return value

    return json.dumps(rewritten(json.loads(text, parse_float=_Digits), [root]), ensure_ascii=False)


def _may_take(node: dict[str, Any], digits: str) -> bool:
    """As a number, or once it is quoted."""
    if "const" in node or "enum" in node:
        return any(value in (digits, float(digits)) for value in _constants(node))
    is_text = node.get("type", "string") == "string" and node.get("format") not in _NEVER_NUMERIC
    return is_text or node.get("type") == "number"


def _constants(node: dict[str, Any]) -> list[Any]:
    return [node["const"]] if "const" in node else list(node.get("enum", ()))


def _may_fit(node: dict[str, Any], value: dict[str, Any]) -> bool:
    """By its required keys and its constants, which is how unions of models differ."""
    tags = ((value[key], rule) for key, rule in node.get("properties", {}).items() if key in value)
    fits = (tag in (_constants(rule) or [tag]) for tag, rule in tags if isinstance(rule, dict) and type(tag) is str)
    return all(key in value for key in node.get("required", ())) and all(fits)


def _member(node: dict[str, Any], key: str) -> Any:
    others = next(iter(node.get("patternProperties", {}).values()), node.get("additionalProperties", True))
    return node.get("properties", {}).get(key, others)


def _item(node: dict[str, Any], index: int) -> Any:
    prefix = node.get("prefixItems", ())
    return prefix[index] if index < len(prefix) else node.get("items", True)
