"""/api/chat and /api/generate."""

import json
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from typing import Annotated, Any, ClassVar, Literal

import anyio
from pydantic import BeforeValidator, Field, StrictBool, StrictFloat, StrictInt

from maskloop import limits
from maskloop.grammar.compile.schema import documents
from maskloop.server import bodies
from maskloop.server.bodies import EVERYWHERE, OFF, Items, Json, Unsupported, given
from maskloop.server.durations import parse_keep_alive
from maskloop.server.faults import HttpError, invalid
from maskloop.server.images import as_url
from maskloop.server.openai.requests import AN_OBJECT
from maskloop.server.replies import SampledPrompt, Translation, extra_fields, finish_reason, logprobs_array, parts
from maskloop.server.service import Service
from maskloop.types import Chunk, JsonSchema, Prompt, Result, ToolCall

_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repeat_last_n": 64, "num_predict": -1}

_PACKED = 3
"""The bytes in each number of a `context`, which some clients keep in 32 bits."""


class OllamaOptions(bodies.SamplingFields):
    unsupported: ClassVar[Unsupported] = {"typical_p": (1,), "tfs_z": (1,), "mirostat": OFF, **EVERYWHERE}

    num_ctx: int | None = None
    num_predict: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: Annotated[float, Field(ge=0)] | None = None
    repeat_last_n: int | None = None

    def translated(self, context: int, recommended: Json) -> Json:
        """What the model's makers have `recommended` stands for the parameters of Ollama's own Modelfile."""
        self.refuse_unsupported("options.")
        own: Json = _DEFAULTS | recommended | self.pick(*_DEFAULTS)
        if own["num_predict"] == 0:
            raise invalid("options.num_predict", "is 0, which leaves no room for an answer; for no limit, give -1")
        shared = recommended | self.sampling()
        return shared | given(
            context=max(self.num_ctx or 0, 0) or None,
            max_tokens=max(own["num_predict"], 0) or None,
            temperature=max(own["temperature"], 0),
            top_k=max(own["top_k"], 0),
            top_p=min(own["top_p"], 1),
            penalty_window=context if own["repeat_last_n"] < 0 else own["repeat_last_n"],
        )


class OllamaRequest(bodies.Body, bodies.ExtensionFields):
    unsupported: ClassVar[Unsupported] = {"suffix": OFF, "template": OFF, "_debug_render_only": OFF, **EVERYWHERE}

    stream: bool | None = None
    format: str | Json | None = None
    options: Annotated[OllamaOptions | None, BeforeValidator(lambda value: value or None)] = None
    """PHP writes an empty object as []."""
    think: StrictBool | Literal["low", "medium", "high", "max"] | Annotated[StrictInt, Field(ge=0)] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)] | None = None
    keep_alive: StrictFloat | str | None = None

    def keep(self, service: Service) -> None:
        """Says how long the model is to stay loaded. Some clients send an empty string for no choice."""
        try:
            service.keep_alive = None if self.keep_alive in (None, "") else parse_keep_alive(self.keep_alive)
        except ValueError as error:
            raise invalid("keep_alive", f"{error}, not {json.dumps(self.keep_alive):.60}") from None

    def ask(self, prompt: Prompt, service: Service, *, raw: bool = False, **more: Any) -> SampledPrompt:
        """A model that thinks does so by default, as it does in Ollama."""
        if isinstance(self.format, str) and self.format not in ("", "json"):
            raise invalid("format", f'must be "json" or a JSON Schema as an object, not {json.dumps(self.format):.60}')
        output = JsonSchema(self.format) if isinstance(self.format, dict) else AN_OBJECT if self.format else None
        think = "high" if self.think == "max" else self.think
        if think is None and (switches := self.thinking_switches()):
            think = all(switches)
        own = self.options or OllamaOptions()
        for place in (self, own):
            place.check_source(output, more.get("tools"))
        options = own.translated(service.runtime.stats().context, service.model.sampling) | given(
            raw=raw,
            think=service.model.thinks and not raw if think is None else think,
            logprobs=self.top_logprobs or 0 if self.logprobs else None,
            **self.extensions(),
            **more,
        )
        return SampledPrompt(prompt, output, options, own.seeds(1))


def repair(tool: Json) -> Json:
    """Ollama's clients write a tool's schema loosely: "defs" for "$defs", and "string, integer" for a union."""
    function = tool.get("function")
    root = function.get("parameters") if isinstance(function, dict) else None
    if isinstance(root, dict) and "defs" in root:
        root.setdefault("$defs", root.pop("defs"))
    for schema in documents.walk(root):
        if isinstance(kinds := schema.get("type"), str) and "," in kinds:
            schema["type"] = [kind.strip() for kind in kinds.split(",") if kind.strip()] or None
    return tool


class OllamaMessage(bodies.BodyPart):
    role: str
    content: str | None = None
    images: Items[str] | None = None
    thinking: str | None = None
    tool_calls: Items[Json] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    def turn(self) -> Json:
        turn = given(role=self.role.lower(), content=self.content or "") | self.pick("thinking", "tool_calls")
        return turn | given(name=self.tool_name, tool_call_id=self.tool_call_id, images=_urls(self.images))


class OllamaChatRequest(OllamaRequest):
    messages: Annotated[Items[OllamaMessage], Field(max_length=limits.MESSAGES)] | None = None
    tools: Annotated[Items[Json], Field(max_length=limits.TOOLS)] | None = None
    tool_choice: str | Json | None = None


class OllamaGenerateRequest(OllamaRequest):
    prompt: str | None = None
    system: str | None = None
    raw: bool | None = None
    images: Items[str] | None = None
    context: Items[Annotated[int, Field(ge=0, lt=256**_PACKED)]] | None = None


def chat(request: OllamaChatRequest, service: Service) -> Translation | Callable[[], Awaitable[Json]]:
    """Answers a conversation."""
    request.keep(service)
    if not request.messages:
        return partial(_load_or_unload, request, service)
    turns = [message.turn() for message in request.messages]
    if turns[-1]["role"] == "assistant" and not turns[-1].get("tool_calls"):  # Ollama continues such a message.
        turns[-1]["prefix"] = True
    tools = list(map(repair, request.tools or ()))
    return _Lines(request, service, request.ask(turns, service, tools=tools, tool_choice=request.tool_choice))


def generate(request: OllamaGenerateRequest, service: Service) -> Translation | Callable[[], Awaitable[Json]]:
    """Answers one prompt."""
    request.keep(service)
    if not (request.prompt or request.images):
        return partial(_load_or_unload, request, service)
    prompt, more = request.prompt or "", given(system=request.system or None, images=_urls(request.images))
    if request.raw:
        if request.context:
            raise invalid("context", 'can\'t go with "raw"')
        return _Lines(request, service, request.ask(prompt, service, raw=True, **more))
    said = [*_recall(request.context or []), prompt]
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(said)]
    return _Lines(request, service, request.ask(turns, service, **more), said)


def _urls(images: list[str] | None) -> list[str] | None:
    return list(map(as_url, images)) if images else None


def _context(said: list[str]) -> list[int]:
    """Clients only hand a `context` back, so ours need not be tokens. It packs what was said so far, as a JSON list."""
    data = json.dumps(said, ensure_ascii=False).encode()
    return [int.from_bytes(data[at : at + _PACKED].ljust(_PACKED)) for at in range(0, len(data), _PACKED)]


def _recall(context: list[int]) -> list[str]:
    with suppress(ValueError, RecursionError):
        said = json.loads(b"".join(number.to_bytes(_PACKED) for number in context) or b"[]")
        if isinstance(said, list) and len(said) % 2 == 0 and all(isinstance(text, str) for text in said):
            return said
    raise invalid("context", "is not one that this server gave; leave it out to start afresh")


def _line(request: OllamaRequest, name: str, text: str = "", thinking: str | None = None, *calls: ToolCall) -> Json:
    """One line of a reply, with the text, thinking and calls where the request's endpoint has them."""
    head = {"model": name, "created_at": datetime.now(UTC).isoformat().replace("+00:00", "Z")}
    if isinstance(request, OllamaGenerateRequest):
        return head | given(response=text, thinking=thinking or None, done=False)
    made = [
        {"id": call.id, "function": {"index": index, "name": call.name, "arguments": call.arguments}}
        for index, call in enumerate(calls)
    ]
    message = given(role="assistant", content=text, thinking=thinking or None, tool_calls=made or None)
    return head | given(message=message, done=False)


async def _load_or_unload(request: OllamaRequest, service: Service) -> Json:
    """A request with no prompt loads the model. With a `keep_alive` of 0, it has it unloaded as soon as it is idle."""
    host, loads = service.runtime._host, service.keep_alive != 0
    with host.keeping_alive(service.keep_alive):
        if loads:
            await host.load(service.settings.timeout)
    return _line(request, service.name(request.model)) | {"done": True, "done_reason": "load" if loads else "unload"}


def _logprobs(part: Chunk | Result[Any]) -> Json:
    return {"logprobs": logprobs_array(part.logprobs)} if part.logprobs else {}


class _Lines(Translation):
    media_type = "application/x-ndjson"

    def __init__(
        self, request: OllamaRequest, service: Service, ask: SampledPrompt, said: list[str] | None = None
    ) -> None:
        super().__init__([ask], streamed=request.stream is not False)
        self._line, self._said = partial(_line, request, service.name(request.model)), said
        self._model, self._started = service.runtime._host.state, anyio.current_time()

    def whole(self, results: Sequence[Result[Any]]) -> Json:
        (result,) = results
        return self._line(result.text, result.thinking, *result.tool_calls) | _logprobs(result) | self._end(result)

    def chunk(self, index: int, chunk: Chunk) -> Iterator[Json]:
        if chunk.text or chunk.thinking or chunk.logprobs:
            yield self._line(chunk.text, chunk.thinking) | _logprobs(chunk)

    def result(self, index: int, result: Result[Any]) -> Iterator[Json]:
        if result.tool_calls:
            yield self._line("", None, *result.tool_calls)
        yield self._line() | self._end(result)

    def failure(self, error: HttpError) -> Iterator[Json]:
        yield error.for_ollama()

    def frame(self, event: Json) -> Iterable[bytes]:
        return chain(parts(event), [b"\n"])

    def _end(self, result: Result[Any]) -> Json:
        """Durations are in nanoseconds. Those that clients divide by are never 0."""
        total, decode = int((anyio.current_time() - self._started) * 1e9), int(result._decode_seconds * 1e9)
        load = int(max(self._model.loaded_at - self._started, 0) * 1e9)
        return given(
            done=True,
            done_reason="length" if finish_reason(result) == "length" else "stop",
            context=self._said and _context([*self._said, result.text]),
            total_duration=total,
            load_duration=load,
            prompt_eval_count=result.usage.prompt_tokens,
            prompt_eval_duration=max(total - load - decode, 1),
            eval_count=result.usage.completion_tokens,
            eval_duration=max(decode, 1),
            **extra_fields(result),
        )
