"""The sockets to one server, on one event loop.

httpx's pool walks all its connections for each request, which is slow with hundreds. So each connection here is a pool
of one, and the idle ones wait on a stack.
"""

import resource
import socket
import ssl
import urllib.request
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
import httpx

from maskloop import limits
from maskloop.errors import UnavailableError
from maskloop.wire.hosts import is_local

_PROBES = {
    "TCP_KEEPIDLE": limits.PROBE_AFTER_SECONDS,
    "TCP_KEEPALIVE": limits.PROBE_AFTER_SECONDS,  # This is macOS's name for the same setting.
    "TCP_KEEPINTVL": limits.PROBE_EVERY_SECONDS,
    "TCP_KEEPCNT": limits.LOST_PROBES,
}
_KEEP_ALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value) for name, value in _PROBES.items() if hasattr(socket, name)
]


class Connections:
    def __init__(self, url: str) -> None:
        parsed = httpx.URL(url)
        self._proxy = _proxy(parsed)
        self._tls = _tls(parsed)
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.most = limits.CONNECTIONS if files == resource.RLIM_INFINITY else min(limits.CONNECTIONS, files // 2)
        self._turns = anyio.Semaphore(self.most)
        self._idle: list[httpx.AsyncHTTPTransport] = []

    @asynccontextmanager
    async def send(self, request: httpx.Request) -> AsyncIterator[httpx.Response]:
        """Leaving the block before the reply's end hangs up, which cancels the request on the server."""
        async with self._turns:
            connection, is_reusable = self._idle.pop() if self._idle else self._new(), False
            try:
                response = await connection.handle_async_request(request)
                try:
                    yield response
                    is_reusable = response.is_closed
                finally:
                    with anyio.CancelScope(shield=True):
                        await response.aclose()
            finally:
                if is_reusable and len(self._idle) < limits.IDLE_CONNECTIONS:
                    self._idle.append(connection)
                else:
                    with anyio.CancelScope(shield=True):
                        await connection.aclose()

    async def aclose(self) -> None:
        """Call it once every request has ended."""
        with anyio.CancelScope(shield=True):
            while self._idle:
                await self._idle.pop().aclose()

    def _new(self) -> httpx.AsyncHTTPTransport:
        try:
            return httpx.AsyncHTTPTransport(verify=self._tls, proxy=self._proxy, socket_options=_KEEP_ALIVE)
        except (ImportError, ValueError, httpx.InvalidURL):  # The message would quote the proxy's user.
            raise UnavailableError(
                "the proxy that the environment names can't be used; it must be an HTTP proxy, or a SOCKS one with "
                "httpx[socks] installed, or else add the server's host to NO_PROXY"
            ) from None


def _tls(url: httpx.URL) -> ssl.SSLContext:
    """Reading the trusted certificates is slow, and httpx would do it for each connection, even one without TLS."""
    try:
        return httpx.create_ssl_context() if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    except OSError as error:
        raise UnavailableError(f"the trusted certificates can't be read ({error}); check SSL_CERT_FILE") from None


def _proxy(url: httpx.URL) -> str | None:
    """The environment's proxy for `url`. A proxy's loopback is not ours, so a local server is called directly."""
    if is_local(url.host) or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return proxy if proxy is None or "://" in proxy else f"http://{proxy}"
