"""What the scripted model says."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_jsonable_python

from maskloop.errors import DeadlineError, MaskloopError
from maskloop.types import Prompt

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
    error: MaskloopError | None = None


Answers = Iterable[object] | Mapping[str, object] | Callable[[Call], object]
Reply = str | CutOff | MaskloopError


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
        answer = self._choose(call)
        if isinstance(answer, type) and issubclass(answer, BaseException):
            answer = answer("a scripted error")
        if isinstance(answer, str | CutOff | MaskloopError):
            return answer
        if isinstance(answer, TimeoutError):
            return DeadlineError(*answer.args)
        if isinstance(answer, BaseException):
            raise answer
        try:
            return json.dumps(to_jsonable_python(answer, by_alias=True), ensure_ascii=False)
        except PydanticSerializationError as error:
            raise AssertionError(f"the scripted answer {answer!r:.80} can't be written as JSON: {error}") from None

    def _choose(self, call: Call) -> object:
        if callable(self._answers):
            return self._answers(call)
        if isinstance(self._answers, deque):
            if not self._answers:
                raise AssertionError(f"the script has no answer left for the prompt {call.prompt!r:.200}")
            return self._answers.popleft()
        if keys := [key for key in self._answers if key in _last_text(call.prompt)]:
            return self._answers[max(keys, key=len)]
        raise AssertionError(f"no key of the script occurs in the prompt {call.prompt!r:.200}")


def tokens(text: str) -> list[str]:
    return [text[start : start + TOKEN_CHARACTERS] for start in range(0, len(text), TOKEN_CHARACTERS)]


def _last_text(prompt: Any) -> str:
    if isinstance(prompt, list) and prompt and isinstance(prompt[-1], Mapping):
        prompt = prompt[-1].get("content")
    return str(prompt)
