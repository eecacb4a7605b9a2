"""OpenAI's API, with the fields that llama.cpp and vLLM add to it."""

from collections.abc import Awaitable, Callable
from typing import Any

from maskloop.server.bodies import Json
from maskloop.server.openai import completions
from maskloop.server.openai.requests import OpenAiRequest
from maskloop.server.openai.responses import input_tokens
from maskloop.server.openai.responses.answer import Response
from maskloop.server.openai.responses.request import ResponseRequest
from maskloop.server.replies import Translation
from maskloop.server.service import Service

ROUTES: dict[str, tuple[type[OpenAiRequest], Callable[[Any, Service], Translation]]] = {
    "/v1/chat/completions": (completions.ChatRequest, completions.Chat),
    "/v1/completions": (completions.CompletionRequest, completions.Completion),
    "/v1/responses": (ResponseRequest, Response),
}
"""The routes that generate, which `maskloop batch` takes too."""

COUNTS: dict[str, tuple[type[OpenAiRequest], Callable[[Any, Service], Callable[[], Awaitable[Json]]]]] = {
    "/v1/responses/input_tokens": (ResponseRequest, input_tokens.count),
}
