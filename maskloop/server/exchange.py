"""One POST: reads its body, runs what its API makes of that, and cancels it all if the client leaves.

A disconnect goes unseen if the client has pipelined another request behind this one.
"""

import itertools
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from maskloop import limits
from maskloop.log import logger
from maskloop.runtime.bulk import one_call, run_all
from maskloop.server.bodies import Body, Json
from maskloop.server.faults import HttpError
from maskloop.server.guard import CALLER, Caller
from maskloop.server.monitoring import CLIENT_LEFT, OUTCOME
from maskloop.server.replies import SampleCall, Translation, parts, pieces
from maskloop.server.service import Service
from maskloop.server.state import ServerState
from maskloop.types import Result

Reply = Translation | Json | Callable[[], Awaitable[Json]]
Translate = Callable[[Any, Service], Reply]
"""Translates a route's `Body`. If the model is not needed, it gives the reply's JSON, or the work that makes it."""


class Exchange:
    def __init__(self, state: ServerState, scope: Scope, receive: Receive, send: Send) -> None:
        self._state = state
        self._request = Request(scope, receive)
        self._send = send
        self._caller: Caller = scope[CALLER]
        self._writing = anyio.Lock(fast_acquire=True)
        self._streaming: Translation | None = None
        self._entered: set[int] = set()
        self._all_entered = anyio.Event()

    async def run(self, kind: type[Body], translate: Translate) -> None:
        try:
            self._state.check_serving()
            # The request counts as open before its body is read, so that the bodies in memory are bounded too.
            with self._state.holding(self._caller.account, 1), ExitStack() as held:
                service, reply = self._translated(kind.read(await self._body(held)), translate)
                if callable(reply):
                    (reply,) = await run_all(service.runtime, [reply], self._watch_client)
                await (self._generate(service, reply) if isinstance(reply, Translation) else self._respond(reply))
        except ClientDisconnect:
            self._request.scope[OUTCOME] = CLIENT_LEFT
        except Exception as error:
            await self._fail(error)

    def _translated(self, body: Body, translate: Translate) -> tuple[Service, Reply]:
        service = self._state.service(body.model, self._caller)
        return service, translate(body, service)

    async def _body(self, held: ExitStack) -> bytes:
        most, usual = self._state.settings.max_body, self._state.usual_body
        problem = f"the body is larger than the limit of {most:,} bytes (--max-body)"
        if int(self._request.headers.get("content-length", 0)) > most:
            raise HttpError(413, "request_too_large", problem)
        body = bytearray()
        with anyio.move_on_after(limits.BODY_SECONDS):
            async for piece in self._request.stream():
                body += piece
                if len(body) > most:
                    raise HttpError(413, "request_too_large", problem)
                if len(body) - len(piece) <= usual < len(body):
                    held.enter_context(self._state.holding_large_body())
            return bytes(body)
        raise HttpError(408, "request_timeout", f"the body did not arrive within {limits.BODY_SECONDS:g} s")

    async def _generate(self, service: Service, translation: Translation) -> None:
        """The first error, or the client's leaving, ends all of the request's answers."""
        account = self._caller.account
        with (
            self._state.holding(account, translation.count - 1, held=1),
            service.runtime._host.keeping_alive(service.keep_alive),
            one_call(service.runtime, (account,), translation.count) as runtime,
        ):
            samples = translation.samples(runtime, {"timeout": service.settings.timeout}, salt=self._caller.salt)
            answers = [partial(self._answer, service, translation, *numbered) for numbered in enumerate(samples)]
            results = await run_all(runtime, answers, self._watch_client)
            if translation.streamed:
                await self._emit(translation, translation.closing(results), translation.end_marker, last=True)
            else:
                await self._respond(translation.whole(results))

    async def _watch_client(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    async def _answer(self, service: Service, translation: Translation, index: int, sample: SampleCall) -> Result[Any]:
        started = time.monotonic()
        if translation.streamed:
            async with sample.runtime.stream(**sample.arguments) as stream:
                await self._enter(translation, sample.prompt_index)
                async for chunk in stream:
                    await self._emit(translation, translation.chunk(index, chunk))
            await self._emit(translation, translation.result(index, result := stream.result))
        else:
            result = await sample.runtime.generate(**sample.arguments)
        self._state.metrics.answered(service.names[0], result, time.monotonic() - started)
        return result

    async def _enter(self, translation: Translation, prompt_index: int) -> None:
        """The stream starts once none of its prompts can be refused."""
        is_last = prompt_index not in self._entered and len(self._entered) + 1 == len(translation.asks)
        self._entered.add(prompt_index)
        if is_last:
            kind = f"{translation.media_type}; charset=utf-8".encode()
            headers = [(b"content-type", kind), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            self._streaming = translation
            await self._emit(translation, translation.opening())
            self._all_entered.set()
        await self._all_entered.wait()

    async def _emit(
        self, translation: Translation, events: Iterable[Json], ending: bytes = b"", *, last: bool = False
    ) -> None:
        framed = [translation.frame(event) for event in events]
        await self._write(pieces(itertools.chain(*framed, [ending])), last=last)

    async def _respond(self, reply: Json | Response) -> None:
        """Sends a whole reply. One of several pieces goes without a Content-Length, which is not known yet."""
        if not isinstance(reply, Response):
            rest = pieces(parts(reply))
            if len(start := list(itertools.islice(rest, 2))) > 1:
                headers = [(b"content-type", b"application/json")]
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
                return await self._write(itertools.chain(start, rest), last=True)
            reply = Response(start[0], media_type="application/json")
        return await reply(self._request.scope, self._request.receive, self._send)

    async def _write(self, body: Iterator[bytes], *, last: bool) -> None:
        """An event that is begun is finished, whatever ends the stream. The next waits for the client to read."""
        async with self._writing:
            with anyio.CancelScope(shield=True):
                began = time.thread_time()
                for piece in body:
                    worked = time.thread_time() - began
                    await self._send({"type": "http.response.body", "body": piece, "more_body": True})
                    if len(piece) >= limits.REPLY_PIECE_BYTES:  # The model and other callers need the GIL too.
                        await anyio.sleep(worked * limits.REST_FACTOR if self._state.device.is_busy else 0)
                    began = time.thread_time()
                if last:
                    await self._send({"type": "http.response.body", "body": b"", "more_body": False})

    async def _fail(self, error: Exception) -> None:
        fault = HttpError.of(error)
        if fault.code == "internal_error":
            logger().error("a request failed unexpectedly", exc_info=error)
        if self._streaming is None:
            await self._respond(fault.response(self._request.scope["path"]))
        else:
            self._request.scope[OUTCOME] = fault.status
            await self._emit(self._streaming, self._streaming.failure(fault), last=True)
