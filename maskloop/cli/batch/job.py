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
from maskloop.cli.batch.progress import Progress, Tally
from maskloop.cli.batch.records import Ending
from maskloop.cli.batch.source import Source
from maskloop.cli.batch.target import Target
from maskloop.cli.text import say
from maskloop.engine.files import default_model
from maskloop.errors import ArgumentError, ConstraintError
from maskloop.runtime.runtime import Runtime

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
        self._model: str = default_model() if arguments.model is None else arguments.model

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
                    anyio.run(self._answer, chain([line], lines), progress)
                    break
                self._target.append(line.record())
                progress.add(line.number, line.id, line.error, constrained=False)
        self._settle(ledger)
        return ledger.tally + progress.tally

    def _survey(self) -> tuple[Tally, int | None]:
        """How the lines with a record ended, and how many have none. A pipe's lines can't be counted."""
        ledger = Ledger(self._target, {_RETRIED[kind] for kind in self._arguments.retry})
        left = None
        if self._source.is_file:
            self._check_format()
            left = sum(1 for _ in self._unanswered(ledger))
            self._settle(ledger)
        else:
            ledger.save()
        if others := ledger.models - {self._model}:
            say(f"Warning: {self._target.name} has answers from another model, {min(others)}. They are kept.")
        return ledger.tally, left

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

    async def _answer(self, lines: Iterator[Line], progress: Progress) -> None:
        async with Runtime.open(**flags.find_model(self._arguments)) as runtime:
            if shape := self._reader.shape:
                # Some faults of a grammar show only with a tokenizer, and they would fail every line.
                try:
                    async with runtime.stream(".", output=shape.output, raw=True, max_tokens=1):
                        pass
                except ConstraintError as error:
                    raise flags.in_its_file(error, self._arguments) from None
            await answer(runtime, self._model, lines, self._target, progress)
