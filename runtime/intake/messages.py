"""A caller's prompt, as a list of messages that a chat template can take."""

from collections.abc import Iterable, Iterator, Mapping

from maskloop import limits
from maskloop.errors import ArgumentError
from maskloop.grammar.tools.history import Message
from maskloop.process import throttle
from maskloop.types import Prompt

ROLES = ("system", "user", "assistant", "tool")
_SPELLINGS = {role: role for role in ROLES} | {"developer": "system", "function": "tool"}
_LONGEST_ROLE = 256


def snapshot(prompt: Prompt) -> Prompt:
    """A copy to read later, on another thread, whatever the caller does with its messages meanwhile."""
    if not isinstance(prompt, list | tuple):
        return prompt
    return [dict(message) if isinstance(message, Mapping) else message for message in prompt]


def normalised(prompt: object) -> list[Message]:
    """Copies of the prompt's messages, each with a role and one string of content. Raises `ArgumentError`."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list | tuple) or not prompt:
        raise ArgumentError(f"the prompt must be a string or a non-empty list of messages, not {prompt!r:.60}")
    turns = []
    for index, message in enumerate(prompt):
        throttle.spend()
        if not isinstance(message, Mapping) or not _is_role(message.get("role")):
            raise ArgumentError(f'message {index} must be a dict with a "role" and a "content"')
        role = _SPELLINGS.get(message["role"].strip().lower(), message["role"])
        if message.get("tool_calls") and role in ROLES and role != "assistant":
            raise ArgumentError(f'message {index} has "tool_calls", so its "role" must be "assistant", not {role!r}')
        content = message.get("content")
        if content is None and (message.get("tool_calls") or (role in ("assistant", "tool") and "content" in message)):
            content = ""
        if isinstance(content, list | tuple) and all(_is_text_part(part) for part in content):
            content = joined_parts(part["text"] for part in content)
        if not isinstance(content, str):
            raise ArgumentError(f'the "content" of message {index} must be a string or a list of text parts')
        turns.append({**message, "role": role, "content": content})
    return turns


def joined_parts(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))


def add_to_system(turns: list[Message], before: str | None, after: str | None) -> None:
    if before is not None or after is not None:
        if turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": ""})
        turns[0]["content"] = "\n\n".join(filter(None, (before, turns[0]["content"], after)))


def texts(value: object, depth: int = 0) -> Iterator[str]:
    """Every string in `value`, including the keys of its dicts."""
    throttle.spend()
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        if depth > 2 * limits.CONSTRAINT_DEPTH:
            raise ArgumentError(f"a message is nested deeper than the limit of {limits.CONSTRAINT_DEPTH} levels")
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from texts(item, depth + 1)


def _is_role(role: object) -> bool:
    return isinstance(role, str) and len(role) <= _LONGEST_ROLE and role.isprintable()


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
