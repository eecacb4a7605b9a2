"""CompileActor: one compile at a time, shared between equal constraints, behind a cache bounded in bytes.

Nobody can tell beforehand how long a compile will take. So each starts in the quickest tier, and moves to a slower one
as it spends CPU time. The slot mostly serves the quickest tier that has work, and a slower compile is suspended
meanwhile. Only one compile in each tier keeps a worker: any other starts again when its turn comes.

All the models share the slot and the cache. A message comes with its model's compiler, of which each vocabulary has
one.
"""

import bisect
import math
import sys
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import anyio
from anyio.abc import TaskGroup
from cachetools import LRUCache

from maskloop import limits
from maskloop.actors import messages
from maskloop.actors.messages import GrammarPhase, Mailbox, ToCompile, ToRequest
from maskloop.actors.policy.fairness import Shares
from maskloop.engine.protocol import Fault, RequestId
from maskloop.errors import ConstraintError, MaskloopError, OverloadedError, UnavailableError
from maskloop.grammar.protocol import Grammar, GrammarSpec
from maskloop.log import logger


class Compilation(Protocol):
    @property
    def spent(self) -> float:
        """The seconds that the compile has taken so far, mostly in CPU time."""

    async def run(self) -> Grammar | None:
        """Compiles for a moment, and gives None if there is more to do. Raises `ConstraintError` for a fault of the
        constraint's own, such as passing `limits.COMPILE_SECONDS`."""

    def suspend(self) -> None:
        """Stops using the CPU until the next `run`."""

    def close(self) -> None:
        """Stops the work, if it has not ended."""


class CompileService(Protocol):
    def start(self, spec: GrammarSpec) -> Compilation: ...


_Key = tuple[CompileService, GrammarSpec]


class _Refused(NamedTuple):
    """Why a constraint has no grammar. The cache repeats this refusal up to the time `until`."""

    message: str
    until: float
    nbytes: int


@dataclass(eq=False)
class _Wanted:
    compiler: CompileService
    spec: GrammarSpec
    caller: tuple[str, ...]
    waiters: dict[RequestId, Mailbox[ToRequest]] = field(default_factory=dict)
    tier: int = 0
    work: Compilation | None = None
    began: float | None = None

    @property
    def key(self) -> _Key:
        return self.compiler, self.spec


class _CompileSlot(NamedTuple):
    entry: _Wanted
    grace: anyio.CancelScope
    """This scope has a deadline only while nobody waits for the compile."""


class CompileActor:
    def __init__(self, cache_bytes: int) -> None:
        self.inbox = Mailbox[tuple[CompileService, ToCompile]]()
        self.cache = LRUCache[_Key, Grammar | _Refused](cache_bytes, getsizeof=lambda known: known.nbytes)
        self._entry_of: dict[RequestId, _Wanted] = {}
        self._queue: dict[_Key, _Wanted] = {}
        """The compiles that somebody waits for, in order of arrival."""
        self._slot: _CompileSlot | None = None
        self._served: dict[int, float] = {}
        """When each tier that has work last had the slot."""

    @property
    def wanted(self) -> int:
        return len(self._queue)

    async def run(self) -> None:
        with self.inbox:
            try:
                async with anyio.create_task_group() as tasks:
                    while True:
                        for compiler, message in await self.inbox.receive_all():
                            self._take(compiler, message)
                        self._tend_slot(tasks)
            finally:
                for entry in [*self._queue.values(), *([self._slot.entry] if self._slot else [])]:
                    _stop(entry)

    def _take(self, compiler: CompileService, message: ToCompile) -> None:
        match message:
            case messages.WantGrammar():
                self._ask(compiler, message)
            case messages.Release(request):
                self._release(request)
            case messages.SlotDone(outcome):
                assert self._slot is not None
                entry, self._slot = self._slot.entry, None
                self._set_aside(entry) if outcome is None else self._answer(entry, outcome)

    def _ask(self, compiler: CompileService, ask: messages.WantGrammar) -> None:
        known = self.cache.get(key := (compiler, ask.spec))
        running = self._slot.entry if self._slot and self._slot.entry.key == key else None
        entry = self._queue.get(key, running)
        if isinstance(known, _Refused) and anyio.current_time() < known.until:
            ask.reply.send(Fault(ask.request, ConstraintError(known.message)))
        elif known is not None and not isinstance(known, _Refused):
            ask.reply.send(messages.Compiled(known))
        elif entry or self.wanted < limits.COMPILE_QUEUE or ask.patient:
            entry = self._entry_of[ask.request] = self._queue[key] = entry or _Wanted(compiler, ask.spec, ask.caller)
            entry.waiters[ask.request] = ask.reply
            ask.reply.send(GrammarPhase.QUEUE if entry.began is None else GrammarPhase.COMPILE)
        else:
            full = f"the runtime holds its limit of {limits.COMPILE_QUEUE:,} constraints waiting to compile; try later"
            ask.reply.send(Fault(ask.request, OverloadedError(full)))

    def _release(self, request: RequestId) -> None:
        if entry := self._entry_of.pop(request, None):
            del entry.waiters[request]
            if not entry.waiters:
                del self._queue[entry.key]
                if not (self._slot and self._slot.entry is entry):
                    _end(entry, "abandoned")

    def _set_aside(self, entry: _Wanted) -> None:
        """Suspends a compile that has left the slot unfinished. Only the first of its tier keeps a worker."""
        if not entry.waiters:
            _end(entry, "abandoned")
        elif entry.work:
            entry.work.suspend()
            for behind in self._in_order(entry.tier)[1:]:
                _stop(behind)

    def _answer(self, entry: _Wanted, outcome: Grammar | Exception) -> None:
        """Tells the waiters how a compile ended. Of failures, only those that are the constraint's fault are cached."""
        _end(entry, "refused" if isinstance(outcome, Exception) else "compiled")
        if isinstance(outcome, ConstraintError):
            nbytes = sys.getsizeof(entry.spec.text) + sys.getsizeof(str(outcome)) + limits.REFUSAL_BYTES
            self.cache[entry.key] = _Refused(str(outcome), anyio.current_time() + limits.REFUSAL_SECONDS, nbytes)
        elif not isinstance(outcome, Exception) and outcome.nbytes <= self.cache.maxsize:
            self.cache[entry.key] = outcome
        self._queue.pop(entry.key, None)
        for request, reply in entry.waiters.items():
            del self._entry_of[request]
            reply.send(Fault(request, _copy(outcome)) if isinstance(outcome, Exception) else messages.Compiled(outcome))

    def _next(self) -> _Wanted | None:
        now = anyio.current_time()
        self._served = {entry.tier: self._served.get(entry.tier, now) for entry in self._queue.values()}
        overdue = [tier for tier, served in self._served.items() if tier and now > served + limits.COMPILE_WAIT_SECONDS]
        return self._in_order(min(overdue or self._served))[0] if self._queue else None

    def _in_order(self, tier: int) -> list[_Wanted]:
        """Callers with few in the tier come first, then the compile that has got furthest, then short texts."""
        entries = [entry for entry in self._queue.values() if entry.tier == tier]
        shares = Shares(entry.caller for entry in entries)

        def order(entry: _Wanted) -> tuple[tuple[int, ...], float, int]:
            size = bisect.bisect(limits.COMPILE_SIZES, len(entry.spec.text))
            return shares.held(entry.caller), -entry.work.spent if entry.work else math.inf, size

        return sorted(entries, key=order)

    def _tend_slot(self, tasks: TaskGroup) -> None:
        if self._slot is None and (entry := self._next()):
            self._slot = _CompileSlot(entry, anyio.CancelScope())
            tasks.start_soon(self._compile, self._slot, name="maskloop compile")
            if entry.began is None:
                entry.began = anyio.current_time()
                for reply in entry.waiters.values():
                    reply.send(GrammarPhase.COMPILE)
        elif self._slot is not None and self._slot.entry.waiters:
            self._slot.grace.deadline = math.inf
        elif self._slot is not None and self._slot.grace.deadline == math.inf:
            self._slot.grace.deadline = anyio.current_time() + limits.COMPILE_GRACE_SECONDS

    async def _compile(self, slot: _CompileSlot) -> None:
        entry = slot.entry
        outcome: Grammar | Exception | None = None
        try:
            with slot.grace:
                work = entry.work = entry.work or entry.compiler.start(entry.spec)
                while (outcome := await work.run()) is None:
                    self._served[entry.tier] = anyio.current_time()
                    entry.tier = max(entry.tier, bisect.bisect(limits.COMPILE_TIERS, work.spent))
                    if entry.tier and self._next() not in (entry, None):
                        break
            if slot.grace.cancelled_caught:
                _stop(entry)
        except Exception as error:
            outcome = error
        self.inbox.send((entry.compiler, messages.SlotDone(outcome)))


def _stop(entry: _Wanted) -> None:
    if entry.work:
        entry.work.close()
        entry.work = None


def _end(entry: _Wanted, outcome: str) -> None:
    _stop(entry)
    if entry.began is not None:
        total_ms = round((anyio.current_time() - entry.began) * 1e3, 1)
        spec = entry.spec
        logger().debug("compile ended", outcome=outcome, kind=spec.kind, characters=len(spec.text), total_ms=total_ms)


def _copy(error: Exception) -> MaskloopError:
    """Each caller gets an error of its own, since raising one changes it."""
    if isinstance(error, MaskloopError):
        return type(error)(*error.args)
    copy = UnavailableError(f"the compiler failed: {type(error).__name__}: {error}")
    copy.__cause__ = error
    return copy
