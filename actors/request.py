"""RequestActor: owns one request, from validation to the last token."""

import math
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from maskloop.actors.answer import Answer, Outcome
from maskloop.actors.mailbox import Mailbox
from maskloop.actors.messages import Addresses, Admit, Admitted, Compile, Compiled, HasGrammar, Join, Release, ToRequest
from maskloop.errors import DeadlineError, IncompleteError, MaskloopError, UnavailableError
from maskloop.log import logger
from maskloop.protocols import Attach, Fault, Grammar, GrammarSpec, Job, Progress, RequestId, Unconstrained
from maskloop.types import Logprob, Result, Usage


class RequestActor:
    def __init__(
        self, id_: RequestId, prepare: Callable[[], Awaitable[Job]], timeout: float | None, others: Addresses
    ) -> None:
        self.answer = Answer()
        self._id = id_
        self._prepare = prepare
        self._timeout = timeout
        self._others = others
        self._inbox = Mailbox[ToRequest]()
        self._scope = anyio.CancelScope(deadline=math.inf if timeout is None else anyio.current_time() + timeout)
        self._cancelled = False

    def cancel(self) -> None:
        """Synchronous, so it works from a task that is being cancelled. Does nothing once the request has ended."""
        self._cancelled = True
        self._scope.cancel()

    async def run(self) -> None:
        """However it ends, everything is released and the caller gets an outcome."""
        outcome: Outcome = UnavailableError("the runtime closed before the answer ended")
        try:
            with self._inbox, self._scope:
                outcome = await self._serve()
            if self._scope.cancelled_caught and self._cancelled:
                outcome = IncompleteError("the request was cancelled before its answer ended")
            elif self._scope.cancelled_caught:
                outcome = DeadlineError(f"the request did not end within its timeout of {self._timeout:g} s")
        except MaskloopError as error:
            outcome = error
        except Exception as error:
            logger().exception("request failed unexpectedly", request=self._id)
            outcome = MaskloopError(f"the request failed unexpectedly: {type(error).__name__}: {error}")
            outcome.__cause__ = error
        finally:
            for inbox in (self._others.batch, self._others.compile, self._others.sizing):
                inbox.send(Release(self._id))
            self.answer.end(outcome)

    async def _serve(self) -> Result[Any]:
        job = await self._prepare()
        grammar = await self._start(job)
        self.answer.start()
        last, logprobs = await self._relay()
        assert last.finish is not None
        value = text = "".join(self.answer.pieces)
        if last.finish == "stop" and not isinstance(grammar, Unconstrained):
            value = await job.read(grammar, text)
        return Result(
            text=text,
            finish_reason=last.finish,
            usage=Usage(
                prompt_tokens=len(job.row.prompt),
                completion_tokens=last.completion_tokens,
                cached_tokens=last.cached_tokens,
                forward_passes=last.forward_passes,
            ),
            logprobs=None if job.row.sampling.logprobs is None else tuple(logprobs),
            _value=value,
        )

    async def _start(self, job: Job) -> Grammar | Unconstrained:
        """Compile beside admission and the prefill. The row can't sample until it is sent its grammar."""
        grammar: Grammar | GrammarSpec | Unconstrained = job.grammar
        if isinstance(grammar, GrammarSpec):
            self._others.compile.send(Compile(self._id, grammar, self._inbox))
        tokens = len(job.row.prompt) + job.row.max_tokens
        self._others.sizing.send(Admit(self._id, tokens, isinstance(grammar, GrammarSpec), self._inbox))
        joined = False
        while not joined or isinstance(grammar, GrammarSpec):
            match await self._inbox.receive():
                case Admitted():
                    self._others.batch.send(Join(self._id, job.row, self._inbox))
                    joined = True
                case Compiled(compiled):
                    self._others.sizing.send(HasGrammar(self._id))
                    grammar = compiled
                case Fault(_, error):
                    raise error
        if not isinstance(grammar, Unconstrained):
            self._others.batch.send(Attach(self._id, grammar))
        return grammar

    async def _relay(self) -> tuple[Progress, list[Logprob]]:
        logprobs: list[Logprob] = []
        while True:
            match await self._inbox.receive():
                case Progress() as progress:
                    self.answer.write(progress.text)
                    logprobs += progress.logprobs
                    if progress.finish:
                        return progress, logprobs
                case Fault(_, error):
                    raise error
