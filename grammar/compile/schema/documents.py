"""A schema as it was written, in any draft: its keywords, its subschemas, and what clients wrap around it."""

import difflib
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from maskloop.errors import ConstraintError
from maskloop.grammar.compile.schema.nodes import KINDS, Kind
from maskloop.grammar.spec import bounds
from maskloop.grammar.spec.bounds import pointer
from maskloop.process import throttle
from maskloop.types import QUOTE_KEYWORD

EXTENSION = "x-maskloop"
"""In a Python type's schema: keywords that replace those beside it, to say what Pydantic's own schema leaves out."""

LARK, REGEX = "x-lark", "x-regex"
"""Each holds a string's whole text to what `Lark` or `Regex` would allow as an answer."""

ONE_SCHEMA = frozenset(
    {"not", "if", "then", "else", "contains", "propertyNames", "items", "additionalItems", "additionalProperties"}
    | {"unevaluatedItems", "unevaluatedProperties"}
)
SCHEMA_LISTS = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
_HOLD_SCHEMAS = ONE_SCHEMA | SCHEMA_LISTS
_NAME_SCHEMAS = frozenset(
    {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}
)
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
FOR_KIND: dict[Kind, frozenset[str]] = {
    "object": frozenset(
        {"properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"}
        | {"required", "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"}
    ),
    "array": frozenset({"prefixItems", "items", "unevaluatedItems", "contains", "minItems", "maxItems", "uniqueItems"}),
    "string": frozenset({"minLength", "maxLength", "pattern", "format", "numeral", QUOTE_KEYWORD, LARK, REGEX}),
    "number": frozenset({"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"}),
    "boolean": frozenset(),
    "null": frozenset(),
}
"""For each kind of value, the keywords that apply to that kind alone."""
_TYPES = (*KINDS, "integer")
_WRAPPER_KEYS = ("response_format", "json_schema", "schema", "function", "parameters", "input_schema", "inputSchema")


def located(place: str, problem: str) -> str:
    return f"schema at {place or 'the root'}: {problem}"


def refuse(place: str, problem: str) -> NoReturn:
    raise ConstraintError(located(place, problem))


def children(schema: dict[str, Any]) -> Iterator[tuple[tuple[str | int, ...], dict[str, Any]]]:
    """Yields the subschemas that are objects, each with its path. The schema may be malformed, and mix drafts."""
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


def _are_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_a(*types: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, types)


COUNTS = [f"{end}{of}" for of in ("Length", "Items", "Contains", "Properties") for end in ("min", "max")]
_NUMBERS = (int, float)
_FORMS: list[tuple[str, str, Callable[[Any], bool]]] = [
    (f"$ref $dynamicRef $recursiveRef pattern format {LARK} {REGEX}", "a string", _is_a(str)),
    (f"uniqueItems nullable {QUOTE_KEYWORD}", "true or false", _is_a(bool)),
    ("enum", "a list", _is_a(list)),
    ("const", "any value", _is_a(object)),
    ("required", 'a list of keys, beside "properties"', _are_names),
    ("minimum maximum", "a number", lambda value: type(value) in _NUMBERS),
    ("exclusiveMinimum exclusiveMaximum", "a number", _is_a(int, float)),
    ("multipleOf", "a number above 0", lambda value: type(value) in _NUMBERS and value > 0),
    (" ".join(COUNTS), "a whole number, 0 or more", lambda n: type(n) in _NUMBERS and n >= 0 and n == int(n)),
    (
        "type",
        f"one of {', '.join(_TYPES)}, or a list of those",
        lambda value: value in _TYPES or (_are_names(value) and bool(value) and set(value) <= set(_TYPES)),
    ),
    (" ".join(ONE_SCHEMA - {"items"}), "a schema", _is_a(dict, bool)),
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
    """The keyword of which an unknown key may be a misspelling."""
    if unknown in _FORM_OF or unknown in _ANNOTATIONS or unknown.startswith("x-") or len(unknown) > 40:
        return None
    return next(iter(difflib.get_close_matches(unknown, _FORM_OF, 1, 0.82)), None)


def without_nulls(text: str, *, of_tool: bool = False) -> str:
    """Drops from a schema in compact JSON the null keywords that Go and other clients write for unset ones. A null
    "type" stays to be refused, since a person may mean the type "null". Tools come from programs, so there a null or
    empty "type" is dropped too."""
    if '":null' not in text and '"type":""' not in text:
        return text
    for schema in walk(root := json.loads(text)):
        for key in [key for key, value in schema.items() if value is None and key not in ("const", "default", "type")]:
            del schema[key]
        if of_tool and schema.get("type") in (None, ""):
            schema.pop("type", None)
    return bounds.written(root, "schema")


def unwrapped(document: object) -> object:
    """Takes a schema out of a response format or a tool's definition. A wrapper itself would allow any value."""
    for _ in _WRAPPER_KEYS:
        if not isinstance(document, Mapping):
            break
        key = next((key for key in _WRAPPER_KEYS if key in document), None)
        if key is None or (document.get("type") not in ("json_schema", "function") and document.keys() & RULES):
            break
        if not isinstance(document[key], Mapping | bool):
            refuse(f"/{key}", "this looks like a wrapper around a schema, so it must hold a JSON object here")
        document = document[key]
    return document
