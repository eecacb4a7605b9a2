"""Errors as HTTP knows them: a status, and a body in the shape of the API that was asked."""

from typing import Any

from starlette.responses import JSONResponse

from maskloop import errors, limits

_STATUSES: dict[type[Exception], tuple[int, str]] = {
    errors.ConstraintError: (400, "invalid_constraint"),
    errors.ContextError: (400, "context_length_exceeded"),
    errors.TooFewTokensError: (400, "too_few_tokens"),
    errors.BudgetError: (400, "memory_budget_exceeded"),
    errors.ArgumentError: (400, "invalid_value"),
    # This is not a 5xx, which clients would retry and routers would hold against the replica.
    errors.AnswerError: (422, "answer_failed_check"),
    errors.OverloadedError: (429, "overloaded"),
    errors.NoGrammarEngineError: (501, "grammar_engine_unavailable"),
    errors.UnavailableError: (503, "unavailable"),
    errors.DeadlineError: (504, "timeout"),
    errors.ModelError: (500, "model_failed"),
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_RETRY = {"retry-after": str(limits.RETRY_SECONDS)}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: _RETRY, 503: _RETRY}


class HttpError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        self.message = message.encode(errors="backslashreplace").decode()

    @classmethod
    def of(cls, error: Exception) -> "HttpError":
        if isinstance(error, HttpError):
            return error
        for kind, (status, code) in _STATUSES.items():
            if isinstance(error, kind):
                return cls(status, code, str(error))
        return cls(500, "internal_error", "the server failed unexpectedly; its log has the cause")

    def for_openai(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_ollama(self) -> dict[str, Any]:
        return {"error": self.message}

    def response(self, path: str) -> JSONResponse:
        body = self.for_ollama() if path.startswith("/api/") else self.for_openai()
        return JSONResponse(body, self.status, _HEADERS.get(self.status))


def invalid(param: str, problem: str) -> HttpError:
    return HttpError(400, "invalid_value", f'"{param}" {problem}', param)
