"""Where a client's calls go. No message here quotes a key, or a URL that may hold a secret."""

import os
from dataclasses import dataclass, field
from typing import Self

import httpx

from maskloop.errors import ArgumentError

_KEY = "MASKLOOP_API_KEY"


@dataclass(frozen=True)
class Address:
    url: str
    """The root of OpenAI's routes, which ends in /v1."""
    model: str | None
    key: str | None = field(repr=False)

    @classmethod
    def read(cls, url: object, model: object, api_key: object) -> Self:
        """Raises `ArgumentError`."""
        name = os.fspath(model) if isinstance(model, os.PathLike) else model
        if not isinstance(name, str | None):
            raise ArgumentError(f"model must be a name that the server has, not {type(model).__name__}")
        return cls(_root(url), name or None, _key(api_key))

    def without_key(self, text: str) -> str:
        """Some servers repeat a key that they refuse."""
        return text.replace(self.key, "[the key]") if self.key else text


def _root(given: object) -> str:
    wanted = "url must be like http://127.0.0.1:11435"
    if not isinstance(given, str | httpx.URL):
        raise ArgumentError(f"{wanted}, not {type(given).__name__}")
    text = str(given).strip()
    if "@" in text or "?" in text or "#" in text:
        way_out = f"give a key in {_KEY}, or in Python as api_key"
        raise ArgumentError(f"{wanted}, with no user, password, query or fragment; {way_out}")
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        is_usable = url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 2**16
    except (httpx.InvalidURL, UnicodeError):
        is_usable = False
    if not is_usable:
        raise ArgumentError(f"{wanted}, not {text!r:.200}")
    return str(url).rstrip("/").removesuffix("/v1") + "/v1"


def _key(given: object) -> str | None:
    name, key = (_KEY, os.environ.get(_KEY, "")) if given is None else ("api_key", given)
    if not isinstance(key, str):
        raise ArgumentError(f"api_key must be a string, not {type(key).__name__}")
    if not key.strip().isprintable():
        raise ArgumentError(f"{name} holds a line break or another character that a header can't carry")
    return key.strip() or None
