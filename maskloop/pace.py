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
    """Not an `Exception`, so that it passes the handlers of the code that it stops."""


def spend(units: int = 1) -> None:
    """A unit is about a microsecond or two: one JSON value, or 32 characters of text."""
    if meter := _meter.get():
        meter(units)


def if_quick(call: Callable[[], T], busy: Callable[[], bool]) -> T | None:
    """The result, or None if the call proves too long to run without a rest."""
    started = time.thread_time()

    def stop() -> None:
        raise _StopError

    if (result := _metered(call, stop)) is None and busy():
        _rest(since=started)
    return result


def slowly(call: Callable[[], T], busy: Callable[[], bool], wanted: Callable[[], bool]) -> T | None:
    """Rests between short spells of work, while the model is `busy`. None if it is no longer `wanted`."""
    started = time.thread_time()

    def rest() -> None:
        nonlocal started
        if busy():
            _rest(since=started)
        started = time.thread_time()
        if not wanted():
            raise _StopError

    return _metered(call, rest)


def _metered(call: Callable[[], T], after_spell: Callable[[], None]) -> T | None:
    spent = 0

    def meter(units: int) -> None:
        nonlocal spent
        spent += units
        if spent > limits.SPELL_UNITS:
            spent = 0
            after_spell()

    context = copy_context()
    context.run(_meter.set, meter)
    try:
        return context.run(call)
    except _StopError:
        return None


def _rest(since: float) -> None:
    time.sleep((time.thread_time() - since) * limits.REST_FACTOR)
