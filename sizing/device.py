"""Which backend runs a model, and the memory that it has: Metal's, CUDA's, or the system's and its control groups'."""

import importlib.util
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal, get_args

import psutil

from maskloop import limits
from maskloop.errors import ArgumentError, UnavailableError
from maskloop.sizing.cost import Taken
from maskloop.types import BackendName

KERNEL = "maskloop.engine.backends.cpu._kernel"

_CGROUP_FILES = {
    "": ("", ("memory.max", "memory.high"), "memory.current", ""),
    "memory": ("memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}
"""For versions 2 and 1, by controller: the mount, the limits, the usage, and the prefix of a subtree's statistics."""


@dataclass(frozen=True)
class Memory:
    total: int
    kind: Literal["Metal", "CUDA", "system", "cgroup", "given"]
    free: int | None = None
    """None where the system makes room, or the caller vouches for it."""

    @property
    def usable(self) -> int:
        """The bytes that weights, caches and passes may fill together."""
        share = int(self.total * limits.MEMORY_SHARE)
        return share if self.free is None else min(share, int(self.free * limits.FREE_SHARE))


def on_gpu() -> bool:
    """Whether MLX's default device is a GPU."""
    try:
        import mlx.core as mx
    except ImportError:
        return False
    return mx.default_device().type == mx.gpu


def on_linux_cpu() -> bool:
    """On a Linux CPU, MLX computes in float32: mixture-of-experts layers need it, and all others run faster."""
    return sys.platform == "linux" and not on_gpu()


def has_kernel() -> bool:
    return importlib.util.find_spec(KERNEL) is not None


def default_backend() -> BackendName:
    return "cpu" if on_linux_cpu() and has_kernel() else "mlx"


def choose_backend(name: str | None) -> BackendName:
    """The backend that is named, or else the device's. Raises `ArgumentError` or `UnavailableError`."""
    if name is None:
        return default_backend()
    if name not in get_args(BackendName):
        raise ArgumentError(f'backend must be "mlx" or "cpu", or left out, not {name!r:.40}')
    if name == "cpu" and not has_kernel():
        raise no_kernel("it was not built when maskloop was installed")
    return "cpu" if name == "cpu" else "mlx"


def no_kernel(reason: str) -> UnavailableError:
    way_out = "install a C compiler and reinstall maskloop" if sys.platform == "linux" else "run it on Linux"
    return UnavailableError(f'backend "cpu" needs maskloop\'s CPU kernel, but {reason}; use "mlx", or {way_out}')


def uses_gpu(backend: BackendName | None) -> bool:
    return backend != "cpu" and on_gpu()


def metal_working_set() -> int | None:
    """The bytes that Metal recommends a program to use at most. None on any other device."""
    if not on_gpu():
        return None
    import mlx.core as mx

    return int(mx.device_info().get("max_recommended_working_set_size", 0)) or None


def model_memory(backend: BackendName | None = None) -> Memory:
    """The memory of the device that the backend computes on. macOS pages other programs out to make room for Metal."""
    if uses_gpu(backend):
        import mlx.core as mx

        if working_set := metal_working_set():
            return Memory(working_set, "Metal", max(working_set - mx.get_active_memory(), 0))
        device: dict[str, Any] = mx.device_info()
        if "free_memory" in device:
            return Memory(device["total_memory"], "CUDA", device["free_memory"] + mx.get_cache_memory())
    return host_memory()


def host_memory(root: Path = Path("/")) -> Memory:
    """The machine's memory, within the limit of each control group that this process is under."""
    system = psutil.virtual_memory()
    totals, frees = zip((system.total, system.available), *_cgroups(root), strict=True)
    return Memory(min(totals), "system" if min(totals) == system.total else "cgroup", max(min(frees), 0))


def other_programs_memory() -> Memory | None:
    """The memory that another program here, such as Ollama, would run a model in. None for a GPU that we can't ask."""
    if sys.platform == "darwin":
        found = model_memory()
        return Memory(found.total, found.kind)
    if smi := shutil.which("nvidia-smi"):
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            query = [smi, "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
            reply = subprocess.run(query, capture_output=True, check=True, timeout=limits.PROBE_SECONDS)
            if total := sum(map(int, reply.stdout.split())):
                return Memory(total * limits.MIB, "CUDA")
    if any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/kfd")):
        return None
    return system_memory()


def system_memory() -> Memory:
    return Memory(psutil.virtual_memory().total, "system")


def _cgroups(root: Path) -> Iterator[tuple[int, int]]:
    """Each limit, and what is free under it, counting cached files, which the kernel gives up before it ends a process.
    A container sees its own group at the mount's top, whatever path it is told, so missing folders are skipped."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, path = line.split(":", 2)
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            mount, limit_files, usage_file, prefix = _CGROUP_FILES[controller]
            for group in (PurePosixPath(path), *PurePosixPath(path).parents):
                folder = root / "sys/fs/cgroup" / mount / group.relative_to("/")
                for name in limit_files:
                    with suppress(OSError, ValueError):  # No limit is written "max".
                        limit = int((folder / name).read_text())
                        yield limit, limit - _in_use(folder / usage_file, prefix)


def _in_use(usage: Path, prefix: str) -> int:
    with suppress(OSError):
        statistics = dict(line.split() for line in usage.with_name("memory.stat").read_text().splitlines())
        files = sum(int(statistics.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
        return int(usage.read_text()) - files
    return 0


class Headroom:
    """How much of the budget is no longer there, since other programs and the workers may take memory at any time.

    It is made once the model and the grammar workers have loaded. `workers` gives the bytes that the workers add later.
    Other programs may take the memory that is free beyond the budget and a reserve. For each further byte that they
    take, the budget loses one. A budget may have exceeded the free memory from the start, because the caller gave
    `memory` or the system pages others out. It then stays whole while little changes, and shrinks faster afterwards.
    """

    def __init__(self, budget_bytes: int, workers: Callable[[], int], backend: BackendName | None = None) -> None:
        self._budget = budget_bytes
        self._workers = workers
        self._backend = backend
        memory = model_memory(backend)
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
        return (host_memory() if self._kind == "Metal" else model_memory(self._backend)).free or 0
