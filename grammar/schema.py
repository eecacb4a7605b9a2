"""Reads a JSON Schema: finds its subschemas, refuses a malformed one, and prepares it for xgrammar."""

import json
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NoReturn
from urllib.parse import unquote

import regex
from jsonschema import Draft3Validator, Draft4Validator, Draft7Validator, Draft202012Validator
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from jsonschema.validators import validator_for

from maskloop import pace
from maskloop.errors import ConstraintError
from maskloop.grammar.bounds import pointer

Node = dict[str, Any]

_HOLD_SCHEMAS = frozenset(
    {"additionalItems", "additionalProperties", "allOf", "anyOf", "contains", "else", "if", "items", "not"}
    | {"oneOf", "prefixItems", "propertyNames", "then", "unevaluatedItems", "unevaluatedProperties"}
)
_NAME_SCHEMAS = frozenset(
    {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}
)
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_UNDECLARED_DRAFTS = (Draft202012Validator, Draft7Validator, Draft4Validator)


def refuse(place: str, problem: str) -> NoReturn:
    raise ConstraintError(f"schema at {place or 'the root'}: {problem}")


def walk(root: object) -> Iterator[tuple[str, Node]]:
    """Every subschema that is an object, once, with its pointer. Follows references that are pointers."""
    pending = [("", root)]
    seen: set[int] = set()
    while pending:
        place, node = pending.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        reference = node.get("$ref")
        if isinstance(reference, str):
            pending.append((unquote(reference[1:]), _target(root, reference)))
        for keyword, key, child in reversed(list(_children(node))):
            pace.spend(2)
            inner = pointer(place, keyword)
            pending.append((inner if key is None else pointer(inner, key), child))
        yield place, node


def verify(root: object) -> type[Validator]:
    """Refuses a schema that is malformed or refers outside itself. Returns the draft that it is written in."""
    if not isinstance(root, dict | bool):
        refuse("", f"a schema is a JSON object, not {json.dumps(root)[:40]}")
    if isinstance(root, dict) and isinstance(root.get("json_schema", root.get("schema")), dict):
        key = "json_schema" if "json_schema" in root else "schema"
        if root.keys() <= {key, "name", "strict", "description"} or root.get("type") == "json_schema":
            refuse("", f'this is a wrapper around a schema; pass the schema itself, from under "{key}"')
    nodes = list(walk(root))
    draft = _draft(root, nodes)
    for place, node in nodes:
        reference = node.get("$ref")
        if reference is not None and not isinstance(_target(root, reference), dict | bool):
            refuse(
                place,
                f'"$ref" is {reference!r}, which is no JSON pointer to a part of this schema; '
                'nothing is fetched, so put it under "$defs" and refer to it as "#/$defs/Name"',
            )
        if node.get("enum") == []:
            refuse(place, '"enum" is empty, so no value can match; add a value or drop the property')
        for low, high in (("minimum", "maximum"), ("minLength", "maxLength"), ("minItems", "maxItems")):
            if low in node and high in node and node[low] > node[high]:
                refuse(place, f'"{low}" is {node[low]} and "{high}" is {node[high]}, so no value can match')
        if node.get("type") == "number" and _is_too_narrow(node):
            refuse(place, "no number with six decimals or fewer lies within the bounds; widen or rescale them")
        for pattern in (node.get("pattern", ""), *node.get("patternProperties", ())):
            try:
                regex.compile(pattern)
            except (regex.error, RecursionError) as error:
                refuse(place, f"the pattern {pattern[:80]!r} doesn't compile: {error}")
    _refuse_loops(root, nodes)
    return draft


def lower(text: str, *, extra_keys: bool) -> Node:
    """The verified schema in `text`, as xgrammar needs it.

    xgrammar gives wrong masks for a root rule that refers to itself, and reads only plain pointers. So every
    target of a reference, the root included, gets a plain name under a new root.
    """
    root = json.loads(text)
    nodes = [node for _, node in walk(root)]
    targets = [root, *(_target(root, node["$ref"]) for node in nodes if "$ref" in node)]
    names = {id(target): f"part{index}" for index, target in enumerate(targets)}
    for node, target in zip((node for node in nodes if "$ref" in node), targets[1:], strict=True):
        node["$ref"] = f"#/$defs/{names[id(target)]}"
    for node in nodes:
        node.pop("$defs", None)
        node.pop("definitions", None)
        rule_for_others = node.get("additionalProperties", {})
        if not extra_keys:
            _close(node)
        _declare_required(node, rule_for_others)
    return {"$ref": f"#/$defs/{names[id(root)]}", "$defs": {names[id(target)]: target for target in targets}}


def _declare_required(node: Node, rule: object) -> None:
    """xgrammar drops "required" for a key that "properties" doesn't name."""
    if "patternProperties" in node or not ("properties" in node or node.get("type") == "object"):
        return
    for key in node.get("required", ()):
        node.setdefault("properties", {}).setdefault(key, rule)


def _close(node: Node) -> None:
    """Allow nothing beyond what is declared, unless the schema asks for more.

    xgrammar's strict mode would also empty the objects that declare nothing.
    """
    declares = "patternProperties" in node or (
        "properties" in node and node.get("minProperties", 0) <= len(node["properties"])
    )
    if declares and "unevaluatedProperties" not in node:
        node.setdefault("additionalProperties", False)
    prefix = node.get("prefixItems")
    if prefix and node.get("minItems", 0) <= len(prefix) and "unevaluatedItems" not in node:
        node.setdefault("items", False)


def _children(node: Node) -> Iterator[tuple[str, str | int | None, object]]:
    for keyword, value in node.items():
        if keyword in _NAME_SCHEMAS and isinstance(value, dict):
            yield from ((keyword, name, child) for name, child in value.items())
        elif keyword in _HOLD_SCHEMAS and isinstance(value, list):
            yield from ((keyword, index, child) for index, child in enumerate(value))
        elif keyword in _HOLD_SCHEMAS:
            yield keyword, None, value


def _target(root: object, reference: object) -> object:
    """What a local pointer names, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, dict):
            node = node.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(node, list) and step.isdecimal() and len(step) < 10 and int(step) < len(node):
            node = node[int(step)]
        else:
            return None
    return node


def _is_too_narrow(node: Node) -> bool:
    """xgrammar writes bounded numbers in millionths, and writes nothing at all where none fits."""
    ends = {key: Fraction(str(node[key])) * 10**6 for key in _BOUNDS if type(node.get(key)) in (int, float)}
    lows = [math.ceil(end) if key == "minimum" else end // 1 + 1 for key, end in ends.items() if "inimum" in key]
    highs = [end // 1 if key == "maximum" else math.ceil(end) - 1 for key, end in ends.items() if "aximum" in key]
    return bool(lows and highs) and max(lows) > min(highs) and not node.keys() & {"const", "enum"}


def _refuse_loops(root: object, nodes: list[tuple[str, Node]]) -> None:
    reached_from: dict[int, str] = {}
    for place, start in nodes:
        node: object = start
        while isinstance(node, dict) and "$ref" in node and id(node) not in reached_from:
            reached_from[id(node)] = place
            node = _target(root, node["$ref"])
        if reached_from.get(id(node)) == place:
            refuse(place, '"$ref" leads only to references that lead back to each other, so no value can match')


def _draft(root: Node | bool, nodes: list[tuple[str, Node]]) -> type[Validator]:
    """The declared draft, or else the newest in which the schema is well formed.

    Each subschema is checked alone, with its children left out: jsonschema takes a dozen frames for each
    level, and would pass Python's recursion limit well within ours.
    """
    drafts: tuple[type[Validator], ...] = _UNDECLARED_DRAFTS
    if isinstance(root, dict) and isinstance(root.get("$schema"), str):
        declared = validator_for(root, default=None)  # type: ignore[arg-type]
        if declared is Draft3Validator:
            refuse("", "draft 3 is not supported; use draft 4 or later")
        drafts = (declared,) if declared else drafts
    shells = {json.dumps(shell := _shell(node)): (place, shell) for place, node in reversed(nodes)}
    faults = []
    for draft in drafts:
        meta = draft(draft.META_SCHEMA)
        errors = ((place, best_match(meta.iter_errors(shell))) for place, shell in shells.values())
        fault = next(((place, error) for place, error in errors if error is not None), None)
        if fault is None:
            return draft
        faults.append(fault)
    place, error = faults[0]
    refuse(pointer(place, *error.absolute_path), (error.context[0] if error.context else error).message[:300])


def _shell(node: Node) -> Node:
    """The node without its children, and without the prose that would make it differ from its like."""
    shell: Node = node | {key: "" for key in ("title", "description") if isinstance(node.get(key), str)}
    for keyword, key, child in _children(node):
        if isinstance(child, dict) and key is None:
            shell[keyword] = {}
        elif isinstance(child, dict):
            if shell[keyword] is node[keyword]:
                shell[keyword] = node[keyword].copy()
            shell[keyword][key] = {}
    return shell
