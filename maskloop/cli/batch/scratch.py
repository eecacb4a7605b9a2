"""Room on the disk for what a batch must know about every line, so that its memory doesn't grow with its input."""

import sqlite3
import weakref
from collections.abc import Iterator
from typing import Any

from maskloop.errors import UnavailableError


class Scratch:
    """A database in a file that has no name, so a kill leaves nothing. One thread at a time may use it."""

    def __init__(self, *definitions: str) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        for statement in ("PRAGMA journal_mode = OFF", *definitions):
            self.run(statement)

    def rows(self, statement: str, *values: object) -> Iterator[Any]:
        """Raises `UnavailableError` if the disk fails."""
        try:
            yield from self._database.execute(statement, values)
        except sqlite3.OperationalError as error:
            raise UnavailableError(f"can't use a temporary file ({error}); set TMPDIR to a folder with room") from None

    def run(self, statement: str, *values: object) -> Any:
        """The statement's first row, or None."""
        return next(self.rows(statement, *values), None)
