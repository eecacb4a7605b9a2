"""/v1/messages and /v1/messages/count_tokens."""

import secrets
from collections.abc import Awaitable, Callable, Iterator, Sequence
from copy import copy
from typing import Any, Literal

from maskloop.runtime.api import Runtime
from maskloop.runtime.intake.options import Options
from maskloop.runtime.intake.request import PreparedRequest
from maskloop.server.anthropic.requests import MessagesRequest
from maskloop.server.anthropic.signatures import signature_of
from maskloop.server.bodies import Json
from maskloop.server.counting import prompt_tokens
from maskloop.server.faults import HttpError
from maskloop.server.openai.requests import arguments_of
from maskloop.server.replies import NamedEvents, SampleCall, extra_fields, finish_reason
from maskloop.server.service import Service
from maskloop.types import Chunk, Prompt, Result, ToolCall, Usage

Prose = Literal["thinking", "text"]
"""The kinds of block that stream as they are written. Each has its words in a field of the same name."""


def count_tokens(request: MessagesRequest, service: Service) -> Callable[[], Awaitable[Json]]:
    """Counts the tokens of a conversation, as /v1/messages would charge them."""
    ask = request.ask(service)

    async def count() -> Json:
        return {"input_tokens": len(await prompt_tokens(service, ask))}

    return count


class Message(NamedEvents):
    """Answers a conversation of blocks.

    A stream has one open block at a time. Clients run a call as soon as its block ends, so calls are sent last, and
    only once the whole reply has passed its check.
    """

    def __init__(self, request: MessagesRequest, service: Service) -> None:
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": service.name(request.model),
        }
        super().__init__([request.ask(service)], streamed=bool(request.stream))
        self._shows_thinking = not request.thinking or request.thinking.display != "omitted"
        self._context = service.runtime.stats().context
        self._prompt_tokens = 0
        self._index = -1
        self._open: Prose | None = None
        self._thinking: list[str] = []

    def samples(self, runtime: Runtime, *others: Any, **named: Any) -> Iterator[SampleCall]:
        """A stream's first event has the prompt's length, so that is noted when the runtime has tokenised it."""

        async def prepare(prompt: Prompt, output: object, options: Options) -> PreparedRequest:
            prepared = await runtime._prepare(prompt, output, options)
            self._prompt_tokens = len(prepared.row.prompt)
            return prepared

        view = copy(runtime)
        view._prepare = prepare
        return super().samples(view, *others, **named)

    def whole(self, results: Sequence[Result[Any]]) -> Json:
        (result,) = results
        content: list[Json] = []
        if result.thinking:
            shown = result.thinking if self._shows_thinking else ""
            content.append({"type": "thinking", "thinking": shown, "signature": signature_of(result.thinking)})
        if result.text:
            content.append({"type": "text", "text": result.text})
        content += map(_tool_use, result.tool_calls)
        return self._head | {"content": content, **self._ending(result), "usage": _usage(result.usage)}

    def opening(self) -> Iterator[Json]:
        """How much of the prompt was cached is not known yet. The usage at the stream's end replaces this one."""
        usage = _usage(Usage(prompt_tokens=self._prompt_tokens, completion_tokens=0, cached_tokens=0, forward_passes=0))
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": message}

    def chunk(self, index: int, chunk: Chunk) -> Iterator[Json]:
        """A ping stands for whatever is held back, so that a client doesn't give up on a silent stream."""
        if chunk.thinking:
            yield from self._enter("thinking")
            self._thinking.append(chunk.thinking)
            yield self._delta("thinking_delta", thinking=chunk.thinking) if self._shows_thinking else {"type": "ping"}
        if chunk.text:
            yield from self._enter("text")
            yield self._delta("text_delta", text=chunk.text)
        if chunk.tool_calls:
            yield {"type": "ping"}

    def result(self, index: int, result: Result[Any]) -> Iterator[Json]:
        yield from self._leave()
        for call in result.tool_calls:
            yield self._start(_tool_use(call) | {"input": {}})
            yield self._delta("input_json_delta", partial_json=arguments_of(call))
            yield self._stop()
        yield {"type": "message_delta", "delta": self._ending(result), "usage": _usage(result.usage)}
        yield {"type": "message_stop"}

    def failure(self, error: HttpError) -> Iterator[Json]:
        yield error.for_anthropic()

    def _ending(self, result: Result[Any]) -> Json:
        reason = finish_reason(result)
        stop = result._stop if reason == "stop" else None
        if reason == "length":
            limit = self.asks[0].options.get("max_tokens")
            had_room = limit is not None and result.usage.prompt_tokens + limit <= self._context
            name = "max_tokens" if had_room else "model_context_window_exceeded"
        else:
            name = "tool_use" if reason == "tool_calls" else "stop_sequence" if stop else "end_turn"
        return {"stop_reason": name, "stop_sequence": stop} | extra_fields(result)

    def _enter(self, kind: Prose) -> Iterator[Json]:
        if self._open != kind:
            yield from self._leave()
            self._open = kind
            yield self._start({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))

    def _leave(self) -> Iterator[Json]:
        if self._open == "thinking":
            yield self._delta("signature_delta", signature=signature_of("".join(self._thinking)))
            self._thinking.clear()
        if self._open:
            yield self._stop()
        self._open = None

    def _start(self, block: Json) -> Json:
        self._index += 1
        return {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, **fields: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, **fields}}

    def _stop(self) -> Json:
        return {"type": "content_block_stop", "index": self._index}


def _tool_use(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def _usage(usage: Usage) -> Json:
    """Anthropic's `input_tokens` leave out the cached ones. Writing to the cache costs nothing more here."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.thinking_tokens},
    }
