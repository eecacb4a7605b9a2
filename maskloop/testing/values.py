"""A scripted value as the JSON that a model would have written for it."""

import dataclasses
import json
import sys
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, RootModel
from pydantic_core import PydanticSerializationError, to_jsonable_python

from maskloop.errors import AnswerError, ConstraintError
from maskloop.grammar.spec.constraint import resolve
from maskloop.grammar.spec.pytypes import aliases, pydantic_internals, records

Places = dict[type, dict[str, aliases.Path]]
"""For each class, where Pydantic reads each of its fields."""


def as_json(answer: object) -> str:
    """A model's instance must come back the same, or the program would get what nobody scripted."""
    text = json.dumps(plain(answer), ensure_ascii=False)
    if isinstance(answer, BaseModel):
        try:
            survives = resolve(type(answer)).value(text).model_dump() == answer.model_dump()
        except AnswerError:
            survives = False
        except ConstraintError:
            return text  # The request will be refused, as a real one would be.
        if not survives:
            raise AssertionError(
                f"the scripted answer {answer!r:.80} doesn't survive JSON; give the dict that a model would"
            )
    return text


def plain(value: object) -> Any:
    try:
        dumped = to_jsonable_python(value, by_alias=False, round_trip=True, fallback=_of_struct)
    except PydanticSerializationError as error:
        raise AssertionError(f"the scripted answer {value!r:.80} can't be written as JSON: {error}") from None
    return _as_read(value, dumped, {})


def _of_struct(value: object) -> Any:
    if not records.is_struct(type(value)):
        raise PydanticSerializationError(f"JSON can't hold a {type(value).__name__}")
    return sys.modules["msgspec"].to_builtins(value, enc_hook=plain, str_keys=True)


def _as_read(value: Any, dumped: Any, places: Places) -> Any:
    """`dumped` has the fields of `value` by name. Each is moved to its validation alias, which no dump follows."""
    if isinstance(value, RootModel):
        return _as_read(value.root, dumped, places)
    if isinstance(dumped, list) and isinstance(value, list | tuple | set | frozenset) and len(value) == len(dumped):
        return [_as_read(item, each, places) for item, each in zip(value, dumped, strict=True)]
    if isinstance(dumped, dict) and isinstance(value, Mapping) and len(value) == len(dumped):
        return {key: _as_read(item, dumped[key], places) for item, key in zip(value.values(), dumped, strict=True)}
    if not isinstance(dumped, dict) or not (isinstance(value, BaseModel) or dataclasses.is_dataclass(value)):
        return dumped
    if type(value) not in places:
        places |= _places(type(value))
    paths = places.get(type(value), {})
    return _assembled(
        [
            (paths.get(name, (name,)), _as_read(getattr(value, name, None), each, places))
            for name, each in dumped.items()
        ]
    )


def _places(cls: type) -> Places:
    """Of the classes inside it too, since a plain dataclass takes its aliases from the model around it."""
    found: Places = {cls: {}}
    try:
        schema = pydantic_internals.adapter(cls).core_schema
    except ConstraintError:
        return found
    for part, _ in pydantic_internals.walk(schema):
        if part["type"] in ("model", "dataclass") and not part.get("root_model"):
            inner = part["schema"]
            while "fields" not in inner:  # Validators may come between a class and its fields.
                inner = inner["schema"]
            fields = inner["fields"]
            named = fields if isinstance(fields, dict) else {each["name"]: each for each in fields}
            found[part["cls"]] = aliases.paths(named, part.get("config", {}))
    return found


def _assembled(members: list[tuple[aliases.Path, Any]]) -> Any:
    """The JSON that has each value at its path. A value that is given whole already holds those inside it."""
    inside: dict[Any, list[tuple[aliases.Path, Any]]] = {}
    for path, value in members:
        if not path:
            return value
        inside.setdefault(path[0], []).append((path[1:], value))
    made = {step: _assembled(each) for step, each in inside.items()}
    if not any(isinstance(step, int) for step in made):
        return made
    return [made.get(index) for index in aliases.indices(made)]
