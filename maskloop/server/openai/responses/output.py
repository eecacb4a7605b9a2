"""The items of a response. Each grows by pieces, and gives the events that say so, without their numbers."""

import json
import re
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from maskloop.server.bodies import Json, given
from maskloop.server.openai.responses.built_ins import BUILT_INS
from maskloop.server.openai.responses.tools import OfferedTool
from maskloop.server.replies import logprobs_array
from maskloop.types import Logprob

Event = tuple[str, Json]
"""An event's type after "response.", and its own fields."""

_STRING_START = re.compile(r'[^:]*:\s*"')
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]++|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*+')


class OutputItem:
    def __init__(self, kind: str, id_prefix: str) -> None:
        self.kind = kind
        self.id = f"{id_prefix}_{secrets.token_hex(12)}"
        self.status = "in_progress"
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def shown(self) -> Json:
        return {"type": self.kind, "id": self.id, "status": self.status}

    def opening(self) -> Iterator[Event]:
        yield "output_item.added", {"item": self.shown()}

    def closing(self, status: str) -> Iterator[Event]:
        self.status = status
        yield "output_item.done", {"item": self.shown()}

    def _event(self, name: str, /, **fields: Any) -> Event:
        return name, {"item_id": self.id, **fields}


class TextItem(OutputItem):
    """The model's reasoning, or its message."""

    def __init__(self, kind: str) -> None:
        self._is_message = kind == "message"
        super().__init__(kind, "msg" if self._is_message else "rs")
        self._part_type = "output_text" if self._is_message else "reasoning_text"
        self.logprobs: list[Logprob] = []

    def shown(self) -> Json:
        own: Json = {"role": "assistant"} if self._is_message else {"summary": []}
        return super().shown() | own | {"content": [] if self.status == "in_progress" else [self._part()]}

    def opening(self) -> Iterator[Event]:
        yield from super().opening()
        yield self._event("content_part.added", content_index=0, part=self._part())

    def add(self, text: str, logprobs: Sequence[Logprob]) -> Iterator[Event]:
        self._pieces.append(text)
        self.logprobs += logprobs
        yield self._event(f"{self._part_type}.delta", content_index=0, delta=text, **self._with(logprobs))

    def closing(self, status: str) -> Iterator[Event]:
        yield self._event(f"{self._part_type}.done", content_index=0, text=self.text, **self._with(self.logprobs))
        yield self._event("content_part.done", content_index=0, part=self._part())
        yield from super().closing(status)

    def _part(self) -> Json:
        own: Json = {"annotations": []} if self._is_message else {}
        return {"type": self._part_type, "text": self.text, **own, **self._with(self.logprobs)}

    def _with(self, logprobs: Sequence[Logprob]) -> Json:
        return {"logprobs": logprobs_array(logprobs)} if self._is_message else {}


class FunctionCall(OutputItem):
    def __init__(self, tool: OfferedTool, call_id: str) -> None:
        super().__init__("function_call", "fc")
        self._head = given(call_id=call_id, name=tool.name, namespace=tool.namespace)

    def shown(self) -> Json:
        return super().shown() | self._head | {"arguments": self.text}

    def add(self, arguments: str) -> Iterator[Event]:
        self._pieces.append(arguments)
        yield self._event("function_call_arguments.delta", delta=arguments)

    def closing(self, status: str) -> Iterator[Event]:
        if status == "completed":
            yield self._event("function_call_arguments.done", name=self._head["name"], arguments=self.text)
        yield from super().closing(status)


class CustomCall(OutputItem):
    """The runtime gives its input as the one member of a JSON object, which is decoded as it comes."""

    def __init__(self, tool: OfferedTool, call_id: str) -> None:
        super().__init__("custom_tool_call", "ctc")
        self._head = given(call_id=call_id, name=tool.name, namespace=tool.namespace)
        self._unread = ""
        self._has_begun = False

    def shown(self) -> Json:
        return super().shown() | self._head | {"input": self.text}

    def add(self, arguments: str) -> Iterator[Event]:
        self._unread += arguments
        if not self._has_begun and (start := _STRING_START.match(self._unread)):
            self._unread, self._has_begun = self._unread[start.end() :], True
        if self._has_begun and (whole := _WHOLE_CHARACTERS.match(self._unread)) and whole[0]:
            self._unread = self._unread[whole.end() :]
            self._pieces.append(json.loads(f'"{whole[0]}"'))
            yield self._event("custom_tool_call_input.delta", delta=self._pieces[-1])

    def closing(self, status: str) -> Iterator[Event]:
        """One that was cut off is never done. A client would run it, since nothing in half an input shows the cut."""
        self.status = status
        if status == "completed":
            yield self._event("custom_tool_call_input.done", input=self.text)
            yield from super().closing(status)


class BuiltInCall(OutputItem):
    """Even its first event holds the arguments as an object, so it is made only once they are whole."""

    def __init__(self, tool: OfferedTool, call_id: str, arguments: Json) -> None:
        super().__init__(f"{tool.kind}_call", "bc")
        self._fields = {"call_id": call_id, **BUILT_INS[tool.kind].fields(arguments)}

    def shown(self) -> Json:
        return super().shown() | self._fields
