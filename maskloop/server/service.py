"""What all requests share: the runtime, the model's names, and the count of open requests."""

import copy
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import anyio

from maskloop.runtime.api import Runtime
from maskloop.server.faults import HttpError
from maskloop.server.guard import Caller
from maskloop.server.monitoring import Metrics
from maskloop.server.settings import Settings
from maskloop.server.store import ResponseStore
from maskloop.wire.answers import Replica, ServedModel


class Service:
    def __init__(self, runtime: Runtime, settings: Settings, name: str | None = None) -> None:
        """`name` replaces the one that the model was loaded by."""
        assert runtime._model_info is not None, "the runtime has loaded a model"
        self.runtime = runtime
        self.model = runtime._model_info()
        name = name or self.model.name
        self.settings = settings
        self.caller: Caller | None = None
        """None in a batch."""
        self.responses = ResponseStore()
        self.names = list(dict.fromkeys([name, *settings.aliases]))
        self.started = int(time.time())
        served = ServedModel(name, self.model.fingerprint, self.model.quantize)
        self.replica = Replica(secrets.token_hex(8), served, runtime._host.seats, settings.max_requests)
        self.short_counts, self.long_counts = anyio.CapacityLimiter(1), anyio.CapacityLimiter(1)
        self.metrics = Metrics(runtime.stats, lambda: self.open_requests)
        self._open = Counter[str]()
        self.draining = False
        self.drained = anyio.Event()
        self._known = {_plain(name) for name in (*self.names, Path(name).name)}

    def seen_by(self, caller: Caller) -> "Service":
        view = copy.copy(self)
        view.caller = caller
        return view

    def name(self, asked: str | None) -> str:
        """The name to answer under. A request can only name the model that is loaded."""
        if asked and _plain(asked) not in self._known:
            message = f"model {asked!r:.200} not found; this server has {', '.join(map(repr, self.names))}"
            raise HttpError(404, "model_not_found", f"{message}, and takes more names with --alias", "model")
        return asked or self.names[0]

    def check_serving(self) -> None:
        if self.draining:
            raise HttpError(503, "shutting_down", "the server is shutting down; try again, or try another")

    @property
    def open_requests(self) -> int:
        return self._open.total()

    @contextmanager
    def holding(self, account: str, count: int, *, held: int = 0) -> Iterator[None]:
        """Counts `count` more open answers for a request that has `held`. One that passes the limit may run alone. A
        key with less than an equal share of the limit is not refused because of other keys' requests."""
        most, keys = self.settings.max_requests, len(set(self.settings.keys))
        has_share = keys > 1 and self._open[account] + count <= max(most // keys, 1)
        if count and self.open_requests + count > most and self.open_requests > held and not has_share:
            raise HttpError(429, "overloaded", f"the server holds its limit of {most:,} requests; try again later")
        self._open[account] += count
        try:
            yield
        finally:
            self._open -= Counter({account: count})
            if self.draining:
                self.drain()

    def drain(self) -> None:
        """Refuse new requests, and set `drained` once none is open."""
        self.draining = True
        if not self.open_requests:
            self.drained.set()


def _plain(name: str) -> str:
    """Ollama's names ignore case, and have a default tag."""
    return name.lower().removesuffix(":latest")
