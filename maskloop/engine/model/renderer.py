"""Runs a chat template, and gives it messages and tools in whichever way it wants them."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from maskloop.grammar.tools import history
from maskloop.grammar.tools.formats import Call, CallFormat
from maskloop.grammar.tools.history import Message

QUESTION: Message = {"role": "user", "content": "ProbeQuestion"}
ANSWER: Message = {"role": "assistant", "content": "ProbeAnswer"}
LISTED = "probe_listed"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
TOOL = {"type": "function", "function": {"name": LISTED, "description": "A tool", "parameters": _PARAMETERS}}
"""The parts of sample conversations, by which a template's ways are learnt."""


class Listing(Enum):
    """Where a template looks for tools: a variable, or a key of the system message; and if it needs that message."""

    USUAL = ("tools", None, False)
    BESIDE_SYSTEM = ("tools", None, True)
    XML_TOOLS = ("xml_tools", None, False)
    SYSTEM_TOOLS = (None, "tools", True)
    SYSTEM_FUNCTIONS = (None, "functions", True)


@dataclass(frozen=True)
class Renderer:
    inner: Any
    """mlx-lm's tokenizer."""
    takes_parts: bool = False
    needs_thinking: bool = False
    """The template refuses a reply that has no key for its thinking."""
    listing: Listing = Listing.USUAL
    arguments_as_text: bool = False
    null_beside_calls: bool = False
    """The template wants None for the content of a message that only calls."""
    ids_name_tools: bool = False
    spells: CallFormat | None = None
    """The template writes no calls, so they are put into a message's content, in this format."""
    result_frame: str = ""
    """The template writes a result as the user's words, so it needs marks of its own: see `with_results_framed`."""
    thinking_on: Mapping[str, Any] = field(default_factory=dict)
    thinking_off: Mapping[str, Any] = field(default_factory=dict)
    """What the template needs beside `enable_thinking`."""

    def render(
        self,
        turns: Sequence[Message],
        tools: Sequence[Message] | None,
        variables: Mapping[str, Any],
        *,
        think: bool,
        opens_reply: bool = True,
    ) -> str:
        """Raises whatever the template does."""
        settings = {**(self.thinking_on if think else self.thinking_off), **variables, "enable_thinking": think}
        messages = self._with_calls(list(turns))
        variable, key, needs_system = self.listing.value
        if tools and needs_system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": ""})
        if tools and key:
            messages[0] = messages[0] | {key: json.dumps([tool["function"] for tool in tools], ensure_ascii=False)}
        elif tools:
            settings[variable] = tools
        if self.needs_thinking:
            messages = [{"reasoning_content": ""} | turn if turn["role"] == "assistant" else turn for turn in messages]
        if self.takes_parts:
            messages = [turn | {"content": _as_parts(turn["content"])} for turn in messages]
        return str(
            self.inner.apply_chat_template(messages, tokenize=False, add_generation_prompt=opens_reply, **settings)
        )

    def probe(
        self,
        turns: Sequence[Message],
        *,
        tools: bool = False,
        think: bool = False,
        opens_reply: bool = True,
        **more: Any,
    ) -> str:
        """Renders a sample conversation, and gives an empty string if the template raises."""
        with suppress(Exception):  # A template is a program, and may fail in any way.
            paired = history.paired(turns, lone_results=True)
            return self.render(paired, [TOOL] if tools else None, more, think=think, opens_reply=opens_reply)
        return ""

    def after_question(self, reply: Message | None, *, tools: bool = False, think: bool = False) -> str:
        """What follows the sample question: the reply, or with none, the text that asks for one."""
        text = self.probe([QUESTION, reply] if reply else [QUESTION], tools=tools, think=think, opens_reply=not reply)
        return text.rpartition(QUESTION["content"])[2]

    def _with_calls(self, turns: list[Message]) -> list[Message]:
        if self.ids_name_tools:
            turns = history.with_tools_in_ids(turns)
        if self.result_frame:
            turns = history.with_results_framed(turns, self.result_frame)
        if self.spells:
            return [history.with_calls_in_content(turn, self.spells) for turn in turns]
        if self.null_beside_calls:
            turns = [turn | {"content": turn["content"] or None} if "tool_calls" in turn else turn for turn in turns]
        return history.with_arguments_as_text(turns) if self.arguments_as_text else turns


def _as_parts(content: object) -> object:
    return content if isinstance(content, list) else [{"type": "text", "text": content or ""}]


def calling(calls: Sequence[Call]) -> Message:
    """A sample reply that makes these calls."""
    made = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return {"role": "assistant", "content": "", "tool_calls": made}
