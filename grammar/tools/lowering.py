"""An offer of tools as a grammar: the text around the calls, and their arguments in JSON or a model's own notation."""

import os.path
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from maskloop.errors import ConstraintError
from maskloop.grammar.compile.regular import charsets
from maskloop.grammar.compile.regular.automaton import EVERYTHING, from_tree
from maskloop.grammar.compile.regular.tree import ANYTHING, Chars, Either, Repeat, concat, one_of
from maskloop.grammar.compile.regular.writing import RuleWriter, terminal
from maskloop.grammar.compile.rules import Lowered, Rules, Run, literal
from maskloop.grammar.compile.schema import lowering
from maskloop.grammar.compile.schema.cases import Cases
from maskloop.grammar.compile.schema.documents import refuse
from maskloop.grammar.compile.schema.layout import Layout
from maskloop.grammar.compile.schema.nodes import Goal
from maskloop.grammar.compile.schema.objects import KeySpace
from maskloop.grammar.compile.schema.shapes import Object, Shape, String
from maskloop.grammar.compile.schema.strings import Caveats, Strings
from maskloop.grammar.match.keys.listing import Punctuation
from maskloop.grammar.protocol import GrammarSpec
from maskloop.grammar.tools import frames
from maskloop.grammar.tools.formats import Keywords, Notation, Quotes, Tags
from maskloop.grammar.tools.offer import Offer
from maskloop.grammar.tools.pythonic import APOSTROPHE, PythonLayout, SingleQuoted
from maskloop.grammar.tools.strings import BareStrings, BareWriter

_LEADING_SPACES = 2
_IN_BARE_KEY = ~charsets.of('<>{}[]:,"\n')
_IN_KEYWORD = _IN_BARE_KEY & ~charsets.of("()=' ")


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
        triggers = Either(tuple(concat(*map(one_of, trigger)) for trigger in offer.triggers))
        answer = (RuleWriter(rules).automaton(EVERYTHING - from_tree(concat(before, triggers, ANYTHING))),)
    # Beside a schema, whitespace would turn a model that meant to answer into one that must call.
    spaces = 0 if offer.output and not offer.required else _LEADING_SPACES
    lead = answer if offer.talks_first else rules.repeat(terminal(charsets.of(" \n"))[0], 0, spaces)
    ways = [(*lead, *_calls(offer, tools, rules))]
    ways += [] if offer.required else [(*literal(offer.form.answer), *answer)]
    text = "\n".join([rules.finish(rules.rule(*ways)).text, *(each.grammar for each in parts)])
    return Lowered(text, (), tuple(rule for each in parts for rule in each.checked_after))


def _calls(offer: Offer, tools: dict[str, Run], rules: Rules) -> Run:
    form = offer.form
    before, between = _frame(form.before, rules), _frame(form.between or "", rules)
    named = rules.words(
        [
            (name, (*_frame(form.after, rules, name), *run, *_frame(form.tail, rules, name)))
            for name, run in tools.items()
        ]
    )
    call = rules.rule((*before, named))
    more = () if form.between is None else rules.repeat(rules.rule((*between, call)), 0, offer.most - 1)
    return *_frame(form.opening, rules), call, *more, *_frame(form.ending, rules)


def _frame(frame: str, rules: Rules, name: str = "") -> Run:
    def symbols(part: str | list[str]) -> Run:
        if isinstance(part, list):
            return (rules.rule(*(_frame(each, rules, name) for each in part)),)
        if part in frames.RUNS:
            return rules.repeat(*frames.RUNS[part])
        return literal(name if part == frames.TOOL else part)

    return tuple(symbol for part in frames.parts(frame) for symbol in symbols(part))


class _ArgumentsLowering(lowering.JsonLowering):
    def __init__(self, rules: Rules, cases: Cases, extra_keys: bool, spaces: int | None, *, notation: Notation) -> None:
        super().__init__(rules, cases, extra_keys, None if notation else spaces)
        self._notation = notation
        in_key = _IN_KEYWORD if isinstance(notation, Keywords) else _IN_BARE_KEY
        self._keys = BareStrings(BareWriter(rules, "", in_key), self._value)
        if isinstance(notation, Tags | Quotes):
            end = notation.mark if isinstance(notation, Quotes) else notation.end
            self._texts = BareStrings(BareWriter(rules, end, charsets.ALL), self._value)
        literals = notation.literals if isinstance(notation, Tags | Keywords) else "json"
        self._single_quoted = SingleQuoted(rules, self._value) if literals == "python" else None
        if isinstance(notation, Quotes):
            self._layout = _BareLayout(rules, self._value, None, extra_keys, key_start=(), notation=notation)
        elif literals != "json":
            self._layout = PythonLayout(rules, self._value, None, extra_keys, literals=literals)

    def _root(self, root: Goal) -> int:
        self._value(root)  # If nothing fits, `contradiction` explains why from these rules.
        shapes = self._shapes(root)
        objects = [pair for pair in shapes if pair[0] == "object"]
        if shapes and not objects:
            refuse("", 'a call\'s arguments are an object; wrap the value in {"type": "object", "properties": ...}')
        notation, extra_keys = self._notation, self._layout.extra_keys
        if isinstance(notation, Tags):
            value, key_start = partial(self._tagged, tags=notation), literal(notation.key)
            layout = _BareLayout(self._rules, value, None, extra_keys, key_start, ((), ()), notation=notation)
        elif isinstance(notation, Keywords):
            layout = _BareLayout(self._rules, self._value, None, extra_keys, (), ((), ()), notation=notation)
        else:
            return self._rules.later(object(), lambda: self._ways(objects))
        caveats = [(shape, self._caveats(shape)) for _, shape in objects]
        runs = (self._with_caveats(self._keyed(shape, layout, self._keys, own), own) for shape, own in caveats)
        return self._rules.rule(*runs)

    def _ways(self, shapes: lowering.Shapes) -> Iterator[Run]:
        if isinstance(self._notation, Quotes):
            yield from ((*literal(self._notation.mark), *run) for run in self._strings_of(shapes))
            shapes = [pair for pair in shapes if pair[0] != "string"]
        yield from super()._ways(shapes)

    def _run(self, shape: Shape, caveats: Caveats) -> Run:
        if isinstance(self._notation, Quotes) and isinstance(shape, Object):
            return self._keyed(shape, self._layout, self._keys, caveats)
        run = super()._run(shape, caveats)
        if self._single_quoted and isinstance(shape, String):
            return (self._rules.rule(run, (*APOSTROPHE, *self._single_quoted.body(shape, caveats))),)
        if self._single_quoted and isinstance(shape, Object):
            layout = replace(self._layout, key_start=APOSTROPHE)
            return (self._rules.rule(run, self._keyed(shape, layout, self._single_quoted, caveats)),)
        return run

    def _keyed(self, shape: Shape, layout: Layout, strings: Strings, caveats: Caveats) -> Run:
        """Writes an object whose keys aren't JSON's strings. The templates that write `Quotes` sort their keys."""
        assert isinstance(shape, Object)
        keys = KeySpace(shape, layout, self._cases, strings, caveats)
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
    notation: Tags | Quotes | Keywords

    @property
    def punctuation(self) -> Punctuation:
        if isinstance(tags := self.notation, Quotes):
            return Punctuation(",", "", ":", ":", ":" + tags.mark[-1])
        if isinstance(tags, Keywords):
            return Punctuation(", ", "", "=", "=", "=\"'")
        key_end = os.path.commonprefix([tags.text, tags.json])  # noqa: RUF071
        return Punctuation("", tags.key, key_end, key_end, tags.end[-1])

    def key_spellings(self, key: str) -> list[str]:
        return [key]

    def separator(self, mark: str) -> Run:
        if isinstance(self.notation, Keywords):
            return literal("=" if mark == ":" else ", ")
        return literal(mark) if isinstance(self.notation, Quotes) else ()
