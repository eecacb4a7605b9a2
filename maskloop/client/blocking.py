"""`connect`, and the thread that its calls run on.

A `Connection` is only an address until it is used. All those in a process that have one URL then share a thread and
its sockets, which end with the last of them. So a worker may unpickle a copy for each of its tasks.
"""

import asyncio
import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import aclosing
from typing import NamedTuple, Self, Unpack

from anyio.from_thread import BlockingPortal

from maskloop.client.address import Address
from maskloop.client.api import Client
from maskloop.client.connections import Connections
from maskloop.errors import UnavailableError
from maskloop.runtime.blocking import BlockingCalls, Loop
from maskloop.runtime.intake.options import Options
from maskloop.types import Prompt, Stats


def connect(url: str, model: str | None = None, api_key: str | None = None) -> "Connection":
    """The calls of `load`, answered by `maskloop serve` at `url`, or by a router in front of several.

    `model` defaults to the server's own, and `api_key` to MASKLOOP_API_KEY. Nothing is sent until the first call, which
    raises `UnavailableError` if the URL or the key is wrong. A request that a lost replica drops is sent again.
    The result can be shared by threads, used after a fork, and pickled. A pickle holds the key.
    """
    return Connection(Address.read(url, model, api_key))


class _Background:
    """An event loop on a thread, with its sockets. The thread ends when this object is freed."""

    def __init__(self, url: str) -> None:
        started = Future[tuple[Loop, Connections, Callable[[], None]]]()
        self.thread = threading.Thread(target=lambda: asyncio.run(_serve(url, started)), name="maskloop-client")
        self.thread.daemon = True
        self.thread.start()
        self.loop, self.connections, stop = started.result()
        weakref.finalize(self, stop).atexit = False


async def _serve(url: str, started: Future[tuple[Loop, Connections, Callable[[], None]]]) -> None:
    events, stopped = asyncio.get_running_loop(), asyncio.Event()

    def stop() -> None:
        """A garbage collection may call this on any thread, so it doesn't wait."""
        events.call_soon_threadsafe(stopped.set)

    try:
        connections = Connections(url)
    except Exception as error:
        started.set_exception(error)
        return
    async with aclosing(connections), BlockingPortal() as portal:
        started.set_result((Loop(portal), connections, stop))
        await stopped.wait()


_backgrounds = weakref.WeakValueDictionary[str, _Background]()
_opening = threading.RLock()


def _forget_the_parent() -> None:
    """A forked child must never free its parent's loops: stopping one would touch the parent's sockets."""
    global _opening
    _opening = threading.RLock()
    for background in _backgrounds.values():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(background))
    _backgrounds.clear()


os.register_at_fork(after_in_child=_forget_the_parent)


class _Opened(NamedTuple):
    background: _Background
    client: Client


class Connection(BlockingCalls):
    """The calls of `Runtime`, blocking, over HTTP. Get one from `connect`."""

    def __init__(self, address: Address, /) -> None:
        self._address = address
        self._opened: _Opened | None = None
        self._is_closed = False

    def count_tokens(self, prompt: Prompt, *, output: object = None, **options: Unpack[Options]) -> int:
        """See `Runtime.count_tokens`."""
        return self._loop.call(lambda: self._runtime.count_tokens(prompt, output=output, **options))

    def stats(self) -> Stats:
        """The server's state now. Behind a router, it is that of whichever replica the router chooses."""
        return self._loop.call(self._runtime.stats)

    def close(self) -> None:
        """End this copy's open requests with `UnavailableError`. The server and other copies go on."""
        with _opening:
            opened, self._opened, self._is_closed = self._opened, None, True
        if opened is None or not opened.background.loop.owner.is_here:
            return
        opened.background.loop.call(opened.client.aclose)
        thread, shared = opened.background.thread, weakref.ref(opened.background)
        del opened
        if shared() is None:
            thread.join()

    def __reduce__(self) -> tuple[type[Self], tuple[Address]]:
        return type(self), (self._address,)

    def __repr__(self) -> str:
        return f"maskloop.connect({self._address.url!r}, model={self._address.model!r})"

    @property
    def _loop(self) -> Loop:
        return self._open().background.loop

    @property
    def _runtime(self) -> Client:
        return self._open().client

    def _open(self) -> _Opened:
        with _opening:
            if self._is_closed:
                raise UnavailableError("the connection is closed")
            if self._opened is None or not self._opened.background.loop.owner.is_here:
                url = self._address.url
                background = _backgrounds[url] = _backgrounds.get(url) or _Background(url)
                self._opened = _Opened(background, Client.over(background.connections, self._address))
            return self._opened
