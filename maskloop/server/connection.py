"""uvicorn times a connection only between requests. This also ends one that never sends a request, or stops reading."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

from maskloop import limits


class Connection(H11Protocol):
    """h11, unlike httptools, bounds a request's headers."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._look_later((None, 0))

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def _look_later(self, seen: tuple[object, int]) -> None:
        self._watch: asyncio.TimerHandle = self.loop.call_later(limits.IDLE_CONNECTION_SECONDS, self._look, seen)

    def _look(self, before: tuple[object, int]) -> None:
        unsent = self.transport.get_write_buffer_size()
        waits_for_us = self.cycle and not self.cycle.response_complete and not unsent
        seen = ("busy" if waits_for_us else self.cycle, unsent)
        if seen == before and not waits_for_us:
            self.transport.abort()  # Closing would wait to send what it holds.
        else:
            self._look_later(seen)
