"""/v1/chat/completions and /v1/completions, which both reply with a list of choices."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from maskloop import limits
from maskloop.server import replies
from maskloop.server.bodies import OFF, BodyPart, Items, Json, Unsupported, given
from maskloop.server.faults import invalid
from maskloop.server.openai.requests import ConversationRequest, Limit, OpenAiRequest, arguments_of, content_of
from maskloop.server.service import Service
from maskloop.types import CallPiece, Chunk, Logprob, Result, alternatives

_CONTINUATIONS = bytes(range(0x80, 0xC0))


class Choices(replies.Translation):
    end_marker = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]
    """The "object" field of a whole reply, and that of a chunk."""
    _call_reason = "tool_calls"

    def __init__(self, request: OpenAiRequest, service: Service, asks: Sequence[replies.SampledPrompt]) -> None:
        super().__init__(asks, streamed=bool(request.stream))
        self._n = request.n or 1
        self._streams_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._head: Json = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.objects[self.streamed],
            "created": int(time.time()),
            "model": service.name(request.model),
        }

    def whole(self, results: Sequence[Result[Any]]) -> Json:
        choices = [{"index": i, **self._choice(i, result), **self._ending(result)} for i, result in enumerate(results)]
        return self._with_usage(choices, results)

    def closing(self, results: Sequence[Result[Any]]) -> Iterator[Json]:
        if self._streams_usage:
            yield self._with_usage([], results)

    @abstractmethod
    def _choice(self, index: int, result: Result[Any]) -> Json: ...

    def _ending(self, result: Result[Any]) -> Json:
        reason = replies.finish_reason(result)
        return {"finish_reason": self._call_reason if reason == "tool_calls" else reason} | replies.extra_fields(result)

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


class ChatMessage(BodyPart):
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
    prefix: bool | None = None

    def turn(self, index: int, *, is_last: bool) -> Json:
        self.refuse_unsupported(f"messages.{index}.")
        if self.prefix and not (is_last and self.role == "assistant"):
            raise invalid(f"messages.{index}.prefix", "can be true only in the last message, if it is the assistant's")
        if self.content is None and self.role in ("system", "developer", "user"):
            raise invalid(f"messages.{index}.content", "is required")
        text = content_of(self.content, f"messages.{index}.content") or self.refusal or ""
        calls = self.tool_calls or ([self.function_call] if self.function_call else None)
        turn = given(role=self.role, content=text, name=self.name, thinking=self.reasoning or self.reasoning_content)
        return turn | given(tool_calls=calls, tool_call_id=self.tool_call_id, prefix=self.prefix or None)


class ChatRequest(ConversationRequest):
    messages: Annotated[Items[ChatMessage], Field(min_length=1, max_length=limits.MESSAGES)]
    logprobs: bool | None = None
    functions: Items[Json] | None = None
    function_call: Literal["auto", "none"] | Json | None = None

    def ask(self, service: Service) -> replies.SampledPrompt:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", 'needs "logprobs": true')
        if self.functions and self.tools:
            raise invalid("functions", 'is the older form of "tools"; give only one of them')
        older = {"tools": self.functions, "tool_choice": self.function_call, "parallel_tool_calls": False}
        last = len(self.messages) - 1
        (ask,) = self.with_defaults(service).asks(
            [[message.turn(index, is_last=index == last) for index, message in enumerate(self.messages)]],
            self.output(),
            logprobs=self.top_logprobs or 0 if self.logprobs else None,
            think=self.think(service),
            **(older if self.functions else self.tool_options()),
        )
        return ask


class Chat(Choices):
    """Answers a conversation."""

    id_prefix = "chatcmpl"
    objects = ("chat.completion", "chat.completion.chunk")

    def __init__(self, request: ChatRequest, service: Service) -> None:
        self._older = bool(request.functions)
        self._call_reason = "function_call" if self._older else "tool_calls"
        super().__init__(request, service, [request.ask(service)])
        self._announced: set[str] = set()

    def opening(self) -> Iterator[Json]:
        return (self._event(index, delta={"role": "assistant", "content": ""}) for index in range(self.count))

    def chunk(self, index: int, chunk: Chunk) -> Iterator[Json]:
        delta = given(content=chunk.text or None, reasoning=chunk.thinking or None)
        if delta or chunk.logprobs:
            yield self._event(index, delta=delta, logprobs=_logprobs(chunk.logprobs or None))
        for piece in chunk.tool_calls:
            yield self._event(index, delta=self._calls([self._piece(piece)]))

    def result(self, index: int, result: Result[Any]) -> Iterator[Json]:
        yield self._event(index, delta={}, **self._ending(result))

    def _choice(self, index: int, result: Result[Any]) -> Json:
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments_of(call)}}
            for call in result.tool_calls
        ]
        message = {"role": "assistant", "content": result.text or (None if calls else ""), "refusal": None}
        message |= given(reasoning=result.thinking) | (self._calls(calls) if calls else {})
        return {"message": message, "logprobs": _logprobs(result.logprobs)}

    def _piece(self, piece: CallPiece) -> Json:
        """Clients join every string that they get twice, so the id and the name come once."""
        if piece.id in self._announced:
            return {"index": piece.index, "function": {"arguments": piece.arguments}}
        self._announced.add(piece.id)
        function = {"name": piece.name, "arguments": piece.arguments}
        return {"index": piece.index, "id": piece.id, "type": "function", "function": function}

    def _calls(self, calls: list[Json]) -> Json:
        return {"function_call": calls[0]["function"]} if self._older else {"tool_calls": calls}


def _logprobs(entries: Sequence[Logprob] | None) -> Json | None:
    return None if entries is None else {"content": replies.logprobs_array(entries), "refusal": None}


class CompletionRequest(OpenAiRequest):
    prompt: str | Annotated[Items[str], Field(min_length=1, max_length=limits.CHOICES)]
    max_tokens: Limit | None = 16
    logprobs: Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)] | None = None
    echo: bool | None = None
    best_of: int | None = None

    def template_variables(self) -> Json:
        """A completion has no template, so they can't change it. Some clients send them with every request."""
        return {}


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
        asks = request.with_defaults(service).asks(prompts, request.output(), raw=True, logprobs=request.logprobs)
        super().__init__(request, service, asks)
        self._echoes = [str(ask.prompt) if request.echo else "" for ask in asks for _ in ask.seeds]
        self._offsets = [len(ask.prompt) for ask in asks for _ in ask.seeds]

    def _choice(self, index: int, result: Result[Any]) -> Json:
        return {"text": self._echoes[index] + result.text, "logprobs": self._logprobs(index, result.logprobs)}

    def opening(self) -> Iterator[Json]:
        return (self._event(index, text=echo) for index, echo in enumerate(self._echoes) if echo)

    def chunk(self, index: int, chunk: Chunk) -> Iterator[Json]:
        yield self._event(index, text=chunk.text, logprobs=self._logprobs(index, chunk.logprobs or None))

    def result(self, index: int, result: Result[Any]) -> Iterator[Json]:
        yield self._event(index, text="", **self._ending(result))

    def _logprobs(self, index: int, entries: Sequence[Logprob] | None) -> Json | None:
        if entries is None:
            return None
        start = self._offsets[index]
        self._offsets[index] += _characters(b"".join(entry.bytes for entry in entries))
        offsets = accumulate((_characters(entry.bytes) for entry in entries), initial=start)
        return {
            "tokens": replies.LongArray(entries, lambda entry: replies.one_line(entry.text)),
            "token_logprobs": replies.LongArray(entries, lambda entry: replies.one_line(entry.logprob)),
            "top_logprobs": replies.LongArray(entries, _top),
            "text_offset": replies.LongArray(entries, lambda _: replies.one_line(next(offsets))),
        }


def _characters(text: bytes) -> int:
    """The number of characters that start in these UTF-8 bytes."""
    return len(text.translate(None, _CONTINUATIONS))


def _top(entry: Logprob) -> bytes:
    top = alternatives(entry)
    by_text = {piece.decode(errors="replace"): value for piece, value in zip(top.pieces, top.logprobs, strict=True)}
    return replies.one_line(by_text | {entry.text: entry.logprob})
