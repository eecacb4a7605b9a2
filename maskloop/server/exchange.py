"""One POST: reads its body, runs what its API makes of that, and cancels it all if the client leaves."""

import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from maskloop import limits
from maskloop.log import logger
from maskloop.server.accounts import CLIENT_LEFT, OUTCOME
from maskloop.server.bodies import Body, Json
from maskloop.server.faults import HttpError
from maskloop.server.service import Service
from maskloop.server.translation import Ask, Translation
from maskloop.types import Result

Translate = Callable[[Any, Service], Translation | Json]
"""Takes a `Body`. Gives JSON if the model is not needed."""


class Exchange:
    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        self._service = service
        self._request = Request(scope, receive)
        self._send = send
        self._streaming: Translation | None = None
        self._error: Exception | None = None
        self._work = anyio.CancelScope()
        self._results: dict[int, Result[Any]] = {}
        self._entered = 0
        self._all_entered = anyio.Event()

    async def run(self, kind: type[Body], translate: Translate) -> None:
        try:
            with self._service.one_more():
                reply = translate(kind.read(await self._body()), self._service)
                await (self._generate(reply) if isinstance(reply, Translation) else self._respond(JSONResponse(reply)))
        except ClientDisconnect:
            self._request.scope[OUTCOME] = CLIENT_LEFT
        except Exception as error:
            await self._fail(error)

    async def _body(self) -> bytes:
        most = self._service.settings.max_body
        too_large = partial(
            HttpError, 413, "request_too_large", f"the body is larger than the limit of {most:,} bytes (--max-body)"
        )
        if int(self._request.headers.get("content-length", 0)) > most:
            raise too_large()
        body = bytearray()
        with anyio.move_on_after(limits.BODY_SECONDS):
            async for piece in self._request.stream():
                body += piece
                if len(body) > most:
                    raise too_large()
            return bytes(body)
        raise HttpError(408, "request_timeout", f"the body did not arrive within {limits.BODY_SECONDS:g} s")

    async def _generate(self, translation: Translation) -> None:
        """The first error ends all of the request's answers."""
        with self._work:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._attempt, self._watch_client)
                for index, ask in enumerate(translation.asks):
                    tasks.start_soon(self._attempt, partial(self._answer, translation, index, ask))
        if self._error:
            raise self._error
        results = [self._results[index] for index in range(len(translation.asks))]
        if translation.streamed:
            await self._emit(translation, translation.closing(results), last=True)
        else:
            await self._respond(JSONResponse(translation.whole(results)))

    async def _attempt(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except Exception as error:
            self._error = self._error or error
            self._work.cancel()

    async def _watch_client(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    async def _answer(self, translation: Translation, index: int, ask: Ask) -> None:
        runtime, started = self._service.runtime, time.monotonic()
        options: Json = {"describe": False, "timeout": self._service.settings.timeout, **ask.options}
        if translation.streamed:
            async with runtime.stream(ask.prompt, output=ask.output, **options) as stream:
                await self._enter(translation)
                async for chunk in stream:
                    await self._emit(translation, translation.chunk(index, chunk))
            await self._emit(translation, translation.result(index, result := stream.result))
        else:
            result = await runtime.generate(ask.prompt, output=ask.output, **options)
        self._service.metrics.answered(result, time.monotonic() - started)
        self._results[index] = result
        if len(self._results) == len(translation.asks):
            self._work.cancel()

    async def _enter(self, translation: Translation) -> None:
        """The stream starts once none of its answers can be refused."""
        self._entered += 1
        if self._entered == len(translation.asks):
            kind = f"{translation.media_type}; charset=utf-8".encode()
            headers = [(b"content-type", kind), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            self._streaming = translation
            await self._emit(translation, translation.opening())
            self._all_entered.set()
        await self._all_entered.wait()

    async def _emit(self, translation: Translation, events: Iterable[Json], *, last: bool = False) -> None:
        body = b"".join(map(translation.frame, events)) + translation.last_word * (last and not self._error)
        if body or last:
            with anyio.move_on_after(limits.UNREAD_SECONDS) as unread:
                await self._send({"type": "http.response.body", "body": body, "more_body": not last})
            if unread.cancelled_caught:
                raise ClientDisconnect

    async def _respond(self, response: JSONResponse) -> None:
        await response(self._request.scope, self._request.receive, self._send)

    async def _fail(self, error: Exception) -> None:
        self._error, fault = error, HttpError.of(error)
        if fault.code == "internal_error":
            logger().error("a request failed unexpectedly", exc_info=error)
        if self._streaming is None:
            await self._respond(fault.response(self._request.scope["path"]))
            return
        self._request.scope[OUTCOME] = fault.status
        with suppress(ClientDisconnect):
            await self._emit(self._streaming, self._streaming.failure(fault), last=True)
