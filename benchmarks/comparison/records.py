"""What goes to a contender, and what comes back. `None` means that it could not be measured."""

from dataclasses import dataclass
from typing import Any

OURS, UNDRAFTED, LLAMA, STOCK = "maskloop", "no-drafts", "llama-server", "stock"
OTHER = "other-checkout"


class UnfairError(Exception):
    """Going on would give figures that compare unlike things."""


@dataclass(frozen=True)
class Request:
    messages: list[dict[str, str]]
    prompt: list[int]
    """The messages under the model's chat template."""
    schema: dict[str, Any] | None
    max_tokens: int


@dataclass(frozen=True, kw_only=True)
class Answer:
    text: str
    first_token: float | None
    seconds: float
    sampled: int | None
    """Tokens by the contender's own count, which may include a stop token."""
    passes: int | None
    """Those that gave this request tokens."""
    cached: int | None


@dataclass(frozen=True)
class Turn:
    """One contender's work on one group of requests."""

    answers: list[Answer]
    seconds: float
    passes: int | None
    """Of the whole batch, prompts included."""
