"""Errors as HTTP knows them: a status, and a body in the shape of the API that was asked."""

from typing import Any

from starlette.responses import JSONResponse
from structlog.contextvars import get_contextvars

from maskloop import limits
from maskloop.errors import AnswerError
from maskloop.wire.codes import STATUSES

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}
_RETRY = {"retry-after": str(limits.RETRY_SECONDS)}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: _RETRY, 503: _RETRY}


class HttpError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None, text: str = "") -> None:
        """`text` is the answer that failed its check."""
        super().__init__(message)
        self.status, self.code, self.param, self.text = status, code, param, text
        self.message = message.encode(errors="backslashreplace").decode()

    @classmethod
    def of(cls, error: Exception) -> "HttpError":
        if isinstance(error, HttpError):
            return error
        for kind, (status, code) in STATUSES.items():
            if isinstance(error, kind):
                return cls(status, code, str(error), text=error.text if isinstance(error, AnswerError) else "")
        return cls(500, "internal_error", "the server failed unexpectedly; its log has the cause")

    def for_openai(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error | ({"text": self.text} if self.text else {})}

    def for_anthropic(self) -> dict[str, Any]:
        """Anthropic's clients tell by a message's first words that they should shorten the conversation."""
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        start = "prompt is too long: " if self.code == "context_length_exceeded" else ""
        error = {"type": kind, "message": start + self.message, "details": {"error_code": self.code}}
        return {
            "type": "error",
            "error": error | ({"text": self.text} if self.text else {}),
            "request_id": request_id(),
        }

    def for_ollama(self) -> dict[str, Any]:
        return {"error": self.message}

    def response(self, path: str) -> JSONResponse:
        shapes = {"/api/": self.for_ollama, "/v1/messages": self.for_anthropic}
        body = next((shape for start, shape in shapes.items() if path.startswith(start)), self.for_openai)()
        return JSONResponse(body, self.status, _HEADERS.get(self.status))


def request_id() -> str:
    """The id under which the current request is logged."""
    return str(get_contextvars().get("request_id", ""))


def invalid(param: str, problem: str) -> HttpError:
    return HttpError(400, "invalid_value", f'"{param}" {problem}', param)
