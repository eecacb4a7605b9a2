"""CompileActor: one compile at a time, shared between equal constraints, behind a cache bounded in bytes."""

import math
from dataclasses import dataclass

import anyio
from anyio.abc import TaskGroup

from maskloop import limits
from maskloop.actors.cache import GrammarCache, Refusal
from maskloop.actors.mailbox import Mailbox
from maskloop.actors.messages import Compile, Compiled, Compiling, Queued, Release, SlotDone, ToCompile, ToRequest
from maskloop.errors import ConstraintError, MaskloopError, OverloadedError, UnavailableError, compile_fault
from maskloop.log import logger
from maskloop.protocols import Compiler, Fault, Grammar, GrammarSpec, RequestId


@dataclass(frozen=True)
class _Slot:
    spec: GrammarSpec
    grace: anyio.CancelScope
    """It has a deadline only while nobody waits for the compile."""


class CompileActor:
    def __init__(self, compiler: Compiler, cache_bytes: int) -> None:
        self.inbox = Mailbox[ToCompile]()
        self.cache = GrammarCache(cache_bytes)
        self._compiler = compiler
        self._spec_of: dict[RequestId, GrammarSpec] = {}
        self._waiters: dict[GrammarSpec, dict[RequestId, Mailbox[ToRequest]]] = {}
        """The queue, in order."""
        self._slot: _Slot | None = None

    @property
    def wanted(self) -> int:
        """Compiles, queued or running, that a request waits for."""
        return len(self._waiters)

    async def run(self) -> None:
        with self.inbox:
            async with anyio.create_task_group() as tasks:
                while True:
                    for message in [await self.inbox.receive(), *self.inbox.drain()]:
                        match message:
                            case Compile():
                                self._ask(message)
                            case Release(request):
                                self._release(request)
                            case SlotDone(outcome):
                                self._answer(outcome)
                    self._tend_slot(tasks)

    def _ask(self, ask: Compile) -> None:
        known = self.cache.get(ask.spec, anyio.current_time())
        running = self._slot is not None and self._slot.spec == ask.spec
        if isinstance(known, Refusal):
            ask.reply.send(Fault(ask.request, ConstraintError(known.message)))
        elif known is not None:
            ask.reply.send(Compiled(known))
        elif self.wanted < limits.COMPILE_QUEUE or ask.spec in self._waiters or running or ask.patient:
            self._spec_of[ask.request] = ask.spec
            self._waiters.setdefault(ask.spec, {})[ask.request] = ask.reply
            ask.reply.send(Compiling() if running else Queued())
        else:
            full = f"the runtime holds its limit of {limits.COMPILE_QUEUE:,} constraints waiting to compile; try later"
            ask.reply.send(Fault(ask.request, OverloadedError(full)))

    def _release(self, request: RequestId) -> None:
        if (spec := self._spec_of.pop(request, None)) is not None:
            del self._waiters[spec][request]
            if not self._waiters[spec]:
                del self._waiters[spec]

    def _answer(self, outcome: Grammar | Exception | None) -> None:
        assert self._slot is not None
        spec, self._slot = self._slot.spec, None
        if outcome is None:
            return  # Whoever has asked since then is still in the queue.
        if isinstance(outcome, ConstraintError):
            self.cache.put(spec, Refusal(str(outcome), anyio.current_time() + limits.REFUSAL_SECONDS))
        elif not isinstance(outcome, Exception):
            self.cache.put(spec, outcome)
        for request, reply in self._waiters.pop(spec, {}).items():
            del self._spec_of[request]
            reply.send(Fault(request, _copy(outcome)) if isinstance(outcome, Exception) else Compiled(outcome))

    def _tend_slot(self, tasks: TaskGroup) -> None:
        if self._slot is None and self._waiters:
            self._slot = _Slot(next(iter(self._waiters)), anyio.CancelScope())
            tasks.start_soon(self._compile, self._slot, name="maskloop compile")
            for reply in self._waiters[self._slot.spec].values():
                reply.send(Compiling())
        elif self._slot is not None and self._slot.spec in self._waiters:
            self._slot.grace.deadline = math.inf
        elif self._slot is not None and self._slot.grace.deadline == math.inf:
            self._slot.grace.deadline = anyio.current_time() + limits.COMPILE_GRACE_SECONDS

    async def _compile(self, slot: _Slot) -> None:
        outcome: Grammar | Exception | None = None
        started = anyio.current_time()
        try:
            with slot.grace, anyio.move_on_after(limits.COMPILE_SECONDS) as deadline:
                outcome = await self._compiler.compile(slot.spec)
            if deadline.cancelled_caught:
                outcome = compile_fault(slot.spec.kind, f"took over {limits.COMPILE_SECONDS:g} s")
        except Exception as error:
            outcome = error
        self.inbox.send(SlotDone(outcome))
        logger().debug(
            "compile ended",
            outcome="abandoned" if outcome is None else "refused" if isinstance(outcome, Exception) else "compiled",
            kind=slot.spec.kind,
            characters=len(slot.spec.text),
            total_ms=round((anyio.current_time() - started) * 1e3, 1),
        )


def _copy(error: Exception) -> MaskloopError:
    """A new error for each caller, since raising one changes it."""
    if isinstance(error, MaskloopError):
        return type(error)(*error.args)
    copy = UnavailableError(f"the compiler failed: {type(error).__name__}: {error}")
    copy.__cause__ = error
    return copy
