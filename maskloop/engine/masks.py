"""Asks each row's grammar what may come next, so that the masks fill beside the pass and a slow one holds up no other.

A request takes one of three ways. For a grammar in a worker it joins the step's batch, which costs no thread. While a
model thinks it is answered on the spot. The rest are rare, or may block, and run on a thread of the row's own.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import NamedTuple

from maskloop import limits
from maskloop.engine.thinking import ThinkingMatcher
from maskloop.grammar.protocol import MaskReply, Matcher, Position
from maskloop.grammar.steering.in_engine.inquiry import Ask, Path, shared_start
from maskloop.grammar.workers.batching import Batcher, Ticket
from maskloop.grammar.workers.messages import Death
from maskloop.grammar.workers.remote import RemoteMatcher
from maskloop.grammar.workers.requests import MaskRequest, reply_to
from maskloop.process.threads import SerialThread

__all__ = ["MaskChannel", "MaskRequest", "Masks"]


class Masks:
    """An engine's channels. Use it, and them, only on the model's thread."""

    def __init__(self) -> None:
        self._batcher = Batcher()

    def open(self, matcher: Matcher) -> "MaskChannel":
        return MaskChannel(matcher, self._batcher)

    def send(self) -> None:
        """Starts the work on all the requests that have been made since the last call. Never waits."""
        self._batcher.send()

    def wait(self, channels: Iterable["MaskChannel"], seconds: float) -> float:
        """Waits until each channel has its reply, for `seconds` at most. Returns the time that it took."""
        began, channels = time.perf_counter(), list(channels)
        self.send()
        self._batcher.wait([work.ticket for channel in channels if isinstance(work := channel.work, _Batched)], seconds)
        for channel in channels:
            channel.collect()
        if futures := [work for channel in channels if isinstance(work := channel.work, Future) and not work.done()]:
            wait(futures, max(began + seconds - time.perf_counter(), 0))
        return time.perf_counter() - began

    def close(self) -> None:
        self._batcher.close()


class _Batched(NamedTuple):
    ticket: Ticket
    matcher: RemoteMatcher
    request: MaskRequest


class MaskChannel:
    """One sequence's requests to its grammar, one at a time. While it is `busy`, nothing else may use the matcher."""

    def __init__(self, matcher: Matcher, batcher: Batcher) -> None:
        self.matcher = matcher
        self.last_seconds = 0.0
        """How long the last reply took to be ready, however much later it was taken."""
        self.work: _Batched | Future[MaskReply] | MaskReply | Exception | None = None
        """The request in progress, or the outcome that has yet to be taken."""
        self._batcher = batcher
        self._thread: SerialThread | None = None
        self._thread_started = 0.0

    @property
    def busy(self) -> bool:
        """True from a request until its reply has been taken."""
        return self.work is not None

    @property
    def slow(self) -> bool:
        """Whether the last reply was slow, or the awaited one is."""
        work, long_ago = self.work, time.monotonic() - limits.SLOW_SECONDS
        if isinstance(work, _Batched) and work.ticket.sent_at < long_ago and self._is_in_batch():
            return work.ticket.sent_at < long_ago
        is_late = isinstance(work, Future) and self._thread_started < long_ago and not work.done()
        return is_late or self.last_seconds > limits.SLOW_SECONDS

    def request(self, request: MaskRequest) -> None:
        """Work on it may not begin until `Masks.send`."""
        matcher = self.matcher
        if isinstance(matcher, ThinkingMatcher) and matcher.inner and matcher.in_grammar:
            matcher = matcher.inner
        try:
            if isinstance(matcher, RemoteMatcher):
                self.work = _Batched(matcher.submit(self._batcher, request), matcher, request)
            elif isinstance(matcher, ThinkingMatcher) and not (matcher.needs_grammar or request.picked):
                self.work = self._timed(partial(reply_to, matcher, request), time.monotonic())
            else:
                self._on_thread(partial(reply_to, matcher, request))
        except Exception as error:
            self.work = error

    def ask(self, question: Ask, written: Sequence[int], banned: int) -> None:
        """Puts an inquiry's question, whose result comes as the reply's `reply`. The matcher stands after the `written`
        tokens, and is left there. `banned` has a bit for each token to avoid."""
        self._on_thread(partial(_answer, self.matcher, list(written), question, banned))

    def take(self) -> MaskReply | None:
        """The reply, once, when it is ready. Never waits. Raises the request's error."""
        if self._is_in_batch() or (isinstance(self.work, Future) and not self.work.done()):
            return None
        work, self.work = self.work, None
        if isinstance(work, Exception):
            raise work
        assert not isinstance(work, _Batched), "a request that has left its batch has been collected"
        return work.result() if isinstance(work, Future) else work

    def close(self) -> None:
        """Drops a request in progress, and closes the matcher. The channel serves again once it has a new `matcher`."""
        if self._thread:
            self._thread.close()
        self._thread = self.work = None
        self.matcher.close()

    def collect(self) -> None:
        """If the batch has given the request an outcome, turns that into its reply, its error, or another try."""
        if not isinstance(self.work, _Batched) or self.work.ticket.outcome is None:
            return
        ticket, matcher, request = self.work
        self.last_seconds = ticket.seconds
        try:
            if isinstance(ticket.outcome, Death) and ticket.outcome.may_be_innocent and not ticket.before_draft:
                matcher.leave_batch()
                self._on_thread(partial(matcher.call_alone, request))
            else:
                self.work = matcher.collect(ticket, request)
        except Exception as error:
            self.work = error

    def _is_in_batch(self) -> bool:
        """Whether the request still awaits its worker, once all that has come from there is read."""
        if isinstance(self.work, _Batched) and self.work.ticket.outcome is None:
            self.work.ticket.connection.poll()
        self.collect()
        return isinstance(self.work, _Batched)

    def _on_thread(self, call: Callable[[], MaskReply]) -> None:
        self._thread_started = time.monotonic()
        self._thread = self._thread or SerialThread("mask")
        self.work = self._thread.submit(partial(self._timed, call, self._thread_started))

    def _timed(self, call: Callable[[], MaskReply], started: float) -> MaskReply:
        try:
            return call()
        finally:
            self.last_seconds = time.monotonic() - started


def _answer(matcher: Matcher, written: Sequence[int], ask: Ask, banned: int) -> MaskReply:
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
