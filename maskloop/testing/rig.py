"""Runtimes whose actors are real and whose model is a script: `Rig` on one event loop, and `scripted` on any."""

import itertools
import json
import math
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, fields, replace
from types import GenericAlias
from typing import Any, Literal, Self, TypeVar

from anyio.from_thread import start_blocking_portal

from maskloop import limits
from maskloop.actors import messages
from maskloop.actors.batch import RunnableModel
from maskloop.actors.messages import Mailbox, Outcome, Release, ToRequest, WantGrammar
from maskloop.actors.policy.fairness import Party
from maskloop.actors.request import RequestActor
from maskloop.engine.protocol import RequestId
from maskloop.errors import AnswerError, ConstraintError, MaskloopError, ModelError
from maskloop.grammar.protocol import GrammarSpec, SequenceSpec, Unconstrained
from maskloop.grammar.spec.constraint import Constraint, resolve
from maskloop.runtime.api import Runtime, Stream
from maskloop.runtime.blocking import BlockingRuntime, Loop
from maskloop.runtime.host import Host, Observer
from maskloop.runtime.intake.attachments import Attachments
from maskloop.runtime.intake.messages import snapshot
from maskloop.runtime.intake.options import Options
from maskloop.runtime.intake.request import Intake, PreparedRequest
from maskloop.runtime.jobs.classify.classifier import confidences
from maskloop.runtime.jobs.classify.task import Task
from maskloop.sizing.cost import Budget, Cost
from maskloop.testing import doubles
from maskloop.testing.notes import SURE, Answer, Notes, read_notes
from maskloop.testing.script import Answers, Call, CutOff, Reply, Script, labels_of, tokens
from maskloop.testing.tokenizer import ScriptedTokenizer
from maskloop.testing.world import InstantWorld, World
from maskloop.types import Choice, FinishReason, Prompt, Result, Stats, ToolCall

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


class _AmendedAnswer(messages.Answer):
    """The result gets its notes as it is delivered, so every way of reading it sees the same one."""

    def __init__(self, notes: Notes) -> None:
        super().__init__()
        self._notes = notes

    def end(self, outcome: Outcome) -> None:
        super().end(self._notes.amend(outcome) if isinstance(outcome, Result) else outcome)


class Rig(Runtime):
    """If `reply` gives None, the rig makes up an answer. `on_submit` hears of each request that is accepted.

    It is alone on a device of its own, unless it is `placed` on one, with that host's engine.
    """

    def __init__(
        self,
        world: World | InstantWorld,
        reply: Callable[[Call], Answer | None],
        *,
        rows: int = limits.SIMULATED_ROWS,
        observe: Observer | None = None,
        on_submit: Callable[[Submission], None] = lambda _: None,
        placed: tuple[Host, doubles.ScriptedEngine] | None = None,
    ) -> None:
        if placed is None:
            model = RunnableModel(engine := doubles.ScriptedEngine(world), BUDGET, limits.PREFILL_TOKENS_CPU, rows)
            placed = Host.alone(model, doubles.ScriptedCompiler(world), context=CONTEXT, observe=observe), engine
        self.host, self.engine = placed
        self._host = self.host
        self._party = Party()
        self._world = world
        self._reply = reply
        self._on_submit = on_submit
        self._intake = Intake(ScriptedTokenizer(), CONTEXT)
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

    async def _apart(self, call: Callable[[], T]) -> T:
        return call()

    def _submit(
        self, prompt: Prompt, output: object, options: Options, *, streamed: bool = False, call: object = None
    ) -> RequestActor:
        return self._start(Call(snapshot(prompt), output, dict(options)), options, streamed, call)

    def _start(self, made: Call, options: Options, streamed: bool = False, call: object = None) -> RequestActor:
        async def prepare() -> PreparedRequest:
            await self._world.do("intake")
            # A script has no use for pixels, so an image is only a few tokens of text, and is never opened.
            prompt = Attachments(secret="image").take(made.prompt, options.get("images") or ())
            job = self._intake.prepare(prompt, made.output, options | {"images": None})
            submission.row = _scripted_spec(job, answer.value if answer else None)
            return _ThreadlessRequest(**vars(replace(job, row=submission.row)))

        answer = self._reply(made)
        notes = answer and _notes(answer, made)
        submission = Submission(self.host.submit(self._order(prepare, options, streamed, call)))
        if notes:
            submission.request.answer = _AmendedAnswer(notes)
        self._on_submit(submission)
        return submission.request

    async def _classify(self, text: str, task: Task, options: Options) -> Result[Any]:
        """A script gives the final answer, so there is no bias to measure, and the whole call is one request."""
        made = _classify_call(text, task, options)
        async with self._start(made, options | {"confidence": True}) as answer:
            await answer.wait()
        result = Stream[Any](answer).result
        if result.finish_reason != "stop":
            raise AssertionError("classify is never cut off, so its CutOff needs an error")
        chosen = result.value if task.many else [result.value]
        probabilities = result.probabilities or {name: float(name in chosen) for name in task.names}
        confidence = result.confidence or {}
        if task.many:
            confidence = confidences(probabilities, chosen) | {
                place: each for place, each in confidence.items() if each != SURE
            }
        written, value = task.answer(chosen)
        shown = confidence if options.get("confidence", True) else None
        return replace(result, text=written, value=value, probabilities=probabilities, confidence=shown)


def _classify_call(text: str, task: Task, options: Options) -> Call:
    examples = [(said, task.answer(names)[1]) for said, names in task.examples]
    given = {"instructions": task.instructions, "examples": examples, "many": task.many}
    output: object = Choice(
        {name: task.descriptions.get(name) for name in task.names} if task.descriptions else task.names
    )
    if task.many:
        output = GenericAlias(list, Literal[tuple(task.names)])
    return Call(text, output, {name: value for name, value in given.items() if value} | dict(options))


def _notes(answer: Answer, call: Call) -> Notes | None:
    """Raises `AssertionError` if the answer's notes don't fit it."""
    reply = answer.value
    if answer == Answer(reply) or isinstance(reply, MaskloopError):
        return None
    if isinstance(reply, list):
        return read_notes(answer, json.dumps([each.arguments for each in reply]), is_json=True)
    try:
        constraint = None if call.output is None else resolve(call.output)
    except ConstraintError:
        return None  # The request will be refused, as a real one would be.
    text, finished = (reply.text, False) if isinstance(reply, CutOff) else (reply, True)
    return read_notes(
        answer,
        text,
        is_json=constraint is not None and constraint.spec.kind == "schema",
        finished=finished,
        options=constraint.options() if constraint else {},
        labels=labels_of(call) if call.options.get("many") else (),
    )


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
    text = text.removeprefix(job.row.prefill_text or job.prefill)  # A script may give the answer whole.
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

    An answer is text, a value to write as JSON, a `ToolCall` or a list of them, a `CutOff`, or an error. Wrap it
    in an `Answer` to script its confidence, overruled values or spans. One that doesn't fit the call's `output` or
    `tools` raises `AnswerError`. A call that the script doesn't cover raises `AssertionError`.

    A call to `classify` takes one answer: its label, or with `many` a list of them.
    """
    return ScriptedRuntime(Script(answers))


class ScriptedRuntime(Runtime):
    """Each call has actors of its own, so the runtime belongs to no loop, and needs no opening or closing."""

    def __init__(self, _script: Script, /) -> None:
        self.calls: list[Call] = []
        """Every call so far, in order."""
        self._script = _script
        self._intake = Intake(ScriptedTokenizer(), CONTEXT)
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

    async def _classify(self, text: str, task: Task, options: Options) -> Result[Any]:
        async with self._rig() as rig:
            return await rig._classify(text, task, options)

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

    def _reply(self, call: Call) -> Answer:
        self.calls.append(call)
        return self._script.reply(call)
