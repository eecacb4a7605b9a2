"""Gives each request an id, and at its end a line in the log and a count."""

import secrets
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from structlog.contextvars import bound_contextvars

from maskloop.log import logger
from maskloop.server.metrics import Metrics

CLIENT_LEFT = 499
"""As nginx logs it."""
OUTCOME = "maskloop.outcome"
"""In the scope: the status that a stream would have had, if it ended badly after its 200."""

_POLLED = ("/", "/health", "/metrics")


class Accounts:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics
        self._log = logger()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        id_, status, started = secrets.token_hex(8), CLIENT_LEFT, time.monotonic()

        async def sending(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", id_.encode())]
            await send(message)

        with bound_contextvars(request_id=id_):
            try:
                await self._app(scope, receive, sending)
            finally:
                route, seconds = getattr(scope.get("route"), "path", "other"), time.monotonic() - started
                status = scope.get(OUTCOME, status)
                self._metrics.request_ended(route, status, seconds)
                log = self._log.debug if route in _POLLED else self._log.info
                log("http", method=scope["method"], route=route, status=status, total_ms=round(seconds * 1e3, 1))
