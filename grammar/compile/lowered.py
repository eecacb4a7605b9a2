"""A constraint as a grammar, with an account of its rules."""

from dataclasses import dataclass

from maskloop.types import Rule


@dataclass(frozen=True)
class Lowered:
    grammar: str
    """In xgrammar's EBNF; or, for a structural tag, in its serialised form."""
    enforced: tuple[Rule, ...]
    checked_after: tuple[Rule, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def repairable(self) -> bool:
        """A Pydantic validator doesn't count, since only the caller's process can run it. It isn't a keyword."""
        return any(rule.keyword == "regex" or rule.pointer.endswith(f"/{rule.keyword}") for rule in self.checked_after)
