"""What a model's chat template can show, as found by trying it when the model loads."""

from dataclasses import dataclass
from enum import Flag, auto


class Gap(Flag):
    """What a chat template raises at, or drops. `maskloop.engine.model.template` has samples of each."""

    NONE = 0
    HISTORY = auto()
    SYSTEM = auto()
    SYSTEM_UNLESS_USER_ENDS = auto()
    LATER_SYSTEM = auto()
    OTHER_ROLES = auto()
    TWO_USERS = auto()
    TWO_ASSISTANTS = auto()
    ASSISTANT_FIRST = auto()
    NO_USER = auto()
    EMPTY_REPLY = auto()
    LONE_RESULT = auto()
    CALLS = auto()
    SEVERAL_CALLS = auto()
    TEXT_WITH_CALL = auto()
    TEXT_BEFORE_CALL = auto()
    UNANSWERED_CALL = auto()
    USER_AFTER_RESULT = auto()


@dataclass(frozen=True)
class Dialect:
    """What a model's chat template knows of roles, of tools and of thinking."""

    calls: str | None = None
    """The name of its format for tool calls, if that is one of ours."""
    gaps: Gap = Gap.CALLS
    gaps_with_tools: Gap = Gap.CALLS
    roles: frozenset[str] = frozenset()
    """Unusual ones that it has a place for."""
    arguments_as_text: bool = False
    lists_tools: bool = False
    thinks: bool = False
    reads_effort: bool = False
