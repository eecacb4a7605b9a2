"""From a type to a Pydantic adapter, for more types than Pydantic takes by itself. A type that is no use is refused.

Pydantic has no public hook that reaches a type nested in someone else's dataclass, so its builder is extended. Every
other use of Pydantic's private names is here too: check this module when pyproject.toml admits a new minor version.
"""

import dataclasses
import enum
import inspect
import sys
import typing
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, get_args, get_origin

import pydantic
from pydantic._internal._config import ConfigWrapper
from pydantic._internal._generate_schema import GenerateSchema
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import CoreSchema, SchemaValidator

from maskloop.errors import ConstraintError
from maskloop.grammar.spec.pytypes import records
from maskloop.process import throttle

HARMLESS_VALIDATORS = frozenset({"path_validator", "SecretStr", "SecretBytes", "forbid_inf_nan_check"})
"""The names of Pydantic's functions that only wrap a value, or that check what JSON can't break."""
NOT_SCHEMAS = ("default", "expected", "members", "metadata", "serialization", "custom_error_context")
"""The keys of a core schema that hold the caller's own values, or that play no part in validation."""
_RECORDS = "a dataclass, a TypedDict, a Pydantic model or a msgspec Struct"


def adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    """Raises `ConstraintError`, or whatever Pydantic or the type's own hooks do."""
    try:
        is_model = isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)
        if not (is_model or isinstance(kind, pydantic.TypeAdapter)):  # Those have built their own schemas already.
            builder = _SchemaBuilder()
            schema = builder.clean_schema(builder.generate_schema(kind))
            kind = pydantic.GetPydanticSchema(lambda *_: schema)
        made = kind if isinstance(kind, pydantic.TypeAdapter) else pydantic.TypeAdapter(kind)
        made.rebuild()
    except pydantic.PydanticSchemaGenerationError as error:
        raise ConstraintError(error.message) from None
    except NameError as error:
        raise ConstraintError(undefined(error.name)) from None
    _refuse_unsafe(made.core_schema)
    return made


# Pydantic warns a subclass that its base may change in any minor version, so pyproject.toml pins that version.
with warnings.catch_warnings(action="ignore"):

    class _Subclassable(GenerateSchema):
        def __init_subclass__(cls) -> None:
            pass


class _SchemaBuilder(_Subclassable):
    def __init__(self) -> None:
        super().__init__(ConfigWrapper(None))
        # Pydantic knows a recursive type by its identity, so each is restated only once.
        self._restated: dict[object, Any] = {}
        self._open_structs = 0

    def generate_schema(self, obj: Any) -> CoreSchema:
        throttle.spend(16)
        if isinstance(obj, type) and any(base.__module__ == "pydantic.v1.main" for base in obj.__mro__):
            raise ConstraintError(f"{obj.__name__} is a Pydantic 1 model; derive it from pydantic.BaseModel")
        return super().generate_schema(self._as_written(obj))

    def match_type(self, obj: Any, *more: Any) -> CoreSchema:
        origin = get_origin(obj) or obj
        if dataclasses.is_dataclass(type(obj)) or records.is_struct(type(obj)):
            raise ConstraintError(f"a {type(obj).__name__} object is not a type; pass its class")
        if records.is_struct(obj):
            if obj not in self._restated:
                self._restated[obj] = records.from_struct(obj)
            self._open_structs += 1
            try:
                return self.generate_schema(self._restated[obj])
            finally:
                self._open_structs -= 1
        if sys.version_info < (3, 12) and typing.is_typeddict(origin):
            if origin not in self._restated:
                self._restated[origin] = records.backported(origin)
            return self.generate_schema(self._restated[origin][get_args(obj)] if get_args(obj) else self._restated[obj])
        return super().match_type(obj, *more)

    def _as_written(self, obj: Any) -> Any:
        return records.base64_bytes(obj) if self._open_structs and (obj is bytes or obj is bytearray) else obj

    def _apply_annotations(self, source_type: Any, annotations: list[Any], *more: Any, **named: Any) -> CoreSchema:
        known = [each for annotation in annotations for each in records.from_meta(annotation)]
        return super()._apply_annotations(self._as_written(source_type), known, *more, **named)

    def _call_schema(self, function: Any) -> Any:
        return self._unknown_type_schema(function)

    def _unknown_type_schema(self, obj: Any) -> CoreSchema:
        """The error keeps Pydantic's class, which annotations such as `PlainValidator` catch."""
        raise pydantic.PydanticSchemaGenerationError(located(self.field_name_stack.get(), no_json_form(obj)))


def walk(root: object) -> Iterator[tuple[dict[str, Any], str | None]]:
    """Yields each core schema inside `root`, with the name of the nearest field around it."""
    pending: list[tuple[Any, str | None]] = [(root, None)]
    seen: set[int] = set()
    while pending:
        part, field = pending.pop()
        if type(part) not in (dict, list, tuple) or id(part) in seen:
            continue
        seen.add(id(part))
        throttle.spend(2)
        if not isinstance(part, dict):
            pending += ((each, field) for each in part)
        elif isinstance(part.get("type"), str):
            yield part, field
            pending += ((each, part.get("name", field)) for key, each in part.items() if key not in NOT_SCHEMAS)
        else:
            pending += ((each, key if _is_field(each) else field) for key, each in part.items())


def _is_field(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in ("model-field", "typed-dict-field", "dataclass-field")


def function_of(schema: dict[str, Any]) -> Any:
    """The function of a validator's schema, or else None."""
    return schema["function"]["function"] if schema["type"].startswith("function-") else None


def own_check_arguments(schema: dict[str, Any]) -> Mapping[str, Any]:
    """What Pydantic bound to its own function, such as `{"ge": 1}`, if this core schema checks a rule that way."""
    function = function_of(schema)
    is_own = isinstance(function, partial) and getattr(function.func, "__module__", "").startswith("pydantic.")
    return function.keywords if is_own else {}


def is_own_string_check(step: dict[str, Any]) -> bool:
    """Whether a later step of a chain is one that Pydantic added, to check a string's settings."""
    return getattr(function_of(step), "__module__", "").startswith("pydantic._internal._known")


def without_keywords(schema: dict[str, Any], keywords: Collection[str | None]) -> dict[str, Any]:
    """A copy of a core schema for which Pydantic doesn't add these keywords to the JSON Schema."""
    metadata = schema.get("metadata", {})
    kept = {key: value for key, value in metadata.get("pydantic_js_updates", {}).items() if key not in keywords}
    return schema | {"metadata": metadata | {"pydantic_js_updates": kept}}


def changed_validator(made: pydantic.TypeAdapter[Any], change: Callable[[Any], Any]) -> SchemaValidator:
    """A validator with the adapter's settings, for the core schema that `change` makes of the adapter's."""
    # Only its pickled form shows a validator's settings. A plugin of Pydantic's wraps the validator.
    # From Pydantic 2.13, those settings also stop a model's own validator being used in place of its changed schema.
    own: Any = getattr(made.validator, "_schema_validator", made.validator)
    schema, *settings = own.__reduce__()[1]
    return SchemaValidator(change(schema), *settings)


def generic_parts(kind: object) -> tuple[Any, ...]:
    """`(Box, int)` for the class that Pydantic makes for `Box[int]`. It is empty for any other type."""
    generic = getattr(kind, "__pydantic_generic_metadata__", {})
    return (generic["origin"], *generic["args"]) if generic.get("origin") else ()


class FieldsGenerator(GenerateJsonSchema):
    """Gives a public name, `fields_schema`, to the private method by which Pydantic describes a record's fields."""

    def fields_schema(self, described: Sequence[tuple[str, bool, Any]]) -> JsonSchemaValue:
        return super()._named_required_fields_schema(described)

    def _named_required_fields_schema(self, named_required_fields: Sequence[tuple[str, bool, Any]]) -> JsonSchemaValue:
        return self.fields_schema(named_required_fields)


def located(field: str | None, problem: str) -> str:
    return f"in the field {field!r}, {problem}" if field else problem


def no_json_form(kind: object) -> str:
    """Explains why `kind` can't be the type of an answer. `arbitrary_types_allowed` may let any class into a model."""
    if isinstance(kind, type) and records.is_struct(kind):
        name = kind.__name__
        return f"a Pydantic model can't read the Struct {name} from JSON; use a dataclass or a Struct around it"
    named = get_origin(kind) or kind
    if isinstance(named, type):
        return (
            f"{named.__name__} can't be read from JSON; use {_RECORDS}, or plain types such as str and list. "
            "A tool's parameter that is not for the model can be bound with functools.partial"
        )
    if inspect.isroutine(kind) or (callable(kind) and not type(kind).__module__.startswith("typing")):
        return _function_as_type(kind)
    return f"{kind!r:.80} is not a constraint, a JSON Schema, or a type that Pydantic can describe"


def undefined(name: str | None) -> str:
    return (
        f"an annotation names {name!r}, which is not defined where it can be looked up; "
        "define or import it at the top of its module, outside any TYPE_CHECKING block"
    )


def code_in_place_of_data(what: str) -> str:
    return f"{what} is code, which a model must not choose; use a Literal or an Enum of names, and look the name up"


def _refuse_unsafe(schema: object) -> None:
    """Refuses a type that would run code of the model's choice. Fields hidden from the JSON Schema count too."""
    for part, field in walk(schema):
        # Pydantic 2.13 builds a named tuple by a call, and that call is safe.
        if part["type"] == "call" and not (isinstance(part["function"], type) and issubclass(part["function"], tuple)):
            raise ConstraintError(located(field, _function_as_type(part["function"])))
        function = function_of(part)
        is_pydantics = inspect.isfunction(function) and function.__module__.startswith("pydantic.")
        if is_pydantics and function.__name__ == "import_string":
            raise ConstraintError(located(field, code_in_place_of_data("what an ImportString imports")))


def refuse_unreadable(part: dict[str, Any]) -> None:
    """Refuses enums and literals that Pydantic describes but can't read from JSON, since no answer could pass."""
    for value in part.get("expected", ()):
        if isinstance(value, enum.Enum) and not isinstance(value, str | int):
            raise ConstraintError(f"Pydantic can't read Literal[{value}] from JSON; make it a StrEnum or an IntEnum")
    for member in part.get("members", ()):
        if not isinstance(member.value, str | int | float | list | dict | None):
            raise ConstraintError(f"Pydantic can't read {member!r} from JSON; give the enum plain values")


def _function_as_type(function: object) -> str:
    name = getattr(function, "__name__", None) or repr(function)
    return (
        f"{name:.80} is a function, not a type, and is never run on what a model writes; "
        f"to get its arguments, offer it in tools=[...], or else describe the answer with {_RECORDS}"
    )
