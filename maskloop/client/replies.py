"""What a reply means: an answer, an error for the caller, or a request that was dropped. Nothing here does I/O."""

import json
from contextlib import suppress

import httpx

from maskloop import limits
from maskloop.client.address import Address
from maskloop.errors import AnswerError, MaskloopError, ModelError, UnavailableError
from maskloop.wire import FIELD, Json
from maskloop.wire.codes import ERRORS
from maskloop.wire.names import plain

_DROPPING = (408, 429, 500, 502, 503, 504)
"""A router gives these when it has lost a replica, or has none to spare."""
_TRANSIENT = ("overloaded", "unavailable")


class DroppedError(Exception):
    """Nothing is wrong with the request, so another try may succeed. It never reaches a caller."""

    def __init__(self, reason: str, status: int | None = None, retry_after: float = 0) -> None:
        """There is no `status` if no reply came."""
        super().__init__(reason)
        self.status, self.retry_after = status, retry_after


class WrongServerError(UnavailableError):
    """The server refuses the key, or is no maskloop. Waiting won't change that."""


class OtherModelError(ModelError):
    """A replica has another model than the one that the client keeps to."""


def parsed(data: bytes | str, address: Address) -> Json:
    """The body or the event of a successful reply. Raises `DroppedError` if it was cut short."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        if data.lstrip()[:1] in (b"{", "{", b"", ""):
            raise DroppedError("its reply was cut short") from None
        value = None
    if not isinstance(value, dict):
        raise foreign(address, "its reply is not a JSON object")
    return value


def own_part(reply: Json, address: Address) -> Json:
    """What maskloop wrote in a body or an event. A stream's error comes as an event, and is raised."""
    if isinstance(own := reply.get(FIELD), dict):
        return own
    if "error" not in reply:
        raise foreign(address, f'it answered without reading the field "{FIELD}", so the answer is not used')
    code, message, text = _error_in(reply, address)
    raise _known(code, message, text) or DroppedError(message, 502)


def refusal(response: httpx.Response, address: Address, *, has_served: bool) -> Exception:
    """The error that a reply other than 200 stands for. `has_served` says that this address has answered before."""
    status, body = response.status_code, None
    with suppress(ValueError, RecursionError):
        body = response.json()
    code, message, text = _error_in(body, address)
    said = f"{status} {response.reason_phrase}" + (f": {message}" if message else "")
    if status in (401, 403):
        hint = "; give its key in MASKLOOP_API_KEY, or in Python as api_key" if status == 401 else ""
        return WrongServerError(f"the server at {address.url} refuses this client ({said}){hint}")
    if status == 404 and has_served:  # A router that has restarted knows no model until it has found its replicas.
        return DroppedError(said, status)
    if known := _known(code, message, text):
        return known
    if status in _DROPPING:
        wait = response.headers.get("retry-after", "")
        return DroppedError(said, status, min(float(wait), limits.RETRY_AFTER_SECONDS) if wait.isdecimal() else 0)
    if status == 413:
        return ERRORS["request_too_large"](f"the request is too large for the server at {address.url} ({said})")
    return foreign(address, f"it answered {said}")


def model_name(listing: Json, address: Address) -> str:
    """The name to ask for. A router knows only full names, so a short one is looked up as the daemon would."""
    models = listing.get("data")
    if not isinstance(models, list) or not all(isinstance(each, dict) and "id" in each for each in models):
        raise foreign(address, "it has no list of models")
    if not (names := list(dict.fromkeys(str(each["id"]) for each in models))):
        raise DroppedError("it has no model yet", 503)
    if address.model is not None:
        asked = plain(address.model)
        alike = [name for name in names if asked in (plain(name), plain(name).rpartition("/")[2])]
        return alike[0] if len(alike) == 1 else address.model
    # A daemon lists one model under all its names.
    if len(names) > 1 and any(each.get("owned_by") != "maskloop" for each in models):
        raise ModelError(f"the server at {address.url} has several models ({', '.join(names):.300}); name one as model")
    return names[0]


def foreign(address: Address, sign: str) -> WrongServerError:
    return WrongServerError(
        f"the server at {address.url} is not this version of maskloop, nor a router that passes its calls on: {sign}"
    )


def _error_in(body: object, address: Address) -> tuple[str, str, str]:
    """An error's code, its message, and the answer that it is about."""
    error = body.get("error") if isinstance(body, dict) else None
    members = error if isinstance(error, dict) else {"message": error}
    code, message, text = (str(members.get(name) or "") for name in ("code", "message", "text"))
    return code, message if code in ERRORS else address.without_key(message)[: limits.REASON_CHARACTERS], text


def _known(code: str, message: str, text: str) -> MaskloopError | None:
    if code not in ERRORS or code in _TRANSIENT:
        return None
    return AnswerError(message, text) if ERRORS[code] is AnswerError else ERRORS[code](message)
