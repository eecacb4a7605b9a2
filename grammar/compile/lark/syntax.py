"""Reads a Lark grammar's statements, with the extensions of llguidance and xgrammar."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from maskloop.grammar.compile.regular.tree import QUANTIFIERS
from maskloop.grammar.spec import bounds

_SPACE = re.compile(r"(?:[ \t\r\f\ufeff]|\\ *\r?\n|(?://|#)[^\n]*)*+")
_SPACE_AND_LINES = re.compile(r"(?:[\s\ufeff]|\\ *\r?\n|(?://|#)[^\n]*)*+")
_NAME = r"_*[A-Za-z](?:[A-Za-z0-9_]|-(?!>))*+"
_STRING = r'"(?:[^"\\\n]++|\\.)*+"i?'
_REGEX = r"/(?:[^/\\]++|\\[\s\S])++/[imslux]*"
_COUNT = r"[*+?]|~\s*\+?(\d{1,10})(?:\s*\.\.\s*\+?(\d{1,10}))?|\{\s*(?=[\d,])(\d{0,10})\s*(?:(,)\s*(\d{0,10})\s*)?\}"
_END_OF_OPTION = r"(?=[\n|)\]}]|->|\Z)"


@dataclass(frozen=True, eq=False)
class Expression:
    place: bounds.SourcePosition = field(repr=False)


@dataclass(frozen=True, eq=False)
class Literal(Expression):
    """A string or a regex, with its quotes and flags."""

    written: str


@dataclass(frozen=True, eq=False)
class Range(Expression):
    low: str
    high: str


@dataclass(frozen=True, eq=False)
class Name(Expression):
    name: str
    arguments: tuple[Expression, ...] = ()


@dataclass(frozen=True, eq=False)
class Series(Expression):
    items: tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class AnyOf(Expression):
    items: tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class Counted(Expression):
    item: Expression
    low: int
    high: int | None
    operator: str
    """The count as a regex writes it."""


@dataclass(frozen=True, eq=False)
class TokenName(Expression):
    written: str


@dataclass(frozen=True, eq=False)
class InlineSchema(Expression):
    schema: object


@dataclass(frozen=True, eq=False)
class Substring(Expression):
    chunks: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Nested(Expression):
    document: "GrammarFile"


@dataclass(eq=False)
class Definition:
    """A rule, a template or a terminal. One that is only declared has no body."""

    place: bounds.SourcePosition
    name: str
    body: Expression | None
    parameters: tuple[str, ...] = ()
    attributes: dict[str, Expression | float | None] = field(default_factory=dict)
    directive: str = ""
    """`%override`, `%extend`, or an empty string."""


class Import(NamedTuple):
    place: bounds.SourcePosition
    module: str
    name: str
    alias: str


@dataclass
class GrammarFile:
    place: bounds.SourcePosition
    definitions: list[Definition] = field(default_factory=list)
    imports: list[Import] = field(default_factory=list)
    ignored: list[Expression] = field(default_factory=list)
    skips_first: bool = True
    """Whether ignored text may come before the first terminal."""


def read(source: str, within: str = "grammar") -> GrammarFile:
    """Raises `ConstraintError`."""
    return _LarkParser(source, within).document(r"\Z")


def is_terminal(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


def walk(expression: Expression) -> Iterator[Expression]:
    """Yields the expression and all that is inside it, except the inside of a nested grammar."""
    yield expression
    match expression:
        case Series(_, inner) | AnyOf(_, inner) | Name(_, _, inner):
            for item in inner:
                yield from walk(item)
        case Counted(_, item):
            yield from walk(item)


class _LarkParser:
    def __init__(self, source: str, within: str) -> None:
        self._source, self._within = source, within
        self._at = 0
        self._space = _SPACE

    def document(self, end: str) -> GrammarFile:
        outer, self._space = self._space, _SPACE
        document = GrammarFile(self._place())
        while not self._take(end, _SPACE_AND_LINES):
            self._at = self._skipped(_SPACE_AND_LINES)
            self._statement(document)
            self._expect(rf"(?=\n|{end})", "the end of the line")
        self._space = outer
        return document

    def _statement(self, document: GrammarFile) -> None:
        place = self._place()
        match (directive := self._take(r"%[a-z_]+")) and directive[0]:
            case None | "%override" | "%extend" as directive_name:
                document.definitions.append(self._definition(directive_name or ""))
            case "%ignore":
                document.ignored.append(self._options())
            case "%import":
                document.imports += self._imports(place)
            case "%declare":
                while name := self._take(_NAME):
                    document.definitions.append(Definition(place, name[0], None))
            case "%grammar_options" | "%llguidance":
                for option, value in self._object("%grammar_options").items():
                    if option == "allow_initial_skip" and isinstance(value, bool):
                        document.skips_first = value
                    elif option not in ("no_forcing", "allow_invalid_utf8") or value is not False:
                        place.refuse(f"the option {json.dumps({option: value}):.80} is not supported; leave it out")
            case other:
                place.refuse(f"{other} is not a directive; Lark has %import, %ignore, %declare, %override and %extend")

    def _definition(self, directive: str) -> Definition:
        self._take(r"[?!]{1,2}")
        place, name = self._place(), self._expect(_NAME, 'a rule, as in name: "text",')[0]
        parameters = self._listed(lambda: self._expect(_NAME, "a parameter")[0], "}") if self._take(r"\{") else []
        attributes = self._listed(self._attribute, "]") if self._take(r"\[") else []
        if (parameters or attributes) and is_terminal(name):
            place.refuse(f"the terminal {name} can't have parameters or attributes; make it a rule")
        if len(set(parameters)) < len(parameters) or len(dict(attributes)) < len(attributes):
            place.refuse(f"{name} has a parameter or an attribute twice")
        self._take(r"\.\s*[+-]?\d+")  # A priority picks among the trees of a text, and never changes which texts parse.
        self._expect(":", f'":" after {name},')
        return Definition(place, name, self._options(), tuple(parameters), dict(attributes), directive)

    def _attribute(self) -> tuple[str, Expression | float | None]:
        name = self._expect(_NAME, "an attribute")[0]
        if not self._take("="):
            return name, None
        number = self._take(r"-?\d+(\.\d*)?([eE][+-]?\d+)?")
        return name, float(number[0]) if number else self._atom()

    def _imports(self, place: bounds.SourcePosition) -> list[Import]:
        path = self._expect(rf"\.?{_NAME}(?:\.{_NAME})*", "a name, as in common.INT,")[0]
        if self._take(r"\("):
            names = self._listed(lambda: self._expect(_NAME, "a name")[0], ")")
            return [Import(place, path, name, name) for name in names]
        module, _, name = path.rpartition(".")
        return [Import(place, module, name, self._expect(_NAME, "a name")[0] if self._take("->") else name)]

    def _options(self) -> AnyOf:
        place, options = self._place(), [self._series()]
        while self._take(r"\|", _SPACE_AND_LINES):
            options.append(self._series())
        return AnyOf(place, tuple(options))

    def _series(self) -> Series:
        place, items = self._place(), []
        while not self._take(_END_OF_OPTION):
            items.append(self._counted(self._atom()))
        if self._take("->"):
            self._expect(_NAME, "an alias")
        return Series(place, tuple(items))

    def _counted(self, item: Expression) -> Expression:
        place = self._place()
        if not (count := self._take(_COUNT)):
            return item
        if count[0] in QUANTIFIERS:
            return Counted(item.place, item, *QUANTIFIERS[count[0]], count[0])
        first, last, comma = count[1] or count[3], count[2] or count[5], count[2] or count[4]
        low = int(first or 0)
        high = int(last) if last else None if comma else low
        if high is not None and high < low:
            place.refuse(f"the count {count[0]} runs backwards")
        return Counted(item.place, item, low, high, f"{{{low},{last or ''}}}" if comma else f"{{{low}}}")

    def _atom(self) -> Expression:
        place = self._place()
        if string := self._take(_STRING):
            if self._take(r"\.\."):
                return Range(place, string[0], self._expect(_STRING, "the range's last character")[0])
            return Literal(place, string[0])
        if name := self._take(_NAME):
            arguments = self._listed(self._atom, "}") if self._take(r"\{(?!\s*[\d,])") else []
            return Name(place, name[0], tuple(arguments))
        if regex := self._take(_REGEX):
            return Literal(place, regex[0])
        if bracket := self._take(r"[(\[]"):
            outer, self._space = self._space, _SPACE_AND_LINES
            inner = self._options()
            if not self._take(r"\)" if bracket[0] == "(" else r"\]"):
                place.refuse(f"this {bracket[0]} is never closed")
            self._space = outer
            return inner if bracket[0] == "(" else Counted(place, inner, 0, 1, "?")
        return self._extension(place)

    def _extension(self, place: bounds.SourcePosition) -> Expression:
        if token := self._take(r"<[^<>\n]+>"):
            return TokenName(place, token[0])
        if self._take("%json"):
            bounds.written(schema := self._json("the schema after %json"), "schema")
            return InlineSchema(place, schema)
        if self._take(r"%lark\s*\{"):
            return Nested(place, self.document(r"\}"))
        if self._take("%regex"):
            match list(self._object("%regex").items()):
                case [("substring_chars", str(text))]:
                    return Substring(place, tuple(text))
                case [("substring_chunks", list(chunks))] if all(isinstance(chunk, str) for chunk in chunks):
                    return Substring(place, tuple(filter(None, chunks)))
            place.refuse('%regex takes either "substring_chars", a string, or "substring_chunks", a list of strings')
        if unclosed := self._take('["/]'):
            place.refuse(f"this {unclosed[0]} is never closed")
        return self._refuse("a string, a regex, a name or a group")

    def _json(self, what: str) -> object:
        place = self._place()
        try:
            value, self._at = json.JSONDecoder().raw_decode(self._source, self._skipped(_SPACE_AND_LINES))
        except ValueError as error:
            place.refuse(f"{what} is not valid JSON: {error}")
        return value

    def _object(self, directive: str) -> dict[str, object]:
        place, value = self._place(), self._json(f"the object after {directive}")
        return value if isinstance(value, dict) else place.refuse(f"{directive} takes a JSON object")

    def _listed(self, item: Callable[[], Any], closing: str) -> list[Any]:
        items = [item()]
        while self._take(","):
            items.append(item())
        self._expect(re.escape(closing), f'"," or "{closing}"')
        return items

    def _take(self, pattern: str, space: re.Pattern[str] | None = None) -> re.Match[str] | None:
        if found := re.compile(pattern).match(self._source, self._skipped(space)):
            self._at = found.end()
        return found

    def _expect(self, pattern: str, what: str) -> re.Match[str]:
        return self._take(pattern) or self._refuse(what)

    def _refuse(self, expected: str) -> NoReturn:
        place = self._place()
        found = self._source[place.offset : place.offset + 20].partition("\n")[0]
        place.refuse(f"expected {expected.rstrip(',')}, but found {repr(found) if found else 'the end of the line'}")

    def _skipped(self, space: re.Pattern[str] | None = None) -> int:
        skipped = (space or self._space).match(self._source, self._at)
        return skipped.end() if skipped else self._at

    def _place(self) -> bounds.SourcePosition:
        return bounds.SourcePosition(self._source, self._skipped(), self._within)
