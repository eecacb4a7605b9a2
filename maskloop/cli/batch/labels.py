"""`--classify`: the labels that the flags give, and what else `classify` is told about every row."""

import argparse
import json
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast

from maskloop import limits
from maskloop.cli import flags
from maskloop.cli.batch.comparing import is_right, parsed
from maskloop.cli.batch.tables.values import Value, as_text
from maskloop.cli.text import read
from maskloop.errors import ArgumentError
from maskloop.grammar.spec.bounds import unique_members
from maskloop.runtime.intake.options import Options
from maskloop.runtime.jobs.calls import Jobs
from maskloop.runtime.jobs.classify.task import check_options, read_task
from maskloop.types import Choice, JsonSchema, Result


@dataclass(frozen=True)
class Labelling:
    labels: dict[str, str | None]
    """Each label with its description, in the order that was given."""
    instructions: str | None
    many: bool

    @cached_property
    def output(self) -> object:
        """A constraint that every answer fits, from which a table's column gets its type."""
        names = list(self.labels)
        return JsonSchema({"type": "array", "items": {"enum": names}}) if self.many else Choice(names)

    @property
    def requests(self) -> int:
        """How many requests one text has open at once."""
        return min(len(self.labels) if self.many else 2, limits.CLASSIFY_REQUESTS)

    async def classify(self, runtime: Jobs, text: str, options: dict[str, Any]) -> Result[Any]:
        """As in any other batch, confidence is recorded only if it was asked for."""
        asked: dict[str, Any] = {"confidence": False, **options}
        return await runtime.classify(text, self.labels, self.instructions, many=self.many, **asked)

    def expected(self, cell: Value) -> Value:
        """Several labels are a set, written as a list or with commas. Answers have them in the labels' order."""
        if not self.many:
            return cell
        if isinstance(items := parsed(cell), list):
            given = [as_text(each).strip() for each in items]
        else:
            given = [text] if (text := as_text(cell).strip()) in self.labels else flags.listed(text)
        given = list(map(self._label, given))
        known = [name for name in self.labels if name in given]
        return [*known, *(name for name in given if name not in self.labels)]

    def _label(self, text: str) -> str:
        return text if text in self.labels else next((name for name in self.labels if is_right(text, name)), text)


def labelling(arguments: argparse.Namespace, options: Options) -> Labelling | None:
    """What `--classify` is to do, if it is given. Raises `ArgumentError` for a flag that would have no effect."""
    if arguments.classify is None:
        for name in _given(arguments, "labels", "instructions", "many"):
            raise ArgumentError(f"--{name} goes with --classify COLUMN, which is not given")
        return None
    for name in _given(arguments, "template"):
        raise ArgumentError(f"--classify writes its own prompts, so it can't go with --{name}; use --instructions")
    for name in _given(arguments, "schema", "regex", "gbnf", "lark", "json"):
        raise ArgumentError(f"--classify answers with labels, so it can't go with --{name}; use --choice or --labels")
    _check_options(options)
    if len(_given(arguments, "choice", "labels")) != 1:
        raise ArgumentError("--classify needs its labels from one of --choice A,B and --labels FILE")
    given = flags.listed(arguments.choice) if arguments.labels is None else _described(arguments.labels)
    task = read_task(given, arguments.instructions, None, arguments.many)
    if len(task.names) == 1 and not task.many:
        raise ArgumentError(f"every row would get the only label, {task.names[0]!r:.60}; add another, or give --many")
    return Labelling({name: task.descriptions.get(name) for name in task.names}, task.instructions, task.many)


def _given(arguments: argparse.Namespace, *names: str) -> list[str]:
    return [name for name in names if getattr(arguments, name) not in (None, False)]


def _check_options(options: Options) -> None:
    for name, value in options.items():
        try:
            check_options(cast(Options, {name: value}))
        except ArgumentError:
            flag = f"--{name.replace('_', '-')}"
            raise ArgumentError(f"--classify scores every label and writes no text, so {flag} can't apply") from None


def _described(file: str) -> dict[str, str | None]:
    def clash(label: str) -> ArgumentError:
        return ArgumentError(f'{file} gives the label "{label:.60}" two descriptions; keep one')

    text, form = read(file), 'a JSON object such as {"bug": "Something is broken", "other": null}'
    try:
        labels = json.loads(text, object_pairs_hook=partial(unique_members, clash))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ArgumentError(f"{file} is not valid JSON ({error}); --labels takes {form}") from None
    if not isinstance(labels, dict) or not all(isinstance(each, str | None) for each in labels.values()):
        raise ArgumentError(f"{file} must hold each label with its description, in {form}")
    return labels
