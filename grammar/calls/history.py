"""Earlier calls and their results, made ready for a chat template: in its own terms, or else as plain text."""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from maskloop import pace
from maskloop.errors import ArgumentError, ConstraintError
from maskloop.grammar import bounds
from maskloop.grammar.calls.formats import Format
from maskloop.types import ToolCall

Message = dict[str, Any]

AFTER_RESULTS = "\n\nIf that is enough, tell me the answer in plain words."
"""Without it, a model that was not trained on tools answers a result with the same call, for ever."""

_THINKING = ("thinking", "reasoning", "reasoning_content")
"""Callers and templates each use one of these names."""

SHOWN = ("role", "content", "name", "tool_calls", "tool_call_id", *_THINKING)
"""The keys of a message that reach a prompt. Callers keep their own data in others."""


def native(messages: Sequence[Message], *, as_text: bool) -> list[Message]:
    """Calls get the ids that Kimi's models expect, which others ignore. Raises `ArgumentError`."""
    turns, count = [], 0
    unanswered: deque[tuple[object, Message]] = deque()
    for index, message in enumerate(messages):
        turn = {key: value for key, value in message.items() if key not in (*_THINKING, "tool_calls")}
        if thinking := next(filter(None, map(message.get, _THINKING)), None):
            turn |= dict.fromkeys(_THINKING, thinking)
        if calls := _calls(index, message):
            unanswered.clear()
            turn["tool_calls"] = []
        for id_, name, arguments in calls:
            own, count = f"functions.{name}:{count}", count + 1
            function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False) if as_text else arguments}
            turn["tool_calls"].append({"id": own, "type": "function", "function": function})
            unanswered.append((id_, {"tool_call_id": own, "name": name}))
        if turn["role"] == "tool" and unanswered:
            pace.spend(len(unanswered))
            by_id = (call for call in unanswered if call[0] is not None and call[0] == turn.get("tool_call_id"))
            by_name = (call for call in unanswered if call[1]["name"] == turn.get("name"))
            unanswered.remove(call := next(by_id, None) or next(by_name, unanswered[0]))
            turn |= call[1]
        turns.append(turn)
    return turns


def spelt_out(messages: Sequence[Message], form: Format) -> list[Message]:
    """For a template that knows nothing of tools. Results come as one user's turn, so that roles alternate."""
    turns: list[Message] = []
    last_role = None
    for turn in native(messages, as_text=False):
        role, calls = turn["role"], [call["function"] for call in turn.pop("tool_calls", ())]
        if calls:
            written = form.write([(call["name"], call["arguments"]) for call in calls])
            turn["content"] = "\n".join(filter(None, (turn["content"], written)))
        if role == "tool":
            turn = {"role": "user", "content": f"{turn.get('name') or 'The tool'} returned: {turn['content']}"}
        if last_role == "tool" and turn["role"] == "user":
            turns[-1]["content"].append(turn["content"])
        else:
            turns.append(turn | {"content": [turn["content"]]})
        last_role = role
    return [turn | {"content": "\n".join(turn["content"])} for turn in turns]


def instructions(declarations: Sequence[Message], form: Format) -> str:
    """For the system prompt, where the template lists no tools."""
    listed = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in declarations)
    example = form.write([("tool name", {"key": "value"})])
    shape = "be one line of JSON, in the form" if form.is_bare else "have the form"
    return (
        f"You have these tools:\n{listed}\n\n"
        f"If one of them helps, call it. Your answer must then start with {form.trigger} and {shape} {example}"
    )


def _calls(index: int, message: Message) -> list[tuple[object, str, dict[str, Any]]]:
    given = message.get("tool_calls") or ()
    fault = f'the "tool_calls" of message {index} must be a list of calls, each with a name and an object of arguments'
    if not isinstance(given, list | tuple):
        raise ArgumentError(fault)
    calls = []
    for each in given:
        call = vars(each) if isinstance(each, ToolCall) else each
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise ArgumentError(fault)
        try:
            what = f"arguments of a call in message {index}"
            arguments = json.loads(bounds.written(bounds.parsed(function.get("arguments") or {}, what), what))
        except ConstraintError as error:
            raise ArgumentError(str(error)) from None
        if not isinstance(arguments, dict):
            raise ArgumentError(fault)
        calls.append((call.get("id"), function["name"], arguments))
    return calls
