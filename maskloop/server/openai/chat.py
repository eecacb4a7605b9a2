"""/v1/chat/completions."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from maskloop import limits
from maskloop.runtime.findings import findings
from maskloop.server.bodies import OFF, Items, Json, Part, Unsupported, given
from maskloop.server.faults import invalid
from maskloop.server.openai.choices import Choices
from maskloop.server.openai.requests import Conversing, arguments_of, text_of
from maskloop.server.service import Service
from maskloop.server.translation import finish_reason
from maskloop.server.writing import logprobs
from maskloop.types import CallPiece, Chunk, Logprob, Result


class ChatMessage(Part):
    unsupported: ClassVar[Unsupported] = {"images": OFF}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[Json] | None = None
    refusal: str | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[Json] | None = None
    tool_call_id: str | None = None
    function_call: Json | None = None

    def turn(self, index: int) -> Json:
        self.refuse_unsupported(f"messages.{index}.")
        if self.content is None and self.role in ("system", "developer", "user"):
            raise invalid(f"messages.{index}.content", "is required")
        return given(
            role=self.role,
            content=text_of(self.content, f"messages.{index}.content") or self.refusal or "",
            name=self.name,
            thinking=self.reasoning or self.reasoning_content,
            tool_calls=self.tool_calls or ([self.function_call] if self.function_call else None),
            tool_call_id=self.tool_call_id,
        )


class ChatRequest(Conversing):
    messages: Annotated[Items[ChatMessage], Field(min_length=1, max_length=limits.MESSAGES)]
    logprobs: bool | None = None
    functions: Items[Json] | None = None
    function_call: Literal["auto", "none"] | Json | None = None


class Chat(Choices):
    """Answers a conversation."""

    id_prefix = "chatcmpl"
    objects = ("chat.completion", "chat.completion.chunk")

    def __init__(self, request: ChatRequest, service: Service) -> None:
        if request.top_logprobs and not request.logprobs:
            raise invalid("top_logprobs", 'needs "logprobs": true')
        if request.functions and request.tools:
            raise invalid("functions", 'is the older form of "tools"; give only one of them')
        self._older = bool(request.functions)
        older = {"tools": request.functions, "tool_choice": request.function_call, "parallel_tool_calls": False}
        asks = request.asks(
            [[message.turn(index) for index, message in enumerate(request.messages)]],
            request.output(),
            logprobs=request.top_logprobs or 0 if request.logprobs else None,
            think=request.think(service),
            **(older if self._older else request.tool_options()),
        )
        super().__init__(request, service, asks)
        self._announced: set[str] = set()

    def whole(self, results: Sequence[Result[Any]]) -> Json:
        return self._with_usage([self._choice(index, result) for index, result in enumerate(results)], results)

    def opening(self) -> Iterator[Json]:
        return (self._event(index, delta={"role": "assistant", "content": ""}) for index in range(self.count))

    def chunk(self, index: int, chunk: Chunk) -> Iterator[Json]:
        delta = given(content=chunk.text or None, reasoning=chunk.thinking or None)
        if delta or chunk.logprobs:
            yield self._event(index, delta=delta, logprobs=_logprobs(chunk.logprobs or None))
        for piece in chunk.tool_calls:
            yield self._event(index, delta=self._calls([self._piece(piece)]))

    def result(self, index: int, result: Result[Any]) -> Iterator[Json]:
        yield self._event(index, delta={}, finish_reason=self._finish(result), **findings(result))

    def _choice(self, index: int, result: Result[Any]) -> Json:
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments_of(call)}}
            for call in result.tool_calls
        ]
        message = {"role": "assistant", "content": result.text or (None if calls else ""), "refusal": None}
        message |= given(reasoning=result.thinking) | (self._calls(calls) if calls else {})
        return {
            "index": index,
            "message": message,
            "logprobs": _logprobs(result.logprobs),
            "finish_reason": self._finish(result),
            **findings(result),
        }

    def _piece(self, piece: CallPiece) -> Json:
        """Clients join every string that they get twice, so the id and the name come once."""
        if piece.id in self._announced:
            return {"index": piece.index, "function": {"arguments": piece.arguments}}
        self._announced.add(piece.id)
        function = {"name": piece.name, "arguments": piece.arguments}
        return {"index": piece.index, "id": piece.id, "type": "function", "function": function}

    def _calls(self, calls: list[Json]) -> Json:
        return {"function_call": calls[0]["function"]} if self._older else {"tool_calls": calls}

    def _finish(self, result: Result[Any]) -> str:
        reason = finish_reason(result)
        return "function_call" if self._older and reason == "tool_calls" else reason


def _logprobs(entries: Sequence[Logprob] | None) -> Json | None:
    return None if entries is None else {"content": logprobs(entries), "refusal": None}
