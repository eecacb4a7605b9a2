"""The keywords that are rules, in any draft, and the form that each one's value must have."""

import difflib
import functools
import json
from collections.abc import Callable
from typing import Any

from maskloop.grammar.compile.schema.documents import refuse
from maskloop.grammar.compile.schema.nodes import KINDS, Kind
from maskloop.grammar.spec.bounds import pointer

REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
FOR_KIND: dict[Kind, frozenset[str]] = {
    "object": frozenset(
        {"properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"}
        | {"required", "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"}
    ),
    "array": frozenset({"prefixItems", "items", "unevaluatedItems", "contains", "minItems", "maxItems", "uniqueItems"}),
    "string": frozenset({"minLength", "maxLength", "pattern", "format", "numeral"}),
    "number": frozenset({"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"}),
    "boolean": frozenset(),
    "null": frozenset(),
}
"""The keywords of nodes that say nothing of other kinds of value."""

_TYPES = (*KINDS, "integer")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _are_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_a(*types: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, types)


_FORMS: list[tuple[str, str, Callable[[Any], bool]]] = [
    ("$ref $dynamicRef $recursiveRef pattern format", "a string", _is_a(str)),
    ("uniqueItems nullable", "true or false", _is_a(bool)),
    ("enum", "a list", _is_a(list)),
    ("const", "any value", _is_a(object)),
    ("required", 'a list of keys, beside "properties"', _are_names),
    ("minimum maximum", "a number", _is_number),
    ("exclusiveMinimum exclusiveMaximum", "a number", _is_a(int, float)),
    ("multipleOf", "a number above 0", lambda value: _is_number(value) and value > 0),
    (
        "minLength maxLength minItems maxItems minContains maxContains minProperties maxProperties",
        "a whole number, 0 or more",
        lambda value: _is_number(value) and value >= 0 and value == int(value),
    ),
    (
        "type",
        f"one of {', '.join(_TYPES)}, or a list of those",
        lambda value: value in _TYPES or (_are_names(value) and bool(value) and set(value) <= set(_TYPES)),
    ),
    (
        "not if then else contains propertyNames additionalProperties additionalItems "
        "unevaluatedProperties unevaluatedItems",
        "a schema",
        _is_a(dict, bool),
    ),
    ("items", "a schema", _is_a(dict, bool, list)),
    ("prefixItems", "a list of schemas", _is_a(list)),
    ("allOf anyOf oneOf", "a list of one or more schemas", lambda value: isinstance(value, list) and bool(value)),
    ("properties patternProperties dependentSchemas", "an object that holds schemas", _is_a(dict)),
    (
        "dependentRequired",
        "an object that holds lists of keys",
        lambda value: isinstance(value, dict) and all(map(_are_names, value.values())),
    ),
    (
        "dependencies",
        "an object that holds schemas or lists of keys",
        lambda value: isinstance(value, dict) and all(_are_names(v) for v in value.values() if isinstance(v, list)),
    ),
]
_FORM_OF = {keyword: (words, fits) for keywords, words, fits in _FORMS for keyword in keywords.split()}
RULES = frozenset(_FORM_OF)
_ANNOTATIONS = frozenset(
    {"$schema", "$id", "id", "$defs", "definitions", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$comment"}
    | {"title", "description", "default", "examples", "example", "deprecated", "readOnly", "writeOnly"}
)


def rules_in(schema: dict[str, Any], place: str) -> dict[str, Any]:
    """The members of `schema` that are rules. Raises `ConstraintError` if one is malformed."""
    rules = {keyword: value for keyword, value in schema.items() if keyword in _FORM_OF}
    for keyword, value in rules.items():
        words, fits = _FORM_OF[keyword]
        if not fits(value):
            refuse(pointer(place, keyword), f"it must be {words}, not {json.dumps(value, ensure_ascii=False):.80}")
    return rules


@functools.lru_cache(1024)
def meant(unknown: str) -> str | None:
    """The keyword of which this may be a misspelling."""
    if unknown in _FORM_OF or unknown in _ANNOTATIONS or unknown.startswith("x-") or len(unknown) > 40:
        return None
    return next(iter(difflib.get_close_matches(unknown, _FORM_OF, 1, 0.82)), None)
