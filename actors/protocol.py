"""What the actors need of a compiler and of a prepared request, so that a simulation can replace both."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from maskloop.engine.protocol import Progress
from maskloop.grammar.protocol import (
    Grammar,
    GrammarSpec,
    SequenceSpec,
    Unconstrained,
)
from maskloop.types import CallPiece, Confidence, ToolCall


class Compilation(Protocol):
    """One constraint on its way to a grammar."""

    @property
    def spent(self) -> float:
        """The seconds that it has taken so far, mostly in CPU time."""

    async def run(self) -> Grammar | None:
        """Works on it for a moment, and gives None if there is more to do.

        Raises `ConstraintError` for a fault of the constraint's own, such as passing `limits.COMPILE_SECONDS`.
        """

    def suspend(self) -> None:
        """It takes no CPU until the next `run`."""

    def close(self) -> None:
        """Stops the work, if it has not ended."""


class Compiler(Protocol):
    def start(self, spec: GrammarSpec) -> Compilation: ...


class CallReader(Protocol):
    """Tells what a model says from the calls that it makes, as the text comes."""

    def feed(self, text: str) -> tuple[str, Sequence[CallPiece]]: ...

    def finish(self, calls: Sequence[ToolCall]) -> tuple[str, Sequence[CallPiece]]:
        """What was held back, given the calls that the final check found."""


class Job(Protocol):
    """A valid request, ready to run."""

    @property
    def row(self) -> SequenceSpec: ...

    @property
    def grammar(self) -> GrammarSpec | Unconstrained: ...

    def call_reader(self) -> CallReader | None:
        """None if no tool may be called."""

    async def value(self, text: str, calls: Sequence[ToolCall]) -> Any:
        """A finished answer that has passed its grammar's check, in the caller's type; or `AnswerError`."""

    def partials(self) -> Callable[[str], Callable[[], Any]]:
        """For one stream. Takes each chunk's text, and gives what makes its `partial`."""

    async def confidence(self, text: str, last: Progress) -> tuple[dict[str, Confidence], dict[str, float] | None]:
        """In each value of the text that the grammar saw, and each option's probability."""
