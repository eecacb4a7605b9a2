"""BatchStepActor: take messages, schedule, step, deliver. It waits on its inbox, and on nothing else.

While rows only decode there is nothing to decide, so the actor lets the engine take a run of steps. Any message that
could change the next step ends the run, so a cancel, a join or a pause waits for one step at most.

Each loaded model has one of these actors, which lasts until the model's `Unload`.
"""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace

import anyio
from anyio.abc import TaskGroup

from maskloop import limits
from maskloop.actors import messages
from maskloop.actors.messages import Mailbox, Sender, ToBatch, ToRequest, ToSizing
from maskloop.actors.policy.memory import Forecast, allow_branches, allow_drafts, grant, shrink
from maskloop.actors.policy.scheduler import BatchRow, Computing, demands_of, longest_draft, only_decodes, schedule
from maskloop.actors.policy.sharing import Sharing
from maskloop.engine import protocol
from maskloop.engine.protocol import Change, Engine, Fault, Feed, Progress, RequestId, Run
from maskloop.errors import step_fault
from maskloop.log import logger
from maskloop.sizing.cost import Budget


@dataclass(frozen=True)
class RunnableModel:
    engine: Engine
    budget: Budget
    prefill_tokens: int
    seats: int
    """The most rows that run at once, beside the few whose masks are slow."""
    weights: int = 0
    keep_within: Callable[[Budget], None] = lambda _: None
    """Tells the backend its share of the budget, before the next step. It never waits."""


@dataclass
class _StepInProgress:
    changes: list[Change]
    feeds: list[Feed]
    forecast: Forecast
    run: Run | None
    least_budget: float
    """A new budget with less than this to share ends the run."""
    cut: int | None
    """The cut in the model's share that this step is the first to keep to."""
    surprises: list[Progress] = field(default_factory=list)
    """Reports from the middle of the run that passed the forecast."""

    def end_run(self) -> None:
        if self.run:
            self.run.ended = True


class BatchStepActor:
    def __init__(
        self, inbox: Mailbox[ToBatch], model: RunnableModel, sizing: Sender[ToSizing], *, drafts: bool
    ) -> None:
        self.inbox = inbox
        self.budget = model.budget
        self.steps = 0
        self.evictions = 0
        self.rows: dict[RequestId, BatchRow] = {}
        self._sizing = sizing
        self._engine = model.engine
        self._keep_within = model.keep_within
        self._prefill_tokens = model.prefill_tokens
        self._drafts = drafts
        self._replies: dict[RequestId, Mailbox[ToRequest]] = {}
        self._leaving: dict[RequestId, BatchRow] = {}
        """Rows that have ended. They are closed between steps, when it is known what their caches hold."""
        self._sharing = Sharing(self.rows, model.prefill_tokens)
        self._changes: list[Change] = []
        self._step: _StepInProgress | None = None
        self._cut: int | None = None
        self._unload: messages.Unload | None = None

    @property
    def cache_bytes(self) -> int:
        return sum(row.cache_bytes for row in self.rows.values())

    @property
    def prefix_bytes(self) -> int:
        return self._sharing.prefixes.nbytes

    @property
    def held_bytes(self) -> int:
        """All that the batch has of the budget. Caches grow unreported in a run, so there the forecast counts."""
        held = self._step.forecast.held if self._step and self._step.run else {}
        caches = sum(held.get(id_, row.cache_bytes) for id_, row in self.rows.items())
        return caches + self.prefix_bytes + (self._step.forecast.work if self._step else 0)

    async def run(self) -> messages.Unload:
        """Returns when the model is to be unloaded, and its last step has ended."""
        async with anyio.create_task_group() as tasks:
            while self._step or not self._unload:
                for message in await self.inbox.receive_all():
                    self._take(message)
                if not (self._step or self._unload):
                    self._start_step(tasks)
        assert self._unload is not None
        return self._unload

    def _take(self, message: ToBatch) -> None:
        """Ends the run of steps in progress, unless the message's case returns early."""
        step = self._step
        match message:
            case messages.Join(request, spec, reply):
                self.rows[request], self._replies[request] = BatchRow.of(spec), reply
                self._changes.append(protocol.Open(request, spec))
            case protocol.Attach(request) if row := self.rows.get(request):
                row.awaits_grammar = False
                self._changes.append(message)
            case protocol.Pause(request) if row := self.rows.get(request):
                row.paused, row.state = True, Computing() if row.has_room else row.state  # It follows no leader now.
                self._changes.append(message)
            case messages.Resume(request) if row := self.rows.get(request):
                row.paused = False
            case messages.Release(request) if request in self.rows:
                self._drop(request)
            case messages.Resized(taken):
                self.budget = replace(self.budget, taken=taken)
                if step and self.budget.shared >= step.least_budget:
                    return
            case messages.NewShare(budget, cut):
                self.budget, self._cut = replace(budget, cost=self.budget.cost), self._cut if cut is None else cut
                self._keep_within(budget)
            case messages.Unload():
                self._unload = message
            case messages.Streamed(reports) if step:
                self._deliver(reports)
                if step.forecast.corrected(self.budget.cost, reports) is self.budget.cost:
                    return
                step.surprises += reports
            case messages.StepDone(outcome) if step:
                self._finish_step(step, self._blame(step, outcome) if isinstance(outcome, Exception) else outcome)
            case _:  # The message is for a row that has gone.
                return
        if step:
            step.end_run()

    def _start_step(self, tasks: TaskGroup) -> None:
        rows, cost = self.rows, self.budget.cost
        granted = self._settle_rows()
        demands = demands_of(rows)
        feeds, free = shrink(schedule(demands, self._prefill_tokens), rows, granted, self.budget)
        self._changes += self._sharing.make_room(free, self.budget)
        branches = max(self._prefill_tokens // limits.BRANCH_TOKENS, limits.BRANCHES)
        feeds, free = allow_branches(feeds, rows, cost, free - self.prefix_bytes, branches)
        if self._drafts:
            feeds = allow_drafts(feeds, rows, cost, free, longest_draft(demands, self._prefill_tokens))
        if not (feeds or self._changes) and self._cut is None:  # Even an empty step has the backend give up padding.
            return
        # A run takes only memory that nothing else has, so it never costs a row or a prefix its place.
        others = self.prefix_bytes + sum(granted.values()) - sum(granted[feed.row] for feed in feeds)
        most = limits.RUN_TOKENS if self._cut is None and only_decodes(feeds, demands, rows) else 1
        forecast = Forecast.longest(feeds, rows, cost, self.budget.shared - others, most)
        run = Run(forecast.run, lambda news: self.inbox.send(messages.Streamed(news))) if forecast.run > 1 else None
        somebody_waits = not all(row.has_room or row.paused for row in rows.values())
        least_budget = math.inf if somebody_waits else others + forecast.nbytes
        self._step = _StepInProgress(self._changes, feeds, forecast, run, least_budget, self._cut)
        self._changes, self._cut = [], None
        tasks.start_soon(self._await_engine, self._step, name="maskloop step")

    def _settle_rows(self) -> dict[RequestId, int]:
        """Closes the rows that have left, and evicts and starts others. Returns the bytes that each row is granted."""
        for id_, row in self._leaving.items():
            self._changes += [*self._sharing.keep(id_, row), protocol.Close(id_)]
        self._leaving.clear()
        granted = grant(self.rows, self.budget)
        starting = [id_ for id_ in granted if not self.rows[id_].has_room]
        for id_ in starting:
            self.rows[id_].state = Computing()
        self._evict_all_but(granted)
        self._changes += self._sharing.pass_forks(self.budget)
        self._changes += self._sharing.make_room(self.budget.shared - sum(granted.values()), self.budget, starting)
        self._changes += self._sharing.start(starting, self.budget)
        return granted

    def _evict_all_but(self, granted: Container[RequestId]) -> None:
        """An evicted row computes its tokens again later. If it was idle, it goes to the back as well, or a reader
        who stops and starts would keep evicting others."""
        for id_, row in [pair for pair in self.rows.items() if pair[0] not in granted]:
            if row.has_room:
                self._changes.append(protocol.Pause(id_, evict=True))
                self.evictions += row.cached > 0
            row.lose_room()
            if row.idle:
                self.rows[id_] = self.rows.pop(id_)

    async def _await_engine(self, step: _StepInProgress) -> None:
        try:
            self.inbox.send(messages.StepDone(await self._engine.step(step.changes, step.feeds, step.run)))
        except Exception as error:
            self.inbox.send(messages.StepDone(error))
        finally:
            step.end_run()  # When the runtime closes, the engine's thread outlives this task.

    def _blame(self, step: _StepInProgress, error: Exception) -> list[Fault]:
        """The engine has raised, so nothing is known of the step's rows or of the prefixes. All are given up."""
        if step.feeds:
            self._changes += [change for change in step.changes if isinstance(change, protocol.Close | protocol.Forget)]
        self._changes += self._sharing.make_room(-1, self.budget)
        rows = {feed.row for feed in step.feeds} | {c.row for c in step.changes if not isinstance(c, protocol.Forget)}
        return [Fault(row, step_fault(error)) for row in sorted(rows)]

    def _finish_step(self, step: _StepInProgress, reports: Sequence[Progress | Fault]) -> None:
        self._step = None
        if step.cut is not None:
            self._sizing.send(messages.Shrank(step.cut))
        if failed := [report for report in reports if isinstance(report, Fault) and report.error.__cause__]:
            cause = type(failed[0].error.__cause__).__name__
            logger().error("the model's step failed", requests=[fault.row for fault in failed], error=cause)
        measured = step.surprises + [report for report in reports if isinstance(report, Progress)]
        if (cost := step.forecast.corrected(self.budget.cost, measured)) != self.budget.cost:
            self.budget = replace(self.budget, cost=cost)
            self._sizing.send(messages.Corrected(cost))
            logger().info("memory use passed its estimate", cache_scale=cost.cache_scale, work_scale=cost.work_scale)
        self._deliver(reports)

    def _deliver(self, reports: Sequence[Progress | Fault]) -> None:
        for report in reports:
            if (row := self.rows.get(report.row) or self._leaving.get(report.row)) is None:
                continue
            if report.row in self._replies and report != row.last_report:
                self._replies[report.row].send(report)
            if isinstance(report, Fault):
                row.lose_room()
            else:
                row.advance(report)
                self.steps = max(self.steps, report.passes)
            if report.row in self.rows and (isinstance(report, Fault) or report.finish):
                self._drop(report.row)

    def _drop(self, request: RequestId) -> None:
        self._leaving[request] = self.rows.pop(request)
        del self._replies[request]
