"""OpenAI's API, with the fields that llama.cpp and vLLM add to it."""

from collections.abc import Callable
from typing import Any

from maskloop.server.bodies import Json
from maskloop.server.openai import completions, responses
from maskloop.server.openai.requests import OpenAiRequest
from maskloop.server.replies import Translation
from maskloop.server.service import Service

ROUTES: dict[str, tuple[type[OpenAiRequest], Callable[[Any, Service], Translation]]] = {
    "/v1/chat/completions": (completions.ChatRequest, completions.Chat),
    "/v1/completions": (completions.CompletionRequest, completions.Completion),
    "/v1/responses": (responses.ResponseRequest, responses.Response),
}


def list_models(service: Service) -> Json:
    """The model, once for each of its names."""
    return {"object": "list", "data": [get_model(service, name) for name in service.names]}


def get_model(service: Service, name: str) -> Json:
    """The model, under one of its names."""
    return {
        "id": service.name(name),
        "object": "model",
        "created": service.started,
        "owned_by": "maskloop",
        "max_model_len": service.runtime.stats().context,
    }
