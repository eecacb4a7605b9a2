"""BatchStepActor: take messages, schedule, step, deliver. It waits on its inbox, and on nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass

import anyio
from anyio.abc import TaskGroup

from maskloop.actors.mailbox import Mailbox
from maskloop.actors.messages import Join, Release, Resume, StepDone, ToBatch, ToRequest
from maskloop.actors.scheduler import Demand, schedule
from maskloop.errors import step_fault
from maskloop.log import logger
from maskloop.protocols import (
    Adopt,
    Attach,
    Change,
    Close,
    Engine,
    Fault,
    Feed,
    GrammarPending,
    Open,
    Pause,
    Progress,
    RequestId,
)


@dataclass
class Row:
    """What scheduling needs to know of a row. The engine holds the rest."""

    prompt: tuple[int, ...]
    reply: Mailbox[ToRequest]
    streamed: bool
    unfed: int
    awaits_grammar: bool
    answered: int = 0
    paused: bool = False
    last_report: Progress | None = None
    twin: RequestId | None = None
    """An older row with the same prompt. This one waits to copy its cache."""

    @property
    def decoding(self) -> bool:
        """Not while it recomputes a cache that was evicted."""
        return self.answered > 0 and self.unfed <= 1


class BatchStepActor:
    def __init__(self, engine: Engine, prefill_tokens: int) -> None:
        self.inbox = Mailbox[ToBatch]()
        self.steps = 0
        self._engine = engine
        self._prefill_tokens = prefill_tokens
        self._rows: dict[RequestId, Row] = {}
        self._changes: list[Change] = []
        self._stepping = False

    @property
    def rows(self) -> int:
        return len(self._rows)

    async def run(self) -> None:
        with self.inbox:
            async with anyio.create_task_group() as tasks:
                while True:
                    for message in [await self.inbox.receive(), *self.inbox.drain()]:
                        self._take(message)
                    if not self._stepping:
                        self._start_step(tasks)

    def _take(self, message: ToBatch) -> None:
        match message:
            case Join(request, spec, reply, streamed):
                pending = isinstance(spec.guide, GrammarPending)
                twin = self._leader(spec.prompt)
                self._rows[request] = Row(spec.prompt, reply, streamed, len(spec.prompt), pending, twin=twin)
                self._changes.append(Open(request, spec))
            case Attach(request) if request in self._rows:
                self._rows[request].awaits_grammar = False
                self._changes.append(message)
            case Pause(request) if request in self._rows:
                self._rows[request].paused, self._rows[request].twin = True, None
                self._changes.append(message)
            case Resume(request) if request in self._rows:
                self._rows[request].paused = False
            case Release(request):
                self._drop(request)
            case StepDone(reports):
                self._stepping = False
                self._deliver(reports)

    def _start_step(self, tasks: TaskGroup) -> None:
        self._share_prompts()
        feeds = schedule(self._demands(), self._prefill_tokens)
        if feeds or self._changes:
            changes, self._changes, self._stepping = self._changes, [], True
            tasks.start_soon(self._step, changes, feeds, name="maskloop step")

    async def _step(self, changes: list[Change], feeds: list[Feed]) -> None:
        """If the engine raises, nothing is known of the rows that it was given, so they all end."""
        try:
            reports = await self._engine.step(changes, feeds)
        except Exception as error:
            rows = sorted({feed.row for feed in feeds} | {change.row for change in changes})
            reports = [Fault(row, step_fault(error)) for row in rows]
            self._changes += [change for change in changes if isinstance(change, Close) and feeds]
        if failed := [report for report in reports if isinstance(report, Fault) and report.error.__cause__]:
            cause = type(failed[0].error.__cause__).__name__
            logger().error("the model's step failed", requests=[fault.row for fault in failed], error=cause)
        self.steps += bool(feeds)
        self.inbox.send(StepDone(reports))

    def _leader(self, prompt: tuple[int, ...]) -> RequestId | None:
        leaders = ((id_, row) for id_, row in self._rows.items() if row.twin is None and not row.paused)
        return next((id_ for id_, row in leaders if row.prompt == prompt), None)

    def _share_prompts(self) -> None:
        for id_, row in self._rows.items():
            if row.twin is not None and (row.twin not in self._rows or self._rows[row.twin].paused):
                row.twin = self._leader(row.prompt)
            if row.twin is not None and (self._rows[row.twin].unfed <= 1 or self._rows[row.twin].answered):
                self._changes.append(Adopt(id_, row.twin))
                row.twin, row.unfed = None, 1

    def _demands(self) -> list[Demand]:
        """A leader stops one token short, where any kind of cache can be copied as it is."""
        leaders = {row.twin for row in self._rows.values()}
        needed = {row.twin or id_ for id_, row in self._rows.items() if not row.awaits_grammar}
        return [
            Demand(
                id_,
                row.unfed - (id_ in leaders),
                prompt=0 if row.decoding else len(row.prompt) + row.answered,
                speculative=id_ not in needed,
                watched=row.streamed and row.decoding,
            )
            for id_, row in self._rows.items()
            if row.twin is None and not row.paused and (row.unfed or not row.awaits_grammar)
        ]

    def _deliver(self, reports: Sequence[Progress | Fault]) -> None:
        for report in reports:
            if (row := self._rows.get(report.row)) is None:
                continue  # It left during the step.
            if report != row.last_report:
                row.reply.send(report)
            if isinstance(report, Fault) or report.finish:
                self._drop(report.row)
            else:
                row.unfed, row.answered, row.last_report = report.unfed, report.completion_tokens, report

    def _drop(self, request: RequestId) -> None:
        if self._rows.pop(request, None) is not None:
            self._changes.append(Close(request))
