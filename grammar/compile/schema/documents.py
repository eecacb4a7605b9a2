"""A schema as it was written: where its subschemas are."""

from collections.abc import Iterator
from typing import Any, NoReturn

from maskloop.errors import ConstraintError
from maskloop.process import throttle

EXTENSION = "x-maskloop"
"""In a Python type's schema: keywords that replace those beside it, to say what Pydantic's own schema leaves out."""

ONE_SCHEMA = frozenset(
    {"not", "if", "then", "else", "contains", "propertyNames", "items", "additionalItems", "additionalProperties"}
    | {"unevaluatedItems", "unevaluatedProperties"}
)
SCHEMA_LISTS = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
_HOLD_SCHEMAS = ONE_SCHEMA | SCHEMA_LISTS
_NAME_SCHEMAS = frozenset(
    {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}
)


def located(place: str, problem: str) -> str:
    return f"schema at {place or 'the root'}: {problem}"


def refuse(place: str, problem: str) -> NoReturn:
    raise ConstraintError(located(place, problem))


def children(schema: dict[str, Any]) -> Iterator[tuple[tuple[str | int, ...], dict[str, Any]]]:
    """The subschemas that are objects, each with its path."""
    for keyword, value in schema.items():
        if keyword in _NAME_SCHEMAS and isinstance(value, dict):
            yield from (((keyword, name), child) for name, child in value.items() if isinstance(child, dict))
        elif keyword in _HOLD_SCHEMAS and isinstance(value, list):
            yield from (((keyword, index), child) for index, child in enumerate(value) if isinstance(child, dict))
        elif keyword in _HOLD_SCHEMAS and isinstance(value, dict):
            yield (keyword,), value


def walk(root: object) -> Iterator[dict[str, Any]]:
    pending = [root] if isinstance(root, dict) else []
    while pending:
        throttle.spend(2)
        schema = pending.pop()
        pending += (child for _, child in children(schema))
        yield schema
