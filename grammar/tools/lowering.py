"""An offer of tools as a grammar: the text around the calls, and their arguments in JSON or a model's own notation."""

import os.path
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from maskloop.errors import ConstraintError
from maskloop.grammar.compile.regular import charsets
from maskloop.grammar.compile.regular.automaton import EVERYTHING, holding
from maskloop.grammar.compile.regular.tree import ANYTHING, Chars, Repeat
from maskloop.grammar.compile.regular.writing import RuleWriter, terminal
from maskloop.grammar.compile.rules import Lowered, Rules, Run, literal
from maskloop.grammar.compile.schema import lowering
from maskloop.grammar.compile.schema.cases import Cases
from maskloop.grammar.compile.schema.documents import refuse
from maskloop.grammar.compile.schema.layout import Layout
from maskloop.grammar.compile.schema.nodes import Goal
from maskloop.grammar.compile.schema.objects import KeySpace
from maskloop.grammar.compile.schema.shapes import Object, Shape, String
from maskloop.grammar.compile.schema.strings import Caveats
from maskloop.grammar.match.keys.listing import Punctuation
from maskloop.grammar.protocol import GrammarSpec
from maskloop.grammar.tools.formats import NUMBER, Notation, Quotes, Tags
from maskloop.grammar.tools.offer import Offer
from maskloop.grammar.tools.strings import BareStrings, BareWriter

_CALL_NUMBER_DIGITS = 4
_LEADING_SPACES = 2
_IN_BARE_KEY = ~charsets.of('<>{}[]:,"\n')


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
    if offer.output:
        answer = part(offer.output, lowering.JsonLowering, "")
    else:  # The answer is any text that would not be read as the start of a call.
        before = ANYTHING if offer.talks_first else Repeat(Chars(charsets.of(" \n")))
        answer = (RuleWriter(rules).automaton(EVERYTHING - holding(offer.form.trigger, before)),)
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
        after = (*after, *rules.repeat("[0-9]", 1, _CALL_NUMBER_DIGITS), *rest)
    named = rules.words([(form.before + name, (*after, *run)) for name, run in tools.items()])
    call = rules.rule((named, *literal(form.tail)))
    more = () if form.between is None else rules.repeat(rules.rule((*literal(form.between), call)), 0, offer.most - 1)
    # A model that starts a new line may mean to talk. It can still end there, rather than have to call again.
    ending = literal(form.closing) or (rules.rule((), literal(form.between or "")),)
    return *literal(form.opening), call, *more, *ending


class _ArgumentsLowering(lowering.JsonLowering):
    def __init__(self, rules: Rules, cases: Cases, extra_keys: bool, spaces: int | None, *, notation: Notation) -> None:
        super().__init__(rules, cases, extra_keys, None if notation else spaces)
        self._notation = notation
        self._keys = BareStrings(BareWriter(rules, "", _IN_BARE_KEY), self._value)
        if notation:
            end = notation.mark if isinstance(notation, Quotes) else notation.end
            self._texts = BareStrings(BareWriter(rules, end, charsets.ALL), self._value)
        if isinstance(notation, Quotes):
            self._layout = _BareLayout(rules, self._value, None, extra_keys, key_start=(), notation=notation)

    def _root(self, root: Goal) -> int:
        self._value(root)  # If nothing fits, `contradiction` explains why from these rules.
        shapes = self._shapes(root)
        objects = [pair for pair in shapes if pair[0] == "object"]
        if shapes and not objects:
            refuse("", 'a call\'s arguments are an object; wrap the value in {"type": "object", "properties": ...}')
        if not isinstance(tags := self._notation, Tags):
            return self._rules.later(object(), lambda: self._ways(objects))
        value, extra_keys = partial(self._tagged, tags=tags), self._layout.extra_keys
        layout = _BareLayout(self._rules, value, None, extra_keys, literal(tags.key), ((), ()), notation=tags)
        caveats = [(shape, self._caveats(shape)) for _, shape in objects]
        return self._rules.rule(*(self._with_caveats(self._bare(shape, layout, own), own) for shape, own in caveats))

    def _ways(self, shapes: lowering.Shapes) -> Iterator[Run]:
        if isinstance(self._notation, Quotes):
            yield from ((*literal(self._notation.mark), *run) for run in self._strings_of(shapes))
            shapes = [pair for pair in shapes if pair[0] != "string"]
        yield from super()._ways(shapes)

    def _run(self, shape: Shape, caveats: Caveats) -> Run:
        if isinstance(self._notation, Quotes) and isinstance(shape, Object):
            return self._bare(shape, self._layout, caveats)
        return super()._run(shape, caveats)

    def _bare(self, shape: Shape, layout: Layout, caveats: Caveats) -> Run:
        """Writes an object whose keys have no quotes. The templates that write `Quotes` sort their keys."""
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

    def _strings_of(self, shapes: lowering.Shapes) -> Iterator[Run]:
        for _, shape in shapes:
            if isinstance(shape, String):
                caveats = self._caveats(shape)
                yield self._with_caveats(self._texts.body(shape, caveats), caveats)


@dataclass(frozen=True, kw_only=True)
class _BareLayout(Layout):
    notation: Tags | Quotes

    @property
    def punctuation(self) -> Punctuation:
        if isinstance(tags := self.notation, Quotes):
            return Punctuation(",", "", ":", ":", ":" + tags.mark[-1])
        key_end = os.path.commonprefix([tags.text, tags.json])  # noqa: RUF071
        return Punctuation("", tags.key, key_end, key_end, tags.end[-1])

    def key_spellings(self, key: str) -> list[str]:
        return [key]

    def separator(self, mark: str) -> Run:
        return literal(mark) if isinstance(self.notation, Quotes) else ()
