"""The first pass: a document in any draft becomes nodes. What is malformed, or refers outside, is refused."""

import graphlib
import json
import re
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import getitem
from typing import Any
from urllib.parse import quote, unquote, urljoin

from referencing import Anchor, Registry, Specification
from referencing.exceptions import Unresolvable

from maskloop.grammar.compile.regular import pattern
from maskloop.grammar.compile.schema import documents, formats, grammars
from maskloop.grammar.compile.schema.documents import EXTENSION, ONE_SCHEMA, SCHEMA_LISTS, children, located, refuse
from maskloop.grammar.compile.schema.nodes import DEPENDENCIES, Node
from maskloop.grammar.spec.bounds import pointer
from maskloop.types import QUOTE_KEYWORD

Scope = tuple[tuple[str, str], ...]
"""For each dynamic anchor, the URI of the first resource on the way here that has it."""

_OLD_DRAFT = re.compile(r"https?://json-schema\.org/draft-0(\d)/(?:hyper-)?schema")
_IN_PLACE = frozenset({"allOf", "anyOf", "oneOf", "not", "if", "then", "else", *DEPENDENCIES})
_NEEDS = {"then": "if", "else": "if", "minContains": "contains", "maxContains": "contains"}
_RECURSIVE = ""
"""The recursive anchor of draft 2019-09 is treated as a dynamic anchor with no name."""


@dataclass(frozen=True)
class Subschema:
    """A value in the document, with its place. `referencing` is given these, so what it finds says where it lies."""

    value: Any
    id_keywords: tuple[str, ...]
    refs_stand_alone: bool
    """Up to draft 7, every keyword beside "$ref" is ignored, and so is an id."""
    pointer: str = ""
    outer_base: str = ""
    """The URI that its own id is relative to."""

    @cached_property
    def id(self) -> str:
        if not isinstance(self.value, dict) or (self.refs_stand_alone and "$ref" in self.value and self.pointer):
            return ""
        return next((self.value[key] for key in self.id_keywords if isinstance(self.value.get(key), str)), "")

    @cached_property
    def base(self) -> str:
        """The URI that its references are relative to."""
        return self.joined(self.outer_base, self.id.partition("#")[0])

    def joined(self, base: str, address: str) -> str:
        try:
            return urljoin(base, address)
        except ValueError as error:
            refuse(self.pointer, f"{address!r:.200} is not a URI: {error}")

    def at(self, *path: str | int) -> "Subschema":
        value = reduce(getitem, path, self.value)
        return Subschema(value, self.id_keywords, self.refs_stand_alone, pointer(self.pointer, *path), self.base)

    def __getitem__(self, step: str) -> "Subschema":
        """`referencing` calls this for each step of a JSON pointer, and takes a `LookupError` for a dead end."""
        if isinstance(self.value, list) and step.isdecimal() and len(step) < 10:
            return self.at(int(step))
        if isinstance(self.value, dict):
            return self.at(step)
        raise LookupError(step)


class References:
    """Finds what a reference names, inside one document. Nothing is ever fetched. The library's specifications each
    know one draft and raise at a malformed keyword, but real schemas mix drafts, so ours takes any. Dynamic scope is
    kept here too: the library's grows with each reference that is followed, and a recursive schema must come back to a
    scope that has been seen."""

    def __init__(self, root: Subschema) -> None:
        self._root = root
        self._dynamic: dict[str, set[str]] = defaultdict(set)
        """For each resource's URI, the names of its dynamic anchors."""
        resource = Specification[Subschema](  # type: ignore[call-arg]
            name="JSON Schema",
            id_of=lambda each: each.id.partition("#")[0] if each.base != each.outer_base else None,
            subresources_of=lambda each: [each.at(*path) for path, _ in children(each.value)],
            anchors_in=self._anchors,
            maybe_in_subresource=Specification.OPAQUE.maybe_in_subresource,  # A `Subschema` knows its own base.
        ).create_resource(root)
        crawled = Registry[Subschema]().with_resources([("", resource)] if isinstance(root.value, dict) else []).crawl()
        # A subschema may repeat the root's id, and must not take the root's place.
        self._registry = crawled.combine(Registry({root.base: resource}))  # type: ignore[call-arg]

    def entered(self, scope: Scope, schema: Subschema) -> Scope:
        return scope + tuple((name, schema.base) for name in self._dynamic[schema.base] if name not in dict(scope))

    def target(self, schema: Subschema, keyword: str, scope: Scope) -> Subschema:
        """What the reference under `keyword` names. Raises `ConstraintError`."""
        reference = schema.value[keyword]
        address, _, fragment = reference.partition("#")
        uri, fragment = schema.joined(schema.base, address), unquote(fragment)
        if uri not in self._registry:
            refuse(
                schema.pointer,
                f'"{keyword}" is {reference!r:.200}, which is outside this schema; '
                'nothing is fetched, so put it under "$defs" and refer to it as "#/$defs/Name"',
            )
        if keyword != "$ref" and fragment in self._dynamic[uri]:
            uri = dict(scope).get(fragment, uri)
        # Schemas are often given ids with no thought that these move the root of "#", so the root is tried too.
        for base in [uri] if address else [uri, self._root.base]:
            with suppress(Unresolvable):
                found = self._registry.resolver(base).lookup(f"#{quote(fragment)}").contents
                if isinstance(found.value, dict | bool):
                    return found
        return refuse(schema.pointer, f'"{keyword}" is {reference!r:.200}, which names no part of this schema')

    def _anchors(self, specification: Specification[Subschema], schema: Subschema) -> list[Anchor[Subschema]]:
        dynamic = schema.value.get("$dynamicAnchor")
        if dynamic and isinstance(dynamic, str):
            self._dynamic[schema.base].add(dynamic)
        if schema.value.get("$recursiveAnchor") is True:
            self._dynamic[schema.base].add(_RECURSIVE)
        names = (schema.id.partition("#")[2], schema.value.get("$anchor"), dynamic)
        resource = specification.create_resource(schema)
        return [Anchor(quote(name), resource) for name in names if isinstance(name, str)]  # type: ignore[call-arg]


@dataclass(frozen=True)
class ParsedSchema:
    root: Node
    nodes: list[Node]
    """The nodes that the root can reach. An unused definition is no rule, and isn't read."""
    warnings: list[str]


def read(root: object, *, typed: bool = False) -> ParsedSchema:
    """`typed` says that the document was made from a Python type. Raises `ConstraintError`."""
    return _SchemaReader(root, typed).read()


class _SchemaReader:
    def __init__(self, root: object, typed: bool) -> None:
        declared = _OLD_DRAFT.match(str(root.get("$schema"))) if isinstance(root, dict) else None
        if declared and int(declared[1]) < 4:
            refuse("/$schema", f"draft {declared[1]} is not supported; use draft 4 or later")
        self._typed = typed
        has_plain_ids = declared[1] == "4" if declared else isinstance(root, dict) and "$schema" not in root
        ids = ("$id", "id") if has_plain_ids else ("$id",)
        self._root = Subschema(root, ids, refs_stand_alone=declared is not None)
        self._references = References(self._root)
        self._nodes: dict[tuple[str, Scope], Node] = {}
        self._pending: deque[tuple[Node, Subschema, Scope]] = deque()
        self._warnings: list[str] = []

    def read(self) -> ParsedSchema:
        root = self._node(self._root, ())
        while self._pending:
            self._fill(*self._pending.popleft())
        nodes = list(self._nodes.values())
        _refuse_loops(nodes)
        if not root and self._root.value not in ({}, True):
            self._warn("", "it has no keyword that is a rule, so it allows any JSON")
        return ParsedSchema(root, nodes, list(dict.fromkeys(self._warnings)))

    def _node(self, place: Subschema, scope: Scope) -> Node:
        if not isinstance(place.value, dict | bool):
            refuse(place.pointer, f"a schema is a JSON object, not {json.dumps(place.value, ensure_ascii=False):.40}")
        scope = self._references.entered(scope, place)
        if (place.pointer, scope) not in self._nodes:
            self._nodes[place.pointer, scope] = node = Node(place.pointer)
            self._pending.append((node, place, scope))
        return self._nodes[place.pointer, scope]

    def _fill(self, node: Node, place: Subschema, scope: Scope) -> None:
        if isinstance(place.value, bool):
            node |= {} if place.value else {"type": []}
            return
        extension = place.value.get(EXTENSION, {}) if self._typed else {}
        written = place.value | extension
        rules = self._in_force(written, place.pointer)
        place = replace(place, value=written)

        def child(*path: str | int) -> Node:
            return self._node(place.at(*path), scope)

        for keyword, value in rules.items():
            if keyword in documents.REFERENCES:
                node.spelt.setdefault("allOf", "allOf" if "allOf" in rules else keyword)
                node.setdefault("allOf", []).append(self._node(self._references.target(place, keyword, scope), scope))
            elif keyword in SCHEMA_LISTS or (keyword == "items" and type(value) is list):
                name = "prefixItems" if keyword == "items" else keyword
                node.setdefault(name, []).extend(child(keyword, index) for index in range(len(value)))
                node.spelt[name] = keyword
            elif keyword in ONE_SCHEMA:
                name = "items" if keyword == "additionalItems" else keyword
                node[name], node.spelt[name] = child(keyword), keyword
            elif keyword == "patternProperties":
                at = pointer(node.pointer, keyword)
                node[keyword] = {self._pattern(key, at): child(keyword, key) for key in value}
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
        rules = documents.rules_in(schema, place)
        for unknown in [key for key in schema if key not in rules]:
            if meant := documents.meant(unknown):
                self._warn(place, f'"{unknown}" is no keyword, so it is ignored; did you mean "{meant}"?')
        if self._root.refs_stand_alone and "$ref" in rules:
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
        elif keyword in ("pattern", documents.REGEX):
            node[keyword] = self._pattern(value, pointer(node.pointer, keyword), whole=keyword != "pattern")
        elif keyword == documents.LARK:
            node[keyword] = grammars.lark_pattern(value, pointer(node.pointer, keyword))
        elif keyword == "format":
            if value in formats.FORMATS:
                node[keyword] = formats.named(value)
        elif keyword == "enum" and not value:
            refuse(node.pointer, '"enum" is empty, so no value can match; add a value or drop the property')
        elif keyword in documents.COUNTS:
            node[keyword] = int(value)
        elif keyword != "nullable" and (keyword not in ("uniqueItems", QUOTE_KEYWORD) or value):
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

    def _pattern(self, source: str, place: str, *, whole: bool = False) -> pattern.Pattern:
        try:
            return pattern.python(source) if whole else pattern.ecma(source, typed=self._typed)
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
    """Refuses a cycle among subschemas that apply to the same value."""
    graph = {node: [inner for key in node if key in _IN_PLACE for inner in node.under(key)] for node in nodes}
    try:
        graphlib.TopologicalSorter({node: inner for node, inner in graph.items() if inner}).prepare()
    except graphlib.CycleError as error:
        refuse(error.args[1][0].pointer, "its references lead back to each other without entering an item or a key")
