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
_NO_DELIMITER = "\x1f"
"""The csv module needs a delimiter even for one column, and this control character is in nobody's text."""

_SIGN = r"[-=+@\uff0d\uff1d\uff0b\uff20]"
_FORMULA = re.compile(rf"[\t\r]|\s*{_SIGN}")
"""Some spreadsheets trim a cell first, and some take the full-width signs too."""

_PROSE = r"[-+](?: |[0-9.]++(?![-+*/^&]))(?![^\r\n]*(?:\||\w\())"
"""A list's bullet or a signed number, on a line that calls no function or program."""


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

    @property
    def reach(self) -> int:
        """The index of its last name. Blanks before that don't count, since pandas gives its index no name."""
        return max(_filled(self.cells))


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
        if len(self._header.cells) == 1 and not declared and self.delimiter != "\t":
            # A spreadsheet quotes only its own delimiter, and one column doesn't show which that is.
            self._dialect = _Dialect(_NO_DELIMITER)
        if self.delimiter == "\t":
            self._settle_quoting()
        self._columns = self._filled_columns()
        self._note_doubts()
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
        for lower in sorted(candidates, key=lambda each: each.number):
            if fit(lower)[0] == fit(best)[0] and _is_title(best, lower, candidates):
                best = lower
        if not best.is_widest:
            raise ArgumentError(
                f"the first row of {self.name} that has the columns' names is row {best.number}, but the rows above "
                "it are as full; delete them if they are titles, or else correct the names"
            )
        if best.number > min(each.number for each in candidates if each.dialect.delimiter == best.dialect.delimiter):
            say(f"Note: the header of {self.name} is row {best.number}, so the rows above it are left out.")
        return best

    def _settle_quoting(self) -> None:
        """Many programs write TSV with no quoting. Read so, it must have no row that a line break has split."""
        try:
            joined = next((number for number, cells in self._body() if any("\t" in cell for cell in cells)), None)
        except _QuotingError:
            if not self._drop_quoting():
                raise
            return
        if joined and self._drop_quoting():
            say(
                f"Note: quotes would join cells from row {joined} of {self.name} on, and every line is a whole row "
                "without them, so they are read as text. If they do enclose a cell, save the table as CSV."
            )

    def _drop_quoting(self) -> bool:
        """Reads quotes as text from now on, if every line is then a whole row."""
        quoted, self._dialect = self._dialect, replace(self._dialect, has_quotes=False)
        if any(len(cells) != len(self._header.cells) for _, cells in self._body()):
            self._dialect = quoted
        return self._dialect is not quoted

    def _note_doubts(self) -> None:
        """Says where the file may have been meant in another way than it is read."""
        is_narrow, blank, empty, split, joined = len(self._header.cells) == 1, 0, 0, 0, 0
        for number, cells in self._all_rows():
            if not cells:  # Empty lines count only if a row follows them.
                empty += 1
                continue
            blank, empty = blank + empty + (not any(map(str.strip, cells))), 0
            if is_narrow and ("," in cells[0] or ";" in cells[0]):
                split += 1
            if self.delimiter == "\t" and any("\n" in cell and (is_narrow or "\t" in cell) for cell in cells):
                joined = joined or number
        if blank:
            say(f"Note: {blank:,} blank row(s) of {self.name} are left out, so later rows move up in the output.")
        if joined:
            say(f"Note: quotes join several lines into row {joined} of {self.name}; if they are stray, delete them.")
        name = f'"{self._header.cells[self._header.reach]:.60}"'
        if split:
            say(f"Note: {name} is the only column of {self.name}, so commas and semicolons are part of its text.")
        elif len(_filled(self._header.cells)) == 1 and self._columns[-1] > self._header.reach:
            say(f"Note: the header of {self.name} names only {name}; if that row is a title, delete it.")

    def _filled_columns(self) -> list[int]:
        """The indices of the columns that have a name or a cell."""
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
        return ((number, cells) for number, cells in self._all_rows() if any(map(str.strip, cells)))

    def _all_rows(self) -> Iterator[tuple[int, list[str]]]:
        number = 0
        with self._source.text() as file:
            try:
                for number, cells in enumerate(self._dialect.read(islice(file, self._is_declared, None)), 1):
                    if number > self._header.number:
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


def _is_title(upper: _Header, lower: _Header, rows: list[_Header]) -> bool:
    """Of two rows with the wanted names, the upper is a title if the lower names columns beyond its last."""
    if lower.number <= upper.number or lower.reach <= upper.reach:
        return False
    delimiter = lower.dialect.delimiter
    if len(upper.cells) > 1:
        return delimiter == upper.dialect.delimiter
    # A lone name may also head one column of sentences, but few of those have the same number of commas.
    below = [len(each.cells) for each in rows if each.number > lower.number and each.dialect.delimiter == delimiter]
    return 2 * below.count(len(lower.cells)) > len(below)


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


def inert(value: Value, delimiter: str) -> str:
    """The value as text that a spreadsheet won't run as a formula. A number is none, even in a string.

    A spreadsheet that expects another delimiter ignores our quotes, and starts a cell after its own or a line break.
    """
    if re.fullmatch(NUMERAL, text := as_text(value)):
        return text
    breaks = ",;\t\r\n".replace(delimiter, "")
    return "'" * bool(_FORMULA.match(text)) + re.sub(rf'[{breaks}][ "]*(?={_SIGN})(?!{_PROSE})', r"\g<0>'", text)


def write(file: BinaryIO, rows: Iterable[Iterable[Value]], delimiter: str, *, has_mark: bool) -> None:
    """Writes UTF-8, after a byte order mark if it `has_mark`."""
    text = io.TextIOWrapper(file, "utf-8-sig" if has_mark else "utf-8", errors="backslashreplace", newline="")
    csv.writer(text, delimiter=delimiter).writerows(map(as_text, row) for row in rows)
    text.detach()
