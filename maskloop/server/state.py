"""What all of the daemon's requests share: its models and their names, and the count of open requests."""

import secrets
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import anyio

from maskloop import limits
from maskloop.runtime.api import Runtime
from maskloop.runtime.open import ModelInfo
from maskloop.server.faults import HttpError
from maskloop.server.guard import Caller
from maskloop.server.monitoring import Metrics
from maskloop.server.names import Names
from maskloop.server.service import Service
from maskloop.server.settings import Settings
from maskloop.server.store import ResponseStore
from maskloop.wire.answers import Replica, ServedModel


class ServerState:
    def __init__(self, runtimes: Sequence[Runtime], settings: Settings, names: Names | None = None) -> None:
        """The runtimes are on one device. Without `names`, each has the one that its model was found by."""
        self.settings = settings
        self.device = runtimes[0]._host.device
        self.started = int(time.time())
        self.draining = False
        self.drained = anyio.Event()
        self._runtimes = runtimes
        self._models = list(map(_model_info, runtimes))
        self._names = names or Names([(model.name, ()) for model in self._models])
        self._id = secrets.token_hex(8)
        self._responses = ResponseStore()
        self._short_counts, self._long_counts = anyio.CapacityLimiter(1), anyio.CapacityLimiter(1)
        self._open = Counter[str]()
        self.usual_body, self._large_bodies = settings.max_body, 0
        if "max_body" not in settings.model_fields_set and any(model.sees_images for model in self._models):
            self.settings = settings.model_copy(update={"max_body": limits.IMAGE_BODY_BYTES})
        hosts = {names[0]: runtime._host for names, runtime in zip(self._names.listed, runtimes, strict=True)}
        self.metrics = Metrics(hosts, lambda: self.open_requests)

    def service(self, asked: str | None, caller: Caller | None = None) -> Service:
        """Raises `HttpError` unless the operator has given a model that name. It loads nothing."""
        index = self._names.find(asked)
        runtime, model, names = self._runtimes[index], self._models[index], self._names.listed[index]
        served = ServedModel(names[0], model.fingerprint, model.quantize, model.sees_images)
        return Service(
            runtime=runtime,
            model=model,
            names=names,
            replica=Replica(self._id, served, runtime._host.seats, self.settings.max_requests),
            settings=self.settings,
            caller=caller,
            responses=self._responses,
            short_counts=self._short_counts,
            long_counts=self._long_counts,
        )

    def by_name(self) -> list[tuple[str, Service]]:
        """Every model, once for each of its names."""
        return [(name, self.service(name)) for names in self._names.listed for name in names]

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

    @contextmanager
    def holding_large_body(self) -> Iterator[None]:
        """Counts a request whose body has passed `usual_body`, which is allowed only for images' sake."""
        if self._large_bodies == limits.LARGE_BODIES:
            problem = f"the server holds its limit of {limits.LARGE_BODIES} large requests; try again later"
            raise HttpError(429, "overloaded", problem)
        self._large_bodies += 1
        try:
            yield
        finally:
            self._large_bodies -= 1

    def drain(self) -> None:
        """Refuse new requests, and set `drained` once none is open."""
        self.draining = True
        if not self.open_requests:
            self.drained.set()


def _model_info(runtime: Runtime) -> ModelInfo:
    assert runtime._model_info is not None, "the runtime has a real model"
    return runtime._model_info()
