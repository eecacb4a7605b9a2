"""An offer of tools as a grammar: the text around the calls, and their arguments in JSON or a model's own notation."""

import os.path
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

from maskloop.errors import ConstraintError
from maskloop.grammar.compile.regular import automaton, charsets
from maskloop.grammar.compile.regular.automaton import EVERYTHING, Automaton, TooLargeError
from maskloop.grammar.compile.regular.charsets import ALL, Charset
from maskloop.grammar.compile.regular.tree import ANYTHING, EMPTY, Chars, Repeat
from maskloop.grammar.compile.regular.writing import RuleWriter, terminal
from maskloop.grammar.compile.rules import Lowered, Rules, Run, literal
from maskloop.grammar.compile.schema import lowering
from maskloop.grammar.compile.schema.cases import Cases
from maskloop.grammar.compile.schema.documents import refuse
from maskloop.grammar.compile.schema.facts import Among, Matches, Numeral
from maskloop.grammar.compile.schema.layout import Layout, StringWriter
from maskloop.grammar.compile.schema.lowering import JsonLowering, Shapes
from maskloop.grammar.compile.schema.nodes import Goal, goal
from maskloop.grammar.compile.schema.objects import KeySpace
from maskloop.grammar.compile.schema.shapes import Object, Shape, String
from maskloop.grammar.compile.schema.strings import LONGEST_COUNT, Caveats, Strings
from maskloop.grammar.match.keys.listing import Punctuation
from maskloop.grammar.protocol import GrammarSpec
from maskloop.grammar.tools.formats import NUMBER, Notation, Quotes, Tags
from maskloop.grammar.tools.offer import Offer

_DIGITS = 4
_LEADING_SPACES = 2


def lower(spec: GrammarSpec) -> Lowered:
    """Raises `ConstraintError`."""
    offer, rules = Offer.of(spec), Rules()
    parts: list[Lowered] = []

    def part(schema: GrammarSpec, new_lowering: lowering.NewLowering, what: str) -> Run:
        prefix = f"p{len(parts)}_"
        try:
            parts.append(lowering.lower(schema, new_lowering, prefix))
        except ConstraintError as error:
            raise ConstraintError(f"{what}{error}") from None
        return (f"{prefix}root",)

    new_lowering = partial(_ArgumentsLowering, notation=offer.form.notation)
    tools = {name: part(schema, new_lowering, f"tool {name!r}: ") for name, schema in offer.tools.items()}
    answer = part(offer.output, lowering.JsonLowering, "") if offer.output else _free_text(offer, rules)
    # Beside a schema, whitespace would turn a model that meant to answer into one that must call.
    spaces = 0 if offer.output and not offer.required else _LEADING_SPACES
    lead = answer if offer.talks_first else rules.repeat(terminal(charsets.of(" \n"))[0], 0, spaces)
    ways = [(*lead, *_calls(offer, tools, rules))]
    ways += [] if offer.required else [(*literal(offer.form.answer), *answer)]
    text = "\n".join([rules.finish(rules.rule(*ways)).text, *(each.grammar for each in parts)])
    return Lowered(text, (), tuple(rule for each in parts for rule in each.checked_after))


def _calls(offer: Offer, tools: dict[str, Run], rules: Rules) -> Run:
    form = offer.form
    after, *numbered = map(literal, form.after.split(NUMBER))
    for rest in numbered:
        after = (*after, *rules.repeat("[0-9]", 1, _DIGITS), *rest)
    named = rules.words([(form.before + name, (*after, *run)) for name, run in tools.items()])
    call = rules.rule((named, *literal(form.tail)))
    more = () if form.between is None else rules.repeat(rules.rule((*literal(form.between), call)), 0, offer.most - 1)
    # A model that starts a new line may mean to talk. It can still end there, rather than have to call again.
    ending = literal(form.closing) or (rules.rule((), literal(form.between or "")),)
    return *literal(form.opening), call, *more, *ending


def _free_text(offer: Offer, rules: Rules) -> Run:
    """Any text that would not be read as the start of a call."""
    before = ANYTHING if offer.talks_first else Repeat(Chars(charsets.of(" \n")))
    calling = automaton.holding(offer.form.trigger, before)
    return (RuleWriter(rules).automaton(automaton.EVERYTHING - calling),)


_OPENER = "<"
"""Every tag starts with it."""
_SHORT = 8
"""Each character that an automaton counts takes a state for each character of the tag."""


class _BareWriter(StringWriter):
    """Characters stand for themselves. `ending` is the tag, with any newlines around it."""

    def __init__(self, rules: Rules, ending: str, allowed: Charset) -> None:
        super().__init__(rules)
        self.ending, self.end = ending, literal(ending)
        self._allowed = allowed

    def spellings(self, charset: Charset, *, copied: bool = False) -> Run:
        return RuleWriter.spellings(self, charset & self._allowed, copied=copied) or (self.rules.rule(),)


class _BareStrings(Strings):
    writer: _BareWriter

    def body(self, shape: String, caveats: Caveats) -> Run:
        writer, tag = self.writer, self.writer.ending.strip()
        if numerals := shape.all(Numeral):
            return self._value(goal(fact.claim for fact in numerals)), *writer.end
        if shape.values is not None:
            return (writer.rules.words([(text, writer.end) for text in shape.values if not (tag and tag in text)]),)
        if not tag:
            return (writer.automaton(self.language(shape, caveats)),)
        rules = [fact.rule for fact in shape.all(Matches)] + [fact.rule for fact in shape.all(Among)]
        sizes = shape.size_rules(low=True) + shape.size_rules(low=False)
        if not rules and max(shape.low, shape.high or 0) > _SHORT:
            caveats.unmasked += sizes
            return (self._counted_to_a_tag(shape.low, shape.high),)
        try:
            return (writer.automaton(self.language(shape, caveats) - _holding(tag)),)
        except TooLargeError:
            caveats.unmasked += rules + sizes
            return (writer.automaton(EVERYTHING - _holding(tag)),)

    def _sized(self, language: Automaton, low: int, high: int | None) -> Automaton:
        edges = (charset for state in language.states for charset in state.edges.values())
        if self.writer.ending and max(low, high or 0) > _SHORT and any(each & charsets.of(_OPENER) for each in edges):
            raise TooLargeError
        return super()._sized(language, low, high)

    def _counted_to_a_tag(self, low: int, high: int | None) -> int:
        """xgrammar counts quickly up to a character that is left out, so masks count only as far as the first "<".

        A newline that belongs before the tag is counted too. At the limit it may be left out.
        """
        newline, _, rest = self.writer.ending.partition(_OPENER)
        high = LONGEST_COUNT if high is None else min(high, LONGEST_COUNT)
        others = f"[^{_OPENER}\\ud800-\\udfff]"
        ended = (f"{others}{{{low and low + len(newline)},{high}}}", *literal(_OPENER + rest))
        if low + len(newline) > high:
            ended = (f"{others}{{{high},{high}}}", *self.writer.end)
        onward = self.writer.automaton(_after_opener(self.writer.ending.strip()))
        return self.writer.rules.rule(ended, (f"{others}{{0,{high - 1}}}", *literal(_OPENER), onward))


_holding = cache(automaton.holding)


@cache
def _after_opener(tag: str) -> Automaton:
    return EVERYTHING - _holding(tag) - _holding(tag[1:], EMPTY)


_IN_BARE_KEY = ~charsets.of('<>{}[]:,"\n')


class _ArgumentsLowering(JsonLowering):
    def __init__(self, rules: Rules, cases: Cases, extra_keys: bool, spaces: int | None, *, notation: Notation) -> None:
        super().__init__(rules, cases, extra_keys, None if notation else spaces)
        self._notation = notation
        self._keys = _BareStrings(_BareWriter(rules, "", _IN_BARE_KEY), self._value)
        if notation:
            end = notation.mark if isinstance(notation, Quotes) else notation.end
            self._texts = _BareStrings(_BareWriter(rules, end, ALL), self._value)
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
        caveats = [(shape, self._caveats(shape)) for _, shape in objects]
        return self._rules.rule(*(self._with_caveats(self._bare(shape, layout, own), own) for shape, own in caveats))

    def _ways(self, shapes: Shapes) -> Iterator[Run]:
        if isinstance(self._notation, Quotes):
            yield from ((*literal(self._notation.mark), *run) for run in self._strings_of(shapes))
            shapes = [pair for pair in shapes if pair[0] != "string"]
        yield from super()._ways(shapes)

    def _run(self, shape: Shape, caveats: Caveats) -> Run:
        if isinstance(self._notation, Quotes) and isinstance(shape, Object):
            return self._bare(shape, self._layout, caveats)
        return super()._run(shape, caveats)

    def _bare(self, shape: Shape, layout: Layout, caveats: Caveats) -> Run:
        """An object whose keys have no quotes. Models that write `Quotes` were shown them in order."""
        assert isinstance(shape, Object)
        keys = KeySpace(shape, layout, self._cases, self._keys, caveats)
        known = keys.known()
        if isinstance(self._notation, Quotes):
            known.sort(key=lambda key: str(key.spelling).lower())
        return self._object(shape, known, keys.others(), layout, caveats)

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
                caveats = self._caveats(shape)
                yield self._with_caveats(self._texts.body(shape, caveats), caveats)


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
