"""/v1/completions."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Annotated, Any

from pydantic import Field

from maskloop import limits
from maskloop.runtime.findings import findings
from maskloop.server.bodies import Items, Json
from maskloop.server.faults import invalid
from maskloop.server.openai.choices import Choices
from maskloop.server.openai.requests import Limit, Request
from maskloop.server.service import Service
from maskloop.server.translation import finish_reason
from maskloop.server.writing import LongArray, one_line
from maskloop.types import Chunk, Logprob, Result, alternatives

_CONTINUATIONS = bytes(range(0x80, 0xC0))


class CompletionRequest(Request):
    prompt: str | Annotated[Items[str], Field(min_length=1, max_length=limits.CHOICES)]
    max_tokens: Limit | None = 16
    logprobs: Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)] | None = None
    echo: bool | None = None
    best_of: int | None = None


class Completion(Choices):
    """Continues a text, with no chat template."""

    id_prefix = "cmpl"
    objects = ("text_completion", "text_completion")

    def __init__(self, request: CompletionRequest, service: Service) -> None:
        if request.echo and request.logprobs is not None:
            raise invalid("echo", 'can\'t go with "logprobs", since those of a prompt are not computed')
        if (request.best_of or 1) not in (1, request.n):
            raise invalid("best_of", 'is not supported unless it equals "n"; leave it out')
        prompts = [request.prompt] if isinstance(request.prompt, str) else request.prompt
        asks = request.asks(prompts, request.output(), raw=True, logprobs=request.logprobs)
        super().__init__(request, service, asks)
        self._echoes = [str(ask.prompt) if request.echo else "" for ask in asks for _ in ask.seeds]
        self._offsets = [len(ask.prompt) for ask in asks for _ in ask.seeds]

    def whole(self, results: Sequence[Result[Any]]) -> Json:
        choices = [
            {
                "index": index,
                "text": self._echoes[index] + result.text,
                "logprobs": self._logprobs(index, result.logprobs),
                "finish_reason": finish_reason(result),
                **findings(result),
            }
            for index, result in enumerate(results)
        ]
        return self._with_usage(choices, results)

    def opening(self) -> Iterator[Json]:
        return (self._event(index, text=echo) for index, echo in enumerate(self._echoes) if echo)

    def chunk(self, index: int, chunk: Chunk) -> Iterator[Json]:
        yield self._event(index, text=chunk.text, logprobs=self._logprobs(index, chunk.logprobs or None))

    def result(self, index: int, result: Result[Any]) -> Iterator[Json]:
        yield self._event(index, text="", finish_reason=finish_reason(result), **findings(result))

    def _logprobs(self, index: int, entries: Sequence[Logprob] | None) -> Json | None:
        if entries is None:
            return None
        start = self._offsets[index]
        self._offsets[index] += _characters(b"".join(entry.bytes for entry in entries))
        offsets = accumulate((_characters(entry.bytes) for entry in entries), initial=start)
        return {
            "tokens": LongArray(entries, lambda entry: one_line(entry.text)),
            "token_logprobs": LongArray(entries, lambda entry: one_line(entry.logprob)),
            "top_logprobs": LongArray(entries, _top),
            "text_offset": LongArray(entries, lambda _: one_line(next(offsets))),
        }


def _characters(text: bytes) -> int:
    """Those that start in it."""
    return len(text.translate(None, _CONTINUATIONS))


def _top(entry: Logprob) -> bytes:
    top = alternatives(entry)
    by_text = {piece.decode(errors="replace"): value for piece, value in zip(top.pieces, top.logprobs, strict=True)}
    return one_line(by_text | {entry.text: entry.logprob})
