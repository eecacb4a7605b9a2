"""Finds the kinds of conversation that a chat template can't show, by rendering a sample of each.

A template may raise at a kind of conversation, or drop one of its messages in silence. Either way a text is missing
from what it writes, and that kind of conversation is one of the template's `Gap`s.
"""

import re
from collections.abc import Callable
from functools import partial, reduce
from operator import or_

from maskloop.engine.model.renderer import LISTED
from maskloop.grammar.tools.history import Gap, Message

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


def find_gaps(render: Render) -> Gap:
    is_shown = partial(shows, render, by_name=not shows(render, "user call result"))
    found = [gap for gap, samples in _SAMPLES.items() if not all(map(is_shown, samples.split(",")))]
    if not _shows_role(render, _ANY_ROLE):
        found.append(Gap.OTHER_ROLES)
    if render(_conversation("assistant user")[0]) == render(_conversation("user user")[0]):
        found.append(Gap.ASSISTANT_FIRST)  # The template takes whatever comes first for the user's.
    return reduce(or_, found, Gap.NONE)


def own_roles(render: Render, source: str) -> frozenset[str]:
    """Roles such as "document" that this template has a place for. Its `source` only suggests which to try."""
    words = {word for line in source.splitlines() if "role" in line for word in _QUOTED_WORD.findall(line)}

    def written(role: str) -> str:
        return render([{"role": "user", "content": _text(0)}, {"role": role, "content": _text(1)}])

    as_any = written(_ANY_ROLE)
    return frozenset(word for word in words if (text := written(word)) != as_any and _text(1) in text)


def _shows_role(render: Render, role: str) -> bool:
    samples = (f"{role} user", f"user {role} user", f"user {role} {role} assistant user")
    is_named = role in render(_conversation(f"user {role}")[0]).lower()
    return is_named and all(shows(render, each) for each in samples)


def shows(render: Render, sample: str, *, by_name: bool = False) -> bool:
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
        return {"name": text()} if by_name else {"name": LISTED, "arguments": {"key": text()}}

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
