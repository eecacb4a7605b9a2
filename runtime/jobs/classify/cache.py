"""A cache of work that callers on any thread or event loop share."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

from cachetools import LRUCache

T = TypeVar("T")


class SharedCache(Generic[T]):
    """The first caller to miss does the work in its own task, and the others wait for it.

    So no work outlives its caller. If that caller is cancelled or fails, nothing is kept, and one of those who waited
    does the work instead: nobody gets another's error.
    """

    def __init__(self, size: int) -> None:
        self._kept = LRUCache[Hashable, T](size)
        self._running: dict[Hashable, Future[T | None]] = {}
        self._lock = threading.Lock()

    async def get(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        while True:
            with self._lock:
                if key in self._kept:
                    return self._kept[key]
                if (running := self._running.get(key)) is None:
                    running = self._running[key] = Future()
                    # A running future can't be cancelled, so a waiter that leaves doesn't end the others' wait.
                    running.set_running_or_notify_cancel()
                    break
            if (found := await asyncio.wrap_future(running)) is not None:
                return found
        found = None
        try:
            return (found := await work())
        finally:
            with self._lock:
                del self._running[key]
                if found is not None:
                    self._kept[key] = found
            running.set_result(found)
