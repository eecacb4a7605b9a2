"""What a job needs of a runtime."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol, Unpack

from maskloop.runtime.intake.options import Options
from maskloop.types import Prompt, Result


class Measure(NamedTuple):
    tokens: int
    """The tokens of a prompt."""
    context: int
    """The most tokens in a request, prompt and answer together."""


Measuring = Callable[[Prompt, object, Options], Awaitable[Measure]]


class Generate(Protocol):
    def __call__(self, prompt: Prompt, *, output: object, **options: Unpack[Options]) -> Awaitable[Result[Any]]: ...
