"""The fields of an answer: the parts of it that each get a column, and a score.

An object that its schema describes is split into its members, and those in turn. Anything else, such as a list, is one
field. What the schema did not foresee stays at its object's own place, so no part of an answer is ever dropped.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice

from maskloop import limits
from maskloop.cli.batch.tables.values import EXACT, Value
from maskloop.errors import ConstraintError
from maskloop.grammar.compile.schema import reading
from maskloop.grammar.compile.schema.nodes import Node, kind_of
from maskloop.grammar.match.answers.documents import applied
from maskloop.grammar.spec.constraint import resolve
from maskloop.types import Choice, Json, JsonSchema

Place = tuple[str, ...]
"""The keys that lead to a field. The whole answer has none."""


@dataclass(frozen=True)
class Fields:
    types: Mapping[Place, tuple[frozenset[str], frozenset[str]]]
    """Each field in the schema's order, with the types that it may have, and those that its items may."""
    objects: frozenset[Place] = field(default_factory=frozenset)
    """The places of the objects that are split."""
    choices: Mapping[Place, Sequence[Value]] = field(default_factory=dict)
    """All that a field, or an item of it, may be. It is empty where the constraint has no such list."""
    never_null: frozenset[Place] = field(default_factory=frozenset)
    """The places at which every answer has a value."""

    @property
    def may_have_keys(self) -> bool:
        return bool(self.objects) or "object" in self.types[()][0]

    def split(self, value: Value, place: Place = ()) -> Iterator[tuple[Place, Value]]:
        if place not in self.objects or not isinstance(value, dict):
            yield place, value
            return
        rest = {}
        for key, member in value.items():
            if (inner := (*place, key)) in self.types or inner in self.objects:
                yield from self.split(member, inner)
            else:
                rest[key] = member
        if rest:
            yield place, rest


WHOLE = Fields({(): (frozenset(), frozenset())})
TEXT = replace(WHOLE, never_null=frozenset({()}))


def name(place: Place) -> str:
    return ".".join(place) or "answer"


def of_output(output: object) -> Fields:
    if isinstance(output, Choice):
        return replace(TEXT, choices={(): [each for each in output.options if isinstance(each, str)]})
    if not isinstance(output, JsonSchema):
        return WHOLE if isinstance(output, Json) else TEXT
    return _of_schema(output.schema if isinstance(output.schema, str) else json.dumps(output.schema))


@lru_cache(16)
def _of_schema(text: str) -> Fields:
    with suppress(ConstraintError):  # Its lines have failed with that error.
        root = reading.read(json.loads(resolve(JsonSchema(text)).spec.text)).root
        for depth in range(limits.TABLE_FIELD_DEPTH, 0, -1):
            types = dict(islice(_fields([root], (), depth, frozenset()), limits.TABLE_FIELDS + 1))
            if len(types) <= limits.TABLE_FIELDS:
                objects = frozenset(place[:end] for place in types for end in range(len(place)))
                found = {place: _at(root, place) for place in (*objects, *types)}
                choices = {place: _choices(parts) for place, (parts, _) in found.items()}
                return Fields(types, objects, choices, frozenset(place for place in found if found[place][1]))
    return WHOLE


def _at(root: Node, place: Place) -> tuple[list[Node], bool]:
    """The nodes that describe this place, and whether every answer has a value there."""
    parts = _in_place([root])
    is_certain = _excludes_null(parts)
    for key in place:
        is_certain &= any(key in node.get("required", ()) for node in parts)
        parts = _in_place(node["properties"][key] for node in parts if key in node.get("properties", ()))
        is_certain &= _excludes_null(parts)
    return parts, is_certain


def _excludes_null(nodes: list[Node]) -> bool:
    allowed = (None in node["enum"] if "enum" in node else "null" in node.get("type", ()) for node in nodes)
    return bool(_types(nodes)) and not any(allowed)


def _choices(nodes: list[Node]) -> list[Value]:
    if _types(nodes) == {"array"}:
        nodes = _in_place(node["items"] for node in nodes if "items" in node)
    if _types([node for node in nodes if "enum" not in node]):  # A branch allows values that are not listed.
        return []
    listed = [value for node in nodes for value in node.get("enum", ())]
    return list(json.loads(json.dumps(listed, default=float), **EXACT))


def _fields(
    nodes: list[Node], place: Place, depth: int, outer: frozenset[Node]
) -> Iterator[tuple[Place, tuple[frozenset[str], frozenset[str]]]]:
    """An object that holds itself, through the `outer` ones, is not split again."""
    parts = _in_place(nodes)
    objects = {node: node["properties"] for node in parts if node.get("properties")}
    members: dict[str, list[Node]] = {}
    for properties in objects.values():
        for key, member in properties.items():
            members.setdefault(key, []).append(member)
    types = _types(parts)
    if not members or len(place) == depth or not outer.isdisjoint(objects) or (types and "object" not in types):
        yield place, (types, _types(_in_place(node["items"] for node in parts if "items" in node)))
        return
    for key, schemas in members.items():
        yield from _fields(schemas, (*place, key), depth, outer.union(objects))


def _in_place(nodes: Iterable[Node]) -> list[Node]:
    """These nodes, and the references and branches that describe the same value."""
    return applied(tuple(nodes), ("dependentSchemas", "dependencies"))


def _types(nodes: list[Node]) -> frozenset[str]:
    named = {kind for node in nodes for kind in node.get("type", ())}
    listed = (value for node in nodes if "type" not in node for value in node.get("enum", ()))
    return frozenset(named | {"integer" if type(value) is int else kind_of(value) for value in listed}) - {"null"}
