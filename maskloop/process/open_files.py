"""The process's limit on open files, which maskloop may raise and never lowers."""

import resource
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_set_limit = resource.setrlimit
_REPLACING = threading.RLock()


def allow(count: int) -> None:
    """Raise the limit to `count`, or as near to that as the system permits."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count if hard == resource.RLIM_INFINITY else min(hard, count)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            _set_limit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextmanager
def only_raised() -> Iterator[None]:
    """Within the block, this thread's calls that set the limit go to `allow`. Putting the limit back afterwards won't
    do, since only root may raise a hard limit that has been lowered. Threads take turns in the block."""
    thread = threading.get_ident()

    def set_limit(kind: int, values: tuple[int, int], /) -> None:
        if kind == resource.RLIMIT_NOFILE and threading.get_ident() == thread:
            allow(values[0])
        else:
            before(kind, values)

    with _REPLACING:
        before, resource.setrlimit = resource.setrlimit, set_limit
        try:
            yield
        finally:
            resource.setrlimit = before
