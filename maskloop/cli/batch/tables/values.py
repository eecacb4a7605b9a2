"""What a cell holds: a JSON value whose numbers keep the digits that they were written with."""

import json
from dataclasses import dataclass
from typing import Any

Value = Any
"""None, a bool, a str, a `Number`, or a list or a dict of values."""


@dataclass(frozen=True)
class Number:
    text: str


EXACT: dict[str, Any] = dict.fromkeys(("parse_int", "parse_float", "parse_constant"), Number)
"""With these arguments, `json.loads` gives a `Value`."""

NUMERAL = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"


def is_blank(value: Value) -> bool:
    """pandas writes NaN for a cell that is missing."""
    return value is None or (isinstance(value, str) and not value.strip()) or value == Number("NaN")


def as_text(value: Value) -> str:
    return "" if value is None else value if isinstance(value, str) else as_json(value)


def as_json(value: Value) -> str:
    """It doesn't recurse, since a cell may be as deep as the parser allows. Punctuation waits as a `Number`."""
    parts, pending = [], [value]
    while pending:
        match pending.pop():
            case Number(text):
                parts.append(text)
            case dict(members):
                named = [[key, Number(": "), member] for key, member in members.items()]
                pending += _backwards("{", named, "}")
            case list(items):
                pending += _backwards("[", [[item] for item in items], "]")
            case scalar:
                parts.append(json.dumps(scalar, ensure_ascii=False))
    return "".join(parts)


def encodable(text: str) -> str:
    """JSON can spell half a surrogate pair, which has no UTF-8. It becomes its escape."""
    return text.encode(errors="backslashreplace").decode()


def _backwards(opening: str, members: list[list[Value]], closing: str) -> list[Value]:
    joined = [part for member in members for part in (Number(", "), *member)][1:]
    return [Number(closing), *reversed(joined), Number(opening)]
