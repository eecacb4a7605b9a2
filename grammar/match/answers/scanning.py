"""Finds the values in JSON that is still growing, reading each byte once. A cursor never changes, so a reader can go
back to any that it has kept. Text that isn't JSON gives nonsense, but no error."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import MAX_PREC, Context, Decimal
from typing import NamedTuple

PathStep = str | int | None
"""One step of a path: a value's key or index in its container. It is None for the root."""

Text = bytes | bytearray

EXACT = Context(MAX_PREC)
"""Decimal arithmetic that never rounds."""

_LEXEME = re.compile(rb'[\s,:]*+(?:([][{}"]|true|false|null)|([^][{}\s,:"]++))?')
_WHOLE_CHARACTERS = re.compile(
    rb'(?:[^"\\]++|\\[^u]|\\u[dD][89abAB]..(?:\\u....|(?=[^\\]|\\[^u]))|\\u(?![dD][89abAB])....)*+', re.DOTALL
)


class Container(NamedTuple):
    start: int
    step: PathStep
    member: PathStep
    """The key or index of the member that is next or in progress. In an object it is None until the key is read."""
    outer: "Container | None"
    depth: int


class Cursor(NamedTuple):
    at: int = 0
    inside: Container | None = None
    quote: int | None = None
    """The start of the open string, if there is one. `at` is then just past its last whole character or escape."""
    done: bool = False

    @property
    def containers(self) -> list[Container]:
        """The open containers, the outermost first."""
        found, inside = [], self.inside
        while inside:
            found.append(inside)
            inside = inside.outer
        return found[::-1]

    @property
    def awaits_key(self) -> bool:
        return self.inside is not None and self.inside.member is None


class Opened(NamedTuple):
    start: int
    step: PathStep


class Closed(NamedTuple):
    start: int
    end: int
    step: PathStep
    is_container: bool = False


def scan(cursor: Cursor, text: Text, end: int, *, final: bool = False) -> tuple[Cursor, list[Opened | Closed]]:
    """Read on to `end`, or to the end of the root value. A number at `end` stays open unless the text is `final`."""
    at, inside, quote, done = cursor
    events: list[Opened | Closed] = []
    while not done:
        step = inside and inside.member
        if quote is not None:
            at = found.end() if (found := _WHOLE_CHARACTERS.match(text, at, end)) else at
            if at == end or text[at] != ord('"'):
                break
            start, quote, at = quote, None, at + 1
            if inside and step is None:
                inside = inside._replace(member=str(parsed(text[start:at])))
                continue
            events.append(Closed(start, at, step))
        else:
            found = _LEXEME.match(text, at, end)
            if not (found and found.lastindex) or (found[2] and found.end() == end and not final):
                break
            start, at = found.span(found.lastindex)
            if found[1] == b'"':
                quote = start
                continue
            if found[1] in (b"{", b"["):
                depth = inside.depth + 1 if inside else 1
                inside = Container(start, step, 0 if found[1] == b"[" else None, inside, depth)
                events.append(Opened(start, step))
                continue
            if inside and found[1] in (b"}", b"]"):
                events.append(Closed(inside.start, at, inside.step, is_container=True))
                inside = inside.outer
            else:
                events.append(Closed(start, at, step))
        if inside:
            inside = inside._replace(member=inside.member + 1 if isinstance(inside.member, int) else None)
        done = inside is None
    return Cursor(at, inside, quote, done), events


def spans(text: Text, start: int = 0, *, final: bool = True) -> Iterator[tuple[tuple[str | int, ...], Closed]]:
    """Each whole value of the document at `start`, with its path. A container comes after its members."""
    path: list[PathStep] = []
    for event in scan(Cursor(start), text, len(text), final=final)[1]:
        if isinstance(event, Opened):
            path.append(event.step)
            continue
        if event.is_container:
            path.pop()
        yield tuple(step for step in (*path, event.step) if step is not None), event


def parsed(text: Text) -> object:
    """The value of a JSON text, or None if it isn't JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(text.decode(errors="replace"))
    return None


def plain_number(number: Decimal) -> bytes:
    """The number's JSON text, with no exponent and no trailing zeros."""
    return f"{EXACT.normalize(number):f}".encode()
