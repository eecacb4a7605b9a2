"""The arguments of `classify`, checked."""

import difflib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, get_args, get_origin

from maskloop.errors import ArgumentError
from maskloop.runtime.intake.options import Options
from maskloop.types import Choice

Label = str | Enum
# To a type checker, `Literal["a", "b"]` as a value is a special form with no public type, so this can't be narrower.
Labels = Iterable[Label] | Mapping[Any, str | None] | Choice | object
Examples = Iterable[tuple[str, Label | Iterable[Label]]]

_OPTIONS = ("system", "timeout", "context", "cache_salt", "confidence")


@dataclass(frozen=True)
class Task:
    """All that stays the same from one text to the next. Labels go by their names, in the caller's order."""

    values: dict[str, Label]
    """What the caller gets back for each name: the name itself, or an Enum's member."""
    descriptions: dict[str, str]
    instructions: str | None
    examples: tuple[tuple[str, tuple[str, ...]], ...]
    many: bool

    @property
    def names(self) -> list[str]:
        return list(self.values)

    def answer(self, chosen: Sequence[str]) -> tuple[str, Label | list[Label]]:
        """The text and the value of a result that has these labels."""
        if self.many:
            return json.dumps(list(chosen), ensure_ascii=False), [self.values[name] for name in chosen]
        return chosen[0], self.values[chosen[0]]


def name_of(label: Label) -> str:
    """An Enum's member goes by its value, as it does in a schema, or by its own name if the value is no string."""
    if isinstance(label, Enum):
        return label.value if isinstance(label.value, str) else label.name
    return label


def read_task(labels: object, instructions: object, examples: object, many: object) -> Task:
    """Raises `ArgumentError`."""
    if not isinstance(many, bool):
        raise ArgumentError(f"many must be True or False, not {many!r:.60}")
    if not isinstance(instructions, str | None):
        raise ArgumentError(f"instructions must be a string, not {type(instructions).__name__}")
    described = _labels(labels)
    values = {name_of(label): label for label, _ in described}
    descriptions = {name_of(label): " ".join(said.split()) for label, said in described if said and said.strip()}
    return Task(values, descriptions, (instructions or "").strip() or None, _examples(examples, values, many), many)


def check_text(text: object, what: str = "the text to classify") -> None:
    if not isinstance(text, str):
        raise ArgumentError(f"{what} must be one string, not {type(text).__name__}")
    if not text.strip():
        raise ArgumentError(f"{what} is blank, so no label can fit it")


def check_options(options: Options) -> None:
    """A seed and a temperature of 0 only ask for the same answer each time, which is what classify gives."""
    for name, value in options.items():
        if name not in (*_OPTIONS, "seed") and (name, value) != ("temperature", 0):
            raise ArgumentError(
                f"classify scores every label and writes no text, so {name} can't apply; "
                f"its options are {', '.join(_OPTIONS)}"
            )


def _labels(given: object) -> list[tuple[Label, str | None]]:
    """Each label with its description."""
    if isinstance(given, Choice):
        given = given.options
    elif get_origin(given) is Literal:
        given = get_args(given)
    if isinstance(given, str | bytes) or get_origin(given) or not isinstance(given, Iterable):
        raise ArgumentError(
            f"labels must be a list of strings, a mapping to descriptions, an Enum or a Literal, not {given!r:.60}"
        )
    pairs = [(label, given[label] if isinstance(given, Mapping) else None) for label in given]
    if not pairs:
        raise ArgumentError("there are no labels to choose from; add some")
    for label, description in pairs:
        if not isinstance(label, str | Enum):
            raise ArgumentError(f"the label {label!r:.60} is not a string; for other values, use an Enum")
        if not name_of(label).strip():
            raise ArgumentError(f"the label {label!r:.60} is blank; give it a name that the model can read")
        if not isinstance(description, str | None):
            raise ArgumentError(
                f"the description of the label {label!r:.60} must be a string or None, not {description!r:.60}; "
                "for the keys alone, pass list(labels)"
            )
    if isinstance(given, set | frozenset):
        pairs.sort(key=lambda pair: name_of(pair[0]))  # A set's order differs from one process to the next.
    return pairs


def _examples(given: object, values: Mapping[str, Label], many: bool) -> tuple[tuple[str, tuple[str, ...]], ...]:
    if given is None:
        return ()
    shape = "(text, labels)" if many else "(text, label)"
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        hint = "; for a mapping from texts, pass its items()" if isinstance(given, Mapping) else ""
        raise ArgumentError(f"examples must be a list of {shape} pairs, not a {type(given).__name__}{hint}")
    examples = []
    for index, example in enumerate(given):
        if not isinstance(example, tuple | list) or len(example) != 2:
            raise ArgumentError(f"example {index} must be a {shape} pair, not {example!r:.60}")
        text, answer = example
        check_text(text, f"the text of example {index}")
        is_several = isinstance(answer, Iterable) and not isinstance(answer, str | Enum)
        if is_several and not many:
            raise ArgumentError(f"example {index} has the labels {answer!r:.60}; give one label, or pass many=True")
        named = {_known(label, values, index) for label in (answer if is_several else [answer])}
        examples.append((text, tuple(name for name in values if name in named)))
    return tuple(examples)


def _known(label: object, values: Mapping[str, Label], index: int) -> str:
    if isinstance(label, str | Enum) and name_of(label) in values:
        return name_of(label)
    close = difflib.get_close_matches(str(label)[:200], values, n=1)
    hint = f"; did you mean {close[0]!r:.60}?" if close else ""
    raise ArgumentError(f"example {index} has the label {label!r:.60}, which is not one of the labels{hint}")
