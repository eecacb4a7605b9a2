"""The rules for strings. Each starts after the opening quote."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from maskloop import limits
from maskloop.grammar.compile.contextfree import writing
from maskloop.grammar.compile.regular import automaton, charsets
from maskloop.grammar.compile.regular.tree import Chars, Repeat, flattened
from maskloop.grammar.compile.regular.writing import is_intricate, is_wide, wide_states
from maskloop.grammar.compile.rules import Run
from maskloop.grammar.compile.schema.facts import Among, Matches, QuotedNumber
from maskloop.grammar.compile.schema.grammars import LarkPattern
from maskloop.grammar.compile.schema.layout import MUST_ESCAPE, QUOTE, StringWriter
from maskloop.grammar.compile.schema.nodes import Goal, goal
from maskloop.grammar.compile.schema.shapes import String
from maskloop.types import Rule

_SHORT = 2
"""Up to this length, a small automaton does the counting."""
LONGEST_COUNT = 2**30
"""Longer limits are cut to this one, which no answer reaches, since xgrammar counts in 32 bits."""


@dataclass
class Caveats:
    """The rules that one shape's masks leave to the final check, and those that make them slow, with the reason."""

    unmasked: list[Rule] = field(default_factory=list)
    slow: list[tuple[Rule, str]] = field(default_factory=list)


class Strings:
    def __init__(self, writer: StringWriter, value: Callable[[Goal], int]) -> None:
        self.writer, self._rules, self._value = writer, writer.rules, value
        self._within = functools.cache(self._sized)
        self._states_left = limits.SCHEMA_STATES

    def body(self, shape: String, caveats: Caveats) -> Run:
        if numerals := shape.all(QuotedNumber):
            return self._value(goal(fact.claim for fact in numerals)), *QUOTE
        if in_grammar := self._in_grammar(shape, automaton.EVERYTHING, caveats):
            return in_grammar
        matches = shape.all(Matches)
        excludes = bool(shape.all(Among))
        if len(matches) == 1 and matches[0].holds and matches[0].pattern.exact and not excludes:
            match flattened(matches[0].pattern.tree):
                case [Repeat(Chars(charset), low, high)] if is_wide(charset) and not is_intricate(charset):
                    highs = [bound for bound in (high, shape.high) if bound is not None]
                    return self._counted(charset, max(low, shape.low), min(highs, default=None))
        if not matches and not excludes:
            return self._counted(charsets.ALL, shape.low, shape.high)
        if large := next((fact for fact in matches if fact.holds and fact.pattern.automaton is None), None):
            return self._without_automaton(shape, large, caveats)
        language = self.language(shape, caveats)
        if matches and wide_states(language) > limits.SLOW_STATES:
            caveats.slow.append((matches[0].rule, "its pattern or its length counts many characters of free text"))
        return (self.writer.automaton(language),)

    def language(self, shape: String, caveats: Caveats) -> automaton.Automaton:
        if shape.values is not None:
            return automaton.words(frozenset(shape.values))
        language = automaton.EVERYTHING
        for fact in sorted(shape.all(Matches), key=lambda fact: not fact.holds):
            own, masked = fact.pattern.automaton, False
            if own and (fact.holds or fact.pattern.exact):
                with suppress(automaton.TooLargeError):
                    language, masked = language & own if fact.holds else language - own, fact.pattern.exact
            caveats.unmasked += [] if masked else [fact.rule]
        for among in shape.all(Among):
            try:
                language -= automaton.words(frozenset(among.values))
            except automaton.TooLargeError:
                caveats.unmasked.append(among.rule)
        with suppress(automaton.TooLargeError):
            return self._within(language, shape.low, shape.high)
        caveats.unmasked += shape.size_rules(low=False)
        with suppress(automaton.TooLargeError):
            return self._within(language, shape.low, None)
        caveats.unmasked += shape.size_rules(low=True)
        return language

    def _in_grammar(self, shape: String, within: automaton.Automaton, caveats: Caveats) -> Run:
        """The texts `within` that fit the shape's Lark grammar, or no symbols if it has none."""
        for fact in shape.all(Matches):
            if fact.holds and isinstance(fact.pattern, LarkPattern):
                caveats.unmasked += _rules_beside(fact, shape)
                return writing.write(fact.pattern.rules(), within, self.writer)
        return ()

    def _sized(self, language: automaton.Automaton, low: int, high: int | None) -> automaton.Automaton:
        if self._states_left < 0 and max(low, high or 0) > _SHORT:
            raise automaton.TooLargeError
        sized = language.sized(low, high)
        self._states_left -= len(sized.states) - len(language.states)
        return sized

    def _without_automaton(self, shape: String, fact: Matches, caveats: Caveats) -> Run:
        """Writes a pattern's tree as rules, whose ways xgrammar follows all at once. The other rules go unmasked."""
        caveats.unmasked += _rules_beside(fact, shape)
        caveats.unmasked += [] if fact.pattern.exact_as_rules else [fact.rule]
        caveats.slow.append((fact.rule, "its pattern is too large for an automaton"))
        return (*self.writer.tree(fact.pattern.tree), *QUOTE)

    def _counted(self, charset: charsets.Charset, low: int, high: int | None) -> Run:
        """From `low` to `high` characters of the set. With one rule for a character, xgrammar would try every token at
        every step. It can instead count a token's characters, but only in a run with no escapes. So beside the exact
        rules go shortcuts, which allow nothing more: a run from the start, and one from each escape. Tokens that these
        accept aren't tried again."""
        if high is not None and low > high:
            return (self._rules.rule(),)
        if (high or low) <= _SHORT:
            return (self.writer.automaton(self._within(automaton.runs(charset), low, high)),)
        character = self._rules.shared(*((symbol,) for symbol in self.writer.spellings(charset)))
        rest = self._counted(charset, 0, None) if high is None else (self._at_most(charset, character, high - low),)
        exact = (*self._rules.repeat(character, low, low), *rest)
        if not low:
            return rest
        escaped = *self._rules.repeat(character, 0, low - 1), *(escape := self.writer.escape(charset))
        resumed = self._shortcut(charset, low - 1, high and high - low) if escape else ()
        return (self._rules.rule(exact, *self._shortcut(charset, low, high), *((*escaped, *run) for run in resumed)),)

    def _at_most(self, charset: charsets.Charset, character: int, count: int) -> int:
        """Up to `count` characters, a block at a time. A shortcut inside a block may use the count left after it."""
        rules, count = self._rules, min(count, LONGEST_COUNT)
        if not count:
            return rules.rule(QUOTE)
        block = 1 << max(count.bit_length() - 2, 0)
        some, escape = rules.repeat(character, 0, block - 1), self.writer.escape(charset)
        ends = [QUOTE, *((*escape, *run) for run in self._shortcut(charset, 0, count - block) if escape)]
        onward = (*rules.repeat(character, block, block), self._at_most(charset, character, count - block))
        return rules.rule(*self._shortcut(charset, 0, count), (*some, rules.rule(*ends)), onward)

    def _shortcut(self, charset: charsets.Charset, low: int, high: int | None) -> Iterator[Run]:
        """A run with no escapes, then the quote. xgrammar counts only a negated class that ends at a non-member."""
        if high != 0 and low <= min(high or low, LONGEST_COUNT):
            others = charsets.members(~charset | MUST_ESCAPE)
            yield f"[^{others}\\ud800-\\udfff]{{{low},{min(LONGEST_COUNT, high or LONGEST_COUNT)}}}", *QUOTE


def _rules_beside(fact: Matches, shape: String) -> list[Rule]:
    """All of a string's other rules."""
    others = [other.rule for other in shape.all(Matches) if other is not fact]
    others += [among.rule for among in shape.all(Among)]
    return others + shape.size_rules(low=True) + shape.size_rules(low=False)
