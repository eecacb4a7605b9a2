"""The OpenAPI document, made from the routes and their models."""

from collections.abc import Mapping
from importlib.metadata import version

from pydantic.json_schema import models_json_schema
from starlette.routing import compile_path

from maskloop.server.bodies import Body, Json

_STREAMS = {"/v1/": "text/event-stream", "/api/": "application/x-ndjson"}


def document(gets: Mapping[str, object], posts: Mapping[str, tuple[type[Body], object]]) -> Json:
    references, schemas = models_json_schema(
        [(kind, "validation") for kind, _ in posts.values()], ref_template="#/components/schemas/{model}"
    )
    paths: Json = {}
    for route, read in gets.items():
        _, path, names = compile_path(route)
        parameters = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names]
        paths[path] = {"get": _operation(read.__doc__, ["text/plain"]) | {"parameters": parameters}}
    for path, (kind, translate) in posts.items():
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


def _operation(summary: str | None, other_media: list[str]) -> Json:
    an_object: Json = {"schema": {"type": "object"}}
    error = {
        "schema": {"type": "object", "required": ["error"], "properties": {"error": {"type": ["object", "string"]}}}
    }
    answer: Json = {"application/json": an_object} | {media: {} for media in other_media}
    return {
        "summary": (summary or "").partition("\n")[0],
        "responses": {
            "200": {"description": "The answer, as OpenAI or Ollama gives it", "content": answer},
            "default": {"description": "An error, in that API's shape", "content": {"application/json": error}},
        },
    }
