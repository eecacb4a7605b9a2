"""Callers' text and JSON, held to the limits before anything recurses over it."""

import io
import json
import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn

from maskloop import limits
from maskloop.errors import ConstraintError
from maskloop.process import throttle

QUOTED_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_STRING_OR_BRACKET = re.compile(rf"{QUOTED_STRING}|[\[\]{{}}]", re.DOTALL)
_ENCODER = json.JSONEncoder(ensure_ascii=False)
_LONGEST_INTEGER_BITS = 14_000  # Python prints at most 4,300 digits.
_DEPTH_CHANGE = dict.fromkeys("([{", 1) | dict.fromkeys(")]}", -1)


class SourcePosition(NamedTuple):
    source: str
    offset: int
    within: str = "grammar"
    """What messages call the text: the caller's grammar, or one that it imports."""

    def __str__(self) -> str:
        line = self.source.count("\n", 0, self.offset) + 1
        column = self.offset - self.source.rfind("\n", 0, self.offset)
        return f"{self.within} at line {line}, column {column}"

    def refuse(self, problem: str, error: type[ConstraintError] = ConstraintError) -> NoReturn:
        raise error(f"{self}: {problem}") from None


def bounded_text(text: object, what: str) -> str:
    """Returns `text` without a byte order mark, or refuses it as too large. Bytes may be UTF-8, 16 or 32."""
    if not isinstance(text, str | bytes):
        raise ConstraintError(f"the {what} must be text, not {type(text).__name__}")
    _check_size(len(text), what)
    throttle.spend(len(text) // 32)
    try:
        if isinstance(text, bytes):
            text = text.decode(json.detect_encoding(text))
        _check_size(len(text.encode()), what)
    except UnicodeError as error:
        raise ConstraintError(f"the {what} is not valid UTF-8 ({error}); save it as UTF-8") from None
    return text.removeprefix("\ufeff")


def parsed(source: object, what: str) -> object:
    """Parses `source` as JSON if it is text. Any other value is returned as it is."""
    if not isinstance(source, str | bytes):
        return source
    text = bounded_text(source, what)
    check_nesting(_STRING_OR_BRACKET, text, what)

    def clash(key: str) -> ConstraintError:
        return ConstraintError(f"the {what} gives the key {key!r} two values in one object; keep one")

    try:
        return json.loads(text, object_pairs_hook=partial(unique_members, clash))
    except json.JSONDecodeError as error:
        fault = "holds more than one JSON value" if error.msg == "Extra data" else "is not valid JSON"
        found = repr(text[error.pos : error.pos + 20]) if text[error.pos :] else "the end of the text"
        raise ConstraintError(f"the {what} {fault}: {error}, at {found}") from None
    except ValueError:
        raise ConstraintError(f"the {what} holds a number with too many digits") from None


def written(value: object, what: str) -> str:
    _write(value, [], out := io.StringIO(), what)
    return bounded_text(out.getvalue(), what)


def normalised(source: object, what: str) -> str:
    """Compact JSON for a value, or for the value that a text holds."""
    return written(parsed(source, what), what)


def pointer(parent: str, *keys: str | int) -> str:
    return parent + "".join(f"/{str(key).replace('~', '~0').replace('/', '~1')}" for key in keys)


def pointer_keys(text: str) -> tuple[str, ...]:
    """The keys that `pointer` joined. What comes before the first slash, such as "#", is left out."""
    return tuple(key.replace("~1", "/").replace("~0", "~") for key in text.split("/")[1:])


def check_nesting(tokens: re.Pattern[str], text: str, what: str) -> None:
    """Refuses a text nested too deeply. `tokens` finds its brackets, and steps over those that are only characters."""
    depth = 0
    for token in tokens.finditer(text):
        throttle.spend()
        depth += _DEPTH_CHANGE.get(token[0], 0)
        _check_depth(depth, what)


def unique_members(clash: Callable[[str], Exception], pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A hook for `json.loads`, which would keep the last of a key's two values in silence. `clash` makes the error."""
    throttle.spend(len(pairs))
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members and members[key] != value:
            raise clash(key)
        members[key] = value
    return members


def _write(node: object, path: list[str | int], out: io.StringIO, what: str) -> None:
    """Writes JSON piece by piece, so that a cyclic or much-shared value soon meets a limit. `json.dumps` can't pause
    for the model's thread, and its tuple for each member of a large object can set off a full garbage collection, which
    stops every thread."""
    throttle.spend()
    if isinstance(node, list | tuple | dict | Mapping):
        _check_depth(len(path) + 1, what)
        _check_size(out.tell() + 2 * len(node), what)
        keyed = isinstance(node, dict | Mapping)
        out.write("{" if keyed else "[")
        comma = ""
        for key, child in node.items() if isinstance(node, dict | Mapping) else enumerate(node):
            if keyed and not isinstance(key, str):
                _refuse(path, what, f"the key {key!r} is not a string")
            out.write(f"{comma}{_scalar(key, what)}:" if keyed else comma)
            comma = ","
            path.append(key)
            _write(child, path, out, what)
            path.pop()
        out.write("}" if keyed else "]")
    elif isinstance(node, float) and not math.isfinite(node):
        _refuse(path, what, f"{node} is not a JSON number")
    elif isinstance(node, int) and node.bit_length() > _LONGEST_INTEGER_BITS:
        _refuse(path, what, "the number has too many digits")
    elif node is None or isinstance(node, str | int | float):
        out.write(_scalar(node, what))
    else:
        _refuse(path, what, f"a {type(node).__name__} is not a JSON value")
    _check_size(out.tell(), what)


def _scalar(value: object, what: str) -> str:
    if isinstance(value, str):
        _check_size(len(value), what)
    return _ENCODER.encode(value)


def _refuse(path: list[str | int], what: str, problem: str) -> NoReturn:
    raise ConstraintError(f"{what} at {pointer('', *path) or 'the root'}: {problem}")


def _check_size(size: int, what: str) -> None:
    if size > (most := limits.CONSTRAINT_BYTES):
        raise ConstraintError(f"the {what} is larger than the limit of 1 MiB ({most:,} bytes); shorten it")


def _check_depth(depth: int, what: str) -> None:
    if depth > (most := limits.CONSTRAINT_DEPTH):
        raise ConstraintError(f"the {what} is nested deeper than the limit of {most} levels; flatten it")
