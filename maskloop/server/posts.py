"""The routes that take a body, each with the kind of its body and what translates that."""

from maskloop.server import calls, openai, tokenizing
from maskloop.server.anthropic import answers as anthropic
from maskloop.server.anthropic.requests import MessagesRequest
from maskloop.server.bodies import Body
from maskloop.server.exchange import Translate
from maskloop.server.ollama import answers, models

POSTS: dict[str, tuple[type[Body], Translate]] = {
    **openai.ROUTES,
    **openai.COUNTS,
    "/v1/chat/completions": (calls.ChatOrCallRequest, calls.chat_or_call),
    "/v1/messages": (MessagesRequest, anthropic.Message),
    "/v1/messages/count_tokens": (MessagesRequest, anthropic.count_tokens),
    "/api/chat": (answers.OllamaChatRequest, answers.chat),
    "/api/generate": (answers.OllamaGenerateRequest, answers.generate),
    "/api/show": (models.OllamaModelRequest, models.show),
    "/api/pull": (models.OllamaModelRequest, models.pull),
    "/tokenize": (tokenizing.TokenizeRequest, tokenizing.tokenize),
    "/detokenize": (tokenizing.DetokenizeRequest, tokenizing.detokenize),
}
