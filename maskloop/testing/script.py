"""What the scripted model says."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from pydantic import BaseModel

from maskloop.errors import DeadlineError, MaskloopError
from maskloop.testing import values
from maskloop.types import Prompt, ToolCall

TOKEN_CHARACTERS = 4


@dataclass(frozen=True)
class Call:
    """One request, as the program made it. `options` holds those that were given."""

    prompt: Prompt
    output: Any
    options: Mapping[str, Any]


@dataclass(frozen=True)
class CutOff:
    """An answer that stops after `text`: with the finish reason `length`, or else with `error`."""

    text: str
    error: Exception | type[Exception] | None = None


Answers = Iterable[object] | Mapping[str, object] | Callable[[Call], object]
Reply = str | CutOff | MaskloopError | list[ToolCall]


class Script:
    """Its own faults are `AssertionError`s, so that a program which handles `MaskloopError` can't hide them."""

    def __init__(self, answers: Answers) -> None:
        if isinstance(answers, str | bytes | BaseModel):
            raise TypeError(f"give a list of answers, not one {type(answers).__name__}")
        self._answers = answers if callable(answers) or isinstance(answers, Mapping) else deque(answers)

    @property
    def unused(self) -> list[object]:
        return list(self._answers) if isinstance(self._answers, deque) else []

    def reply(self, call: Call) -> Reply:
        """A scripted exception that no runtime would give is raised here, as it is."""
        answer = _as_error(self._choose(call))
        if isinstance(answer, CutOff) and answer.error is not None:
            if not isinstance(error := _as_error(answer.error), MaskloopError):
                raise AssertionError(f"a CutOff ends with a MaskloopError or a TimeoutError, not {answer.error!r}")
            return CutOff(answer.text, error)
        if calls := [each for each in (answer if isinstance(answer, list) else [answer]) if isinstance(each, ToolCall)]:
            if not call.options.get("tools") or call.options.get("tool_choice") == "none":
                raise AssertionError(f"the script calls a tool, but none is offered for {call.prompt!r:.200}")
            return [replace(each, arguments=values.plain(each.arguments)) for each in calls]
        if isinstance(answer, Enum) and call.output is type(answer):
            return values.as_json(answer)
        if isinstance(answer, str | CutOff | MaskloopError):
            return answer
        if isinstance(answer, BaseException):
            raise answer
        return values.as_json(answer)

    def _choose(self, call: Call) -> object:
        if callable(self._answers):
            return self._answers(call)
        if isinstance(self._answers, deque):
            if not self._answers:
                raise AssertionError(
                    f"the script has no answer left for the prompt {call.prompt!r:.200}; "
                    "where the number of calls varies, as under the explorer's faults, use a mapping or a function"
                )
            return self._answers.popleft()
        if keys := [key for key in self._answers if key in _last_text(call.prompt)]:
            return self._answers[max(keys, key=len)]
        raise AssertionError(f"no key of the script occurs in the prompt {call.prompt!r:.200}")


def _as_error(answer: object) -> object:
    """An exception or its class, as a runtime would raise it. Anything else, as it is."""
    if isinstance(answer, type) and issubclass(answer, BaseException):
        answer = answer("a scripted error")
    is_foreign_timeout = isinstance(answer, TimeoutError) and not isinstance(answer, MaskloopError)
    return DeadlineError(str(answer)) if is_foreign_timeout else answer


def tokens(text: str) -> list[str]:
    return [text[start : start + TOKEN_CHARACTERS] for start in range(0, len(text), TOKEN_CHARACTERS)]


def _last_text(prompt: Any) -> str:
    if isinstance(prompt, list) and prompt and isinstance(prompt[-1], Mapping):
        prompt = prompt[-1].get("content")
    return str(prompt)
