"""One run of a batch: match the records with the lines, answer the lines that are left, and report the outcome."""

import argparse
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing
from dataclasses import asdict, dataclass
from functools import cache, partial
from itertools import chain

import anyio

from maskloop.cli import flags
from maskloop.cli.batch import records
from maskloop.cli.batch.files import InputFile, OutputFile
from maskloop.cli.batch.job import Job
from maskloop.cli.batch.lines import Answers, InvalidLine, Line, PromptLine
from maskloop.cli.batch.progress import ProgressReport, Tally, summary, watched
from maskloop.cli.batch.records import Ending, Origin
from maskloop.cli.batch.resuming import ChosenModel, RecordMatcher
from maskloop.cli.batch.tables import formats
from maskloop.cli.batch.tables.answers import Answer
from maskloop.cli.batch.tables.output import TableFile
from maskloop.cli.text import print_lines, say
from maskloop.engine.model.files import default_model, find
from maskloop.errors import ArgumentError, ConstraintError, MaskloopError, OverloadedError, UnavailableError
from maskloop.process.threads import SerialThread
from maskloop.runtime.api import Runtime
from maskloop.runtime.bulk import BulkItem, BulkRunner
from maskloop.runtime.threads import run_on
from maskloop.server.service import Service
from maskloop.server.settings import Settings
from maskloop.types import Json, JsonSchema

_Outcome = tuple[Line, Answers | MaskloopError]
_Item = BulkItem[_Outcome]

_RETRIED: dict[str, Ending] = {"errors": "error", "cut": "cut", "closed": "closed"}


def complete(arguments: argparse.Namespace) -> Tally:
    """Raises `UnavailableError` if lines are left that another run may answer."""
    flags.memory(arguments)
    options = flags.options(arguments)
    with closing(InputFile(arguments.input, arguments.encoding)) as source:
        table = TableFile(arguments.target) if formats.is_table(arguments.target) else None
        records_name = table.records_name if table else arguments.target
        source.check_differs(arguments.target)
        source.check_differs(records_name)
        job = Job(arguments, options, source, makes_table=table is not None)
        with OutputFile(records_name) as target:
            if table:
                table.check(has_records=not target.is_new)
            name = default_model(arguments.backend) if arguments.model is None else arguments.model
            model = ChosenModel(name, arguments.revision, arguments.adapter, arguments.quantize)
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
    _model: ChosenModel

    def run(self) -> Tally:
        """A file is read twice, so that a refusal comes before any work. A pipe is matched as it is answered."""
        earlier, left = self._survey()
        if left == 0:
            return earlier
        matcher = RecordMatcher(self._target)
        lines = self._unanswered(matcher)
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
            left = sum(
                matcher.claim(line) is None for line in watched(self._job.lines(), "Reading", self._job.table.unit)
            )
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
        arguments = self._arguments
        others = self._model.others(matcher.origins)
        # Nothing is deleted for a name that is misspelt, and nothing is refused for a download that was cut short.
        if others and (arguments.prune or any(map(self._model.may_be, others))):
            found = find(
                arguments.model, arguments.revision, flags.memory(arguments), arguments.backend, arguments.quantize
            )
            if not self._model.has_its_adapter():
                raise ArgumentError(f"the adapter {arguments.adapter!r} is not a folder that holds an mlx-lm adapter")
            others = self._model.others(matcher.origins, found.folder)
        if others and not arguments.prune:
            raise self._mixing(matcher, others)
        return others

    def _mixing(self, matcher: RecordMatcher, others: set[Origin]) -> ArgumentError:
        other = min(others, key=str)
        if not self._model.is_named_as(other):
            problem = f"{other}, but these flags name {self._model}; give the flags that it was written with"
        elif other.revision:
            problem = f"{other}, and the files have changed since; give --revision {other.revision} if the hub's have"
        else:
            problem = f"{other}, and the files there have changed since; put them back"
        return ArgumentError(
            f"{self._target.name} has {matcher.origins[other]:,} answer(s) from another model, {problem}, "
            "or name another output file, or add --prune to delete them"
        )

    def _unanswered(self, matcher: RecordMatcher) -> Iterator[Line]:
        return (line for line in self._job.lines() if matcher.claim(line) is None)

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
        found = flags.find_model(self._arguments)
        origin = self._model.origin(found["model"])
        # Finding the model may have brought a later commit from the hub.
        if others := {each for each in matcher.origins if each.fingerprint not in (None, origin.fingerprint)}:
            raise self._mixing(matcher, others)
        async with Runtime.open(**found) as runtime:
            if shape := self._job.shape:
                # Some faults of a grammar show only with a tokenizer, and they would fail every line.
                try:
                    async with runtime.stream(".", output=shape.output, raw=True, max_tokens=1):
                        pass
                except ConstraintError as error:
                    raise flags.in_its_file(error, self._arguments) from None
            await self._answer_all(runtime, origin, lines, progress)

    async def _answer_all(
        self, runtime: Runtime, origin: Origin, lines: Iterator[Line], progress: ProgressReport
    ) -> None:
        """Saves each outcome as it comes. A line that the runtime could not serve is left for the next run."""
        service = cache(lambda: Service(runtime, Settings.model_construct(), origin.model))
        runner = BulkRunner[_Outcome](runtime._host)
        unserved, in_a_row = None, 0
        progress.start()
        async with aclosing(runner.run(_items(lines, runtime, service))) as outcomes:
            async for line, outcome in outcomes:
                if isinstance(outcome, UnavailableError | OverloadedError):
                    unserved, in_a_row = outcome, in_a_row + 1
                    if in_a_row > runner.read_ahead:  # The runtime seems unable to serve any line.
                        raise UnavailableError(str(outcome))
                    continue
                in_a_row = in_a_row if isinstance(line, InvalidLine) else 0
                if isinstance(outcome, MaskloopError):
                    self._save_error(line, outcome, progress)
                else:
                    self._save(line, outcome, origin, progress)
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


async def _items(lines: Iterator[Line], runtime: Runtime, service: Callable[[], Service]) -> AsyncIterator[_Item]:
    """Lines are read on a thread, so that a pipe which waits doesn't hold back finished answers."""

    async def answer(line: Line) -> _Outcome:
        try:
            if isinstance(line, PromptLine):
                return line, ([await runtime.generate(line.prompt, output=line.output, **line.options)], None)
            return line, line.error if isinstance(line, InvalidLine) else await line.answer(service())
        except MaskloopError as error:
            return line, error

    with closing(SerialThread("lines")) as thread:
        while line := await run_on(thread, lambda: next(lines, None)):
            yield BulkItem(partial(answer, line), line.count, line.nbytes, needs_seat="timeout" in line.options)
