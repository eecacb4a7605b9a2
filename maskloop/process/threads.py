"""A thread that runs calls in order, and the check that an object's threads are in this process."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from maskloop.errors import fork_fault

T = TypeVar("T")


class SerialThread:
    """Unlike an executor's, the thread never holds up the interpreter's exit."""

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=f"maskloop-{name}", daemon=True)
        self._thread.start()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, call))
        return future

    def close(self) -> None:
        """Returns at once. The thread ends after the calls that were already submitted."""
        self._calls.put(None)

    def join(self) -> None:
        self._calls.put(None)
        self._thread.join()

    def _work(self) -> None:
        while item := self._calls.get():
            future, call = item
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
            del item, future, call


class Owner:
    """The process that made an object. A forked child inherits objects and sockets, but not the threads that serve
    them. So a call there would wait for ever, and hanging up a socket would hang it up for the parent too."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_here(self) -> bool:
        return os.getpid() == self._pid

    def check(self) -> None:
        if not self.is_here:
            raise fork_fault("the runtime was opened")
