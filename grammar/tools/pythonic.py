"""Python's spellings of JSON's values, which some models write in a call: `True`, `None`, and single quotes."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from maskloop.grammar.compile.regular import charsets
from maskloop.grammar.compile.regular.automaton import EVERYTHING
from maskloop.grammar.compile.regular.writing import RuleWriter
from maskloop.grammar.compile.rules import Rules, Run, literal
from maskloop.grammar.compile.schema.facts import Among, Matches, QuotedNumber
from maskloop.grammar.compile.schema.layout import Layout, StringWriter
from maskloop.grammar.compile.schema.nodes import Goal, goal
from maskloop.grammar.compile.schema.shapes import String
from maskloop.grammar.compile.schema.strings import LONGEST_COUNT, Caveats, Strings
from maskloop.grammar.match.keys.listing import Punctuation
from maskloop.grammar.tools.formats import Literals

APOSTROPHE = literal("'")
_MUST_ESCAPE = charsets.span(0, 0x1F) & ~charsets.of("\n") | charsets.of("'\\")
"""Some templates put a text between single quotes as it is, so a line break may stand for itself."""


@dataclass(frozen=True, kw_only=True)
class PythonLayout(Layout):
    """JSON's fixed layout, with Python's spellings too. An object's keys take the quotes of its `key_start`."""

    literals: Literals

    @property
    def punctuation(self) -> Punctuation:
        return Punctuation(", ", "'" if self.key_start == APOSTROPHE else '"', "", ":", "\"'")

    def key_spellings(self, key: str) -> list[str]:
        return [(_single_quoted(key) if self.key_start == APOSTROPHE else json.dumps(key, ensure_ascii=False))[1:]]

    def spellings(self, value: object) -> list[str]:
        if isinstance(value, str) and self.literals == "python":
            return [*super().spellings(value), _single_quoted(value)]
        return [*super().spellings(value), repr(value)] if isinstance(value, bool | None) else super().spellings(value)


def _single_quoted(text: str) -> str:
    escapes = {"'": "\\'", '"': '"'}
    return "'" + "".join(escapes.get(each) or json.dumps(each, ensure_ascii=False)[1:-1] for each in text) + "'"


class _SingleQuotedWriter(StringWriter):
    end = APOSTROPHE

    def spellings(self, charset: charsets.Charset, *, copied: bool = False) -> Run:
        own = literal("\\'") if charset & charsets.of("'") else ()
        return *RuleWriter.spellings(self, charset & ~_MUST_ESCAPE, copied=copied), *self.escape(charset), *own


class SingleQuoted(Strings):
    """The rules for strings in single quotes. Each starts after the opening quote."""

    def __init__(self, rules: Rules, value: Callable[[Goal], int]) -> None:
        super().__init__(_SingleQuotedWriter(rules), value)

    def body(self, shape: String, caveats: Caveats) -> Run:
        if numerals := shape.all(QuotedNumber):
            return self._value(goal(fact.claim for fact in numerals)), *APOSTROPHE
        if in_grammar := self._in_grammar(shape, EVERYTHING, caveats):
            return in_grammar
        has_rules = bool(shape.all(Matches)) or bool(shape.all(Among))
        if shape.values is not None or has_rules or not (shape.low or shape.high):
            return (self.writer.automaton(self.language(shape, caveats)),)
        caveats.unmasked += shape.size_rules(low=True) + shape.size_rules(low=False)
        return (self._counted_to_an_escape(shape.low, min(shape.high or LONGEST_COUNT, LONGEST_COUNT)),)

    def _counted_to_an_escape(self, low: int, high: int) -> int:
        """xgrammar counts quickly only in a run with no escapes, so masks count as far as the first one."""
        if low > high:
            return self._rules.rule()
        plain = f"[^{charsets.members(_MUST_ESCAPE)}\\ud800-\\udfff]"
        escape = self._rules.rule(self.writer.escape(charsets.ALL), literal("\\'"))
        before: Run = (f"{plain}{{0,{high - 1}}}",) if high > 1 else ()
        escaped = *before, escape, self.writer.anything()
        return self._rules.rule((f"{plain}{{{low},{high}}}", *APOSTROPHE), escaped)
