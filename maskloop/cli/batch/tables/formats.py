"""Which kind of file a name or a first few bytes stand for."""

import re
from collections.abc import Collection
from importlib import import_module
from pathlib import PurePath

from maskloop.cli.batch.files import InputFile
from maskloop.cli.batch.tables.delimited import DelimitedTable
from maskloop.cli.batch.tables.objects import AS_RECORDS, JsonTable
from maskloop.cli.batch.tables.rows import Table
from maskloop.errors import ArgumentError

DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
PARQUET = (".parquet", ".pq")
_JSON_LINES = (".jsonl", ".ndjson")
_NOT_WRITTEN = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".arrow", ".feather")

_NOT_READ = {
    b"PK\x03\x04": 'a workbook such as .xlsx, or a zip archive; save the sheet as "CSV UTF-8"',
    b"\xd0\xcf\x11\xe0": 'an Excel workbook (.xls); save the sheet as "CSV UTF-8"',
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    b"ARROW1": "an Arrow file; save it as Parquet",
}


def suffix(name: str) -> str:
    return PurePath(name).suffix.lower()


def is_table(output: str) -> bool:
    """Whether an output of this name is a table, rather than records. Raises `ArgumentError` if it can't be written."""
    if suffix(output) in _NOT_WRITTEN:
        raise ArgumentError(f"can't write {output}; name a .csv, .tsv, .parquet or .jsonl file. Spreadsheets open .csv")
    if suffix(output) in PARQUET:
        _need_pyarrow(output)
    return suffix(output) in (*DELIMITERS, *PARQUET)


def open_table(source: InputFile, wanted: Collection[str], *, has_template: bool, as_text: bool) -> Table:
    """The contents count for more than the name, which standard input lacks. A pipe is taken for JSONL.

    `as_text` says that every column will be written as text, so one that can't be is refused before any work.
    """
    ending = suffix(source.name)
    if ending in (*DELIMITERS, *PARQUET, ".json") or not source.is_utf8:
        source.spool()
    if not source.is_file:
        return JsonTable(source, is_array=False)
    for signature, kind in _NOT_READ.items():
        if source.head.startswith(signature):
            raise ArgumentError(f"{source.name} is {kind}")
    if ending in PARQUET or source.head.startswith(b"PAR1\x15"):
        _need_pyarrow(source.name)
        from maskloop.cli.batch.tables.parquet import ParquetTable

        parquet = ParquetTable(source)
        parquet.check_text(parquet.header if as_text else ())
        return parquet
    start = source.head.decode(source.encoding, "ignore").lstrip("\ufeff \t\r\n")
    if ending == ".json" and re.match(r"\{\s*\n", start):
        raise ArgumentError(f"{source.name} is one JSON object over many lines; {AS_RECORDS}")
    # A line of JSONL may be an array by mistake, but it doesn't leave one open.
    array = r"\[\s*\n" if ending in _JSON_LINES else r"\[" if ending == ".json" else r"\[\s*[{\]]"
    is_array = re.match(array, start) is not None
    is_json = is_array or ending in (*_JSON_LINES, ".json") or re.match(r'\{\s*["}]', start)
    if is_json or not (has_template or ending in DELIMITERS):
        table = JsonTable(source, is_array=is_array)
        if not is_array:
            table.check_orientation(is_named_jsonl=ending in _JSON_LINES)
        return table
    return DelimitedTable(source, DELIMITERS.get(ending, ","), wanted)


def _need_pyarrow(name: str) -> None:
    try:
        import_module("pyarrow.parquet")
    except ImportError as error:
        way_out = "run pip install 'maskloop[tables]', or use CSV"
        raise ArgumentError(f"{name} is Parquet, which needs pyarrow ({error}); {way_out}") from None
