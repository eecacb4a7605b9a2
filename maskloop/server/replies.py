"""What the APIs share in replying: the `Translation` of a request, and JSON that is written a piece at a time.

Nothing here does I/O. With logprobs, one reply can be hundreds of megabytes, so it is never built whole.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any, ClassVar, Generic, TypeVar

from pydantic_core import to_json

from maskloop import limits
from maskloop.runtime.api import Runtime
from maskloop.runtime.bulk import one_prompt
from maskloop.runtime.intake.options import validate
from maskloop.server.bodies import Json
from maskloop.server.faults import HttpError
from maskloop.types import Chunk, FinishReason, Logprob, Prompt, Result, alternatives

T = TypeVar("T")

_MARKER = secrets.token_hex(16)
"""Holds a `LongArray`'s place in a reply. It is never sent, so no text can hold it."""
_WRITTEN_MARKER = to_json(_MARKER)


@dataclass(frozen=True)
class SampledPrompt:
    """One prompt. It gets an answer for each seed, and the answers to all a request's prompts are numbered in order."""

    prompt: Prompt
    output: object
    options: Json
    seeds: Sequence[int | None]


@dataclass(frozen=True)
class SampleCall:
    """One answer to make, by `runtime.generate(**arguments)` or `runtime.stream(**arguments)`."""

    prompt_index: int
    runtime: Runtime
    arguments: Json


class Translation(ABC):
    """What an API makes of one request: its prompts, and how to reply. The defaults suit server-sent events."""

    media_type: ClassVar[str] = "text/event-stream"
    end_marker: ClassVar[bytes] = b""

    def __init__(self, asks: Sequence[SampledPrompt], *, streamed: bool) -> None:
        self.asks = asks
        self.count = sum(len(ask.seeds) for ask in asks)
        self.streamed = streamed

    def samples(
        self, runtime: Runtime, defaults: Json, output: object = None, salt: Callable[[Any], Any] = lambda own: own
    ) -> Iterator[SampleCall]:
        """Each answer, in order. `defaults` and `output` serve a prompt that lacks its own. Raises `ArgumentError`."""
        for index, ask in enumerate(self.asks):
            options = defaults | {"output": output if ask.output is None else ask.output} | ask.options
            options["cache_salt"] = salt(options.get("cache_salt"))
            view, arguments = runtime, {"prompt": ask.prompt, **options}
            if len(ask.seeds) > 1:
                view = one_prompt(runtime, ask.prompt, options.pop("output"), validate(options))
                arguments = {"prompt": "", "timeout": options.get("timeout")}
            yield from (SampleCall(index, view, arguments | {"seed": seed}) for seed in ask.seeds)

    @abstractmethod
    def whole(self, results: Sequence[Result[Any]]) -> Json:
        """The body of an answer that is not streamed."""

    def opening(self) -> Iterator[Json]:
        return iter(())

    @abstractmethod
    def chunk(self, index: int, chunk: Chunk) -> Iterator[Json]: ...

    @abstractmethod
    def result(self, index: int, result: Result[Any]) -> Iterator[Json]: ...

    def closing(self, results: Sequence[Result[Any]]) -> Iterator[Json]:
        return iter(())

    def failure(self, error: HttpError) -> Iterator[Json]:
        """The events that end a stream which has already begun."""
        yield error.for_openai()

    def frame(self, event: Json) -> Iterable[bytes]:
        return chain([b"data: "], parts(event), [b"\n\n"])


class NamedEvents(Translation):
    """An API whose stream gives each event's type on a line of its own, before the data."""

    def frame(self, event: Json) -> Iterable[bytes]:
        return chain([b"event: %s\n" % event["type"].encode()], super().frame(event))


def finish_reason(result: Result[Any]) -> FinishReason:
    """An answer that was closed early reports "length", the only way that clients hear of a limit."""
    return "length" if result.closed_early else result.finish_reason


class LongArray(Generic[T]):
    """Stands for an array in a reply. Each item is turned into JSON only when its turn comes to be sent."""

    def __init__(self, items: Sequence[T], write: Callable[[T], bytes]) -> None:
        self.items = items
        self.write = write


def one_line(value: object, fallback: Callable[[Any], object] | None = None) -> bytes:
    """JSON in ASCII, since clients also split lines at U+2028 and U+0085."""
    return to_json(value, ensure_ascii=True, inf_nan_mode="null", fallback=fallback)


def parts(event: Json) -> Iterator[bytes]:
    """The event's JSON, in parts that join to one line."""
    arrays: list[LongArray[object]] = []

    def put_off(array: LongArray[object]) -> str:
        arrays.append(array)
        return _MARKER

    first, *rest = one_line(event, put_off).split(_WRITTEN_MARKER)
    yield first
    for array, after in zip(arrays, rest, strict=True):
        yield b"["
        for index, item in enumerate(array.items):
            yield b"," * bool(index) + array.write(item)
        yield b"]" + after


def pieces(small: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, in pieces that are each worth a write."""
    held = bytearray()
    for part in small:
        held += part
        if len(held) >= limits.REPLY_PIECE_BYTES:
            yield bytes(held)
            held.clear()
    if held:
        yield bytes(held)


def logprobs_array(entries: Sequence[Logprob]) -> LongArray[Logprob]:
    return LongArray(tuple(entries), _logprob)


def _logprob(entry: Logprob) -> bytes:
    top = alternatives(entry)
    own, *others = one_line([entry.logprob, *top.logprobs])[1:-1].split(b",")
    listed = b",".join(_template(piece) % number + b"}" for piece, number in zip(top.pieces, others, strict=True))
    return b'%s,"top_logprobs":[%s]}' % (_template(entry.bytes) % own, listed)


@lru_cache(limits.WRITTEN_TOKENS)
def _template(piece: bytes) -> bytes:
    """A token's object, with a place for its logprob, and without the closing brace."""
    text = one_line(piece.decode(errors="replace")).replace(b"%", b"%%")
    return b'{"token":%s,"logprob":%%s,"bytes":%s' % (text, one_line(list(piece)))


def extra_fields(result: Result[Any]) -> dict[str, Any]:
    """What closing, overruling, quotes and confidence add to a reply or a batch record. Often that is nothing."""
    members: dict[str, Any] = {"closed_early": True} if result.closed_early else {}
    if result.overruled:
        members["overruled"] = result.overruled
    if result.spans:
        members["spans"] = result.spans
    if result.confidence is not None:
        members["confidence"] = {
            place: {"probability": each.probability, "masked": each.masked, "doubtful": each.doubtful}
            | ({} if each.wanted is None else {"wanted": each.wanted})
            for place, each in result.confidence.items()
        }
    return members if result.probabilities is None else members | {"probabilities": result.probabilities}
