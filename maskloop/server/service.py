"""What an API's translator is given: one request's view of the model that it names."""

from dataclasses import dataclass

import anyio

from maskloop.runtime.api import Runtime
from maskloop.runtime.open import ModelInfo
from maskloop.server.guard import Caller
from maskloop.server.settings import Settings
from maskloop.server.store import ResponseStore
from maskloop.wire.answers import Replica


@dataclass(kw_only=True)
class Service:
    """The runtime can count and check tokens whether or not its model is loaded. Asking for an answer loads it."""

    runtime: Runtime
    model: ModelInfo
    names: list[str]
    replica: Replica
    settings: Settings
    caller: Caller | None
    """None in a batch."""
    responses: ResponseStore
    short_counts: anyio.CapacityLimiter
    long_counts: anyio.CapacityLimiter
    """The store and these two are the daemon's, for all of its models."""
    keep_alive: float | None = None
    """A translator sets this if the request says how long the model is to stay loaded afterwards."""

    def name(self, asked: str | None) -> str:
        """The name to answer under. `asked` is the one that this model was found by."""
        return asked or self.names[0]
