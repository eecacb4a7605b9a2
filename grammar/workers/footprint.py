"""The memory that a forked worker adds to the machine's. Its resident size won't do, even less its supervisor's: a
child starts with fewer pages mapped than its parent (on macOS with almost none), a page that it copies changes neither
size, and pages that are compressed or swapped drop out."""

import ctypes
import functools
from pathlib import Path

import psutil

from maskloop import limits

_PAGES = 64
"""A Linux process is measured again once it has faulted in, or given back, about this many pages."""


def footprint(pid: int) -> int:
    """In bytes. Raises `psutil.Error` if the process has gone."""
    return _on_macos(pid) if psutil.MACOS else _on_linux(pid)


class _Usage(ctypes.Structure):
    """`rusage_info_v0`, from macOS's <sys/resource.h>."""

    _fields_ = (
        ("uuid", ctypes.c_uint8 * 16),
        ("earlier", ctypes.c_uint64 * 7),
        ("phys_footprint", ctypes.c_uint64),
        ("later", ctypes.c_uint64 * 2),
    )


def _on_macos(pid: int) -> int:
    """What Activity Monitor shows. psutil has no such figure, and its unique size needs a debugger's rights."""
    usage = _Usage()
    if _system().proc_pid_rusage(pid, 0, ctypes.byref(usage)):
        raise psutil.NoSuchProcess(pid)
    return int(usage.phys_footprint)


@functools.cache
def _system() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _on_linux(pid: int) -> int:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        raise psutil.NoSuchProcess(pid) from None
    faults, started, resident = int(fields[7]), int(fields[19]), int(fields[21])
    return _unshared(pid, (started, faults // _PAGES, resident // _PAGES))


@functools.lru_cache(limits.REQUESTS)
def _unshared(pid: int, _state: tuple[int, ...]) -> int:
    """The kernel walks every page for this, which is too slow for each poll. So it is kept until the state changes."""
    process = psutil.Process(pid)
    try:
        memory = process.memory_full_info()
    except psutil.AccessDenied:  # A Python with file capabilities hides its pages, so count the shared ones too.
        return process.memory_info().rss
    return memory.uss + getattr(memory, "swap", 0)
