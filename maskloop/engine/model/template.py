"""The model's chat template. What it makes of roles, thinking and tools is learnt by rendering sample conversations.

A template may raise at a kind of conversation, or drop one of its messages in silence. Either way a text is missing
from what it writes, and that kind of conversation is one of the template's `Gap`s.
"""

import re
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any

from jinja2 import TemplateError

from maskloop.errors import ArgumentError
from maskloop.grammar.tools.formats import FORMATS, recognise
from maskloop.grammar.tools.history import Dialect, Gap, Message, paired, with_arguments_as_text

Render = Callable[[list[Message]], str]
"""Renders a conversation, and gives an empty string if the template raises."""

_SAMPLES = {
    Gap.HISTORY: "user assistant user",
    Gap.SYSTEM: "system user, system user assistant user",
    Gap.SYSTEM_UNLESS_USER_ENDS: "system user assistant",
    Gap.LATER_SYSTEM: "system system user, user system, user system user, system user assistant system user",
    Gap.TWO_USERS: "user user, user assistant user user",
    Gap.TWO_ASSISTANTS: "user assistant assistant user",
    Gap.ASSISTANT_FIRST: "assistant user",
    Gap.NO_USER: "system, assistant",
    Gap.EMPTY_REPLY: "user silence user",
    Gap.LONE_RESULT: "user result, user result user, result assistant user, user assistant result result assistant",
    Gap.CALLS: "user call result, user call result call result assistant user",
    Gap.SEVERAL_CALLS: "user call+call result result, user call+call result result assistant user",
    Gap.TEXT_WITH_CALL: "user text+call result text+call result, user text+call result, "
    "user thought+text+call result assistant user",
    Gap.TEXT_BEFORE_CALL: "user assistant call result assistant user",
    Gap.UNANSWERED_CALL: "user call, user call user, user call user call result",
    Gap.USER_AFTER_RESULT: "user call result user",
}
"""The conversations that test each gap, between commas. A word is a message, and a plus joins an assistant's parts."""

_QUOTED_WORD = re.compile(r"""["']([A-Za-z]\w*)["']""")
_RUN_TOGETHER = re.compile(r"(Probe\d+Z){2}")
_ANY_ROLE = "narrator"


@dataclass(frozen=True)
class Marks:
    """What goes around a model's thinking: two tokens, and the text that follows each."""

    opening: str
    closing: str
    after_opening: str = ""
    after_closing: str = ""


_MARKS = (
    Marks("<think>", "</think>"),
    Marks("[THINK]", "[/THINK]"),
    Marks("<seed:think>", "</seed:think>"),
    Marks("<mm:think>", "</mm:think>"),
    Marks("<longcat_think>", "</longcat_think>"),
    Marks("<|channel>", "<channel|>", "thought\n"),
)
_HARMONY = Marks("<|channel|>", "<|end|>", "analysis<|message|>", "<|start|>assistant")

_QUESTION = {"role": "user", "content": "Question"}
_CALL = ("probe_called", {"key": "value"})
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "probe_listed", "description": "A tool", "parameters": _PARAMETERS}}


class Template:
    def __init__(self, inner: Any, pieces: Container[str]) -> None:
        """`inner` is mlx-lm's tokenizer, and `pieces` are its added tokens."""
        self._inner = inner
        self._takes_parts = False
        if not _shows(self._renderer(), "user"):
            self._takes_parts = True  # Some templates of models that also see images drop a string in silence.
            self._takes_parts = _shows(self._renderer(), "user")
        written, as_text = self._sample_call()
        plain, with_tools = self._renderer(as_text), self._renderer(as_text, tools=[_TOOL], enable_thinking=True)
        no_calls = Gap.NONE if written else Gap.CALLS
        calls = recognise(written, _CALL)
        self._harmony = calls == "harmony"
        known = (marks for marks in _MARKS if marks.opening in pieces and marks.closing in pieces)
        self.marks = _HARMONY if self._harmony else next(known, None)
        self._lead = ""
        thinks = self._harmony or self._learn_thinking()
        self.dialect = Dialect(
            calls=calls,
            gaps=_gaps(plain) | no_calls,
            gaps_with_tools=_gaps(with_tools) | no_calls,
            roles=_own_roles(plain, str(inner.chat_template)),
            arguments_as_text=as_text,
            lists_tools="probe_listed" in self._probe([_QUESTION], tools=[_TOOL], add_generation_prompt=True),
            thinks=thinks,
            reads_effort=thinks and self._prompt(True, reasoning_effort="low") != self._prompt(True),
        )

    def render(self, turns: list[Message], tools: Sequence[Message] | None, *, think: bool, effort: str | None) -> str:
        """Raises `ArgumentError`."""
        if not self._inner.has_chat_template:
            raise ArgumentError("this model has no chat template; pass a string with raw=True (--raw)")
        settings: dict[str, Any] = {"tools": tools} if tools else {}
        settings |= {"reasoning_effort": effort} if effort else {}
        try:
            return self._apply(turns, add_generation_prompt=True, enable_thinking=think, **settings)
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise ArgumentError(f"the model's chat template refuses these messages: {error}") from None

    def ending(self, prompt: str, *, think: bool, may_call: bool) -> tuple[str, str, str]:
        """Three texts: what to add to the prompt, what opens the thinking if it is not yet open, and what closes it."""
        if (marks := self.marks) is None:
            return "", "", ""
        opening, closing = marks.opening + marks.after_opening, marks.closing + marks.after_closing
        if self._harmony:  # Harmony's answers open as its thinking does, so the prompt must choose between them.
            answer = "" if may_call else FORMATS["harmony"].answer
            return (opening, "", closing + answer) if think else (answer, "", "")
        if prompt.rstrip().endswith(opening.rstrip()):
            return ("", "", closing) if think else (closing, "", "")
        return (self._lead, opening, closing) if think else ("", "", "")

    def _sample_call(self) -> tuple[str, bool]:
        """How the template writes a call, if it does, and whether it needs the arguments as JSON text for that."""
        for as_text in (False, True):
            call = {"function": dict(zip(("name", "arguments"), _CALL, strict=True))}
            turns: list[Message] = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
            written = self._renderer(as_text, tools=[_TOOL], add_generation_prompt=False)(turns)
            if _CALL[0] in written and repr(_CALL[1]) not in written:  # One that wants text prints a dict's repr.
                return written, as_text
        return "", False

    def _learn_thinking(self) -> bool:
        """Finds the whitespace around the marks. Returns whether the template knows of thinking at all."""
        if (marks := self.marks) is None:
            return False
        reply = {"role": "assistant", "content": "Answer", "reasoning": "Thought"}
        asked, unasked = self._prompt(True), self._prompt(False)
        turn = self._renderer(enable_thinking=True, add_generation_prompt=False)([_QUESTION, reply])
        if not (lead := turn.removeprefix(asked).partition(marks.opening)[0]).strip():
            self._lead = lead
        spaces = [text.partition(marks.closing)[2].partition("Answer")[0] for text in (turn, unasked)]
        self.marks = Marks(marks.opening, marks.closing, marks.after_opening, next(filter(str.isspace, spaces), ""))
        return asked != unasked or marks.opening in asked + turn or marks.closing in str(self._inner.chat_template)

    def _prompt(self, think: bool, **settings: Any) -> str:
        return self._probe([_QUESTION], add_generation_prompt=True, enable_thinking=think, **settings)

    def _renderer(self, as_text: bool = False, **settings: Any) -> Render:
        def render(messages: list[Message]) -> str:
            turns = paired(messages, lone_results=True)
            defaults = {"add_generation_prompt": True, "enable_thinking": False}
            return self._probe(with_arguments_as_text(turns) if as_text else turns, **defaults | settings)

        return render

    def _probe(self, messages: list[Message], **settings: Any) -> str:
        with suppress(Exception):  # A template is a program, and may fail in any way.
            return self._apply(messages, **settings)
        return ""

    def _apply(self, messages: list[Message], **settings: Any) -> str:
        if self._takes_parts:
            messages = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
        return str(self._inner.apply_chat_template(messages, tokenize=False, **settings))


def _gaps(render: Render) -> Gap:
    shows = partial(_shows, render, by_name=not _shows(render, "user call result"))
    found = [gap for gap, samples in _SAMPLES.items() if not all(map(shows, samples.split(",")))]
    if not _shows_role(render, _ANY_ROLE):
        found.append(Gap.OTHER_ROLES)
    if render(_conversation("assistant user")[0]) == render(_conversation("user user")[0]):
        found.append(Gap.ASSISTANT_FIRST)  # The template takes whatever comes first for the user's.
    return reduce(or_, found, Gap.NONE)


def _own_roles(render: Render, source: str) -> frozenset[str]:
    """Roles such as "document" that this template has a place for. Its `source` only suggests which to try."""
    words = {word for line in source.splitlines() if "role" in line for word in _QUOTED_WORD.findall(line)}

    def written(role: str) -> str:
        return render([{"role": "user", "content": _text(0)}, {"role": role, "content": _text(1)}])

    as_any = written(_ANY_ROLE)
    return frozenset(word for word in words if (text := written(word)) != as_any and _text(1) in text)


def _shows_role(render: Render, role: str) -> bool:
    samples = (f"{role} user", f"user {role} user", f"user {role} {role} assistant user")
    is_named = role in render(_conversation(f"user {role}")[0]).lower()
    return is_named and all(_shows(render, each) for each in samples)


def _shows(render: Render, sample: str, *, by_name: bool = False) -> bool:
    """Whether every text is written, and none runs into the next. A call is known by its arguments, since its result
    may repeat its name. A template that writes no arguments needs `by_name`."""
    messages, texts = _conversation(sample, by_name=by_name)
    written = render(messages)
    return all(text in written for text in texts) and not _RUN_TOGETHER.search(written)


def _conversation(sample: str, *, by_name: bool = False) -> tuple[list[Message], list[str]]:
    """The sample's messages, and the texts that must reach the model. Templates drop earlier thinking on purpose."""
    messages: list[Message] = []
    texts: list[str] = []

    def text() -> str:
        texts.append(_text(len(texts)))
        return texts[-1]

    def call() -> Message:
        return {"name": text()} if by_name else {"name": "probe_listed", "arguments": {"key": text()}}

    for word in sample.split():
        if "call" in (parts := word.split("+")):
            message: Message = {"role": "assistant", "content": text() if "text" in parts else ""}
            message |= {"thinking": "Thought"} if "thought" in parts else {}
            messages.append(message | {"tool_calls": [call() for part in parts if part == "call"]})
        elif word == "silence":
            messages.append({"role": "assistant", "content": ""})
        else:
            messages.append({"role": "tool" if word == "result" else word, "content": text()})
    return messages, texts


def _text(number: int) -> str:
    return f"Probe{number}Z"
