"""A tool's arguments: an object, in JSON or in a model's own notation."""

import os.path
from collections.abc import Iterator
from dataclasses import dataclass

from maskloop.grammar.compile.regular import charsets
from maskloop.grammar.compile.regular.charsets import ALL
from maskloop.grammar.compile.rules import Rules, Run, literal
from maskloop.grammar.compile.schema.bare import BareStrings, BareWriter
from maskloop.grammar.compile.schema.cases import Cases
from maskloop.grammar.compile.schema.documents import refuse
from maskloop.grammar.compile.schema.keys import KeySpace
from maskloop.grammar.compile.schema.layout import Layout
from maskloop.grammar.compile.schema.lowering import Lowering, Shapes
from maskloop.grammar.compile.schema.nodes import Goal
from maskloop.grammar.compile.schema.notations import Notation, Quotes, Tags
from maskloop.grammar.compile.schema.shapes import Object, Shape, String
from maskloop.grammar.compile.schema.strings import Notes
from maskloop.grammar.match.keys.listing import Punctuation

_IN_BARE_KEY = ~charsets.of('<>{}[]:,"\n')


class Arguments(Lowering):
    def __init__(self, rules: Rules, cases: Cases, extra_keys: bool, spaces: int | None, *, notation: Notation) -> None:
        super().__init__(rules, cases, extra_keys, None if notation else spaces)
        self._notation = notation
        self._keys = BareStrings(BareWriter(rules, "", _IN_BARE_KEY), self._value)
        if notation:
            end = notation.mark if isinstance(notation, Quotes) else notation.end
            self._texts = BareStrings(BareWriter(rules, end, ALL), self._value)
        if isinstance(notation, Quotes):
            self._layout = _QuotesLayout(rules, self._value, None, extra_keys, notation)

    def _root(self, root: Goal) -> int:
        self._value(root)  # A refusal is explained from these rules.
        shapes = self._shapes(root)
        objects = [pair for pair in shapes if pair[0] == "object"]
        if shapes and not objects:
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
        return self._object(shape, known, keys.others(), layout, notes)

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


@dataclass(frozen=True)
class _BareLayout(Layout):
    @property
    def key_start(self) -> Run:
        return ()

    def key_spellings(self, key: str) -> list[str]:
        return [key]

    def separator(self, mark: str) -> Run:
        return literal(mark)


@dataclass(frozen=True)
class _QuotesLayout(_BareLayout):
    quotes: Quotes

    @property
    def punctuation(self) -> Punctuation:
        return Punctuation(",", "", ":", ":", ":" + self.quotes.mark[-1])


@dataclass(frozen=True)
class _TagsLayout(_BareLayout):
    tags: Tags

    @property
    def punctuation(self) -> Punctuation:
        key_end = os.path.commonprefix([self.tags.text, self.tags.json])  # noqa: RUF071
        return Punctuation("", self.tags.key, key_end, key_end, self.tags.end[-1])

    @property
    def braces(self) -> tuple[Run, Run]:
        return (), ()

    @property
    def key_start(self) -> Run:
        return literal(self.tags.key)

    def separator(self, mark: str) -> Run:
        return ()
