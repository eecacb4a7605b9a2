"""Who may ask. A web page can reach a port on loopback: from its own origin, or by pointing its own name there."""

import json
import secrets
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from maskloop.server.faults import HttpError
from maskloop.server.settings import Settings
from maskloop.wire.hosts import is_local

_APP_SCHEMES = ("app", "file", "tauri", "vscode-file", "vscode-webview")
"""Desktop programs send these origins, and no web page can."""
_OPEN_PATHS = ("/", "/health")

CALLER = "maskloop.caller"
"""The key of a request's `Caller` in its ASGI scope."""


@dataclass(frozen=True)
class Caller:
    """Who sent a request. A daemon that has no keys takes any, and still tells callers apart by them."""

    key: str = field(repr=False)
    origin: str
    address: str
    is_verified: bool

    @property
    def account(self) -> str:
        """The one name that a caller can't change at will."""
        return self.key if self.is_verified else self.address

    def salt(self, own: str | None) -> str:
        """The runtime's `cache_salt`. Cached work is shared only among requests with the same salt."""
        return json.dumps([self.key, self.origin, own or ""])


class AccessGuard(CORSMiddleware):
    """Checks each request's Host, Origin and API key. `on_loopback` says where the socket is bound."""

    def __init__(self, app: ASGIApp, settings: Settings, *, on_loopback: bool) -> None:
        super().__init__(
            self._with_key,
            allow_methods=["GET", "HEAD", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["request-id", "retry-after", "x-request-id"],
            allow_private_network=True,
        )
        self._inner = app
        self._keys = [key.encode() for key in settings.keys]
        self._origins = {origin.lower().rstrip("/") for origin in settings.allow_origins}
        self._hosts = {
            _hostname(f"//[{host}]" if host.count(":") > 1 and "[" not in host else f"//{host}")
            for host in (*settings.allow_hosts, settings.host)
        } - {""}
        # Off loopback the server has names that we can't know. A page that borrows one still shows its Origin.
        self._any_host = "*" in settings.allow_hosts or not (on_loopback or settings.allow_hosts)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if not (self._any_host or (name := _hostname(f"//{host}")) in self._hosts or is_local(name)):
            refusal = f"the Host {host!r:.100} is not this server's; if it should be, add --allow-host"
        elif origin is not None and not self.is_allowed_origin(origin):
            refusal = f"pages from {origin!r:.100} may not use this server; if they should, add --allow-origin"
        else:
            return await super().__call__(scope, receive, send)
        return await HttpError(403, "forbidden", refusal).response(scope["path"])(scope, receive, send)

    def is_allowed_origin(self, origin: str) -> bool:
        named = self._origins & {origin.lower(), "*", origin.partition("://")[0] + "://*"}
        return bool(named) or origin.partition("://")[0] in _APP_SCHEMES or is_local(_hostname(origin))

    async def _with_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, headers = self._inner, Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        # Anthropic's clients may send both headers, one of them with a placeholder.
        sent = [bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "").strip()]
        key = next(filter(self._takes, sent), "")
        if self._keys and not key and scope["path"] not in _OPEN_PATHS:
            problem = "the API key is missing or wrong; send it as Authorization: Bearer KEY, or as X-Api-Key: KEY"
            app = HttpError(401, "invalid_api_key", problem).response(scope["path"])
        address = (scope.get("client") or ("",))[0]
        scope[CALLER] = Caller(key, headers.get("origin", ""), address, is_verified=bool(self._keys))
        await app(scope, receive, send)

    def _takes(self, key: str) -> bool:
        matches = [secrets.compare_digest(key.encode("latin-1"), known) for known in self._keys]
        return any(matches) if self._keys else bool(key)


def _hostname(url: str) -> str:
    try:
        parts = urlsplit(url)
        return "" if "@" in parts.netloc or parts.path else (parts.hostname or "").removesuffix(".")
    except ValueError:
        return ""
