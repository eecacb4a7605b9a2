"""CSV and TSV, as spreadsheets save them and open them. Every cell is text, so `007` stays `007`."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import BinaryIO

from maskloop import limits
from maskloop.cli.batch.files import InputFile
from maskloop.cli.batch.tables.rows import Row, folded, keyed, near
from maskloop.cli.batch.tables.values import NUMERAL, Value, as_text
from maskloop.cli.text import say
from maskloop.errors import ArgumentError

_DELIMITERS = ",;\t|"
_DECLARATION = re.compile(r'"?sep=([^\r\n"])"?[,;\t]*(?:[\r\n]|\Z)', re.IGNORECASE)
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
"""Some spreadsheets trim a cell first, and some take the full-width signs too."""


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    is_spaced: bool = False
    """Whether a space follows each delimiter, as in a file that was typed."""
    has_quotes: bool = True

    def read(self, lines: Iterable[str], *, strict: bool = True) -> Iterator[list[str]]:
        csv.field_size_limit(limits.BATCH_LINE_BYTES)
        quote = '"' if self.has_quotes else None
        return csv.reader(
            lines, delimiter=self.delimiter, quotechar=quote, skipinitialspace=self.is_spaced, strict=strict
        )


@dataclass(frozen=True)
class _Header:
    """One row of the file's start, as one dialect reads it."""

    number: int
    cells: list[str]
    dialect: _Dialect
    is_widest: bool
    """Whether it has more cells filled than any row above it, so that those may be titles."""


class DelimitedTable:
    """Rows have the numbers that a spreadsheet shows. The whole file is checked when it is opened."""

    unit = "row"

    def __init__(self, source: InputFile, usual_delimiter: str, wanted: Collection[str]) -> None:
        """The header is the row that has the `wanted` names, and the delimiter is the one that sets them apart."""
        self.name, self._source = source.name, source
        with source.text() as file:
            start = file.read(limits.TABLE_SAMPLE_BYTES) + file.readline(limits.BATCH_LINE_BYTES)
        declared = _DECLARATION.match(start)
        self._is_declared = declared is not None
        delimiters = declared[1] if declared else dict.fromkeys(usual_delimiter + _DELIMITERS)
        lines = io.StringIO(start, newline="").readlines()[self._is_declared :]
        self._header = self._find_header([each for mark in delimiters for each in _headers(lines, mark)], wanted)
        self._dialect = self._header.dialect
        self.delimiter = self._dialect.delimiter
        self._columns = self._check()
        self.header = keyed([self._header.cells[index] for index in self._columns])

    def rows(self) -> Iterator[Row]:
        for number, cells in self._body():
            kept = (cells[index] if index < len(cells) else "" for index in self._columns)
            yield Row(number, dict(zip(self.header, kept, strict=True)))

    def _find_header(self, candidates: list[_Header], wanted: Collection[str]) -> _Header:
        if not candidates:
            top = f"its first {limits.TABLE_HEADER_ROWS} rows"
            raise ArgumentError(f"{self.name} has nothing in {top}; it must start with the names of its columns")
        names = set(map(folded, wanted))

        def fit(header: _Header) -> tuple[int, bool, int, int]:
            return len(names & set(map(folded, header.cells))), header.is_widest, -header.number, len(header.cells)

        if not fit(best := max(candidates, key=fit))[0]:  # The refusal should list the likeliest header's names.
            possible = [each for each in candidates if each.is_widest]
            return max(possible, key=lambda each: (any(near(name, each.cells) for name in names), fit(each)))
        if not best.is_widest:
            raise ArgumentError(
                f"the first row of {self.name} that has the columns' names is row {best.number}, but the rows above "
                "it are as full; delete them if they are titles, or else correct the names"
            )
        if best.number > min(each.number for each in candidates if each.dialect.delimiter == best.dialect.delimiter):
            say(f"Note: the header of {self.name} is row {best.number}, so the rows above it are left out.")
        return best

    def _check(self) -> list[int]:
        """The indices of the columns that have a name or a cell."""
        try:
            return self._filled_columns()
        except _QuotingError:
            # Many programs write TSV with no quoting. Read so, it must have no row that a line break has split.
            self._dialect = replace(self._dialect, has_quotes=False)
            if self.delimiter != "\t" or any(len(cells) != len(self._header.cells) for _, cells in self._body()):
                raise
            return self._filled_columns()

    def _filled_columns(self) -> list[int]:
        width, filled = len(self._header.cells), _filled(self._header.cells)
        for number, cells in self._body():
            filled |= (own := _filled(cells))
            if (last := max(own)) >= width:
                raise ArgumentError(
                    f"row {number} of {self.name} has {last + 1} cells, but the header has {width} (the last is "
                    f"{cells[last]!r:.40}); put double quotes around a cell that holds {self.delimiter!r}, "
                    "or name every column"
                )
        return sorted(filled)

    def _body(self) -> Iterator[tuple[int, list[str]]]:
        """The rows below the header that aren't blank."""
        number = 0
        with self._source.text() as file:
            try:
                for number, cells in enumerate(self._dialect.read(islice(file, self._is_declared, None)), 1):
                    if number > self._header.number and any(map(str.strip, cells)):
                        yield number, cells
            except csv.Error as error:
                raise _QuotingError(
                    f"row {number + 1} of {self.name} has a double quote that doesn't close its cell, or a cell that "
                    f'is too long ({error}); inside a quoted cell, write each quote twice, as ""'
                ) from None


class _QuotingError(ArgumentError):
    pass


def _filled(cells: Sequence[str]) -> set[int]:
    return {index for index, cell in enumerate(cells) if cell.strip()}


def _headers(lines: list[str], delimiter: str) -> Iterator[_Header]:
    """The rows that may be the header. The spaced dialect comes first, and so wins where both fit."""
    dialects = _Dialect(delimiter, is_spaced=True), _Dialect(delimiter)
    rows = zip(*(dialect.read(lines, strict=False) for dialect in dialects), strict=False)
    widest = 0
    with suppress(csv.Error):
        for number, (spaced, cells) in enumerate(islice(rows, limits.TABLE_HEADER_ROWS), 1):
            if width := len(_filled(cells)):
                if len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]):
                    yield _Header(number, spaced, dialects[0], width > widest)
                else:
                    yield _Header(number, cells, dialects[1], width > widest)
            widest = max(widest, width)


def inert(value: Value) -> Value:
    """The value in a form that a spreadsheet won't run as a formula. A number is none, even in a string."""
    return (
        f"'{value}" if isinstance(value, str) and _FORMULA.match(value) and not re.fullmatch(NUMERAL, value) else value
    )


def write(file: BinaryIO, rows: Iterable[Iterable[Value]], delimiter: str, *, has_mark: bool) -> None:
    """Writes UTF-8, after a byte order mark if it `has_mark`."""
    text = io.TextIOWrapper(file, "utf-8-sig" if has_mark else "utf-8", errors="backslashreplace", newline="")
    csv.writer(text, delimiter=delimiter).writerows(map(as_text, row) for row in rows)
    text.detach()
