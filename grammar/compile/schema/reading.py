"""The first pass: a document in any draft becomes nodes. What is malformed, or refers outside, is refused."""

import graphlib
import json
import re
from collections import deque
from dataclasses import dataclass
from typing import Any

from maskloop.grammar.compile.regular import pattern
from maskloop.grammar.compile.schema import formats, keywords
from maskloop.grammar.compile.schema.documents import EXTENSION, ONE_SCHEMA, SCHEMA_LISTS, located, refuse
from maskloop.grammar.compile.schema.nodes import DEPENDENCIES, Node
from maskloop.grammar.compile.schema.references import Document, Place, Scope
from maskloop.grammar.spec.bounds import pointer

_OLD_DRAFT = re.compile(r"https?://json-schema\.org/draft-0(\d)/(?:hyper-)?schema")
_IN_PLACE = frozenset({"allOf", "anyOf", "oneOf", "not", "if", "then", "else", *DEPENDENCIES})
_NEEDS = {"then": "if", "else": "if", "minContains": "contains", "maxContains": "contains"}


@dataclass(frozen=True)
class Schema:
    root: Node
    nodes: list[Node]
    """Those that the root can reach. An unused definition is no rule, and isn't read."""
    warnings: list[str]


def read(root: object, *, typed: bool = False) -> Schema:
    """`typed` says that the document was made from a Python type. Raises `ConstraintError`."""
    return _Reader(root, typed).read()


class _Reader:
    def __init__(self, root: object, typed: bool) -> None:
        declared = _OLD_DRAFT.match(str(root.get("$schema"))) if isinstance(root, dict) else None
        if declared and int(declared[1]) < 4:
            refuse("/$schema", f"draft {declared[1]} is not supported; use draft 4 or later")
        self._typed = typed
        self._refs_stand_alone = declared is not None
        has_plain_ids = declared[1] == "4" if declared else isinstance(root, dict) and "$schema" not in root
        ids = ("$id", "id") if has_plain_ids else ("$id",)
        self._document = Document(root, ids, refs_stand_alone=self._refs_stand_alone)
        self._nodes: dict[tuple[str, Scope], Node] = {}
        self._pending: deque[tuple[Node, Place, Scope]] = deque()
        self._warnings: list[str] = []

    def read(self) -> Schema:
        root = self._node(self._document.root, ())
        while self._pending:
            self._fill(*self._pending.popleft())
        nodes = list(self._nodes.values())
        _refuse_loops(nodes)
        if not root and self._document.root.value not in ({}, True):
            self._warn("", "it has no keyword that is a rule, so it allows any JSON")
        return Schema(root, nodes, list(dict.fromkeys(self._warnings)))

    def _node(self, place: Place, scope: Scope) -> Node:
        if not isinstance(place.value, dict | bool):
            refuse(place.pointer, f"a schema is a JSON object, not {json.dumps(place.value, ensure_ascii=False):.40}")
        scope = self._document.entered(scope, place)
        if (place.pointer, scope) not in self._nodes:
            self._nodes[place.pointer, scope] = node = Node(place.pointer)
            self._pending.append((node, place, scope))
        return self._nodes[place.pointer, scope]

    def _fill(self, node: Node, place: Place, scope: Scope) -> None:
        if isinstance(place.value, bool):
            node |= {} if place.value else {"type": []}
            return
        extension = place.value.get(EXTENSION, {}) if self._typed else {}
        written = place.value | extension
        rules = self._in_force(written, place.pointer)
        place = Place(written, place.pointer, place.base)

        def child(*path: str | int) -> Node:
            return self._node(self._document.inside(place, *path), scope)

        for keyword, value in rules.items():
            if keyword in keywords.REFERENCES:
                node.spelt.setdefault("allOf", "allOf" if "allOf" in rules else keyword)
                node.setdefault("allOf", []).append(self._node(self._document.target(place, keyword, scope), scope))
            elif keyword in SCHEMA_LISTS or (keyword == "items" and type(value) is list):
                name = "prefixItems" if keyword == "items" else keyword
                node.setdefault(name, []).extend(child(keyword, index) for index in range(len(value)))
                node.spelt[name] = keyword
            elif keyword in ONE_SCHEMA:
                name = "items" if keyword == "additionalItems" else keyword
                node[name], node.spelt[name] = child(keyword), keyword
            elif keyword == "patternProperties":
                node[keyword] = {
                    self._pattern(key, pointer(node.pointer, keyword)): child(keyword, key) for key in value
                }
            elif keyword == "properties" or keyword in DEPENDENCIES:
                node[keyword] = {
                    key: Node(pointer(node.pointer, keyword, key), required=rule)
                    if keyword in ("dependencies", "dependentRequired") and isinstance(rule, list)
                    else child(keyword, key)
                    for key, rule in value.items()
                }
            else:
                self._read_value(node, keyword, value)
        node.discriminators = extension.get("required", [])
        if "numeral" in extension:
            node["numeral"] = child("numeral")
        if "validator" in extension:
            node["validator"] = extension["validator"]
        _read_exclusive_flags(node)
        if rules.get("nullable"):
            self._allow_null(node)

    def _in_force(self, schema: dict[str, Any], place: str) -> dict[str, Any]:
        """The rules, without those that the specification says to ignore."""
        rules = keywords.rules_in(schema, place)
        for unknown in [key for key in schema if key not in rules]:
            if meant := keywords.meant(unknown):
                self._warn(place, f'"{unknown}" is no keyword, so it is ignored; did you mean "{meant}"?')
        if self._refs_stand_alone and "$ref" in rules:
            ignored = {key: 'this draft ignores it beside "$ref"' for key in rules if key not in ("$ref", "nullable")}
        else:
            ignored = {key: f'it needs "{_NEEDS[key]}"' for key in _NEEDS if key in rules and _NEEDS[key] not in rules}
            if "additionalItems" in rules and not isinstance(rules.get("items"), list):
                ignored["additionalItems"] = 'it needs "items" to be a list'
        for keyword, reason in ignored.items():
            self._warn(place, f'"{keyword}" has no effect, since {reason}')
            del rules[keyword]
        if "prefixItems" in rules and isinstance(rules.get("items"), list):
            refuse(place, '"prefixItems" and "items" are both lists; keep one')
        return rules

    def _read_value(self, node: Node, keyword: str, value: Any) -> None:
        if keyword == "type":
            node[keyword] = [value] if isinstance(value, str) else list(value)
        elif keyword == "pattern":
            node[keyword] = self._pattern(value, pointer(node.pointer, keyword))
        elif keyword == "format":
            if known := formats.named(value):
                node[keyword] = known
        elif keyword == "enum" and not value:
            refuse(node.pointer, '"enum" is empty, so no value can match; add a value or drop the property')
        elif keyword.endswith(("Length", "Items", "Contains", "Properties")) and keyword != "uniqueItems":
            node[keyword] = int(value)
        elif keyword != "nullable" and (keyword != "uniqueItems" or value):
            node[keyword] = value

    def _allow_null(self, node: Node) -> None:
        """OpenAPI 3.0 adds null to "type", and other rules still apply. With no "type", people mean "or null"."""
        if "type" in node:
            node["type"].append("null")
            if None not in node.get("enum", [None]):
                self._warn(node.pointer, '"nullable" has no effect, since "enum" doesn\'t list null')
        elif node:
            rest = Node(node.pointer, **node)
            rest.spelt, node.spelt = node.spelt, {"anyOf": "nullable"}
            self._nodes[pointer(node.pointer, "nullable"), (("", str(len(self._nodes))),)] = rest
            node.clear()
            node["anyOf"] = [rest, Node(node.pointer, type=["null"])]

    def _pattern(self, source: str, place: str) -> pattern.Pattern:
        try:
            return pattern.ecma(source, typed=self._typed)
        except re.error as error:
            refuse(place, f"the pattern {source[:80]!r} doesn't compile: {error.msg}")
        except RecursionError:
            refuse(place, f"the pattern {source[:80]!r} is nested too deeply; flatten it")

    def _warn(self, place: str, problem: str) -> None:
        self._warnings.append(located(place, problem))


def _read_exclusive_flags(node: Node) -> None:
    """Draft 4 makes a bound exclusive with a flag."""
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(flag), bool) and node.pop(flag):
            if bound not in node:
                refuse(node.pointer, f'"{flag}" is true, but there is no "{bound}"; give it the bound itself')
            node[flag] = node.pop(bound)


def _refuse_loops(nodes: list[Node]) -> None:
    try:
        graphlib.TopologicalSorter({node: inner for node in nodes if (inner := _in_place(node))}).prepare()
    except graphlib.CycleError as error:
        refuse(error.args[1][0].pointer, "its references lead back to each other without entering an item or a key")


def _in_place(node: Node) -> list[Node]:
    """The subschemas that apply to the same value as `node`."""
    return [inner for keyword in node if keyword in _IN_PLACE for inner in node.under(keyword)]
