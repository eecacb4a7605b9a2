"""The routes of OpenAI's API that ask the model. The daemon serves them, and a batch file may name them."""

from collections.abc import Callable
from typing import Any

from maskloop.server.openai import chat, completions, responses
from maskloop.server.openai.requests import Request
from maskloop.server.service import Service
from maskloop.server.translation import Translation

ROUTES: dict[str, tuple[type[Request], Callable[[Any, Service], Translation]]] = {
    "/v1/chat/completions": (chat.ChatRequest, chat.Chat),
    "/v1/completions": (completions.CompletionRequest, completions.Completion),
    "/v1/responses": (responses.ResponseRequest, responses.Response),
}
