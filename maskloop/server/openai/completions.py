"""/v1/completions."""

from collections.abc import Iterator, Sequence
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
from maskloop.types import Chunk, Logprob, Result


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
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte >> 6 != 0b10 for byte in entry.bytes)  # The characters that start in it.
        return {
            "tokens": [entry.text for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [{each.text: each.logprob for each in (*entry.top, entry)} for entry in entries],
            "text_offset": offsets,
        }
