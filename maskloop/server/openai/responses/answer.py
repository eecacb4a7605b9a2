"""A response: its events, its whole body, and its copy in the store."""

import itertools
import secrets
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from maskloop.server.bodies import Json
from maskloop.server.faults import HttpError
from maskloop.server.openai.requests import arguments_of
from maskloop.server.openai.responses.built_ins import BUILT_INS
from maskloop.server.openai.responses.items import InputItem
from maskloop.server.openai.responses.output import BuiltInCall, CustomCall, Event, FunctionCall, OutputItem, TextItem
from maskloop.server.openai.responses.request import Conversation, ResponseRequest
from maskloop.server.openai.responses.tools import is_hosted
from maskloop.server.replies import NamedEvents, extra_fields, finish_reason, one_line
from maskloop.server.service import Service
from maskloop.types import CallPiece, Chunk, Logprob, Result


class Response(NamedEvents):
    """Answers a conversation of items."""

    def __init__(self, request: ResponseRequest, service: Service) -> None:
        self._service, self._conversation = service, Conversation(request, service)
        super().__init__([ask := self._conversation.ask()], streamed=bool(request.stream))
        self._items: list[OutputItem] = []
        self._calls: dict[str, FunctionCall | CustomCall] = {}
        self._waits = False
        """Whether a built-in tool has been called. That call waits for the end, and so do later ones, to keep order."""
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
            "previous_response_id": request.previous_response_id or None,
            "temperature": ask.options["temperature"],
            "top_p": ask.options.get("top_p", 1.0),
            "text": {"format": (request.text and request.text.format) or {"type": "text"}},
            "tool_choice": request.tool_choice or "auto",
            "tools": [tool for tool in request.tools or () if not is_hosted(tool)],
            "store": request.store is not False and service.caller is not None,
            "truncation": "disabled",
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def whole(self, results: Sequence[Result[Any]]) -> Json:
        """A whole reply is the response in the last event of the same answer's stream."""
        (result,) = results
        said = Chunk(text=result.text, thinking=result.thinking or "", logprobs=result.logprobs or ())
        (last,) = deque(itertools.chain(self.chunk(0, said), self.result(0, result)), maxlen=1)
        return dict(last["response"])

    def opening(self) -> Iterator[Json]:
        return (self._state(name) for name in ("created", "in_progress"))

    def chunk(self, index: int, chunk: Chunk) -> Iterator[Json]:
        if chunk.thinking:
            yield from self._add_text("reasoning", chunk.thinking)
        if chunk.text or (chunk.logprobs and self._items and self._items[-1].kind == "message"):
            yield from self._add_text("message", chunk.text, chunk.logprobs)
        for piece in chunk.tool_calls:
            self._waits |= self._conversation.toolset.tools[piece.name].kind in BUILT_INS
            if not self._waits:
                yield from self._add_to_call(piece)

    def result(self, index: int, result: Result[Any]) -> Iterator[Json]:
        """Calls stay open until now, when the final check has passed, since clients run one as soon as it is done."""
        status, usage = "incomplete" if finish_reason(result) == "length" else "completed", result.usage
        if status == "completed" and not (result.text or result.tool_calls):
            yield from self._add_text("message", "")
        for at, call in list(enumerate(result.tool_calls))[len(self._calls) :]:
            if (tool := self._conversation.toolset.tools[call.name]).kind in BUILT_INS:
                yield from self._open(BuiltInCall(tool, call.id, call.arguments))
            else:
                piece = CallPiece(index=at, id=call.id, name=call.name, arguments=arguments_of(call))
                yield from self._add_to_call(piece)
        closing = list(self._close(status))
        self._response |= {"status": status, **extra_fields(result)}
        self._response["incomplete_details"] = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self._response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.thinking_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        self._response["store"] = self._response["store"] and self._store(has_calls=bool(result.tool_calls))
        yield from closing
        yield self._state(status)

    def failure(self, error: HttpError) -> Iterator[Json]:
        """OpenAI's clients raise at an event that has an "error"; others wait for the response to fail."""
        yield self._event("error", code=error.code, message=error.message, param=error.param, **error.for_openai())
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        self._response["store"] = False
        yield self._state("failed")

    def _store(self, *, has_calls: bool) -> bool:
        """Logprobs can be larger than the whole store, so its copy has none. A call that was cut off was never made,
        so it is no part of the conversation."""
        assert self._service.caller is not None
        body = one_line(self._shown(), fallback=lambda logprobs: [])
        made = (item for item in self._items if has_calls or isinstance(item, TextItem))
        shown = {item.id: one_line(item.shown(), fallback=lambda logprobs: []) for item in made}
        outputs = {id_: InputItem.model_validate_json(data).stored() for id_, data in shown.items()}
        id_, inputs = self._response["id"], self._conversation.stored()
        return self._service.responses.put(self._service.caller, id_, body, inputs, outputs)

    def _add_text(self, kind: str, text: str, logprobs: Sequence[Logprob] = ()) -> Iterator[Json]:
        item = self._items[-1] if self._items else None
        if not (isinstance(item, TextItem) and item.kind == kind):
            yield from self._open(item := TextItem(kind))
        yield from self._about(len(self._items) - 1, item.add(text, logprobs))

    def _add_to_call(self, piece: CallPiece) -> Iterator[Json]:
        if piece.id not in self._calls:
            tool = self._conversation.toolset.tools[piece.name]
            self._calls[piece.id] = (CustomCall if tool.kind == "custom" else FunctionCall)(tool, piece.id)
            yield from self._open(self._calls[piece.id])
        yield from self._about(self._items.index(call := self._calls[piece.id]), call.add(piece.arguments))

    def _open(self, item: OutputItem) -> Iterator[Json]:
        if self._items and isinstance(last := self._items[-1], TextItem):
            yield from self._about(len(self._items) - 1, last.closing("completed"))
        self._items.append(item)
        yield from self._about(len(self._items) - 1, item.opening())

    def _close(self, status: str) -> Iterator[Json]:
        for index, item in enumerate(self._items):
            if item.status == "in_progress":
                yield from self._about(index, item.closing(status))

    def _about(self, index: int, events: Iterable[Event]) -> Iterator[Json]:
        return (self._event(f"response.{name}", output_index=index, **fields) for name, fields in events)

    def _shown(self) -> Json:
        return self._response | {"output": [item.shown() for item in self._items]}

    def _state(self, name: str) -> Json:
        return self._event(f"response.{name}", response=self._shown())

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": name, "sequence_number": next(self._sequence), **fields}
