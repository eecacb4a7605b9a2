"""An actor's inbox. It is unbounded, so sending never waits and works inside a cancelled scope."""

import math
from contextlib import suppress
from typing import Generic, TypeVar

import anyio

M = TypeVar("M")


class Mailbox(Generic[M]):
    def __init__(self) -> None:
        self._sender, self._receiver = anyio.create_memory_object_stream[M](math.inf)

    def send(self, message: M) -> None:
        """A message to an actor that has ended is dropped: it has released, or will, all that it held."""
        with suppress(anyio.ClosedResourceError):
            self._sender.send_nowait(message)

    async def receive(self) -> M:
        return await self._receiver.receive()

    def drain(self) -> list[M]:
        """Every message that is waiting."""
        messages = []
        with suppress(anyio.WouldBlock):
            while True:
                messages.append(self._receiver.receive_nowait())
        return messages

    def __enter__(self) -> None:
        """The owner holds the mailbox open for as long as it runs."""

    def __exit__(self, *_: object) -> None:
        self._sender.close()
        self._receiver.close()
