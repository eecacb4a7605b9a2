"""What pandas and others say about a table in a Parquet file's metadata, rather than in its columns."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_PANDAS = b"pandas"
_OWN_SCHEMAS = (b"org.apache.spark.sql.parquet.row.metadata", b"parquet.avro.schema")
"""A reader that trusts one of these would not see the columns that were added."""


def range_index(metadata: Mapping[bytes, bytes], rows: int) -> dict[str, range]:
    """The index by its name, if it has one. Where ids are evenly spaced, pandas stores only their range."""
    match _described(metadata).get("index_columns"):
        case [
            {"kind": "range", "name": str() | int() as name, "start": int(start), "stop": int(stop), "step": int(step)}
        ]:
            # A tool that filters rows may copy the metadata, and then pandas ignores the range too.
            if step and (ids := range(start, stop, step)) == range(start, start + rows * step, step):
                return {str(name): ids}
    return {}


def widened(metadata: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """The metadata for the same table with more columns, whose names are text."""
    kept = {key: value for key, value in metadata.items() if key not in _OWN_SCHEMAS}
    match described := _described(metadata):
        case {"column_indexes": [{"pandas_type": "unicode"}]}:
            pass
        case {"column_indexes": _}:  # pandas would parse every name as a number, a date or a tuple.
            kept[_PANDAS] = json.dumps(described | {"column_indexes": []}).encode()
    return kept


def _described(metadata: Mapping[bytes, bytes]) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(described := json.loads(metadata.get(_PANDAS, b"{}")), dict):
            return described
    return {}
