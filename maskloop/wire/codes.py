"""The HTTP status and the code of each error. A subclass comes before its base."""

from maskloop import errors

STATUSES: dict[type[errors.MaskloopError], tuple[int, str]] = {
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

ERRORS: dict[str, type[errors.MaskloopError]] = {
    **{code: kind for kind, (_, code) in STATUSES.items()},
    "internal_error": errors.MaskloopError,
    "invalid_json": errors.ArgumentError,
    "model_not_found": errors.ModelError,
    "request_too_large": errors.ContextError,
    "unsupported_parameter": errors.ArgumentError,
}
"""What a client raises for each code, including those that only HTTP has."""
