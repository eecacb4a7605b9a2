"""Memory that the process has freed, and that glibc's malloc would keep. Other C libraries have no such call."""

import ctypes

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)
CAN_TRIM = _TRIM is not None


def trim() -> None:
    """Gives the system every page that malloc holds free."""
    if _TRIM:
        _TRIM(0)
