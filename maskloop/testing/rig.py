"""A `Runtime` whose actors are real, and whose model is a script."""

import itertools
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from functools import partial
from typing import TypeVar

from maskloop import limits
from maskloop.actors.journal import Observer
from maskloop.actors.mailbox import Mailbox
from maskloop.actors.messages import Compile, Release, ToRequest
from maskloop.actors.policy.fairness import Party
from maskloop.actors.request import RequestActor
from maskloop.engine.protocol import RequestId
from maskloop.errors import AnswerError, ConstraintError, MaskloopError, ModelError
from maskloop.grammar.protocol import GrammarSpec, SequenceSpec, Unconstrained
from maskloop.grammar.spec.constraint import Constraint
from maskloop.runtime.api import Runtime
from maskloop.runtime.host import Host
from maskloop.runtime.intake.messages import snapshot
from maskloop.runtime.intake.options import Options
from maskloop.runtime.intake.request import Intake, PreparedRequest
from maskloop.sizing.cost import Budget, Cost
from maskloop.testing import doubles, judge
from maskloop.testing.script import Call, CutOff, Reply, tokens
from maskloop.types import FinishReason, Prompt, ToolCall

T = TypeVar("T")

CONTEXT = limits.DEFAULT_CONTEXT
BUDGET = Budget(CONTEXT * limits.REQUESTS, Cost.in_tokens())
_UNSCRIPTED = "This is an answer from the simulated model."


@dataclass
class Record:
    """One request, and what it should come to."""

    request: RequestActor
    row: doubles.ScriptedRow | None = None
    """None if it has not passed intake."""


class _Job(PreparedRequest):
    async def _apart(self, call: Callable[[], T]) -> T:
        """With no thread, which would not follow virtual time."""
        return call()


class Rig(Runtime):
    """`reply` gives None to leave the answer to the rig. `on_submit` hears of each request that is accepted."""

    def __init__(
        self,
        world: doubles.World,
        reply: Callable[[Call], Reply | None],
        *,
        rows: int = limits.ROWS,
        observe: Observer | None = None,
        on_submit: Callable[[Record], None] = lambda _: None,
    ) -> None:
        self.engine = doubles.Engine(world)
        self.host = self._host = Host(
            self.engine,
            doubles.Compiler(world),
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
        self._intake = Intake(doubles.Tokenizer(), CONTEXT)
        self._blockers = itertools.count(-1, -1)

    @contextmanager
    def slot_taken(self) -> Iterator[GrammarSpec]:
        """Puts a constraint in the compile queue that belongs to no request."""
        id_, reply = RequestId(next(self._blockers)), Mailbox[ToRequest]()
        spec = GrammarSpec("choice", f'["in the way {id_}"]')
        with reply:
            self.host.addresses.compile.send(Compile(id_, spec, reply, patient=True))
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
            record.row = _row(job, reply)
            return _Job(record.row, job.grammar, job.constraint, job.offer, job.tools, job.options)

        made = Call(snapshot(prompt), output, dict(options))
        order = self._order(partial(prepare, self._reply(made)), options, streamed, call)
        record = Record(self.host.submit(order))
        self._on_submit(record)
        return record.request


def _row(job: PreparedRequest, reply: Reply | None) -> doubles.ScriptedRow:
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
                reply = [ToolCall(name, json.loads(judge.example(job.tools[name].parameters)))]
            elif isinstance(job.constraint, Constraint):
                reply = judge.example(job.constraint)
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
    return doubles.ScriptedRow(**real, pieces=tokens(text), ending=ending, constraint=job.grammar, scores=scores)
