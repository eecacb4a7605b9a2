"""From a regex to a tree, by way of the private parser of `re`, so that the two never disagree on syntax. No other
module imports that parser, or knows its opcodes."""

import itertools
import re
import warnings
from dataclasses import dataclass, replace
from re import _parser
from typing import Any

from maskloop import limits
from maskloop.grammar.compile.regular import charsets, pattern
from maskloop.grammar.compile.regular import tree as trees
from maskloop.grammar.compile.regular.tree import Ahead, Behind, Chars, Concat, Either, Repeat, Tree, concat, either

_NEWLINE = charsets.of("\n")
_DIGITS = charsets.of("0123456789")
_GREED = {"MIN_REPEAT": "?", "POSSESSIVE_REPEAT": "+"}
_CATEGORIES = {"DIGIT": r"\d+", "SPACE": r"\s+", "WORD": r"\w+"}


@dataclass(frozen=True)
class _RegexScope:
    flags: int
    negated: bool = False
    last: bool = True
    """Whether the match must end where this part of the regex does."""
    all_digits: bool = False
    """Whether `\\d` allows the digits of every script. Otherwise a model may write only ASCII ones for it."""

    def within(self, added: int, removed: int) -> "_RegexScope":
        flags = self.flags & ~re.ASCII if added & re.UNICODE else self.flags
        return replace(self, flags=(flags | added) & ~removed)

    def in_lookaround(self, holds: bool) -> "_RegexScope":
        return replace(self, negated=self.negated == holds, last=False)


def parse(source: str) -> tuple[Tree, bool]:
    """Returns the tree, and whether it is exact. What no automaton can do (a backreference, a long lookbehind, an
    atomic group) becomes something that matches more. Raises `re.error`."""
    parsed, builder = _parsed_by_re(source), _TreeBuilder()
    return builder.sequence(parsed, _RegexScope(parsed.state.flags)), not builder.approximations


def spelt_out(source: str) -> str:
    """The same regex with every class spelt out, for an engine whose `\\w` and `{e}` mean other things."""
    parsed = _parsed_by_re(source)
    return _plain(parsed, _RegexScope(parsed.state.flags, last=False))


def _parsed_by_re(source: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return _parser.parse(source)
    except (OverflowError, ValueError) as error:
        raise re.error(str(error)) from None


def _plain(parts: Any, scope: _RegexScope) -> str:
    return "".join(_plain_part(str(op), value, scope) for op, value in parts or ())


def _plain_part(op: str, value: Any, scope: _RegexScope) -> str:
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
            return f"(?{'<' * (value[0] < 0)}{'!='[holds]}{_plain(value[1], scope.in_lookaround(holds))})"
        case "ATOMIC_GROUP":
            return f"(?>{_plain(value, scope)})"
        case "GROUPREF":
            return f"(?{'i' * bool(scope.flags & re.IGNORECASE)}:\\g<{value}>)"
        case "GROUPREF_EXISTS":
            return f"(?({value[0]}){_plain(value[1], scope)}|{_plain(value[2], scope)})"
    return trees.source_of(_TreeBuilder().sequence([(op, value)], scope))


class _TreeBuilder:
    def __init__(self) -> None:
        self.approximations = 0
        self._groups: dict[int, tuple[Any, int]] = {}

    def sequence(self, parts: Any, scope: _RegexScope) -> Tree:
        inner, final = replace(scope, last=False), len(parts) - 1
        items = [self.part(str(op), value, scope if n == final else inner) for n, (op, value) in enumerate(parts)]
        return concat(*items)

    def part(self, op: str, value: Any, scope: _RegexScope) -> Tree:
        match op:
            case "LITERAL" | "NOT_LITERAL":
                charset = _cased(1 << value, scope.flags)
                return Chars(charset if op == "LITERAL" else ~charset)
            case "ANY":
                return Chars(charsets.ALL if scope.flags & re.DOTALL else ~_NEWLINE)
            case "IN":
                return Chars(_class(value, scope))
            case "BRANCH":
                return Either(tuple([self.sequence(branch, scope) for branch in value[1]]))
            case "SUBPATTERN":
                group, added, removed, parts = value
                self._groups[group] = parts, scope.within(added, removed).flags
                return self.sequence(parts, scope.within(added, removed))
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                self.approximations += op == "POSSESSIVE_REPEAT"
                low, high, parts = value
                item = self.sequence(parts, replace(scope, last=False))
                return Repeat(item, low, None if high == _parser.MAXREPEAT else high, lazy=op == "MIN_REPEAT")
            case "AT":
                return _anchor(str(value), scope)
            case "ASSERT" | "ASSERT_NOT":
                return self.lookaround(value[0], value[1], op == "ASSERT", scope)
            case "FAILURE":
                return Either(())
        self.approximations += 1
        if op == "ATOMIC_GROUP":
            return self.sequence(value, scope)
        if op == "GROUPREF_EXISTS":
            return either(*(self.sequence(branch or [], scope) for branch in value[1:]))
        # A backreference matches only what its group can, if that means the same anywhere and refers to no other.
        parts, flags = self._groups[value]
        if re.search(r"\((AT|ASSERT|GROUPREF|SUBPATTERN)", repr(parts)) or scope.flags & ~flags & re.IGNORECASE:
            return trees.ANYTHING
        return self.sequence(parts, _RegexScope(flags, last=False))

    def lookaround(self, direction: int, parts: Any, holds: bool, scope: _RegexScope) -> Tree:
        before = self.approximations
        item = self.sequence(parts, scope.in_lookaround(holds))
        if self.approximations == before:
            if direction > 0:
                return Ahead(item, holds)
            if isinstance(item, Chars):
                return Behind((item.charset,), holds)
        self.approximations += 1
        return trees.EMPTY


def _class(items: Any, scope: _RegexScope) -> charsets.Charset:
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


def _category(name: str, flags: int) -> charsets.Charset:
    return charsets.matching(re.compile(_CATEGORIES[name], flags & re.ASCII))


def _cased(charset: charsets.Charset, flags: int) -> charsets.Charset:
    return charsets.in_any_case(charset, ascii_only=bool(flags & re.ASCII)) if flags & re.IGNORECASE else charset


def _anchor(name: str, scope: _RegexScope) -> Tree:
    lines = scope.flags & re.MULTILINE
    if name.startswith("AT_BEGINNING"):
        return Behind((~_NEWLINE,), holds=False) if lines and name == "AT_BEGINNING" else trees.START
    if name == "AT_END_STRING" or (name == "AT_END" and scope.last and not lines):
        return trees.END
    if name == "AT_END":
        last_newline = concat(trees.optional(Chars(_NEWLINE)), trees.END)
        return Ahead(Chars(~_NEWLINE), holds=False) if lines else Ahead(last_newline, True)
    word, alike = _category("WORD", scope.flags), name == "AT_NON_BOUNDARY"
    return either(*(concat(Behind((word,), was), Ahead(Chars(word), was == alike)) for was in (True, False)))


class BeyondMasksError(Exception):
    """No automaton can follow the regex. The message names the feature at fault, and the way out."""


def parse_exactly(source: str) -> tuple[Tree, bool]:
    """Returns an exact tree for a Lark terminal, with alternatives in the order that `re` tries them, and whether it
    can match without taking a character. Raises `re.error` and `BeyondMasksError`."""
    parsed = _parsed_by_re(pattern.from_python(source))
    builder = _ExactTreeBuilder({int(group) for group in re.findall(r"\(GROUPREF, (\d+)\)", repr(parsed))})
    scope = _RegexScope(parsed.state.flags, last=False, all_digits=True)
    return builder.sequence(parsed, scope), not parsed.getwidth()[0]


class _ExactTreeBuilder(_TreeBuilder):
    def __init__(self, referred: set[int]) -> None:
        super().__init__()
        self._referred = referred
        self._captured: dict[int, tuple[charsets.Charset, ...]] = {}

    def sequence(self, parts: Any, scope: _RegexScope) -> Tree:
        """What follows a group that is referred back to is written once for each text that the group can match."""
        at = next((n for n, (op, it) in enumerate(parts) if str(op) == "SUBPATTERN" and it[0] in self._referred), None)
        if at is None:
            return super().sequence(parts, scope)
        group, options = parts[at][1][0], []
        for text in _runs(super().sequence(parts[at : at + 1], scope), "a group that is referred back to", single=True):
            self._captured[group] = text
            options.append(concat(*map(Chars, text), self.sequence(parts[at + 1 :], scope)))
        self._captured.pop(group, None)
        return concat(super().sequence(parts[:at], scope), Either(tuple(options)))

    def part(self, op: str, value: Any, scope: _RegexScope) -> Tree:
        if op == "GROUPREF" and value in self._captured:
            return concat(*[self.part("LITERAL", one.bit_length() - 1, scope) for one in self._captured[value]])
        if op == "POSSESSIVE_REPEAT" and isinstance(item := self.sequence(value[2], scope), Chars):
            greedy = super().part("MAX_REPEAT", value, scope)
            most = [Repeat(item, value[1], value[1])] if isinstance(greedy, Repeat) and greedy.high is not None else []
            return Either((*most, concat(greedy, Ahead(item, holds=False))))
        if op in ("POSSESSIVE_REPEAT", "ATOMIC_GROUP"):
            raise BeyondMasksError("an atomic or possessive group; use a plain one")
        if op in ("GROUPREF", "GROUPREF_EXISTS"):
            raise BeyondMasksError(
                "a reference to a group that may have been skipped or repeated; list the cases with |"
            )
        return super().part(op, value, scope)

    def lookaround(self, direction: int, parts: Any, holds: bool, scope: _RegexScope) -> Tree:
        item = self.sequence(parts, scope.in_lookaround(holds))
        if direction > 0:
            return Ahead(item, holds)
        tests = tuple(Behind(run, holds) for run in _runs(item, "a lookbehind", single=False))
        return Either(tests) if holds else Concat(tests)


def _runs(tree: Tree, what: str, *, single: bool) -> list[tuple[charsets.Charset, ...]]:
    """Lists each way to match `tree`, as a charset for each character. With `single`, each charset has one member."""
    runs: list[tuple[charsets.Charset, ...]] | None = None
    most = limits.LARK_CHOICES
    match tree:
        case Chars(charset) if single:
            codes = (code for low, high in charsets.spans(charset) for code in range(low, high + 1))
            runs = [(1 << code,) for code in itertools.islice(codes, most + 1)]
        case Chars(charset):
            runs = [(charset,)]
        case Either(items):
            runs = [run for item in items for run in _runs(item, what, single=single)]
        case Concat(items):
            ways = itertools.product(*[_runs(item, what, single=single) for item in items])
            runs = [sum(way, ()) for way in itertools.islice(ways, most + 1)]
        case Repeat(item, low, int(high), lazy) if high <= most:
            counts = range(low, high + 1) if lazy else range(high, low - 1, -1)
            runs = _runs(Either(tuple(Concat((item,) * count) for count in counts)), what, single=single)
    if runs is None or len(runs) > most:
        raise BeyondMasksError(f"{what} that is not a choice of up to {most} fixed texts; simplify it")
    return runs
