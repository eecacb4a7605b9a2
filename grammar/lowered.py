"""A constraint as a grammar, with an account of its rules."""

from dataclasses import dataclass

from maskloop.types import Rule


@dataclass(frozen=True)
class Lowered:
    grammar: str
    """In xgrammar's EBNF; or, for Lark and structural tags, in its serialised form."""
    enforced: tuple[Rule, ...]
    checked_after: tuple[Rule, ...] = ()
    warnings: tuple[str, ...] = ()
