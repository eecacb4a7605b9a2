"""Where a request's answer waits for its caller.

It is a buffer and an event, not a stream: a native cancel of a task that waits on a memory stream can lose
the item that was just sent to it.
"""

from collections.abc import Callable
from typing import Any

import anyio

from maskloop.errors import MaskloopError
from maskloop.types import Result

Outcome = Result[Any] | MaskloopError


class Answer:
    """RequestActor writes it, and the caller reads it."""

    def __init__(self) -> None:
        self.started = False
        """The request has been admitted, and has its grammar."""
        self.pieces: list[str] = []
        self.outcome: Outcome | None = None
        self.on_end: Callable[[], None] | None = None
        self._changed: anyio.Event | None = None

    def start(self) -> None:
        self.started = True
        self._wake()

    def write(self, text: str) -> None:
        if text:
            self.pieces.append(text)
            self._wake()

    def end(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self._wake()
        if self.on_end:
            self.on_end()
            self.on_end = None

    async def wait(self, until: Callable[[], bool] = lambda: False) -> None:
        """Return once `until()` holds or the request has ended."""
        while self.outcome is None and not until():
            self._changed = self._changed or anyio.Event()
            await self._changed.wait()

    def _wake(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None
