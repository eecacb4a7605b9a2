"""Callers' text and JSON, held to the limits before anything recurses over it."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from maskloop import limits
from maskloop.errors import ConstraintError

_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
_DEPTH_CHANGE = dict.fromkeys("([{", 1) | dict.fromkeys(")]}", -1)


def bounded_text(text: object, what: str) -> str:
    """`text`, if it is valid UTF-8 within the size limit. A byte order mark on bytes is dropped."""
    if not isinstance(text, str | bytes):
        raise ConstraintError(f"the {what} must be text, not {type(text).__name__}")
    _check_size(len(text), what)
    try:
        if isinstance(text, bytes):
            return text.decode("utf-8-sig")
        _check_size(len(text.encode()), what)
    except UnicodeError as error:
        raise ConstraintError(f"the {what} is not valid UTF-8 ({error}); save it as UTF-8") from None
    return text


def canonical(source: object, what: str) -> str:
    """Compact JSON for a value, or for text that holds exactly one. Keys keep their order."""
    value = _parse(bounded_text(source, what), what) if isinstance(source, str | bytes) else source
    _check_value(value, what)
    return bounded_text(json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=dict), what)


def pointer(parent: str, key: str | int) -> str:
    """The JSON pointer of `key` inside `parent`."""
    return f"{parent}/{str(key).replace('~', '~0').replace('/', '~1')}"


def check_nesting(tokens: re.Pattern[str], text: str, what: str) -> None:
    """`tokens` finds the brackets of `text`, and steps over the parts in which a bracket doesn't count."""
    depth = 0
    for token in tokens.finditer(text):
        depth += _DEPTH_CHANGE.get(token[0], 0)
        _check_depth(depth, what)


def _parse(text: str, what: str) -> Any:
    check_nesting(_STRING_OR_BRACKET, text, what)

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in pairs:
            if members.setdefault(key, value) != value:
                raise ConstraintError(f"the {what} gives the key {key!r} two values in one object; keep one")
        return members

    try:
        return json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        fault = "holds more than one JSON value" if error.msg == "Extra data" else "is not valid JSON"
        raise ConstraintError(f"the {what} {fault}: {error}") from None
    except ValueError:
        raise ConstraintError(f"the {what} holds a number with too many digits") from None


def _check_value(value: object, what: str) -> None:
    """Counts a lower bound on the size as it goes, so that a cyclic or much-shared value ends early."""
    size = 0
    pending = [(value, "", 1)]

    def refuse(place: str, problem: str) -> NoReturn:
        raise ConstraintError(f"{what} at {place or 'the root'}: {problem}")

    while pending:
        node, place, depth = pending.pop()
        if isinstance(node, Mapping | list | tuple):
            _check_depth(depth, what)
            size += len(node)
            _check_size(size, what)
            for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
                if isinstance(node, Mapping):
                    if not isinstance(key, str):
                        refuse(place, f"the key {key!r} is not a string")
                    size += len(key)
                pending.append((child, pointer(place[-200:], key), depth + 1))
        elif isinstance(node, str):
            size += len(node)
        elif isinstance(node, float) and not math.isfinite(node):
            refuse(place, f"{node} is not a JSON number")
        elif not (node is None or isinstance(node, int | float)):
            refuse(place, f"a {type(node).__name__} is not a JSON value")
        _check_size(size, what)


def _check_size(size: int, what: str) -> None:
    if size > limits.CONSTRAINT_BYTES:
        raise ConstraintError(
            f"the {what} is larger than the limit of 1 MiB ({limits.CONSTRAINT_BYTES:,} bytes); shorten it"
        )


def _check_depth(depth: int, what: str) -> None:
    if depth > limits.CONSTRAINT_DEPTH:
        raise ConstraintError(
            f"the {what} is nested deeper than the limit of {limits.CONSTRAINT_DEPTH} levels; flatten it"
        )
