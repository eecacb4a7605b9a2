"""Asks a row's grammar what may come next, on a thread of the row's own, so that a slow answer holds up no other."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from maskloop import limits
from maskloop.lane import Lane
from maskloop.protocols import Matcher, mask_allows


@dataclass(frozen=True)
class Position:
    mask: bytes | None
    """See `Matcher.mask`."""
    complete: bool

    def allows(self, token: int) -> bool:
        return mask_allows(self.mask, token)

    def allows_only(self, tokens: frozenset[int]) -> bool:
        """Whether it forbids every token but these."""
        if self.mask is None:
            return False
        others = bytearray(self.mask)
        for token in tokens:
            others[token // 8] &= ~(1 << token % 8)
        return others.count(0) == len(others)


@dataclass(frozen=True)
class Outlook:
    positions: Sequence[Position] = ()
    cut: int | None = None
    """The answer ends at a stop string, this many bytes back."""


def look(matcher: Matcher, draft: Sequence[int] = (), cuts: Sequence[int] = (), *, last: bool = False) -> Outlook:
    """The first of `cuts` that leaves a complete answer; or else the next position, and those along `draft` as
    far as the grammar follows it. After the `last` token, a mask matters only if the answer is complete."""
    for cut in cuts:
        if matcher.complete_without(cut):
            return Outlook(cut=cut)
    if last and not matcher.complete:
        return Outlook()
    positions = [Position(matcher.mask(), matcher.complete)]
    for token in draft:
        if not (positions[-1].allows(token) and matcher.accept(token)):
            break
        positions.append(Position(matcher.mask(), matcher.complete))
    matcher.rollback(len(positions) - 1)
    return Outlook(positions)


class Lookout:
    """While it has a `future`, its thread alone may use the matcher."""

    def __init__(self) -> None:
        self.future: Future[Outlook] | None = None
        self._lane: Lane | None = None
        self._started = 0.0
        self._last_seconds = 0.0

    @property
    def slow(self) -> bool:
        """Whether the last look was slow, or the one in progress is."""
        waited = time.monotonic() - self._started if self.future and not self.future.done() else 0
        return max(waited, self._last_seconds) > limits.SLOW_SECONDS

    def start(self, call: Callable[[], Outlook]) -> Future[Outlook]:
        started = self._started = time.monotonic()

        def timed() -> Outlook:
            try:
                return call()
            finally:
                self._last_seconds = time.monotonic() - started

        self._lane = self._lane or Lane("mask")
        self.future = self._lane.submit(timed)
        return self.future

    def take(self) -> Outlook | None:
        """The outlook, once, when it is ready. Raises what the look raised."""
        if self.future is None or not self.future.done():
            return None
        future, self.future = self.future, None
        return future.result()

    def close(self) -> None:
        """Forgets a look in progress. It may be started again."""
        if self._lane:
            self._lane.close()
        self._lane = self.future = None
