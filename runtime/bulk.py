"""Many requests from one call: the runner that keeps the batch full, and the two ways of feeding it.

`generate_many` and `maskloop batch` feed it from a lazy source. The daemon gives it all the samples of a request.
"""

import asyncio
import math
import secrets
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import aclosing, contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import anyio
import anyio.lowlevel

from maskloop import limits
from maskloop.actors.request import RequestActor
from maskloop.errors import ArgumentError, MaskloopError, UnavailableError
from maskloop.process.threads import Owner
from maskloop.runtime.host import Host
from maskloop.runtime.intake.messages import snapshot
from maskloop.runtime.intake.options import Options
from maskloop.runtime.intake.request import PreparedRequest
from maskloop.types import Prompt, Result

if TYPE_CHECKING:
    from maskloop.runtime.api import Runtime

K = TypeVar("K")
T = TypeVar("T")

KeyedPrompts = Mapping[K, Prompt] | Iterable[tuple[K, Prompt]]
PromptSource = KeyedPrompts[K] | AsyncIterable[tuple[K, Prompt]]
KeyedOutcome = tuple[K, Result[Any] | MaskloopError]


@dataclass(frozen=True)
class BulkItem(Generic[T]):
    """One piece of a bulk call's work. It counts against the read-ahead until its value has been yielded."""

    run: Callable[[], Awaitable[T]]
    answers: int = 1
    nbytes: int = 0
    needs_seat: bool = False
    """A timeout includes queueing, so an item that has one need not start while earlier items fill every seat."""


class BulkHost(Protocol):
    """What answers a runner's items: a runtime's `Host`, or a client's session with a server."""

    owner: Owner

    @property
    def is_open(self) -> bool: ...

    @property
    def seats(self) -> int: ...

    def spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None: ...


class BulkRunner(Generic[T]):
    """Runs the items of one call's lazy source at once, and yields their values in order of completion. The source is
    read in a task of its own, so one that waits doesn't hold back finished items."""

    def __init__(self, host: BulkHost, read_ahead: Callable[[], float] | None = None) -> None:
        self._read_ahead = read_ahead
        self._host = host
        self._held: dict[asyncio.Task[T | None], tuple[BulkItem[T], anyio.CancelScope]] = {}
        self._answers = self._nbytes = 0
        self._released = asyncio.Event()
        self._ended: asyncio.Queue[asyncio.Task[Any] | None] = asyncio.Queue()
        """Each task as it ends, and None when the source does."""
        self._reading = anyio.CancelScope()
        self._source_error: BaseException | None = None

    @property
    def read_ahead(self) -> float:
        """The source is read while the items that are held have fewer answers than this."""
        return self._read_ahead() if self._read_ahead else limits.READ_AHEAD_BATCHES * self._host.seats

    async def run(self, source: AsyncIterable[BulkItem[T]]) -> AsyncGenerator[T]:
        """An item's error is raised at once, and the source's error after the values of the items that it gave. However
        the generator ends, it cancels the items that are still running and waits for them."""
        self._host.spawn(partial(self._read, source))
        is_reading = True
        try:
            while is_reading or self._held:
                self._host.owner.check()
                if (task := await self._ended.get()) is None:
                    is_reading = False
                    continue
                item, _ = self._held.pop(task)
                self._answers -= item.answers
                self._nbytes -= item.nbytes
                self._released.set()
                yield task.result()
            if self._source_error:
                raise self._source_error
        finally:
            if self._host.owner.is_here:
                await self._cancel()

    async def _read(self, source: AsyncIterable[BulkItem[T]]) -> None:
        """Unless an item `needs_seat`, it starts with no wait, so the source may already have begun its work."""
        self._source_error = UnavailableError("the runtime closed before all the prompts were read")
        try:
            with self._reading:
                async for item in source:
                    if item.needs_seat:
                        await self._wait_for_room(self._host.seats)
                    self._start(item)
                    await self._wait_for_room(self.read_ahead)
            self._source_error = None
        except (Exception, asyncio.CancelledError) as error:
            # A source can raise CancelledError of its own. Let through, that would cancel the whole runtime.
            if self._host.is_open:
                self._source_error = error
        finally:
            self._ended.put_nowait(None)

    async def _wait_for_room(self, answers: float) -> None:
        while self._answers >= answers or self._nbytes >= limits.READ_AHEAD_BYTES:
            self._released.clear()
            await self._released.wait()

    def _start(self, item: BulkItem[T]) -> None:
        """The task is not the host's, so that an item can still report its error when the runtime closes."""
        scope = anyio.CancelScope()  # Unlike `Task.cancel`, it lets the item start, and respects its shields.
        if self._reading.cancel_called:
            scope.cancel()

        async def run() -> T | None:
            with scope:
                return await item.run()
            return None

        def ended(task: asyncio.Task[T | None]) -> None:
            if not task.cancelled():
                task.exception()  # Only the first error is raised, and asyncio would log the others.
            self._ended.put_nowait(task)

        task = asyncio.create_task(run(), name="maskloop request")
        task.add_done_callback(ended)
        self._held[task] = item, scope
        self._answers += item.answers
        self._nbytes += item.nbytes

    async def _cancel(self) -> None:
        self._reading.cancel()
        for _, scope in self._held.values():
            scope.cancel()
        if self._held:
            with anyio.CancelScope(shield=True):
                await asyncio.wait(self._held)


async def submitted(
    prompts: PromptSource[K], host: Host, submit: Callable[[Prompt], RequestActor]
) -> AsyncGenerator[BulkItem[KeyedOutcome[K]]]:
    """The items of `generate_many`. Each prompt is submitted as it is read, once the runtime has room for it."""

    async def outcome(key: K, request: RequestActor) -> KeyedOutcome[K]:
        async with request as answer:
            await answer.wait()
        assert answer.outcome is not None
        return key, answer.outcome

    async for key, prompt in each_pair(prompts):
        await host.device.room()
        await anyio.lowlevel.checkpoint_if_cancelled()
        yield BulkItem(partial(outcome, key, submit(prompt)), nbytes=characters(prompt))


async def each_pair(prompts: PromptSource[K]) -> AsyncGenerator[tuple[K, Prompt]]:
    async for pair in prompts if isinstance(prompts, AsyncIterable) else _one_by_one(pairs(prompts)):
        yield _pair(pair)


def pairs(prompts: KeyedPrompts[K]) -> Iterator[tuple[K, Prompt]]:
    return map(_pair, prompts.items() if isinstance(prompts, Mapping) else prompts)


async def run_all(
    runtime: "Runtime", calls: Sequence[Callable[[], Awaitable[T]]], *watchers: Callable[[], Awaitable[None]]
) -> list[T]:
    """The values of `calls`, in order. They all start at once, and the first error from one or a watcher ends all."""
    values: dict[int, T] = {}

    async def keep(index: int) -> None:
        values[index] = await calls[index]()

    items = [*map(BulkItem, watchers), *(BulkItem(partial(keep, index)) for index in range(len(calls)))]
    async with aclosing(BulkRunner[None](runtime._host, lambda: math.inf).run(_one_by_one(items))) as endings:
        while len(values) < len(calls):
            await anext(endings)
    return [values[index] for index in range(len(calls))]


@contextmanager
def one_call(runtime: "Runtime", caller: tuple[str, ...], answers: int) -> Iterator["Runtime"]:
    """A view whose requests share one call's part of the seats. Their logprobs count in the budget until it closes."""
    with runtime._host.call(caller, answers) as party:
        view = copy(runtime)
        view._party = party
        yield view


def one_prompt(runtime: "Runtime", prompt: Prompt, output: object, options: Options) -> "Runtime":
    """A view whose requests are all samples of `prompt`, which is tokenised once. Each gives a `seed` and `timeout`."""
    prompt, preparing = snapshot(prompt), anyio.Lock()
    shared: PreparedRequest | MaskloopError | None = None

    async def prepare(_prompt: Prompt, _output: object, own: Options) -> PreparedRequest:
        nonlocal shared
        async with preparing:
            try:
                shared = shared or await runtime._prepare(prompt, output, options)
            except MaskloopError as error:
                shared = error
        if isinstance(shared, MaskloopError):
            raise shared
        seed = secrets.randbits(64) if (given := own.get("seed")) is None else given % 2**64
        return replace(shared, row=replace(shared.row, sampling=replace(shared.row.sampling, seed=seed)))

    view = copy(runtime)
    view._prepare = prepare
    return view


def _pair(item: Any) -> tuple[Any, Prompt]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise ArgumentError(f"generate_many takes (key, prompt) pairs, not {item!r:.60}; try enumerate(prompts)")
    return item[0], item[1]


async def _one_by_one(items: Iterable[T]) -> AsyncGenerator[T]:
    for item in items:
        yield item


def characters(prompt: object, keys: Sequence[str] = ("content", "text")) -> int:
    """The characters in a prompt's messages and in their text parts. The prompt has not been validated yet."""
    if keys and isinstance(prompt, list | tuple):
        return sum(characters(each.get(keys[0]), keys[1:]) for each in prompt if isinstance(each, Mapping))
    return len(prompt) if isinstance(prompt, str) else 0
