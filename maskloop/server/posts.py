"""The routes that take a body, each with the kind of its body and what translates that."""

from maskloop.server import calls, openai
from maskloop.server.bodies import Body
from maskloop.server.exchange import Translate
from maskloop.server.ollama import answers, models

POSTS: dict[str, tuple[type[Body], Translate]] = {
    **openai.ROUTES,
    "/v1/chat/completions": (calls.ChatOrCallRequest, calls.chat_or_call),
    "/api/chat": (answers.OllamaChatRequest, answers.chat),
    "/api/generate": (answers.OllamaGenerateRequest, answers.generate),
    "/api/show": (models.OllamaModelRequest, models.show),
    "/api/pull": (models.OllamaModelRequest, models.pull),
}
