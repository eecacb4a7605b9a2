"""What a job needs of a runtime."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol, TypeVar, Unpack

from maskloop.runtime.intake.options import Options
from maskloop.types import Prompt, Result

T = TypeVar("T")


class Measure(NamedTuple):
    tokens: int
    """The tokens of a prompt."""
    context: int
    """The most tokens in a request, prompt and answer together."""


class Generate(Protocol):
    def __call__(self, prompt: Prompt, *, output: object, **options: Unpack[Options]) -> Awaitable[Result[Any]]: ...


class Apart(Protocol):
    def __call__(self, call: Callable[[], T], /) -> Awaitable[T]: ...


class Means(NamedTuple):
    generate: Generate
    measure: Callable[[Prompt, object, Options], Awaitable[Measure]]
    apart: Apart
    """Runs a call that may block, off the event loop."""
