"""Structured output from local language models, for many callers at once.

The names here, in `maskloop.sizing` and in `maskloop.testing` are the whole public interface. All else is private.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from maskloop.errors import (
    AnswerError,
    BudgetError,
    ConstraintError,
    ContextError,
    IncompleteError,
    MaskloopError,
    ModelError,
    OverloadedError,
    UnavailableError,
)
from maskloop.types import Choice, Gbnf, Json, JsonSchema, Lark, Quote, Regex, Result, StructuralTag, ToolCall

if TYPE_CHECKING:
    from maskloop.client.blocking import connect
    from maskloop.runtime.api import Runtime
    from maskloop.runtime.blocking import load
    from maskloop.runtime.report import check
else:
    _LAZY = {
        "Runtime": "maskloop.runtime.api",
        "load": "maskloop.runtime.blocking",
        "connect": "maskloop.client.blocking",
        "check": "maskloop.runtime.report",
    }

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'maskloop' has no attribute {name!r}")
        return getattr(_import_module(_LAZY[name]), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "AnswerError",
    "BudgetError",
    "Choice",
    "ConstraintError",
    "ContextError",
    "Gbnf",
    "IncompleteError",
    "Json",
    "JsonSchema",
    "Lark",
    "MaskloopError",
    "ModelError",
    "OverloadedError",
    "Quote",
    "Regex",
    "Result",
    "Runtime",
    "StructuralTag",
    "ToolCall",
    "UnavailableError",
    "check",
    "connect",
    "load",
]
