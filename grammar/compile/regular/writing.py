"""Writes trees and automata as rules.

xgrammar keeps a mask for each state of a rule, but must try again, at every step, each token that runs past the
rule's end. So a state of an automaton is a rule that ends by calling the next, and ends only with the whole text.
"""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator

from maskloop.grammar.compile.regular import charsets
from maskloop.grammar.compile.regular.automaton import EVERYTHING, Automaton, trie
from maskloop.grammar.compile.regular.charsets import ALL, ASCII, Charset
from maskloop.grammar.compile.regular.tree import Chars, Concat, Either, Repeat, Symbols, Tree
from maskloop.grammar.compile.rules import Rules, Run, Symbol, literal

_INTRICATE_SPANS = 12
_FEW_STATES = 8
"""A class such as all letters takes thousands of states in UTF-8, so only a small automaton gets copies of it."""

_WORDS = charsets.of("aeiost")


@functools.lru_cache(1024)
def terminal(charset: Charset) -> Run:
    """The set as one symbol, or as no symbol if it is empty."""
    return (f"[{charsets.members(charset)}]",) if charsets.spans(charset) else ()


def is_wide(charset: Charset) -> bool:
    """Whether much of a vocabulary is made of these characters."""
    return charset & _WORDS == _WORDS


def is_intricate(charset: Charset) -> bool:
    return len(charsets.spans(charset & ~ASCII)) > _INTRICATE_SPANS


def wide_states(automaton: Automaton) -> int:
    """Counts the states whose first mask must try much of the vocabulary, token by token. A loop doesn't count."""
    return sum(
        any(is_wide(charset) and target != number for target, charset in state.edges.items())
        for number, state in enumerate(automaton.states)
    )


class RuleWriter:
    """Writes text as it is. A subclass may spell characters in other ways, and close the text."""

    end: Run = ()

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.anything_after = functools.cache(self._anything_after)

    def spellings(self, charset: Charset, *, copied: bool = False) -> Run:
        """Returns a symbol for each way to write a character of the set. `copied` keeps a large class in the rule."""
        if copied or not is_intricate(charset):
            return terminal(charset)
        return (*terminal(charset & ASCII), self.rules.shared(terminal(charset & ~ASCII)))

    def text(self, text: str) -> Run:
        """The symbols for a fixed text, which is written as it is."""
        return literal(text)

    def tree(self, tree: Tree) -> Run:
        """The symbols for a tree, without `end`. Anchors and lookarounds are left out."""
        match tree:
            case Symbols(run):
                return run
            case Concat(items):
                return tuple([symbol for item in items for symbol in self.tree(item)])
            case Chars() | Either():
                return (self._one(self.alternatives(tree)),)
            case Repeat(item, 0, None):
                return (self.rules.loop(*self.alternatives(item)),)
            case Repeat(item, low, high):
                alternatives = self.alternatives(item)
                symbol = self._one(alternatives)
                if high is None:
                    return (*self.rules.repeat(symbol, low, low), self.rules.loop(*alternatives))
                return self.rules.repeat(symbol, low, high)
        return ()

    def automaton(self, automaton: Automaton) -> int:
        """The rule for an automaton's texts, each followed by `end`."""
        entries = Counter(target for state in automaton.states for target in state.edges)
        entries[0] += 1
        copied = len(automaton.states) <= _FEW_STATES

        def rule(number: int) -> int:
            return self.rules.later((self, automaton, number), lambda: body(number))

        def body(number: int) -> Iterator[Run]:
            accepts, edges = automaton.states[number]
            if accepts:
                yield self.end
            for target, charset in edges.items():
                if automaton.states[target].edges.get(target) == ALL:
                    yield (self.anything_after(charset),)
                else:
                    tail = onward(target)
                    yield from ((symbol, *tail) for symbol in self.spellings(charset, copied=copied))

        def onward(number: int) -> Run:
            """The symbols from a state on. States with one way in and one way out need no rules."""
            run: list[Symbol] = []
            while entries[number] == 1 and not (state := automaton.states[number]).accepts and len(state.edges) == 1:
                ((target, charset),) = state.edges.items()
                if len(symbols := self.spellings(charset)) > 1:
                    break
                run += symbols
                number = target
            return (*run, *(self.end if automaton.states[number] == (True, {}) else [rule(number)]))

        if automaton.states[:1] == EVERYTHING.states:
            return self.anything()
        return rule(0) if automaton.states else self.rules.rule()

    def anything(self) -> int:
        """The rule for any text, followed by `end`."""
        rule: int = self.rules.later((self, ALL), lambda: [self.end, *((each, rule) for each in self.spellings(ALL))])
        return rule

    def _anything_after(self, charset: Charset) -> int:
        """A character of the set, then any text. It is one rule, so that states and grammars share its costly mask."""
        return self.rules.rule(*((symbol, self.anything()) for symbol in self.spellings(charset)))

    def anything_but(self, texts: Iterable[str]) -> int:
        """Any text but these, then `end`. Most objects that allow other keys need it, and an automaton is slower."""
        edges, ends = trie(texts)
        rules = [0] * len(edges)
        for state in reversed(range(len(edges))):
            ways = [(self.anything_after(~charsets.of("".join(edges[state]))),), *[self.end] * (state not in ends)]
            for character, target in edges[state].items():
                ways += [(symbol, rules[target]) for symbol in self.spellings(1 << ord(character))]
            rules[state] = self.rules.rule(*ways)
        return rules[0]

    def alternatives(self, tree: Tree) -> list[Run]:
        if isinstance(tree, Chars):
            return [(symbol,) for symbol in self.spellings(tree.charset)]
        if isinstance(tree, Either):
            return [run for item in tree.items for run in self.alternatives(item)]
        return [self.tree(tree)]

    def _one(self, alternatives: list[Run]) -> Symbol:
        only = alternatives[0] if len(alternatives) == 1 else ()
        # A terminal that carries a count can't be given another.
        return only[0] if len(only) == 1 and not str(only[0]).endswith("}") else self.rules.rule(*alternatives)
