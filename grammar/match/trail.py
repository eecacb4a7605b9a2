"""Our parser's state after each step that xgrammar has accepted."""

from collections.abc import Callable
from functools import cached_property
from typing import Generic, TypeVar

from maskloop.grammar.match.parser import Parser, ParserState

P = TypeVar("P", bound=Parser)

_MOST_STATES = 2048
"""The parser forgets its states at this many, to bound memory: most bytes outside strings make a new one."""
_KEPT_STEPS = 64
"""The latest steps whose states survive that. Drafts are shorter; a longer rollback may parse the answer again."""


class Trail(Generic[P]):
    """A step is the unit that xgrammar rolls back. The parser is made, and reads the steps, only when it is asked."""

    def __init__(self, new_parser: Callable[[], P], on_forget: Callable[[], object] = lambda: None) -> None:
        self._new_parser, self._on_forget = new_parser, on_forget
        self._texts: list[bytes] = []
        self._states: dict[int, ParserState] = {}
        """The parser's state by the number of steps taken, in rising order."""

    @cached_property
    def parser(self) -> P:
        return self._new_parser()

    @property
    def has_begun(self) -> bool:
        return bool(self._states)

    def add(self, text: bytes) -> None:
        self._texts.append(text)

    def rollback(self, count: int) -> None:
        del self._texts[len(self._texts) - count :]
        while self._states and next(reversed(self._states)) > len(self._texts):
            self._states.popitem()

    def state(self) -> ParserState:
        self._states = self._states or {0: self.parser.start}
        known, state = next(reversed(self._states.items()))
        for step, text in enumerate(self._texts[known:], known + 1):
            if len(self.parser.states) > _MOST_STATES:
                self.parser.forget()
                self._on_forget()
                self._states = {at: kept for at, kept in self._states.items() if not 0 < at < step - _KEPT_STEPS}
            self._states[step] = state = state.after_text(text)
        return state
