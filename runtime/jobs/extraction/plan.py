"""How each part of a schema is merged, and the looser schema that one piece of a document can fill.

A piece may say nothing of a field, and have none of a list's items. If it had to fill them, the model would make them
up. So for a piece each single value may be null, and each list empty. The merged answer meets the caller's own schema.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count
from types import MappingProxyType
from typing import Any, NamedTuple

from maskloop import limits
from maskloop.errors import ConstraintError
from maskloop.grammar.compile.schema import documents
from maskloop.grammar.spec import bounds
from maskloop.grammar.spec.constraint import Constraint, TypeSchema
from maskloop.runtime.jobs.extraction import keywords
from maskloop.runtime.jobs.extraction.keywords import Schema, without
from maskloop.types import JsonSchema

_OF_WHOLE_LIST = ("minItems", "contains", "minContains", "maxContains", "nullable")
_OF_WHOLE_RECORD = (
    "minProperties",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "if",
    "then",
    "else",
    "nullable",
)
_LOGIC = frozenset({"allOf", "anyOf", "oneOf", "enum", "const", "prefixItems", *documents.REFERENCES})
_WHOLE = "maskloop-whole"
"""The definition that keeps the caller's schema, for references into it."""


class Looseness(NamedTuple):
    """How one request's schema differs from that of any other piece."""

    needed: frozenset[str] = frozenset()
    """The pointers of the values that can't be null."""
    most: Mapping[str, int] = MappingProxyType({})
    """The most items that a list may have, by its pointer."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """With no subclass: a value that is taken whole from one piece."""

    schema: Any
    may_be_null: bool
    is_required: bool = True
    is_label: bool = False
    """The value is chosen from a list, and so has no place in the text."""

    def for_piece(self, at: str, loose: Looseness) -> Any:
        return self.schema if self.may_be_null or at in loose.needed else {"anyOf": [self.schema, {"type": "null"}]}

    def lists(self, at: str) -> Iterator[tuple[str, "ListPlan"]]:
        """The lists that are joined from the pieces, with their pointers."""
        yield from ()

    def inner(self, step: str | int) -> "Plan":
        """The plan for a member of the value."""
        return Plan(schema=True, may_be_null=False)


@dataclass(frozen=True, kw_only=True)
class ListPlan(Plan):
    plan_items: Callable[[], Plan]

    @cached_property
    def items(self) -> Plan:
        """It is made only when it is needed, since items may hold lists without end."""
        return self.plan_items()

    @property
    def has_only_labels(self) -> bool:
        fields = self.items.fields.values() if isinstance(self.items, RecordPlan) else ()
        return all(each.is_label for each in fields or [self.items])

    @property
    def has_long_items(self) -> bool:
        """Whether the items are records with lists of their own, which may run on over several pieces."""
        return isinstance(self.items, RecordPlan) and any(self.items.lists(""))

    def for_piece(self, at: str, loose: Looseness) -> Any:
        most = {"maxItems": min(loose.most[at], self.schema.get("maxItems", math.inf))} if at in loose.most else {}
        return without(self.schema, _OF_WHOLE_LIST) | most

    def lists(self, at: str) -> Iterator[tuple[str, "ListPlan"]]:
        yield at, self

    def inner(self, step: str | int) -> Plan:
        return self.items


@dataclass(frozen=True, kw_only=True)
class RecordPlan(Plan):
    fields: dict[str, Plan] = field(default_factory=dict)
    others: Plan
    """The plan for keys that the schema doesn't name."""

    def for_piece(self, at: str, loose: Looseness) -> Any:
        fields = {name: plan.for_piece(bounds.pointer(at, name), loose) for name, plan in self.fields.items()}
        return without(self.schema, _OF_WHOLE_RECORD) | ({"properties": fields} if fields else {})

    def lists(self, at: str) -> Iterator[tuple[str, "ListPlan"]]:
        for name, plan in self.fields.items():
            yield from plan.lists(bounds.pointer(at, name))

    def inner(self, step: str | int) -> Plan:
        return self.fields.get(str(step), self.others)


class Schemas:
    """The caller's schema, its plan, and the schemas for its pieces. None of those runs the caller's validators."""

    def __init__(self, constraint: Constraint) -> None:
        self._spec, self._root = constraint.spec, json.loads(constraint.spec.text)
        self.plan = _plan(self._root, self._root)
        self.lists = dict(self.plan.lists(""))
        self.needs_overlap = not (self.lists and all(each.has_only_labels for each in self.lists.values()))
        """Labels that were read twice can't be told from labels that the text repeats."""
        self.key_tokens = _key_tokens(self.plan)
        """Room for the keys that a piece's answer has even if the piece says nothing."""
        self.summary = _summary(self.plan)
        """What a prompt says of the answer's shape."""

    def of(self, loose: Looseness | None) -> JsonSchema:
        spec, root = self._spec, self._root
        if loose and isinstance(root, dict):
            shared = {key: root[key] for key in ("$schema", "$defs", "definitions") if key in root}
            root = json.loads(json.dumps(shared | self.plan.for_piece("", loose)))  # A copy, since it is changed below.
            if any(map(_points_into_root, documents.walk(root))):
                whole = json.loads(json.dumps(without(self._root, ("$id", "id", *shared))))
                root["$defs"] = root.get("$defs", {}) | {_WHOLE: whole}
            for each in filter(_points_into_root, documents.walk(root)):
                each["$ref"] = f"#/$defs/{_WHOLE}{each['$ref'][1:]}"
        return (TypeSchema if spec.typed else JsonSchema)(root, extra_keys=spec.extra_keys, whitespace=spec.whitespace)


def _key_tokens(plan: Plan) -> int:
    fields = plan.fields.items() if isinstance(plan, RecordPlan) else ()
    return sum(len(f'"{name}": null, ') // 2 + _key_tokens(each) for name, each in fields)


def _summary(plan: Plan) -> str:
    record = plan.items if isinstance(plan, ListPlan) else plan
    keys = ", ".join(record.fields) if isinstance(record, RecordPlan) else ""
    if isinstance(plan, ListPlan):
        return "Answer with a JSON list." + f" Each item has: {keys}." * bool(keys)
    return f"Answer with a JSON object that has: {keys}." if keys else "Answer with JSON."


def _plan(schema: Any, root: Any) -> Plan:
    """Raises `ConstraintError` if references multiply the schema's fields past a limit."""
    made = count()

    def plan(schema: Any, outer: tuple[int, ...]) -> Plan:
        """`outer` has the identities of the schemas around this one. One that is inside itself is taken whole."""
        if next(made) > limits.EXTRACTED_FIELDS or len(outer) > limits.CONSTRAINT_DEPTH // 4:
            raise ConstraintError("with its references followed, the schema has too many fields to extract; split it")
        inner, may_be_null = keywords.unwrapped(schema, root), keywords.allows_null(schema, root)
        is_plain = isinstance(inner, dict) and not _LOGIC & inner.keys() and id(schema) not in outer
        kinds, outer = keywords.kinds(inner) - {"null"} if is_plain else None, (*outer, id(schema))
        if kinds == {"array"} and not isinstance(items := inner.get("items", True), list):
            plan_items = partial(_plan, items, root)
            return ListPlan(schema=inner | {"type": "array"}, may_be_null=may_be_null, plan_items=plan_items)
        if kinds != {"object"} or not isinstance(properties := inner.get("properties", {}), dict):
            is_label = isinstance(inner, dict) and bool(inner.keys() & {"enum", "const"} or kinds == {"boolean"})
            return Plan(schema=schema, may_be_null=may_be_null, is_label=is_label)
        required = inner["required"] if isinstance(inner.get("required"), list) else []
        properties = properties | {
            name: inner.get("additionalProperties", True) for name in map(str, required) if name not in properties
        }
        fields = {name: replace(plan(each, outer), is_required=name in required) for name, each in properties.items()}
        others = replace(plan(inner.get("additionalProperties", True), outer), is_required=False)
        return RecordPlan(schema=inner | {"type": "object"}, may_be_null=may_be_null, fields=fields, others=others)

    return plan(schema, ())


def _points_into_root(schema: Schema) -> bool:
    ref = schema.get("$ref")
    return isinstance(ref, str) and ref.partition("/")[0] == "#" and not ref.startswith(("#/$defs/", "#/definitions/"))
