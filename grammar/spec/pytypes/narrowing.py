"""Bounds, lengths, multiples and patterns that Pydantic can't put on a plain type.

After a validator or on a union, it checks them with a function of its own. Its JSON Schema then leaves the rule out,
or gives it under a name that is no keyword, or under the keyword for another kind of value.
"""

import math
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from pydantic.json_schema import JsonSchemaValue

from maskloop.grammar.compile.schema.documents import EXTENSION
from maskloop.grammar.spec.pytypes import pydantic_internals

BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
ASCII = {"pattern": r"^[\x00-\x7f]*$"}

_NUMERIC = frozenset({*BOUNDS, "multiple_of", "max_digits", "decimal_places"})
_LENGTHS = {
    "min_length": {"string": "minLength", "array": "minItems", "object": "minProperties"},
    "max_length": {"string": "maxLength", "array": "maxItems", "object": "maxProperties"},
}

PydanticRule = Mapping[str, Any]
"""A rule in Pydantic's words, such as `{"ge": 1}`."""


def with_flags(compiled: re.Pattern[Any]) -> Any:
    """The source of a compiled regex, with its flags written inline."""
    letters = "".join(letter for letter in "aimsx" if compiled.flags & getattr(re, letter.upper()))
    return f"(?{letters}){compiled.pattern}" if letters and isinstance(compiled.pattern, str) else compiled.pattern


def checked_by(schema: dict[str, Any]) -> tuple[PydanticRule, dict[str, Any]] | None:
    """If a core schema is one of Pydantic's own checks: its rule, and a copy for which Pydantic doesn't write that."""
    rule = pydantic_internals.own_check_arguments(schema)
    if not rule.keys() & {*_NUMERIC, *_LENGTHS}:
        return None
    keywords = {keyword for name in rule for keyword in (name, BOUNDS.get(name), *_LENGTHS.get(name, {}).values())}
    return rule, pydantic_internals.without_keywords(schema, keywords)


def in_step(step: dict[str, Any]) -> list[PydanticRule] | None:
    """The rules in a later step of a chain, or None if it is not Pydantic's check of a string."""
    if not pydantic_internals.is_own_string_check(step):
        return None
    pattern = (ASCII if step["schema"].get("ascii_only") else step["schema"]).get("pattern")
    return [] if pattern is None else [{"pattern": with_flags(pattern) if isinstance(pattern, re.Pattern) else pattern}]


def number_keywords(rule: PydanticRule) -> JsonSchemaValue:
    number: JsonSchemaValue = {}
    for name, keyword in (BOUNDS | {"multiple_of": "multipleOf"}).items():
        if rule.get(name) is not None and (value := Decimal(str(rule[name]))).is_finite():
            number[keyword] = _inward(value, name)
    digits, places = rule.get("max_digits"), rule.get("decimal_places")
    widths: JsonSchemaValue = {} if places is None else {"multipleOf": float(f"1e-{places}")}
    if digits is not None:
        limit = 10 ** max(digits - (places or 0), 0)
        widths |= {"exclusiveMinimum": -limit, "exclusiveMaximum": limit}
    return _both(number, widths)


def narrowed(whole: JsonSchemaValue, rule: PydanticRule, resolve: Callable[[Any], JsonSchemaValue]) -> JsonSchemaValue:
    """Puts a rule on each branch of a JSON Schema, and lists it as checked after if masks can't fully enforce it.
    `resolve` follows a reference, if its target is finished."""
    name = next(iter(rule))
    # Pydantic's remainder is a float's, by which 0.3 is no multiple of 0.1. No keyword counts digits.
    is_exact = name != "max_digits" and not isinstance(rule.get("multiple_of"), float)

    def with_rule(schema: JsonSchemaValue, *, converted: bool) -> JsonSchemaValue | None:
        """Gives None if Pydantic would always reject the branch, as it does a string under a bound. `converted` says
        that a validator comes between the JSON and the rule, and may change the value's type."""
        nonlocal is_exact
        target = resolve(schema) | schema
        kind, extension = target.get("type"), target.get(EXTENSION, {})
        converted |= "validator" in extension
        if "anyOf" in target:
            branches = (with_rule(each, converted=converted) for each in target["anyOf"])
            kept = [each for each in branches if each is not None]
            return {key: value for key, value in target.items() if key != "$ref"} | {"anyOf": kept} if kept else None
        if "numeral" in extension and name in _NUMERIC:
            return schema | {EXTENSION: extension | {"numeral": _both(extension["numeral"], number_keywords(rule))}}
        if "contentEncoding" in target or "format" in target:
            is_exact = False  # The rule is about what the string stands for, such as its bytes.
            if "contentEncoding" in target or name in _NUMERIC:
                return schema
        if name in _NUMERIC:
            keywords = number_keywords(rule) if kind in ("integer", "number", None) else {}
        else:
            by_kind = _LENGTHS.get(name, {"string": "pattern"})
            keywords = {keyword: rule[name] for each, keyword in by_kind.items() if kind in (each, None)}
        if kind is None or kind == "boolean":
            is_exact = False
        elif not keywords and not converted and not (name in _NUMERIC and kind in ("integer", "number")):
            return None
        return _both(schema, keywords)

    is_numeric = all(isinstance(value, int | float | Decimal) for value in rule.values())
    made = with_rule(whole, converted=False) if is_numeric or name not in _NUMERIC else None
    if made is not None and is_exact:
        return made
    made = whole if made is None else made
    return made | {EXTENSION: {"validator": name} | made.get(EXTENSION, {})}


def _both(schema: JsonSchemaValue, keywords: JsonSchemaValue) -> JsonSchemaValue:
    if keywords.keys() & {*schema, *schema.get(EXTENSION, ())}:
        return schema | {"allOf": [*schema.get("allOf", ()), keywords]}
    return schema | keywords


def _inward(bound: Decimal, name: str) -> float:
    if bound == int(bound):
        return int(bound)
    nearest = float(bound)
    error = Decimal(repr(nearest)) - bound
    is_outside = error < 0 if name in ("ge", "gt") else error > 0 and name != "multiple_of"
    return math.nextafter(nearest, -math.inf if error > 0 else math.inf) if is_outside else nearest
