"""A terminal's regex as a tree that matches exactly what it does, with its options in the order that `re` tries."""

import itertools
import re
from dataclasses import replace
from typing import Any

from maskloop import limits
from maskloop.grammar.compile.regular import charsets, dialects
from maskloop.grammar.compile.regular.charsets import Charset
from maskloop.grammar.compile.regular.parsing import Reader, Scope, parsed_by_re
from maskloop.grammar.compile.regular.tree import Ahead, Chars, Either, Preceded, Repeat, Sequence, Tree, sequence, walk

_SMALL_COUNT = 12


class BeyondMasksError(Exception):
    """It says what the regex has that no automaton can follow, and the way out."""


def parse(source: str) -> tuple[Tree, bool]:
    """The tree, and whether it can match without taking a character. Raises `re.error` and `BeyondMasksError`."""
    parsed = parsed_by_re(dialects.from_python(source))
    reader = _ExactReader({int(group) for group in re.findall(r"\(GROUPREF, (\d+)\)", repr(parsed))})
    return reader.sequence(parsed, Scope(parsed.state.flags, last=False, all_digits=True)), not parsed.getwidth()[0]


def is_lazy(tree: Tree) -> bool:
    return any(isinstance(part, Repeat) and part.lazy for part in walk(tree))


def counts_far(tree: Tree) -> bool:
    return any(isinstance(part, Repeat) and (part.high or part.low) > _SMALL_COUNT for part in walk(tree))


def uncounted(tree: Tree, times: int = 1) -> Tree:
    """With `*` or `+` for each count that is too large to unroll. It is `tree` itself if there is none."""
    if isinstance(tree, Repeat):
        is_large = times * (count := tree.high or tree.low or 1) > limits.LARK_COUNT
        item = uncounted(tree.item, times if is_large else times * count)
        if is_large:
            return replace(tree, item=item, low=min(tree.low, 1), high=None)
        return tree if item is tree.item else replace(tree, item=item)
    if isinstance(tree, Sequence | Either):
        items = tuple([uncounted(item, times) for item in tree.items])
        return tree if items == tree.items else replace(tree, items=items)
    return tree


class _ExactReader(Reader):
    def __init__(self, referred: set[int]) -> None:
        super().__init__()
        self._referred = referred
        self._captured: dict[int, tuple[Charset, ...]] = {}

    def sequence(self, parts: Any, scope: Scope) -> Tree:
        """What follows a group that is referred back to is written once for each text that the group can match."""
        at = next((n for n, (op, it) in enumerate(parts) if str(op) == "SUBPATTERN" and it[0] in self._referred), None)
        if at is None:
            return super().sequence(parts, scope)
        group, options = parts[at][1][0], []
        for text in _runs(super().sequence(parts[at : at + 1], scope), "a group that is referred back to", single=True):
            self._captured[group] = text
            options.append(sequence(*map(Chars, text), self.sequence(parts[at + 1 :], scope)))
        self._captured.pop(group, None)
        return sequence(super().sequence(parts[:at], scope), Either(tuple(options)))

    def part(self, op: str, value: Any, scope: Scope) -> Tree:
        if op == "GROUPREF" and value in self._captured:
            return sequence(*[self.part("LITERAL", one.bit_length() - 1, scope) for one in self._captured[value]])
        if op == "POSSESSIVE_REPEAT" and isinstance(item := self.sequence(value[2], scope), Chars):
            greedy = super().part("MAX_REPEAT", value, scope)
            most = [Repeat(item, value[1], value[1])] if isinstance(greedy, Repeat) and greedy.high is not None else []
            return Either((*most, sequence(greedy, Ahead(item, holds=False))))
        if op in ("POSSESSIVE_REPEAT", "ATOMIC_GROUP"):
            raise BeyondMasksError("an atomic or possessive group; use a plain one")
        if op in ("GROUPREF", "GROUPREF_EXISTS"):
            raise BeyondMasksError(
                "a reference to a group that may have been skipped or repeated; list the cases with |"
            )
        return super().part(op, value, scope)

    def lookaround(self, direction: int, parts: Any, holds: bool, scope: Scope) -> Tree:
        item = self.sequence(parts, scope.looking(holds))
        if direction > 0:
            return Ahead(item, holds)
        tests = tuple(Preceded(run, holds) for run in _runs(item, "a lookbehind", single=False))
        return Either(tests) if holds else Sequence(tests)


def _runs(tree: Tree, what: str, *, single: bool) -> list[tuple[Charset, ...]]:
    """Each way to match it, as a set for each character. With `single`, each set has one member."""
    runs: list[tuple[Charset, ...]] | None = None
    most = limits.LARK_CHOICES
    match tree:
        case Chars(charset) if single:
            codes = (code for low, high in charsets.spans(charset) for code in range(low, high + 1))
            runs = [(1 << code,) for code in itertools.islice(codes, most + 1)]
        case Chars(charset):
            runs = [(charset,)]
        case Either(items):
            runs = [run for item in items for run in _runs(item, what, single=single)]
        case Sequence(items):
            ways = itertools.product(*[_runs(item, what, single=single) for item in items])
            runs = [sum(way, ()) for way in itertools.islice(ways, most + 1)]
        case Repeat(item, low, int(high), lazy) if high <= most:
            counts = range(low, high + 1) if lazy else range(high, low - 1, -1)
            runs = _runs(Either(tuple(Sequence((item,) * count) for count in counts)), what, single=single)
    if runs is None or len(runs) > most:
        raise BeyondMasksError(f"{what} that is not a choice of up to {most} fixed texts; simplify it")
    return runs
