"""/v1/responses, with no state: each request brings its whole conversation."""

import itertools
import secrets
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from maskloop import limits
from maskloop.server.bodies import BodyPart, Items, Json, given
from maskloop.server.faults import HttpError, invalid
from maskloop.server.openai.requests import ConversationRequest, arguments_of, text_of
from maskloop.server.replies import Translation, extra_fields, finish_reason, logprobs_array
from maskloop.server.service import Service
from maskloop.types import CallPiece, Chunk, Logprob, Result

_TEXT = ("input_text", "output_text", "text")

ItemKind = Literal["reasoning", "message", "function_call"]

_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "message": "output_text", "function_call": "function_call_arguments"}


class InputItem(BodyPart):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Items[Json] | None = None
    summary: Items[Json] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | Json | None = None
    output: str | Items[Json] | None = None


def messages(items: Sequence[InputItem]) -> list[Json]:
    """One turn of the assistant is several items: its reasoning, its message and its calls."""
    turns: list[Json] = []

    def assistant(*unless_it_has: str) -> Json:
        if not turns or turns[-1]["role"] != "assistant" or any(map(turns[-1].get, unless_it_has)):
            turns.append({"role": "assistant", "content": ""})
        return turns[-1]

    for index, item in enumerate(items):
        place = f"input.{index}"
        if item.type == "reasoning":
            thinking = text_of(item.content or item.summary, f"{place}.content", ("reasoning_text", "summary_text"))
            assistant("thinking", "content", "tool_calls")["thinking"] = thinking
        elif item.type == "function_call":
            call = {"id": item.call_id, "name": item.name, "arguments": item.arguments}
            assistant().setdefault("tool_calls", []).append(call)
        elif item.type == "function_call_output":
            content = text_of(item.output, f"{place}.output", _TEXT)
            turns.append(given(role="tool", content=content, tool_call_id=item.call_id))
        elif item.role is None:
            raise invalid(f"{place}.role", "is required; this server stores no items, so send each one whole")
        elif item.role == "assistant":
            assistant("content")["content"] = text_of(item.content, f"{place}.content", _TEXT)
        else:
            turns.append({"role": item.role, "content": text_of(item.content, f"{place}.content", _TEXT)})
    return turns


@dataclass
class OutputItem:
    kind: ItemKind
    id: str
    name: str = ""
    call_id: str = ""
    status: str = "in_progress"
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def part(self) -> Json:
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": self.text}
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": logprobs_array(self.logprobs)}

    def shown(self) -> Json:
        head = {"type": self.kind, "id": self.id, "status": self.status}
        if self.kind == "function_call":
            return head | {"call_id": self.call_id, "name": self.name, "arguments": self.text}
        own: Json = {"role": "assistant"} if self.kind == "message" else {"summary": []}
        return head | own | {"content": [] if self.status == "in_progress" else [self.part()]}


class Text(BodyPart):
    format: Json | None = None


class ResponseRequest(ConversationRequest):
    input: str | Annotated[Items[InputItem], Field(max_length=limits.MESSAGES)]
    instructions: str | None = None
    text: Text | None = None
    include: Items[str] | None = None
    metadata: Json | None = None
    n: Literal[1] | None = None

    def output(self, **formats: Json | None) -> object:
        return super().output(**formats, **{"text.format": self.text.format if self.text else None})


class Response(Translation):
    """Answers a conversation of items."""

    def __init__(self, request: ResponseRequest, service: Service) -> None:
        wanted = request.text.format if request.text else None
        has_logprobs = request.top_logprobs or "message.output_text.logprobs" in (request.include or ())
        asks = request.asks(
            [request.input if isinstance(request.input, str) else messages(request.input)],
            request.output(),
            system=request.instructions or None,
            logprobs=request.top_logprobs or 0 if has_logprobs else None,
            think=request.think(service),
            **request.tool_options(),
        )
        super().__init__(asks, streamed=bool(request.stream))
        self._items: list[OutputItem] = []
        self._sequence = itertools.count()
        self._response: Json = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.name(request.model),
            "status": "in_progress",
            "instructions": request.instructions,
            "max_output_tokens": request.max_output_tokens,
            "metadata": request.metadata or {},
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "temperature": asks[0].options["temperature"],
            "top_p": 1.0 if request.top_p is None else request.top_p,
            "text": {"format": wanted or {"type": "text"}},
            "tool_choice": request.tool_choice or "auto",
            "tools": request.tools or [],
            "store": False,
            "truncation": "disabled",
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
        }

    def whole(self, results: Sequence[Result[Any]]) -> Json:
        """A whole reply is the response in the last event of the same answer's stream."""
        (result,) = results
        calls = tuple(
            CallPiece(index=index, id=call.id, name=call.name, arguments=arguments_of(call))
            for index, call in enumerate(result.tool_calls)
        )
        all_ = Chunk(text=result.text, thinking=result.thinking or "", tool_calls=calls, logprobs=result.logprobs or ())
        (last,) = deque(itertools.chain(self.chunk(0, all_), self.result(0, result)), maxlen=1)
        return dict(last["response"])

    def opening(self) -> Iterator[Json]:
        return (self._state(name) for name in ("created", "in_progress"))

    def chunk(self, index: int, chunk: Chunk) -> Iterator[Json]:
        if chunk.thinking:
            yield from self._add("reasoning", chunk.thinking)
        if chunk.text or (chunk.logprobs and self._items and self._items[-1].kind == "message"):
            yield from self._add("message", chunk.text, chunk.logprobs)
        for piece in chunk.tool_calls:
            yield from self._add("function_call", piece.arguments, name=piece.name, call_id=piece.id)

    def result(self, index: int, result: Result[Any]) -> Iterator[Json]:
        status, usage = "incomplete" if finish_reason(result) == "length" else "completed", result.usage
        if status == "completed" and not (result.text or result.tool_calls):
            yield from self._add("message", "")
        yield from self._close(status)
        self._response |= {"status": status, **extra_fields(result)}
        self._response["incomplete_details"] = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self._response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.thinking_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        yield self._state(status)

    def failure(self, error: HttpError) -> Iterator[Json]:
        """OpenAI's clients raise at an event that has an "error"; others wait for the response to fail."""
        yield self._event("error", code=error.code, message=error.message, param=error.param, **error.for_openai())
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        yield self._state("failed")

    def frame(self, event: Json) -> Iterable[bytes]:
        return itertools.chain([b"event: %s\n" % event["type"].encode()], super().frame(event))

    def _add(self, kind: ItemKind, text: str, logprobs: Sequence[Logprob] = (), **call: str) -> Iterator[Json]:
        """A call stays open until the final check has passed, since clients run it as soon as it is done."""
        last = self._items[-1] if self._items else None
        if last is None or (last.kind, last.call_id) != (kind, call.get("call_id", "")):
            if last and last.kind != "function_call":
                yield from self._close("completed")
            last = OutputItem(kind, f"{_PREFIXES[kind]}_{secrets.token_hex(12)}", **call)  # type: ignore[arg-type]
            self._items.append(last)
            yield self._event("response.output_item.added", output_index=len(self._items) - 1, item=last.shown())
            if kind != "function_call":
                yield self._item_event(len(self._items) - 1, "content_part.added", part=last.part())
        last.pieces.append(text)
        last.logprobs += logprobs
        yield self._item_event(len(self._items) - 1, f"{_EVENTS[kind]}.delta", delta=text, **_logprobs(kind, logprobs))

    def _close(self, status: str) -> Iterator[Json]:
        for index, item in enumerate(self._items):
            if item.status != "in_progress":
                continue
            item.status, done = status, f"{_EVENTS[item.kind]}.done"
            if item.kind != "function_call":
                yield self._item_event(index, done, text=item.text, **_logprobs(item.kind, item.logprobs))
                yield self._item_event(index, "content_part.done", part=item.part())
            elif status == "completed":
                yield self._item_event(index, done, name=item.name, arguments=item.text)
            yield self._event("response.output_item.done", output_index=index, item=item.shown())

    def _item_event(self, index: int, name: str, /, **fields: Any) -> Json:
        item = self._items[index]
        part = {} if item.kind == "function_call" else {"content_index": 0}
        return self._event(f"response.{name}", item_id=item.id, output_index=index, **part, **fields)

    def _state(self, name: str) -> Json:
        return self._event(f"response.{name}", response=self._response | {"output": [i.shown() for i in self._items]})

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": name, "sequence_number": next(self._sequence), **fields}


def _logprobs(kind: ItemKind, entries: Sequence[Logprob]) -> Json:
    return {"logprobs": logprobs_array(entries)} if kind == "message" else {}
