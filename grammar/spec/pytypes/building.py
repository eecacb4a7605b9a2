"""From a type to a Pydantic adapter, for more types than Pydantic takes by itself.

Pydantic has no public hook that reaches a type nested in someone else's dataclass, so its builder is extended.
"""

import dataclasses
import sys
import typing
import warnings
from typing import Any, get_args, get_origin

import pydantic
from pydantic._internal._config import ConfigWrapper
from pydantic._internal._generate_schema import GenerateSchema
from pydantic_core import CoreSchema

from maskloop.errors import ConstraintError
from maskloop.grammar.spec.pytypes import records, refusals, structs
from maskloop.process import throttle


def adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    """Raises `ConstraintError`, or whatever Pydantic or the type's own hooks do."""
    try:
        made = kind if isinstance(kind, pydantic.TypeAdapter) else pydantic.TypeAdapter(_readable(kind))
        made.rebuild()
    except pydantic.PydanticSchemaGenerationError as error:
        raise ConstraintError(error.message) from None
    except NameError as error:
        raise ConstraintError(refusals.undefined(error.name)) from None
    refusals.refuse_unsafe(made.core_schema)
    return made


def _readable(kind: Any) -> Any:
    """A model has built its own schema already."""
    if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
        return kind
    builder = _Builder()
    return _Built(builder.clean_schema(builder.generate_schema(kind)))


@dataclasses.dataclass(eq=False, repr=False)
class _Built:
    schema: CoreSchema

    def __get_pydantic_core_schema__(self, *_: object) -> CoreSchema:
        return self.schema


# Pydantic warns a subclass that its base may change in any minor version, so pyproject.toml pins that version.
with warnings.catch_warnings(action="ignore"):

    class _Base(GenerateSchema):
        def __init_subclass__(cls) -> None:
            pass


class _Builder(_Base):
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
        if dataclasses.is_dataclass(type(obj)) or structs.is_struct(type(obj)):
            raise ConstraintError(f"a {type(obj).__name__} object is not a type; pass its class")
        if structs.is_struct(obj):
            if obj not in self._restated:
                self._restated[obj] = structs.restated(obj)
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
        return structs.binary(obj) if self._open_structs and (obj is bytes or obj is bytearray) else obj

    def _apply_annotations(self, source_type: Any, annotations: list[Any], *more: Any, **named: Any) -> CoreSchema:
        known = [each for annotation in annotations for each in structs.translated(annotation)]
        return super()._apply_annotations(self._as_written(source_type), known, *more, **named)

    def _call_schema(self, function: Any) -> Any:
        return self._unknown_type_schema(function)

    def _unknown_type_schema(self, obj: Any) -> CoreSchema:
        """The error keeps Pydantic's class, which annotations such as `PlainValidator` catch."""
        problem = refusals.located(self.field_name_stack.get(), refusals.no_json_form(obj))
        raise pydantic.PydanticSchemaGenerationError(problem)
