"""One run of a batch: match the records with the lines, answer what is left, and say how it stands."""

import argparse
from collections.abc import Iterator
from contextlib import closing
from itertools import chain

import anyio

from maskloop.cli import flags
from maskloop.cli.batch.answering import answer
from maskloop.cli.batch.keys import Keys
from maskloop.cli.batch.ledger import Ledger
from maskloop.cli.batch.lines import Line, Reader, Refusal
from maskloop.cli.batch.origins import Model
from maskloop.cli.batch.progress import Progress, Tally
from maskloop.cli.batch.records import Ending, Origin
from maskloop.cli.batch.source import Source
from maskloop.cli.batch.target import Target
from maskloop.cli.text import say
from maskloop.engine.model.files import default_model, find
from maskloop.errors import ArgumentError, ConstraintError
from maskloop.runtime.api import Runtime

_RETRIED: dict[str, Ending] = {"errors": "error", "cut": "cut", "closed": "closed"}


def complete(arguments: argparse.Namespace) -> Tally:
    """Raises `UnavailableError` if lines are left that another run may answer."""
    flags.memory(arguments)
    options = flags.options(arguments)
    with closing(Source(arguments.source)) as source:
        source.check_differs(arguments.target)
        reader = Reader(options, flags.shape(arguments), Keys(arguments.ignore, arguments.model))
        with Target(arguments.target) as target:
            tally = _Job(arguments, source, reader, target).run()
    say(f"{target.name}: {tally}.")
    return tally


class _Job:
    def __init__(self, arguments: argparse.Namespace, source: Source, reader: Reader, target: Target) -> None:
        self._arguments = arguments
        self._source = source
        self._reader = reader
        self._target = target
        name = default_model() if arguments.model is None else arguments.model
        self._model = Model(name, arguments.revision, arguments.adapter)

    def run(self) -> Tally:
        """A file is read twice, so that a refusal comes before any work. A pipe is matched as it is answered."""
        earlier, left = self._survey()
        if left == 0:
            return earlier
        ledger = Ledger(self._target)
        lines = self._unanswered(ledger)
        with closing(Progress(earlier.total, left)) as progress:
            for line in lines:
                if not isinstance(line, Refusal):  # The first line that needs the model
                    anyio.run(self._answer, chain([line], lines), ledger, progress)
                    break
                self._target.append(line.record())
                progress.add(line.number, line.id, line.error, constrained=False)
        self._settle(ledger)
        return ledger.tally + progress.tally

    def _survey(self) -> tuple[Tally, int | None]:
        """How the lines with a record ended, and how many have none. A pipe's lines can't be counted."""
        retry = {_RETRIED[kind] for kind in self._arguments.retry}
        ledger = Ledger(self._target, retry)
        if others := self._other_models(ledger):
            # Whether a line fits, or its answer passes the check, depends on the model too.
            ledger = Ledger(self._target, {*retry, "error"}, others)
        left = None
        if self._source.is_file:
            self._check_format()
            left = sum(1 for _ in self._unanswered(ledger))
            self._settle(ledger)
        else:
            ledger.save()
        if others:
            say(f"Deleting the answers from {min(map(str, others))}.")
        elif len(names := {each.model for each in ledger.origins if not each.fingerprint}) > 1:
            say(f"Warning: {self._target.name} already has answers from {' and '.join(sorted(names))}. They are kept.")
        return ledger.tally, left

    def _other_models(self, ledger: Ledger) -> set[Origin]:
        """The origins of the answers that are to be pruned. Without --prune, any is refused."""
        arguments = self._arguments
        others = self._model.others(ledger.origins)
        # Nothing is deleted for a name that is misspelt, and nothing is refused for a download that was cut short.
        if others and (arguments.prune or any(map(self._model.may_be, others))):
            folder = find(arguments.model, arguments.revision, flags.memory(arguments)).folder
            if not self._model.has_its_adapter():
                raise ArgumentError(f"the adapter {arguments.adapter!r} is not a folder that holds an mlx-lm adapter")
            others = self._model.others(ledger.origins, folder)
        if others and not arguments.prune:
            raise self._mixing(ledger, others)
        return others

    def _mixing(self, ledger: Ledger, others: set[Origin]) -> ArgumentError:
        other = min(others, key=str)
        if not self._model.is_named_as(other):
            problem = f"{other}, but these flags name {self._model}; give the flags that it was written with"
        elif other.revision:
            problem = f"{other}, and the files have changed since; give --revision {other.revision} if the hub's have"
        else:
            problem = f"{other}, and the files there have changed since; put them back"
        return ArgumentError(
            f"{self._target.name} has {ledger.origins[other]:,} answer(s) from another model, {problem}, "
            "or name another output file, or add --prune to delete them"
        )

    def _check_format(self) -> None:
        """A file of another kind gets one message, rather than an error for each of its lines."""
        first = None
        for line in self._lines():
            if not isinstance(line, Refusal) or line.is_object:
                return
            first = first or line
        if first:
            raise ArgumentError(
                f"no line of {self._source.name} is a JSON object, so it is not JSONL; "
                f"line {first.number}: {first.error}"
            )

    def _lines(self) -> Iterator[Line]:
        return (self._reader.read(number, data) for number, data in self._source.lines())

    def _unanswered(self, ledger: Ledger) -> Iterator[Line]:
        return (line for line in self._lines() if not ledger.claim(line))

    def _settle(self, ledger: Ledger) -> None:
        """Call it once every line has made its claim."""
        if orphans := ledger.orphans():
            first = next(record for index, record in enumerate(self._target.records()) if index == orphans[0])
            if not self._arguments.prune:
                raise ArgumentError(
                    f"{self._target.name} has {len(orphans):,} answer(s) to requests that {self._source.name} and "
                    f"these flags don't make, such as that to line {first.line} (id {first.id!r:.60}); "
                    "name another output file, or add --prune to delete them"
                )
            say(f"Deleting {len(orphans):,} answer(s) to lines that have changed or are gone.")
        ledger.drop_unclaimed()
        ledger.save()

    async def _answer(self, lines: Iterator[Line], ledger: Ledger, progress: Progress) -> None:
        found = flags.find_model(self._arguments)
        origin = self._model.origin(found["model"])
        # Finding the model may have brought a later commit from the hub.
        if others := {each for each in ledger.origins if each.fingerprint not in (None, origin.fingerprint)}:
            raise self._mixing(ledger, others)
        async with Runtime.open(**found) as runtime:
            if shape := self._reader.shape:
                # Some faults of a grammar show only with a tokenizer, and they would fail every line.
                try:
                    async with runtime.stream(".", output=shape.output, raw=True, max_tokens=1):
                        pass
                except ConstraintError as error:
                    raise flags.in_its_file(error, self._arguments) from None
            await answer(runtime, origin, lines, self._target, progress)
