"""The runtime that programs embed, and the stream that they read an answer from."""

import os
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Generic, Self, TypeVar, Unpack, overload

from maskloop.actors.messages import Answer
from maskloop.actors.policy.fairness import Party
from maskloop.actors.request import Order, RequestActor
from maskloop.errors import IncompleteError, MaskloopError
from maskloop.runtime.bulk import BulkRunner, KeyedOutcome, PromptSource, submitted
from maskloop.runtime.host import Host
from maskloop.runtime.intake.messages import snapshot
from maskloop.runtime.intake.options import Options, validate
from maskloop.runtime.intake.request import Intake, PreparedRequest
from maskloop.runtime.jobs.calls import Jobs
from maskloop.runtime.jobs.protocol import Generate, Measure
from maskloop.runtime.loader import ModelChoice
from maskloop.runtime.open import ModelInfo, Prepare, start
from maskloop.types import BackendName, Chunk, Prompt, Result, Stats, T_co, TextConstraint

T = TypeVar("T")
K = TypeVar("K")


class Stream(Generic[T_co]):
    """Iterate for chunks; joined, they are `result.text`. An error comes after the text that preceded it.

    A stream that isn't read pauses, and goes on when it is.
    """

    def __init__(self, answer: Answer) -> None:
        self._answer = answer

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        await self._answer.wait(lambda: self._answer.unread > 0)
        if self._answer.unread:
            return self._answer.read()
        if isinstance(self._answer.outcome, MaskloopError):
            raise self._answer.outcome
        raise StopAsyncIteration

    @property
    def result(self) -> Result[T_co]:
        """The whole answer. Raises the request's error, or `IncompleteError` if it has not ended."""
        outcome = self._answer.outcome
        if outcome is None:
            raise IncompleteError("the answer has not ended; read the stream to its end first")
        if isinstance(outcome, MaskloopError):
            raise outcome
        return outcome


async def begun(answer: Answer) -> Stream[Any]:
    """The answer's stream, once its request has been admitted. Raises the error of one that is refused."""
    await answer.wait(lambda: answer.started)
    if not answer.started and isinstance(answer.outcome, MaskloopError):
        raise answer.outcome
    return Stream(answer)


class AsyncCalls(Jobs):
    """The calls that a runtime and a server's client both have."""

    @abstractmethod
    def stream(
        self, prompt: Prompt, *, output: object = None, **options: Unpack[Options]
    ) -> AbstractAsyncContextManager[Stream[Any]]: ...

    @abstractmethod
    def generate_many(
        self, prompts: PromptSource[K], *, output: object = None, **options: Unpack[Options]
    ) -> AsyncGenerator[KeyedOutcome[K]]: ...


class Runtime(AsyncCalls):
    """One model, serving any number of tasks on one asyncio event loop. Get one from `Runtime.open`."""

    def __init__(
        self, _host: Host, _intake: Intake, _prepare: Prepare, _model_info: Callable[[], ModelInfo] | None = None, /
    ) -> None:
        self._host = _host
        self._intake = _intake
        self._prepare = _prepare
        self._model_info = _model_info
        self._party = Party()

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        model: str | os.PathLike[str] | None = None,
        *,
        revision: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
        memory: int | str | None = None,
        context: int | None = None,
        drafts: bool = True,
        backend: BackendName | None = None,
        quantize: int | None = None,
    ) -> AsyncIterator["Runtime"]:
        """Load `model`, a hub name or a folder, without blocking the event loop.

        `memory`, in bytes or as "8GiB", stands in for the device's. Raises `ModelError`, which is also a
        `BudgetError` if the model can't fit, or `ContextError` if `context` is more than the model's window.
        `drafts=False` makes one token a pass, with the same answers. `backend` is "mlx" or "cpu"; None leaves
        the choice to the device. `quantize`, 8 or 4, narrows the weights to that many bits as they are read.
        Leaving the block ends open requests with `UnavailableError`, and frees the model.
        """
        choice = ModelChoice(model, revision, adapter, context, quantize)
        async with start([choice], memory, backend, drafts=drafts) as (parts,):
            yield cls(*parts)

    @overload
    async def generate(self, prompt: Prompt, *, output: type[T], **options: Unpack[Options]) -> Result[T]: ...
    @overload
    async def generate(
        self, prompt: Prompt, *, output: TextConstraint | None = None, **options: Unpack[Options]
    ) -> Result[str]: ...
    @overload
    async def generate(self, prompt: Prompt, *, output: object, **options: Unpack[Options]) -> Result[Any]: ...
    async def generate(self, prompt: Prompt, *, output: object = None, **options: Unpack[Options]) -> Result[Any]:
        """Answer `prompt`, a string or a list of messages, in the shape of `output`.

        Cancelling the task cancels the request. A `MaskloopError` ends this request alone.
        """
        async with self._submit(prompt, output, validate(options)) as answer:
            await answer.wait()
        return Stream[Any](answer).result

    @overload
    def stream(
        self, prompt: Prompt, *, output: type[T], **options: Unpack[Options]
    ) -> AbstractAsyncContextManager[Stream[T]]: ...
    @overload
    def stream(
        self, prompt: Prompt, *, output: object = None, **options: Unpack[Options]
    ) -> AbstractAsyncContextManager[Stream[Any]]: ...
    def stream(
        self, prompt: Prompt, *, output: object = None, **options: Unpack[Options]
    ) -> AbstractAsyncContextManager[Stream[Any]]:
        """As `generate`, chunk by chunk.

        Entering the block waits for admission and the compile, so refusals come before any chunk. Leaving
        it cancels the request.
        """
        return self._stream(prompt, output, validate(options))

    @overload
    def generate_many(
        self, prompts: PromptSource[K], *, output: type[T], **options: Unpack[Options]
    ) -> AsyncGenerator[tuple[K, Result[T] | MaskloopError]]: ...
    @overload
    def generate_many(
        self, prompts: PromptSource[K], *, output: object = None, **options: Unpack[Options]
    ) -> AsyncGenerator[KeyedOutcome[K]]: ...
    def generate_many(
        self, prompts: PromptSource[K], *, output: object = None, **options: Unpack[Options]
    ) -> AsyncGenerator[KeyedOutcome[K]]:
        """Yield each key with its result or its error, in order of completion.

        `prompts` is a mapping, or an iterable or async iterable of (key, prompt) pairs. It is read lazily,
        and waits for room. Closing or dropping the generator cancels what is still running.
        """
        return self._many(prompts, output, validate(options), call=object())

    def count_tokens(self, prompt: Prompt, *, output: object = None, **options: Unpack[Options]) -> int:
        """The `prompt_tokens` that `generate` would report for these arguments, whether or not they fit the context.

        It tokenises on the calling thread, which takes about a second for each megabyte.
        """
        return self._intake.count(prompt, output, validate(options))

    def stats(self) -> Stats:
        """The runtime's state now. Never blocks."""
        return self._host.stats()

    async def _measure(self, prompt: Prompt, output: object, options: Options) -> Measure:
        return Measure(self._intake.count(prompt, output, options), self._intake.context)

    def _one_call(self) -> Generate:
        call = object()

        async def generate(prompt: Prompt, *, output: object, **options: Unpack[Options]) -> Result[Any]:
            async with aclosing(self._many([(None, prompt)], output, options, call)) as outcomes:
                _, outcome = await anext(outcomes)
            if isinstance(outcome, MaskloopError):
                raise outcome
            return outcome

        return generate

    def _many(
        self, prompts: PromptSource[K], output: object, options: Options, call: object
    ) -> AsyncGenerator[KeyedOutcome[K]]:
        """All the requests of one `call` share one request's part of the seats."""
        items = submitted(prompts, self._host, lambda prompt: self._submit(prompt, output, options, call=call))
        return BulkRunner[KeyedOutcome[K]](self._host).run(items)

    def _submit(
        self, prompt: Prompt, output: object, options: Options, *, streamed: bool = False, call: object = None
    ) -> RequestActor:
        prepare = partial(self._prepare, snapshot(prompt), output, options)
        return self._host.submit(self._order(prepare, options, streamed, call))

    def _order(
        self, prepare: Callable[[], Awaitable[PreparedRequest]], options: Options, streamed: bool, call: object
    ) -> Order:
        """A request that is part of a bulk `call` waits for room in the compile queue, where another is refused."""
        party = self._party if call is None else replace(self._party, call=call)
        return Order(prepare, options.get("timeout"), streamed, patient=call is not None, party=party)

    @asynccontextmanager
    async def _stream(self, prompt: Prompt, output: object, options: Options) -> AsyncIterator[Stream[Any]]:
        async with self._submit(prompt, output, options, streamed=True) as answer:
            yield await begun(answer)
