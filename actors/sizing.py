"""SizingActor: owns the device's memory. It loads and unloads models, divides the budget, and has requests admitted.

A request for a model that isn't loaded waits here. The model that has waited longest is loaded next, once others have
made way: an idle one at once, and a busy one after its turn, by draining. One model loads or unloads at a time.

The budget is what the weights leave. Bytes move from one model to another, or to a load, only after the batch that had
them confirms that it has let them go. `policy.models` has the rules, and `seats` admits each model's requests.
"""

import math
from collections.abc import Callable

import anyio

from maskloop import limits
from maskloop.actors import messages
from maskloop.actors.messages import Mailbox, ToSizing
from maskloop.actors.models import ModelState, Stage
from maskloop.actors.policy.admission import LogprobBytes
from maskloop.actors.policy.models import divide, has_room, must_leave
from maskloop.actors.seats import Seats
from maskloop.log import logger
from maskloop.sizing.cost import Taken
from maskloop.sizing.several import ModelSize

Measure = Callable[[int], Taken]
"""What others have taken from the budget, given what weights and logprobs hold. A simulation measures nothing."""


class SizingActor:
    def __init__(self, memory: int, keep_alive: float, measure: Measure | None) -> None:
        """`memory` is for weights and the budget together."""
        self.inbox = Mailbox[tuple[ModelState, ToSizing]]()
        self.memory = memory
        self._models: list[ModelState] = []
        self._wanted: list[ModelState] = []
        """The models that requests wait for. The one that has waited longest comes first."""
        self._keep_alive = keep_alive
        self._measure = measure
        self._measure_at = -math.inf if measure else math.inf
        self._woke_at = -math.inf
        self._taken = Taken()
        self._starved = False
        self._logprobs = LogprobBytes()

    def add(self, size: ModelSize) -> ModelState:
        self._models.append(model := ModelState(size, self._keep_alive, self._logprobs))
        return model

    async def run(self) -> None:
        with self.inbox:
            while True:
                for model, message in await self.inbox.receive_all(self._next_deadline()):
                    self._take(model, message)
                self._woke_at = anyio.current_time()
                self._measure_if_due()
                self._unload_idle()
                self._make_way()
                self._divide_budget()
                self._start_load()
                for seats in self._loaded():
                    seats.arrange(on_logprobs=self._divide_budget)

    def _take(self, model: ModelState, message: ToSizing) -> None:
        if isinstance(message, messages.Delivered):
            self._logprobs.free(message.call)
        else:
            model.take(message)
        if model.pending and model not in self._wanted:
            self._wanted.append(model)
        elif model in self._wanted and not model.pending:
            self._wanted.remove(model)

    def _next_deadline(self) -> float:
        loaded = self._in(Stage.LOADED)
        times = [self._measure_at, *(seats.next_turn_at for seats in self._loaded())]
        if not self._is_changing():
            times += [model.expires_at for model in loaded if model.is_idle]
        if self._wanted:
            times += [model.turn_ends_at for model in loaded if model.turn_ends_at > self._woke_at]
        return min(times)

    def _measure_if_due(self) -> None:
        if self._measure and (now := anyio.current_time()) >= self._measure_at:
            self._taken = self._measure(self._fixed_bytes() + self._logprobs.filled)
            self._measure_at = now + limits.MEMORY_POLL_SECONDS
            self._divide_budget()
            starved = any(seats.is_starved for seats in self._loaded()) or not all(map(self._fits_alone, self._wanted))
            if starved and not self._starved:
                left = max(self.memory - self._fixed_bytes() - self._taken.programs - self._taken.workers, 0)
                logger().warning("a request waits for memory that other programs have taken", budget_bytes=left)
            self._starved = starved

    def _make_way(self) -> None:
        """Drains and unloads what is in the way of the first model that waits, and then reserves its memory. A later
        one goes first only if that holds it up no further."""
        for model in self._in(Stage.RESERVED):
            model.stage = Stage.RESERVED if model.pending else Stage.UNLOADED
        waiting = [model for model in self._wanted if model.stage is Stage.UNLOADED and self._fits_alone(model)]
        present = self._in(Stage.RESERVED, Stage.LOADING, Stage.LOADED) if waiting else []
        residents = {model: model.resident(waiting[0]) for model in present}
        memory, taken = self.memory, self._taken.programs
        leaving = must_leave(waiting[0].size, residents, memory, taken) if waiting else []
        may_drain = not any(residents[model].has_turn or residents[model].is_stalled for model in leaving)
        for model in self._models:
            model.set_draining(may_drain and model in leaving)
        self._wanted = [model for model in self._wanted if model.pending]
        if not waiting or self._is_changing():
            return
        if not leaving:
            waiting[0].stage = Stage.RESERVED
        elif may_drain and not any(model.requests for model in leaving):
            leaving[0].unload("its room is needed")
        else:
            everyone, staying = list(residents.values()), [residents[m] for m in residents if m not in leaving]
            for model in waiting[1:]:
                fits_now = has_room([model.size], everyone, memory, taken)
                if fits_now and has_room([model.size, waiting[0].size], staying, memory, taken):
                    model.stage = Stage.RESERVED
                    return

    def _unload_idle(self) -> None:
        """A model's time is up, or other programs have taken memory that another model's request needs."""
        is_starved = self._starved and any(seats.is_starved for seats in self._loaded())
        for model in self._in(Stage.LOADED):
            if self._is_changing():
                return
            if model.has_expired:
                model.unload("it is idle")
            elif is_starved and not (model.requests or model.pending):
                model.unload("its room is needed")

    def _divide_budget(self) -> None:
        """A model that has the whole budget is told what is taken from it, and its oldest row runs whatever that is.
        Otherwise each is given only bytes that are really there."""
        budget, taken = max(self.memory - self._fixed_bytes(), 0), self._taken._replace(logprobs=self._logprobs.filled)
        loaded, free = self._loaded(), max(budget - sum(taken), 0)
        shares = dict.fromkeys(loaded, budget)
        if len(loaded) > 1:
            needs = [(*seats.need(budget, taken), seats) for seats in loaded]
            if taken.programs and not any(need.least for _, need, _ in needs):  # Only now may a starved one have all.
                needs = [(*seats.need(budget, Taken()), seats) for seats in loaded]
            needs.sort(key=lambda each: each[0])
            divided = divide(free, [need for _, need, _ in needs])
            if any(divided[1:]) or not needs[0][1].least:
                shares = {seats: share for (_, _, seats), share in zip(needs, divided, strict=True)}
            else:
                shares = dict.fromkeys(loaded, 0) | {needs[0][2]: budget}
        for seats, share in shares.items():
            unheld = budget - sum(other.most_held for other in self._holders() if other is not seats)
            nbytes = min(share, max(unheld, seats.budget.bytes))
            has_all = nbytes == budget
            nbytes = nbytes if has_all else min(nbytes, free)  # It may be waiting for all, while others let go.
            is_partial = nbytes < seats.own.bytes and (self._is_changing() or not has_all)
            seats.resize(nbytes, taken if has_all else Taken(), is_partial=is_partial)

    def _start_load(self) -> None:
        for model in self._in(Stage.RESERVED):
            if sum(seats.most_held for seats in self._holders()) <= max(self.memory - self._fixed_bytes(), 0):
                model.load()

    def _fits_alone(self, model: ModelState) -> bool:
        """Whether other programs have left room for it."""
        return not self._taken.programs or model.weights + self._taken.programs < self.memory

    def _is_changing(self) -> bool:
        return bool(self._in(Stage.RESERVED, Stage.LOADING, Stage.UNLOADING))

    def _fixed_bytes(self) -> int:
        return sum(model.fixed_bytes for model in self._models)

    def _in(self, *stages: Stage) -> list[ModelState]:
        return [model for model in self._models if model.stage in stages]

    def _loaded(self) -> list[Seats]:
        return [model.seats for model in self._in(Stage.LOADED) if model.seats]

    def _holders(self) -> list[Seats]:
        """A model that is being unloaded holds its share to the end."""
        return [model.seats for model in self._models if model.seats]
