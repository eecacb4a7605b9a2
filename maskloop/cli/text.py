"""Text on its way in from a file, and out to a terminal."""

import re
import sys
from pathlib import Path

from maskloop import limits
from maskloop.errors import ArgumentError
from maskloop.grammar.spec.bounds import bounded_text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def read(name: str) -> str:
    """The text of a constraint's file. Raises `ArgumentError` or `ConstraintError`."""
    try:
        with Path(name).expanduser().open("rb") as file:
            text = bounded_text(file.read(limits.CONSTRAINT_BYTES + 1), f"file {name}")
    except OSError as error:
        hint = "; this takes a file's name, not its contents" if name.lstrip().startswith("{") else ""
        raise ArgumentError(f"can't read {name}: {error.strerror}{hint}") from None
    if not text.strip():
        raise ArgumentError(f"the file {name} is empty")
    return text


def print_lines(*lines: str) -> None:
    for line in lines:
        print(one_line(line))


def say(message: str) -> None:
    print(one_line(message), file=sys.stderr, flush=True)


def one_line(text: str) -> str:
    return shown(text).replace("\n", "\\n")


def shown(text: str) -> str:
    """The text with control characters escaped, so that a terminal doesn't obey them. Tabs and newlines are kept."""
    return _CONTROL.sub(lambda control: f"\\u{ord(control[0]):04x}", text)
