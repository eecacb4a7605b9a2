"""Whether a label means the same as an answer, after a spreadsheet or pandas has saved it in a form of its own."""

import ast
import json
import re
import warnings
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal, InvalidOperation

from maskloop.cli.batch.tables.values import EXACT, Number, Value, as_json, as_text

_DECIMAL = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_WHOLE_FLOAT = re.compile(r"(-?[0-9]+)\.0")
"""pandas turns a column of integers into floats once it has a blank."""

_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_PYTHON_SCALAR = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.+-]++)(\s+(?=['"\w.+-]))?""")
"""A scalar as Python prints it, and the space that NumPy puts before the next in place of a comma."""

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null", "nan": "null"}


def parsed(cell: Value) -> Value:
    """The value that a cell's text spells in JSON, or the list or dict that it spells in Python, or else the cell."""
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            return json.loads(cell, **EXACT)
        if cell.lstrip().startswith(("[", "{")):
            with suppress(ValueError, SyntaxError, RecursionError), warnings.catch_warnings(action="ignore"):
                return json.loads(_PYTHON_SCALAR.sub(_scalar_as_json, cell), **EXACT)
    return cell


def number(value: Value) -> Decimal | None:
    with suppress(InvalidOperation):
        return Decimal(text) if _DECIMAL.fullmatch(text := as_text(value).strip()) else None
    return None


def is_right(label: Value, value: Value) -> bool:
    """A label from a CSV file is text whatever it means, so it is read as the kind of value that the model gave."""
    match value:
        case dict() | list() if type(label := parsed(label)) is not type(value) or len(label) != len(value):
            return False
        case dict():
            return all(key in label and is_right(label[key], member) for key, member in value.items())
        case list():
            return all(map(is_right, label, value))
        case None:
            return parsed(label) is None
    wanted, given = as_json(label) if label is None else as_text(label).strip(), as_text(value).strip()
    if isinstance(value, bool):
        return wanted.lower() == given or number(label) == int(value)
    if _DATE.match(given) and _is_same_time(label, given):
        return True
    if isinstance(value, Number) or isinstance(label, Number):
        return wanted == given or (number(label) is not None and number(label) == number(value))
    if (whole := _WHOLE_FLOAT.fullmatch(wanted)) and whole[1] == given:
        return True
    # A spreadsheet saves true as TRUE, and a line break as it pleases.
    is_truth = given.lower() in ("true", "false") and wanted.lower() == given.lower()
    return label is not None and (is_truth or wanted.splitlines() == given.splitlines())


def _is_same_time(label: Value, given: str) -> bool:
    """pandas keeps a date as its midnight, and writes that to JSON in milliseconds. A zone counts if both have one."""
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(label, Number):
            wanted = datetime.fromtimestamp(int(label.text) / 1000, UTC)
        else:
            wanted = datetime.fromisoformat(as_text(label).strip())
        if (time := datetime.fromisoformat(given)).tzinfo and wanted.tzinfo:
            return time == wanted
        return time.replace(tzinfo=None) == wanted.replace(tzinfo=None)
    return False


def _scalar_as_json(found: re.Match[str]) -> str:
    text = found[1]
    if text[0] in "'\"":
        text = json.dumps(ast.literal_eval(text))
    return _PYTHON_WORDS.get(text, text.removesuffix(".")) + ("," if found[2] else "")
