"""The keyword "x-lark": a string whose whole text fits a Lark grammar."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from maskloop.errors import ConstraintError
from maskloop.grammar.compile.contextfree import grammar
from maskloop.grammar.compile.contextfree.grammar import CharacterGrammar
from maskloop.grammar.compile.regular.pattern import Pattern
from maskloop.grammar.compile.regular.tree import ANYTHING
from maskloop.grammar.compile.schema.documents import refuse


@dataclass(frozen=True, eq=False)
class LarkPattern(Pattern):
    """As a pattern it is inexact, so wherever its `rules` are not written, it is left to the final check."""

    rules: Callable[[], CharacterGrammar]
    """Lowers the grammar at the first call, which may be slow. Raises `ConstraintError`."""


def lark_pattern(source: str, place: str) -> LarkPattern:
    @functools.cache
    def rules() -> CharacterGrammar:
        # A Lark grammar may hold a schema too, so that module imports this one.
        from maskloop.grammar.compile.lark.lowering import lower

        try:
            return grammar.read(lower(source, None, in_string=True).grammar)
        except ConstraintError as error:
            refuse(place, str(error))

    return LarkPattern(source, ANYTHING, False, lambda text: rules().accepts(text), rules)
