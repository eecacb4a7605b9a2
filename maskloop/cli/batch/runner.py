"""One run of a batch: match the records with the lines, answer the lines that are left, and report the outcome."""

import argparse
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain

import anyio

from maskloop.cli import flags
from maskloop.cli.batch import records
from maskloop.cli.batch.files import InputFile, OutputFile, has_file
from maskloop.cli.batch.job import Job
from maskloop.cli.batch.lines import Answers, InvalidLine, Line
from maskloop.cli.batch.local import LocalModel
from maskloop.cli.batch.progress import ProgressReport, Tally, summary, watched
from maskloop.cli.batch.protocol import Model, OpenModel
from maskloop.cli.batch.records import Ending, Origin
from maskloop.cli.batch.remote import RemoteModel
from maskloop.cli.batch.resuming import RecordMatcher
from maskloop.cli.batch.tables import formats
from maskloop.cli.batch.tables.answers import Answer
from maskloop.cli.batch.tables.output import TableFile
from maskloop.cli.text import print_lines, say
from maskloop.client.replies import OtherModelError
from maskloop.errors import ArgumentError, ConstraintError, MaskloopError, OverloadedError, UnavailableError
from maskloop.process.threads import SerialThread
from maskloop.runtime.bulk import BulkItem
from maskloop.runtime.threads import run_on
from maskloop.types import Json, JsonSchema

_Outcome = tuple[Line, Answers | MaskloopError]
_Item = BulkItem[_Outcome]

_RETRIED: dict[str, Ending] = {"errors": "error", "cut": "cut", "closed": "closed"}


def complete(arguments: argparse.Namespace) -> Tally:
    """Raises `UnavailableError` if lines are left that another run may answer."""
    address = flags.address(arguments)
    model = RemoteModel(address) if address else LocalModel(arguments)
    options = flags.options(arguments)
    with closing(InputFile(arguments.input, arguments.encoding)) as source:
        table = TableFile(arguments.target) if formats.is_table(arguments.target) else None
        records_name = table.records_name if table else arguments.target
        source.check_differs(arguments.target)
        source.check_differs(records_name)
        # A job that has records may be finished, and then it needs no engine.
        will_load = address is None and not has_file(records_name)
        job = Job(arguments, options, source, model.sees_images, makes_table=table is not None, will_load=will_load)
        with OutputFile(records_name) as target:
            if table:
                table.check(has_records=not target.is_new)
            tally = BatchRun(arguments, job, target, model).run()

            def answers() -> Iterator[Answer]:
                return watched(job.answers(target), "Collecting", job.table.unit, tally.total())

            if table:
                table.write(job, answers)
                tally["incomplete"] += tally.pop("cut", 0)  # A cell has no room for part of an answer.
            scores = job.expected.report(answers()) if job.expected else []
    say(f"{arguments.target}: {summary(tally)}.")
    print_lines(*scores)
    return tally


@dataclass
class BatchRun:
    _arguments: argparse.Namespace
    _job: Job
    _target: OutputFile
    _model: Model

    def run(self) -> Tally:
        """A file is read twice, so that a refusal comes before any work. A pipe is matched as it is answered."""
        earlier, left = self._survey()
        if left == 0:
            return earlier
        matcher = RecordMatcher(self._target)
        lines = self._unanswered(self._job.lines(), matcher)
        with closing(ProgressReport(earlier.total(), left, self._job.table.unit)) as progress:
            for line in lines:
                if not isinstance(line, InvalidLine):  # The model is loaded only once a line needs it.
                    anyio.run(self._answer, chain([line], lines), matcher, progress)
                    break
                self._save_error(line, line.error, progress)
        self._settle(matcher)
        return matcher.tally + progress.tally

    def _survey(self) -> tuple[Tally, int | None]:
        """How the lines with a record ended, and how many have none. A pipe's lines can't be counted."""
        retry = {_RETRIED[kind] for kind in self._arguments.retry}
        matcher = RecordMatcher(self._target, retry)
        if others := self._other_models(matcher):
            # Whether a line fits, or its answer passes the check, depends on the model too.
            matcher = RecordMatcher(self._target, {*retry, "error"}, others)
        left = None
        if self._job.source.is_file:
            lines = watched(self._job.lines(), "Reading", self._job.table.unit)
            left = sum(1 for _ in self._unanswered(lines, matcher))
            self._settle(matcher)
        else:
            matcher.save()
        if others:
            say(f"Deleting the answers from {min(map(str, others))}.")
        elif len(names := {each.model for each in matcher.origins if not each.fingerprint}) > 1:
            say(f"Warning: {self._target.name} already has answers from {' and '.join(sorted(names))}. They are kept.")
        return matcher.tally, left

    def _other_models(self, matcher: RecordMatcher) -> set[Origin]:
        """The origins of the answers that are to be pruned. Without --prune, any is refused."""
        others = self._model.others(matcher.origins, to_prune=self._arguments.prune)
        if others and not self._arguments.prune:
            raise self._mixing(matcher, others)
        return others

    def _mixing(self, matcher: RecordMatcher, others: set[Origin]) -> ArgumentError:
        other = min(others, key=str)
        return ArgumentError(
            f"{self._target.name} has {matcher.origins[other]:,} answer(s) from another model, {other}, "
            f"{self._model.difference(other)}, or name another output file, or add --prune to delete them"
        )

    def _unanswered(self, lines: Iterator[Line], matcher: RecordMatcher) -> Iterator[Line]:
        for line in lines:
            if matcher.claim(line) is None:
                self._model.check(line)
                yield line

    def _settle(self, matcher: RecordMatcher) -> None:
        """Deletes the records that no line has claimed, or refuses to. Call it after every line has been read."""
        if orphans := matcher.orphans():
            count, first = orphans
            if not self._arguments.prune:
                table = self._job.table
                raise ArgumentError(
                    f"{self._target.name} has {count:,} answer(s) to requests that {table.name} and these flags don't "
                    f"make, such as that to {table.unit} {first.line} (id {first.id!r:.60}); "
                    "name another output file, or add --prune to delete them"
                )
            say(f"Deleting {count:,} answer(s) to lines that have changed or are gone.")
        matcher.drop_unclaimed()
        matcher.save()

    async def _answer(self, lines: Iterator[Line], matcher: RecordMatcher, progress: ProgressReport) -> None:
        async with self._model.open(matcher.origins, partial(self._mixing, matcher)) as model:
            await self._rehearse(model)
            await self._answer_all(model, lines, progress)

    async def _rehearse(self, model: OpenModel) -> None:
        """Some faults show only with a tokenizer, and they would fail every line."""
        if shape := self._job.shape:
            try:
                async with model.runtime.stream(".", output=shape.output, raw=True, max_tokens=1):
                    pass
            except ConstraintError as error:
                raise flags.in_its_file(error, self._arguments) from None
        if labelling := self._job.labelling:  # The bias is kept from this call, so no row's timeout pays for it.
            say("Measuring the model's bias towards each label ...")
            await labelling.classify(model.runtime, ".", {"system": self._arguments.system})

    async def _answer_all(self, model: OpenModel, lines: Iterator[Line], progress: ProgressReport) -> None:
        """Saves each outcome as it comes. A line that the model could not serve is left for the next run."""
        runner = model.runner()
        unserved, in_a_row = None, 0
        progress.start()
        async with aclosing(runner.run(_items(lines, model))) as outcomes:
            async for line, outcome in outcomes:
                if isinstance(outcome, OtherModelError):
                    raise outcome
                if isinstance(outcome, UnavailableError | OverloadedError):
                    unserved, in_a_row = outcome, in_a_row + 1
                    if model.is_lost or in_a_row > runner.read_ahead:  # The model seems unable to serve any line.
                        raise UnavailableError(str(outcome))
                    continue
                in_a_row = in_a_row if isinstance(line, InvalidLine) else 0
                if isinstance(outcome, MaskloopError):
                    self._save_error(line, outcome, progress)
                else:
                    self._save(line, outcome, model.origin, progress)
        if unserved:
            raise UnavailableError(f"some lines have no record yet: {unserved}")

    def _save(self, line: Line, answers: Answers, origin: Origin, progress: ProgressReport) -> None:
        results, reply = answers
        response = reply and b'{"status_code": 200, "body": %s}' % reply
        is_json = isinstance(line.output, JsonSchema | Json)
        record = records.of_result(line.head, results[0], is_json=is_json, **asdict(origin), response=response)
        self._target.append(record)
        worst = max(results, key=lambda result: (result.finish_reason == "length", result.closed_early))
        progress.add(line.number, line.id, worst, constrained=line.constrained)

    def _save_error(self, line: Line, error: MaskloopError, progress: ProgressReport) -> None:
        self._target.append(records.of_error(line.head, error))
        progress.add(line.number, line.id, error, constrained=False)


async def _items(lines: Iterator[Line], model: OpenModel) -> AsyncIterator[_Item]:
    """Lines are read on a thread, so that a pipe which waits doesn't hold back finished answers."""

    async def answer(line: Line) -> _Outcome:
        try:
            return line, line.error if isinstance(line, InvalidLine) else await model.answer(line)
        except MaskloopError as error:
            return line, error

    with closing(SerialThread("lines")) as thread:
        while line := await run_on(thread, lambda: next(lines, None)):
            yield BulkItem(partial(answer, line), line.count, line.nbytes, needs_seat="timeout" in line.options)
