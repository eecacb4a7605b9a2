"""Rows that are JSON objects: one on each line, or all in one array."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import count, islice
from typing import NoReturn, TextIO

from maskloop import limits
from maskloop.cli.batch.files import InputFile
from maskloop.cli.batch.lines import parse_object
from maskloop.cli.batch.tables.rows import Row
from maskloop.cli.batch.tables.values import EXACT, Value
from maskloop.errors import ArgumentError

_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder(**EXACT)

AS_RECORDS = (
    'it must be an array of objects, or have one on each line. In pandas, use to_json(orient="records"); '
    "or take the array out, as jq .data does"
)


class JsonTable:
    """Its columns are the keys of all its objects. One that is malformed is a row with a fault."""

    def __init__(self, source: InputFile, *, is_array: bool) -> None:
        self.name, self.unit = source.name, "row" if is_array else "line"
        self._source, self._is_array = source, is_array
        if source.is_file:
            self._check_format()

    @cached_property
    def header(self) -> Mapping[str, str]:
        keys: dict[str, str] = {}
        for row in self.rows():
            keys |= {key: key for key in row.cells}
            if len(keys) > limits.TABLE_COLUMNS:
                most = f"more than {limits.TABLE_COLUMNS:,} different keys, which is too many columns"
                raise ArgumentError(f"by {self.unit} {row.number}, {self.name} has {most}; nest them in one")
        return keys

    def texts(self) -> Iterator[tuple[int, bytes]]:
        """Each row's number and its JSON."""
        if not self._is_array:
            yield from self._source.lines()
            return
        with self._source.text() as file:
            yield from _ArrayReader(file, self.name).items()

    def rows(self) -> Iterator[Row]:
        return (row_of(number, data) for number, data in self.texts())

    def check_orientation(self, *, is_named_jsonl: bool) -> None:
        """Unless it is asked for records, pandas writes a whole table as one object, which would pass for one row."""
        rows = list(islice(self.rows(), 2))
        if len(rows) == 1 and _is_whole_table(rows[0].cells, is_named_jsonl=is_named_jsonl):
            raise ArgumentError(
                f"{self.name} seems to be a whole table in one JSON object; {AS_RECORDS}. "
                "If it is one row, put it in [ ] in a .json file"
            )

    def _check_format(self) -> None:
        """A file of another kind gets one message, rather than an error for each of its lines."""
        first = None
        for row in self.rows():
            if not row.fault:
                return
            first = first or row
        if first and self._is_array:
            raise ArgumentError(f'no item of {self.name} is an object; write each row as {{"column": value, ...}}')
        if first:
            cause = f"line {first.number}: {first.fault}"
            raise ArgumentError(f"no line of {self.name} is a JSON object, so it is not JSONL; {cause}")


def _is_whole_table(cells: Mapping[str, Value], *, is_named_jsonl: bool) -> bool:
    """A file that is named as JSONL is believed, unless it has the very marks of pandas."""
    if isinstance(cells.get("data"), list) and cells.keys() - {"index"} in ({"columns", "data"}, {"schema", "data"}):
        return True
    parts = list(cells.values())
    if parts and all(isinstance(part, dict) and part and part.keys() == parts[0].keys() for part in parts):
        return not is_named_jsonl or all(map(str.isdigit, parts[0])) or all(map(str.isdigit, cells))
    are_columns = len(parts) > 1 and all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts)
    return are_columns and not is_named_jsonl and "messages" not in cells


def row_of(number: int, data: bytes) -> Row:
    try:
        return Row(number, parse_object(data, **EXACT))
    except ArgumentError as error:
        return Row(number, {}, error)


class _ArrayReader:
    """Holds one item at a time, where `json.load` would hold them all."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._lines_before = "", 0, 0

    def items(self) -> Iterator[tuple[int, bytes]]:
        self._take("[")
        if self._next() == "]":
            self._take("]")
        else:
            for number in count(1):
                yield number, self._item().encode()
                if self._take(",]") == "]":
                    break
        if self._next():
            self._refuse("there is more after the array's end")

    def _item(self) -> str:
        self._next()
        while True:
            try:
                _, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                self._refuse("an item is nested too deeply")
            except json.JSONDecodeError as error:
                if not self._read_more():
                    self._at = error.pos
                    self._refuse(error.msg.removesuffix(" at").lower())
                continue
            if end < len(self._text) or not self._read_more():  # A number may go on in the next piece.
                start, self._at = self._at, end
                return self._text[start:end]

    def _take(self, allowed: str) -> str:
        if not (found := self._next()) or found not in allowed:
            self._refuse(f"expecting {' or '.join(map(repr, allowed))}")
        self._at += 1
        return found

    def _next(self) -> str:
        """Skips space, and gives the character after it. At the end there is none."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._at = space.end()
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _read_more(self) -> bool:
        """Each piece is as long as the text that is held, so a long item is parsed only a few times."""
        held = len(self._text) - self._at
        if held > limits.BATCH_LINE_BYTES or not (more := self._file.read(max(held, limits.TABLE_SAMPLE_BYTES))):
            return False
        self._lines_before += self._text.count("\n", 0, self._at)
        self._text, self._at = self._text[self._at :] + more, 0
        return True

    def _refuse(self, problem: str) -> NoReturn:
        line = self._lines_before + self._text.count("\n", 0, self._at) + 1
        found = repr(rest) if (rest := self._text[self._at : self._at + 20]) else "the end of the file"
        raise ArgumentError(
            f"{self._name} is not valid JSON at line {line} ({found}): {problem}; "
            f"it must be one array of objects, each under {limits.BATCH_LINE_BYTES:,} bytes"
        ) from None
