"""Runtimes whose actors are real and whose model is a script: `Rig` on one event loop, and `scripted` on any."""

import itertools
import json
import math
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Self, TypeVar

from anyio.from_thread import start_blocking_portal

from maskloop import limits
from maskloop.actors.messages import Mailbox, Release, ToRequest, WantGrammar
from maskloop.actors.policy.fairness import Party
from maskloop.actors.request import RequestActor
from maskloop.engine.protocol import RequestId
from maskloop.errors import AnswerError, ConstraintError, MaskloopError, ModelError
from maskloop.grammar.protocol import GrammarSpec, SequenceSpec, Unconstrained
from maskloop.grammar.spec.constraint import Constraint
from maskloop.runtime.api import Runtime, Stream
from maskloop.runtime.blocking import BlockingRuntime, Loop
from maskloop.runtime.host import Host, Observer
from maskloop.runtime.intake.messages import snapshot
from maskloop.runtime.intake.options import Options
from maskloop.runtime.intake.request import Intake, PreparedRequest
from maskloop.sizing.cost import Budget, Cost
from maskloop.testing import doubles
from maskloop.testing.script import Answers, Call, CutOff, Reply, Script, tokens
from maskloop.testing.world import InstantWorld, World
from maskloop.types import FinishReason, Prompt, Stats, ToolCall

T = TypeVar("T")

CONTEXT = limits.DEFAULT_CONTEXT
BUDGET = Budget(CONTEXT * limits.REQUESTS, Cost.in_tokens())
_UNSCRIPTED = "This is an answer from the simulated model."


@dataclass
class Submission:
    request: RequestActor
    row: doubles.ScriptedSpec | None = None
    """This is None until the request has been validated."""


class _ThreadlessRequest(PreparedRequest):
    async def _apart(self, call: Callable[[], T]) -> T:
        """A thread would not follow virtual time, so the call runs here."""
        return call()


class Rig(Runtime):
    """If `reply` gives None, the rig makes up an answer. `on_submit` hears of each request that is accepted."""

    def __init__(
        self,
        world: World | InstantWorld,
        reply: Callable[[Call], Reply | None],
        *,
        rows: int = limits.SIMULATED_ROWS,
        observe: Observer | None = None,
        on_submit: Callable[[Submission], None] = lambda _: None,
    ) -> None:
        self.engine = doubles.ScriptedEngine(world)
        self.host = self._host = Host(
            self.engine,
            doubles.ScriptedCompiler(world),
            context=CONTEXT,
            budget=BUDGET,
            prefill_tokens=limits.PREFILL_TOKENS_CPU,
            rows=rows,
            observe=observe,
        )
        self._party = Party()
        self._world = world
        self._reply = reply
        self._on_submit = on_submit
        self._intake = Intake(doubles.ScriptedTokenizer(), CONTEXT)
        self._blockers = itertools.count(-1, -1)

    @contextmanager
    def slot_taken(self) -> Iterator[GrammarSpec]:
        """Puts a constraint in the compile queue that belongs to no request."""
        id_, reply = RequestId(next(self._blockers)), Mailbox[ToRequest]()
        spec = GrammarSpec("choice", f'["in the way {id_}"]')
        with reply:
            self.host.addresses.compile.send(WantGrammar(id_, spec, reply, patient=True))
            try:
                yield spec
            finally:
                self.host.addresses.compile.send(Release(id_))

    def _submit(
        self, prompt: Prompt, output: object, options: Options, *, streamed: bool = False, call: object = None
    ) -> RequestActor:
        async def prepare(reply: Reply | None) -> PreparedRequest:
            await self._world.do("intake")
            job = self._intake.prepare(made.prompt, output, options)
            submission.row = _scripted_spec(job, reply)
            return _ThreadlessRequest(submission.row, job.grammar, job.constraint, job.offer, job.tools, job.options)

        made = Call(snapshot(prompt), output, dict(options))
        order = self._order(partial(prepare, self._reply(made)), options, streamed, call)
        submission = Submission(self.host.submit(order))
        self._on_submit(submission)
        return submission.request


def _scripted_spec(job: PreparedRequest, reply: Reply | None) -> doubles.ScriptedSpec:
    """An error comes when a real one of its kind would: a refusal at once, and a failure once the answer has begun."""
    if isinstance(reply, ModelError | AnswerError):
        reply = CutOff(reply.text if isinstance(reply, AnswerError) else "", reply)
    if isinstance(reply, MaskloopError):
        raise reply
    if reply is None:
        reply = _UNSCRIPTED
        with suppress(ConstraintError):  # The compile will refuse it.
            if job.offer and job.offer.required:
                name = next(iter(job.offer.tools))
                reply = [ToolCall(name, json.loads(doubles.example(job.tools[name].parameters)))]
            elif isinstance(job.constraint, Constraint):
                reply = doubles.example(job.constraint)
    if isinstance(reply, list):
        assert job.offer
        reply = job.offer.form.write([(call.name, call.arguments) for call in reply])
    ending: FinishReason | MaskloopError
    text, ending = (reply.text, "length") if isinstance(reply, CutOff) else (reply, "stop")
    if isinstance(reply, CutOff) and isinstance(reply.error, MaskloopError):
        ending = reply.error
    stops = [text.index(stop) for stop in job.row.stop_strings if stop in text]
    if stops and isinstance(job.grammar, Unconstrained):
        text, ending = text[: min(stops)], "stop"
    real = {field.name: getattr(job.row, field.name) for field in fields(SequenceSpec)}
    scores = tuple(0.0 if option == text else -math.inf for option in job.options)
    return doubles.ScriptedSpec(**real, pieces=tokens(text), ending=ending, constraint=job.grammar, scores=scores)


def scripted(answers: Answers) -> "ScriptedRuntime":
    """A `Runtime` that gives `answers`: a list, taken in order; a mapping from a part of the prompt; or a function.

    An answer is text, a value to write as JSON, a `ToolCall` or a list of them, a `CutOff`, or an error. One that
    doesn't fit the call's `output` or `tools` raises `AnswerError`. A call that the script doesn't cover raises
    `AssertionError`.
    """
    return ScriptedRuntime(Script(answers))


class ScriptedRuntime(Runtime):
    """Each call has actors of its own, so the runtime belongs to no loop, and needs no opening or closing."""

    def __init__(self, _script: Script, /) -> None:
        self.calls: list[Call] = []
        """Every call so far, in order."""
        self._script = _script
        self._intake = Intake(doubles.ScriptedTokenizer(), CONTEXT)
        self._rigs: list[Rig] = []
        self._steps = 0

    @property
    def unused(self) -> list[object]:
        """The answers of a list that no call has taken."""
        return self._script.unused

    async def generate(self, prompt: Prompt, *, output: object = None, **options: Any) -> Any:
        async with self._rig() as rig:
            return await rig.generate(prompt, output=output, **options)

    def stats(self) -> Stats:
        each = [rig.stats() for rig in self._rigs.copy()]
        counts = ("requests", "rows", "compiles", "waiting", "steps")
        sums = {name: sum(getattr(stats, name) for stats in each) for name in counts}
        sums["steps"] += self._steps
        return Stats(
            **sums, context=CONTEXT, budget_bytes=BUDGET.bytes, grammar_cache_bytes=0, cache_bytes=0, evictions=0
        )

    def blocking(self) -> BlockingRuntime:
        """The same script and record, in place of what `maskloop.load` returns."""
        stack = ExitStack()
        return BlockingRuntime(Loop(stack.enter_context(start_blocking_portal())), self, stack)

    async def __aenter__(self) -> Self:
        """So that it can stand in for `Runtime.open(...)`."""
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    @asynccontextmanager
    async def _stream(self, prompt: Prompt, output: object, options: Options) -> AsyncIterator[Stream[Any]]:
        async with self._rig() as rig, rig.stream(prompt, output=output, **options) as stream:
            yield stream

    async def _many(self, prompts: Any, output: object, options: Options, call: object) -> AsyncGenerator[Any]:
        async with self._rig() as rig, aclosing(rig.generate_many(prompts, output=output, **options)) as outcomes:
            async for outcome in outcomes:
                yield outcome

    @asynccontextmanager
    async def _rig(self) -> AsyncIterator[Rig]:
        self._rigs.append(rig := Rig(InstantWorld(), self._reply))
        try:
            async with rig.host.running():
                yield rig
        finally:
            self._rigs.remove(rig)
            self._steps += rig.stats().steps

    def _reply(self, call: Call) -> Reply:
        self.calls.append(call)
        return self._script.reply(call)
