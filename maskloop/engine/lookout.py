"""Asks a row's grammar what may come next, on a thread of the row's own, so that a slow answer holds up no other."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from maskloop import limits
from maskloop.grammar.guessing import FORCED
from maskloop.grammar.steering.inquiry import Ask, Path, shared_start
from maskloop.lane import Lane
from maskloop.protocols import DraftPlan, Guess, Matcher, Outlook, Position, Query


def look(
    matcher: Matcher,
    plan: DraftPlan | None = None,
    cuts: Sequence[int] = (),
    query: Query | None = None,
    *,
    last: bool = False,
    picked: Sequence[int] = (),
) -> Outlook:
    """The first of `cuts` that leaves a complete answer; or else the next position, and those along a draft.
    After the `last` token, a mask matters only if the answer is complete. A review comes before all that.
    Tokens that are `picked` already stand in for the draft."""
    if query:
        review = matcher.review(query)
        outlook = Outlook() if review.back or query.final else look(matcher, plan, cuts, last=last, picked=picked)
        return outlook._replace(review=review)
    for cut in cuts:
        if matcher.complete_without(cut):
            return Outlook(cut=cut)
    if last and not matcher.complete:
        return Outlook()
    if picked:
        return _along(matcher, picked)
    return matcher.ahead(plan) if plan else Outlook([matcher.position()])


def answer(matcher: Matcher, written: Sequence[int], ask: Ask, banned: int) -> Outlook:
    """The matcher stands after the `written` tokens, and is left there. `banned` has a bit for each token to avoid."""
    at = list(written)

    def move(tokens: list[int]) -> None:
        same = shared_start(at, tokens)
        matcher.rollback(len(at) - same)
        at[same:] = [token for token in tokens[same:] if matcher.accept(token)]

    def masks(start: int, path: Path) -> Position:
        move([*written[:start], *path])
        position = matcher.position()
        if not (banned and position.mask):
            return position
        return position._replace(
            mask=(int.from_bytes(position.mask, "little") & ~banned).to_bytes(len(position.mask), "little")
        )

    reply = ask(masks)
    move(list(written))
    return Outlook(reply=reply)


def _along(matcher: Matcher, tokens: Sequence[int]) -> Outlook:
    positions = [matcher.position()]
    for token in tokens:
        if not (positions[-1].allows(token) and matcher.accept(token)):
            break
        positions.append(matcher.position())
    matcher.rollback(len(positions) - 1)
    return Outlook(positions, [Guess(token, FORCED, drafted=True) for token in tokens[: len(positions) - 1]])


class Lookout:
    """While it has a `future`, its thread alone may use the matcher."""

    def __init__(self) -> None:
        self.future: Future[Outlook] | None = None
        self._lane: Lane | None = None
        self._started = 0.0
        self.last_seconds = 0.0

    @property
    def slow(self) -> bool:
        """Whether the last look was slow, or the one in progress is."""
        waited = time.monotonic() - self._started if self.future and not self.future.done() else 0
        return max(waited, self.last_seconds) > limits.SLOW_SECONDS

    def start(self, call: Callable[[], Outlook]) -> Future[Outlook]:
        started = self._started = time.monotonic()

        def timed() -> Outlook:
            try:
                return call()
            finally:
                self.last_seconds = time.monotonic() - started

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
