"""A Python type's schema. Pydantic's own is looser than Pydantic, so what it leaves out goes under `EXTENSION`. Only
there, "numeral" is a schema for the number that a string spells, and "validator" names a rule for Pydantic to check."""

import enum
import functools
import itertools
import json
import operator
import re
from collections.abc import Sequence
from typing import Any

import pydantic
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import PydanticOmit

from maskloop import limits
from maskloop.errors import ConstraintError
from maskloop.grammar.compile.schema import formats
from maskloop.grammar.compile.schema.documents import EXTENSION, walk
from maskloop.grammar.spec.pytypes import aliases, narrowing, pydantic_internals, records
from maskloop.process import throttle

_OFFSETS = {"aware": formats.OFFSET, "naive": "", None: f"{formats.OFFSET}?"}
_CLOCK_PARTS = r"T(?=\d)(\d{1,5}H)?(\d{1,7}M)?(\d{1,9}(\.\d{1,6})?S)?"
_DURATION = rf"^-?P(?=.)(\d{{1,4}}Y)?(\d{{1,4}}M)?(\d{{1,4}}W)?(\d{{1,6}}D)?({_CLOCK_PARTS})?$"
_URLS = ("url", "multi-host-url")
_ONLY_PYDANTIC_KNOWS = frozenset({"complex", "fraction", "json", *_URLS})
_RISKY_SETTINGS = ("str_strip_whitespace", "val_json_bytes", "validate_default", "custom_init", "post_init")
_LOOSE_FORMATS = re.compile(r"ipv(4|6|any)(network|interface)|ipvanyaddress|base64(url)?|fraction|zoneinfo")
_HARMLESS = pydantic_internals.HARMLESS_VALIDATORS | {records.BUILDS_ONLY}


def json_schema(adapter: pydantic.TypeAdapter[Any]) -> JsonSchemaValue:
    """Raises `ConstraintError`, or whatever the type's own hooks do."""
    try:
        made = adapter.json_schema(schema_generator=_SchemaGenerator)
    except pydantic.PydanticInvalidForJsonSchema as error:
        raise ConstraintError(error.message) from None
    for node in walk(made):
        for keyword in node.keys() & {"default", "examples"}:
            try:
                json.dumps(node[keyword], allow_nan=False)
            except ValueError:
                del node[keyword]  # Infinity is fine in Python, but JSON has no way to write it.
    return made


class _SchemaGenerator(pydantic_internals.FieldsGenerator):
    def __init__(self, *settings: Any, **named: Any) -> None:
        super().__init__(*settings, **named)
        self._record: Any = {"config": {}}
        """The core schema of the nearest model, dataclass or TypedDict."""
        self._field: str | None = None
        self._flags: dict[str | None, type[enum.Flag]] = {}
        """The `Flag` classes met so far, by their "$ref"."""

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        throttle.spend(16)
        if checked := narrowing.checked_by(schema):
            rule, bare = checked
            made = super().generate_inner(bare)
            if "ref" not in schema:
                return narrowing.narrowed(made, rule, self._finished)
            definition = self.resolve_ref_schema(made)
            definition.update(narrowing.narrowed(definition, rule, self._finished))
            return made
        outer = self._record
        self._record = schema if schema["type"] in ("model", "dataclass", "typed-dict") else outer
        try:
            return self._extended(schema, super().generate_inner(schema))
        finally:
            self._record = outer

    def _extended(self, schema: Any, made: JsonSchemaValue) -> JsonSchemaValue:
        # Pydantic's URL classes wrap a schema that this method is never given.
        core = schema["schema"] if schema["type"] == "function-wrap" and schema["schema"]["type"] in _URLS else schema
        pydantic_internals.refuse_unreadable(core)
        if core["type"] == "enum" and issubclass(core["cls"], enum.Flag):
            self._flags[made["$ref"]] = core["cls"]
            target = self.resolve_ref_schema(made)
            if (legend := _flag_legend(core["cls"])) not in target.get("description", ""):
                target["description"] = f"{target.get('description', '')}\n{legend}".lstrip()
        more = self._keywords(core, made)
        if name := _validator(core, made):
            more["validator"] = name
        if more:
            # A model's own validators belong to its definition, and a field's to that one use.
            target = self.resolve_ref_schema(made) if "ref" in schema else (made := made.copy())
            target[EXTENSION] = target.get(EXTENSION, {}) | more
        return made

    def _finished(self, made: JsonSchemaValue) -> JsonSchemaValue:
        """Follows a reference. Inside a definition that is still being built, a reference to it gives `{}`."""
        try:
            return self.resolve_ref_schema(made)
        except (RuntimeError, KeyError):
            return {}

    def fields_schema(self, described: Sequence[tuple[str, bool, Any]]) -> JsonSchemaValue:
        """Each field is put where Pydantic will look for it. A dataclass reads none that has `init=False`."""
        fields = [each for each in described if each[2].get("init", True)]
        paths = aliases.paths({name: field for name, _, field in fields}, self._record.get("config", {}))
        root, outer = aliases.AliasTree(), self._field
        for name, required, field in fields:
            self._field = name
            try:
                made = self.generate_inner(field).copy()
            except PydanticOmit:
                if required:
                    owner = getattr(self._record.get("cls"), "__name__", "the type")
                    problem = f"{owner} hides a required field from its schema; give {name!r} a default"
                    raise ConstraintError(problem) from None
                continue
            finally:
                self._field = outer
            if "title" not in made and self.field_title_should_be_set(field):
                made["title"] = self.get_title_from_name(key if isinstance(key := paths[name][-1], str) else name)
            root.add(paths[name], self.handle_ref_overrides(made), required=required)
        return root.object()

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JsonSchemaValue:
        """The error keeps Pydantic's class, so that a union can still drop the branch."""
        if code := {"callable": "a Callable", "is-subclass": "a class"}.get(schema["type"]):
            problem = pydantic_internals.code_in_place_of_data(code)
        elif schema["type"] == "is-instance":
            problem = pydantic_internals.no_json_form(schema["cls"])
        else:
            problem = f"nothing says what JSON {error_info:.120} takes; annotate it with pydantic.WithJsonSchema"
        raise pydantic.PydanticInvalidForJsonSchema(pydantic_internals.located(self._field, problem))

    def is_subclass_schema(self, schema: Any) -> JsonSchemaValue:
        return self.handle_invalid_for_json_schema(schema, "")

    def enum_schema(self, schema: Any) -> JsonSchemaValue:
        made = super().enum_schema(schema)
        if issubclass(schema["cls"], enum.Flag):
            del made["enum"]
            made |= _flag_keywords(schema["cls"])
        return made

    def chain_schema(self, schema: Any) -> JsonSchemaValue:
        """Adds the rules of a chain's later steps, since Pydantic describes only the first."""
        made = super().chain_schema(schema)
        for step in schema["steps"][1:]:
            rules = narrowing.in_step(step)
            if rules is None or step["schema"].get("strip_whitespace"):
                name = _validator(step, {}) if rules is None else "strip_whitespace"
                made = made | {EXTENSION: {"validator": name or step["type"]} | made.get(EXTENSION, {})}
            for rule in rules or ():
                made = narrowing.narrowed(made, rule, self._finished)
        return made

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        config = self._record.get("config", {})
        inherited = {name: config[f"str_{name}"] for name in ("min_length", "max_length") if config.get(f"str_{name}")}
        made = super().str_schema(inherited | schema)
        return narrowing.narrowed(made, narrowing.ASCII, self._finished) if schema.get("ascii_only") else made

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        number = {"type": "number"} | narrowing.number_keywords(schema)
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
            day = f"{formats.DATE}T" if kind == "datetime" else ""
            offset = _OFFSETS.get(core.get("tz_constraint"), formats.OFFSET)
            return {"format": "", "pattern": f"^{day}{formats.LOCAL_TIME}{offset}$"}
        if (kind, written) == ("timedelta", "duration"):
            return {"format": "", "pattern": _DURATION}
        if kind == "uuid" and core.get("version"):
            return {"format": "uuid", "pattern": f"^.{{14}}{core['version']}.{{4}}[89abAB]"}
        if isinstance(core.get("pattern"), re.Pattern):
            return {"pattern": narrowing.with_flags(core["pattern"])}
        if kind in _URLS and (schemes := core.get("allowed_schemes")):
            host = "[A-Za-z0-9[]" if {"http", "https"} & set(schemes) else ""
            return {"pattern": f"^({'|'.join(map(re.escape, schemes))})://{host}"}
        if "keys_schema" in core and made.get("type") == "object":
            return self._keys(self.generate_inner(core["keys_schema"]))
        return {}

    def _keys(self, key: JsonSchemaValue) -> JsonSchemaValue:
        """The keywords for a dict's keys. In JSON they are strings, whatever type Python gives them."""
        if flag := self._flags.get(key.get("$ref")):  # Pydantic reads no combination from a key.
            return {"propertyNames": {"enum": [str(member.value) for member in flag.__members__.values()]}}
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
    if function := pydantic_internals.function_of(core):
        name = getattr(getattr(function, "func", function), "__name__", "validator")
        return None if name in _HARMLESS else name
    if kind in _ONLY_PYDANTIC_KNOWS:
        return str(kind)
    if kind in ("date", "time", "datetime", "timedelta"):
        fixed_offset = "tz_constraint" if isinstance(core.get("tz_constraint"), int) else None
        return next((name for name in (*narrowing.BOUNDS, "now_op") if name in core), fixed_offset)
    if kind == "decimal" and core.get("max_digits") and core.get("decimal_places") in (None, core["max_digits"]):
        return "max_digits"
    if core.get("strip_whitespace") and core.keys() & {"min_length", "pattern"}:
        return "strip_whitespace"
    keys = core.get("keys_schema", {})
    if not all(isinstance(key, str | enum.IntEnum) for key in keys.get("members") or keys.get("expected", ())):
        return "keys"
    if kind == "bytes" and "max_length" in core:
        return "max_length"  # Pydantic counts bytes, where a schema counts characters.
    if _LOOSE_FORMATS.fullmatch(str(made.get("format"))) and kind not in ("model-field", "default"):
        return str(made["format"])
    settings = core | core.get("config", {})
    return next((name for name in _RISKY_SETTINGS if settings.get(name) not in (None, False, "utf8")), None)


def _flag_keywords(cls: type[enum.Flag]) -> JsonSchemaValue:
    """Keywords that allow any combination of a `Flag`'s members. Pydantic's own "enum" lists only the members."""
    values = {member.value for member in cls.__members__.values() if member.value > 0}
    every = functools.reduce(operator.or_, values, 0)
    step = every & -every or 1
    span = {"type": "integer", "minimum": 0, "maximum": every} | ({"multipleOf": step} if step > 1 else {})
    if all(1 << bit in values for bit in range(step.bit_length() - 1, every.bit_length())):
        return span
    combinations = {0}
    for value in values:
        throttle.spend(len(combinations) // 16)
        combinations |= {each | value for each in combinations}
        if len(combinations) > limits.FLAG_COMBINATIONS:
            return span | {EXTENSION: {"validator": cls.__name__}}
    return span | {EXTENSION: {"enum": sorted(combinations)}}


def _flag_legend(cls: type[enum.Flag]) -> str:
    members = {name: member.value for name, member in cls.__members__.items() if member.value > 0}
    if len(members) > limits.SPELT_FLAGS:
        listed = ", ".join(f"{name} = {value}" for name, value in members.items())
        return f"The sum of the flags that apply, or 0 for none: {listed}"
    names: dict[int, str] = {}
    for count in range(len(members) + 1):
        for chosen in itertools.combinations(members, count):
            value = functools.reduce(operator.or_, (members[name] for name in chosen), 0)
            names.setdefault(value, " and ".join(chosen) or "none")
    return ", ".join(f"{name} = {value}" for value, name in sorted(names.items()))
