"""JSON Schemas inside structural tags and Lark grammars.

Nothing marks where their JSON lies in the answer, so there is no final check. A rule that xgrammar would
drop is therefore refused.
"""

import contextlib
import json
import re
from typing import Any

from maskloop import limits
from maskloop.grammar import schema

_DROPPED = frozenset(
    {"contains", "dependencies", "dependentRequired", "dependentSchemas", "if", "multipleOf", "not"}
    | {"uniqueItems", "$dynamicRef", "$recursiveRef"}
)
_COMBINERS = frozenset({"$ref", "allOf", "anyOf", "oneOf"})
_NEED_A_TYPE = frozenset(
    {"exclusiveMaximum", "exclusiveMinimum", "maximum", "minimum", "maxLength", "minLength", "pattern"}
    | {"maxItems", "minItems", "maxProperties", "minProperties"}
)
_RULES = _COMBINERS | _NEED_A_TYPE | {"additionalProperties", "const", "enum", "items", "properties", "required"}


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
    if dropped := [key for key in node if key in _DROPPED and (key, node[key]) != ("uniqueItems", False)]:
        return f'"{dropped[0]}"'
    for combiner in sorted(_COMBINERS & node.keys()):
        if combiner in ("allOf", "oneOf") and len(node[combiner]) > 1 and "discriminator" not in node:
            return f'"{combiner}" with several branches'
        if beside := sorted(_RULES & node.keys() - {combiner}):
            return f'"{beside[0]}" beside "{combiner}"'
    if "type" not in node and (untyped := sorted(_NEED_A_TYPE & node.keys())):
        return f'"{untyped[0]}" without a "type"'
    if node.keys() & {"pattern", "format"} and node.keys() & {"minLength", "maxLength"}:
        return 'a length beside "pattern" or "format"'
    if node.keys() >= {"properties", "patternProperties"}:
        return '"patternProperties" beside "properties"'
    if undeclared := [key for key in node.get("required", ()) if key not in node.get("properties", ())]:
        return f'"required" for the undeclared key {undeclared[0]!r}'
    return None
