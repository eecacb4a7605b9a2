"""Asks a row's grammar what may come next, on a thread of the row's own, so that a slow answer holds up no other."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import NamedTuple

from maskloop import limits
from maskloop.grammar.match.guessing import FORCED
from maskloop.grammar.protocol import DraftPlan, Guess, MaskReply, Matcher, Position, ReviewRequest
from maskloop.grammar.steering.in_engine.inquiry import Ask, Path, shared_start
from maskloop.process.threads import SerialThread


def look(
    matcher: Matcher,
    plan: DraftPlan | None = None,
    cuts: Sequence[int] = (),
    query: ReviewRequest | None = None,
    *,
    last: bool = False,
    picked: Sequence[int] = (),
) -> MaskReply:
    """The first of `cuts` that leaves a complete answer; or else the next position, and those along a draft.
    After the `last` token, a mask matters only if the answer is complete. A review comes before all that.
    Tokens that are `picked` already stand in for the draft."""
    if query:
        review = matcher.review(query)
        reply = MaskReply() if review.back or query.final else look(matcher, plan, cuts, last=last, picked=picked)
        return reply._replace(review=review)
    for cut in cuts:
        if matcher.complete_without(cut):
            return MaskReply(cut=cut)
    if last and not matcher.complete:
        return MaskReply()
    if picked:
        return _along(matcher, picked)
    return matcher.ahead(plan) if plan else MaskReply([matcher.position()])


def answer(matcher: Matcher, written: Sequence[int], ask: Ask, banned: int) -> MaskReply:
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
    return MaskReply(reply=reply)


def _along(matcher: Matcher, tokens: Sequence[int]) -> MaskReply:
    positions = [matcher.position()]
    for token in tokens:
        if not (positions[-1].allows(token) and matcher.accept(token)):
            break
        positions.append(matcher.position())
    matcher.rollback(len(positions) - 1)
    return MaskReply(positions, [Guess(token, FORCED, drafted=True) for token in tokens[: len(positions) - 1]])


class MaskRequest(NamedTuple):
    """See `look`."""

    plan: DraftPlan | None = None
    cuts: Sequence[int] = ()
    review: ReviewRequest | None = None
    last: bool = False
    picked: Sequence[int] = ()


class MaskChannel:
    """One sequence's requests to its grammar, one at a time. While it is `busy`, nothing else may use the matcher."""

    def __init__(self, matcher: Matcher) -> None:
        self.matcher = matcher
        self.future: Future[MaskReply] | None = None
        self._thread: SerialThread | None = None
        self._started = 0.0
        self.last_seconds = 0.0

    @property
    def busy(self) -> bool:
        """From a request until its reply has been taken."""
        return self.future is not None

    @property
    def slow(self) -> bool:
        """Whether the last reply was slow, or the awaited one is."""
        waited = time.monotonic() - self._started if self.future and not self.future.done() else 0
        return max(waited, self.last_seconds) > limits.SLOW_SECONDS

    def request(self, request: MaskRequest) -> None:
        """Work on it may not begin until `Masks.send`."""
        plan, cuts, review, last, picked = request
        self._start(partial(look, self.matcher, plan, cuts, review, last=last, picked=picked))

    def ask(self, question: Ask, written: Sequence[int], banned: int) -> None:
        """See `answer`. The result comes as the reply's `reply`."""
        self._start(partial(answer, self.matcher, list(written), question, banned))

    def take(self) -> MaskReply | None:
        """The reply, once, when it is ready. Never waits. Raises the request's error."""
        if self.future is None or not self.future.done():
            return None
        future, self.future = self.future, None
        return future.result()

    def close(self) -> None:
        """Drops a request in progress, and closes the matcher. The channel serves again once it has a new `matcher`."""
        if self._thread:
            self._thread.close()
        self._thread = self.future = None
        self.matcher.close()

    def _start(self, call: Callable[[], MaskReply]) -> None:
        started = self._started = time.monotonic()

        def timed() -> MaskReply:
            try:
                return call()
            finally:
                self.last_seconds = time.monotonic() - started

        self._thread = self._thread or SerialThread("mask")
        self.future = self._thread.submit(timed)


class Masks:
    """An engine's channels."""

    def open(self, matcher: Matcher) -> MaskChannel:
        return MaskChannel(matcher)

    def send(self) -> None:
        """Starts the work on all the requests that have been made since the last call. Never waits."""

    def wait(self, channels: Iterable[MaskChannel], seconds: float) -> float:
        """Until each has its reply, or for so many seconds. Returns the time that it took."""
        began = time.perf_counter()
        if pending := [future for channel in channels if (future := channel.future) and not future.done()]:
            wait(pending, seconds)
        return time.perf_counter() - began

    def close(self) -> None:
        """The channels have been closed."""
