"""Other ways to declare named fields, restated as the `TypedDict` that Pydantic reads on every version of Python."""

import datetime
import enum
import types
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import PurePath
from typing import Annotated, Any, Generic, NotRequired

import pydantic
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import to_jsonable_python
from typing_extensions import TypedDict

_SHOWN = (str, int, float, type(None), list, tuple, dict, enum.Enum, Decimal, PurePath, uuid.UUID, datetime.date)
"""The kinds of default that are plain data. Writing another kind, such as an iterator, could use it up."""


@dataclass(frozen=True, eq=False)
class _Notes:
    """Keywords for a field's JSON Schema. Those that the field gives itself come first."""

    keywords: JsonSchemaValue

    def __get_pydantic_json_schema__(self, schema: Any, handler: pydantic.GetJsonSchemaHandler) -> JsonSchemaValue:
        return self.keywords | handler(schema)


def field(kind: Any, *, required: bool, default: object, description: str | None = None) -> Any:
    """The `default` is only shown to the model. Whoever takes the record fills it in."""
    keywords: JsonSchemaValue = {"description": description} if description else {}
    if not required and isinstance(default, _SHOWN) and type(default).__module__ != "msgspec":
        with suppress(ValueError):
            keywords["default"] = to_jsonable_python(default)
    noted = Annotated[kind, _Notes(keywords)] if keywords else kind
    return noted if required else NotRequired[noted]


def record(name: str, fields: Mapping[str, Any], *, doc: str | None = None, **settings: Any) -> Any:
    """`settings` are `TypedDict`'s own: `closed` or `extra_items`."""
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
