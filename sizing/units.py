"""Sizes as people write and read them."""

import re

from maskloop.errors import ArgumentError

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_LEAST = 2**20
"""A smaller size is most likely a number whose unit was left out."""


def parse_bytes(size: int | str, least: int = _LEAST) -> int:
    """A count of bytes, or text such as "8GiB" or "5.6 GB". A bare "8G" is binary, as Docker and systemd read it."""
    count = size
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups()
        decimal = size.strip().lower().endswith("b") and not binary
        count = int(float(number) * (1000 if decimal else 1024) ** " kmgt".index((prefix or " ").lower()))
    if isinstance(count, bool) or not isinstance(count, int | float) or not least <= count < 2**64:
        raise ArgumentError(f"memory must be a size of 1 MiB or more, such as '8GiB' or '500MB', not {size!r:.40}")
    return int(count)


def show_bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:,.1f} {'KMGT'[power - 1]}iB" if power else f"{count} B"


def spell_bytes(count: int) -> str:
    """The exact count beside the rounded one, for errors in which two sizes may be close."""
    return f"{count:,} bytes ({show_bytes(count)})"
