"""The body of a request for a response, and the whole conversation that it stands for."""

from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field

from maskloop import limits
from maskloop.server.bodies import BodyPart, Items, Json
from maskloop.server.faults import HttpError, invalid
from maskloop.server.openai.requests import ConversationRequest
from maskloop.server.openai.responses import stored
from maskloop.server.openai.responses.items import InputItem, messages
from maskloop.server.openai.responses.tools import Toolset
from maskloop.server.replies import SampledPrompt
from maskloop.server.service import Service


class Text(BodyPart):
    format: Json | None = None


class ResponseRequest(ConversationRequest):
    input: str | Annotated[Items[InputItem], Field(max_length=limits.MESSAGES)] | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    instructions: str | None = None
    text: Text | None = None
    include: Items[str] | None = None
    metadata: Json | None = None
    n: Literal[1] | None = None

    @classmethod
    def read(cls, data: bytes) -> Self:
        request = super().read(data)
        if request.input is None and not request.previous_response_id:
            raise invalid("input", "is required")
        return request

    def output(self, **formats: Json | None) -> object:
        return super().output(**formats, **{"text.format": self.text.format if self.text else None})


class _Entry(NamedTuple):
    place: str
    item: InputItem
    data: bytes | None = None
    """The item as the store has it, if it came from there."""


class Conversation:
    """A request's items, with those of its previous response and those that it refers to. Raises `HttpError`."""

    def __init__(self, request: ResponseRequest, service: Service) -> None:
        self._request, self._service = request, service
        self._recalled_bytes = 0
        self._entries = list(self._read())
        if len(self._entries) > limits.MESSAGES:
            raise invalid("input", f"makes a conversation of over {limits.MESSAGES:,} items; start a new one")
        added = {f"{place}.tools": item.added_tools for place, item, _ in self._entries if item.added_tools}
        self.toolset = Toolset({"tools": request.tools or [], **added})

    def ask(self) -> SampledPrompt:
        request = self._request
        tools, choice = self.toolset.chosen(request.tool_choice)
        has_logprobs = request.top_logprobs or "message.output_text.logprobs" in (request.include or ())
        (ask,) = request.with_defaults(self._service).asks(
            [messages(((place, item) for place, item, _ in self._entries), self.toolset)],
            request.output(),
            system=request.instructions or None,
            logprobs=request.top_logprobs or 0 if has_logprobs else None,
            think=request.think(self._service),
            **request.model_copy(update={"tools": tools or None, "tool_choice": choice}).tool_options(),
        )
        return ask

    def stored(self) -> list[bytes]:
        return [data or item.stored() for _, item, data in self._entries]

    def _read(self) -> Iterator[_Entry]:
        request = self._request
        if request.previous_response_id:
            for index, data in enumerate(stored.previous(self._service, request.previous_response_id)):
                yield self._recalled(f"previous_response_id.{index}", data)
        own = [InputItem(role="user", content=request.input)] if isinstance(request.input, str) else request.input
        for index, item in enumerate(own or ()):
            place = f"input.{index}"
            if not item.is_reference:
                yield _Entry(place, item)
            elif item.id is None:
                raise invalid(f"{place}.id", "is required")
            else:
                yield self._recalled(place, stored.item(self._service, item.id, f"{place}.id"))

    def _recalled(self, place: str, data: bytes) -> _Entry:
        """A short body can name many long items, so they may be no larger than a body that held them."""
        self._recalled_bytes += len(data)
        if self._recalled_bytes > (most := self._service.settings.max_body):
            problem = f"the stored items that the request uses are larger than the limit of {most:,} bytes (--max-body)"
            raise HttpError(413, "request_too_large", problem)
        return _Entry(place, InputItem.model_validate_json(data), data)
