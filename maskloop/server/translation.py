"""What an API makes of one request. It does no I/O: `maskloop.server.exchange` runs it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

from maskloop.server.bodies import Json
from maskloop.server.faults import HttpError
from maskloop.server.writing import parts
from maskloop.types import Chunk, FinishReason, Prompt, Result


@dataclass(frozen=True)
class Ask:
    """One prompt. It gets an answer for each seed, and the answers of all asks are numbered in order."""

    prompt: Prompt
    output: object
    options: Json
    seeds: Sequence[int | None]


class Translation(ABC):
    """The defaults suit server-sent events."""

    media_type: ClassVar[str] = "text/event-stream"
    last_word: ClassVar[bytes] = b""

    def __init__(self, asks: Sequence[Ask], *, streamed: bool) -> None:
        self.asks = asks
        self.count = sum(len(ask.seeds) for ask in asks)
        self.streamed = streamed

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
        """For a stream that has begun."""
        yield error.for_openai()

    def frame(self, event: Json) -> Iterable[bytes]:
        return chain([b"data: "], parts(event), [b"\n\n"])


def finish_reason(result: Result[Any]) -> FinishReason:
    """Clients know no other way to hear that an answer met its limit."""
    return "length" if result.closed_early else result.finish_reason
