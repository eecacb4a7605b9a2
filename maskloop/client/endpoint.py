"""One exchange with the server, tried again while it is dropped for no fault of its own.

A request changes nothing on the server, so it is always safe to repeat, until a part of its answer has been used.
"""

import json
import math
import random
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

import anyio
import httpx

from maskloop import limits
from maskloop.client import replies
from maskloop.client.address import Address
from maskloop.client.connections import Connections
from maskloop.client.replies import DroppedError
from maskloop.errors import OverloadedError, UnavailableError
from maskloop.log import logger
from maskloop.wire import FIELD, Json

T = TypeVar("T")


class Message(NamedTuple):
    call: str
    """The call, as JSON."""
    opening: str = ""
    """The start of the prompt, by which a router can choose the replica that has it cached."""
    reply_seconds: float | None = None
    """The longest wait for the reply, if the call never waits for the model."""


class Endpoint:
    def __init__(self, address: Address, connections: Connections) -> None:
        self._address = address
        self._connections = connections
        self._model: str | None = None
        self._answered_at = -math.inf
        self.drops = 0
        """How many attempts have been lost. A server that is only full has lost none."""
        self.outage: UnavailableError | None = None
        """The error of a patient request that gave up while no other was answered. The next answer clears it."""

    async def ask(self, message: Message, read: Callable[[Json], T], *, patient: bool) -> T:
        """What `read` makes of the reply. A `patient` call waits for room, and longer for a replica."""

        async def attempt() -> T:
            async with self._post(message, streamed=False) as response:
                own = replies.own_part(replies.parsed(await response.aread(), self._address), self._address)
            with self._reading():
                return read(own)

        return await self._retrying(attempt, patient=patient)

    async def listen(self, message: Message, read: Callable[[Json], Awaitable[T | None]], *, patient: bool) -> T:
        """Gives `read` each event of a stream, and returns what it makes of the last."""
        return await self._retrying(partial(self._follow, message, read), patient=patient)

    async def _follow(self, message: Message, read: Callable[[Json], Awaitable[T | None]]) -> T:
        has_begun, made = False, None
        try:
            async with self._post(message, streamed=True) as response, aclosing(_events(response)) as events:
                if not response.headers.get("content-type", "").startswith("text/event-stream"):
                    raise replies.foreign(self._address, "its reply is not a stream")
                async for event in events:
                    own, has_begun = replies.own_part(replies.parsed(event, self._address), self._address), True
                    with self._reading():
                        made = await read(own)
            if made is None:
                raise DroppedError("its stream ended before the answer did")
        except DroppedError as dropped:
            if not has_begun:
                raise
            if made is None:
                problem = f"the server at {self._address.url} broke off the answer ({dropped})"
                raise UnavailableError(f"{problem}; a stream that has begun is not started again") from None
        return made

    async def _retrying(self, attempt: Callable[[], Awaitable[T]], *, patient: bool) -> T:
        """Only the waits use up patience, and an attempt's first seconds. So a long answer that is lost is tried again.
        A full server uses none while it answers this client's other requests."""
        pause, waited, dropped_at = limits.FIRST_PAUSE_SECONDS, 0.0, math.inf
        while True:
            began = anyio.current_time()
            try:
                value = await attempt()
            except DroppedError as dropped:
                now = anyio.current_time()
                self.drops += dropped.status != 429
                if dropped.status == 429 and self._answered_at > dropped_at:
                    waited, dropped_at = 0, now
                waited, dropped_at = waited + min(now - began, limits.CONNECT_SECONDS), min(dropped_at, now)
                if waited >= self._patience(dropped, patient=patient):
                    raise self._giving_up(dropped, is_outage=patient and self._answered_at < dropped_at) from None
                wait = dropped.retry_after + pause * random.uniform(0.5, 1)
                logger().debug("request dropped", status=dropped.status, wait_ms=round(wait * 1e3))
            else:
                self._answered_at, self.outage = anyio.current_time(), None
                return value
            await anyio.sleep(wait)
            pause, waited = min(2 * pause, limits.LONGEST_PAUSE_SECONDS), waited + wait

    def _patience(self, dropped: DroppedError, *, patient: bool) -> float:
        if dropped.status == 429:
            return limits.FULL_PATIENCE_SECONDS if patient else 0
        if dropped.status is None and self._model is None:
            return limits.FIRST_PATIENCE_SECONDS
        return limits.BULK_PATIENCE_SECONDS if patient else limits.PATIENCE_SECONDS

    def _giving_up(self, dropped: DroppedError, *, is_outage: bool) -> OverloadedError | UnavailableError:
        if dropped.status == 429:
            return OverloadedError(f"the server at {self._address.url} is full ({dropped})")
        hint = "; check the URL, and that `maskloop serve` has loaded its model" if self._model is None else ""
        error = UnavailableError(f"the server at {self._address.url} doesn't answer ({dropped}){hint}")
        if is_outage:
            self.outage = error
        return error

    @asynccontextmanager
    async def _post(self, message: Message, *, streamed: bool) -> AsyncIterator[httpx.Response]:
        if self._model is None:
            async with self._send("GET", "models", None, limits.CONNECT_SECONDS) as response:
                self._model = replies.model_name(replies.parsed(await response.aread(), self._address), self._address)
        # A server that doesn't read our field answers the rest, and is asked for as little as can be.
        chat = {"model": self._model, "messages": [{"role": "user", "content": message.opening}], "max_tokens": 1}
        body = json.dumps(chat | {"stream": streamed, FIELD: message.call}, ensure_ascii=False)
        content = body.encode(errors="backslashreplace")
        async with self._send("POST", "chat/completions", content, message.reply_seconds) as response:
            yield response

    @asynccontextmanager
    async def _send(
        self, method: str, route: str, content: bytes | None, seconds: float | None
    ) -> AsyncIterator[httpx.Response]:
        """A reply whose status is 200. Raises `DroppedError` if the connection fails, then or in the block."""
        headers = {b"content-type": b"application/json", b"user-agent": b"maskloop"}
        if self._address.key:
            headers[b"authorization"] = b"Bearer " + self._address.key.encode()
        waits = {"timeout": {"connect": limits.CONNECT_SECONDS, "read": seconds}}
        url = f"{self._address.url}/{route}"
        request = httpx.Request(method, url, content=content, headers=headers, extensions=waits)
        try:
            async with self._connections.send(request) as response:
                if response.status_code != 200:
                    await response.aread()
                    raise replies.refusal(response, self._address, has_served=self._answered_at > -math.inf)
                yield response
        except (httpx.TransportError, httpx.DecodingError, ssl.SSLError) as error:
            reason = f"{type(error).__name__}: {error}".removesuffix(": ")
            raise DroppedError(self._address.without_key(reason)[: limits.REASON_CHARACTERS]) from None

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, LookupError) as error:
            raise replies.foreign(self._address, "its reply has another form") from error


async def _events(response: httpx.Response) -> AsyncGenerator[str]:
    """The data of each server-sent event. maskloop writes each on one line."""
    async for line in response.aiter_lines():
        if line.startswith("data:") and (data := line.removeprefix("data:").strip()) != "[DONE]":
            yield data
