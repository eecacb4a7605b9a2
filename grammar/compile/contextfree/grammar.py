"""A grammar whose terminals are sets of characters, and a test of whether a text fits it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeVar, cast

from maskloop.grammar.compile.gbnf import GbnfParser
from maskloop.grammar.compile.regular import charsets
from maskloop.grammar.compile.regular.charsets import Charset
from maskloop.grammar.compile.regular.writing import RuleWriter, terminal
from maskloop.grammar.compile.rules import Rules, Run, productive_rules

T = TypeVar("T")

Alternative = tuple[int, ...]

_REMEMBERED_STEPS = 1024
"""Free text comes back to the same few sets of items, so a check keeps this many of them worked out."""


class _Callers(list["_Item"]):
    """The items that go on once a rule has ended. It is equal only to itself."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


_Item = tuple[int, int, int, _Callers]
"""A rule, the index of one of its alternatives, how many symbols of that have been read, and who waits for its end."""


@dataclass(frozen=True, eq=False)
class CharacterGrammar:
    """A symbol is a number. It names either a rule in `bodies` or a set of characters in `classes`."""

    root: int
    bodies: Mapping[int, list[Alternative]]
    classes: Mapping[int, Charset]

    @cached_property
    def optional(self) -> set[int]:
        """The rules that match the empty text."""
        symbols = range(max(self.root, *self.bodies, *self.classes) + 1)
        return productive_rules([[set(run) for run in self.bodies.get(symbol, ())] for symbol in symbols])

    def settle(self, values: dict[int, T], of_rule: Callable[[int], T]) -> None:
        """Sets `values[rule]` to `of_rule(rule)`, again whenever one that it uses has changed, until none changes."""
        users = defaultdict(set)
        for rule, body in self.bodies.items():
            for symbol in {symbol for run in body for symbol in run}:
                users[symbol].add(rule)
        pending = dict.fromkeys(sorted(self.bodies))
        while pending:
            rule, _ = pending.popitem()
            if (value := of_rule(rule)) != values[rule]:
                values[rule] = value
                pending |= dict.fromkeys(users[rule])

    def accepts(self, text: str) -> bool:
        """Earley's recogniser. A rule that ends by calling another passes its callers on, so loops take linear time."""
        expand, outermost = lru_cache(_REMEMBERED_STEPS)(self._expand), _Callers()
        kernel = frozenset(self._starts(self.root, outermost))
        for code in map(ord, text):
            kernel = frozenset(item for charset, item in expand(kernel)[0] if charset >> code & 1)
        return outermost in expand(kernel)[1]

    def _starts(self, rule: int, callers: _Callers) -> Iterable[_Item]:
        return ((rule, index, 0, callers) for index in range(len(self.bodies[rule])))

    def _expand(self, kernel: frozenset[_Item]) -> tuple[list[tuple[Charset, _Item]], set[_Callers]]:
        """Follows the items as far as they go without reading. Returns each class that can be read next, with the item
        that follows it, and the callers whose rule has ended."""
        reads, ended, called = [], set[_Callers](), defaultdict[int, _Callers](_Callers)
        seen, pending = set(kernel), list(kernel)
        while pending:
            rule, index, at, callers = pending.pop()
            run, onward, reached = self.bodies[rule][index], (rule, index, at + 1, callers), list[_Item]()
            if at == len(run):
                ended.add(callers)
                reached += callers
            elif run[at] in self.classes:
                reads.append((self.classes[run[at]], onward))
            elif at + 1 == len(run):
                reached += self._starts(run[at], callers)
            else:
                called[run[at]].append(onward)
                # A rule that matches nothing may have ended before this caller came, so the caller steps over it.
                reached += [*self._starts(run[at], called[run[at]]), *[onward] * (run[at] in self.optional)]
            pending += (fresh := set(reached) - seen)
            seen |= fresh
        return reads, ended


def read(gbnf: str) -> CharacterGrammar:
    """Reads a grammar in GBNF that names no tokens, and matches some text."""
    writer = _ClassWriter(rules := Rules())
    finished = rules.finish(GbnfParser(gbnf, writer, None).root())
    bodies = {rule: body for rule, body in finished.bodies.items() if rule not in writer.classes}
    return CharacterGrammar(finished.root, cast(dict[int, list[Alternative]], bodies), writer.classes)


class _ClassWriter(RuleWriter):
    """Makes each set of characters a rule, so that no other rule holds a terminal."""

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self.classes: dict[int, Charset] = {}

    def spellings(self, charset: Charset, *, copied: bool = False) -> Run:
        rule = self.rules.later(charset, lambda: filter(None, [terminal(charset)]))
        self.classes[rule] = charset
        return (rule,)

    def text(self, text: str) -> Run:
        return tuple([symbol for character in text for symbol in self.spellings(charsets.of(character))])
