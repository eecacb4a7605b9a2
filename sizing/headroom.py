"""How much of the budget is no longer there: other programs may take memory at any time, and so may the workers."""

from collections.abc import Callable

from maskloop import limits
from maskloop.sizing import device
from maskloop.sizing.cost import Taken
from maskloop.types import BackendName


class Headroom:
    """Made once the model and the grammar workers have loaded. `workers` gives the bytes that the workers add later.

    Other programs may take the memory that is free beyond the budget and a reserve. For each further byte that they
    take, the budget loses one. A budget may have exceeded the free memory from the start, because the caller gave
    `memory` or the system pages others out. It then stays whole while little changes, and shrinks faster afterwards.
    """

    def __init__(self, budget_bytes: int, workers: Callable[[], int], backend: BackendName | None = None) -> None:
        self._budget = budget_bytes
        self._workers = workers
        self._backend = backend
        memory = device.model_memory(backend)
        self._kind = memory.kind
        self._free_at_first = self._free()
        usable = self._free_at_first - min(memory.total * limits.RESERVE_SHARE, limits.RESERVE_BYTES)
        self._spare = max(usable - budget_bytes, self._free_at_first * limits.DRIFT_SHARE)
        self._loss = budget_bytes / max(usable - self._spare, budget_bytes / limits.MOST_LOSS, 1)

    def measure(self, held: int) -> Taken:
        """`held` is the bytes of the budget that the runtime's caches, its pass and its logprobs use now."""
        workers = 0 if self._kind == "CUDA" else self._workers()
        others = self._free_at_first - self._free() - held - workers
        programs = min(int(max(others - self._spare, 0) * self._loss), self._budget)
        return Taken(programs=programs, workers=max(workers - limits.IDLE_WORKERS_BYTES, 0))

    def _free(self) -> int:
        """Metal's working set is part of the machine's memory, and shows nothing of other programs."""
        return (device.host_memory() if self._kind == "Metal" else device.model_memory(self._backend)).free or 0
