"""JSON Schemas inside structural tags and Lark grammars.

Nothing marks where their JSON lies in the answer, so there is no final check. A rule that xgrammar would
drop is therefore refused.
"""

import contextlib
import json
import re
from typing import Any

from jsonschema import Draft202012Validator

from maskloop import limits
from maskloop.grammar import schema

_KEYWORDS = frozenset(Draft202012Validator.VALIDATORS) | {"$recursiveRef", "additionalItems", "dependencies"}
_NUMBER = {"exclusiveMaximum", "exclusiveMinimum", "maximum", "minimum"}
_MASKED_FOR_TYPE = {
    "array": {"items", "maxItems", "minItems", "prefixItems"},
    "integer": _NUMBER,
    "number": _NUMBER,
    "object": {"additionalProperties", "properties", "required"},
    "string": {"pattern", "format"},
}
_MASKED_FORMATS = frozenset({"email", "ipv4", "ipv6", "uuid"})


def vet_structural_tag(source: str) -> str:
    """The tag, with the whitespace in its JSON bounded."""
    tag = json.loads(source)
    pending = [tag]
    while pending:
        node = pending.pop()
        if isinstance(node, dict) and node.get("type") in ("json_schema", "qwen_xml_parameter"):
            _vet(node.get("json_schema"))
            if node.get("max_whitespace_cnt") is None:
                node["max_whitespace_cnt"] = limits.WHITESPACE_RUN
        elif isinstance(node, dict | list):
            pending.extend(node.values() if isinstance(node, dict) else node)
    return json.dumps(tag, ensure_ascii=False)


def vet_lark(source: str) -> None:
    for directive in re.finditer(r"%json\s*(?=\{)", source):
        with contextlib.suppress(json.JSONDecodeError):  # xgrammar reports it, with the line.
            _vet(json.JSONDecoder().raw_decode(source, directive.end())[0])


def _vet(root: Any) -> None:
    schema.verify(root)
    for place, node in schema.walk(root):
        if rule := _dropped_rule(node):
            schema.refuse(
                place,
                f"{rule} can't be enforced inside a structural tag or a Lark grammar; "
                "drop it, or pass the schema itself as the output",
            )


def _dropped_rule(node: schema.Node) -> str | None:
    """The first rule that isn't on the short list of those that masks enforce in full."""
    rules = [key for key in node if key in _KEYWORDS and not _says_nothing(key, node[key])]
    for key in ("$ref", "anyOf", "oneOf", "allOf", "const", "enum"):
        if key not in rules:
            continue
        if key in ("oneOf", "allOf") and len(node[key]) > 1:
            return f'"{key}" with several branches'
        others = [other for other in rules if other != key]
        if others == ["type"] and key in ("const", "enum"):
            is_of_type = Draft202012Validator({"type": node["type"]}).is_valid
            if all(map(is_of_type, node["enum"] if key == "enum" else [node["const"]])):
                return None
        return f'"{others[0]}" beside "{key}"' if others else None

    types = node.get("type", ["object"] if "properties" in node else [])
    masked = {"type"}.union(
        *(_MASKED_FOR_TYPE.get(kind, ()) for kind in ([types] if isinstance(types, str) else types))
    )
    if dropped := [key for key in rules if key not in masked]:
        return f'"{dropped[0]}"' if types else f'"{dropped[0]}" without a "type"'
    if "format" in rules and ("pattern" in rules or node["format"] not in _MASKED_FORMATS):
        return f'"format": "{node["format"]}"'
    if undeclared := [key for key in node.get("required", ()) if key not in node.get("properties", ())]:
        return f'"required" for the undeclared key {undeclared[0]!r}'
    return None


def _says_nothing(keyword: str, value: object) -> bool:
    if keyword == "format":
        return value not in Draft202012Validator.FORMAT_CHECKER.checkers
    return keyword == "uniqueItems" and not value
