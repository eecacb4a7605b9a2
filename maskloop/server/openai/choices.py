"""What the answers of chat and completions share: a list of choices, and the usage."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from maskloop.server.bodies import Json
from maskloop.server.openai.requests import Request
from maskloop.server.service import Service
from maskloop.server.translation import Ask, Translation
from maskloop.types import Result


class Choices(Translation):
    last_word = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]
    """What a whole answer is called, and what a chunk is."""

    def __init__(self, request: Request, service: Service, asks: Sequence[Ask]) -> None:
        super().__init__(asks, streamed=bool(request.stream))
        self._n = request.n or 1
        self._streams_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._head: Json = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.objects[self.streamed],
            "created": int(time.time()),
            "model": service.name(request.model),
        }

    def closing(self, results: Sequence[Result[Any]]) -> Iterator[Json]:
        if self._streams_usage:
            yield self._with_usage([], results)

    def _event(self, index: int, **choice: Any) -> Json:
        choices = [{"index": index, "logprobs": None, "finish_reason": None, **choice}]
        return {**self._head, "choices": choices, **({"usage": None} if self._streams_usage else {})}

    def _with_usage(self, choices: list[Json], results: Sequence[Result[Any]]) -> Json:
        """A prompt counts once, however many answers it has."""
        each = [result.usage for result in results]
        prompts = [each[start : start + self._n] for start in range(0, len(each), self._n)]
        prompt, completion = sum(same[0].prompt_tokens for same in prompts), sum(u.completion_tokens for u in each)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(min(u.cached_tokens for u in same) for same in prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(u.thinking_tokens for u in each)},
        }
        return {**self._head, "choices": choices, "usage": usage}
