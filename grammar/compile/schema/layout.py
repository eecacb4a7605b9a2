"""How JSON is spelt: the escapes in a string, and the whitespace and punctuation around values."""

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from maskloop.grammar.compile.regular import charsets, writing
from maskloop.grammar.compile.rules import Rules, Run, literal
from maskloop.grammar.compile.schema.nodes import Goal
from maskloop.grammar.match.keys.listing import Punctuation

QUOTE = literal('"')
MUST_ESCAPE = charsets.span(0, 0x1F) | charsets.of('"\\')

_SHORT = {'"': '"', "\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_PRINTABLE = charsets.span(0x20, 0x7E)
_SURROGATES = charsets.span(0xD800, 0xDFFF)


class StringWriter(writing.RuleWriter):
    """Writes what follows a string's opening quote. Where only some characters will do, printable ASCII is written as
    itself. Half a surrogate pair is never written."""

    end = QUOTE

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self._escape = functools.cache(self._new_escape)

    def spellings(self, charset: charsets.Charset, *, copied: bool = False) -> Run:
        return (*super().spellings(charset & ~MUST_ESCAPE, copied=copied), *self.escape(charset))

    def escape(self, charset: charsets.Charset) -> Run:
        """The rule for the escapes of the set's characters, or no symbol if none of them has an escape."""
        return self._escape(charset if charset == charsets.ALL else charset & (MUST_ESCAPE | ~_PRINTABLE))

    def _new_escape(self, charset: charsets.Charset) -> Run:
        coded = charset if charset == charsets.ALL else charset & ~_PRINTABLE
        short = charsets.of("".join(_SHORT[c] for c in _SHORT if (coded | charset & MUST_ESCAPE) >> ord(c) & 1))
        ways = [writing.terminal(short)] if short else []
        if basic := coded & charsets.span(0, 0xFFFF) & ~_SURROGATES:
            ways.append((*literal("u"), *self._hex(basic, 4)))
        ways += self._pairs(coded >> 0x10000)
        return (self.rules.rule((*literal("\\"), self.rules.rule(*ways))),) if ways else ()

    def _pairs(self, astral: charsets.Charset) -> Iterator[Run]:
        every = (1 << 1024) - 1
        groups = {every: every} if astral == charsets.ALL else _grouped(astral, 1024, 1024)
        for lows, highs in groups.items():
            yield *literal("u"), *self._hex(highs << 0xD800, 4), *literal("\\u"), *self._hex(lows << 0xDC00, 4)

    def _hex(self, numbers: int, width: int) -> Run:
        if not width:
            return ()
        ways = []
        for rest, firsts in _grouped(numbers, 16, 16 ** (width - 1)).items():
            digits = (firsts & 0x3FF) << ord("0") | firsts >> 10 << ord("A") | firsts >> 10 << ord("a")
            ways.append((*writing.terminal(digits), *self._hex(rest, width - 1)))
        return ways[0] if len(ways) == 1 else (self.rules.rule(*ways),)


@functools.lru_cache(256)
def _grouped(bits: int, count: int, size: int) -> dict[int, int]:
    """Cuts `bits` into `count` blocks of `size`, and maps each block but 0 to a bit set of the places that hold it."""
    places: dict[int, int] = defaultdict(int)
    for place in range(count):
        if not bits:
            break
        if block := bits & (1 << size) - 1:
            places[block] |= 1 << place
        bits >>= size
    return places


@dataclass(frozen=True)
class Layout:
    rules: Rules
    value: Callable[[Goal], int]
    """Gives the rule for the values that meet a goal."""
    spaces: int | None
    """The longest run of whitespace, or None for the fixed layout."""
    extra_keys: bool
    key_start: Run = QUOTE
    braces: tuple[Run, Run] = literal("{"), literal("}")

    @property
    def flexible(self) -> bool:
        return self.spaces is not None

    @cached_property
    def gap(self) -> Run:
        """Optional whitespace. Two gaps must never be adjacent, or the run could be twice as long."""
        return self.rules.repeat(writing.terminal(charsets.of(" \t\n\r"))[0], 0, self.spaces or 0)

    @property
    def punctuation(self) -> Punctuation:
        return Punctuation("," if self.flexible else ", ", '"', "", ":", '"')

    def key_spellings(self, key: str) -> list[str]:
        """The ways to write what follows `key_start`, up to the end of the key."""
        return [text[1:] for text in self.spellings(key)]

    def member(self, value: int) -> Run:
        """All that lies between a key and the next comma."""
        run = (*self.gap, *self.separator(":"), value, *self.gap)
        return (self.rules.rule(run),) if self.flexible else run

    def separator(self, mark: str) -> Run:
        """A comma or a colon, and what follows it."""
        return (*literal(mark), *self.gap) if self.flexible else literal(f"{mark} ")

    def spellings(self, value: object) -> list[str]:
        plain = json.dumps(value, ensure_ascii=False)
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
            return [plain, str(int(value))]
        return [plain, json.dumps(value)] if self.flexible and not plain.isascii() else [plain]
