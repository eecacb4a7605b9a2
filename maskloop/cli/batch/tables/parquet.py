"""Parquet, a few rows at a time. This is the only module that needs pyarrow."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from itertools import chain, islice
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from maskloop import limits
from maskloop.cli.batch.files import InputFile
from maskloop.cli.batch.tables import frames
from maskloop.cli.batch.tables.kinds import Kinds
from maskloop.cli.batch.tables.rows import Row, keyed
from maskloop.cli.batch.tables.values import Number, Value, as_text, encodable
from maskloop.errors import ArgumentError

_DECIMAL_DIGITS = 38
"""The precision of the widest decimal that most readers of Parquet have."""

_NO_FRACTION = re.compile(r"\.0+(?![0-9])")

_Form = tuple[pa.DataType, Callable[[Value], object]]
"""A column's type, and how a value that isn't null becomes one of that type."""


class ParquetTable:
    unit = "row"

    def __init__(self, source: InputFile) -> None:
        self.name = source.name
        with self._reading():
            # Without a buffer's size, pyarrow would read a row group whole, and a file may be one group.
            self._file = pq.ParquetFile(source.file, buffer_size=limits.TABLE_SAMPLE_BYTES, pre_buffer=False)
            self.schema = self._file.schema_arrow
        index = frames.range_index(self.schema.metadata or {}, self._file.metadata.num_rows)
        self._index = {name: ids for name, ids in index.items() if name not in self.schema.names}
        self.header = keyed([*self.schema.names, *self._index])
        self._opaque = {
            key: kind for key, each in zip(self.header, self.schema, strict=False) if (kind := _opaque(each))
        }

    def check_text(self, keys: Iterable[str]) -> None:
        """Raises `ArgumentError` if one of these columns can only be copied to another Parquet file."""
        for key in filter(self._opaque.__contains__, keys):
            raise ArgumentError(
                f'the column "{key}" of {self.name} has the type {self._opaque[key]}, which can only be copied to a '
                ".parquet output; to use it in a prompt or in CSV, save it as text, as astype(str) does in pandas"
            )

    def batches(self) -> Iterator[pa.RecordBatch]:
        metadata = self._file.metadata
        with self._reading():
            for index in range(metadata.num_row_groups):
                group = metadata.row_group(index)
                fitting = limits.TABLE_BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
                size = max(1, min(limits.TABLE_BATCH_ROWS, fitting))
                yield from self._file.iter_batches(size, row_groups=[index], use_threads=False)

    def rows(self) -> Iterator[Row]:
        before = 0
        for batch in self.batches():
            ids = [pa.array(each[before : before + batch.num_rows]) for each in self._index.values()]
            columns = _Columns(dict(zip(self.header, [*batch.columns, *ids], strict=True)), self)
            for index in range(batch.num_rows):
                yield Row(before + index + 1, _Cells(columns, index))
            before += batch.num_rows

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise ArgumentError(f"can't read {self.name} as Parquet: {error}") from None


def _opaque(field: "pa.Field[Any]") -> str | None:
    """The name of an extension type in the field whose stored values are not what it means, as 600 is for a month."""
    # A type that no imported library has registered shows only in the field's metadata.
    name = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")
    if isinstance(field.type, pa.BaseExtensionType):
        name = field.type.extension_name
    if name and not name.startswith("arrow."):
        return name
    return next(filter(None, (_opaque(field.type.field(index)) for index in range(field.type.num_fields))), None)


class _Columns(dict[str, list[Value]]):
    """One batch's values. A column is converted when it is first read, so one that is only copied may have any type."""

    def __init__(self, arrays: Mapping[str, Any], table: ParquetTable) -> None:
        self.arrays, self._table = arrays, table

    def __missing__(self, key: str) -> list[Value]:
        self._table.check_text([key])
        array = self.arrays[key]
        try:
            # Python has no nanoseconds, and would print a 32-bit 0.1 with eight more digits.
            if pa.types.is_timestamp(array.type) or pa.types.is_time(array.type):
                values = [text and _NO_FRACTION.sub("", text) for text in array.cast(pa.string()).to_pylist()]
            elif pa.types.is_float32(array.type):
                values = array.cast(pa.string()).cast(pa.float64()).to_pylist()
            else:
                values = array.to_pylist()
        except (pa.ArrowException, ValueError, OverflowError) as error:
            raise ArgumentError(f'can\'t read the column "{key}" of {self._table.name} as text: {error}') from None
        self[key] = list(map(_value, values))
        return self[key]


class _Cells(Mapping[str, Value]):
    def __init__(self, columns: _Columns, index: int) -> None:
        self._columns, self._index = columns, index

    def __getitem__(self, key: str) -> Value:
        return self._columns[key][self._index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns.arrays)

    def __len__(self) -> int:
        return len(self._columns.arrays)


def _value(given: object) -> Value:
    match given:
        case None | bool() | str():
            return given
        case float() if not math.isfinite(given):
            return Number("NaN" if math.isnan(given) else "Infinity" if given > 0 else "-Infinity")
        case int() | float():
            return Number(repr(given))
        case Decimal():
            return Number(f"{given:f}")
        case bytes():
            return given.decode(errors="backslashreplace")
        case list() | tuple():
            return list(map(_value, given))
        case dict():
            return {key: _value(member) for key, member in given.items()}
    return str(given)


def write(
    file: BinaryIO, columns: Mapping[str, Kinds], rows: Iterator[Sequence[Value]], beside: ParquetTable | None
) -> None:
    """Writes the `rows` of these `columns`. Those of the table that they stand `beside` come first, untouched."""
    forms = [_form(kinds) for kinds in columns.values()]
    fields = [pa.field(encodable(name), kind) for name, (kind, _) in zip(columns, forms, strict=True)]
    if beside:
        schema = pa.schema([*beside.schema, *fields]).with_metadata(frames.widened(beside.schema.metadata or {}))
        groups = ((batch.columns, list(islice(rows, batch.num_rows))) for batch in beside.batches())
    else:
        schema, groups = pa.schema(fields), (([], group) for group in _groups(rows))
    with pq.ParquetWriter(file, schema) as writer:
        for kept, group in groups:
            added = [
                pa.array([None if row[index] is None else convert(row[index]) for row in group], kind)
                for index, (kind, convert) in enumerate(forms)
            ]
            writer.write_batch(pa.RecordBatch.from_arrays([*kept, *added], schema=schema))


def _groups(rows: Iterator[Sequence[Value]]) -> Iterable[list[Sequence[Value]]]:
    for first in rows:
        group, size = [], 0
        for row in chain([first], islice(rows, limits.TABLE_BATCH_ROWS - 1)):
            group.append(row)
            if (size := size + sum(len(as_text(cell)) for cell in row)) >= limits.TABLE_BATCH_BYTES:
                break
        yield group


def _form(kinds: Kinds) -> _Form:
    """The schema's type, or a wider one if a value would lose digits in that. A mixed column is text."""
    every = kinds.declared | kinds.seen
    if every == {"boolean"}:
        return pa.bool_(), bool
    if every == {"integer"}:
        return pa.int64(), lambda number: int(number.text)
    if every and every <= {"integer", "number"}:
        if kinds.fits_floats and kinds.declared != {"integer"}:
            return pa.float64(), lambda number: float(number.text)
        if kinds.whole_digits + kinds.decimal_places <= _DECIMAL_DIGITS:
            return pa.decimal128(_DECIMAL_DIGITS, kinds.decimal_places), lambda number: Decimal(number.text)
    if every == {"array"} and kinds.items and not (kinds.items.declared | kinds.items.seen) & {"array", "object"}:
        kind, convert = _form(kinds.items)
        return pa.list_(kind), lambda items: [None if item is None else convert(item) for item in items]
    return pa.string(), lambda value: encodable(as_text(value))
