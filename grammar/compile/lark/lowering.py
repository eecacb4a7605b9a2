"""A Lark grammar as rules over lexemes, and from there as a grammar for xgrammar."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, pairwise

from maskloop import limits
from maskloop.errors import ConstraintError
from maskloop.grammar.compile.lark import lazy, matching, syntax
from maskloop.grammar.compile.lark.boundaries import Boundaries
from maskloop.grammar.compile.lark.definitions import Definitions
from maskloop.grammar.compile.lark.lexemes import Barrier, Boundary, Lexeme, counts_far, uncounted
from maskloop.grammar.compile.lark.syntax import Definition, Expression, GrammarFile, Name
from maskloop.grammar.compile.regular import parsing
from maskloop.grammar.compile.regular.tree import EMPTY, Repeat, Tree, asserts, walk
from maskloop.grammar.compile.rules import FinishedRules, Lowered, Rules, Run, Symbol, literal, reachable, token_ids
from maskloop.grammar.compile.schema.lowering import embedded
from maskloop.grammar.spec.bounds import SourcePosition
from maskloop.types import Rule

_INDENT, _DEDENT = "_INDENT", "_DEDENT"
_NEWLINES = ("_NEWLINE", "_NL")
_INDENT_WIDTH = 4
_Arguments = Mapping[str, int | Definition]
"""Maps each parameter of a template to a rule, or to another template."""


def lower(text: str, tokens: Sequence[bytes] | None, *, in_string: bool = False) -> Lowered:
    """`tokens` is the model's vocabulary, if there is one. A grammar that goes `in_string` may use only what GBNF can
    say of characters. Raises `ConstraintError`."""
    output = _SharedOutput(tokens, in_string)
    try:
        finished = output.rules.finish(_LarkLowering(syntax.read(text), output).root())
    except RecursionError:
        raise ConstraintError(
            "the grammar's terminals or groups are nested too deeply to follow; flatten them"
        ) from None
    return Lowered("\n".join([finished.text, *output.schemas]), (Rule("", "lark"),), (), tuple(output.warnings))


@dataclass
class _SharedOutput:
    tokens: Sequence[bytes] | None
    in_string: bool
    rules: Rules = field(default_factory=Rules)
    schemas: list[str] = field(default_factory=list)
    warnings: dict[str, None] = field(default_factory=dict)

    def refuse_in_string(self, place: SourcePosition, what: str) -> None:
        if self.in_string:
            place.refuse(f"{what} can't be used in a grammar for a string or a custom tool; leave it out")


class _LarkLowering:
    def __init__(self, document: GrammarFile, output: _SharedOutput) -> None:
        self._document, self._output = document, output
        self._definitions = Definitions(document)
        self._rules = Rules()
        self._lexemes: dict[str, Lexeme] = {}
        self._symbols: dict[Hashable, int] = {}
        self._instances: set[Hashable] = set()
        self._declared: list[Definition] = []
        self._newline = _newline_terminal(self._definitions)
        self._has_gaps = bool(document.ignored or self._newline)
        self._gap = self._terminal(Lexeme("ignored text", document.place, EMPTY))
        self._dispatch = lazy.dispatch(self._definitions)

    def root(self) -> int:
        place = self._document.place
        if "start" not in self._definitions.by_name:
            place.refuse('the rule "start" is not found; the answer starts there, so add it')
        end = self._symbol(Lexeme("the end", place, EMPTY, barrier=Barrier.END))
        grammar = self._rules.finish(self._rules.rule((self._name(Name(place, "start"), {}), end)))
        if self._newline and grammar.used:
            grammar = _by_depth(grammar, self._lexeme(Name(place, self._newline)), self._terminal)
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
        """`loose` says that the rule has a limit on its length, so its terminals may end anywhere."""
        options = expression.items if isinstance(expression, syntax.AnyOf) else [expression]
        strings = {each: None for each in options if _is_string(each)} if len(options) > 1 else {}
        runs = [self._run(each, arguments, loose=loose) for each in options if each not in strings]
        if strings:  # The strings become one trie, since each alternative that is open slows a mask.
            joined = syntax.AnyOf(expression.place, tuple(strings))
            lexeme = self._fixed(joined, self._definitions.texts(joined))
            runs.append((self._symbol(lexeme or replace(self._lexeme(joined), ending=matching.MatchEnd.ANYWHERE)),))
        return runs

    def _run(self, expression: Expression, arguments: _Arguments, *, loose: bool) -> Run:
        match expression:
            case syntax.Series(_, items):
                return tuple([symbol for item in items for symbol in self._run(item, arguments, loose=loose)])
            case syntax.AnyOf():
                return (self._rules.rule(*self._alternatives(expression, arguments, loose=loose)),)
            case syntax.Counted(_, item, low, high):
                once = self._rules.rule(*self._alternatives(item, arguments, loose=loose))
                return self._rules.repeat(once, low, high)
            case Name(_, name) if name in arguments or not syntax.is_terminal(name):
                return (self._name(expression, arguments),)
            case Name(_, name) if self._newline and name in (self._newline, _INDENT, _DEDENT):
                return (name,)
        match self._definitions.unwrapped(expression):
            case Name() as declared if self._definitions.find(declared).body is None:
                return (self._name(declared, {}),)
            case syntax.TokenName() | syntax.InlineSchema() | syntax.Nested() | syntax.Substring() as foreign:
                return (self._foreign(foreign.place, self._written(foreign)),)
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
        arguments = dict(zip(found.parameters, values, strict=True))
        return self._rules.later((found, values), lambda: self._body(found, arguments))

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
        own = lazy.attributes_of(definition)
        if own.budget:
            self._output.refuse_in_string(definition.place, "max_tokens or max_chars")
        if "temperature" in definition.attributes:
            self._output.warnings[f"{definition.place}: the request's temperature applies, not a rule's"] = None
        if plan := self._dispatch.get(definition) or lazy.lazy_rule(definition, self._definitions):
            return [self._lazily(plan, own.budget)]
        runs = self._alternatives(definition.body, arguments, loose=bool(own.budget))
        return [(self._rules.budgeted(own.budget, *runs),)] if own.budget else runs

    def _lazily(self, plan: lazy.LazyRule, budget: str) -> Run:
        """Writes a lazy rule. Its budget leaves the marker out, so that the marker comes once the budget is spent."""
        if isinstance(plan.text, list):
            others = self._ids(syntax.TokenName(plan.place, "<[*]>")).difference(*map(self._ids, plan.text))
            token = self._output.rules.token(others, self._output.tokens)
            text = self._foreign(plan.place, (self._output.rules.loop((token,)),))
        else:
            text = self._symbol(self._earliest(plan, plan.text))
        text = self._rules.budgeted(budget, (text,)) if budget else text
        marker = () if plan.marker is None else (self._symbol(replace(self._earliest(plan, plan.marker), skips=False)),)
        return text, *marker, *self._run(syntax.Series(plan.place, plan.rest), {}, loose=False)

    def _earliest(self, plan: lazy.LazyRule, source: str) -> Lexeme:
        return Lexeme(plan.name, plan.place, _parsed(source, plan.name, plan.place)[0], matching.MatchEnd.EARLIEST)

    def _fixed(self, expression: Expression, texts: list[str]) -> Lexeme | None:
        """A lexeme for fixed texts. A few short ones after ignored text get None: an automaton masks them quicker."""
        if not texts or not all(texts) or (self._has_gaps and sum(map(len, texts)) <= limits.LARK_SHORT_TEXTS):
            return None
        name = expression.name if isinstance(expression, Name) else f"{texts[0]!r:.40}"
        return Lexeme(name, expression.place, EMPTY, texts=tuple(texts))

    def _lexeme(self, expression: Expression, *, loose: bool = False) -> Lexeme:
        name, place = self._definitions.label(expression), expression.place
        tree, can_be_empty = _parsed(self._definitions.pattern(expression).to_regexp(), name, place)
        # lark refuses a terminal that can be empty. Grammars for llguidance have them, for free text.
        loose = loose and not any(isinstance(part, Repeat) and part.lazy for part in walk(tree))
        ending = matching.MatchEnd.ANYWHERE if can_be_empty or loose else matching.MatchEnd.AS_RE
        short = tree if asserts(tree) else uncounted(tree)
        return Lexeme(name, place, short, ending, counted=None if short is tree else tree)

    def _written(self, expression: syntax.TokenName | syntax.InlineSchema | syntax.Nested | syntax.Substring) -> Run:
        """Writes a part that has no lexemes straight into the output's rules."""
        rules, schemas = self._output.rules, self._output.schemas
        match expression:
            case syntax.TokenName():
                return (rules.token(self._ids(expression), self._output.tokens),)
            case syntax.Nested(_, document):
                return (_LarkLowering(document, self._output).root(),)
            case syntax.Substring(place, chunks):
                self._output.refuse_in_string(place, "%regex")
                listed = ", ".join(str(piece) for chunk in chunks for piece in literal(chunk))
                return (rules.rule((f"Substring({listed})",)),) if chunks else ()
            case syntax.InlineSchema(place, schema):
                try:
                    schemas.append(embedded(schema, limits.WHITESPACE_RUN, prefix := f"s{len(schemas)}_"))
                except ConstraintError as error:
                    place.refuse(str(error))
                return (f"{prefix}root",)

    def _ids(self, token: syntax.TokenName) -> frozenset[int]:
        self._output.refuse_in_string(token.place, f"the token {token.written}")
        return token_ids(token.written, self._output.tokens, token.place)

    def _foreign(self, place: SourcePosition, run: Run) -> int:
        return self._symbol(Lexeme("this", place, EMPTY, barrier=Barrier.FOREIGN, foreign=run))

    def _symbol(self, lexeme: Lexeme) -> int:
        """Splits ignored text from a long terminal, or each length of that text would copy the terminal's states."""
        if lexeme.skips and self._has_gaps and (lexeme.texts or counts_far(lexeme.counted or lexeme.tree)):
            return self._rules.rule((self._gap, self._symbol(replace(lexeme, skips=False))))
        return self._rules.rule((self._terminal(lexeme),))

    def _terminal(self, lexeme: Lexeme) -> str:
        self._lexemes[terminal := str(len(self._lexemes))] = lexeme
        return terminal


def _is_string(option: Expression) -> bool:
    only = option.items[0] if isinstance(option, syntax.Series) and len(option.items) == 1 else None
    return isinstance(only, syntax.Literal) and only.written.startswith('"')


def _parsed(source: str, name: str, place: SourcePosition) -> tuple[Tree, bool]:
    try:
        return parsing.parse_exactly(source)
    except re.error as error:
        place.refuse(f"{name} doesn't compile: {error.msg}")
    except parsing.BeyondMasksError as error:
        place.refuse(f"masks can't follow {name}, since it has {error}")


def _newline_terminal(definitions: Definitions) -> str | None:
    """The name of the terminal that ends a line, if the grammar has blocks by indentation."""
    known = definitions.by_name
    if all(name in known and known[name].body is None for name in (_INDENT, _DEDENT)):
        return next((name for name in _NEWLINES if name in known and known[name].body), None)
    return None


def _by_depth(grammar: FinishedRules, line_end: Lexeme, terminal: Callable[[Lexeme], str]) -> FinishedRules:
    """Rewrites a grammar that has `_INDENT` and `_DEDENT`. `terminal` gives a new lexeme its symbol.

    The lark package leaves those two to its `Indenter`. Any width at any depth is not context-free, so here a block is
    always four spaces deeper than its parent, down to a limit. Each rule that can hold a newline is written once for
    each depth, and a newline says by how many levels the next line differs. `_INDENT` and `_DEDENT` take no text, and
    each accounts for one of those levels.
    """
    rules, deepest = Rules(), limits.LARK_INDENTS
    users: dict[Symbol, set[Symbol]] = defaultdict(set)
    for rule, runs in grammar.bodies.items():
        for used in chain(*runs):
            users[used].add(rule)
    lined = set(reachable(list[Symbol]([line_end.name, _INDENT, _DEDENT]), users.__getitem__))

    def shift(before: int, after: int) -> str:
        return terminal(replace(line_end, tree=EMPTY, shift=(before, after)))

    lines = [terminal(replace(line_end, column=_INDENT_WIDTH * level)) for level in range(deepest + 1)]
    changes = {levels: shift(0, levels) for levels in range(-deepest, 2)}
    indent = shift(1, 0)
    dedent = rules.rule(*((shift(-levels, 1 - levels),) for levels in range(1, deepest + 1)))

    def symbol(old: Symbol, depth: int) -> Symbol:
        if old == line_end.name:
            return rules.rule(*((line, changes[level - depth]) for level, line in enumerate(lines[: depth + 2])))
        if isinstance(old, str):
            return indent if old == _INDENT else dedent if old == _DEDENT else old
        depth = depth if old in lined else 0
        rule = rules.later((old, depth), lambda: body(old, depth))
        return rules.budgeted(grammar.budgets[old], (rule,)) if old in grammar.budgets else rule

    def body(rule: int, outer: int) -> Iterator[Run]:
        for run in grammar.bodies[rule]:
            depths = list(accumulate(({_INDENT: 1, _DEDENT: -1}.get(str(each), 0) for each in run), initial=outer))
            if min(depths) < outer or depths[-1] != outer:
                line_end.place.refuse(f"each {_INDENT} needs its {_DEDENT} later in the same option of a rule")
            if max(depths) <= deepest:
                yield tuple(map(symbol, run, depths))

    return rules.finish(rules.rule((symbol(grammar.root, 0),)))
