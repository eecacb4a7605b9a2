"""Strings in a call that have no quotes or escapes, and end at a tag."""

from functools import cache

from maskloop.grammar.compile.regular import charsets
from maskloop.grammar.compile.regular.automaton import EVERYTHING, Automaton, TooLargeError, holding
from maskloop.grammar.compile.regular.tree import EMPTY
from maskloop.grammar.compile.regular.writing import RuleWriter
from maskloop.grammar.compile.rules import Rules, Run, literal
from maskloop.grammar.compile.schema.facts import Among, Matches, QuotedNumber
from maskloop.grammar.compile.schema.layout import StringWriter
from maskloop.grammar.compile.schema.nodes import goal
from maskloop.grammar.compile.schema.shapes import String
from maskloop.grammar.compile.schema.strings import LONGEST_COUNT, Caveats, Strings

_OPENER = "<"
"""Every tag starts with this character."""
_SHORT = 8
"""The longest string that an automaton counts. Each character takes a state for each character of the tag."""


class BareWriter(StringWriter):
    """Writes a string with no quotes or escapes. `ending` is the tag that ends it, with any newlines around the tag."""

    def __init__(self, rules: Rules, ending: str, allowed: charsets.Charset) -> None:
        super().__init__(rules)
        self.ending, self.end = ending, literal(ending)
        self._allowed = allowed

    def spellings(self, charset: charsets.Charset, *, copied: bool = False) -> Run:
        return RuleWriter.spellings(self, charset & self._allowed, copied=copied) or (self.rules.rule(),)


class BareStrings(Strings):
    """The rules for strings that end at a tag, and so must never hold that tag."""

    writer: BareWriter

    def body(self, shape: String, caveats: Caveats) -> Run:
        writer, tag = self.writer, self.writer.ending.strip()
        if numerals := shape.all(QuotedNumber):
            return self._value(goal(fact.claim for fact in numerals)), *writer.end
        if shape.values is not None:
            return (writer.rules.words([(text, writer.end) for text in shape.values if not (tag and tag in text)]),)
        if not tag:
            return (writer.automaton(self.language(shape, caveats)),)
        if in_grammar := self._in_grammar(shape, EVERYTHING - holding(tag), caveats):
            return in_grammar
        rules = [fact.rule for fact in shape.all(Matches)] + [fact.rule for fact in shape.all(Among)]
        sizes = shape.size_rules(low=True) + shape.size_rules(low=False)
        if not rules and max(shape.low, shape.high or 0) > _SHORT:
            caveats.unmasked += sizes
            return (self._counted_to_a_tag(shape.low, shape.high),)
        try:
            return (writer.automaton(self.language(shape, caveats) - holding(tag)),)
        except TooLargeError:
            caveats.unmasked += rules + sizes
            return (writer.automaton(EVERYTHING - holding(tag)),)

    def _sized(self, language: Automaton, low: int, high: int | None) -> Automaton:
        edges = (charset for state in language.states for charset in state.edges.values())
        if self.writer.ending and max(low, high or 0) > _SHORT and any(each & charsets.of(_OPENER) for each in edges):
            raise TooLargeError
        return super()._sized(language, low, high)

    def _counted_to_a_tag(self, low: int, high: int | None) -> int:
        """xgrammar counts quickly up to a character that is left out, so masks count only as far as the first "<". A
        newline that belongs before the tag is counted too, and at the limit it may be left out."""
        newline, _, rest = self.writer.ending.partition(_OPENER)
        high = LONGEST_COUNT if high is None else min(high, LONGEST_COUNT)
        others = f"[^{_OPENER}\\ud800-\\udfff]"
        ended = (f"{others}{{{low and low + len(newline)},{high}}}", *literal(_OPENER + rest))
        if low + len(newline) > high:
            ended = (f"{others}{{{high},{high}}}", *self.writer.end)
        onward = self.writer.automaton(_after_opener(self.writer.ending.strip()))
        return self.writer.rules.rule(ended, (f"{others}{{0,{high - 1}}}", *literal(_OPENER), onward))


@cache
def _after_opener(tag: str) -> Automaton:
    return EVERYTHING - holding(tag) - holding(tag[1:], EMPTY)
