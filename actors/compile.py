"""CompileActor: one compile at a time, shared between equal constraints, behind a cache bounded in bytes."""

from collections import OrderedDict

import anyio
from anyio.abc import TaskGroup

from maskloop.actors.mailbox import Mailbox
from maskloop.actors.messages import Compile, Compiled, Release, SlotDone, ToCompile, ToRequest
from maskloop.errors import ConstraintError, MaskloopError
from maskloop.protocols import Compiler, Fault, Grammar, GrammarSpec, RequestId


class CompileActor:
    def __init__(self, compiler: Compiler, cache_bytes: int) -> None:
        self.inbox = Mailbox[ToCompile]()
        self.cache = GrammarCache(cache_bytes)
        self._compiler = compiler
        self._spec_of: dict[RequestId, GrammarSpec] = {}
        self._waiters: dict[GrammarSpec, dict[RequestId, Mailbox[ToRequest]]] = {}
        self._busy = False

    @property
    def wanted(self) -> int:
        """Compiles, queued or running, that a request waits for."""
        return len(self._waiters)

    async def run(self) -> None:
        with self.inbox:
            async with anyio.create_task_group() as slot:
                while True:
                    for message in [await self.inbox.receive(), *self.inbox.drain()]:
                        match message:
                            case Compile():
                                self._ask(message)
                            case Release(request):
                                self._release(request)
                            case SlotDone(spec, outcome):
                                self._answer(spec, outcome)
                    self._fill(slot)

    def _ask(self, message: Compile) -> None:
        self._spec_of[message.request] = message.spec
        if (grammar := self.cache.get(message.spec)) is not None:
            message.reply.send(Compiled(grammar))
        else:
            self._waiters.setdefault(message.spec, {})[message.request] = message.reply

    def _release(self, request: RequestId) -> None:
        if (spec := self._spec_of.pop(request, None)) is None:
            return
        if spec in self._waiters:
            self._waiters[spec].pop(request, None)
            if not self._waiters[spec]:
                del self._waiters[spec]
        if (grammar := self.cache.get(spec)) is not None:
            self.cache.put(spec, grammar)  # Weigh it again: it grew as the request used it.

    def _answer(self, spec: GrammarSpec, outcome: Grammar | Exception) -> None:
        self._busy = False
        if not isinstance(outcome, Exception):
            self.cache.put(spec, outcome)
        for request, reply in self._waiters.pop(spec, {}).items():
            reply.send(Fault(request, _refusal(outcome)) if isinstance(outcome, Exception) else Compiled(outcome))

    def _fill(self, slot: TaskGroup) -> None:
        if self._waiters and not self._busy:
            self._busy = True
            slot.start_soon(self._compile, next(iter(self._waiters)))

    async def _compile(self, spec: GrammarSpec) -> None:
        try:
            self.inbox.send(SlotDone(spec, await self._compiler.compile(spec)))
        except Exception as error:
            self.inbox.send(SlotDone(spec, error))


def _refusal(error: Exception) -> MaskloopError:
    """A new error for each caller, since raising one changes it."""
    if isinstance(error, MaskloopError):
        return type(error)(*error.args)
    refusal = ConstraintError(f"the constraint can't be compiled: {type(error).__name__}: {error}")
    refusal.__cause__ = error
    return refusal


class GrammarCache:
    """Drops the least recently used grammars to stay within `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.nbytes = 0
        self._limit = limit
        self._entries: OrderedDict[GrammarSpec, tuple[Grammar, int]] = OrderedDict()

    def get(self, spec: GrammarSpec) -> Grammar | None:
        if spec not in self._entries:
            return None
        self._entries.move_to_end(spec)
        return self._entries[spec][0]

    def put(self, spec: GrammarSpec, grammar: Grammar) -> None:
        if spec in self._entries:
            self.nbytes -= self._entries.pop(spec)[1]
        if (size := grammar.nbytes) <= self._limit:
            self._entries[spec] = grammar, size
            self.nbytes += size
        while self.nbytes > self._limit:
            self.nbytes -= self._entries.popitem(last=False)[1][1]
