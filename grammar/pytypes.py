"""A Python type's schema. Pydantic's own is looser than Pydantic, so what it leaves out goes under `EXTENSION`.

Two keywords are known only there: "numeral" is a schema for the number that a string spells, and "validator" names
a rule that only Pydantic can check.
"""

import math
import re
from decimal import Decimal
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from maskloop import pace
from maskloop.grammar.schema import syntax
from maskloop.grammar.schema.documents import EXTENSION, walk

_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_OFFSETS = {"aware": syntax.OFFSET, "naive": "", None: f"{syntax.OFFSET}?"}
_CLOCK_PARTS = r"T(?=\d)(\d{1,5}H)?(\d{1,7}M)?(\d{1,9}(\.\d{1,6})?S)?"
_DURATION = rf"^-?P(?=.)(\d{{1,4}}Y)?(\d{{1,4}}M)?(\d{{1,4}}W)?(\d{{1,6}}D)?({_CLOCK_PARTS})?$"
_HOST = r"[A-Za-z0-9]"
_ONLY_PYDANTIC_KNOWS = frozenset({"complex", "fraction", "json", "url", "multi-host-url"})
_LOOSE_FORMATS = re.compile(r"ipv(4|6|any)(network|interface)|ipvanyaddress|base64(url)?|fraction|zoneinfo")
_HARMLESS = frozenset({"path_validator", "SecretStr", "SecretBytes", "wrap_val"})
"""Pydantic's own functions that only wrap a value."""


def schema(adapter: pydantic.TypeAdapter[Any]) -> JsonSchemaValue:
    made = adapter.json_schema(schema_generator=_Generator)
    for node in walk(made):
        if isinstance(node.get("default"), float) and not math.isfinite(node["default"]):
            del node["default"]  # Fine in Python, but JSON has no way to write it.
    return made


class _Generator(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        pace.spend(16)
        made = super().generate_inner(schema)
        more = self._keywords(schema, made)
        if name := _validator(schema, made):
            more["validator"] = name
        if more:
            # A model's own validators belong to its definition, and a field's to that one use.
            target = self.resolve_ref_schema(made) if "ref" in schema else (made := made.copy())
            target[EXTENSION] = target.get(EXTENSION, {}) | more
        return made

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        number: JsonSchemaValue = {"type": "number"}
        for name, keyword in (_BOUNDS | {"multiple_of": "multipleOf"}).items():
            if schema.get(name) is not None:
                value = Decimal(str(schema[name]))
                number[keyword] = int(value) if value == int(value) else float(value)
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
        if kind == "url" and (schemes := core.get("allowed_schemes")):
            host = _HOST if {"http", "https"} & set(schemes) else ""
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
    if kind == "decimal" and core.get("max_digits") is not None and core.get("decimal_places") is None:
        return "max_digits"
    if kind == "bytes" and "max_length" in core:
        return "max_length"  # It counts bytes, and a schema characters.
    if _LOOSE_FORMATS.fullmatch(str(made.get("format"))) and kind not in ("model-field", "default"):
        return str(made["format"])
    return "post_init" if core.get("post_init") else None
