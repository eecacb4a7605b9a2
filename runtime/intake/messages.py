"""A caller's prompt, as a list of messages of which the model's chat template shows all.

A rewrite applies only where the template has a `Gap` and the conversation falls into it. Messages keep their places
as far as they can, so a prompt that grows by a turn still starts with the tokens that are cached.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, pairwise

from maskloop import limits
from maskloop.errors import ArgumentError
from maskloop.grammar.tools import history
from maskloop.grammar.tools.formats import FORMATS, PLAIN
from maskloop.grammar.tools.history import Dialect, Gap, Message
from maskloop.grammar.tools.offer import Offer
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
        if isinstance(content, list | tuple) and all(is_text_part(part) for part in content):
            content = joined_parts(part["text"] for part in content)
        if not isinstance(content, str):
            raise ArgumentError(f'the "content" of message {index} must be a string or a list of text and image parts')
        turns.append({**message, "role": role, "content": content})
    return turns


def ends_with_results(prompt: Prompt) -> bool:
    """Whether a tool has given a result since the assistant last spoke. Raises `ArgumentError`."""
    roles = (turn["role"] for turn in reversed(normalised(prompt)))
    return next((role for role in roles if role in ("tool", "assistant")), None) == "tool"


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


def is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def arranged(turns: list[Message], dialect: Dialect, offer: Offer | None, *, lists_tools: bool) -> list[Message]:
    """`lists_tools` says whether the template will be given tools. Raises `ArgumentError`."""
    throttle.spend(8 * len(turns))
    gaps = dialect.gaps_with_tools if lists_tools else dialect.gaps
    turns = _with_known_roles(turns, gaps, dialect.roles)
    if Gap.EMPTY_REPLY in gaps:
        turns = [turn for turn in turns if not _is_reply(turn) or turn["content"].strip()] or [_user("")]
    turns = _with_calls_shown(turns, gaps, dialect, offer)
    turns = _with_an_opening(turns, gaps)
    if Gap.HISTORY in gaps and any(turn["role"] == "assistant" for turn in turns):
        turns = [turn if turn["role"] == "system" else _quoted(turn) for turn in turns]
    return _merged(turns, gaps)


def _with_known_roles(turns: list[Message], gaps: Gap, own: frozenset[str]) -> list[Message]:
    """The system messages at the start become one. A later one, or an unknown role's, is quoted by the user."""
    leading = next((index for index, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    if leading and Gap.LATER_SYSTEM in gaps:
        turns = [history.joined(turns[:leading]), *turns[leading:]]

    def known(index: int, turn: Message) -> Message:
        role = turn["role"]
        if role == "system":
            return _quoted(turn) if index and Gap.LATER_SYSTEM in gaps else turn
        if role in ROLES or role in own or Gap.OTHER_ROLES not in gaps:
            return turn
        return turn | {"role": "assistant"} if turn.get("tool_calls") else _quoted(turn)

    return [known(index, turn) for index, turn in enumerate(turns)]


def _with_calls_shown(turns: list[Message], gaps: Gap, dialect: Dialect, offer: Offer | None) -> list[Message]:
    """Calls stay in the template's own form, unless the model must call in another or the template would drop one."""
    form = offer.form if offer else dialect.calls or FORMATS[PLAIN]
    is_foreign = offer is not None and form != dialect.calls

    def paired(*, lone_results: bool) -> list[Message]:
        made = history.paired(turns, lone_results=lone_results)
        if offer is None or offer.required:
            return made
        if offer.output:
            return history.nudged(made, history.ASK_FOR_JSON, only_repeats=not is_foreign)
        return history.nudged(made, history.ASK_FOR_WORDS, only_repeats=False) if is_foreign else made

    if not is_foreign and (own := _with_native_calls(paired(lone_results=Gap.LONE_RESULT not in gaps), gaps)):
        return own
    return history.spelt_out(paired(lone_results=False), form)


def _with_native_calls(turns: list[Message], gaps: Gap) -> list[Message] | None:
    """The turns with calls that the template can write, or None if it would still lose something."""
    if Gap.TEXT_BEFORE_CALL in gaps:
        turns = history.with_text_in_calls(turns)
    if Gap.TEXT_WITH_CALL in gaps:
        turns = history.with_text_apart(turns)
    if Gap.SEVERAL_CALLS in gaps:
        turns = history.one_call_a_turn(turns)
    for turn, after in pairwise([*turns, {"role": None}]):
        has = {
            Gap.CALLS | Gap.HISTORY: "tool_calls" in turn,
            Gap.UNANSWERED_CALL: "tool_calls" in turn and after["role"] != "tool",
            Gap.TEXT_BEFORE_CALL: _is_reply(turn) and "tool_calls" in after,
            Gap.USER_AFTER_RESULT: turn["role"] == "tool" and after["role"] not in ("tool", "assistant", None),
        }
        if any(found and gap & gaps for gap, found in has.items()):
            return None
    return turns


def _with_an_opening(turns: list[Message], gaps: Gap) -> list[Message]:
    """Where the template needs it, moves the system prompt into the user's turn, or opens with an empty turn."""
    system, rest = (turns[:1], turns[1:]) if turns[0]["role"] == "system" else ([], turns)
    lacks_user = Gap.NO_USER in gaps and all(turn["role"] != "user" for turn in rest)
    is_lost = Gap.SYSTEM in gaps or (Gap.SYSTEM_UNLESS_USER_ENDS in gaps and turns[-1]["role"] != "user")
    if system and (is_lost or (lacks_user and not rest)):
        first = rest[:1] if rest and rest[0]["role"] == "user" else []
        return [history.joined([*system, *first]) | {"role": "user"}, *rest[len(first) :]]
    if lacks_user or (Gap.ASSISTANT_FIRST in gaps and rest and rest[0]["role"] == "assistant"):
        return [*system, _user(""), *rest]
    return turns


def _merged(turns: list[Message], gaps: Gap) -> list[Message]:
    def kind(turn: Message) -> object:
        if turn["role"] == "user" and gaps & (Gap.TWO_USERS | Gap.HISTORY):
            return "user"
        return "reply" if _is_reply(turn) and Gap.TWO_ASSISTANTS in gaps else object()

    return [history.joined(list(run)) for _, run in groupby(turns, kind)]


def _is_reply(turn: Message) -> bool:
    return turn["role"] == "assistant" and not turn.get("tool_calls")


def _quoted(turn: Message) -> Message:
    return _user(f"{turn['role']}: {turn['content']}")


def _user(content: str) -> Message:
    return {"role": "user", "content": content}
