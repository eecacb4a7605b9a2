"""What BatchStepActor and the engine say to each other. It imports no MLX, so a simulation can replace the engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NewType, Protocol

from maskloop.errors import MaskloopError
from maskloop.grammar.protocol import (
    Grammar,
    SequenceSpec,
    Weight,
)
from maskloop.types import FinishReason, Logprob, Reason

RequestId = NewType("RequestId", int)


@dataclass(frozen=True)
class Open:
    row: RequestId
    spec: SequenceSpec


@dataclass(frozen=True)
class Attach:
    row: RequestId
    grammar: Grammar
    shortest: int = 0
    """The tokens of the shortest valid answer. Only a row that must close within its limit needs it."""


@dataclass(frozen=True)
class Prefix:
    """Names a cache that belongs to no row."""

    number: int


@dataclass(frozen=True)
class Keep:
    """Keep the first `tokens` of the row's cache, until a `Forget`."""

    row: RequestId
    prefix: Prefix
    tokens: int


@dataclass(frozen=True)
class Forget:
    """Free a kept prefix. It is safe to send for one that isn't kept."""

    prefix: Prefix


@dataclass(frozen=True)
class Adopt:
    """Start `row` from the first `tokens` of another cache, or compute them again if it can't be cut there."""

    row: RequestId
    source: RequestId | Prefix
    tokens: int
    move: bool = False
    """The source is a prefix, and is forgotten rather than copied."""


@dataclass(frozen=True)
class Pause:
    """The row won't be fed for a while. It gives back its worker."""

    row: RequestId
    evict: bool = False
    """It gives back its cache too, and all its tokens are unfed again."""


@dataclass(frozen=True)
class Close:
    """Free a row. It is safe to send for one that isn't open."""

    row: RequestId


Change = Open | Attach | Adopt | Keep | Forget | Pause | Close


@dataclass(frozen=True)
class Feed:
    """Run up to `tokens` of the row's unfed tokens, and sample if that leaves none and the row may. There is room for
    `draft` guesses at the next tokens, which run in the same pass; the row keeps those that it would have chosen
    anyway. There is also room for `branches` of a search, each with a copy of the row's cache and
    `limits.BRANCH_TOKENS` new tokens."""

    row: RequestId
    tokens: int
    draft: int = 0
    branches: int = 0


@dataclass(frozen=True, kw_only=True)
class Progress:
    """What a step did for a row. The counts are totals; `tokens`, `text`, `thinking` and `logprobs` are new."""

    row: RequestId
    unfed: int
    """The row's tokens that its cache doesn't hold yet."""
    taken_back: int = 0
    """So many tokens of earlier reports are dropped before `tokens` are added. Text is never taken back."""
    tokens: tuple[int, ...] = ()
    text: str = ""
    thinking: str = ""
    logprobs: tuple[Logprob, ...] = ()
    completion_tokens: int = 0
    thinking_tokens: int = 0
    cached_tokens: int = 0
    forward_passes: int = 0
    finish: FinishReason | None = None
    stop: str | None = None
    """The stop string that ended the answer, if one did."""
    closed_early: bool = False
    overruled: Mapping[str, Reason] = field(default_factory=dict)
    weights: tuple[Weight, ...] = ()
    scores: tuple[float, ...] = ()
    wanted: Mapping[str, str] = field(default_factory=dict)
    """These three come with the finish, if confidence was asked for: each token's weight, each option's
    log-probability, and the model's own text for each value that was overruled."""
    branches: int = field(default=0, compare=False)
    """The branches that the row would like room for in the next step."""
    passes: int = field(default=0, compare=False)
    """The passes that the engine has run since it was loaded, for all rows."""
    slow: bool = False
    """The row's latest mask was slow to come, or still is."""
    trims: bool = field(default=True, compare=False)
    """Its cache could be cut back to any earlier token."""
    cache_bytes: int = field(default=0, compare=False)
    work_bytes: int = field(default=0, compare=False)
    """What the whole step took beyond weights and caches. 0 if it could not be measured."""


@dataclass(frozen=True)
class Fault:
    """The row can't go on. Other rows are not affected."""

    row: RequestId
    error: MaskloopError


@dataclass
class Run:
    """Permission for the engine to take step after step with the same rows, without asking in between. After the first,
    each row is fed one token, with the same room for a draft and for branches. The engine stops when a row needs a
    decision: it ends, fails, turns slow or quick, wants other branches, or has more than one token to feed."""

    tokens: int
    """No step begins once a row's sequence has grown by this many. So memory must cover that, and one more step."""
    deliver: Callable[[Sequence[Progress]], None]
    """Takes news of streamed rows from each step but the last. The engine's thread calls it, so it must not block."""
    ended: bool = False
    """The actor sets this, from its own thread, and the step in progress is then the last."""


class Engine(Protocol):
    async def step(
        self, changes: Sequence[Change], feeds: Sequence[Feed], run: Run | None = None
    ) -> Sequence[Progress | Fault]:
        """Applies the changes in order, then takes one step, or a `run` of them. Reports on each row that was fed, with
        all that `run.deliver` has not had. A row lives until its `Close`, even after a fault."""
