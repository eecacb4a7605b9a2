"""/v1/responses/input_tokens."""

from collections.abc import Awaitable, Callable

from maskloop.server.bodies import Json
from maskloop.server.counting import prompt_tokens
from maskloop.server.openai.responses.request import Conversation, ResponseRequest
from maskloop.server.service import Service


def count(request: ResponseRequest, service: Service) -> Callable[[], Awaitable[Json]]:
    """Counts the input tokens that the same request for a response would be charged."""
    ask = Conversation(request, service).ask()

    async def reply() -> Json:
        return {"object": "response.input_tokens", "input_tokens": len(await prompt_tokens(service, ask))}

    return reply
