"""The names of tools that are given as classes or functions."""

import re
from collections.abc import Sequence
from itertools import count
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from maskloop.errors import ArgumentError
from maskloop.grammar.spec.pytypes import functions

_LONGEST = 120
"""A name may have 128 characters, and may need a number after it."""


def name(tool: Any) -> str | None:
    """None unless it is a class or a function. A generic's arguments follow its name: `Box[int]` is `Box_int`."""
    if functions.is_function(tool):
        return functions.name(tool)
    if get_origin(tool) is Annotated:
        return name(get_args(tool)[0])
    if not isinstance(get_origin(tool) or tool, type) or get_origin(tool) in (Union, UnionType):
        return None
    return "_".join(re.findall(r"\w+", _spelt(tool)))[:_LONGEST] if _is_generic(tool) else str(tool.__name__)


def names(tools: Sequence[Any]) -> list[str | None]:
    """As `name`, but a generic's name is numbered if another tool has it. Raises `ArgumentError`."""
    found = [name(tool) for tool in tools]
    if "<lambda>" in found:
        index = found.index("<lambda>")
        raise ArgumentError(f'tool {index} is a lambda, which has no name; offer {{"name": ..., "parameters": it}}')
    owners: dict[str | None, object] = {
        own: tool for own, tool in zip(found, tools, strict=True) if not _is_generic(tool)
    }
    for index, (own, tool) in enumerate(zip(found, tools, strict=True)):
        if own and _is_generic(tool):
            candidates = (own if number == 1 else f"{own}_{number}" for number in count(1))
            found[index] = next(each for each in candidates if owners.setdefault(each, tool) == tool)
    return found


def _is_generic(tool: Any) -> bool:
    """Pydantic makes a class for each set of arguments, with those in its name."""
    return get_origin(tool) is not None or (isinstance(tool, type) and "[" in tool.__name__)


def _spelt(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _spelt(arguments[0])
    if origin in (Union, UnionType, Literal):
        return " or ".join(map(_spelt, arguments))
    if origin is not None:
        return " ".join(map(_spelt, (origin, *arguments)))
    generic = getattr(kind, "__pydantic_generic_metadata__", {})
    if generic.get("origin"):
        return " ".join(map(_spelt, (generic["origin"], *generic["args"])))
    return "None" if kind is type(None) else str(getattr(kind, "__name__", kind))
