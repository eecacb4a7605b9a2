"""Sets of characters, as integers: bit `n` stands for code point `n`, so `&`, `|` and `~` are the set operations.
Negative integers have endless leading ones, so a set such as "all but a quote" is as small as its complement."""

import functools
import re
import sys
from array import array
from typing import Any

from maskloop.grammar.compile.rules import spelt

Charset = int

ALL: Charset = -1
ASCII: Charset = (1 << 128) - 1


def of(characters: str) -> Charset:
    return sum(1 << ord(character) for character in set(characters))


def span(low: int, high: int) -> Charset:
    return -(1 << low) if high >= sys.maxunicode else (2 << high) - (1 << low)


@functools.lru_cache(1024)
def spans(charset: Charset) -> tuple[tuple[int, int], ...]:
    """The first and last code point of each run, without those that UTF-8 can't encode."""
    changes = [bit.start() for bit in re.finditer("1", f"{charset ^ charset << 1:b}"[::-1])]
    runs = zip(changes[::2], [*changes[1::2], sys.maxunicode + 1], strict=False)
    encodable = (0, 0xD7FF), (0xE000, sys.maxunicode)
    parts = ((max(start, low), min(stop - 1, high)) for start, stop in runs for low, high in encodable)
    return tuple((low, high) for low, high in parts if low <= high)


def members(charset: Charset) -> str:
    """Writes the set as it stands between a class's brackets, for `re` and for xgrammar alike."""
    return "".join(spelt(low) if low == high else f"{spelt(low)}-{spelt(high)}" for low, high in spans(charset))


def written(charset: Charset) -> str:
    """Writes the set as one item of a regex."""
    if charset < 0 and spans(~charset):
        return f"[^{members(~charset)}]"
    return f"[{members(charset)}]" if spans(charset) else "(?!)"


@functools.lru_cache(64)
def matching(runs: Any) -> Charset:
    """The characters in the runs that a compiled pattern finds. Each engine knows its own Unicode tables best."""
    every = array("I", range(sys.maxunicode + 1)).tobytes().decode(f"utf-32-{sys.byteorder[0]}e", "surrogatepass")
    return sum(span(run.start(), run.end() - 1) for run in runs.finditer(every))


@functools.lru_cache(1024)
def in_any_case(charset: Charset, *, ascii_only: bool) -> Charset:
    if not spans(charset):
        return charset
    folded = re.compile(f"[{members(charset)}]", re.IGNORECASE | (re.ASCII if ascii_only else 0))
    return charset | of("".join(folded.findall(_cased_characters())))


@functools.cache
def _cased_characters() -> str:
    return "".join(c for c in map(chr, range(0x20000)) if c.lower() != c or c.upper() != c)
