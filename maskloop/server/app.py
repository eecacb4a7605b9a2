"""The daemon's routes, and the OpenAPI document that is made from them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic.json_schema import JsonSchemaMode, models_json_schema
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route, compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from maskloop.server.bodies import Body, Json
from maskloop.server.exchange import Exchange, Translate
from maskloop.server.faults import HttpError
from maskloop.server.guard import CALLER, AccessGuard
from maskloop.server.monitoring import AccessLog
from maskloop.server.ollama import models as ollama
from maskloop.server.openai import models as openai
from maskloop.server.openai.responses import stored
from maskloop.server.posts import POSTS
from maskloop.server.state import ServerState

_STREAMS = {"/v1/": "text/event-stream", "/api/": "application/x-ndjson"}


def _root(state: ServerState) -> Response:
    """Some of Ollama's clients check for these words."""
    return PlainTextResponse("Ollama is running (as maskloop)")


def _health(state: ServerState) -> Json:
    """200 while it takes requests, and 503 once it is shutting down."""
    state.check_serving()
    return {"status": "ok"}


def _metrics(state: ServerState) -> Response:
    """Metrics for Prometheus."""
    return Response(generate_latest(state.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _openapi(state: ServerState) -> Json:
    """This document."""
    kinds: list[tuple[type[Body], JsonSchemaMode]] = [(kind, "validation") for kind, _ in POSTS.values()]
    references, schemas = models_json_schema(kinds, ref_template="#/components/schemas/{model}")
    paths: Json = {}
    reads = [(route, "GET", read) for route, read in _GETS.items()]
    for route, method, read in [*reads, *((_STORED_PATH, *each) for each in _STORED.items())]:
        _, path, names = compile_path(route)
        parameters = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names]
        paths.setdefault(path, {})[method.lower()] = _operation(read.__doc__, ["text/plain"]) | {
            "parameters": parameters
        }
    for path, (kind, translate) in POSTS.items():
        body = {"required": True, "content": {"application/json": {"schema": references[kind, "validation"]}}}
        streams = [media for prefix, media in _STREAMS.items() if path.startswith(prefix)]
        paths[path] = {"post": _operation(translate.__doc__, streams) | {"requestBody": body}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "maskloop", "version": version("maskloop")},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{}, {"key": []}],
    }


_GETS: dict[str, Callable[..., Json | Response]] = {
    "/": _root,
    "/health": _health,
    "/metrics": _metrics,
    "/openapi.json": _openapi,
    "/v1/models": openai.list_models,
    "/v1/models/{name:path}": openai.get_model,
    "/api/tags": ollama.tags,
    "/api/ps": ollama.running,
    "/api/version": ollama.version,
}


_STORED_PATH = "/v1/responses/{response_id}"
_STORED: dict[str, Callable[..., Json | Response]] = {"GET": stored.get_response, "DELETE": stored.delete_response}


async def _stored(state: ServerState, request: Request) -> Response:
    if request.query_params.get("stream", "false").lower() != "false":
        raise HttpError(400, "unsupported_parameter", "a stored response can't be streamed again", "stream")
    use = _STORED.get(request.method, stored.get_response)
    return _as_response(use(state.service(None, request.scope[CALLER]), **request.path_params))


async def _get(state: ServerState, read: Callable[..., Json | Response], request: Request) -> Response:
    return _as_response(read(state, **request.path_params))


def _as_response(reply: Json | Response) -> Response:
    return reply if isinstance(reply, Response) else JSONResponse(reply)


@dataclass(frozen=True)
class _Post:
    state: ServerState
    kind: type[Body]
    translate: Translate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Exchange(self.state, scope, receive, send).run(self.kind, self.translate)


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if not isinstance(error, HTTPException):
        return HttpError.of(error).response(path)
    hint = f"; did you mean /v1{path}?" if f"/v1{path}" in _GETS | POSTS else "; see /openapi.json"
    problem = f"this server has no {request.method} {path:.200}{hint}"
    response = HttpError(error.status_code, "unknown_url", problem).response(path)
    response.headers.update(error.headers or {})
    return response


def build(state: ServerState, *, on_loopback: bool) -> ASGIApp:
    routes = [Route(path, _Post(state, *post), methods=["POST"]) for path, post in POSTS.items()]
    routes += [Route(path, partial(_get, state, read), methods=["GET"]) for path, read in _GETS.items()]
    routes.append(Route(_STORED_PATH, partial(_stored, state), methods=list(_STORED)))
    app = Starlette(routes=routes, exception_handlers={HTTPException: _refuse, HttpError: _refuse})
    return AccessLog(AccessGuard(app, state.settings, on_loopback=on_loopback), state.metrics)


def _operation(summary: str | None, other_media: list[str]) -> Json:
    schema = {"type": "object", "required": ["error"], "properties": {"error": {"type": ["object", "string"]}}}
    error = {"application/json": {"schema": schema}}
    answer: Json = {"application/json": {"schema": {"type": "object"}}} | {media: {} for media in other_media}
    return {
        "summary": (summary or "").partition("\n")[0],
        "responses": {
            "200": {"description": "The answer, in the shape of the route's API", "content": answer},
            "default": {"description": "An error, in that API's shape", "content": error},
        },
    }
