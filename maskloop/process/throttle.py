"""Keeps long Python loops from starving the model.

A step lets go of the GIL hundreds of times. Beside a busy Python thread it waits 5 ms to get it back each time,
and so all but stops. Code that loops over a caller's input therefore reports its work with `spend`.
"""

import time
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import TypeVar

from maskloop import limits

T = TypeVar("T")

_meter: ContextVar[Callable[[int], None] | None] = ContextVar("meter", default=None)


class _StopError(BaseException):
    """This is not an `Exception`, so that it passes the handlers of the code that it stops."""


def spend(units: int = 1) -> None:
    """A unit is about a microsecond or two: one JSON value, or 32 characters of text."""
    if meter := _meter.get():
        meter(units)


def within(slices: float, call: Callable[[], T], rivals: Callable[[], int], wanted: Callable[[], bool]) -> T | None:
    """The result, or None if the call needs more `slices` of work, or is no longer `wanted`. After each time slice it
    rests once for each of the `rivals`: the threads, itself included, that slow the model."""
    started, spent = time.thread_time(), 0

    def meter(units: int) -> None:
        nonlocal slices, spent, started
        spent += units
        if spent > limits.SLICE_UNITS:
            if count := rivals():
                _rest((time.thread_time() - started) * count)
            slices, spent, started = slices - 1, 0, time.thread_time()
            if slices <= 0 or not wanted():
                raise _StopError

    context = copy_context()
    context.run(_meter.set, meter)
    try:
        return context.run(call)
    except _StopError:
        return None


def _rest(worked: float) -> None:
    time.sleep(worked * limits.REST_FACTOR)
