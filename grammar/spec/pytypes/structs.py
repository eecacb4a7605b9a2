"""msgspec's types in Pydantic's terms, so that they get the same masks and can be mixed with other types.

msgspec is optional. A program that passes one of its types has imported it, so it is never imported before that.
"""

import base64
import inspect
import re
import sys
from collections.abc import Callable
from typing import Annotated, Any, Literal, NoReturn, Union, get_args, get_origin

import pydantic
from typing_extensions import TypeAliasType

from maskloop.grammar.spec.pytypes import records

BUILDS_ONLY = "build_struct"
"""The name of the validator that makes a `Struct` with no checks of its own."""

_BASE64 = r"^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
_FIELD_SETTINGS = (
    "gt",
    "ge",
    "lt",
    "le",
    "multiple_of",
    "min_length",
    "max_length",
    "title",
    "description",
    "examples",
)


def is_struct(kind: object) -> bool:
    """With or without type arguments."""
    origin = get_origin(kind) or kind
    return "msgspec" in sys.modules and isinstance(origin, type) and issubclass(origin, sys.modules["msgspec"].Struct)


def restated(kind: Any) -> Any:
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
            each.encode_name: records.field(_always_set(each.type), required=each.required, default=each.default)
            for each in fields
        }
        form = records.record(cls.__name__, tag | named, doc=doc, closed=config.forbid_unknown_fields or None)
    return Annotated[form, pydantic.AfterValidator(build_struct)]


def binary(kind: Callable[[bytes], object]) -> Any:
    """In a `Struct`, bytes are written in base64."""

    def build_struct(text: str) -> object:
        return kind(base64.b64decode(text))

    encoded = pydantic.WithJsonSchema({"type": "string", "pattern": _BASE64, "contentEncoding": "base64"})
    return Annotated[str, encoded, pydantic.AfterValidator(build_struct)]


def translated(annotation: Any) -> list[Any]:
    """A `msgspec.Meta`, which Pydantic would ignore, as Pydantic's own annotations. Any other stays as it is."""
    if "msgspec" not in sys.modules or not isinstance(annotation, sys.modules["msgspec"].Meta):
        return [annotation]
    given = {name: value for name in _FIELD_SETTINGS if (value := getattr(annotation, name)) is not None}
    if annotation.pattern is not None:
        given["pattern"] = re.compile(annotation.pattern)  # Once compiled, it is read as Python reads it.
    field = pydantic.Field(**given, json_schema_extra=annotation.extra_json_schema)
    if annotation.tz is None:
        return [field]
    zone = {"tz_constraint": "aware" if annotation.tz else "naive"}
    return [pydantic.GetPydanticSchema(lambda kind, handler: handler(kind) | zone), field]  # type: ignore[operator]


def _always_set(kind: Any) -> Any:
    """A field is unset by leaving its key out, so `UnsetType` is no value to write."""
    unset = sys.modules["msgspec"].UnsetType
    if unset not in get_args(kind):
        return kind
    return Union[tuple(each for each in get_args(kind) if each is not unset) or (NoReturn,)]  # noqa: UP007
