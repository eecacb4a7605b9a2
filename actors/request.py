"""RequestActor: owns one request, from validation to the last token."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any

import anyio

from maskloop import limits
from maskloop.actors.answer import Answer, Outcome
from maskloop.actors.journal import Journal
from maskloop.actors.mailbox import Mailbox
from maskloop.actors.messages import (
    Addresses,
    Admit,
    Admitted,
    CaughtUp,
    Compile,
    Compiled,
    Compiling,
    Grew,
    HasGrammar,
    Join,
    Queued,
    Release,
    Seat,
    ToRequest,
    WantSeat,
)
from maskloop.actors.policy.fairness import Party
from maskloop.actors.protocol import Job
from maskloop.actors.reply import Reply
from maskloop.engine.protocol import Attach, Fault, Progress, RequestId
from maskloop.errors import DeadlineError, IncompleteError, MaskloopError, TooFewTokensError, UnavailableError
from maskloop.grammar.protocol import Grammar, GrammarSpec, SequenceSpec, Unconstrained
from maskloop.types import Result, Usage


@dataclass(frozen=True)
class Order:
    """What a caller wants."""

    prepare: Callable[[], Awaitable[Job]]
    timeout: float | None = None
    streamed: bool = False
    """Somebody reads the answer as it comes."""
    patient: bool = False
    """It would rather wait than be refused."""
    party: Party = field(default_factory=Party)


class RequestActor:
    def __init__(self, id_: RequestId, order: Order, others: Addresses, journal: Journal) -> None:
        self.id = id_
        self.answer = Answer()
        self.journal = journal
        self.cancelled = False
        self._order = order
        self._others = others
        self._inbox = Mailbox[ToRequest]()
        self._scope = anyio.CancelScope(
            deadline=math.inf if order.timeout is None else anyio.current_time() + order.timeout
        )
        self._seat: Seat | None = "ordinary"
        self._reported = 0

    def cancel(self) -> None:
        """Synchronous, so it works from a task that is being cancelled. Does nothing once the request has ended."""
        if self.answer.outcome is None:
            self.cancelled = True
            self._scope.cancel()

    async def __aenter__(self) -> Answer:
        """For the caller. Leaving the block cancels the request, and waits the few turns of the loop that it takes."""
        return self.answer

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self.answer.owner.is_here:
            return
        self.cancel()
        if kind is not GeneratorExit:  # A coroutine that is being closed may not wait.
            with anyio.CancelScope(shield=True):
                await self.answer.wait()

    async def run(self) -> None:
        """However it ends, everything is released and the caller gets an outcome."""
        try:
            with self._inbox, self._scope:
                result = await self._serve()
                self.end(result.finish_reason, result)
            if self.cancelled:
                self.end("cancelled", IncompleteError("the request was cancelled before its answer ended"))
            elif self._scope.cancelled_caught:
                late = f"the request did not end within its timeout of {self._order.timeout:g} s"
                self.end("timeout", DeadlineError(late))
        except MaskloopError as error:
            self.end("error", error)
        except Exception as error:
            unexpected = MaskloopError(f"the request failed unexpectedly: {type(error).__name__}: {error}")
            unexpected.__cause__ = error
            self.end("error", unexpected)
        finally:
            self.close()

    def close(self) -> None:
        self.end("closed", UnavailableError("the runtime closed before the answer ended"))

    def end(self, ending: str, outcome: Outcome) -> None:
        """Only the first ending counts. The others hear of it before the caller does."""
        if self.answer.outcome is None:
            self._release()
            self.answer.end(outcome)
            self.journal.end(ending, outcome)

    def _release(self) -> None:
        for inbox in (self._others.batch, self._others.compile, self._others.sizing):
            inbox.send(Release(self.id))

    async def _serve(self) -> Result[Any]:
        self.journal.enter("admission")
        job = await self._order.prepare()
        grammar = await self._start(job)
        self.answer.start()
        reply = Reply(job, streamed=self._order.streamed)
        last, seconds = await self._relay(reply)
        assert last.finish is not None
        self._release()
        self.journal.leave("decode", "paused")
        self.journal.enter("delivery")
        finished = last.finish == "stop"
        found = await grammar.check(reply.written) if finished and not isinstance(grammar, Unconstrained) else ()
        chunk, calls = reply.finish(found)
        value = await job.value(reply.text, calls) if finished else reply.text
        confidence = await job.confidence(reply.written, last) if job.row.sampling.confidence else (None, None)
        self.answer.write(chunk)
        return Result(
            text=reply.text,
            thinking=reply.thinking,
            tool_calls=calls,
            finish_reason="tool_calls" if calls else last.finish,
            usage=Usage(
                prompt_tokens=len(job.row.prompt),
                completion_tokens=last.completion_tokens,
                cached_tokens=last.cached_tokens,
                forward_passes=last.forward_passes,
                thinking_tokens=last.thinking_tokens,
            ),
            logprobs=None if job.row.sampling.logprobs is None else tuple(reply.logprobs),
            closed_early=last.closed_early,
            overruled=dict(last.overruled),
            confidence=confidence[0],
            probabilities=confidence[1],
            value=value,
            _decode_seconds=seconds,
        )

    async def _start(self, job: Job) -> Grammar | Unconstrained:
        """Compile beside admission and the prefill. The row can't sample until it is sent its grammar."""
        grammar: Grammar | GrammarSpec | Unconstrained = job.grammar
        party = replace(self._order.party, caller=(*self._order.party.caller, job.row.scope))
        if isinstance(grammar, GrammarSpec):
            self._others.compile.send(Compile(self.id, grammar, self._inbox, self._order.patient, party.caller))
        self._others.sizing.send(Admit(self.id, job.row, isinstance(grammar, GrammarSpec), self._inbox, party))
        while "admission" in self.journal.current or isinstance(grammar, GrammarSpec):
            match await self._inbox.receive():
                case Admitted(max_tokens):
                    overrun = job.row.overrun if max_tokens == job.row.max_tokens else 0  # Memory has set the limit.
                    row = replace(job.row, max_tokens=max_tokens, overrun=overrun, streamed=self._order.streamed)
                    self._others.batch.send(Join(self.id, row, self._inbox))
                    self.journal.enter("prefill", leaving="admission")
                case Queued():
                    self.journal.enter("queue")
                case Compiling():
                    self.journal.enter("compile", leaving="queue")
                case Compiled(compiled):
                    self.journal.leave("queue", "compile")
                    self._others.sizing.send(HasGrammar(self.id))
                    grammar = compiled
                case Progress(unfed=0):
                    self.journal.leave("prefill")
                case Fault(_, error):
                    raise error
        if not isinstance(grammar, Unconstrained):
            self._others.batch.send(Attach(self.id, grammar, await _shortest(row, grammar) if row.closes else 0))
        if "prefill" not in self.journal.current:
            self.journal.enter("decode")
        return grammar

    async def _relay(self, reply: Reply) -> tuple[Progress, float]:
        """The last progress, and the seconds since the first token."""
        slow, first_token = False, math.inf
        while True:
            match await self._inbox.receive():
                case Progress() as progress:
                    if "prefill" in self.journal.current and (progress.completion_tokens or not progress.unfed):
                        self.journal.enter("decode", leaving="prefill")
                    self.answer.write(reply.take(progress))
                    if progress.completion_tokens:
                        first_token = min(first_token, anyio.current_time())
                    slow = progress.slow
                    if progress.finish:
                        return progress, max(anyio.current_time() - first_token, 0)
                    self._report_growth(progress.completion_tokens)
                    self._pause_if_unread()
                case CaughtUp():
                    self.journal.enter("decode", leaving="paused")
                case Fault(_, error):
                    raise error
            seat: Seat | None = None if "paused" in self.journal.current else "slow" if slow else "ordinary"
            if seat != self._seat:
                self._seat = seat
                self._others.sizing.send(WantSeat(self.id, seat))

    def _report_growth(self, answered: int) -> None:
        if answered >= self._reported + limits.GROWTH_REPORT:
            self._reported = answered
            self._others.sizing.send(Grew(self.id, answered))

    def _pause_if_unread(self) -> None:
        if self._order.streamed and self.answer.unread >= limits.UNREAD_CHUNKS and "decode" in self.journal.current:
            self.journal.enter("paused", leaving="decode")
            self.answer.on_catching_up = lambda: self._inbox.send(CaughtUp())


async def _shortest(row: SequenceSpec, grammar: Grammar) -> int:
    """Raises `BudgetError` if the row could not be closed in time."""
    marks = len(row.thought.opening + row.thought.closing) if row.thought else 0
    shortest = await grammar.shortest(row.max_tokens - marks)
    if shortest + marks <= row.max_tokens:
        return shortest
    if row.asked_tokens == row.max_tokens:
        limit = f"max_tokens is {row.max_tokens}; raise it"
    else:
        limit = f"the prompt leaves room for {row.max_tokens}; shorten it"
    raise TooFewTokensError(f"the shortest valid answer needs {shortest + marks} tokens, but {limit}, or ask for less")
