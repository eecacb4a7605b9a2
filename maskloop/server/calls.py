"""The calls of `maskloop.connect`, which come inside a chat completion's body. `maskloop.wire` says why."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from maskloop import limits
from maskloop.runtime.intake.attachments import images_in
from maskloop.runtime.intake.options import validate
from maskloop.server import images
from maskloop.server.bodies import Body, BodyPart, Divisor, Items, Json, Penalty, Unsupported
from maskloop.server.counting import prompt_tokens
from maskloop.server.faults import invalid
from maskloop.server.openai.completions import Chat, ChatRequest
from maskloop.server.openai.requests import few_biases
from maskloop.server.replies import LongArray, SampledPrompt, Translation, one_line
from maskloop.server.service import Service
from maskloop.types import Chunk, Logprob, Result
from maskloop.wire import FIELD
from maskloop.wire.answers import write_chunk, write_logprob, write_result
from maskloop.wire.constraints import WrittenConstraint, WrittenSchema


class CallTool(BodyPart):
    name: str
    description: str
    parameters: WrittenSchema


class CallOptions(BodyPart):
    """The options that have a limit or a form of their own over HTTP. The runtime checks all of them."""

    unsupported: ClassVar[Unsupported] = {"timeout": ()}
    """A client keeps its own time, and can't lift the server's limit."""

    logit_bias: (
        Annotated[dict[int, Annotated[float, Field(allow_inf_nan=True)]], BeforeValidator(few_biases)] | None
    ) = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Divisor | None = None
    stop: Annotated[Items[str], Field(max_length=limits.STOP_STRINGS)] | None = None
    tools: Annotated[Items[CallTool], Field(max_length=limits.TOOLS)] | None = None

    def checked(self) -> Json:
        self.refuse_unsupported("options.")
        tools = [dict(tool) | {"parameters": tool.parameters.output()} for tool in self.tools or ()]
        try:
            return dict(validate(dict(self) | {"tools": tools}))
        except TypeError as error:
            raise invalid("options", f"has one that this version of the server lacks: {error!s:.200}") from None


class Call(Body):
    model_config = ConfigDict(extra="forbid")

    method: Literal["generate", "measure", "stats"]
    prompt: str | Annotated[Items[Json], Field(max_length=limits.MESSAGES)] = ""
    output: WrittenConstraint | None = None
    options: CallOptions = CallOptions()

    def ask(self) -> SampledPrompt:
        options = self.options.checked()
        for image in images_in(self.prompt, options.get("images", ())):
            images.inline(image.source, "images")
        return SampledPrompt(self.prompt, self.output and self.output.output(), options, [options.get("seed")])


class ChatOrCallRequest(ChatRequest):
    call: str | None = Field(None, alias=FIELD, description="A call of `maskloop.connect`. Its form is private.")


def chat_or_call(request: ChatOrCallRequest, service: Service) -> Translation | Json | Callable[[], Awaitable[Json]]:
    """Answers a conversation."""
    if request.call is None:
        return Chat(request, service)
    if request.output() is not None or request.tools or request.functions or (request.n or 1) > 1:
        raise invalid(FIELD, 'holds a whole call, so it can\'t go with a constraint, tools or "n"')
    call = Call.read(request.call.encode())
    if call.method == "stats":
        return _reply(service, stats=service.runtime.stats())
    if call.method == "measure":
        return partial(_measure, service, call.ask())
    return _Answer(service, call.ask(), streamed=bool(request.stream))


async def _measure(service: Service, ask: SampledPrompt) -> Json:
    return _reply(service, measure=[len(await prompt_tokens(service, ask)), service.runtime.stats().context])


class _Answer(Translation):
    end_marker = Chat.end_marker

    def __init__(self, service: Service, ask: SampledPrompt, *, streamed: bool) -> None:
        super().__init__([ask], streamed=streamed)
        self._service = service

    def whole(self, results: Sequence[Result[Any]]) -> Json:
        return _reply(self._service, result=write_result(results[0], _logprobs))

    def opening(self) -> Iterator[Json]:
        yield _reply(self._service)

    def chunk(self, index: int, chunk: Chunk) -> Iterator[Json]:
        yield {FIELD: {"chunk": write_chunk(chunk, _logprobs)}}

    def result(self, index: int, result: Result[Any]) -> Iterator[Json]:
        yield self.whole([result])


def _reply(service: Service, **members: object) -> Json:
    return {FIELD: {"replica": service.replica, **members}}


def _logprobs(entries: Sequence[Logprob]) -> LongArray[Logprob]:
    return LongArray(entries, lambda entry: one_line(write_logprob(entry)))
