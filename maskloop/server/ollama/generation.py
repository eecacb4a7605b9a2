"""/api/chat and /api/generate."""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain
from typing import Annotated, Any, ClassVar

from pydantic import Field

from maskloop import limits
from maskloop.runtime.findings import findings
from maskloop.server import writing
from maskloop.server.bodies import OFF, Items, Json, Part, Unsupported, given
from maskloop.server.faults import HttpError, invalid
from maskloop.server.ollama.requests import Request, repair
from maskloop.server.service import Service
from maskloop.server.translation import Ask, Translation, finish_reason
from maskloop.types import Chunk, Logprob, Result, ToolCall

_PACKED = 3
"""Bytes in each number of a context, which some clients keep in 32 bits."""
_NO_TIME = re.compile(r"0+(\.0*)?[a-z]*")


class OllamaMessage(Part):
    unsupported: ClassVar[Unsupported] = {"images": OFF}

    role: str
    content: str | None = None
    thinking: str | None = None
    tool_calls: Items[Json] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    def turn(self, index: int) -> Json:
        self.refuse_unsupported(f"messages.{index}.")
        return given(
            role=self.role.lower(),
            content=self.content or "",
            thinking=self.thinking,
            tool_calls=self.tool_calls,
            name=self.tool_name,
            tool_call_id=self.tool_call_id,
        )


class OllamaChatRequest(Request):
    messages: Annotated[Items[OllamaMessage], Field(max_length=limits.MESSAGES)] | None = None
    tools: Annotated[Items[Json], Field(max_length=limits.TOOLS)] | None = None
    tool_choice: str | Json | None = None


class OllamaGenerateRequest(Request):
    prompt: str | None = None
    system: str | None = None
    raw: bool | None = None
    context: Items[Annotated[int, Field(ge=0, lt=256**_PACKED)]] | None = None


Say = Callable[[str, str | None, Sequence[ToolCall]], Json]
"""Puts text, thinking and calls where an endpoint has them."""


def chat(request: OllamaChatRequest, service: Service) -> Translation | Json:
    """Answers a conversation."""
    name = service.name(request.model)
    if not request.messages:
        return _loaded(request, name, _message)
    turns = [message.turn(index) for index, message in enumerate(request.messages)]
    tools = list(map(repair, request.tools or ()))
    return _Lines(request, name, request.ask(turns, service, tools=tools, tool_choice=request.tool_choice), _message)


def generate(request: OllamaGenerateRequest, service: Service) -> Translation | Json:
    """Answers one prompt."""
    name = service.name(request.model)
    if not request.prompt:
        return _loaded(request, name, _response)
    if request.raw:
        if request.context:
            raise invalid("context", 'can\'t go with "raw"')
        return _Lines(
            request, name, request.ask(request.prompt, service, raw=True, system=request.system or None), _response
        )
    said = [*_recall(request.context or []), request.prompt]
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(said)]
    return _Lines(request, name, request.ask(turns, service, system=request.system or None), _response, said)


def _context(said: list[str]) -> list[int]:
    """Clients only hand a context back. Ours is what was said so far, as a JSON list."""
    data = json.dumps(said, ensure_ascii=False).encode()
    return [int.from_bytes(data[at : at + _PACKED].ljust(_PACKED)) for at in range(0, len(data), _PACKED)]


def _recall(context: list[int]) -> list[str]:
    with suppress(ValueError, RecursionError):
        said = json.loads(b"".join(number.to_bytes(_PACKED) for number in context) or b"[]")
        if isinstance(said, list) and len(said) % 2 == 0 and all(isinstance(text, str) for text in said):
            return said
    raise invalid("context", "is not one that this server gave; leave it out to start afresh")


def _message(text: str, thinking: str | None, calls: Sequence[ToolCall]) -> Json:
    made = [
        {"id": call.id, "function": {"index": index, "name": call.name, "arguments": call.arguments}}
        for index, call in enumerate(calls)
    ]
    return {"message": given(role="assistant", content=text, thinking=thinking or None, tool_calls=made or None)}


def _response(text: str, thinking: str | None, calls: Sequence[ToolCall]) -> Json:
    return given(response=text, thinking=thinking or None)


def _head(name: str) -> Json:
    return {"model": name, "created_at": datetime.now(UTC).isoformat().replace("+00:00", "Z")}


def _loaded(request: Request, name: str, say: Say) -> Json:
    """With no prompt, Ollama loads or unloads the model. Ours stays loaded."""
    reason = "unload" if _NO_TIME.fullmatch(str(request.keep_alive)) else "load"
    return _head(name) | say("", None, ()) | {"done": True, "done_reason": reason}


class _Lines(Translation):
    media_type = "application/x-ndjson"

    def __init__(self, request: Request, name: str, ask: Ask, say: Say, said: list[str] | None = None) -> None:
        super().__init__([ask], streamed=request.stream is not False)
        self._name, self._say, self._said = name, say, said
        self._started = time.monotonic()

    def whole(self, results: Sequence[Result[Any]]) -> Json:
        (result,) = results
        return self._line(result.text, result.thinking, result.tool_calls, result.logprobs or ()) | self._end(result)

    def chunk(self, index: int, chunk: Chunk) -> Iterator[Json]:
        if chunk.text or chunk.thinking or chunk.logprobs:
            yield self._line(chunk.text, chunk.thinking, (), chunk.logprobs)

    def result(self, index: int, result: Result[Any]) -> Iterator[Json]:
        if result.tool_calls:
            yield self._line("", None, result.tool_calls, ())
        yield self._line("", None, (), ()) | self._end(result)

    def failure(self, error: HttpError) -> Iterator[Json]:
        yield error.for_ollama()

    def frame(self, event: Json) -> Iterable[bytes]:
        return chain(writing.parts(event), [b"\n"])

    def _line(self, text: str, thinking: str | None, calls: Sequence[ToolCall], logprobs: Sequence[Logprob]) -> Json:
        rest = given(done=False, logprobs=writing.logprobs(logprobs) if logprobs else None)
        return _head(self._name) | self._say(text, thinking, calls) | rest

    def _end(self, result: Result[Any]) -> Json:
        """Durations are in nanoseconds, and never 0, since clients divide by them."""
        total, decode = int((time.monotonic() - self._started) * 1e9), int(result._decode_seconds * 1e9)
        return given(
            done=True,
            done_reason="length" if finish_reason(result) == "length" else "stop",
            context=self._said and _context([*self._said, result.text]),
            total_duration=total,
            load_duration=0,
            prompt_eval_count=result.usage.prompt_tokens,
            prompt_eval_duration=max(total - decode, 1),
            eval_count=result.usage.completion_tokens,
            eval_duration=max(decode, 1),
            **findings(result),
        )
