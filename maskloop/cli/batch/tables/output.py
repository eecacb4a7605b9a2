"""The table that a batch writes, with the two files beside it.

The records are what a run saves and resumes from. The table is made from them in a copy, which then takes its name, so
it is always whole. Nothing in a CSV file can say who wrote it, and people correct answers in theirs. So a stamp holds
the hash of the table as it was written, and any other file of that name is left alone.

The stamp is a stored format: `{"version": 1, "sha256": [...]}`. It has the hashes of the last table and of the one
that was to replace it, since a kill may come between writing the stamp and the table.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from maskloop import limits
from maskloop.cli.batch import records
from maskloop.cli.batch.job import Job
from maskloop.cli.batch.tables import delimited, formats, kinds
from maskloop.cli.batch.tables.answers import Answer
from maskloop.cli.batch.tables.columns import AddedColumns
from maskloop.cli.batch.tables.rows import Table
from maskloop.errors import ArgumentError, UnavailableError

_VERSION = 1

Answers = Callable[[], Iterator[Answer]]
"""Gives the answers from the first row on, each time that it is called."""


class TableFile:
    """Use it only while the records are locked. Raises `ArgumentError` for a file that is not ours to write, and
    `UnavailableError` if the disk fails."""

    def __init__(self, name: str) -> None:
        self.name, self.records_name = name, f"{name}.records.jsonl"
        self._path = Path(os.path.realpath(Path(name).expanduser()))
        self._stamp = self._path.with_name(f".{self._path.name}.maskloop-stamp")
        self._copy = self._path.with_name(f".{self._path.name}.maskloop-copy")
        if Path(name).expanduser().is_symlink():  # Runs by either name must meet at one lock.
            self.records_name = f"{self._path}.records.jsonl"

    def check(self, *, has_records: bool = True) -> str | None:
        """The hash of the table, if there is one. An empty file has nothing to lose, so it counts as none."""
        try:
            if self._path.exists() and not self._path.is_file():
                raise ArgumentError(f"the output must be an ordinary file; {self.name} is not")
            if not self._path.exists() or not self._path.stat().st_size:
                return None
            found = _hash(self._path)
            with self._path.open("rb") as file:
                holds_records = records.read(file.readline(limits.BATCH_LINE_BYTES)) is not None
        except OSError as error:
            raise ArgumentError(f"can't write {self.name}: {error.strerror}") from None
        if found in self._stamped() and has_records:
            return found
        if holds_records:  # Earlier releases wrote records under any name.
            problem = "holds the JSONL records of an earlier run, but that name now stands for a table"
            way_out = "rename it to end in .jsonl, and name that as the output to resume"
            way_out += "" if has_records else f"; or rename it to {self.records_name}, to get a table of its answers"
        elif has_records:
            problem = "is not as maskloop batch wrote it"
            way_out = f"move it away and run again, to make a new one from the answers in {self.records_name}"
        else:
            problem, way_out = f"exists, and has no {self.records_name} beside it", "move it, or name another output"
        raise ArgumentError(f"{self.name} {problem}, so it is left as it is; {way_out}")

    def write(self, job: Job, answers: Answers) -> None:
        """A table that would not change is not touched."""
        try:
            with _created(self._copy) as file:
                _write(file, formats.suffix(self.name), job, answers)
            if (new := _hash(self._copy)) != (old := self.check()):
                if self._path.exists():
                    shutil.copymode(self._path, self._copy)
                self._write_stamp([new] if old is None else [old, new])
                self._copy.replace(self._path)
        except OSError as error:
            raise UnavailableError(f"can't write {self.name}: {error.strerror or error}") from None
        finally:
            with suppress(OSError):
                self._copy.unlink()

    def _write_stamp(self, hashes: list[str]) -> None:
        with _created(copy := self._stamp.with_name(f"{self._stamp.name}-copy")) as file:
            file.write(json.dumps({"version": _VERSION, "sha256": hashes}).encode() + b"\n")
        copy.replace(self._stamp)

    def _stamped(self) -> list[object]:
        stamp = None
        with suppress(OSError, ValueError, RecursionError):
            stamp = json.loads(self._stamp.read_bytes())
        match stamp:
            case {"version": int(version)} if version > _VERSION:
                raise ArgumentError(f"a later release of maskloop wrote {self.name}; upgrade, or name another output")
            case {"sha256": list(hashes)}:
                return hashes
        return []


@contextmanager
def _created(path: Path) -> Iterator[BinaryIO]:
    """A new file, in place of any that a kill left. It is on the disk when the block ends."""
    path.unlink(missing_ok=True)
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file)


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write(file: BinaryIO, suffix: str, job: Job, answers: Answers) -> None:
    """The answers are read twice, since the columns and their types depend on all of them."""
    table = job.table
    added = AddedColumns([*table.header, *table.header.values()], job.fields, has_doubts=job.has_doubts)
    for answer in answers():
        added.add(answer)
    if suffix in formats.PARQUET:
        _write_parquet(file, table, added, answers)
        return
    delimiter, has_mark = formats.DELIMITERS[suffix], False
    if isinstance(table, delimited.DelimitedTable):
        # The spreadsheet that saved the input will open this. It needs its own delimiter, and a mark to expect UTF-8.
        delimiter, has_mark = (
            ";" if (delimiter, table.delimiter) == (",", ";") else delimiter,
            job.source.encoding != "utf-8",
        )
    inert = partial(delimited.inert, delimiter=delimiter)
    header = [*table.header.values(), *map(inert, added.kinds)]
    rows = ([*map(each.row.cells.get, table.header), *map(inert, added.cells(each))] for each in answers())
    delimited.write(file, chain([header], rows), delimiter, has_mark=has_mark)


def _write_parquet(file: BinaryIO, table: Table, added: AddedColumns, answers: Answers) -> None:
    from maskloop.cli.batch.tables import parquet

    if isinstance(table, parquet.ParquetTable):
        parquet.write(file, added.kinds, map(added.cells, answers()), beside=table)
        return
    own = {key: kinds.of_column() for key in table.header}
    for row in table.rows():
        for key, kind in own.items():
            kind.add(row.cells.get(key))
    rows = ([*map(each.row.cells.get, own), *added.cells(each)] for each in answers())
    parquet.write(file, own | added.kinds, rows, beside=None)
