"""BatchStepActor: take messages, schedule, step, deliver. It waits on its inbox, and on nothing else."""

from collections.abc import Container, Sequence
from dataclasses import replace

import anyio
from anyio.abc import TaskGroup

from maskloop import limits
from maskloop.actors.mailbox import Mailbox
from maskloop.actors.messages import Corrected, Join, Release, Resized, Resume, StepDone, ToBatch, ToSizing
from maskloop.actors.policy.memory import Forecast, Tenant, allow_branches, allow_drafts, grant, shrink, unused
from maskloop.actors.policy.scheduler import Demand, longest_draft, schedule
from maskloop.actors.policy.sharing import Sharing
from maskloop.actors.row import Row
from maskloop.engine.protocol import (
    Attach,
    Change,
    Close,
    Engine,
    Fault,
    Feed,
    Forget,
    Open,
    Pause,
    Progress,
    RequestId,
)
from maskloop.errors import step_fault
from maskloop.log import logger
from maskloop.sizing.cost import Budget


class BatchStepActor:
    def __init__(
        self, engine: Engine, budget: Budget, prefill_tokens: int, sizing: Mailbox[ToSizing], *, drafts: bool
    ) -> None:
        self.inbox = Mailbox[ToBatch]()
        self.budget = budget
        self.steps = 0
        self.evictions = 0
        self._sizing = sizing
        self._engine = engine
        self._prefill_tokens = prefill_tokens
        self._rows: dict[RequestId, Row] = {}
        self._leaving: dict[RequestId, Row] = {}
        self._sharing = Sharing(self._rows, prefill_tokens)
        self._drafts = drafts
        self._changes: list[Change] = []
        self._stepping = False
        self._forecast = Forecast({}, 0)

    @property
    def rows(self) -> int:
        return len(self._rows)

    @property
    def cache_bytes(self) -> int:
        return sum(row.cache_bytes for row in self._rows.values())

    @property
    def prefix_bytes(self) -> int:
        return self._sharing.prefixes.nbytes

    @property
    def held_bytes(self) -> int:
        """All that it has of the budget now."""
        return self.cache_bytes + self.prefix_bytes + self._forecast.work * self._stepping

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
            case Join(request, spec):
                self._rows[request] = Row.of(message)
                self._changes.append(Open(request, spec))
            case Attach(request) if request in self._rows:
                self._rows[request].awaits_grammar = False
                self._changes.append(message)
            case Pause(request) if request in self._rows:
                self._rows[request].paused, self._rows[request].leader = True, None
                self._changes.append(message)
            case Resume(request) if request in self._rows:
                self._rows[request].paused = False
            case Resized(taken):
                self.budget = replace(self.budget, taken=taken)
            case Release(request):
                self._drop(request)
            case StepDone(reports):
                self._stepping = False
                self._learn([report for report in reports if isinstance(report, Progress)])
                self._deliver(reports)

    def _start_step(self, tasks: TaskGroup) -> None:
        self._see_off()
        tenants = self._tenants()
        granted = grant(tenants, self.budget)
        self._house(granted)
        starting = [id_ for id_ in granted if not tenants[id_].resident]
        self._changes += self._sharing.pass_forks(self.budget)
        self._changes += self._sharing.make_room(unused([], tenants, granted, self.budget), self.budget, starting)
        self._changes += self._sharing.start(starting, self.budget)
        if self._changes:
            tenants = self._tenants()
        demands = self._demands()
        feeds = shrink(schedule(demands, self._prefill_tokens), tenants, granted, self.budget)
        self._changes += self._sharing.make_room(room := unused(feeds, tenants, granted, self.budget), self.budget)
        branches = max(self._prefill_tokens // limits.BRANCH_TOKENS, limits.BRANCHES)
        feeds, room = allow_branches(feeds, tenants, self.budget.cost, room - self.prefix_bytes, branches)
        if self._drafts:
            most = longest_draft(demands, self._prefill_tokens)
            feeds = allow_drafts(feeds, tenants, self.budget.cost, room, most)
        if feeds or self._changes:
            changes, self._changes, self._stepping = self._changes, [], True
            self._forecast = Forecast.of(feeds, tenants, self.budget.cost)
            tasks.start_soon(self._step, changes, feeds, name="maskloop step")

    def _see_off(self) -> None:
        """Between steps, when it is known what each row's cache holds."""
        for id_, row in self._leaving.items():
            self._changes += [*self._sharing.keep(id_, row), Close(id_)]
        self._leaving.clear()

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
            row.lose_cache()
            if row.paused or row.awaits_grammar:
                self._rows[id_] = self._rows.pop(id_)

    async def _step(self, changes: list[Change], feeds: list[Feed]) -> None:
        """If the engine raises, nothing is known of the rows that it was given, so they all end, and
        the prefixes are forgotten."""
        try:
            reports = await self._engine.step(changes, feeds)
        except Exception as error:
            rows = sorted({feed.row for feed in feeds} | {c.row for c in changes if not isinstance(c, Forget)})
            reports = [Fault(row, step_fault(error)) for row in rows]
            if feeds:
                self._changes += [change for change in changes if isinstance(change, Close | Forget)]
            self._changes += self._sharing.make_room(-1, self.budget)
        if failed := [report for report in reports if isinstance(report, Fault) and report.error.__cause__]:
            cause = type(failed[0].error.__cause__).__name__
            logger().error("the model's step failed", requests=[fault.row for fault in failed], error=cause)
        self.steps = max([self.steps, *(report.passes for report in reports if isinstance(report, Progress))])
        self.inbox.send(StepDone(reports))

    def _learn(self, reports: Sequence[Progress]) -> None:
        if (cost := self._forecast.corrected(self.budget.cost, reports)) != self.budget.cost:
            self.budget = replace(self.budget, cost=cost)
            self._sizing.send(Corrected(cost))
            logger().info("memory use passed its estimate", cache_scale=cost.cache_scale, work_scale=cost.work_scale)

    def _demands(self) -> list[Demand]:
        needed = {row.leader[0] if row.leader else id_ for id_, row in self._rows.items() if not row.awaits_grammar}
        return [
            Demand(
                id_,
                row.wanted,
                prompt=0 if row.decoding else row.tokens,
                speculative=id_ not in needed,
                watched=row.streamed and row.decoding,
            )
            for id_, row in self._rows.items()
            if row.leads and (row.unfed or not row.awaits_grammar)
        ]

    def _deliver(self, reports: Sequence[Progress | Fault]) -> None:
        for report in reports:
            if (row := self._rows.get(report.row) or self._leaving.get(report.row)) is None:
                continue
            if report.row in self._rows and report != row.last_report:
                row.reply.send(report)
            if isinstance(report, Fault):
                row.lose_cache()
            else:
                row.advance(report)
            if isinstance(report, Fault) or report.finish:
                self._drop(report.row)

    def _drop(self, request: RequestId) -> None:
        if row := self._rows.pop(request, None):
            self._leaving[request] = row
