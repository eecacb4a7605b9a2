"""A Python type's schema. Pydantic's own is looser than Pydantic, so what it leaves out goes under `EXTENSION`.

Two keywords are known only there: "numeral" is a schema for the number that a string spells, and "validator" names
a rule that only Pydantic can check.
"""

import enum
import json
import math
import re
from decimal import Decimal
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from maskloop import pace
from maskloop.errors import ConstraintError
from maskloop.grammar.schema import syntax
from maskloop.grammar.schema.documents import EXTENSION, walk

_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_OFFSETS = {"aware": syntax.OFFSET, "naive": "", None: f"{syntax.OFFSET}?"}
_CLOCK_PARTS = r"T(?=\d)(\d{1,5}H)?(\d{1,7}M)?(\d{1,9}(\.\d{1,6})?S)?"
_DURATION = rf"^-?P(?=.)(\d{{1,4}}Y)?(\d{{1,4}}M)?(\d{{1,4}}W)?(\d{{1,6}}D)?({_CLOCK_PARTS})?$"
_URLS = ("url", "multi-host-url")
_ONLY_PYDANTIC_KNOWS = frozenset({"complex", "fraction", "json", *_URLS})
_RISKY_SETTINGS = ("str_strip_whitespace", "val_json_bytes", "validate_default", "custom_init", "post_init")
_LOOSE_FORMATS = re.compile(r"ipv(4|6|any)(network|interface)|ipvanyaddress|base64(url)?|fraction|zoneinfo")
_HARMLESS = frozenset({"path_validator", "SecretStr", "SecretBytes"})
"""Pydantic's own functions that only wrap a value."""


def schema(adapter: pydantic.TypeAdapter[Any]) -> JsonSchemaValue:
    made = adapter.json_schema(schema_generator=_Generator)
    for node in walk(made):
        for keyword in node.keys() & {"default", "examples"}:
            try:
                json.dumps(node[keyword], allow_nan=False)
            except ValueError:
                del node[keyword]  # Infinity is fine in Python, but JSON has no way to write it.
    return made


def with_flags(compiled: re.Pattern[Any]) -> Any:
    """Its source, with its flags written inline."""
    letters = "".join(letter for letter in "aimsx" if compiled.flags & getattr(re, letter.upper()))
    return f"(?{letters}){compiled.pattern}" if letters and isinstance(compiled.pattern, str) else compiled.pattern


class _Generator(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        pace.spend(16)
        made = super().generate_inner(schema)
        # Pydantic's URL classes wrap a schema that this method is never given.
        core = schema["schema"] if schema["type"] == "function-wrap" and schema["schema"]["type"] in _URLS else schema
        _refuse_unreadable(core, made)
        more = self._keywords(core, made)
        if name := _validator(core, made):
            more["validator"] = name
        if more:
            # A model's own validators belong to its definition, and a field's to that one use.
            target = self.resolve_ref_schema(made) if "ref" in schema else (made := made.copy())
            target[EXTENSION] = target.get(EXTENSION, {}) | more
        return made

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        number: JsonSchemaValue = {"type": "number"}
        for name, keyword in (_BOUNDS | {"multiple_of": "multipleOf"}).items():
            if schema.get(name) is not None and (value := Decimal(str(schema[name]))).is_finite():
                number[keyword] = _inward(value, name)
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        widths: JsonSchemaValue = {} if places is None else {"multipleOf": float(f"1e-{places}")}
        if digits is not None:
            limit = 10 ** max(digits - (places or 0), 0)
            widths |= {"exclusiveMinimum": -limit, "exclusiveMaximum": limit}
        number |= {"allOf": [widths]} if widths.keys() & number.keys() else widths
        return {"anyOf": [number | {EXTENSION: {"decimal": True}}, _numeral(number)]}

    def tagged_union_schema(self, schema: Any) -> JsonSchemaValue:
        made = super().tagged_union_schema(schema)
        if tag := made.get("discriminator", {}).get("propertyName"):
            # Keys come in the order of their first mention, and a schema's own come before its branches'.
            return made | {EXTENSION: {"properties": {tag: {}}, "required": [tag]}}
        return {"anyOf": made["oneOf"], EXTENSION: {"validator": "discriminator"}} if "oneOf" in made else made

    def _keywords(self, core: Any, made: JsonSchemaValue) -> JsonSchemaValue:
        kind, written = core["type"], made.get("format")
        if (kind, written) in (("datetime", "date-time"), ("time", "time")):
            day = f"{syntax.DATE}T" if kind == "datetime" else ""
            offset = _OFFSETS.get(core.get("tz_constraint"), syntax.OFFSET)
            return {"format": "", "pattern": f"^{day}{syntax.LOCAL_TIME}{offset}$"}
        if (kind, written) == ("timedelta", "duration"):
            return {"format": "", "pattern": _DURATION}
        if kind == "uuid" and core.get("version"):
            return {"format": "uuid", "pattern": f"^.{{14}}{core['version']}.{{4}}[89abAB]"}
        if isinstance(core.get("pattern"), re.Pattern):
            return {"pattern": with_flags(core["pattern"])}
        if kind in _URLS and (schemes := core.get("allowed_schemes")):
            host = "[A-Za-z0-9[]" if {"http", "https"} & set(schemes) else ""
            return {"pattern": f"^({'|'.join(map(re.escape, schemes))})://{host}"}
        if "keys_schema" in core and made.get("type") == "object":
            return self._keys(self.generate_inner(core["keys_schema"]))
        return {}

    def _keys(self, key: JsonSchemaValue) -> JsonSchemaValue:
        """JSON's keys are strings, whatever Python's are."""
        kind = self.resolve_ref_schema(key).get("type")
        if kind in ("integer", "number"):
            return {"propertyNames": _numeral(key)}
        if kind == "boolean":
            return {"propertyNames": {"enum": ["true", "false"]}}
        return {"propertyNames": key} if key not in ({}, {"type": "string"}) else {}


def _numeral(number: JsonSchemaValue) -> JsonSchemaValue:
    return {"type": "string", EXTENSION: {"numeral": number}}


def _inward(bound: Decimal, name: str) -> float:
    if bound == int(bound):
        return int(bound)
    nearest = float(bound)
    error = Decimal(repr(nearest)) - bound
    is_outside = error < 0 if name in ("ge", "gt") else error > 0 and name != "multiple_of"
    return math.nextafter(nearest, -math.inf if error > 0 else math.inf) if is_outside else nearest


def _refuse_unreadable(core: Any, made: JsonSchemaValue) -> None:
    """Pydantic describes these, but can't read them back from JSON, so no answer could pass."""
    for value in core.get("expected", ()):
        if isinstance(value, enum.Enum) and not isinstance(value, str | int):
            raise ConstraintError(f"Pydantic can't read Literal[{value}] from JSON; make it a StrEnum or an IntEnum")
    for member in core.get("members", ()):
        if not isinstance(member.value, str | int | float | list | dict | None):
            raise ConstraintError(f"Pydantic can't read {member!r} from JSON; give the enum plain values")
    if core["type"] == "model-fields":
        required = sum(field["schema"]["type"] != "default" for field in core["fields"].values())
        if required > len(made.get("required", ())):
            raise ConstraintError(f"{core.get('model_name')} hides a required field from its schema; give it a default")


def _is_one_key(path: object) -> bool:
    return isinstance(path, list) and len(path) == 1


def _validator(core: Any, made: JsonSchemaValue) -> str | None:
    kind = core["type"]
    if kind.startswith("function-"):
        function = core["function"]["function"]
        name = getattr(getattr(function, "func", function), "__name__", "validator")
        return None if name in _HARMLESS else name
    if kind in _ONLY_PYDANTIC_KNOWS:
        return str(kind)
    if kind in ("date", "time", "datetime", "timedelta"):
        fixed_offset = isinstance(core.get("tz_constraint"), int)
        return next((name for name in (*_BOUNDS, "now_op") if name in core), "tz_constraint" if fixed_offset else None)
    if kind == "decimal" and core.get("max_digits") and core.get("decimal_places") in (None, core["max_digits"]):
        return "max_digits"
    if core.get("strip_whitespace") and core.keys() & {"min_length", "pattern"}:
        return "strip_whitespace"
    if isinstance(alias := core.get("validation_alias"), list) and not any(_is_one_key(path) for path in alias):
        return "validation_alias"
    keys = core.get("keys_schema", {})
    if not all(isinstance(key, str | enum.IntEnum) for key in keys.get("members") or keys.get("expected", ())):
        return "keys"
    if kind == "bytes" and "max_length" in core:
        return "max_length"  # It counts bytes, and a schema characters.
    if _LOOSE_FORMATS.fullmatch(str(made.get("format"))) and kind not in ("model-field", "default"):
        return str(made["format"])
    settings = core | core.get("config", {})
    return next((name for name in _RISKY_SETTINGS if settings.get(name) not in (None, False, "utf8")), None)
