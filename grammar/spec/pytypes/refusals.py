"""Types that no answer can have, or whose validation would run code that the model chose. Each says what to use."""

import enum
import inspect
from typing import Any, get_origin

from maskloop.errors import ConstraintError
from maskloop.grammar.spec.pytypes import core, structs

_RECORDS = "a dataclass, a TypedDict, a Pydantic model or a msgspec Struct"


def located(field: str | None, problem: str) -> str:
    return f"in the field {field!r}, {problem}" if field else problem


def no_json_form(kind: object) -> str:
    """Why `kind` is no use as a type."""
    named = get_origin(kind) or kind
    if isinstance(named, type):
        return (
            f"{named.__name__} can't be read from JSON; use {_RECORDS}, or plain types such as str and list. "
            "A tool's parameter that is not for the model can be bound with functools.partial"
        )
    if inspect.isroutine(kind) or (callable(kind) and not type(kind).__module__.startswith("typing")):
        return _function(kind)
    return f"{kind!r:.80} is not a constraint, a JSON Schema, or a type that Pydantic can describe"


def only_an_instance(cls: type) -> str:
    """Why a class that was let into a model by `arbitrary_types_allowed` is no use."""
    if structs.is_struct(cls):
        return f"a Pydantic model can't read the Struct {cls.__name__} from JSON; use a dataclass or a Struct around it"
    return no_json_form(cls)


def undefined(name: str | None) -> str:
    return (
        f"an annotation names {name!r}, which is not defined where it can be looked up; "
        "define or import it at the top of its module, outside any TYPE_CHECKING block"
    )


def code_in_place_of_data(what: str) -> str:
    return f"{what} is code, which a model must not choose; use a Literal or an Enum of names, and look the name up"


def refuse_unsafe(schema: object) -> None:
    """All of the schema is searched, since a field that hides from its JSON Schema is still validated."""
    for part, field in core.walk(schema):
        if part["type"] == "call" and not _is_named_tuple(part["function"]):
            raise ConstraintError(located(field, _function(part["function"])))
        function = core.function_of(part)
        if _is_pydantics(function) and function.__name__ == "import_string":
            raise ConstraintError(located(field, code_in_place_of_data("what an ImportString imports")))


def refuse_unreadable(part: dict[str, Any]) -> None:
    """Pydantic describes these, but can't read them back from JSON, so no answer could pass."""
    for value in part.get("expected", ()):
        if isinstance(value, enum.Enum) and not isinstance(value, str | int):
            raise ConstraintError(f"Pydantic can't read Literal[{value}] from JSON; make it a StrEnum or an IntEnum")
    for member in part.get("members", ()):
        if not isinstance(member.value, str | int | float | list | dict | None):
            raise ConstraintError(f"Pydantic can't read {member!r} from JSON; give the enum plain values")


def _function(function: object) -> str:
    name = getattr(function, "__name__", None) or repr(function)
    return (
        f"{name:.80} is a function, not a type, and is never run on what a model writes; "
        f"to get its arguments, offer it in tools=[...], or else describe the answer with {_RECORDS}"
    )


def _is_named_tuple(function: object) -> bool:
    """Pydantic 2.13 builds one by a call."""
    return isinstance(function, type) and issubclass(function, tuple)


def _is_pydantics(function: object) -> bool:
    return inspect.isfunction(function) and function.__module__.startswith("pydantic.")
