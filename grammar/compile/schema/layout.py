"""What the rules for arrays and objects need from the lowering that calls them."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from maskloop.grammar.compile.regular import charsets
from maskloop.grammar.compile.regular.writing import terminal
from maskloop.grammar.compile.rules import Rules, Run, literal
from maskloop.grammar.compile.schema.escapes import QUOTE
from maskloop.grammar.compile.schema.nodes import Goal
from maskloop.grammar.match.keys.listing import Punctuation


@dataclass(frozen=True)
class Layout:
    rules: Rules
    value: Callable[[Goal], int]
    """The rule for the values that meet a goal."""
    spaces: int | None
    """The longest run of whitespace, or None for the fixed layout."""
    extra_keys: bool

    @property
    def flexible(self) -> bool:
        return self.spaces is not None

    @cached_property
    def gap(self) -> Run:
        """Room for whitespace. No two may meet, or the run would be twice as long."""
        return self.rules.repeat(terminal(charsets.of(" \t\n\r"))[0], 0, self.spaces or 0)

    @property
    def braces(self) -> tuple[Run, Run]:
        return literal("{"), literal("}")

    @property
    def key_start(self) -> Run:
        return QUOTE

    @property
    def punctuation(self) -> Punctuation:
        return Punctuation("," if self.flexible else ", ", '"', "", ":", '"')

    def key_spellings(self, key: str) -> list[str]:
        """What follows `key_start`."""
        return [text[1:] for text in self.spellings(key)]

    def member(self, value: int) -> Run:
        """All that lies between a key and the next comma."""
        run = (*self.gap, *self.separator(":"), value, *self.gap)
        return (self.rules.rule(run),) if self.flexible else run

    def separator(self, mark: str) -> Run:
        """A comma or a colon, and what follows it."""
        return (*literal(mark), *self.gap) if self.flexible else literal(f"{mark} ")

    def spellings(self, value: object) -> list[str]:
        """Of a scalar."""
        plain = json.dumps(value, ensure_ascii=False)
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
            return [plain, str(int(value))]
        return [plain, json.dumps(value)] if self.flexible and not plain.isascii() else [plain]
