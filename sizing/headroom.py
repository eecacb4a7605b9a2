"""How much of the budget is no longer there: other programs may take memory at any time, and so may the workers."""

from collections.abc import Callable

from maskloop import limits
from maskloop.sizing import device
from maskloop.sizing.cost import Taken


class Headroom:
    """Make it once the model and the workers have loaded. `workers` gives the bytes that those have added since."""

    def __init__(self, budget_bytes: int, workers: Callable[[], int]) -> None:
        self._budget = budget_bytes
        self._workers = workers
        memory = device.model_memory()
        self._kind = memory.kind
        self._reserve = min(int(memory.total * limits.RESERVE_SHARE), limits.RESERVE_BYTES)
        # The budget may be more than is free now: the caller vouched for it, or the system will page others out.
        # It then follows what is free in proportion, so that it is whole for as long as little changes.
        self._scale = max(budget_bytes / max(self._free() * limits.FREE_SHARE, 1), 1)

    def measure(self, held: int) -> Taken:
        """`held` is what the runtime's caches and its pass have of the budget now."""
        workers = 0 if self._kind == "CUDA" else max(self._workers() - limits.IDLE_WORKERS_BYTES, 0)
        return Taken(programs=max(self._budget - held - int(self._free() * self._scale), 0), workers=workers)

    def _free(self) -> int:
        """Metal's working set is part of the machine's memory, and shows nothing of other programs."""
        found = [device.model_memory(), *([device.host_memory()] if self._kind == "Metal" else [])]
        return max(min(memory.free or 0 for memory in found) - self._reserve, 0)
