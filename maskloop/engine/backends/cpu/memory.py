"""Memory for the kernel's weights and caches, straight from the system."""

import contextlib
import mmap

import numpy as np

from maskloop import limits
from maskloop.engine.backends.cpu.jobs import Bytes

_HUGE = 2 * limits.MIB
_LINE = 64


def pages(size: int) -> Bytes:
    """Zeros straight from the system, so that freeing them gives them back. Raises `MemoryError`. They take memory as
    they are touched, up to `size`. Huge pages, where there are any, spare a stream of weights its TLB misses, and a new
    cache block most of its page faults."""
    try:
        mapping = mmap.mmap(-1, size + _HUGE * (size >= _HUGE), flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"the system refused {size:,} bytes") from error
    whole = np.frombuffer(mapping, np.uint8)
    if size < _HUGE:
        return whole
    start = -whole.ctypes.data % _HUGE
    with contextlib.suppress(OSError, AttributeError):  # A system without huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size // _HUGE * _HUGE)
    return whole[start : start + size]


class Arena:
    """Lays arrays end to end, so that small ones share huge pages. A slab is freed with the last of its arrays."""

    def __init__(self) -> None:
        self._slab = self._rest = np.empty(0, np.uint8)

    def take(self, size: int) -> Bytes:
        """Zeros, from the start of a cache line."""
        if size >= limits.KERNEL_SLAB_BYTES:
            return pages(size)
        if size > len(self._rest):
            self._slab = self._rest = pages(limits.KERNEL_SLAB_BYTES)
        taken, self._rest = self._rest[:size], self._rest[size + -size % _LINE :]
        return taken

    def start_again(self) -> None:
        """Gives the latest slab out again, which is quicker than new pages. It is no longer zeros."""
        self._rest = self._slab
