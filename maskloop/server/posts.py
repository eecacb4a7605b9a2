"""The routes that take a body, each with the kind of its body and what translates that."""

from functools import wraps

from maskloop.server import calls, openai, tokenizing
from maskloop.server.anthropic import answers as anthropic
from maskloop.server.anthropic.requests import MessagesRequest
from maskloop.server.bodies import Body
from maskloop.server.exchange import Translate
from maskloop.server.ollama import answers, models
from maskloop.server.openai.requests import OpenAiRequest
from maskloop.server.replies import Translation
from maskloop.server.service import Service

_RESPONSE_REQUEST, _RESPOND = openai.ROUTES["/v1/responses"]


@wraps(_RESPOND, updated=())
def _respond(request: OpenAiRequest, service: Service) -> Translation:
    return _RESPOND(request.with_defaults(service), service)


POSTS: dict[str, tuple[type[Body], Translate]] = {
    **openai.ROUTES,
    **openai.COUNTS,
    "/v1/chat/completions": (calls.ChatOrCallRequest, calls.chat_or_call),
    "/v1/responses": (_RESPONSE_REQUEST, _respond),
    "/v1/messages": (MessagesRequest, anthropic.Message),
    "/v1/messages/count_tokens": (MessagesRequest, anthropic.count_tokens),
    "/api/chat": (answers.OllamaChatRequest, answers.chat),
    "/api/generate": (answers.OllamaGenerateRequest, answers.generate),
    "/api/show": (models.OllamaModelRequest, models.show),
    "/api/pull": (models.OllamaModelRequest, models.pull),
    "/tokenize": (tokenizing.TokenizeRequest, tokenizing.tokenize),
    "/detokenize": (tokenizing.DetokenizeRequest, tokenizing.detokenize),
}
