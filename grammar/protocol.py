"""What the engine and a grammar say to each other. This module imports neither MLX nor xgrammar.

A `GrammarSpec` is compiled into a `Grammar`, which gives each answer a `Matcher`. Before each token the engine asks the
matcher for a `Position`: the mask of allowed tokens, and what part of the answer comes next. With a `DraftPlan`, the
matcher also guesses the next tokens and gives the position after each, so that one pass can verify them all. An answer
that may be repaired or closed early also sends a `ReviewRequest`, and the `Review` may send it back.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, Literal, NamedTuple, NewType, Protocol

from maskloop.images.tiles import ImageBytes, Tile
from maskloop.types import Reason, Span, ToolCall, Whitespace


@dataclass(frozen=True)
class Vocabulary:
    """The one table of token bytes that masks are built from and answers are decoded from."""

    tokens: Sequence[bytes]
    """Each token's bytes, by id, for as many ids as the logits have. Special tokens and padding are empty."""
    stop_ids: frozenset[int]
    padding_ids: Sequence[int] = ()
    """Ids that the logits cover and the tokenizer doesn't."""

    @cached_property
    def with_text(self) -> int:
        """A set of tokens as an integer: bit `t` is set if token `t` has text."""
        return int("".join("1" if piece else "0" for piece in reversed(self.tokens)), 2)

    @cached_property
    def ids(self) -> Mapping[bytes, int]:
        """Token ids by their text. Of two with one text the later wins, as SentencePiece lists fallback bytes first."""
        return {piece: token for token, piece in enumerate(self.tokens) if piece}

    @cached_property
    def line_breaks(self) -> Sequence[int]:
        return [token for token, piece in enumerate(self.tokens) if b"\n" in piece and piece.isspace()]

    @cached_property
    def string_ends(self) -> Sequence[int]:
        """The tokens in which JSON punctuation follows a quote. A model uses them to end a string, not to start one."""
        return [token for token, piece in enumerate(self.tokens) if piece[:2] in (b'"]', b'"}', b'",', b'":', b'""')]

    @cached_property
    def closing_brackets(self) -> Sequence[int]:
        """The tokens that begin with `]` or `}`, whitespace aside."""
        return [token for token, piece in enumerate(self.tokens) if piece.lstrip().startswith((b"]", b"}"))]


BYTES = Vocabulary([*(bytes([byte]) for byte in range(256)), b""], frozenset({256}))
"""A vocabulary of single bytes and one stop token, for work with a grammar when no model is loaded."""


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
"""Packed int32 `[2, pairs]`: donor tokens, which are never chosen, and the allowed heir that takes each one's
probability. A donor that is its own heir just loses its probability. See `maskloop.grammar.match.pooling`."""


class Place(Enum):
    BEFORE_VALUE = auto()
    AFTER_VALUE = auto()
    IN_WORD = auto()
    """Inside a JSON number or literal, which might end here."""
    IN_STRING = auto()
    IN_ESCAPE = auto()
    IN_TEXT = auto()
    """Inside text that isn't JSON, where each word counts as a value."""
    IN_OPTION = auto()
    """Inside an answer that isn't JSON, and that must be one of a fixed list of texts."""


class Slot(NamedTuple):
    """The part of the answer that the next token will be written into."""

    place: Place
    size: int = 0
    """The bytes of the current JSON value that are written so far."""
    escape: int = 0
    """How many of those bytes belong to an unfinished escape."""
    is_key: bool = False
    in_array: bool = False
    is_first: bool = False
    """The position directly follows an opening bracket."""
    listed: bool = False
    """The value must be one of a list of constants, such as an enum."""
    steps: tuple[float, ...] = ()
    """The `multipleOf` values that may apply to a number here."""
    free: bool = False
    """The mask allows ordinary prose next, so the value is free text rather than a fixed shape."""
    forced: int | None = None
    """Where the mask allows only one text: the token that a tokenizer would begin that text with."""
    quote: bool = False
    """The string is held to the source."""


class Position(NamedTuple):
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
        if self.mask is None:
            return False
        others = bytearray(self.mask)
        for token in tokens:
            others[token // 8] &= ~(1 << token % 8)
        return others == bytes(len(others))


FREE_POSITION = Position(None, False)
"""A position in free text, where every token is allowed."""


class Guess(NamedTuple):
    token: int
    kind: int
    """Where the guess came from, as an index into `DraftPlan.rates`."""
    drafted: bool
    """The token is likely enough for the next pass to verify it, and the position after it has a mask."""


class DraftPlan(NamedTuple):
    """Draft up to `most` tokens, for as long as the chance that all of them are right is `least` or more."""

    text: bytes
    """The end of the prompt and the answer so far. Guesses are copied from it."""
    rates: tuple[float, ...]
    """How often each kind of guess has been right."""
    least: float
    most: int


class Directions(NamedTuple):
    """How an answer is being repaired or closed. The engine sets the first four fields, and each review updates them.
    The engine keeps this and sends it with each review, so any worker can take the answer over."""

    closes: bool = False
    streamed: bool = False
    repairs: int = 0
    spare: int = 0
    """`repairs` is the number of repairs left, and `spare` the number of tokens that they may still take back."""
    start: int = 0
    """The length, in tokens, that the answer was last sent back to. The fields below apply from there."""
    kept: bytes = b""
    dead: frozenset[bytes] = frozenset()
    """After a repair, the new text must begin with `kept`, and with none of the `dead` texts."""
    way_out: tuple[int, bytes] | None = None
    """A token and a text that ends an array. Unless the model takes that token again, the text replaces `kept`."""
    closing: bool = False
    """The answer met its token limit, so masks allow only the tokens that leave room for an ending."""
    ending: tuple[int, ...] | None = None
    """The exact tokens that must end the answer, if a review has dictated them."""
    judging: bool = True
    """Values are still checked as they end. This stops once an ending is dictated, or repair has given up."""


class ReviewRequest(NamedTuple):
    """The answer has room for `left` more tokens, and its last `unsettled` tokens may still be taken back."""

    directions: Directions
    left: int
    unsettled: int
    final: bool
    """The answer will end here, unless the review sends it back."""


class Mark(NamedTuple):
    """The offset of a byte in the answer at which the model was overruled, and why."""

    offset: int
    reason: Reason


class Review(NamedTuple):
    directions: Directions
    back: int = 0
    blamed: tuple[int, ...] = ()
    """The indices, among the tokens taken back, of the choices that broke a rule."""
    mark: Mark | None = None
    held: int | None = None
    """How many of the last tokens a stream must still hold back. None if it may send no more than it already could."""
    complete: bool = False
    """The answer must close within its limit, and is whole as it stands."""


class MaskReply(NamedTuple):
    """The next position, and then the one after each drafted guess. `guesses[i]` is the guess at `positions[i]`."""

    positions: Sequence[Position] = ()
    guesses: Sequence[Guess] = ()
    cut: int | None = None
    """If a stop string ends the answer: how many bytes to cut from its end."""
    review: Review | None = None
    reply: Any = None
    """The result of an `Ask`, the question that a steering inquiry puts to the grammar."""


class Walker(Protocol):
    """The part of a `Matcher` that drafting needs."""

    def position(self) -> Position: ...

    def accept(self, token: int) -> bool:
        """Advance by a token. If it is forbidden, return False, or else raise `ConstraintError` from a later call."""

    def rollback(self, count: int) -> None: ...


class Matcher(Walker, Protocol):
    """One answer's position in a grammar. One thread at a time may use it, though any thread may `close` it. Every
    method but `accept`, `rollback`, `follow` and `close` may be slow, so keep those calls off the model's thread."""

    @property
    def complete(self) -> bool:
        """Whether the answer could end here."""

    def ahead(self, plan: DraftPlan) -> MaskReply:
        """The next position, and a draft from there. The matcher is left where it was."""

    def complete_without(self, count: int) -> bool:
        """Whether the answer would be complete with its last `count` bytes taken off."""

    def review(self, query: ReviewRequest) -> Review:
        """Decide whether the answer must go back. Later masks obey the directions in the result."""

    def follow(self, directions: Directions, room: int, /) -> object:
        """Obey the directions of another matcher's review from here on. The whole answer may take `room` tokens."""

    def close(self) -> None:
        """Stop any call in progress, and release what the matcher holds."""


def mask_allows(mask: bytes | None, token: int) -> bool:
    return mask is None or bool(mask[token // 8] >> token % 8 & 1)


def mask_of(tokens: Iterable[int], width: int, bits: int = 0) -> bytes:
    """A `Position.mask` over `width` tokens that allows `tokens`, and those whose bits are set in `bits`."""
    for token in tokens:
        bits |= 1 << token
    return bits.to_bytes(-(-width // 32) * 4, "little")


class Grammar(Protocol):
    """A compiled constraint. Any number of sequences and threads may share it."""

    @property
    def spec(self) -> GrammarSpec: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def repairable(self) -> bool:
        """Whether the constraint has rules that masks can't enforce, so that an answer may need repair."""

    def matcher(self, stop_ids: frozenset[int], source: str | None) -> Matcher:
        """`source`, here and below, is the text that quotes are pieces of."""

    async def check_prefill(self, prefill: Sequence[int], source: str | None) -> None:
        """Raises `ArgumentError` unless the masks allow an answer to begin with these tokens."""

    async def shortest(self, room: int, source: str | None, prefill: Sequence[int]) -> int:
        """The tokens in a shortest whole answer, after the `prefill`. If a quick count is over `room`, a slower search
        tries to beat it."""

    async def check(self, text: str, source: str | None) -> Sequence[ToolCall]:
        """The final check of a finished answer. Returns the tool calls that it makes, or raises `AnswerError`."""

    async def spans(self, text: str, source: str) -> dict[str, Span]:
        """The place of each quote of an answer that has passed that check."""


@dataclass(frozen=True)
class Unconstrained:
    """The sequence is free text."""


@dataclass(frozen=True)
class GrammarPending:
    """The sequence has a constraint, and may not sample until its grammar arrives."""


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
        """A tiny temperature counts as greedy: it would choose as 0 does, but dividing by it can overflow."""
        return self.temperature < 1e-5 or self.top_k == 1


class Weight(NamedTuple):
    """What one token adds to a value's confidence."""

    chosen: float
    allowed: float
    """Log-probabilities: `chosen` is the token's among the allowed tokens, and `allowed` is theirs with no mask."""
    size: int = 0
    """The token's length in bytes."""


@dataclass(frozen=True)
class Thought:
    """The tokens that open and close thinking. The model chooses the first of each, and the rest are forced."""

    opening: tuple[int, ...]
    """Empty if the prompt has already opened the thinking."""
    closing: tuple[int, ...]
    budget: int | None = None
    before_closing: tuple[int, ...] = ()
    """The whitespace that a model writes before it closes. If the budget runs out, these are its last tokens."""


@dataclass(frozen=True, kw_only=True)
class SequenceSpec:
    """All that the engine needs to produce one answer, but for its grammar."""

    prompt: tuple[int, ...]
    max_tokens: int
    guide: Unconstrained | GrammarPending
    asked_tokens: int | None = None
    """The limit that the caller asked for. `max_tokens` is that limit, cut to fit the context."""
    sampling: Sampling = Sampling()
    stop_strings: tuple[str, ...] = ()
    stop_ids: frozenset[int] = frozenset()
    """Stop tokens in addition to the vocabulary's own."""
    stop_names: Mapping[int, str] = field(default_factory=dict)
    """The stop string that named each of those."""
    drop_leading_space: bool = False
    """SentencePiece starts a reply with a space that is not part of it."""
    prefill: tuple[int, ...] = ()
    prefill_text: str = ""
    """The prompt's last tokens, and their text, if the caller has begun the answer. The grammar reads them first."""
    thought: Thought | None = None
    markers: Mapping[int, bytes] = field(default_factory=dict)
    """The special tokens of the tool-call format, each with the text that it stands for in this answer."""
    closes: bool = False
    """The answer must be whole within `max_tokens`."""
    streamed: bool = False
    """Somebody reads the answer as it comes."""
    options: tuple[tuple[int, ...], ...] = ()
    """If the answer is a choice: the tokens of each option, as the tokenizer spells it."""
    overrun: int = 0
    """How far past `max_tokens` the model may be run, to settle a value or to read what it wanted."""
    source: str | None = None
    """The text that quotes are pieces of, if the constraint has any."""
    scope: str = ""
    """Work is shared only within one scope, since the time that it saves shows what another caller has sent."""
    image_bytes: ImageBytes = ImageBytes()  # noqa: RUF009
    tiles: tuple[Tile, ...] = ()
    """Those of the prompt's images, in order. They are decoded only once the request has been admitted."""

    @property
    def prompt_text(self) -> tuple[int, ...]:
        """The prompt without the placeholders of its tiles."""
        starts, ends = [0, *(tile.end for tile in self.tiles)], [*(tile.start for tile in self.tiles), None]
        runs = [self.prompt[start:end] for start, end in zip(starts, ends, strict=True)]
        return tuple(token for run in runs for token in run) if self.tiles else self.prompt

    @property
    def reach(self) -> int:
        """The most tokens that may follow the prompt in the sequence's cache."""
        return self.max_tokens + self.overrun
