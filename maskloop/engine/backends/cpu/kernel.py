"""The C library, on one instruction set, with its threads and its memory."""

import ctypes
import importlib.util
import itertools
import os
import weakref
from ctypes import POINTER, c_int, c_void_p

from maskloop import limits
from maskloop.engine.backends.cpu.jobs import CKernels
from maskloop.engine.backends.cpu.memory import Arena
from maskloop.process.threads import Owner
from maskloop.sizing.device import KERNEL

_SIGNATURES = {
    "pool_open": (c_void_p, [c_int]),
    "pool_close": (None, [c_void_p]),
    "instruction_set": (POINTER(CKernels), [c_int]),
}


class Kernel:
    """One thread at a time may use it. Raises `OSError` if it wasn't built, or was built from other sources."""

    def __init__(self, threads: int | None = None, instructions: str | None = None) -> None:
        """`instructions` is one of the `sets`, and by default the first."""
        library = _open()
        found = itertools.takewhile(bool, map(library.instruction_set, itertools.count()))
        self.sets: dict[str, CKernels] = {each.contents.name.decode(): each.contents for each in found}
        """The instruction sets that this CPU runs, the fastest first."""
        self.instructions = instructions or next(iter(self.sets))
        self.calls = self.sets[self.instructions]
        self.arena = Arena()
        self.pool: int = library.pool_open(threads or min(len(os.sched_getaffinity(0)), limits.KERNEL_THREADS))
        if not self.pool:
            raise MemoryError
        # The pool stays open at exit, since a daemon thread may still be in a pass.
        weakref.finalize(self, _close, library, self.pool, Owner()).atexit = False


def _open() -> ctypes.CDLL:
    spec = importlib.util.find_spec(KERNEL)
    if spec is None or spec.origin is None:
        raise OSError("it was not built when maskloop was installed")
    library = ctypes.CDLL(spec.origin)
    for name, (result, arguments) in _SIGNATURES.items():
        if (function := getattr(library, name, None)) is None:
            raise OSError("it was built for another version of maskloop")
        function.restype, function.argtypes = result, arguments
    return library


def _close(library: ctypes.CDLL, pool: int, owner: Owner) -> None:
    if owner.is_here:
        library.pool_close(pool)
