"""`generate_many`: keeps the batch full from a lazy source, and yields outcomes as they come."""

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
    Mapping,
)
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import anyio
import anyio.lowlevel

from maskloop import limits
from maskloop.actors.messages import Outcome
from maskloop.actors.request import RequestActor
from maskloop.errors import ArgumentError, UnavailableError
from maskloop.runtime.host import Host
from maskloop.types import Prompt

K = TypeVar("K")

KeyedPrompts = Mapping[K, Prompt] | Iterable[tuple[K, Prompt]]


def pairs(source: KeyedPrompts[K]) -> Iterator[tuple[K, Prompt]]:
    return map(_pair, source.items() if isinstance(source, Mapping) else source)


def _pair(item: Any) -> tuple[Any, Prompt]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise ArgumentError(f"generate_many takes (key, prompt) pairs, not {item!r:.60}; try enumerate(prompts)")
    return item[0], item[1]


async def _async_pairs(
    source: KeyedPrompts[K] | AsyncIterable[tuple[K, Prompt]],
) -> AsyncIterator[tuple[K, Prompt]]:
    if isinstance(source, AsyncIterable):
        async for item in source:
            yield _pair(item)
    else:
        for item in pairs(source):
            yield item


@dataclass(frozen=True)
class _SourceEnded:
    error: BaseException | None


class Many(Generic[K]):
    """The source is read in a task of its own, so a source that waits doesn't hold back finished answers."""

    def __init__(self, host: Host, submit: Callable[[Prompt], RequestActor]) -> None:
        self._host = host
        self._submit = submit
        self._unyielded: dict[RequestActor, None] = {}
        self._window = anyio.Semaphore(limits.READ_AHEAD)
        self._events: asyncio.Queue[tuple[K, RequestActor] | _SourceEnded] = asyncio.Queue()
        self._reading = anyio.CancelScope()

    async def run(self, source: KeyedPrompts[K] | AsyncIterable[tuple[K, Prompt]]) -> AsyncGenerator[tuple[K, Outcome]]:
        """If the source fails, its error is raised after the answers to what it gave."""
        self._host.spawn(partial(self._read, _async_pairs(source)))
        ended = None
        try:
            while ended is None or self._unyielded:
                self._host.owner.check()
                event = await self._events.get()
                if isinstance(event, _SourceEnded):
                    ended = event
                    continue
                key, request = event
                del self._unyielded[request]
                self._window.release()
                assert request.answer.outcome is not None
                yield key, request.answer.outcome
            if ended.error:
                raise ended.error
        finally:
            if self._host.owner.is_here:
                await self._cancel()

    async def _cancel(self) -> None:
        self._reading.cancel()
        for request in self._unyielded:
            request.cancel()
        with anyio.CancelScope(shield=True):
            for request in list(self._unyielded):
                await request.answer.wait()

    async def _read(self, source: AsyncIterator[tuple[K, Prompt]]) -> None:
        failure: BaseException | None = UnavailableError("the runtime closed before all the prompts were read")
        try:
            with self._reading:
                await self._window.acquire()
                async for key, prompt in source:
                    await self._host.room()
                    await anyio.lowlevel.checkpoint_if_cancelled()
                    request = self._submit(prompt)
                    self._unyielded[request] = None
                    request.answer.on_end = partial(self._events.put_nowait, (key, request))
                    await self._window.acquire()
            failure = None
        except (Exception, asyncio.CancelledError) as error:
            # A source can raise CancelledError of its own. Let through, that would cancel the whole runtime.
            if self._host.is_open:
                failure = error
        finally:
            self._events.put_nowait(_SourceEnded(failure))
