"""Freed buffers stay with MLX, and on a CPU with glibc, for reuse. A cache that grows never reuses its old ones."""

import ctypes
import gc

import mlx.core as mx
import psutil

from maskloop import limits

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)


def give_all_back() -> None:
    """For when a model has gone. It and its wrappers refer to each other, so only a collection frees them."""
    gc.collect()
    mx.clear_cache()
    if _TRIM:
        _TRIM(0)


class Allocator:
    """Keeps them under `allowance` bytes. Neither allocator's own settings change: those belong to the program.

    A pass that makes no MLX arrays, and whose caches go straight back to the system, needs no `watching`.
    """

    def __init__(self, *, watching: bool = True) -> None:
        self._watching = watching
        self.allowance = limits.SLACK_BYTES // 2
        self._trim = _TRIM if mx.default_device().type == mx.cpu else None
        self._process = psutil.Process()
        self._least = self._beside_arrays()

    def give_back(self) -> None:
        if not self._watching:
            return
        if self._trim is None:
            if mx.get_cache_memory() > self.allowance:
                mx.clear_cache()
            return
        beside = self._beside_arrays()
        self._least = min(self._least, beside)
        if beside - self._least > self.allowance:
            mx.clear_cache()
            self._trim(0)
            self._least = self._beside_arrays()

    def _beside_arrays(self) -> int:
        return self._process.memory_info().rss - mx.get_active_memory()
