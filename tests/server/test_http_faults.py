"""Failures that a real model can't be made to have at will. The application is real, and its runtime is scripted."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager
from dataclasses import replace

import anyio
import httpx
import pytest
import uvicorn

from maskloop import BudgetError, ModelError, OverloadedError, UnavailableError, limits
from maskloop.runtime.open import ModelInfo
from maskloop.server import app
from maskloop.server.daemon import Connection
from maskloop.server.settings import Settings
from maskloop.server.state import ServerState
from maskloop.testing import CutOff, scripted
from tests.server.test_daemon import ROUTES, body, message_of

MODEL = ModelInfo(
    name="m",
    digest="0" * 64,
    fingerprint="",
    quantize=None,
    modified=0,
    architecture="llama",
    dimensions={},
    parameters=0,
    precision="float32",
    weight_bytes=0,
    on_gpu=False,
    thinks=False,
    sees_images=False,
    sampling={},
)


@asynccontextmanager
async def client_of(*answers, model=MODEL, **settings):
    async with scripted(answers)._rig() as runtime:
        runtime._model_info = lambda: model
        application = app.build(ServerState([runtime], Settings.model_construct(**settings)), on_loopback=True)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(application), base_url="http://localhost") as client:
            yield client


@pytest.mark.parametrize("route", ROUTES)
async def test_a_step_that_fails_ends_a_stream_with_an_error_event(route):
    failing = CutOff("Hello", ModelError("the step failed"))
    async with client_of(failing, failing, "Fine") as client:
        streamed = await client.post(route, json=body(route, "Hi", stream=True))
        events = [json.loads(line.removeprefix("data: ")) for line in streamed.text.splitlines() if "{" in line]
        assert ("Hell" in streamed.text, "[DONE]" in streamed.text) == (True, False)
        assert "the step failed" in str(next(event["error"] for event in events if "error" in event))
        assert message_of(await client.post(route, json=body(route, "Hi")), 500) == "the step failed"
        assert "Fine" in (await client.post(route, json=body(route, "Hi"))).text


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("error", "status"), [(BudgetError, 400), (OverloadedError, 429), (UnavailableError, 503), (TimeoutError, 504)]
)
async def test_a_refusal_is_a_status_even_for_a_stream(route, error, status):
    async with client_of(error("because")) as client:
        refusal = await client.post(route, json=body(route, "Hi", stream=True))
    assert (message_of(refusal, status), "retry-after" in refusal.headers) == ("because", status in (429, 503))


async def test_an_unexpected_error_tells_the_client_nothing_of_the_server():
    async with client_of(KeyError("/secret/path")) as client:
        assert "secret" not in message_of(await client.post(ROUTES[0], json=body(ROUTES[0], "Hi")), 500)


async def test_a_body_that_never_ends_is_given_up(monkeypatch):
    async def stalled():
        yield b"{"
        await anyio.sleep_forever()

    monkeypatch.setattr(limits, "BODY_SECONDS", 0)
    async with client_of() as client:
        assert "did not arrive" in message_of(await client.post(ROUTES[3], content=stalled()), 408)


async def test_bodies_may_be_large_only_for_a_model_that_sees_and_only_a_few_at_once(monkeypatch):
    large = json.dumps(body(ROUTES[0], "Hi")).encode() + b" " * limits.BODY_BYTES
    seer, arrived, go_on = replace(MODEL, sees_images=True), anyio.Event(), anyio.Event()

    async def held():
        yield large
        arrived.set()
        await go_on.wait()

    for settings in ({}, {"model": seer, "max_body": limits.BODY_BYTES}):
        async with client_of(**settings) as client:
            assert "--max-body" in message_of(await client.post(ROUTES[0], content=large), 413)
    monkeypatch.setattr(limits, "LARGE_BODIES", 1)
    async with client_of("Small", "First", "Later", model=seer) as client:
        first = asyncio.create_task(client.post(ROUTES[0], content=held()))
        await arrived.wait()
        assert "large requests" in message_of(await client.post(ROUTES[0], content=large), 429)
        assert "Small" in (await client.post(ROUTES[0], json=body(ROUTES[0], "Hi"))).text
        go_on.set()
        assert "First" in (await first).text
        assert "Later" in (await client.post(ROUTES[0], content=large)).text


@pytest.mark.parametrize("sent", [b"", b"GET / HTTP/1.1\r\nHo", b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"])
async def test_a_client_that_sends_no_request_or_reads_no_reply_is_dropped(monkeypatch, sent):
    async def flood(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": bytes(2**25)})

    class Watched(Connection):
        def connection_lost(self, exc):
            super().connection_lost(exc)
            lost.set()

    monkeypatch.setattr(limits, "IDLE_CONNECTION_SECONDS", 0.05)
    config, lost = uvicorn.Config(flood, log_config=None), asyncio.Event()
    loop, state = asyncio.get_running_loop(), uvicorn.Server(config).server_state
    async with await loop.create_server(lambda: Watched(config, state, {}), "127.0.0.1") as server:
        with socket.create_connection(server.sockets[0].getsockname()) as client:
            client.sendall(sent)
            await asyncio.wait_for(lost.wait(), 60)
    assert not state.connections
