"""A Lark grammar as rules over lexemes, and from there as a grammar for xgrammar."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

from lark.lexer import Pattern, PatternStr

from maskloop import limits
from maskloop.errors import ConstraintError
from maskloop.grammar.compile import token_names
from maskloop.grammar.compile.lark import attributes, indentation, lazy, regexes, syntax
from maskloop.grammar.compile.lark.boundaries import Boundaries
from maskloop.grammar.compile.lark.definitions import Definitions
from maskloop.grammar.compile.lark.lexemes import Boundary, Edge, Lexeme
from maskloop.grammar.compile.lark.matching import Ending
from maskloop.grammar.compile.lark.syntax import (
    Counted,
    Definition,
    Document,
    Expression,
    Literal,
    Name,
    Nested,
    Options,
    Schema,
    Series,
    Substring,
    Token,
)
from maskloop.grammar.compile.lowered import Lowered
from maskloop.grammar.compile.regular.tree import EMPTY, Tree, asserts
from maskloop.grammar.compile.rules import Rules, Run, literal
from maskloop.grammar.compile.schema import enclosed
from maskloop.types import Rule

_Arguments = Mapping[str, int | Definition]
"""For each parameter of a template: a rule, or another template."""


def lower(text: str, tokens: Sequence[bytes] | None) -> Lowered:
    """`tokens` is the model's vocabulary, if there is one. Raises `ConstraintError`."""
    output = _Output(tokens)
    try:
        finished = output.rules.finish(_Lowering(syntax.read(text), output).root())
    except RecursionError:
        raise ConstraintError(
            "the grammar's terminals or groups are nested too deeply to follow; flatten them"
        ) from None
    return Lowered("\n".join([finished.text, *output.schemas]), (Rule("", "lark"),), (), tuple(output.warnings))


@dataclass
class _Output:
    """What a grammar shares with those that are nested in it."""

    tokens: Sequence[bytes] | None
    rules: Rules = field(default_factory=Rules)
    schemas: list[str] = field(default_factory=list)
    warnings: dict[str, None] = field(default_factory=dict)


class _Lowering:
    def __init__(self, document: Document, output: _Output) -> None:
        self._document, self._output = document, output
        self._definitions = Definitions(document)
        self._rules = Rules()
        self._lexemes: dict[str, Lexeme] = {}
        self._symbols: dict[Hashable, int] = {}
        self._instances: set[Hashable] = set()
        self._declared: list[Definition] = []
        self._newline = indentation.newline(self._definitions)
        self._has_gaps = bool(document.ignored or self._newline)
        self._gap = self._terminal(Lexeme("ignored text", document.place, EMPTY))
        self._dispatch = lazy.dispatch(self._definitions)

    def root(self) -> int:
        place = self._document.place
        if "start" not in self._definitions.by_name:
            place.refuse('the rule "start" is not found; the answer starts there, so add it')
        end = self._symbol(Lexeme("the end", place, EMPTY, edge=Edge.END))
        grammar = self._rules.finish(self._rules.rule((self._name(Name(place, "start"), {}), end)))
        if self._newline and grammar.used:
            grammar = indentation.by_depth(grammar, self._lexeme(Name(place, self._newline)), self._terminal)
        for each in self._declared:
            problem = f"{each.name} is only declared, so no text matches it; give it a body with %override"
            if not grammar.used:
                each.place.refuse(f"the grammar matches nothing, since {problem}")
            self._output.warnings[f"{each.place}: {problem}"] = None
        ignored = [self._lexeme(each) for each in self._document.ignored]
        if counted := next((lexeme for lexeme in ignored if lexeme.counted), None):
            counted.place.refuse(f"ignored text can't have a count over {limits.LARK_COUNT:,}; use + instead")
        boundaries = Boundaries(self._output.rules, self._lexemes, ignored)
        if grammar.used and (root := boundaries.write(grammar, Boundary(skips=self._document.skips_first))) is not None:
            for slow in boundaries.slow:
                warning = f"{slow.place}: masks will be slow, since {slow.name} counts many characters of free text"
                self._output.warnings[warning] = None
            return root
        if boundaries.clash:
            first, second = boundaries.clash
            first.place.refuse(
                f"the grammar matches nothing, since {second.name} can never follow {first.name}: a terminal takes all "
                "that its regex does, as in the lark package; narrow it, or make both one non-greedy terminal"
            )
        return place.refuse("the grammar matches nothing; look for an empty class, or a rule with no base case")

    def _alternatives(self, expression: Expression, arguments: _Arguments, *, loose: bool) -> list[Run]:
        """`loose` terminals are under a budget, so they may end anywhere."""
        options = expression.items if isinstance(expression, Options) else [expression]
        strings = {each: None for each in options if _is_string(each)} if len(options) > 1 else {}
        runs = [self._run(each, arguments, loose=loose) for each in options if each not in strings]
        if strings:  # Together they are a trie, where a mask would cost time for each alternative that is open.
            joined = Options(expression.place, tuple(strings))
            lexeme = self._fixed(joined, self._definitions.texts(joined))
            runs.append((self._symbol(lexeme or replace(self._lexeme(joined), ending=Ending.ANYWHERE)),))
        return runs

    def _run(self, expression: Expression, arguments: _Arguments, *, loose: bool) -> Run:
        match expression:
            case Series(_, items):
                return tuple([symbol for item in items for symbol in self._run(item, arguments, loose=loose)])
            case Options():
                return (self._rules.rule(*self._alternatives(expression, arguments, loose=loose)),)
            case Counted(_, item, low, high):
                return self._rules.repeat(
                    self._rules.rule(*self._alternatives(item, arguments, loose=loose)), low, high
                )
            case Name(_, name) if name in arguments or not syntax.is_terminal(name):
                return (self._name(expression, arguments),)
            case Name(_, name) if self._newline and name in (self._newline, indentation.INDENT, indentation.DEDENT):
                return (name,)
        match self._definitions.unwrapped(expression):
            case Name() as declared if self._definitions.find(declared).body is None:
                return (self._name(declared, {}),)
            case Token() | Schema() | Nested() | Substring() as foreign:
                return (self._foreign(foreign, self._written(foreign)),)
        if (key := (self._definitions.pattern(expression), loose)) not in self._symbols:
            texts = sorted(self._definitions.texts(expression))
            # Where one text begins another, the text after them decides which of the two the terminal takes.
            is_plain = not any(later.startswith(earlier) for earlier, later in pairwise(texts))
            fixed = self._fixed(expression, texts) if is_plain else None
            self._symbols[key] = self._symbol(fixed or self._lexeme(expression, loose=loose))
        return (self._symbols[key],)

    def _name(self, use: Name, outer: _Arguments) -> int:
        found = outer[use.name] if use.name in outer else self._definitions.find(use)
        wanted = len(found.parameters) if isinstance(found, Definition) else 0
        if len(use.arguments) != wanted:
            use.place.refuse(f"{use.name} takes {wanted} arguments, not {len(use.arguments)}")
        if isinstance(found, int):
            return found
        values = tuple(self._argument(each, outer) for each in use.arguments)
        self._instances |= {(found, values)} if values else set()
        if len(self._instances) > limits.LARK_TEMPLATES:
            use.place.refuse(f"templates are used in over {limits.LARK_TEMPLATES:,} ways; see that {use.name} ends")
        return self._rules.later(
            (found, values), partial(self._body, found, dict(zip(found.parameters, values, strict=True)))
        )

    def _argument(self, expression: Expression, outer: _Arguments) -> int | Definition:
        if isinstance(expression, Name) and not expression.arguments:
            found = outer[expression.name] if expression.name in outer else self._definitions.find(expression)
            if isinstance(found, int) or found.parameters:
                return found
        return self._rules.rule(self._run(expression, outer, loose=False))

    def _body(self, definition: Definition, arguments: _Arguments) -> list[Run]:
        if definition.body is None:
            self._declared.append(definition)
            return []
        own = attributes.of(definition)
        if "temperature" in definition.attributes:
            self._output.warnings[f"{definition.place}: the request's temperature applies, not a rule's"] = None
        if plan := self._dispatch.get(definition) or lazy.plan(definition, self._definitions):
            return [self._lazily(plan, own.budget)]
        runs = self._alternatives(definition.body, arguments, loose=bool(own.budget))
        return [(self._rules.budgeted(own.budget, *runs),)] if own.budget else runs

    def _lazily(self, plan: lazy.Plan, budget: str) -> Run:
        """A budget covers the text, and leaves the marker out, so that the marker is what comes when it is spent."""
        if isinstance(plan.text, list):
            tokens = self._output.tokens or ()
            others = self._ids(Token(plan.place, "<[*]>")).difference(*map(self._ids, plan.text))
            rules = self._output.rules
            text = self._foreign(
                Expression(plan.place), (rules.loop((rules.rule(token_names.symbol(others, tokens)),)),)
            )
        else:
            text = self._symbol(self._earliest(plan, plan.text))
        text = self._rules.budgeted(budget, (text,)) if budget else text
        marker = () if plan.marker is None else (self._symbol(replace(self._earliest(plan, plan.marker), skips=False)),)
        return text, *marker, *self._run(Series(plan.place, plan.rest), {}, loose=False)

    def _earliest(self, plan: lazy.Plan, source: str) -> Lexeme:
        return Lexeme(plan.name, plan.place, _parsed(source, plan.name, plan.place)[0], Ending.EARLIEST)

    def _fixed(self, expression: Expression, texts: list[str]) -> Lexeme | None:
        """None where an automaton is better: for a few short texts after ignored text, it makes masks quicker."""
        if not texts or not all(texts) or (self._has_gaps and sum(map(len, texts)) <= limits.LARK_SHORT_TEXTS):
            return None
        name = expression.name if isinstance(expression, Name) else f"{texts[0]!r:.40}"
        return Lexeme(name, expression.place, EMPTY, texts=tuple(texts))

    def _lexeme(self, expression: Expression, *, loose: bool = False) -> Lexeme:
        pattern, place = self._definitions.pattern(expression), expression.place
        name = _called(expression, pattern)
        tree, can_be_empty = _parsed(pattern.to_regexp(), name, place)
        # The package refuses a terminal that can be empty. Grammars for llguidance have them, for free text.
        ending = Ending.ANYWHERE if can_be_empty or (loose and not regexes.is_lazy(tree)) else Ending.AS_RE
        short = tree if asserts(tree) else regexes.uncounted(tree)
        counted = None if short is tree else tree
        return Lexeme(name, place, short, ending, counted=counted)

    def _written(self, expression: Token | Schema | Nested | Substring) -> Run:
        """In the output's rules."""
        rules, schemas = self._output.rules, self._output.schemas
        match expression:
            case Token():
                return (rules.rule(token_names.symbol(self._ids(expression), self._output.tokens or ())),)
            case Nested(_, document):
                return (_Lowering(document, self._output).root(),)
            case Substring(_, chunks):
                listed = ", ".join(str(piece) for chunk in chunks for piece in literal(chunk))
                return (rules.rule((f"Substring({listed})",)),) if chunks else ()
            case Schema(place, schema):
                try:
                    schemas.append(enclosed.grammar(schema, limits.WHITESPACE_RUN, prefix := f"s{len(schemas)}_"))
                except ConstraintError as error:
                    place.refuse(str(error))
                return (f"{prefix}root",)

    def _ids(self, token: Token) -> frozenset[int]:
        try:
            return token_names.ids(token.written, self._output.tokens)
        except ConstraintError as error:
            token.place.refuse(str(error), type(error))

    def _foreign(self, expression: Expression, run: Run) -> int:
        return self._symbol(Lexeme("this", expression.place, EMPTY, edge=Edge.FOREIGN, foreign=run))

    def _symbol(self, lexeme: Lexeme) -> int:
        """In one automaton with a count, each length of ignored text would need its own copy of the count's states."""
        if lexeme.skips and self._has_gaps and (lexeme.texts or regexes.counts_far(lexeme.counted or lexeme.tree)):
            return self._rules.rule((self._gap, self._symbol(replace(lexeme, skips=False))))
        return self._rules.rule((self._terminal(lexeme),))

    def _terminal(self, lexeme: Lexeme) -> str:
        self._lexemes[terminal := str(len(self._lexemes))] = lexeme
        return terminal


def _is_string(option: Expression) -> bool:
    only = option.items[0] if isinstance(option, Series) and len(option.items) == 1 else None
    return isinstance(only, Literal) and only.written.startswith('"')


def _called(expression: Expression, pattern: Pattern) -> str:
    """For messages."""
    if isinstance(expression, Name):
        return expression.name
    return (
        f"{pattern.value!r:.40}" if isinstance(pattern, PatternStr) else f"/{pattern.value:.40}/".replace("\n", "\\n")
    )


def _parsed(source: str, name: str, place: syntax.Place) -> tuple[Tree, bool]:
    try:
        return regexes.parse(source)
    except re.error as error:
        place.refuse(f"{name} doesn't compile: {error.msg}")
    except regexes.BeyondMasksError as error:
        place.refuse(f"masks can't follow {name}, since it has {error}")
