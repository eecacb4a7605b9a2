"""What the engine and a grammar say to each other. It imports neither MLX nor xgrammar."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, Literal, NamedTuple, NewType, Protocol

from maskloop.types import Reason, ToolCall, Whitespace


@dataclass(frozen=True)
class Vocabulary:
    """The one table of token bytes that masks are built from and answers are decoded from."""

    tokens: Sequence[bytes]
    """As wide as the logits. Special tokens and padding are empty."""
    stop_ids: frozenset[int]
    padding_ids: Sequence[int] = ()
    """Ids that the logits cover and the tokenizer doesn't."""

    @cached_property
    def with_text(self) -> int:
        """Bit `t` is set if token `t` has text."""
        return int("".join("1" if piece else "0" for piece in reversed(self.tokens)), 2)

    @cached_property
    def ids(self) -> Mapping[bytes, int]:
        """Of two tokens with the same text, the later: SentencePiece lists its fallback bytes first."""
        return {piece: token for token, piece in enumerate(self.tokens) if piece}

    @cached_property
    def line_breaks(self) -> Sequence[int]:
        return [token for token, piece in enumerate(self.tokens) if b"\n" in piece and piece.isspace()]

    @cached_property
    def string_ends(self) -> Sequence[int]:
        """The tokens of a quote and then a mark of JSON, which a model means as the end of a string, not its start."""
        return [token for token, piece in enumerate(self.tokens) if piece[:2] in (b'"]', b'"}', b'",', b'":', b'""')]

    @cached_property
    def closing_brackets(self) -> Sequence[int]:
        """The tokens that begin with one, whitespace aside."""
        return [token for token, piece in enumerate(self.tokens) if piece.lstrip().startswith((b"]", b"}"))]


BYTES = Vocabulary([*(bytes([byte]) for byte in range(256)), b""], frozenset({256}))
"""Stands in where there is no model."""


@dataclass(frozen=True)
class GrammarSpec:
    """A constraint in canonical form, within the limits. Equal specs compile to equal grammars."""

    kind: Literal["schema", "regex", "choice", "gbnf", "lark", "structural tag", "tools"]
    text: str
    extra_keys: bool = False
    whitespace: Whitespace = "fixed"
    typed: bool = False
    """The schema was made from a Python type."""
    scope: str = ""
    """See `SequenceSpec.scope`."""


Pools = NewType("Pools", bytes)
"""Two rows of int32: tokens that are never chosen, and for each the allowed token that takes its probability.

If that is the token itself, none does. See `maskloop.grammar.match.pooling`.
"""


class Place(Enum):
    BEFORE_VALUE = auto()
    AFTER_VALUE = auto()
    IN_WORD = auto()
    """In a number or a literal of JSON, which might end here."""
    IN_STRING = auto()
    IN_ESCAPE = auto()
    IN_TEXT = auto()
    """In text that isn't JSON, where each word counts as a value."""
    IN_OPTION = auto()
    """In an answer that isn't JSON, and is one of a list."""


class Slot(NamedTuple):
    """What a position is part of."""

    place: Place
    size: int = 0
    escape: int = 0
    """The bytes of the JSON value that are written so far, and of those the ones of an unfinished escape."""
    is_key: bool = False
    in_array: bool = False
    is_first: bool = False
    """It follows an opening bracket."""
    listed: bool = False
    """The value is one of a list of constants."""
    steps: tuple[float, ...] = ()
    """What a number here may have to be a multiple of."""
    free: bool = False
    """Prose may follow."""
    forced: int | None = None
    """If the mask leaves no choice of text: the token that a tokenizer would spell it with."""


class Position(NamedTuple):
    """What a grammar says of one place in an answer."""

    mask: bytes | None
    """Bit `t % 8` of byte `t // 8` allows token `t` next. None if every token is allowed."""
    complete: bool
    """The answer could end here."""
    pools: Pools | None = None
    slot: Slot | None = None
    """None where there are no values: in thinking, in free text, and in the frame of a tool call."""

    def allows(self, token: int) -> bool:
        return mask_allows(self.mask, token)

    def allows_only(self, tokens: frozenset[int]) -> bool:
        """Whether it forbids every token but these."""
        if self.mask is None:
            return False
        others = bytearray(self.mask)
        for token in tokens:
            others[token // 8] &= ~(1 << token % 8)
        return others == bytes(len(others))


class Guess(NamedTuple):
    token: int
    kind: int
    drafted: bool
    """It is worth a place in the pass, and the position after it has a mask."""


class DraftPlan(NamedTuple):
    """Draft up to `most` tokens, while the chance that all hold is `least` or more."""

    text: bytes
    """The prompt and the answer so far, or the end of them."""
    rates: tuple[float, ...]
    """How often each kind of guess holds."""
    least: float
    most: int


class Directions(NamedTuple):
    """How an answer is steered. The row sets the first four fields, and then keeps whatever each review gives it."""

    closes: bool = False
    streamed: bool = False
    repairs: int = 0
    spare: int = 0
    """The repairs that are left, and the tokens that they may take back."""
    start: int = 0
    """The position that it was last sent back to."""
    kept: bytes = b""
    dead: frozenset[bytes] = frozenset()
    """From there, its text must begin with `kept`, and with none of `dead`."""
    way_out: tuple[int, bytes] | None = None
    """Unless it begins with this token again, it must begin with this text instead."""
    closing: bool = False
    """Only tokens that leave room for an ending are allowed."""
    ending: tuple[int, ...] | None = None
    """Only these are."""
    judging: bool = True


class ReviewRequest(NamedTuple):
    """The answer has room for `left` more tokens, and its last `unsettled` may be taken back."""

    directions: Directions
    left: int
    unsettled: int
    final: bool
    """It means to end here."""


class Mark(NamedTuple):
    """The byte of an answer from which the model would have written something else."""

    offset: int
    reason: Reason


class Review(NamedTuple):
    directions: Directions
    back: int = 0
    """The tokens to take back."""
    blamed: tuple[int, ...] = ()
    """The indices, among those, of the choices that led to a breach."""
    mark: Mark | None = None
    held: int | None = None
    """Only so many of the last tokens may still be taken back. None if no more have become safe."""
    complete: bool = False


class MaskReply(NamedTuple):
    """The next position and those along a draft, with the guess at each."""

    positions: Sequence[Position] = ()
    guesses: Sequence[Guess] = ()
    cut: int | None = None
    """The answer ends at a stop string, this many bytes back."""
    review: Review | None = None
    reply: Any = None
    """To an inquiry's question."""


class Walker(Protocol):
    """The part of a `Matcher` that a draft walks."""

    def position(self) -> Position: ...

    def accept(self, token: int) -> bool:
        """A token that the grammar forbids gives False, now, or `ConstraintError`, at the next question."""

    def rollback(self, count: int) -> None: ...


class Matcher(Walker, Protocol):
    """One answer's position in a grammar. One thread at a time may use it, but for `close`.

    All but `accept`, `rollback` and `close` may be slow: keep them off the model's thread.
    """

    @property
    def complete(self) -> bool:
        """Whether the answer could end here."""

    def ahead(self, plan: DraftPlan) -> MaskReply:
        """See `maskloop.grammar.match.guessing`. It ends where it began."""

    def complete_without(self, count: int) -> bool:
        """Whether the answer would be complete with its last `count` bytes taken off."""

    def review(self, query: ReviewRequest) -> Review:
        """See `maskloop.grammar.steering`. Masks follow the review's course from then on."""

    def close(self) -> None:
        """Stop the work on a question in progress, and free what the matcher holds."""


def mask_allows(mask: bytes | None, token: int) -> bool:
    """Reads a `Position.mask`."""
    return mask is None or bool(mask[token // 8] >> token % 8 & 1)


def mask_of(tokens: Iterable[int], width: int, bits: int = 0) -> bytes:
    """A `Position.mask` that allows the tokens, and those of the `bits`."""
    for token in tokens:
        bits |= 1 << token
    return bits.to_bytes(-(-width // 32) * 4, "little")


class Grammar(Protocol):
    """A compiled constraint. Any number of rows and threads may share it."""

    @property
    def spec(self) -> GrammarSpec: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def repairable(self) -> bool:
        """Whether `check` has rules that masks don't enforce."""

    def matcher(self, stop_ids: frozenset[int]) -> Matcher: ...

    async def shortest(self, room: int) -> int:
        """The tokens that it takes to close an answer from its start. It looks harder if that seems over `room`."""

    async def check(self, text: str) -> Sequence[ToolCall]:
        """The final check, which gives the calls that the text makes. Raises `AnswerError`."""


@dataclass(frozen=True)
class Unconstrained:
    """The row is free text."""


@dataclass(frozen=True)
class GrammarPending:
    """The row has a constraint, and may not sample until its grammar arrives."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are chosen. The defaults change nothing and take the likeliest."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    penalty_window: int | None = None
    seed: int = 0
    logprobs: int | None = None
    confidence: bool = False

    @property
    def is_greedy(self) -> bool:
        """Tiny temperatures choose as 0 does, but can overflow on the way."""
        return self.temperature < 1e-5 or self.top_k == 1


class Weight(NamedTuple):
    """Of one token, as logarithms: its probability among the allowed tokens, and that of them all with no mask."""

    chosen: float
    allowed: float
    size: int = 0
    """In bytes."""


@dataclass(frozen=True)
class Thought:
    """The tokens around a model's thinking. It chooses the first of each, and the rest follow by force."""

    opening: tuple[int, ...]
    """Empty if the prompt has opened it."""
    closing: tuple[int, ...]
    budget: int | None = None


@dataclass(frozen=True, kw_only=True)
class SequenceSpec:
    """All that the engine needs to produce one answer, but for its grammar."""

    prompt: tuple[int, ...]
    max_tokens: int
    guide: Unconstrained | GrammarPending
    asked_tokens: int | None = None
    """The caller's own limit, which `max_tokens` holds within the context."""
    sampling: Sampling = Sampling()
    stop_strings: tuple[str, ...] = ()
    stop_ids: frozenset[int] = frozenset()
    """Beside the vocabulary's own."""
    drop_leading_space: bool = False
    """SentencePiece starts a reply with a space that is not part of it."""
    thought: Thought | None = None
    markers: Mapping[int, bytes] = field(default_factory=dict)
    """The special tokens of a tool call's format. In this row, each has its name for text."""
    closes: bool = False
    """The answer must be whole within `max_tokens`."""
    streamed: bool = False
    """Somebody reads the answer as it comes."""
    options: tuple[tuple[int, ...], ...] = ()
    """If the answer is a choice: its options, as the tokenizer spells them."""
    overrun: int = 0
    """How far past `max_tokens` the model may be run, to settle a value or to read what it wanted."""
    scope: str = ""
    """Work is shared only within one scope, since the time that it saves shows what another caller has sent."""

    @property
    def reach(self) -> int:
        """The most tokens that may follow the prompt in its cache."""
        return self.max_tokens + self.overrun
