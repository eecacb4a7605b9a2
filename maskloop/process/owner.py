"""A forked child inherits objects and sockets, but none of the threads that serve them.

So a call in the child would wait for ever, and hanging up a socket there would hang it up for the parent too.
"""

import os

from maskloop.errors import fork_fault


class Owner:
    """The process that made an object."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_here(self) -> bool:
        return os.getpid() == self._pid

    def check(self) -> None:
        if not self.is_here:
            raise fork_fault("the runtime was opened")
