"""What the requests of one client share: their ends, and what is known of the replicas that answer them."""

import asyncio
import math
from collections.abc import Callable, Coroutine, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import anyio
from cachetools import TTLCache

from maskloop import limits
from maskloop.errors import UnavailableError, timeout_fault
from maskloop.process.threads import Owner
from maskloop.wire.answers import Replica


class Session:
    """It stands to a bulk runner as a runtime's `Host` does."""

    def __init__(self, most_requests: int) -> None:
        self.owner = Owner()
        self.is_open = True
        self._most_requests = most_requests
        self._scopes: set[anyio.CancelScope] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._idle = asyncio.Event()
        self._replicas: MutableMapping[str, Replica] = TTLCache(most_requests, limits.REPLICA_SECONDS)

    def heard_from(self, replica: Replica) -> None:
        self._replicas[replica.id] = replica

    @property
    def seats(self) -> int:
        """A router doesn't say what is behind it, so these are the seats of the replicas that have answered lately."""
        return sum(replica.seats for replica in self._replicas.values()) or limits.LEAST_SEATS

    def read_ahead(self) -> int:
        """The requests that a bulk call keeps in flight."""
        wanted = max(limits.READ_AHEAD_BATCHES * self.seats, limits.LEAST_IN_FLIGHT)
        taken = sum(replica.max_requests for replica in self._replicas.values()) or wanted
        return min(wanted, taken, self._most_requests)

    def check_open(self) -> None:
        self.owner.check()
        if not self.is_open:
            raise UnavailableError("the connection is closed")

    @contextmanager
    def request(self, timeout: float | None) -> Iterator[None]:
        """Ends the block with `DeadlineError` after `timeout`, or with `UnavailableError` when the session closes."""
        self.check_open()
        scope = anyio.CancelScope(deadline=math.inf if timeout is None else anyio.current_time() + timeout)
        with self._tracking(scope):
            yield
        if scope.cancelled_caught:
            if timeout is not None and self.is_open:
                raise timeout_fault(timeout)
            raise UnavailableError("the connection closed before the answer ended")

    def spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `work` until the session closes. It must not raise."""
        self.check_open()

        async def run() -> None:
            with self._tracking(anyio.CancelScope()):
                await work()

        self._tasks.add(task := asyncio.create_task(run(), name="maskloop request"))
        task.add_done_callback(self._tasks.remove)

    async def aclose(self) -> None:
        """Ends all requests, and waits until they have hung up."""
        self.is_open = False
        for scope in self._scopes:
            scope.cancel()
        with anyio.CancelScope(shield=True):
            while self._scopes:
                self._idle.clear()
                await self._idle.wait()

    @contextmanager
    def _tracking(self, scope: anyio.CancelScope) -> Iterator[None]:
        if not self.is_open:
            scope.cancel()
        self._scopes.add(scope)
        try:
            with scope:
                yield
        finally:
            self._scopes.remove(scope)
            if not self._scopes:
                self._idle.set()
