"""Finds the kinds of conversation that a chat template can't take, by giving it a few of each.

A template may raise, or may drop a message in silence. Either way, a text is missing from what it writes.
"""

import re
from collections.abc import Callable
from functools import partial, reduce
from operator import or_

from maskloop.grammar.tools.history import Gap, Message

Render = Callable[[list[Message]], str]
"""Gives an empty string if the template raises."""

_SAMPLES = {
    Gap.HISTORY: ("user assistant user",),
    Gap.SYSTEM: ("system user", "system user assistant user"),
    Gap.SYSTEM_UNLESS_USER_ENDS: ("system user assistant",),
    Gap.LATER_SYSTEM: ("system system user", "user system", "user system user", "system user assistant system user"),
    Gap.TWO_USERS: ("user user", "user assistant user user"),
    Gap.TWO_ASSISTANTS: ("user assistant assistant user",),
    Gap.ASSISTANT_FIRST: ("assistant user",),
    Gap.NO_USER: ("system", "assistant"),
    Gap.EMPTY_REPLY: ("user silence user",),
    Gap.LONE_RESULT: (
        "user result",
        "user result user",
        "result assistant user",
        "user assistant result result assistant",
    ),
    Gap.CALLS: ("user call result", "user call result call result assistant user"),
    Gap.SEVERAL_CALLS: ("user call+call result result", "user call+call result result assistant user"),
    Gap.TEXT_WITH_CALL: (
        "user text+call result text+call result",
        "user text+call result",
        "user thought+text+call result assistant user",
    ),
    Gap.TEXT_BEFORE_CALL: ("user assistant call result assistant user",),
    Gap.UNANSWERED_CALL: ("user call", "user call user", "user call user call result"),
    Gap.USER_AFTER_RESULT: ("user call result user",),
}
"""Each word is a message. A plus joins the parts of one turn of the assistant."""

_QUOTED_WORD = re.compile(r"""["']([A-Za-z]\w*)["']""")
_RUN_TOGETHER = re.compile(r"(Probe\d+Z){2}")
_ANY_ROLE = "narrator"


def gaps(render: Render) -> Gap:
    shows = partial(_shows, render, by_name=not _shows(render, "user call result"))
    found = [gap for gap, samples in _SAMPLES.items() if not all(map(shows, samples))]
    if not _shows_role(render, _ANY_ROLE):
        found.append(Gap.OTHER_ROLES)
    if render(_conversation("assistant user")[0]) == render(_conversation("user user")[0]):
        found.append(Gap.ASSISTANT_FIRST)  # The template takes whatever comes first for the user's.
    return reduce(or_, found, Gap.NONE)


def shows_a_question(render: Render) -> bool:
    return _shows(render, "user")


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
    return is_named and all(_shows(render, each) for each in samples)


def _shows(render: Render, sample: str, *, by_name: bool = False) -> bool:
    """Whether every text is written, and none runs into the next.

    A call is known by its arguments, since its result may repeat its name. A template that writes none needs `by_name`.
    """
    messages, texts = _conversation(sample, by_name=by_name)
    written = render(messages)
    return all(text in written for text in texts) and not _RUN_TOGETHER.search(written)


def _conversation(sample: str, *, by_name: bool = False) -> tuple[list[Message], list[str]]:
    """Its messages, and the texts that must reach the model. Templates drop earlier thinking on purpose."""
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
