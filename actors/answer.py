"""Where a request's answer waits for its caller.

It is a buffer and an event, not a stream: a native cancel of a task that waits on a memory stream can lose
the item that was just sent to it.
"""

from collections.abc import Callable
from typing import Any

import anyio

from maskloop import limits
from maskloop.errors import MaskloopError
from maskloop.process.owner import Owner
from maskloop.types import Chunk, Result

Outcome = Result[Any] | MaskloopError


class Answer:
    """RequestActor writes it, and the caller reads it."""

    def __init__(self) -> None:
        self.started = False
        """The request has been admitted, and has its grammar."""
        self.chunks: list[Chunk] = []
        self.outcome: Outcome | None = None
        self.on_end: Callable[[], None] | None = None
        self.on_catching_up: Callable[[], None] | None = None
        self.owner = Owner()
        self._read = 0
        self._changed: anyio.Event | None = None

    @property
    def unread(self) -> int:
        return len(self.chunks) - self._read

    def start(self) -> None:
        self.started = True
        self._wake()

    def write(self, chunk: Chunk | None) -> None:
        if chunk:
            self.chunks.append(chunk)
            self._wake()

    def end(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self._wake()
        on_end, self.on_end, self.on_catching_up = self.on_end, None, None
        if on_end:
            on_end()

    def read(self) -> Chunk:
        """The next unread chunk."""
        self._read += 1
        if self.on_catching_up and self.unread <= limits.UNREAD_CHUNKS // 2:
            self.on_catching_up()
            self.on_catching_up = None
        return self.chunks[self._read - 1]

    async def wait(self, until: Callable[[], bool] = lambda: False) -> None:
        """Return once `until()` holds or the request has ended."""
        self.owner.check()
        while self.outcome is None and not until():
            self._changed = self._changed or anyio.Event()
            await self._changed.wait()

    def _wake(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None
