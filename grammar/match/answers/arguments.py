"""Where the arguments of a call lie, when its notation isn't JSON. The call may still be growing."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from maskloop.grammar.match.answers.scanning import Text
from maskloop.grammar.tools.formats import Quotes, Tags


class Argument(NamedTuple):
    name: str
    start: int
    end: int | None
    """None while the value is being written."""


def arguments(notation: Tags | Quotes, text: Text, start: int) -> Iterator[Argument]:
    """Of the call whose arguments begin at `start`."""
    return _tagged(notation, text, start) if isinstance(notation, Tags) else _quoted(notation, text, start)


def _tagged(tags: Tags, text: Text, at: int) -> Iterator[Argument]:
    head = re.compile(f"{re.escape(tags.key)}(.*?)(?:{re.escape(tags.text)}|{re.escape(tags.json)})".encode())
    while found := head.match(text, at):
        end = text.find(tags.end.encode(), found.end())
        yield Argument(found[1].decode(errors="replace"), found.end(), None if end < 0 else end)
        if end < 0:
            return
        at = end + len(tags.end.encode())


def _quoted(quotes: Quotes, text: Text, at: int) -> Iterator[Argument]:
    mark, depth, key_start = re.escape(quotes.mark), 0, at + 1
    current: Argument | None = None
    for found in re.compile(rf"{mark}.*?(?:{mark}|\Z)|[][{{}}:,]".encode(), re.DOTALL).finditer(text, at):
        depth += (found[0] in (b"[", b"{")) - (found[0] in (b"]", b"}"))
        if depth == 1 and found[0] == b":":
            current = Argument(text[key_start : found.start()].decode(errors="replace"), found.end(), None)
        elif not depth or (depth == 1 and found[0] == b","):
            if current:
                yield current._replace(end=found.start())
            if not depth:
                return
            current, key_start = None, found.end()
    if current:
        yield current
