"""BatchStepActor: take messages, schedule, step, deliver. It waits on its inbox, and on nothing else."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import anyio
from anyio.abc import TaskGroup

from maskloop.actors.mailbox import Mailbox
from maskloop.actors.messages import Corrected, Join, Release, Resume, StepDone, ToBatch, ToRequest, ToSizing
from maskloop.actors.scheduler import Demand, schedule
from maskloop.actors.tenancy import Forecast, Tenant, grant, shrink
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
from maskloop.sizing.cost import Budget, Cost


@dataclass
class Row:
    """What scheduling needs to know of a row. The engine holds the rest."""

    prompt: tuple[int, ...]
    max_tokens: int
    reply: Mailbox[ToRequest]
    streamed: bool
    unfed: int
    awaits_grammar: bool
    answered: int = 0
    paused: bool = False
    resident: bool = False
    """It has room in memory. Only then may it run."""
    cache_bytes: int = 0
    last_report: Progress | None = None
    twin: RequestId | None = None
    """An older row with the same prompt. This one waits to copy its cache."""

    @property
    def decoding(self) -> bool:
        """Not while it recomputes a cache that was evicted."""
        return self.answered > 0 and self.unfed <= 1

    @property
    def tokens(self) -> int:
        return len(self.prompt) + self.answered

    @property
    def cached(self) -> int:
        return self.tokens - self.unfed

    @property
    def leads(self) -> bool:
        return self.twin is None and self.resident and not self.paused

    def tenant(self, cost: Cost) -> Tenant:
        most, excess = len(self.prompt) + self.max_tokens, max(self.cache_bytes - cost.held(self.cached), 0)
        return Tenant(self.tokens, most, self.cached, excess, self.resident, idle=self.paused or self.awaits_grammar)


class BatchStepActor:
    def __init__(self, engine: Engine, budget: Budget, prefill_tokens: int, sizing: Mailbox[ToSizing]) -> None:
        self.inbox = Mailbox[ToBatch]()
        self.budget = budget
        self.steps = 0
        self.evictions = 0
        self._sizing = sizing
        self._engine = engine
        self._prefill_tokens = prefill_tokens
        self._rows: dict[RequestId, Row] = {}
        self._changes: list[Change] = []
        self._stepping = False
        self._forecast = Forecast({}, 0)

    @property
    def rows(self) -> int:
        return len(self._rows)

    @property
    def cache_bytes(self) -> int:
        return sum(row.cache_bytes for row in self._rows.values())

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
                self._rows[request] = Row(spec.prompt, spec.max_tokens, reply, streamed, len(spec.prompt), pending)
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
                self._learn([report for report in reports if isinstance(report, Progress)])
                self._deliver(reports)

    def _start_step(self, tasks: TaskGroup) -> None:
        tenants = self._tenants()
        granted = grant(tenants, self.budget)
        self._house(granted)
        if self._share_prompts([id_ for id_ in granted if not tenants[id_].resident and not self._rows[id_].answered]):
            tenants = self._tenants()
        feeds = shrink(schedule(self._demands(), self._prefill_tokens), tenants, granted, self.budget)
        if feeds or self._changes:
            changes, self._changes, self._stepping = self._changes, [], True
            self._forecast = Forecast.of(feeds, tenants, self.budget.cost)
            tasks.start_soon(self._step, changes, feeds, name="maskloop step")

    def _tenants(self) -> dict[RequestId, Tenant]:
        return {id_: row.tenant(self.budget.cost) for id_, row in self._rows.items() if row.resident or not row.paused}

    def _house(self, granted: Container[RequestId]) -> None:
        """A row that loses its room computes its tokens again later. If it was idle, it goes to the back as well, or a
        reader who stops and starts would keep evicting others."""
        for id_, row in list(self._rows.items()):
            row.resident = id_ in granted
            if row.resident:
                continue
            if row.cached:
                self._changes.append(Pause(id_, evict=True))
                self.evictions += 1
            row.unfed, row.cache_bytes, row.twin = row.tokens, 0, None
            if row.paused or row.awaits_grammar:
                self._rows[id_] = self._rows.pop(id_)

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

    def _learn(self, reports: Sequence[Progress]) -> None:
        if (cost := self._forecast.corrected(self.budget.cost, reports)) != self.budget.cost:
            self.budget = replace(self.budget, cost=cost)
            self._sizing.send(Corrected(self.budget))
            logger().info("memory use passed its estimate", cache_scale=cost.cache_scale, work_scale=cost.work_scale)

    def _leader(self, prompt: tuple[int, ...]) -> RequestId | None:
        return next((id_ for id_, row in self._rows.items() if row.leads and row.prompt == prompt), None)

    def _most_held(self, row: Row) -> int:
        return self.budget.cost.held(row.tokens, self._prefill_tokens)

    def _share_prompts(self, starting: Container[RequestId]) -> bool:
        """Returns whether any row took over another's cache."""
        before = len(self._changes)
        for id_, row in self._rows.items():
            if row.twin is not None and (row.twin not in self._rows or not self._rows[row.twin].leads):
                row.twin = self._leader(row.prompt)
            elif id_ in starting and (leader := self._leader(row.prompt)) != id_:
                row.twin = leader
            if row.twin is not None and (leader_row := self._rows[row.twin]).cached >= len(row.prompt) - 1:
                self._changes.append(Adopt(id_, row.twin))
                row.twin, row.unfed, row.cache_bytes = None, 1, min(leader_row.cache_bytes, self._most_held(row))
        return len(self._changes) > before

    def _demands(self) -> list[Demand]:
        """A leader stops one token short, where any kind of cache can be copied as it is."""
        leaders = {row.twin for row in self._rows.values()}
        needed = {row.twin or id_ for id_, row in self._rows.items() if not row.awaits_grammar}
        return [
            Demand(
                id_,
                row.unfed - (id_ in leaders),
                prompt=0 if row.decoding else row.tokens,
                speculative=id_ not in needed,
                watched=row.streamed and row.decoding,
            )
            for id_, row in self._rows.items()
            if row.leads and (row.unfed or not row.awaits_grammar)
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
                row.cache_bytes = report.cache_bytes

    def _drop(self, request: RequestId) -> None:
        if self._rows.pop(request, None) is not None:
            self._changes.append(Close(request))
