"""The simulation of a daemon's device, on which several scripted models load and unload.

Beside the usual invariants, weights and caches must always fit the memory, no model is unloaded under a request, and
only one loads or unloads at a time.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from maskloop import limits
from maskloop.actors.batch import RunnableModel
from maskloop.engine.protocol import Adopt, Change, Fault, Feed, Forget, Keep, Prefix, Progress, RequestId, Run
from maskloop.errors import ModelError
from maskloop.runtime.device import Device
from maskloop.runtime.host import Host
from maskloop.sizing.cost import Budget, Cost
from maskloop.sizing.several import ModelSize
from maskloop.testing import doubles
from maskloop.testing.playthrough import Playthrough
from maskloop.testing.rig import CONTEXT, Rig
from maskloop.testing.simulation import Scenario, Simulation, play, search
from maskloop.testing.world import Schedule, World

__tracebackhide__ = True

_REPLAY = "device.run(scenario, seed={seed!r})"


class _WeighedEngine(doubles.ScriptedEngine):
    """Each token in a cache takes a byte."""

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.prefixes: dict[Prefix, int] = {}

    @property
    def nbytes(self) -> int:
        return sum(map(self._cached, self.rows)) + sum(self.prefixes.values())

    async def step(
        self, changes: Sequence[Change], feeds: Sequence[Feed], run: Run | None = None
    ) -> list[Progress | Fault]:
        reports = await super().step(changes, feeds, run)
        return [replace(r, cache_bytes=self._cached(r.row)) if isinstance(r, Progress) else r for r in reports]

    def _apply(self, change: Change) -> None:
        match change:
            case Keep(_, prefix, tokens):
                self.prefixes[prefix] = tokens
            case Forget(prefix) | Adopt(_, Prefix() as prefix, move=True):
                self.prefixes.pop(prefix, None)
        super()._apply(change)

    def _cached(self, id_: RequestId) -> int:
        row = self.rows[id_]
        return len(row.spec.prompt) + row.answered - row.unfed


class _ScriptedLoader:
    def __init__(self, world: World, size: ModelSize, rows: int) -> None:
        self.engine = _WeighedEngine(world)
        self.loaded: RunnableModel | None = None
        self.failed_at: float | None = None
        self._world, self._size, self._rows = world, size, rows
        self._fixed_bytes = 0

    @property
    def nbytes(self) -> int:
        return self._fixed_bytes + self.engine.nbytes

    async def check(self) -> None:
        pass

    async def load(self) -> RunnableModel:
        self._fixed_bytes = self._size.weights + self._size.loading
        try:
            await self._world.do("load")
        except BaseException:
            self._fixed_bytes, self.failed_at = 0, asyncio.get_running_loop().time()
            raise
        self._fixed_bytes, budget = self._size.weights, Budget(self._size.room, Cost.in_tokens())
        self.loaded = RunnableModel(self.engine, budget, limits.PREFILL_TOKENS_CPU, self._rows, self._size.weights)
        return self.loaded

    async def unload(self) -> None:
        self.loaded = None
        await self._world.do("unload")
        self._fixed_bytes = 0
        self.engine.rows.clear()
        self.engine.prefixes.clear()


class _SeveralPlaythrough(Playthrough):
    def __init__(
        self, schedule: Schedule, rows: int, sizes: Sequence[ModelSize], memory: int, keep_alive: float
    ) -> None:
        super().__init__(schedule, rows)
        self._memory = memory
        self._loaders = [_ScriptedLoader(self.world, size, rows) for size in sizes]
        self._loader_of: dict[RequestId, _ScriptedLoader] = {}
        device, compiler = Device(memory, keep_alive=keep_alive), doubles.ScriptedCompiler(self.world)
        self.rigs = []
        for loader, size in zip(self._loaders, sizes, strict=True):
            host = Host(device, loader, compiler, size=size, context=CONTEXT, observe=partial(self._note, loader))
            self.rigs.append(Rig(self.world, self._reply, on_submit=self._register, placed=(host, loader.engine)))
        self.rig = self.rigs[0]

    def on_turn(self, turn: int) -> bool:
        if (used := sum(loader.nbytes for loader in self._loaders)) > self._memory:
            self._breaches.append(f"the models take {used} bytes, and the device has {self._memory}")
        if self.world.running["load"] + self.world.running["unload"] > 1:
            self._breaches.append("two models are loading or unloading at once")
        return super().on_turn(turn)

    def _note(self, loader: _ScriptedLoader, request: RequestId, name: str) -> None:
        """A load that fails may end the requests that are waiting for it at that moment, and no others."""
        self._loader_of[request] = loader
        outcome = self._submissions[request].request.answer.outcome
        if isinstance(outcome, ModelError) and loader.failed_at == asyncio.get_running_loop().time():
            self.world.hurt.add(request)
        self._observe(request, name)

    def _breaches_when_idle(self) -> Iterator[str]:
        """A row may wait for memory that a load has borrowed, or that an unload has yet to free."""
        is_changing = self.world.running["load"] or self.world.running["unload"]
        yield from (each for each in super()._breaches_when_idle() if not (is_changing and "ready to run" in each))
        for id_, request in self.rig.host.requests.items():
            if {"prefill", "decode", "paused"} & set(request.phases) and not self._loader_of[id_].loaded:
                yield f"request {id_} is running, but its model isn't loaded"

    def _leftovers(self) -> list[str]:
        left = []
        for rig in self.rigs:
            self.rig = rig
            left += super()._leftovers()
        self.rig = self.rigs[0]
        return left


class SeveralSimulation(Simulation):
    def __init__(self, playthrough: _SeveralPlaythrough, /) -> None:
        super().__init__(playthrough)
        self.runtimes = playthrough.rigs
        """One for each model. `runtime` is the first."""
        self.world = playthrough.world

    @property
    def loaded(self) -> list[int]:
        return [index for index, runtime in enumerate(self.runtimes) if runtime.host.is_loaded]


SeveralScenario = Callable[[SeveralSimulation], Awaitable[object]]


@dataclass(frozen=True)
class SimulatedDevice:
    """The `sizes` and the `memory` are in tokens."""

    sizes: Sequence[ModelSize]
    memory: int
    keep_alive: float = limits.KEEP_ALIVE_SECONDS
    rows: int = limits.SIMULATED_ROWS

    def run(self, scenario: SeveralScenario, *, seed: int | str = 0) -> None:
        """As `testing.run`."""
        play(cast(Scenario, scenario), seed, self.rows, _REPLAY, self._make)

    def explore(self, scenario: SeveralScenario, *, schedules: int = 200, cancels: int = 1000) -> int:
        """As `testing.explore`. Loads take random times, and are among the work that fails."""
        given = cast(Scenario, scenario)
        return search(given, _REPLAY, rows=self.rows, schedules=schedules, cancels=cancels, make=self._make)

    def _make(self, schedule: Schedule, rows: int) -> SeveralSimulation:
        return SeveralSimulation(_SeveralPlaythrough(schedule, rows, self.sizes, self.memory, self.keep_alive))
