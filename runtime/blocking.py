"""The runtime's blocking twin, for scripts and notebooks. The runtime itself runs on a background thread."""

import asyncio
import atexit
import contextlib
import ctypes
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack
from functools import partial
from itertools import islice
from queue import SimpleQueue
from typing import Any, Generic, Self, TypeVar, Unpack, overload
from weakref import WeakSet

from anyio.from_thread import BlockingPortal, start_blocking_portal

from maskloop.errors import UnavailableError
from maskloop.process.threads import Owner
from maskloop.runtime.api import AsyncCalls, Runtime, Stream
from maskloop.runtime.bulk import KeyedOutcome, KeyedPrompts, pairs
from maskloop.runtime.intake.messages import snapshot
from maskloop.runtime.intake.options import Options, validate
from maskloop.runtime.jobs.classify import Examples, Labels
from maskloop.runtime.jobs.extract import ExtractOptions
from maskloop.types import BackendName, Chunk, Prompt, Result, Stats, T_co, TextConstraint

T = TypeVar("T")
K = TypeVar("K")

_stacks = WeakSet[ExitStack]()


def _never_free_stacks() -> None:
    """Freeing an exit stack closes its portal, which in a forked child would wait for a thread that isn't there."""
    for stack in _stacks:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(stack))


os.register_at_fork(after_in_child=_never_free_stacks)


def load(
    model: str | os.PathLike[str] | None = None,
    *,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    memory: int | str | None = None,
    context: int | None = None,
    drafts: bool = True,
    backend: BackendName | None = None,
    quantize: int | None = None,
) -> "BlockingRuntime":
    """As `Runtime.open`, blocking. Use the result in a `with` block, or `close()` it."""
    with ExitStack() as stack:
        loop = Loop(stack.enter_context(start_blocking_portal()))
        opening = Runtime.open(
            model,
            revision=revision,
            adapter=adapter,
            memory=memory,
            context=context,
            drafts=drafts,
            backend=backend,
            quantize=quantize,
        )
        runtime = stack.enter_context(loop.enter(opening))
        return BlockingRuntime(loop, runtime, stack.pop_all())


class Loop:
    """Calls into the background thread. An interrupt of the waiting thread cancels the call."""

    def __init__(self, portal: BlockingPortal) -> None:
        self._portal = portal
        self.owner = Owner()

    def call(self, call: Callable[[], Awaitable[T]]) -> T:
        self.owner.check()
        try:
            future = self._portal.start_task_soon(call)
        except RuntimeError:
            raise UnavailableError("the runtime is closed") from None
        try:
            return future.result()
        finally:
            future.cancel()

    def start(self, call: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        """Starts a task that closing cancels. Closing would wait for a task of the portal's own."""

        async def start() -> Future[T]:
            return asyncio.run_coroutine_threadsafe(call(), asyncio.get_running_loop())

        return self.call(start)

    @contextlib.contextmanager
    def enter(self, block: AbstractAsyncContextManager[T]) -> Iterator[T]:
        """Enters and leaves `block` in different tasks, which `Runtime.open` and `stream` both allow."""
        value = self.call(block.__aenter__)
        try:
            yield value
        finally:
            with contextlib.suppress(UnavailableError):
                self.call(partial(block.__aexit__, None, None, None))


class BlockingStream(Generic[T_co]):
    """Iterate for chunks, then read `result`."""

    def __init__(self, loop: Loop, stream: Stream[T_co]) -> None:
        self._loop = loop
        self._stream = stream

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        if (chunk := self._loop.call(lambda: anext(self._stream, None))) is None:
            raise StopIteration
        return chunk

    @property
    def result(self) -> Result[T_co]:
        return self._stream.result


class BlockingCalls(ABC):
    """The blocking calls that `load` and `connect` both give."""

    @overload
    def generate(self, prompt: Prompt, *, output: type[T], **options: Unpack[Options]) -> Result[T]: ...
    @overload
    def generate(
        self, prompt: Prompt, *, output: TextConstraint | None = None, **options: Unpack[Options]
    ) -> Result[str]: ...
    @overload
    def generate(self, prompt: Prompt, *, output: object, **options: Unpack[Options]) -> Result[Any]: ...
    def generate(self, prompt: Prompt, *, output: object = None, **options: Unpack[Options]) -> Result[Any]:
        """See `Runtime.generate`. Ctrl-C cancels the request."""
        return self._loop.call(lambda: self._runtime.generate(prompt, output=output, **options))

    def stream(
        self, prompt: Prompt, *, output: object = None, **options: Unpack[Options]
    ) -> AbstractContextManager[BlockingStream[Any]]:
        """See `Runtime.stream`."""
        return self._stream(self._runtime.stream(prompt, output=output, **options))

    def generate_many(
        self, prompts: KeyedPrompts[K], *, output: object = None, **options: Unpack[Options]
    ) -> Generator[KeyedOutcome[K]]:
        """See `Runtime.generate_many`. `prompts` is read on the caller's thread, as a database cursor needs."""
        return self._many(pairs(prompts), output, validate(options))

    def classify(
        self,
        text: str,
        labels: Labels,
        instructions: str | None = None,
        examples: Examples | None = None,
        many: bool = False,
        **options: Unpack[Options],
    ) -> Result[Any]:
        """See `Runtime.classify`."""
        return self._loop.call(lambda: self._runtime.classify(text, labels, instructions, examples, many, **options))

    @overload
    def extract(self, text: str, *, output: type[T], **options: Unpack[ExtractOptions]) -> Result[T]: ...
    @overload
    def extract(self, text: str, *, output: object, **options: Unpack[ExtractOptions]) -> Result[Any]: ...
    def extract(self, text: str, *, output: object, **options: Unpack[ExtractOptions]) -> Result[Any]:
        """See `Runtime.extract`. Ctrl-C cancels it."""
        return self._loop.call(lambda: self._runtime.extract(text, output=output, **options))

    @abstractmethod
    def count_tokens(self, prompt: Prompt, *, output: object = None, **options: Unpack[Options]) -> int: ...

    @abstractmethod
    def stats(self) -> Stats: ...

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    @abstractmethod
    def _loop(self) -> Loop: ...

    @property
    @abstractmethod
    def _runtime(self) -> AsyncCalls: ...

    @contextlib.contextmanager
    def _stream(self, block: AbstractAsyncContextManager[Stream[Any]]) -> Iterator[BlockingStream[Any]]:
        with self._loop.enter(block) as stream:
            yield BlockingStream(self._loop, stream)

    def _many(self, source: Iterator[tuple[K, Prompt]], output: object, options: Options) -> Generator[KeyedOutcome[K]]:
        """The loop sends this thread outcomes to yield, futures to fill with the next prompt, and at last None. They
        are handled in order, so no more prompts are read for a caller that takes no outcomes."""
        inbox: SimpleQueue[KeyedOutcome[K] | Future[list[tuple[K, Prompt]]] | None] = SimpleQueue()

        async def prompts() -> AsyncIterator[tuple[K, Prompt]]:
            while True:
                inbox.put(wanted := Future[list[tuple[K, Prompt]]]())
                if not (read := await asyncio.wrap_future(wanted)):
                    return
                yield read[0]

        async def relay() -> None:
            outcomes = self._runtime.generate_many(prompts(), output=output, **options)
            async with contextlib.aclosing(outcomes):
                async for outcome in outcomes:
                    inbox.put(outcome)

        loop = self._loop
        relaying = loop.start(relay)
        relaying.add_done_callback(lambda _: inbox.put(None))
        try:
            while message := inbox.get():
                if not isinstance(message, Future):
                    yield message
                    loop.owner.check()
                elif message.set_running_or_notify_cancel():
                    try:
                        message.set_result([(key, snapshot(prompt)) for key, prompt in islice(source, 1)])
                    except Exception as error:
                        message.set_exception(error)
            if relaying.cancelled():
                raise UnavailableError("the runtime is closed")
            relaying.result()
        finally:
            if loop.owner.is_here:
                relaying.cancel()


class BlockingRuntime(BlockingCalls):
    """The calls of `Runtime`, blocking. Any number of threads may share it, and their requests batch."""

    def __init__(self, loop: Loop, runtime: Runtime, stack: ExitStack, /) -> None:
        self._parts = loop, runtime
        self._stack = stack
        _stacks.add(stack)
        atexit.register(self.close)

    def count_tokens(self, prompt: Prompt, *, output: object = None, **options: Unpack[Options]) -> int:
        """See `Runtime.count_tokens`."""
        return self._runtime.count_tokens(prompt, output=output, **options)

    def stats(self) -> Stats:
        """See `Runtime.stats`."""
        return self._runtime.stats()

    def close(self) -> None:
        """End open requests with `UnavailableError`, and free the model. Safe to call twice, or in a forked child."""
        atexit.unregister(self.close)
        if self._loop.owner.is_here:
            self._stack.close()

    @property
    def _loop(self) -> Loop:
        return self._parts[0]

    @property
    def _runtime(self) -> Runtime:
        return self._parts[1]
