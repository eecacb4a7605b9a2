"""The items of a conversation, and the messages that they make."""

import json
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import ConfigDict

from maskloop.grammar.tools.declarations import INPUT
from maskloop.server import images
from maskloop.server.bodies import BodyPart, Items, Json, given
from maskloop.server.faults import invalid
from maskloop.server.openai.requests import content_of, text_of
from maskloop.server.openai.responses.built_ins import BUILT_INS
from maskloop.server.openai.responses.tools import Toolset, offered

_TEXT = ("input_text", "output_text", "text")
_CALLS = ("function_call", "custom_tool_call", *(f"{kind}_call" for kind in BUILT_INS))
_RESULTS = ("tool_search_output", *(f"{kind}_output" for kind in _CALLS))
_HOSTED = (
    "web_search_",
    "file_search_",
    "code_interpreter_",
    "image_generation_",
    "mcp_",
    "program",
    "clock_",
    "video_",
)
"""How the types begin of the items that hosted tools left in a conversation, when another server ran them."""


class InputItem(BodyPart):
    model_config = ConfigDict(extra="ignore")

    type: str | None = None
    id: str | None = None
    status: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Items[Json] | None = None
    summary: Items[Json] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    action: Any = None
    operation: Json | None = None
    execution: str | None = None
    output: str | Items[Json] | None = None
    tools: Items[Json] | None = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or (self.type is None and self.role is None and self.id is not None)

    @property
    def added_tools(self) -> list[Json]:
        """The tools that can be called from this item on."""
        return self.tools or [] if self.type in ("additional_tools", "tool_search_output") else []

    @property
    def is_hosted(self) -> bool:
        return self.execution == "server" or (self.type or "").startswith(_HOSTED)

    def stored(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode()


def messages(items: Iterable[tuple[str, InputItem]], toolset: Toolset) -> list[Json]:
    """Each item comes with its place in the request. One turn of the assistant is several items: its reasoning, its
    message and its calls. What a hosted tool did is left out, and what the assistant made of it stays."""
    turns: list[Json] = []

    def assistant(*unless_it_has: str) -> Json:
        if not turns or turns[-1]["role"] != "assistant" or any(map(turns[-1].get, unless_it_has)):
            turns.append({"role": "assistant", "content": ""})
        return turns[-1]

    for place, item in items:
        if item.is_hosted or item.type == "additional_tools":
            continue
        if item.type == "reasoning":
            thinking = text_of(item.content or item.summary, f"{place}.content", ("reasoning_text", "summary_text"))
            assistant("thinking", "content", "tool_calls")["thinking"] = thinking
        elif item.type in _CALLS:
            assistant().setdefault("tool_calls", []).append(_call(item, place, toolset))
        elif item.type in _RESULTS:
            call_id = item.call_id or (item.id if item.type == "local_shell_call_output" else None)
            turns.append(given(role="tool", content=_result(item, place), tool_call_id=call_id))
        elif item.type not in (None, "message"):
            raise invalid(f"{place}.type", f"is {item.type!r:.60}, which is not supported; leave the item out")
        elif item.role is None:
            raise invalid(f"{place}.role", "is required")
        elif item.role == "assistant":
            assistant("content")["content"] = text_of(item.content, f"{place}.content", _TEXT)
        else:
            turns.append({"role": item.role, "content": content_of(item.content, f"{place}.content", _TEXT)})
    return turns


def _call(item: InputItem, place: str, toolset: Toolset) -> Json:
    if built_in := BUILT_INS.get(kind := str(item.type).removesuffix("_call")):
        return {"id": item.call_id, "name": kind, "arguments": built_in.arguments(getattr(item, built_in.holder))}
    if item.name is None:
        raise invalid(f"{place}.name", "is required")
    arguments = {INPUT: item.input or ""} if item.type == "custom_tool_call" else item.arguments
    return {"id": item.call_id, "name": toolset.full_name(item.namespace, item.name), "arguments": arguments}


def _result(item: InputItem, place: str) -> images.Content:
    if item.type == "tool_search_output":
        names = ", ".join(tool.full_name for tool in offered(item.added_tools, f"{place}.tools"))
        return f"These tools can now be called: {names}" if names else "No tools were found."
    if item.type == "shell_call_output" and isinstance(item.output, list):
        return json.dumps(item.output, ensure_ascii=False)
    content = content_of(item.output, f"{place}.output", _TEXT)
    return images.joined([item.status or "", content]) if item.type == "apply_patch_call_output" else content
