"""A tool's arguments: an object, in JSON or in a model's own notation."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from maskloop.grammar.regular import charsets, derivatives
from maskloop.grammar.regular.automaton import Automaton, TooLargeError
from maskloop.grammar.regular.charsets import ALL, Charset
from maskloop.grammar.regular.tree import ANYTHING, one_of, sequence
from maskloop.grammar.regular.writing import Writer
from maskloop.grammar.rules import Rules, Run, literal
from maskloop.grammar.schema.cases import Cases
from maskloop.grammar.schema.documents import refuse
from maskloop.grammar.schema.escapes import StringWriter
from maskloop.grammar.schema.facts import Numeral, Unmasked
from maskloop.grammar.schema.keys import KeySpace
from maskloop.grammar.schema.layout import Layout
from maskloop.grammar.schema.lowering import Lowering, Shapes
from maskloop.grammar.schema.nodes import Goal, goal
from maskloop.grammar.schema.notations import Notation, Quotes, Tags
from maskloop.grammar.schema.objects import ObjectRules
from maskloop.grammar.schema.shapes import Object, Shape, String
from maskloop.grammar.schema.strings import Notes, Strings

_IN_BARE_KEY = ~charsets.of('<>{}[]:,"\n')


class Arguments(Lowering):
    def __init__(self, rules: Rules, cases: Cases, extra_keys: bool, spaces: int | None, *, notation: Notation) -> None:
        super().__init__(rules, cases, extra_keys, None if notation else spaces)
        self._notation = notation
        self._keys = _BareStrings(_BareWriter(rules, "", _IN_BARE_KEY), self._value)
        if notation:
            end = notation.mark if isinstance(notation, Quotes) else notation.end
            self._texts = _BareStrings(_BareWriter(rules, end, ALL), self._value)
        if isinstance(notation, Quotes):
            self._layout = _QuotesLayout(rules, self._value, None, extra_keys)

    def _root(self, root: Goal) -> int:
        self._value(root)  # A refusal is explained from these rules.
        objects = [pair for pair in self._shapes(root) if pair[0] == "object"]
        if not objects and self._shapes(root):
            refuse("", 'a call\'s arguments are an object; wrap the value in {"type": "object", "properties": ...}')
        if not isinstance(tags := self._notation, Tags):
            return self._rules.later(object(), lambda: self._ways(objects))
        layout = _TagsLayout(
            self._rules, lambda wanted: self._tagged(wanted, tags), None, self._layout.extra_keys, tags
        )
        notes = [(shape, self._notes(shape)) for _, shape in objects]
        return self._rules.rule(*(self._noted(self._bare(shape, layout, own), own) for shape, own in notes))

    def _ways(self, shapes: Shapes) -> Iterator[Run]:
        if isinstance(self._notation, Quotes):
            yield from ((*literal(self._notation.mark), *run) for run in self._strings_of(shapes))
            shapes = [pair for pair in shapes if pair[0] != "string"]
        yield from super()._ways(shapes)

    def _run(self, shape: Shape, notes: Notes) -> Run:
        if isinstance(self._notation, Quotes) and isinstance(shape, Object):
            return self._bare(shape, self._layout, notes)
        return super()._run(shape, notes)

    def _bare(self, shape: Shape, layout: Layout, notes: Notes) -> Run:
        """An object whose keys have no quotes. Models that write `Quotes` were shown them in order."""
        assert isinstance(shape, Object)
        keys = KeySpace(shape, layout, self._cases, self._keys, notes)
        known = keys.known()
        if isinstance(self._notation, Quotes):
            known.sort(key=lambda key: str(key.spelling).lower())
        return ObjectRules(shape, known, keys.others(), layout, notes).run()

    def _tagged(self, wanted: Goal, tags: Tags) -> int:
        def body() -> Iterator[Run]:
            shapes = self._shapes(wanted)
            yield from ((*literal(tags.text), *run) for run in self._strings_of(shapes))
            others = self._rules.rule(*self._ways([pair for pair in shapes if pair[0] != "string"]))
            yield *literal(tags.json), others, *literal(tags.end)

        return self._rules.later((tags, wanted), body)

    def _strings_of(self, shapes: Shapes) -> Iterator[Run]:
        for _, shape in shapes:
            if isinstance(shape, String):
                notes = self._notes(shape)
                yield self._noted(self._texts.body(shape, notes), notes)

    def _notes(self, shape: Shape) -> Notes:
        return Notes([fact.rule for fact in shape.all(Unmasked)])


class _BareWriter(StringWriter):
    """Characters stand for themselves."""

    def __init__(self, rules: Rules, ending: str, allowed: Charset) -> None:
        super().__init__(rules)
        self.ending, self.end = ending, literal(ending)
        self._allowed = allowed

    def spellings(self, charset: Charset, *, copied: bool = False) -> Run:
        return Writer.spellings(self, charset & self._allowed, copied=copied) or (self.rules.rule(),)


class _BareStrings(Strings):
    """With no escapes, a string can't hold the tag that ends it."""

    writer: _BareWriter

    def body(self, shape: String, notes: Notes) -> Run:
        writer, tag = self.writer, self.writer.ending.strip()
        if numerals := shape.all(Numeral):
            return self._value(goal(fact.claim for fact in numerals)), *writer.end
        if shape.values is not None:
            return (writer.rules.words([(text, writer.end) for text in shape.values if not (tag and tag in text)]),)
        language = self.language(shape, notes)
        # Each counted character takes a state for each character of the tag, so a long count bans its start alone.
        for banned in (tag, tag[:2]) if tag else ():
            with suppress(TooLargeError):
                return (writer.automaton(language - _holding(banned)),)
        return (writer.automaton(language),)


@cache
def _holding(text: str) -> Automaton:
    return derivatives.automaton(sequence(ANYTHING, *map(one_of, text), ANYTHING))


@dataclass(frozen=True)
class _QuotesLayout(Layout):
    @property
    def key_start(self) -> Run:
        return ()

    def key_spellings(self, key: str) -> list[str]:
        return [key]

    def separator(self, mark: str) -> Run:
        return literal(mark)


@dataclass(frozen=True)
class _TagsLayout(_QuotesLayout):
    tags: Tags

    @property
    def braces(self) -> tuple[Run, Run]:
        return (), ()

    @property
    def key_start(self) -> Run:
        return literal(self.tags.key)

    def separator(self, mark: str) -> Run:
        return ()
