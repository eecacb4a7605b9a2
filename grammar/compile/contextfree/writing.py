"""Writes the texts that both a grammar and an automaton allow, in the spellings of a `RuleWriter`.

The automaton keeps a string from holding the tag that would end it. A rule is written once for each state that it
starts in and each set of states that it is to end in (the construction of Bar-Hillel). States are told apart only where
the text that can come next reads differently after them, so masks seldom follow two copies of a rule at once.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import partial, reduce
from operator import or_

from maskloop.grammar.compile.contextfree.grammar import Alternative, CharacterGrammar
from maskloop.grammar.compile.regular.automaton import Automaton
from maskloop.grammar.compile.regular.charsets import Charset
from maskloop.grammar.compile.regular.writing import RuleWriter
from maskloop.grammar.compile.rules import Run, Symbol

_States = frozenset[int]


def write(grammar: CharacterGrammar, within: Automaton, writer: RuleWriter) -> Run:
    """The symbols for the texts, and then the writer's `end`."""
    accepting = frozenset(number for number, state in enumerate(within.states) if state.accepts)
    return _Product(grammar, within, writer).rule(grammar.root, 0, accepting), *writer.end


class _Product:
    def __init__(self, grammar: CharacterGrammar, within: Automaton, writer: RuleWriter) -> None:
        self._grammar, self._states, self._writer = grammar, within.states, writer
        self._first = dict.fromkeys(grammar.bodies, 0) | dict(grammar.classes)
        """The characters that each symbol's texts can start with."""
        self._ends = {rule: [_States()] * len(self._states) for rule in grammar.bodies}
        """For each symbol, and each state before it, the states that its texts can lead to."""
        for symbol, charset in grammar.classes.items():
            self._ends[symbol] = [_States(to for to, on in edges.items() if on & charset) for _, edges in self._states]
        grammar.settle(self._first, lambda rule: reduce(or_, (self._start_of(run)[0] for run in grammar.bodies[rule])))
        grammar.settle(self._ends, self._ends_of)

    def rule(self, rule: int, start: int, ends: _States) -> int:
        """The rule for those of a rule's texts that lead from the state `start` to one of `ends`."""
        ends &= self._ends[rule][start]
        ways = (way for run in self._grammar.bodies[rule] for way in self._ways(run, 0, start, ends))
        return self._writer.rules.later((self, rule, start, ends), lambda: ways)

    def _ways(self, run: Alternative, at: int, start: int, ends: _States) -> Iterator[Run]:
        """The alternatives for `run[at:]`. A first class stays in its rule, where xgrammar has a fast path for it."""
        if at == len(run):
            yield from [()] * (start in ends)
            return
        for middles in self._middles(run, at, start, ends):
            rest = self._rest(run, at + 1, min(middles), ends)
            yield from ((head, *rest) for head in self._spellings(run[at], start, middles))

    def _rest(self, run: Alternative, since: int, start: int, ends: _States) -> Run:
        rules, written = self._writer.rules, list[Symbol]()
        for at in range(since, len(run)):
            if len(groups := self._middles(run, at, start, ends)) != 1:
                return *written, rules.later((self, run, at, start, ends), partial(self._ways, run, at, start, ends))
            ways = self._spellings(run[at], start, groups[0])
            written.append(ways[0] if len(ways) == 1 else rules.rule(*((way,) for way in ways)))
            start = min(groups[0])
        return tuple(written)

    def _spellings(self, symbol: int, start: int, ends: _States) -> Run:
        """A symbol for each way to write the symbol's texts that lead from `start` to one of `ends`."""
        if symbol in self._grammar.bodies:
            return (self.rule(symbol, start, ends),)
        leading_there = reduce(or_, (self._states[start].edges[end] for end in ends))
        return self._writer.spellings(self._grammar.classes[symbol] & leading_there)

    def _middles(self, run: Alternative, at: int, start: int, ends: _States) -> list[_States]:
        """The states after `run[at]`, in groups. The rest of the run has the same texts after all states of a group."""
        first, is_optional = self._start_of(run, at + 1)
        groups: dict[Hashable, set[int]] = defaultdict(set)
        for middle in sorted(self._ends[run[at]][start]):
            moves = frozenset((to, on & first) for to, on in self._states[middle].edges.items() if on & first)
            if (may_end := is_optional and middle in ends) or moves:
                groups[moves, may_end].add(middle)
        return list(map(_States, groups.values()))

    def _start_of(self, run: Alternative, since: int = 0) -> tuple[Charset, bool]:
        """The characters that `run[since:]` can start with, and whether it can be empty."""
        first = 0
        for at in range(since, len(run)):
            first |= self._first[run[at]]
            if run[at] not in self._grammar.optional:
                return first, False
        return first, True

    def _ends_of(self, rule: int) -> list[_States]:
        def after(states: _States, symbol: int) -> _States:
            return _States().union(*(self._ends[symbol][state] for state in states))

        body, starts = self._grammar.bodies[rule], range(len(self._states))
        return [_States().union(*(reduce(after, run, _States([start])) for run in body)) for start in starts]
