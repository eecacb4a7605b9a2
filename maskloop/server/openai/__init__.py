"""OpenAI's API, with the fields that llama.cpp and vLLM add to it."""

from collections.abc import Callable
from typing import Any

from maskloop.server.openai import completions, responses
from maskloop.server.openai.requests import OpenAiRequest
from maskloop.server.replies import Translation
from maskloop.server.service import Service

ROUTES: dict[str, tuple[type[OpenAiRequest], Callable[[Any, Service], Translation]]] = {
    "/v1/chat/completions": (completions.ChatRequest, completions.Chat),
    "/v1/completions": (completions.CompletionRequest, completions.Completion),
    "/v1/responses": (responses.ResponseRequest, responses.Response),
}
