"""From a regex to a tree, by way of Python's own parser, so that the two never disagree on syntax.

What no automaton can do (a backreference, a long lookbehind, an atomic group) becomes something that matches more,
and the tree is then not exact.
"""

import re
import warnings
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from maskloop.grammar.compile.regular import charsets
from maskloop.grammar.compile.regular.charsets import ALL, Charset
from maskloop.grammar.compile.regular.tree import (
    ANYTHING,
    EMPTY,
    END,
    START,
    Ahead,
    Behind,
    Chars,
    Either,
    Repeat,
    Tree,
    either,
    optional,
    sequence,
    source_of,
)

_parser: Any = import_module("re._parser")
_NEWLINE = charsets.of("\n")
_DIGITS = charsets.of("0123456789")
_GREED = {"MIN_REPEAT": "?", "POSSESSIVE_REPEAT": "+"}
_CATEGORIES = {"DIGIT": r"\d+", "SPACE": r"\s+", "WORD": r"\w+"}


@dataclass(frozen=True)
class Scope:
    flags: int
    negated: bool = False
    last: bool = True
    """Whether the match must end where this part does."""
    all_digits: bool = False
    """Whether `\\d` has the digits of every script even where it produces one."""

    def within(self, added: int, removed: int) -> "Scope":
        flags = self.flags & ~re.ASCII if added & re.UNICODE else self.flags
        return replace(self, flags=(flags | added) & ~removed)

    def looking(self, holds: bool) -> "Scope":
        return replace(self, negated=self.negated == holds, last=False)


def parse(source: str) -> tuple[Tree, bool]:
    """The tree, and whether it is exact. Raises `re.error`."""
    parsed, reader = parsed_by_re(source), Reader()
    return reader.sequence(parsed, Scope(parsed.state.flags)), not reader.guesses


def plainly(source: str) -> str:
    """The same regex with every class spelt out, for an engine whose `\\w` and `{e}` mean other things."""
    parsed = parsed_by_re(source)
    return _plain(parsed, Scope(parsed.state.flags, last=False))


def parsed_by_re(source: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return _parser.parse(source)
    except (OverflowError, ValueError) as error:
        raise re.error(str(error)) from None


def _plain(parts: Any, scope: Scope) -> str:
    return "".join(_plain_part(str(op), value, scope) for op, value in parts or ())


def _plain_part(op: str, value: Any, scope: Scope) -> str:
    match op:
        case "BRANCH":
            return f"(?:{'|'.join(_plain(branch, scope) for branch in value[1])})"
        case "SUBPATTERN":
            return f"({'' if value[0] else '?:'}{_plain(value[3], scope.within(value[1], value[2]))})"
        case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
            high = "" if value[1] == _parser.MAXREPEAT else value[1]
            return f"(?:{_plain(value[2], scope)}){{{value[0]},{high}}}{_GREED.get(op, '')}"
        case "ASSERT" | "ASSERT_NOT":
            holds = op == "ASSERT"
            return f"(?{'<' * (value[0] < 0)}{'!='[holds]}{_plain(value[1], scope.looking(holds))})"
        case "ATOMIC_GROUP":
            return f"(?>{_plain(value, scope)})"
        case "GROUPREF":
            return f"(?{'i' * bool(scope.flags & re.IGNORECASE)}:\\g<{value}>)"
        case "GROUPREF_EXISTS":
            return f"(?({value[0]}){_plain(value[1], scope)}|{_plain(value[2], scope)})"
    return source_of(Reader().sequence([(op, value)], scope))


class Reader:
    def __init__(self) -> None:
        self.guesses = 0
        self._groups: dict[int, tuple[Any, int]] = {}

    def sequence(self, parts: Any, scope: Scope) -> Tree:
        inner, final = replace(scope, last=False), len(parts) - 1
        return sequence(
            *[self.part(str(op), value, scope if n == final else inner) for n, (op, value) in enumerate(parts)]
        )

    def part(self, op: str, value: Any, scope: Scope) -> Tree:
        match op:
            case "LITERAL" | "NOT_LITERAL":
                charset = _cased(1 << value, scope.flags)
                return Chars(charset if op == "LITERAL" else ~charset)
            case "ANY":
                return Chars(ALL if scope.flags & re.DOTALL else ~_NEWLINE)
            case "IN":
                return Chars(_class(value, scope))
            case "BRANCH":
                return Either(tuple([self.sequence(branch, scope) for branch in value[1]]))
            case "SUBPATTERN":
                group, added, removed, parts = value
                self._groups[group] = parts, scope.within(added, removed).flags
                return self.sequence(parts, scope.within(added, removed))
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                self.guesses += op == "POSSESSIVE_REPEAT"
                low, high, parts = value
                item = self.sequence(parts, replace(scope, last=False))
                return Repeat(item, low, None if high == _parser.MAXREPEAT else high, lazy=op == "MIN_REPEAT")
            case "AT":
                return _anchor(str(value), scope)
            case "ASSERT" | "ASSERT_NOT":
                return self.lookaround(value[0], value[1], op == "ASSERT", scope)
            case "FAILURE":
                return Either(())
        self.guesses += 1
        return self._guess(op, value, scope)

    def lookaround(self, direction: int, parts: Any, holds: bool, scope: Scope) -> Tree:
        before = self.guesses
        item = self.sequence(parts, scope.looking(holds))
        if self.guesses == before:
            if direction > 0:
                return Ahead(item, holds)
            if isinstance(item, Chars):
                return Behind(item.charset, holds)
        self.guesses += 1
        return EMPTY

    def _guess(self, op: str, value: Any, scope: Scope) -> Tree:
        if op == "ATOMIC_GROUP":
            return self.sequence(value, scope)
        if op == "GROUPREF_EXISTS":
            return either(*(self.sequence(branch or [], scope) for branch in value[1:]))
        # A backreference matches only what its group can.
        group, flags = self._groups[value]
        if not _is_portable(group) or scope.flags & ~flags & re.IGNORECASE:
            return ANYTHING
        return self.sequence(group, Scope(flags, last=False))


def _is_portable(parts: Any) -> bool:
    """Whether it means the same wherever it is written, and refers to no other group."""
    return not re.search(r"\((AT|ASSERT|GROUPREF|SUBPATTERN)", repr(parts))


def _class(items: Any, scope: Scope) -> Charset:
    negated = str(items[0][0]) == "NEGATE"
    listed = shorthands = 0
    for op, value in items[negated:]:
        if str(op) != "CATEGORY":
            listed |= charsets.span(*value) if str(op) == "RANGE" else 1 << value
        elif str(value) == "CATEGORY_DIGIT" and not (negated or scope.negated or scope.all_digits):
            shorthands |= _DIGITS  # Nobody who asks for digits wants a model to pick Tamil ones.
        else:
            charset = _category(str(value).rpartition("_")[2], scope.flags)
            shorthands |= ~charset if "_NOT_" in str(value) else charset
    charset = _cased(listed, scope.flags) | shorthands
    return ~charset if negated else charset


def _category(name: str, flags: int) -> Charset:
    return charsets.matching(re.compile(_CATEGORIES[name], flags & re.ASCII))


def _cased(charset: Charset, flags: int) -> Charset:
    return charsets.in_any_case(charset, ascii_only=bool(flags & re.ASCII)) if flags & re.IGNORECASE else charset


def _anchor(name: str, scope: Scope) -> Tree:
    lines = scope.flags & re.MULTILINE
    if name.startswith("AT_BEGINNING"):
        return Behind(~_NEWLINE, holds=False) if lines and name == "AT_BEGINNING" else START
    if name == "AT_END_STRING" or (name == "AT_END" and scope.last and not lines):
        return END
    if name == "AT_END":
        return Ahead(Chars(~_NEWLINE), holds=False) if lines else Ahead(sequence(optional(Chars(_NEWLINE)), END), True)
    word, alike = _category("WORD", scope.flags), name == "AT_NON_BOUNDARY"
    return either(*(sequence(Behind(word, was), Ahead(Chars(word), was == alike)) for was in (True, False)))
