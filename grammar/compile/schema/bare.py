"""Strings with no quotes and no escapes. One ends at a tag, so it must never hold that tag."""

from functools import cache

from maskloop.grammar.compile.regular import charsets, derivatives
from maskloop.grammar.compile.regular.automaton import EVERYTHING, Automaton, TooLargeError
from maskloop.grammar.compile.regular.charsets import Charset
from maskloop.grammar.compile.regular.tree import EMPTY
from maskloop.grammar.compile.regular.writing import Writer
from maskloop.grammar.compile.rules import Rules, Run, literal
from maskloop.grammar.compile.schema.escapes import StringWriter
from maskloop.grammar.compile.schema.facts import Among, Matches, Numeral
from maskloop.grammar.compile.schema.nodes import goal
from maskloop.grammar.compile.schema.shapes import String
from maskloop.grammar.compile.schema.strings import Notes, Strings

_OPENER = "<"
"""Every tag starts with it."""
_SHORT = 8
"""Each character that an automaton counts takes a state for each character of the tag."""
_LONGEST = 2**30


class BareWriter(StringWriter):
    """Characters stand for themselves. `ending` is the tag, with any newlines around it."""

    def __init__(self, rules: Rules, ending: str, allowed: Charset) -> None:
        super().__init__(rules)
        self.ending, self.end = ending, literal(ending)
        self._allowed = allowed

    def spellings(self, charset: Charset, *, copied: bool = False) -> Run:
        return Writer.spellings(self, charset & self._allowed, copied=copied) or (self.rules.rule(),)


class BareStrings(Strings):
    writer: BareWriter

    def body(self, shape: String, notes: Notes) -> Run:
        writer, tag = self.writer, self.writer.ending.strip()
        if numerals := shape.all(Numeral):
            return self._value(goal(fact.claim for fact in numerals)), *writer.end
        if shape.values is not None:
            return (writer.rules.words([(text, writer.end) for text in shape.values if not (tag and tag in text)]),)
        if not tag:
            return (writer.automaton(self.language(shape, notes)),)
        rules = [fact.rule for fact in shape.all(Matches)] + [fact.rule for fact in shape.all(Among)]
        sizes = shape.size_rules(low=True) + shape.size_rules(low=False)
        if not rules and max(shape.low, shape.high or 0) > _SHORT:
            notes.unmasked += sizes
            return (self._counted_to_a_tag(shape.low, shape.high),)
        try:
            return (writer.automaton(self.language(shape, notes) - _holding(tag)),)
        except TooLargeError:
            notes.unmasked += rules + sizes
            return (writer.automaton(EVERYTHING - _holding(tag)),)

    def _within(self, language: Automaton, low: int, high: int | None) -> Automaton:
        edges = (charset for state in language.states for charset in state.edges.values())
        if self.writer.ending and max(low, high or 0) > _SHORT and any(each & charsets.of(_OPENER) for each in edges):
            raise TooLargeError
        return super()._within(language, low, high)

    def _counted_to_a_tag(self, low: int, high: int | None) -> int:
        """xgrammar counts quickly up to a character that is left out, so masks count only as far as the first "<".

        A newline that belongs before the tag is counted too. At the limit it may be left out.
        """
        newline, _, rest = self.writer.ending.partition(_OPENER)
        high = _LONGEST if high is None else min(high, _LONGEST)
        others = f"[^{_OPENER}\\ud800-\\udfff]"
        ended = (f"{others}{{{low and low + len(newline)},{high}}}", *literal(_OPENER + rest))
        if low + len(newline) > high:
            ended = (f"{others}{{{high},{high}}}", *self.writer.end)
        onward = self.writer.automaton(_after_opener(self.writer.ending.strip()))
        return self.writer.rules.rule(ended, (f"{others}{{0,{high - 1}}}", *literal(_OPENER), onward))


_holding = cache(derivatives.holding)


@cache
def _after_opener(tag: str) -> Automaton:
    return EVERYTHING - _holding(tag) - _holding(tag[1:], EMPTY)
