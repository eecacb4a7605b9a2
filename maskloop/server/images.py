"""Images in a request. Only inline data is taken: a request can't make the daemon fetch a URL or open a path."""

from collections.abc import Iterable

from maskloop.images.sources import data_url, is_inline
from maskloop.runtime.intake.messages import joined_parts
from maskloop.server.bodies import Json
from maskloop.server.faults import invalid

Content = str | list[Json]
"""A message's content, as the runtime takes it."""

_DETAILS = {None: None, "auto": None, "low": "low", "high": "high", "original": "high"}


def inline(url: object, place: str) -> object:
    """Raises `HttpError` unless it is a `data:` URL. The runtime decodes that, off the event loop."""
    if not is_inline(url):
        problem = "must be inline, as data:image/png;base64,...; the server fetches no URL and opens no file"
        raise invalid(place, problem)
    return url


def from_url(url: object, place: str, detail: object = None) -> Json:
    if not isinstance(detail, str | None) or detail not in _DETAILS:
        raise invalid(place, 'has a "detail" that is not "low", "auto", "high" or "original"')
    return {"type": "image", "image": inline(url, place), "detail": _DETAILS[detail]}


def as_url(encoded: str) -> str:
    """An image in base64. Some clients send a whole `data:` URL in its place."""
    return encoded if is_inline(encoded) else data_url(encoded)


def joined(pieces: Iterable[Content | Json]) -> Content:
    """Texts, image parts and other contents as one content, which is a string unless it has an image."""
    flat = [each for piece in pieces for each in (piece if isinstance(piece, list) else [piece])]
    texts = [each for each in flat if isinstance(each, str)]
    if len(texts) == len(flat):
        return joined_parts(texts)
    return [{"type": "text", "text": each} if isinstance(each, str) else each for each in flat]
