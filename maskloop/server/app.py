"""The routes."""

from collections.abc import Callable
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from maskloop.server import openapi
from maskloop.server.accounts import Accounts
from maskloop.server.bodies import Body, Json
from maskloop.server.exchange import Exchange, Translate
from maskloop.server.faults import HttpError
from maskloop.server.guard import Guard
from maskloop.server.ollama import catalogue, generation
from maskloop.server.openai import models
from maskloop.server.openai.routes import ROUTES
from maskloop.server.service import Service

_POSTS: dict[str, tuple[type[Body], Translate]] = {
    **ROUTES,
    "/api/chat": (generation.OllamaChatRequest, generation.chat),
    "/api/generate": (generation.OllamaGenerateRequest, generation.generate),
    "/api/show": (catalogue.OllamaModelRequest, catalogue.show),
    "/api/pull": (catalogue.OllamaModelRequest, catalogue.pull),
}


def _root(service: Service) -> Response:
    """Some of Ollama's clients look for these words."""
    return PlainTextResponse("Ollama is running (as maskloop)")


def _health(service: Service) -> Json:
    """200 while it takes requests, and 503 once it is shutting down."""
    service.check_serving()
    return {"status": "ok"}


def _metrics(service: Service) -> Response:
    """For Prometheus."""
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _openapi(service: Service) -> Json:
    """This document."""
    return openapi.document(_GETS, _POSTS)


_GETS: dict[str, Callable[..., Json | Response]] = {
    "/": _root,
    "/health": _health,
    "/metrics": _metrics,
    "/openapi.json": _openapi,
    "/v1/models": models.listing,
    "/v1/models/{name:path}": models.one,
    "/api/tags": catalogue.tags,
    "/api/ps": catalogue.running,
    "/api/version": catalogue.version,
}


@dataclass(frozen=True)
class _Get:
    service: Service
    read: Callable[..., Json | Response]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self.read(self.service, **scope["path_params"])
        await (reply if isinstance(reply, Response) else JSONResponse(reply))(scope, receive, send)


@dataclass(frozen=True)
class _Post:
    service: Service
    kind: type[Body]
    translate: Translate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Exchange(self.service, scope, receive, send).run(self.kind, self.translate)


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if not isinstance(error, HTTPException):
        return HttpError.of(error).response(path)
    hint = f"; did you mean /v1{path}?" if f"/v1{path}" in _GETS | _POSTS else "; see /openapi.json"
    problem = f"this server has no {request.method} {path:.200}{hint}"
    response = HttpError(error.status_code, "unknown_url", problem).response(path)
    response.headers.update(error.headers or {})
    return response


def build(service: Service, *, on_loopback: bool) -> ASGIApp:
    routes = [Route(path, _Post(service, *post), methods=["POST"]) for path, post in _POSTS.items()]
    routes += [Route(path, _Get(service, read), methods=["GET"]) for path, read in _GETS.items()]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _refuse, HttpError: _refuse})
    return Accounts(Guard(app, service.settings, on_loopback=on_loopback), service.metrics)
