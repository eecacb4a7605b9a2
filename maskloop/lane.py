"""A thread that runs calls in order."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Lane:
    """Unlike an executor's, the thread has the stack that is asked for, and never holds up the interpreter's exit."""

    def __init__(self, name: str, stack_bytes: int | None = None) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        thread = threading.Thread(target=self._work, name=f"maskloop-{name}", daemon=True)
        usual = None if stack_bytes is None else threading.stack_size(stack_bytes)
        try:
            thread.start()
        finally:
            if usual is not None:
                threading.stack_size(usual)

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, call))
        return future

    def close(self) -> None:
        """The thread ends after the calls that it has."""
        self._calls.put(None)

    def _work(self) -> None:
        while item := self._calls.get():
            future, call = item
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
            del item, future, call
