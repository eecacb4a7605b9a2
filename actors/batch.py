"""BatchStepActor: take messages, schedule, step, deliver. It waits on the engine, and on nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass

from maskloop.actors.mailbox import Mailbox
from maskloop.actors.messages import Join, Release, ToBatch, ToRequest
from maskloop.actors.scheduler import Demand, schedule
from maskloop.protocols import (
    Adopt,
    Attach,
    Change,
    Close,
    Engine,
    Fault,
    GrammarPending,
    Open,
    Progress,
    RequestId,
)


@dataclass
class Row:
    """What scheduling needs to know of a row. The engine holds the rest."""

    prompt: tuple[int, ...]
    reply: Mailbox[ToRequest]
    unfed: int
    awaits_grammar: bool
    answered: int = 0
    twin: RequestId | None = None
    """An older row with the same prompt. This one waits to copy its cache."""


class BatchStepActor:
    def __init__(self, engine: Engine, prefill_tokens: int) -> None:
        self.inbox = Mailbox[ToBatch]()
        self.steps = 0
        self._engine = engine
        self._prefill_tokens = prefill_tokens
        self._rows: dict[RequestId, Row] = {}
        self._changes: list[Change] = []

    @property
    def rows(self) -> int:
        return len(self._rows)

    async def run(self) -> None:
        with self.inbox:
            while True:
                for message in self.inbox.drain():
                    self._take(message)
                self._share_prompts()
                feeds = schedule(self._demands(), self._prefill_tokens)
                if not feeds and not self._changes:
                    self._take(await self.inbox.receive())
                    continue
                changes, self._changes = self._changes, []
                self._deliver(await self._engine.step(changes, feeds))
                self.steps += bool(feeds)

    def _take(self, message: ToBatch) -> None:
        match message:
            case Join(request, spec, reply):
                pending = isinstance(spec.guide, GrammarPending)
                twin = self._leader(spec.prompt)
                self._rows[request] = Row(spec.prompt, reply, len(spec.prompt), pending, twin=twin)
                self._changes.append(Open(request, spec))
            case Attach(request) if request in self._rows:
                self._rows[request].awaits_grammar = False
                self._changes.append(message)
            case Release(request):
                self._drop(request)

    def _leader(self, prompt: tuple[int, ...]) -> RequestId | None:
        return next((id_ for id_, row in self._rows.items() if row.twin is None and row.prompt == prompt), None)

    def _share_prompts(self) -> None:
        for id_, row in self._rows.items():
            if row.twin is not None and row.twin not in self._rows:
                row.twin = self._leader(row.prompt)
            if row.twin is not None and (self._rows[row.twin].unfed <= 1 or self._rows[row.twin].answered):
                self._changes.append(Adopt(id_, row.twin))
                row.twin, row.unfed = None, 1

    def _demands(self) -> list[Demand]:
        """A leader stops one token short, where any kind of cache can be copied as it is."""
        leaders = {row.twin for row in self._rows.values()}
        return [
            Demand(id_, row.unfed - (id_ in leaders))
            for id_, row in self._rows.items()
            if row.twin is None and (row.unfed or not row.awaits_grammar)
        ]

    def _deliver(self, reports: Sequence[Progress | Fault]) -> None:
        for report in reports:
            row = self._rows[report.row]
            if isinstance(report, Fault) or report.finish:
                self._drop(report.row)
                row.reply.send(report)
                continue
            if report.completion_tokens > row.answered:
                row.reply.send(report)
            row.unfed, row.answered = report.unfed, report.completion_tokens

    def _drop(self, request: RequestId) -> None:
        if self._rows.pop(request, None) is not None:
            self._changes.append(Close(request))
