"""The ways, other than JSON, in which models write a call's arguments. Neither has escapes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tags:
    """Each argument is `key`, its name, then `text` and a bare string or else `json` and JSON, then `end`."""

    key: str
    text: str
    json: str
    end: str


@dataclass(frozen=True)
class Quotes:
    """JSON with bare keys, no spaces, and `mark` around each string."""

    mark: str


Notation = Tags | Quotes | None
"""None is JSON."""
