"""The plain values that callers give and get."""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from dataclasses import KW_ONLY, MISSING, Field, dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, Literal, NamedTuple, TypeVar, cast, get_args

from maskloop.errors import IncompleteError

T_co = TypeVar("T_co", covariant=True)

Prompt = str | Sequence[Mapping[str, Any]]
FinishReason = Literal["stop", "length", "tool_calls"]
Whitespace = Literal["fixed", "flexible"]
Reason = Literal["constraint", "repair", "closing"]
BackendName = Literal["mlx", "cpu"]

_DOUBTFUL_BELOW = 0.5


@dataclass(frozen=True)
class JsonSchema:
    """JSON that satisfies `schema`: a dict, JSON text, a file's bytes, or a type that Pydantic can adapt.

    Bytes may be UTF-8, UTF-16 or UTF-32. A keyword from any draft applies, whichever draft the schema declares.

    An object with declared properties gets no others unless its schema asks for them or `extra_keys` is
    set. Fixed whitespace is the layout of `json.dumps`; flexible allows any layout, in bounded runs.
    Flexible also allows exponents, except under `multipleOf`, and `\\u` escapes in keys and constants.
    """

    schema: Any
    _: KW_ONLY
    extra_keys: bool = False
    whitespace: Whitespace = "fixed"


@dataclass(frozen=True)
class Json:
    """Any one JSON value."""


@dataclass(frozen=True)
class Regex:
    """Text that matches the whole of `pattern`, a Python regex. A compiled one brings its flags."""

    pattern: str | re.Pattern[str]


@dataclass(frozen=True)
class Choice:
    """Exactly one of `options`. A mapping gives each a description, which the model is shown."""

    options: Iterable[str] | Mapping[str, str | None]

    def __post_init__(self) -> None:
        if isinstance(self.options, Iterator | MappingView):  # It may serve many requests, or be pickled.
            object.__setattr__(self, "options", tuple(self.options))


@dataclass(frozen=True)
class Gbnf:
    """Text in the language of a GBNF grammar, from its `root` rule."""

    text: str


@dataclass(frozen=True)
class Lark:
    """Text in the language of a Lark grammar, from its `start` rule.

    Priorities and aliases shape only a parse tree, so they change nothing. A lookaround can't see into a token,
    `%json`, `%lark` or `%regex`, and is refused there. A declared terminal matches nothing, except for `_INDENT` and
    `_DEDENT`. In a grammar with those, brackets don't continue a line.
    """

    text: str


@dataclass(frozen=True)
class StructuralTag:
    """Text shaped by an xgrammar structural tag: a dict, JSON text, or xgrammar's own model of one."""

    tag: Any


QUOTE_KEYWORD = "x-quote"


@dataclass(frozen=True)
class Quoted:
    """The annotation that makes a string a `Quote`."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return handler(schema) | {QUOTE_KEYWORD: True}


Quote = Annotated[str, Quoted()]
"""A string that is a piece of the request's source. In JSON Schema it is `"x-quote": true`."""

Span = tuple[int, int]
"""Where a piece of the source starts and ends, in characters: the piece is `source[start:end]`."""

TextConstraint = Regex | Choice | Gbnf | Lark | StructuralTag


@dataclass(frozen=True)
class Rule:
    """One rule of a constraint. `pointer` is its JSON pointer in the schema, and is empty for the other kinds."""

    pointer: str
    keyword: str

    def __str__(self) -> str:
        return f"{self.keyword} at {self.pointer}" if self.pointer else self.keyword


class Alternatives(NamedTuple):
    """The likeliest tokens at one position, as parallel lists. `Logprob`s would take twenty times the memory."""

    tokens: Sequence[int]
    pieces: Sequence[bytes]
    logprobs: Sequence[float]


class _Top:
    """`Logprob.top` for an entry that stores `Alternatives` instead. The tuple is made each time that it is read."""

    def __get__(self, entry: "Logprob | None", _: type) -> tuple["Logprob", ...]:
        rows = zip(*alternatives(entry), strict=True) if entry else ()
        return tuple(Logprob(token=token, bytes=piece, logprob=logprob) for token, piece, logprob in rows)


@dataclass(frozen=True, kw_only=True)
class Logprob:
    """One token and its log-probability, with the likeliest tokens at its position, best first."""

    token: int
    bytes: bytes
    logprob: float
    top: tuple["Logprob", ...] = _Top()  # type: ignore[assignment]

    # A token's bytes may not be valid UTF-8, and JSON has no infinity.
    __pydantic_config__: ClassVar[Any] = {
        "ser_json_bytes": "base64",
        "val_json_bytes": "base64",
        "ser_json_inf_nan": "strings",
    }

    @property
    def text(self) -> str:
        """The token's bytes as text. Part of a character shows as U+FFFD."""
        return self.bytes.decode(errors="replace")


def with_alternatives(entry: Logprob, top: Alternatives) -> Logprob:
    del vars(entry)["top"]
    vars(entry)["_alternatives"] = top
    return entry


def alternatives(entry: Logprob) -> Alternatives:
    if (top := vars(entry).get("top")) is None:
        return cast(Alternatives, vars(entry)["_alternatives"])
    return Alternatives([each.token for each in top], [each.bytes for each in top], [each.logprob for each in top])


@dataclass(frozen=True, kw_only=True)
class Confidence:
    """How sure the model was of one value of its answer. Objects and arrays have one, as well as their members."""

    probability: float
    """The product over the value's tokens, taken after the penalties and the masks, and before the temperature."""
    masked: float
    """The share of the model's probability that the masks removed along the value."""
    wanted: str | None = None
    """If the value was overruled: the start of what the model would have written with no mask, without quotes."""

    @property
    def doubtful(self) -> bool:
        """Whether the value was overruled, or the model gave it less than an even chance."""
        return self.probability < _DOUBTFUL_BELOW or self.wanted is not None


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What a request cost. `cached_tokens` are the prompt tokens that it did not compute itself.

    Those and `forward_passes` depend on what else has run, so `==` leaves them out: equal answers stay equal.
    `completion_tokens` counts a stop token, but no token that was taken back. An answer that nothing can follow
    ends without a stop token.
    """

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = field(compare=False)
    forward_passes: int = field(compare=False)
    thinking_tokens: int = 0
    """The part of `completion_tokens` that came before the answer."""


def call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


@dataclass(frozen=True)
class ToolCall:
    """A call that the model wants made. `arguments` fit the tool's schema.

    They are plain JSON, in which a `Decimal` that a float can't hold is a string with every digit.
    """

    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=call_id, compare=False)


@dataclass(frozen=True, kw_only=True)
class CallPiece:
    """Part of the call at `index`. One call's `arguments` join into its JSON, which is checked only at the end."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """The next piece of a streamed answer, in whole characters."""

    text: str
    thinking: str = ""
    tool_calls: tuple[CallPiece, ...] = ()
    logprobs: tuple[Logprob, ...] = ()

    @cached_property
    def partial(self) -> Any:
        """The answer up to the end of this chunk: parsed, if it is JSON, and otherwise its text.

        Open strings, arrays and objects are there as far as they have come. Any other member appears once it is
        whole. Parts that have ended are shared with later chunks, so copy one before you change it.
        """
        return vars(self).get("_make_partial", lambda: None)()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_make_partial"}
        return state | {"partial": self.partial}


def with_partial(chunk: Chunk, make: Callable[[], Any]) -> Chunk:
    """`make` is not stored in a field, so that a chunk stays a plain value to compare, print or convert."""
    vars(chunk)["_make_partial"] = make
    return chunk


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result(Generic[T_co]):
    """An answer. With `finish_reason == "stop"` it satisfies its whole constraint.

    With any other it has no `value`: reading that raises, and `dataclasses.asdict` and Pydantic leave it out.
    """

    text: str
    finish_reason: FinishReason
    usage: Usage
    logprobs: tuple[Logprob, ...] | None
    value: T_co = field(default_factory=lambda: cast(Any, None))
    """The answer in the type that was asked for. Raises `IncompleteError` if there is none."""
    thinking: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    closed_early: bool = False
    """Whether `on_limit="close"` ended the answer before the model would have. It is still whole and valid."""
    overruled: dict[str, Reason] = field(default_factory=dict, hash=False)
    """The JSON pointer of each value that is not what the model set out to write, and why.

    Wanting another layout, another key, or quotes round the same number doesn't count. The pointer "" also counts
    when the model would have begun with a sentence, unless it gave a choice's options 1% or more.
    """
    confidence: dict[str, Confidence] | None = field(default=None, hash=False)
    """The confidence in each value, by JSON pointer, if it was asked for."""
    probabilities: dict[str, float] | None = field(default=None, hash=False)
    """The probability of each option of a choice, if confidence was asked for.

    An option is scored with its end, so "good" takes nothing from "good enough". Masks, penalties and `logit_bias`
    play no part in these scores.
    """
    spans: dict[str, Span] = field(default_factory=dict, hash=False)
    """The place of each quote in the source, by JSON pointer. `extract` also places other strings and numbers."""
    _decode_seconds: float = 0.0
    """The time from the answer's first token to its last."""
    _prefill: str = ""
    """The start of the answer, which the caller wrote, and which `text` follows."""
    _stop: str | None = None
    """The stop string that ended the answer, if one did."""

    def __post_init__(self) -> None:
        if self.finish_reason != "stop":
            del vars(self)["value"]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An earlier version's pickle lacks the newer fields, and has the value under another name."""
        Result.__init__(self, **{"value" if name == "_value" else name: each for name, each in state.items()})

    def __eq__(self, other: object) -> bool:
        return _members(self) == _members(other) if isinstance(other, Result) else NotImplemented

    def __hash__(self) -> int:
        return hash((self.text, self.finish_reason, self.usage))

    def __repr__(self) -> str:
        return f"Result({', '.join(f'{name}={member!r}' for name, member in _members(self).items())})"

    def __class_getitem__(cls, kind: Any) -> Any:
        """Pydantic skips the hook below for a dataclass with type arguments, unless an annotation brings it."""
        return Annotated[super().__class_getitem__(kind), cls]  # type: ignore[misc]

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        """Pydantic's own schema for a dataclass would read `value` where there is none."""
        from pydantic_core import core_schema

        kinds = {each.name: each.type for each in fields(cls)} | {"value": next(iter(get_args(source)), Any)}
        required = {each.name for each in fields(cls) if each.default is each.default_factory is MISSING}
        record = core_schema.typed_dict_schema(
            {
                name: core_schema.typed_dict_field(handler.generate_schema(kind), required=name in required)
                for name, kind in kinds.items()
            }
        )

        def read(given: Any, validate: Callable[[Any], dict[str, Any]]) -> "Result[Any]":
            members = validate(_members(given) if isinstance(given, Result) else given)
            if members["finish_reason"] == "stop" and "value" not in members:
                raise ValueError('a result that ends with "stop" needs its value')
            return cls(**members)

        write = core_schema.wrap_serializer_function_ser_schema(
            lambda result, dump: dump(_members(result)), schema=record
        )
        return core_schema.no_info_wrap_validator_function(read, record, serialization=write)


def _members(result: Result[Any]) -> dict[str, Any]:
    return {each.name: getattr(result, each.name) for each in fields(result)}


class _NoValue:
    """What `Result.value` falls back on when an instance has no value. Reading it raises `IncompleteError`."""

    def __get__(self, result: Result[Any] | None, _: object = None) -> "_NoValue":
        if result is None:
            return self
        if result.finish_reason == "tool_calls":
            raise IncompleteError("the model called a tool and has not answered yet; read .tool_calls")
        raise IncompleteError(
            f"the answer was cut off after {result.usage.completion_tokens} tokens, so it has no value; "
            "raise max_tokens, or read the unfinished .text"
        )


class _PresentFields:
    """The public fields that one `Result` has. `asdict`, `replace` and serialisers read all that are listed."""

    def __init__(self, every: dict[str, Field[Any]]) -> None:
        self._every = {name: each for name, each in every.items() if not name.startswith("_")}
        self._without_value = {name: each for name, each in self._every.items() if name != "value"}

    def __get__(self, result: Result[Any] | None, _: object = None) -> dict[str, Field[Any]]:
        return self._every if result is None or "value" in vars(result) else self._without_value


if not TYPE_CHECKING:
    Result.value = _NoValue()
    Result.__dataclass_fields__ = _PresentFields(Result.__dataclass_fields__)


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A runtime's state at one moment. `requests`, `rows` and `compiles` are 0 when it is idle."""

    requests: int
    rows: int
    compiles: int
    waiting: int
    context: int
    steps: int
    grammar_cache_bytes: int
    budget_bytes: int
    cache_bytes: int
    evictions: int
    prefix_cache_bytes: int = 0
