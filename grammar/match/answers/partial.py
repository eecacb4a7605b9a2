"""A streamed answer's value at each chunk. Nothing is parsed until it is asked for, and nothing twice. Chunks share the
values that have ended, so only the containers that are still open are copied for each."""

import re
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from maskloop.grammar.match.answers.scanning import Cursor, Opened, PathStep, parsed, scan

_UNFINISHED = re.compile(rb"(?<=\d)[.eE][+-]?\Z")


class _OpenContainer(NamedTuple):
    """An open container. Later chunks append to the same lists, so only the first `size` members belong to this one."""

    step: PathStep
    keys: list[PathStep] | None
    values: list[Any]
    size: int
    outer: "_OpenContainer | None"

    def with_member(self, step: PathStep, value: object) -> "_OpenContainer":
        self.values.append(value)
        if self.keys is not None:
            self.keys.append(step)
        return self._replace(size=self.size + 1)

    def copy(self, *last: tuple[PathStep, object]) -> object:
        values = self.values[: self.size]
        if self.keys is None:
            values += (value for _, value in last)
            return values
        return dict([*zip(self.keys, values, strict=False), *last])


class Partials:
    """The partial values of one stream. One task may `add` chunks while any threads read their values."""

    def __init__(self, *, is_json: bool) -> None:
        self._is_json = is_json
        self._text = bytearray()
        self._ends: list[int] = []
        self._points = [(Cursor(), _OpenContainer(None, None, [], 0, None))]
        """The scan's state at the start and after each chunk. A dummy outermost container holds the root value."""
        self._lock = threading.Lock()

    def add(self, text: str) -> Callable[[], Any]:
        """Add a chunk. Returns a function that computes the answer's value as of this chunk."""
        with self._lock:
            self._text += text.encode(errors="surrogatepass")
            self._ends.append(len(self._text))
        return partial(self._value, len(self._ends))

    def _value(self, chunks: int) -> Any:
        with self._lock:
            end = self._ends[chunks - 1]
            if not self._is_json:
                return self._text[:end].decode(errors="surrogatepass")
            while len(self._points) <= chunks:
                self._read_chunk()
            cursor, inside = self._points[chunks]
            last: list[tuple[PathStep, object]] = []
            if cursor.quote is not None and not cursor.awaits_key:
                last = [(cursor.inside and cursor.inside.member, parsed(self._text[cursor.quote : cursor.at] + b'"'))]
            elif cursor.inside is None and not cursor.done:  # Nothing will come to show that a lone number has ended.
                return parsed(_UNFINISHED.sub(b"", self._text[cursor.at : end]))
            while inside.outer:
                inside, last = inside.outer, [(inside.step, inside.copy(*last))]
            return last[0][1] if last else inside.values[0]

    def _read_chunk(self) -> None:
        cursor, inside = self._points[-1]
        cursor, events = scan(cursor, self._text, self._ends[len(self._points) - 1])
        for event in events:
            if isinstance(event, Opened):
                inside = _OpenContainer(event.step, [] if self._text[event.start] == ord("{") else None, [], 0, inside)
            elif event.is_container and inside.outer:
                inside = inside.outer.with_member(event.step, inside.copy())
            else:
                inside = inside.with_member(event.step, parsed(self._text[event.start : event.end]))
        self._points.append((cursor, inside))
