"""Reading Pydantic's core schemas."""

from collections.abc import Iterator
from typing import Any

from maskloop.process import throttle

NOT_SCHEMAS = ("default", "expected", "members", "metadata", "serialization", "custom_error_context")
"""The keys of a core schema that hold the caller's own values, or that play no part in validation."""


def walk(root: object) -> Iterator[tuple[dict[str, Any], str | None]]:
    """Each schema in it, with the name of the nearest field around it."""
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
            pending += ((each, key if is_field(each) else field) for key, each in part.items())


def is_field(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in ("model-field", "typed-dict-field", "dataclass-field")


def function_of(schema: dict[str, Any]) -> Any:
    """The function of a validator's schema, or else None."""
    return schema["function"]["function"] if schema["type"].startswith("function-") else None
