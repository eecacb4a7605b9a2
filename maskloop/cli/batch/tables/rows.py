"""What every kind of input gives: named columns, and rows that can be read again."""

import difflib
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from maskloop import limits
from maskloop.cli.batch.tables.values import Value
from maskloop.errors import ArgumentError


@dataclass(frozen=True)
class Row:
    number: int
    cells: Mapping[str, Value]
    """By the keys of the table's `header`. A blank cell may be missing."""
    fault: ArgumentError | None = None
    """Why the row has no cells, if it could not be read."""


class Table(Protocol):
    name: str
    unit: str
    """What a row's number counts."""

    @property
    def header(self) -> Mapping[str, str]:
        """Maps each column's key, which is unique, to its name as it was written."""

    def rows(self) -> Iterator[Row]:
        """Raises `ArgumentError` if the file is malformed, and `UnavailableError` if the disk fails."""


def plain(name: str) -> str:
    """A column's name without the differences that nobody can see."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def folded(name: str) -> str:
    return plain(name).casefold()


def keyed(names: Sequence[str]) -> dict[str, str]:
    """The header of a table whose names may be blank or repeated."""
    header: dict[str, str] = {}
    counts = Counter(names)
    for number, name in enumerate(names, 1):
        key = name
        while not key.strip() or key in header or (key != name and key in counts):
            key = f"{key.strip() or 'column'}_{number}"
        header[key] = name
    return header


def matching(table: Table, name: str) -> list[str]:
    """The keys of the columns that have this name. Spaces and case count only where they settle a tie."""
    forms: tuple[Callable[[str], str], ...] = str, plain, folded
    found = ([key for key, written in table.header.items() if form(written) == form(name)] for form in forms)
    return next(filter(None, found), [])


def find(table: Table, name: str, asker: str) -> str:
    """The key of the one column that has this name, which `asker` gave. Raises `ArgumentError`."""
    keys = matching(table, name)
    if len(keys) > 1:
        raise ArgumentError(f'{asker} names "{name}", but {table.name} has {len(keys)} such columns; rename the others')
    if not keys:
        columns = list(filter(None, map(plain, table.header.values())))
        meant = f"; did you mean {listed(close, ' or ')}?" if (close := near(name, columns)) else "."
        has = f"Its columns are {listed(columns)}" if columns else "It is empty"
        raise ArgumentError(f'{asker} names "{name:.60}", which is no column of {table.name}{meant} {has}')
    return keys[0]


def near(name: str, names: Collection[str]) -> list[str]:
    written = {folded(each)[:100]: each for each in names}
    return [written[each] for each in difflib.get_close_matches(folded(name)[:100], written)]


def listed(names: Collection[str], between: str = ", ") -> str:
    shown = [f'"{name:.60}"' for name in list(names)[: limits.TABLE_NAMES_SHOWN]]
    return between.join(shown) + (f" and {len(names) - len(shown):,} more" if len(names) > len(shown) else "")
