"""A pattern, ready for masks and for the final check."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import regex

from maskloop import limits
from maskloop.grammar.compile.regular import derivatives, dialects, parsing
from maskloop.grammar.compile.regular.automaton import Automaton, TooLargeError
from maskloop.grammar.compile.regular.tree import Tree, asserts, searched, unanchored


@dataclass(frozen=True, eq=False)
class Pattern:
    """`tree` matches whole texts: all that the pattern does and, unless it is `exact`, some more."""

    source: str
    tree: Tree
    exact: bool
    test: Callable[[str], object]
    """Decides where an automaton can't."""

    @functools.cached_property
    def automaton(self) -> Automaton | None:
        """None if it would be too large."""
        try:
            return derivatives.automaton(self.tree)
        except TooLargeError:
            return None

    @property
    def exact_as_rules(self) -> bool:
        """Whether it stays exact with no automaton. Rules that are written from `tree` leave its assertions out."""
        return self.exact and not asserts(self.tree)

    def matches(self, text: str) -> bool:
        """Linear in the text if there is an exact automaton. If not, it may raise `TimeoutError`."""
        if self.automaton is None:
            return bool(self.test(text))
        return self.automaton.accepts(text) and (self.exact or bool(self.test(text)))


@functools.lru_cache(256)
def ecma(source: str, *, typed: bool = False) -> Pattern:
    """A schema's pattern, or a Python type's, which may match anywhere in the text. Raises `re.error`."""
    respelt = dialects.from_pydantic(source) if typed else dialects.from_ecma(source)
    tree, exact = parsing.parse(respelt)
    return Pattern(source, searched(tree), exact, _backtracking(regex.search, respelt))


@functools.lru_cache(256)
def python(source: str) -> Pattern:
    """A regex that must match the whole text. Raises `re.error`."""
    respelt = dialects.from_python(source)
    tree, exact = parsing.parse(respelt)
    return Pattern(source, unanchored(tree), exact, _backtracking(regex.fullmatch, respelt))


def _backtracking(match: Callable[..., object], source: str) -> Callable[[str], object]:
    """Unlike `re`, `regex` can be given a time limit, and lets other threads run."""
    plain = functools.cache(lambda: parsing.plainly(source))
    return lambda text: match(plain(), text, timeout=limits.PATTERN_SECONDS, concurrent=True)
