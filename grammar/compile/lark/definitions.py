"""What a grammar's names stand for, once its imports, `%override` and `%extend` have been applied. Only the lark
package's own grammars can be imported, so a caller's grammar never names a file. No other module imports that package,
whose terminal patterns are no public interface."""

import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from importlib import resources

import regex
from lark.exceptions import GrammarError
from lark.lexer import Pattern, PatternRE, PatternStr
from lark.load_grammar import TerminalTreeToPattern, eval_escaping

from maskloop import limits
from maskloop.grammar.compile.lark import syntax
from maskloop.grammar.compile.lark.syntax import Definition, Expression, GrammarFile, Literal, Name

_BUNDLED = ("common", "lark", "python", "unicode")
_BRACED_ESCAPE = re.compile(r"\\u\{([0-9A-Fa-f]{1,6})\}|\\.")
_HALF_PAIR = re.compile(r"[\ud800-\udfff]")
_ANY_TEXT = re.compile(r"\((?:\?:)?(?:\.\|\n|\n\|\.)\)\*|\[\\s\\S\]\*|\(\?s:\.\*\)")
"""The ways of writing "any text" as a regex that xgrammar knows."""
_JOINER = TerminalTreeToPattern()
"""lark joins a terminal's parts as text, and sorts its alternatives. Both steps decide where a match ends."""


class Definitions:
    def __init__(self, document: GrammarFile) -> None:
        """Raises `ConstraintError`."""
        self.by_name: dict[str, Definition] = {}
        self._imported: dict[Name, Definition] = {}
        """What each name inside an imported terminal means. As in lark, an `%override` doesn't reach into one."""
        self._renamed: dict[Name, str] = {}
        """What this grammar calls each name that an imported rule uses."""
        self._patterns: dict[Definition, Pattern | None] = {}
        for module in dict.fromkeys(each.module for each in document.imports):
            self._import([each for each in document.imports if each.module == module])
        for definition in document.definitions:
            self._define(definition)
        for definition in document.definitions:  # A bad name is refused even in a rule that nothing uses.
            for use in _names(definition):
                if syntax.is_terminal(definition.name) and not syntax.is_terminal(use.name):
                    use.place.refuse(f"the terminal {definition.name} can't use the rule '{use.name}'; make it a rule")
                self.find(use)

    def find(self, use: Name) -> Definition:
        found = self._imported.get(use) or self.by_name.get(self._renamed.get(use, use.name))
        return found or use.place.refuse(f"unknown name '{use.name}'; define it, or %import it")

    def unwrapped(self, expression: Expression, *, rules: bool = False) -> Expression:
        """Strips brackets around one item, and replaces a terminal's name (with `rules`, a rule's too) by its body."""
        for _ in range(limits.CONSTRAINT_DEPTH):
            if isinstance(expression, syntax.Series | syntax.AnyOf) and len(expression.items) == 1:
                expression = expression.items[0]
            elif isinstance(expression, Name) and (rules or syntax.is_terminal(expression.name)):
                found = self.find(expression)
                if found.body is None or found.parameters or found.attributes:
                    break
                expression = found.body
            else:
                break
        return expression

    def pattern(self, expression: Expression) -> Pattern:
        """Joins a terminal's body into one of lark's patterns. Raises `ConstraintError`."""
        try:
            pattern = self._joined(expression)
        except (GrammarError, re.error, regex.error, OverflowError, ValueError) as error:
            expression.place.refuse(f"this has a faulty escape or regex: {error!s:.200}")
        if len(pattern.value) > limits.CONSTRAINT_BYTES:
            expression.place.refuse(f"written out, this passes {limits.CONSTRAINT_BYTES:,} characters; make it a rule")
        return pattern

    def label(self, expression: Expression) -> str:
        if isinstance(expression, Name):
            return expression.name
        value = (pattern := self.pattern(expression)).value
        return f"{value!r:.40}" if isinstance(pattern, PatternStr) else f"/{value:.40}/".replace("\n", "\\n")

    def after_any_text(self, expression: Expression) -> tuple[str, str] | None:
        """If `expression` is one regex that begins with "any text": the rest of it, without and with its flags."""
        if not (isinstance(expression, Literal) and isinstance(pattern := self.pattern(expression), PatternRE)):
            return None
        start = ("s" in pattern.flags and re.match(r"\.\*", pattern.value)) or _ANY_TEXT.match(pattern.value)
        return (rest := pattern.value[start.end() :], PatternRE(rest, pattern.flags).to_regexp()) if start else None

    def texts(self, expression: Expression) -> list[str]:
        """The texts of a string, or of a choice of strings, that has no flags. Any other expression has none."""
        inner = self.unwrapped(expression)
        options = map(self.unwrapped, inner.items) if isinstance(inner, syntax.AnyOf) else [inner]
        patterns = [self.pattern(each) if isinstance(each, Literal) else None for each in options]
        texts = [each.value for each in patterns if isinstance(each, PatternStr) and not each.flags]
        return texts if len(texts) == len(patterns) and not _HALF_PAIR.search("".join(texts)) else []

    def _joined(self, expression: Expression) -> Pattern:
        match expression:
            case Literal():
                return _literal(expression)
            case syntax.Range(place, low, high):
                if any(end.endswith("i") or len(_literal(Literal(place, end)).value) != 1 for end in (low, high)):
                    place.refuse("each end of a range is one character, without a flag")
                return PatternRE(f"[{low[1:-1]}-{high[1:-1]}]")
            case syntax.Series(_, items):
                return _JOINER.expansion([self.pattern(item) for item in items])
            case syntax.AnyOf(_, items):
                return _JOINER.expansions([self.pattern(item) for item in items])
            case syntax.Counted(_, item, _, _, operator):
                return _JOINER.expr([self.pattern(item), operator])
            case syntax.Substring(place, chunks):
                if len(chunks) > limits.LARK_CHOICES:
                    place.refuse(f"a substring of over {limits.LARK_CHOICES} pieces must stand alone; use a rule")
                runs = ("".join(chunks[a:b]) for a in range(len(chunks)) for b in range(a + 1, len(chunks) + 1))
                return PatternRE(f"(?:{'|'.join(map(re.escape, [*sorted(set(runs), reverse=True), '']))})")
            case Name():
                return self._named(expression)
        return expression.place.refuse("a token, %json or %lark can stand only in a rule, and not in a lazy one")

    def _named(self, use: Name) -> Pattern:
        definition = self.find(use)
        if definition.body is None or definition.parameters or definition.attributes:
            use.place.refuse(f"{use.name} can't be part of a terminal or a lazy rule; only a plain definition can")
        if definition not in self._patterns:
            self._patterns[definition] = None
            self._patterns[definition] = self.pattern(definition.body)
        return self._patterns[definition] or use.place.refuse(
            f"{use.name} refers to itself, which a terminal or a lazy rule can't; make it a plain rule"
        )

    def _import(self, imports: list[syntax.Import]) -> None:
        place, module = imports[0].place, imports[0].module
        if module not in _BUNDLED:
            place.refuse(
                f"'{module}' can't be imported, since no file is read; "
                f"copy its rules in, or import from {', '.join(_BUNDLED)}"
            )
        inner = Definitions(_bundled(module))
        aliases = {each.name: each.alias for each in imports}

        def renamed(name: str) -> str:
            return aliases.get(name) or f"{'_' * name.startswith('_')}{module}__{name.removeprefix('_')}"

        copies = {each: replace(each, name=renamed(each.name)) for each in inner.by_name.values()}
        self.by_name |= {copy.name: copy for each, copy in copies.items() if each.name not in aliases}
        for each in imports:
            if each.name not in inner.by_name:
                each.place.refuse(f"{module} has no '{each.name}'")
            if self.by_name.setdefault(each.alias, copy := copies[inner.by_name[each.name]]) is not copy:
                each.place.refuse(f"'{each.alias}' is imported twice; rename one with ->")
        for definition in copies:
            for use in _names(definition):
                if syntax.is_terminal(definition.name):
                    self._imported[use] = copies[inner.find(use)]
                else:
                    self._renamed[use] = renamed(use.name)

    def _define(self, new: Definition) -> None:
        old = self.by_name.get(new.name)
        if old and not new.directive:
            new.place.refuse(f"'{new.name}' is defined twice; join the two with |, or use %override or %extend")
        if new.directive and not old:
            new.place.refuse(f"'{new.name}' must be defined or imported before {new.directive}")
        if old and new.directive == "%extend":
            fits = old.parameters == new.parameters and not new.attributes
            if not (fits and isinstance(old.body, syntax.AnyOf) and new.body):
                new.place.refuse(
                    f"%extend needs '{new.name}' to have a body and the same parameters, and adds no attribute"
                )
            old.body = replace(old.body, items=(new.body, *old.body.items))
        else:
            self.by_name[new.name] = replace(new)


def _names(definition: Definition) -> Iterator[Name]:
    parts = syntax.walk(definition.body) if definition.body else ()
    return (part for part in parts if isinstance(part, Name) and part.name not in definition.parameters)


@functools.cache
def _bundled(module: str) -> GrammarFile:
    source = (resources.files("lark") / "grammars" / f"{module}.lark").read_text("utf-8")
    return syntax.read(source, f"{module}.lark")


def _literal(literal: Literal) -> Pattern:
    mark = literal.written[0]
    body, _, flags = literal.written[1:].rpartition(mark)
    if mark == '"':
        return PatternStr(_unescaped(body).replace("\\\\", "\\"), flags)
    if "\n" in body and "x" not in flags:
        literal.place.refuse("this / is not closed on its line; only a regex with the flag x may go on")
    return PatternRE(_unescaped(body), flags)


def _unescaped(body: str) -> str:
    """Reads escapes as lark does, and also `\\u{1F332}` and two escapes that form a surrogate pair."""
    body = _BRACED_ESCAPE.sub(lambda escape: f"\\U{escape[1]:0>8}" if escape[1] else escape[0], body)
    text: str = eval_escaping(body)  # type: ignore[no-untyped-call]
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
