"""Other ways to declare named fields, restated as the `TypedDict` that Pydantic reads on every version of Python.
msgspec is optional, so it is imported only once the program has imported it."""

import base64
import datetime
import enum
import inspect
import re
import sys
import types
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import PurePath
from typing import Annotated, Any, Generic, Literal, NoReturn, NotRequired, Union, get_args, get_origin

import pydantic
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import to_jsonable_python
from typing_extensions import TypeAliasType, TypedDict

_SHOWN = (str, int, float, type(None), list, tuple, dict, enum.Enum, Decimal, PurePath, uuid.UUID, datetime.date)
"""The kinds of default that are plain data. Writing another kind, such as an iterator, could use it up."""
BUILDS_ONLY = "build_struct"
"""The name of the validator that makes a `Struct` with no checks of its own."""
_BASE64 = r"^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
_META_RULES = ("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length")
_META_NOTES = ("title", "description", "examples")


@dataclass(frozen=True, eq=False)
class _FieldKeywords:
    """Keywords to add to a field's JSON Schema. Where the field gives the same keyword, its own value wins."""

    keywords: JsonSchemaValue

    def __get_pydantic_json_schema__(self, schema: Any, handler: pydantic.GetJsonSchemaHandler) -> JsonSchemaValue:
        return self.keywords | handler(schema)


def field(kind: Any, *, required: bool, default: object, description: str | None = None) -> Any:
    """The annotation of one field. `default` is only shown to the model: whoever takes the record fills it in."""
    keywords: JsonSchemaValue = {"description": description} if description else {}
    if not required and isinstance(default, _SHOWN) and type(default).__module__ != "msgspec":
        with suppress(ValueError):
            keywords["default"] = to_jsonable_python(default)
    noted = Annotated[kind, _FieldKeywords(keywords)] if keywords else kind
    return noted if required else NotRequired[noted]


def record(name: str, fields: Mapping[str, Any], *, doc: str | None = None, **settings: Any) -> Any:
    """Makes a `TypedDict`. `settings` are its own: `closed` or `extra_items`."""
    make: Any = TypedDict
    made = make(name, dict(fields), **settings)
    made.__doc__ = doc
    return made


def backported(original: Any) -> Any:
    """A `typing.TypedDict` as one from typing_extensions. Before Python 3.12, Pydantic takes only those."""
    generic: Any = Generic
    parameters = getattr(original, "__parameters__", ())
    made = types.new_class(original.__name__, (TypedDict, generic[parameters]) if parameters else (TypedDict,))
    for name, value in vars(original).items():
        if name not in ("__dict__", "__weakref__", "__orig_bases__"):
            setattr(made, name, value)
    return made


def is_struct(kind: object) -> bool:
    origin = get_origin(kind) or kind
    return "msgspec" in sys.modules and isinstance(origin, type) and issubclass(origin, sys.modules["msgspec"].Struct)


def from_struct(kind: Any) -> Any:
    """A type that reads the JSON that msgspec would, and gives the `Struct`."""
    import msgspec

    cls = get_origin(kind) or kind
    config, fields = cls.__struct_config__, msgspec.structs.fields(kind)
    tag = {} if config.tag_field is None else {config.tag_field: Literal[config.tag]}
    doc = cls.__doc__ and inspect.cleandoc(cls.__doc__)

    def build_struct(read: Any) -> Any:
        if config.array_like:
            read = dict(zip([each.encode_name for each in fields], read[len(tag) :], strict=True))
        return cls(**{each.name: read[each.encode_name] for each in fields if each.encode_name in read})

    if hasattr(cls, "__post_init__"):
        build_struct.__name__ = "post_init"
    if config.array_like:
        row: Any = tuple
        alias: Any = TypeAliasType
        items = [Annotated[_always_set(each.type), pydantic.Field(title=each.name)] for each in fields]
        # Only a type with a name can refer to itself.
        form = alias(cls.__name__, Annotated[row[*tag.values(), *items], pydantic.Field(description=doc)])
    else:
        named = {
            each.encode_name: field(_always_set(each.type), required=each.required, default=each.default)
            for each in fields
        }
        form = record(cls.__name__, tag | named, doc=doc, closed=config.forbid_unknown_fields or None)
    return Annotated[form, pydantic.AfterValidator(build_struct)]


def base64_bytes(kind: Callable[[bytes], object]) -> Any:
    """In a `Struct`, bytes are written in base64."""

    def build_struct(text: str) -> object:
        return kind(base64.b64decode(text))

    encoded = pydantic.WithJsonSchema({"type": "string", "pattern": _BASE64, "contentEncoding": "base64"})
    return Annotated[str, encoded, pydantic.AfterValidator(build_struct)]


def from_meta(annotation: Any) -> list[Any]:
    """Restates a `msgspec.Meta`, which Pydantic would ignore, in Pydantic's terms. Other annotations are unchanged."""
    if "msgspec" not in sys.modules or not isinstance(annotation, sys.modules["msgspec"].Meta):
        return [annotation]
    given = {name: value for name in _META_RULES + _META_NOTES if (value := getattr(annotation, name)) is not None}
    if annotation.pattern is not None:
        given["pattern"] = re.compile(annotation.pattern)  # Once compiled, it is read as Python reads it.
    field = pydantic.Field(**given, json_schema_extra=annotation.extra_json_schema)
    if annotation.tz is None:
        return [field]
    zone = {"tz_constraint": "aware" if annotation.tz else "naive"}
    return [pydantic.GetPydanticSchema(lambda kind, handler: handler(kind) | zone), field]  # type: ignore[operator]


def _always_set(kind: Any) -> Any:
    """Takes `UnsetType` out of a union. A field is unset by leaving its key out, so that is no value to write."""
    unset = sys.modules["msgspec"].UnsetType
    if unset not in get_args(kind):
        return kind
    return Union[tuple(each for each in get_args(kind) if each is not unset) or (NoReturn,)]  # noqa: UP007
