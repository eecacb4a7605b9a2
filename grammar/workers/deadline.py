"""How long a call to a worker may take.

A constraint is judged by the CPU time that its worker spends, so it is never blamed for a machine that is busy or
asleep. A far longer limit on the clock ends the wait for a worker that gets no CPU at all.
"""

import io
import socket
import time
from contextlib import suppress
from typing import Any

import psutil

from maskloop import limits
from maskloop.errors import UnavailableError


class OverrunError(Exception):
    """The worker has spent all of the call's CPU time."""


class Deadline:
    """Counting begins when a reply is first found to be late, so the many quick calls cost no look at the worker."""

    def __init__(self, worker: int, seconds: float) -> None:
        self.worker = worker
        self.seconds = seconds
        self.clock_seconds = max(seconds * limits.CLOCK_FACTOR, limits.LEAST_CLOCK_SECONDS)
        self._cpu = 0.0
        self.suspended = False
        """The program has stopped the worker, so the clock doesn't count."""
        self._cpu_before: float | None = None
        self._waited = 0.0
        self._checked = time.monotonic()

    @property
    def spent(self) -> float:
        """Its CPU time, in seconds. If the worker gets very little CPU, it is a part of the time on the clock."""
        return max(self._cpu, self._waited / limits.CLOCK_FACTOR)

    @property
    def is_shared(self) -> bool:
        """Whether other jobs have threads in the worker, and so may have spent the time."""
        with suppress(psutil.Error):
            return psutil.Process(self.worker).num_threads() > 2
        return False

    def check(self) -> None:
        """Raises `OverrunError` or `UnavailableError`."""
        before, self._checked = self._checked, time.monotonic()
        if not self.suspended:  # A long gap between checks means that the program was not running either.
            self._waited += min(self._checked - before, limits.LONGEST_GAP_SECONDS)
        with suppress(psutil.Error):  # It has just died, and its socket will say so.
            cpu = sum(psutil.Process(self.worker).cpu_times()[:2])
            self._cpu_before = cpu if self._cpu_before is None else self._cpu_before
            self._cpu = cpu - self._cpu_before
        if self._cpu > self.seconds:
            raise OverrunError
        if self._waited > self.clock_seconds:
            raise UnavailableError(
                f"a grammar worker got only {self._cpu:.1f} s of CPU time in {self.clock_seconds:g} s, "
                "so the machine is too busy; try later"
            )


class Replies(io.RawIOBase):
    """A worker's line, read for as long as the `deadline` allows."""

    def __init__(self, line: socket.socket, deadline: Deadline) -> None:
        self.deadline = deadline
        self._line = line
        line.settimeout(min(limits.DEADLINE_POLL_SECONDS, deadline.seconds))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            with suppress(TimeoutError):
                return self._line.recv_into(buffer)
            self.deadline.check()
