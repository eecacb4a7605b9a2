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
ASCII = r"^[\x00-\x7f]*$"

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


def checked_by(schema: dict[str, Any]) -> PydanticRule | None:
    """The rule that a core schema checks, if it is one of Pydantic's own checking functions."""
    rule = pydantic_internals.own_check_arguments(schema)
    return rule if rule.keys() & {*_NUMERIC, *_LENGTHS} else None


def keywords_of(rule: PydanticRule) -> set[str | None]:
    """The keywords under which Pydantic may write the rule."""
    return {keyword for name in rule for keyword in (name, BOUNDS.get(name), *_LENGTHS.get(name, {}).values())}


def in_step(step: dict[str, Any]) -> list[PydanticRule] | None:
    """The rules in a later step of a chain, or None if it is not Pydantic's check of a string."""
    if not pydantic_internals.is_own_string_check(step):
        return None
    pattern = ASCII if step["schema"].get("ascii_only") else step["schema"].get("pattern")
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


class Narrowing:
    """Puts one rule on each branch of a JSON Schema. `resolve` follows a reference, if its target is finished."""

    def __init__(self, rule: PydanticRule, resolve: Callable[[JsonSchemaValue], JsonSchemaValue]) -> None:
        self._rule, self._resolve = rule, resolve
        self._name = next(iter(rule))
        # Pydantic's remainder is a float's, by which 0.3 is no multiple of 0.1. No keyword counts digits.
        self._is_exact = self._name != "max_digits" and not isinstance(rule.get("multiple_of"), float)

    def apply(self, schema: JsonSchemaValue) -> JsonSchemaValue:
        """Adds the rule to `schema`. A rule that masks can't fully enforce is also listed as checked after."""
        is_numeric = all(isinstance(value, int | float | Decimal) for value in self._rule.values())
        made = self._narrowed(schema, converted=False) if is_numeric or self._name not in _NUMERIC else None
        if made is not None and self._is_exact:
            return made
        made = schema if made is None else made
        return made | {EXTENSION: {"validator": self._name} | made.get(EXTENSION, {})}

    def _narrowed(self, schema: JsonSchemaValue, *, converted: bool) -> JsonSchemaValue | None:
        """Adds the rule to a branch. Gives None if Pydantic would always reject it, as it does a string under a bound.

        `converted` says that a validator comes between the JSON and the rule, and may change the value's type.
        """
        target = self._resolve(schema) | schema
        extension = target.get(EXTENSION, {})
        converted |= "validator" in extension
        if "anyOf" in target:
            branches = (self._narrowed(each, converted=converted) for each in target["anyOf"])
            kept = [each for each in branches if each is not None]
            return {key: value for key, value in target.items() if key != "$ref"} | {"anyOf": kept} if kept else None
        kind = target.get("type")
        if "numeral" in extension and self._name in _NUMERIC:
            numeral = _both(extension["numeral"], number_keywords(self._rule))
            return schema | {EXTENSION: extension | {"numeral": numeral}}
        if "contentEncoding" in target or "format" in target:
            # The rule is about what the string stands for, such as its bytes.
            self._is_exact = False
            if "contentEncoding" in target or self._name in _NUMERIC:
                return schema
        keywords = self._keywords(kind)
        if kind is None or kind == "boolean":
            self._is_exact = False
        elif not keywords and not converted and not (self._name in _NUMERIC and kind in ("integer", "number")):
            return None
        return _both(schema, keywords)

    def _keywords(self, kind: str | None) -> JsonSchemaValue:
        if self._name in _NUMERIC:
            return number_keywords(self._rule) if kind in ("integer", "number", None) else {}
        by_kind = _LENGTHS.get(self._name, {"string": "pattern"})
        return {keyword: self._rule[self._name] for each, keyword in by_kind.items() if kind in (each, None)}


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
