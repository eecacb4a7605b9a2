"""The lines of the output file. This is a stored format: a later release must resume from what is written here.

Every record opens in the same way, so that one which a kill cut short can be told from the end of another file.
"""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

import regex

from maskloop.errors import AnswerError, BudgetError, ConstraintError, ContextError, MaskloopError, ModelError
from maskloop.server.replies import extra_fields
from maskloop.types import Logprob, Result

DIGEST_LENGTH = 24

Ending = Literal["finished", "closed", "cut", "error"]

_OPENING = regex.compile(rb'\{"line": (\d+), "digest": "[0-9a-f]{%d}", ' % DIGEST_LENGTH)
_CONTROL_OR_BREAK = regex.compile(r"[\x7f-\x9f\u2028\u2029]")
"""JSON allows these characters raw, but terminals obey some, and some readers end a line at the others."""

_ERROR_TYPES = (ConstraintError, ContextError, BudgetError, AnswerError, ModelError, TimeoutError, ValueError)
"""A record names its error by the first of these public classes that fits. Subclasses' names may change."""


@dataclass(frozen=True)
class Origin:
    """The model that wrote an answer. Older records have only its name."""

    model: str
    revision: str | None
    adapter: str | None
    fingerprint: str | None
    quantize: int | None = None

    def __str__(self) -> str:
        revision = f" at revision {self.revision}" if self.revision else ""
        adapter = f" with the adapter {self.adapter}" if self.adapter else ""
        return self.model + revision + adapter + (f" under --quantize {self.quantize}" if self.quantize else "")


@dataclass(frozen=True)
class SavedRecord:
    line: int
    digest: str
    id: Any
    ending: Ending
    origin: Origin | None = None
    generation: int | None = None
    """Which earlier kind of record this is, if any. The digests of those cover fewer keys."""


def head(line: int, digest: str, id_: object) -> dict[str, Any]:
    return {"line": line, "digest": digest, "id": id_}


def error_members(error: MaskloopError) -> dict[str, str]:
    kind = next((kind for kind in _ERROR_TYPES if isinstance(error, kind)), MaskloopError)
    fault = {"type": kind.__name__, "message": str(error)}
    if isinstance(error, AnswerError):
        fault["text"] = error.text
    return fault


def of_error(head: dict[str, Any], error: MaskloopError) -> bytes:
    return _line(_written(head | {"error": error_members(error)}))


def of_result(head: dict[str, Any], result: Result[Any], model: str, *, is_json: bool, **more: object) -> bytes:
    members = {key: _written(value) for key, value in (head | {"text": result.text}).items()}
    if result.finish_reason == "stop":
        # The answer's own text, since a number that went through a float could lose digits.
        whole = result._prefill + result.text
        members["value"] = whole.replace("\r", " ").replace("\n", " ") if is_json else _written(whole)
    rest = {
        "thinking": result.thinking,
        "tool_calls": [_finite(asdict(call)) for call in result.tool_calls] or None,
        "logprobs": None if result.logprobs is None else [_logprob(entry) for entry in result.logprobs],
        "finish_reason": result.finish_reason,
        **extra_fields(result),
        "usage": asdict(result.usage),
        "model": model,
        **{key: _finite(value) for key, value in more.items()},
    }
    members |= {key: _written(value) for key, value in rest.items() if value is not None}
    return _line("{" + ", ".join(f'"{key}": {value}' for key, value in members.items()) + "}")


def read(data: bytes) -> SavedRecord | None:
    """The record on this line, or None if it holds none. Unknown keys are allowed."""
    try:
        members = json.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
    match members:
        case {"line": int(line), "digest": str(digest), "error": dict()} if 0 < line < 2**63:
            return SavedRecord(line, digest, members.get("id"), "error")
        case {"line": int(line), "digest": str(digest), "finish_reason": str()} if 0 < line < 2**63:
            return SavedRecord(
                line, digest, members.get("id"), _ending(members), _origin(members), _generation(members)
            )
    return None


def could_open_one(data: bytes) -> bool:
    return _OPENING.match(data, partial=True) is not None


def renumbered(data: bytes, line: int) -> bytes:
    if opening := _OPENING.match(data):
        return b"%b%d%b" % (data[: opening.start(1)], line, data[opening.end(1) :])
    return _line(_written(json.loads(data.decode("utf-8-sig")) | {"line": line}))  # Another tool has rewritten it.


def _ending(members: dict[str, Any]) -> Ending:
    """A record with several answers ends as the worst of them does."""
    answers = [members]
    match members:
        case {"response": {"body": {"choices": list(choices)}}}:
            answers += [choice for choice in choices if isinstance(choice, dict)]
    if any(each.get("finish_reason") == "length" and not each.get("closed_early") for each in answers):
        return "cut"
    return "closed" if any(each.get("closed_early") for each in answers) else "finished"


def _generation(members: dict[str, Any]) -> int | None:
    """The first records counted no thinking, and the second had no fingerprint."""
    if not (isinstance(usage := members.get("usage"), dict) and "thinking_tokens" in usage):
        return 0
    return None if "fingerprint" in members else 1


def _origin(members: dict[str, Any]) -> Origin | None:
    names = "model", "revision", "adapter", "fingerprint"
    model, revision, adapter, fingerprint = (
        value if isinstance(value := members.get(name), str) else None for name in names
    )
    quantize = bits if type(bits := members.get("quantize")) is int else None
    return None if model is None else Origin(model, revision, adapter, fingerprint, quantize)


def _logprob(entry: Logprob) -> dict[str, Any]:
    members = {"token": entry.token, "text": entry.text, "bytes": list(entry.bytes), "logprob": _finite(entry.logprob)}
    top = [_logprob(other) for other in entry.top]
    return members | {"top": top} if top else members


def _finite(value: Any) -> Any:
    """JSON has no infinity, so that becomes null."""
    if isinstance(value, dict):
        return {key: _finite(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _written(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else json.dumps(value, ensure_ascii=False)


def _line(text: str) -> bytes:
    """Half a surrogate pair has no UTF-8, and Python's escape for it is also JSON's."""
    escaped = _CONTROL_OR_BREAK.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return escaped.encode(errors="backslashreplace") + b"\n"
