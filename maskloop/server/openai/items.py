"""The items of /v1/responses: those that come in, as messages, and those that go out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from maskloop.server.bodies import Items, Json, Part, given
from maskloop.server.faults import invalid
from maskloop.server.openai.requests import text_of
from maskloop.server.writing import logprobs
from maskloop.types import Logprob

_TEXT = ("input_text", "output_text", "text")


class InputItem(Part):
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


Kind = Literal["reasoning", "message", "function_call"]


@dataclass
class OutputItem:
    kind: Kind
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
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": logprobs(self.logprobs)}

    def shown(self) -> Json:
        head = {"type": self.kind, "id": self.id, "status": self.status}
        if self.kind == "function_call":
            return head | {"call_id": self.call_id, "name": self.name, "arguments": self.text}
        own: Json = {"role": "assistant"} if self.kind == "message" else {"summary": []}
        return head | own | {"content": [] if self.status == "in_progress" else [self.part()]}
