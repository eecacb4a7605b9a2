"""What the scripted model says: which answer a call gets, and a value as the JSON that a model would write for it."""

import dataclasses
import json
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, get_args

from pydantic import BaseModel, RootModel
from pydantic_core import PydanticSerializationError, to_jsonable_python

from maskloop.errors import AnswerError, ConstraintError, DeadlineError, MaskloopError
from maskloop.grammar.spec.constraint import resolve
from maskloop.grammar.spec.pytypes import aliases, pydantic_internals, records
from maskloop.runtime.jobs.classify.task import name_of
from maskloop.testing.notes import Answer
from maskloop.types import Choice, Prompt, ToolCall

TOKEN_CHARACTERS = 4


@dataclass(frozen=True)
class Call:
    """One request, as the program made it. `options` holds those that were given.

    For `classify`, `prompt` is the text, and `output` is a `Choice` of the labels, or with `many` a list of their
    `Literal`. Its `instructions`, `examples` and `many` are among the options.
    """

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
Places = dict[type, dict[str, aliases.Path]]
"""For each class, where Pydantic reads each of its fields."""


class Script:
    """A fault of the script's own is an `AssertionError`, which a program that handles `MaskloopError` can't hide."""

    def __init__(self, answers: Answers) -> None:
        if isinstance(answers, str | bytes | BaseModel | Answer):
            raise TypeError(f"give a list of answers, not one {type(answers).__name__}")
        self._answers = answers if callable(answers) or isinstance(answers, Mapping) else deque(answers)

    @property
    def unused(self) -> list[object]:
        return list(self._answers) if isinstance(self._answers, deque) else []

    def reply(self, call: Call) -> Answer:
        """The answer's `value` is a `Reply`. A scripted exception that no runtime would give is raised, as it is."""
        chosen = self._choose(call)
        answer = chosen if isinstance(chosen, Answer) else Answer(chosen)
        return replace(answer, value=_as_reply(_as_error(answer.value), call))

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


def _as_reply(answer: object, call: Call) -> Reply:
    if isinstance(answer, CutOff) and answer.error is not None:
        if not isinstance(error := _as_error(answer.error), MaskloopError):
            raise AssertionError(f"a CutOff ends with a MaskloopError or a TimeoutError, not {answer.error!r}")
        return CutOff(answer.text, error)
    if calls := [each for each in (answer if isinstance(answer, list) else [answer]) if isinstance(each, ToolCall)]:
        if not call.options.get("tools") or call.options.get("tool_choice") == "none":
            raise AssertionError(f"the script calls a tool, but none is offered for {call.prompt!r:.200}")
        return [replace(each, arguments=_plain(each.arguments)) for each in calls]
    if isinstance(answer, Enum) and call.output is type(answer):
        return _as_json(answer)
    if isinstance(answer, Enum) and isinstance(call.output, Choice):
        return name_of(answer)
    if call.options.get("many") and isinstance(answer, list | tuple | set | frozenset):
        return _as_json(_in_order(answer, labels_of(call)))
    if isinstance(answer, str | CutOff | MaskloopError):
        return answer
    if isinstance(answer, BaseException):
        raise answer
    return _as_json(answer)


def labels_of(call: Call) -> tuple[str, ...]:
    """The labels of a call to `classify` with `many`."""
    return get_args(get_args(call.output)[0])


def _in_order(chosen: Iterable[Any], labels: tuple[str, ...]) -> list[str]:
    """What is no label stays, so that the answer fails its check."""
    names = [name_of(label) for label in chosen]
    return [label for label in labels if label in names] + [name for name in names if name not in labels]


def _as_error(answer: object) -> object:
    """Turns an exception or its class into what a runtime would raise, and leaves any other answer as it is."""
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


def _as_json(answer: object) -> str:
    """A model's instance must come back the same, or the program would get what nobody scripted."""
    text = json.dumps(_plain(answer), ensure_ascii=False)
    if isinstance(answer, BaseModel):
        try:
            survives = resolve(type(answer)).value(text).model_dump() == answer.model_dump()
        except AnswerError:
            survives = False
        except ConstraintError:
            return text  # The request will be refused, as a real one would be.
        if not survives:
            raise AssertionError(
                f"the scripted answer {answer!r:.80} doesn't survive JSON; give the dict that a model would"
            )
    return text


def _plain(value: object) -> Any:
    try:
        dumped = to_jsonable_python(value, by_alias=False, round_trip=True, fallback=_of_struct)
    except PydanticSerializationError as error:
        raise AssertionError(f"the scripted answer {value!r:.80} can't be written as JSON: {error}") from None
    return _as_read(value, dumped, {})


def _of_struct(value: object) -> Any:
    if not records.is_struct(type(value)):
        raise PydanticSerializationError(f"JSON can't hold a {type(value).__name__}")
    return sys.modules["msgspec"].to_builtins(value, enc_hook=_plain, str_keys=True)


def _as_read(value: Any, dumped: Any, places: Places) -> Any:
    """`dumped` has the fields of `value` by name. Each is moved to its validation alias, which no dump follows."""
    if isinstance(value, RootModel):
        return _as_read(value.root, dumped, places)
    if isinstance(dumped, list) and isinstance(value, list | tuple | set | frozenset) and len(value) == len(dumped):
        return [_as_read(item, each, places) for item, each in zip(value, dumped, strict=True)]
    if isinstance(dumped, dict) and isinstance(value, Mapping) and len(value) == len(dumped):
        return {key: _as_read(item, dumped[key], places) for item, key in zip(value.values(), dumped, strict=True)}
    if not isinstance(dumped, dict) or not (isinstance(value, BaseModel) or dataclasses.is_dataclass(value)):
        return dumped
    if type(value) not in places:
        places |= _places(type(value))
    paths = places.get(type(value), {})
    return _assembled(
        [
            (paths.get(name, (name,)), _as_read(getattr(value, name, None), each, places))
            for name, each in dumped.items()
        ]
    )


def _places(cls: type) -> Places:
    """The places of `cls` and of the classes inside it, since a dataclass takes its aliases from its model."""
    found: Places = {cls: {}}
    try:
        schema = pydantic_internals.adapter(cls).core_schema
    except ConstraintError:
        return found
    for part, _ in pydantic_internals.walk(schema):
        if part["type"] in ("model", "dataclass") and not part.get("root_model"):
            inner = part["schema"]
            while "fields" not in inner:  # Validators may come between a class and its fields.
                inner = inner["schema"]
            fields = inner["fields"]
            named = fields if isinstance(fields, dict) else {each["name"]: each for each in fields}
            found[part["cls"]] = aliases.paths(named, part.get("config", {}))
    return found


def _assembled(members: list[tuple[aliases.Path, Any]]) -> Any:
    """The JSON that has each value at its path. A value that is given whole already holds those inside it."""
    inside: dict[Any, list[tuple[aliases.Path, Any]]] = {}
    for path, value in members:
        if not path:
            return value
        inside.setdefault(path[0], []).append((path[1:], value))
    made = {step: _assembled(each) for step, each in inside.items()}
    if not any(isinstance(step, int) for step in made):
        return made
    return [made.get(index) for index in aliases.indices(made)]
