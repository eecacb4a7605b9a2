"""From a call's arguments to what is sent, and from an answer's text to the caller's type.

Types, functions and validators never leave this process. The runtime's own code reads them, with the same errors.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from maskloop import limits
from maskloop.client.endpoint import Message
from maskloop.errors import ArgumentError
from maskloop.grammar.protocol import Unconstrained
from maskloop.grammar.spec.constraint import Constraint, resolve
from maskloop.grammar.tools.declarations import Tool, chosen, read_tools
from maskloop.grammar.tools.history import SHOWN, paired
from maskloop.images import sources
from maskloop.runtime.intake.attachments import Attachments
from maskloop.runtime.intake.messages import normalised
from maskloop.runtime.intake.options import Options
from maskloop.runtime.intake.prefill import Prefill
from maskloop.runtime.intake.prompt import check_utf8
from maskloop.runtime.intake.values import ValueReader
from maskloop.types import Prompt, Result, ToolCall
from maskloop.wire import Json
from maskloop.wire.constraints import write_constraint

Method = Literal["generate", "measure"]

STATS = Message(json.dumps({"method": "stats"}), reply_seconds=limits.PROBE_SECONDS)


@dataclass(frozen=True)
class PreparedCall(ValueReader):
    message: Message
    constraint: Constraint | Unconstrained
    tools: Mapping[str, Tool]
    prefill: str

    async def with_value(self, result: Result[Any]) -> Result[Any]:
        if result.finish_reason == "length":
            return result
        return replace(result, value=await self.value(result.text, result.tool_calls), _prefill=self.prefill)


def prepare(method: Method, prompt: Prompt, output: object, options: Options) -> PreparedCall:
    """It runs the hooks of the caller's types, which may block. Raises `ArgumentError` or `ConstraintError`."""
    constraint = None if output is None else resolve(output)
    tools = read_tools(options.get("tools") or ())
    offered, required, is_named = chosen(tools, options.get("tool_choice", "auto"))
    sent: Json = {name: value for name, value in options.items() if name not in ("timeout", "tools", "tool_choice")}
    if tools:
        mode = "required" if required else "auto" if offered else "none"
        sent["tools"] = list(map(_tool, tools.values()))
        sent["tool_choice"] = {"name": next(iter(offered))} if is_named else mode
    marked = (found := Attachments()).take(prompt, sent.pop("images", ()))
    urls = [sources.as_data_url(each.source, sources.name_of(each.source, i)) for i, each in enumerate(found.images)]
    turns = list(map(_turn, normalised(marked)))
    if isinstance(prompt, str):
        call = {"method": method, "prompt": prompt, "options": sent | ({"images": urls} if urls else {})}
    else:
        call = {"method": method, "prompt": [found.with_parts(turn, urls) for turn in turns], "options": sent}
    try:
        written = _written(call | {"output": constraint and write_constraint(constraint)})
    except ArgumentError:
        paired(turns, lone_results=True)  # If a call's arguments are at fault, this raises an error with their place.
        raise
    texts = sent.get("system", ""), found.without_marks(turns[0]["content"])
    opening = "".join(text[: limits.ROUTED_CHARACTERS] for text in texts)
    return PreparedCall(Message(written, opening), constraint or Unconstrained(), tools, Prefill.split(marked)[1].text)


def _tool(tool: Tool) -> Json:
    return {"name": tool.name, "description": tool.description, "parameters": write_constraint(tool.parameters)}


def _turn(turn: Json) -> Json:
    """A few templates read a key of their own, such as a document's title. A caller's objects stay behind."""
    others = {key: value for key, value in turn.items() if isinstance(key, str) and isinstance(value, str | int)}
    return others | {key: turn[key] for key in SHOWN if key in turn}


def _written(call: Json) -> str:
    try:
        text = json.dumps(call, ensure_ascii=False, separators=(",", ":"), default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"the messages and options can't be written as JSON: {error}") from None
    check_utf8(text, "the prompt or an option")
    return text


def _plain(value: object) -> object:
    if isinstance(value, ToolCall):
        return vars(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} is not a JSON value")
