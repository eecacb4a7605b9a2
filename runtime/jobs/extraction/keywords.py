"""Reads just enough of a JSON Schema to plan a merge. It may still be malformed, which its compile will report."""

from collections.abc import Collection
from typing import Any

from maskloop import limits
from maskloop.grammar.compile.schema import documents
from maskloop.grammar.spec.bounds import pointer_keys

Schema = dict[str, Any]

_UNIONS = ("anyOf", "oneOf")
_DEEPEST = limits.CONSTRAINT_DEPTH // 8
"""How many references and branches are followed for one value."""


def unwrapped(schema: Any, root: Any, depth: int = 0) -> Any:
    """The schema with its reference, its "or null" and its "allOf" written out, where their keywords don't clash."""
    if not isinstance(schema, dict) or depth > _DEEPEST:
        return schema
    own, parts = without(schema, ("allOf",)), _listed(schema, "allOf")
    if target := _target(schema.get("$ref"), root):
        own, parts = without(own, ("$ref",)), [target, *parts]
    for name in _UNIONS:
        others = [each for each in _listed(schema, name) if not (isinstance(each, dict) and each.get("type") == "null")]
        # Branches that only say which keys must come are left to the check of the whole answer.
        if others and all(isinstance(each, dict) and each.keys() == {"required"} for each in others):
            own = without(own, (name,))
        elif len(others) == 1:
            own, parts = without(own, (name,)), [*parts, *others]
    for part in (unwrapped(each, root, depth + 1) for each in parts):
        if not isinstance(part, dict) or (joined := _joined(part, own)) is None:
            return schema
        own = joined
    return own


def _joined(one: Schema, other: Schema) -> Schema | None:
    joined = without(one, ("$id", "id")) | other
    for key in one.keys() & other.keys() & documents.RULES:
        if key == "properties" and type(one[key]) is type(other[key]) is dict:
            both = {name: {"allOf": [one[key][name], each]} for name, each in other[key].items() if name in one[key]}
            joined[key] = one[key] | other[key] | both
        elif key == "required" and type(one[key]) is type(other[key]) is list:
            joined[key] = one[key] + [name for name in other[key] if name not in one[key]]
        elif one[key] != other[key]:
            return None
    return joined


def allows_null(schema: Any, root: Any, depth: int = 0) -> bool:
    """Keywords imply a missing type here, as they do for masks."""
    if not isinstance(schema, dict) or depth > _DEEPEST:
        return schema is True
    if None not in (_listed(schema, "enum") or [None]) or schema.get("const") is not None:
        return False
    if schema.get("nullable"):
        return True
    needs = [[each] for each in _listed(schema, "allOf")] + [
        _listed(schema, name) for name in _UNIONS if name in schema
    ]
    needs += [[_target(schema["$ref"], root)]] if "$ref" in schema else []
    is_kind = "null" in (kinds(schema) or {"null"}) and "not" not in schema
    return is_kind and all(any(allows_null(each, root, depth + 1) for each in branches) for branches in needs)


def kinds(schema: Schema) -> set[str]:
    if isinstance(written := schema.get("type"), str | list):
        return {written} if isinstance(written, str) else set(map(str, written))
    return {kind for kind, keywords in documents.FOR_KIND.items() if keywords & schema.keys()}


def without(schema: Schema, keys: Collection[str]) -> Schema:
    return {key: value for key, value in schema.items() if key not in keys}


def _listed(schema: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []


def _target(ref: object, root: Any) -> Schema | None:
    if not isinstance(ref, str) or ref.partition("/")[0] != "#":
        return None
    for key in pointer_keys(ref):
        root = root.get(key) if isinstance(root, dict) else None
    return root if isinstance(root, dict) else None
