"""Runs the other paths that an inquiry wants to try, as many in one pass as there is room for.

Each path needs a cache. The first borrows the sequence's own, and the rest use its forks. Those are kept from one
question to the next, since a path mostly goes on from one that ran before. With no room for forks, paths run in turn.
"""

from dataclasses import dataclass

from maskloop import limits
from maskloop.engine.backends.protocol import Array, RowCache, Segment
from maskloop.engine.protocol import Feed
from maskloop.engine.sequence import CachedTokens, Sequence
from maskloop.grammar.steering.in_engine.inquiry import Probe


@dataclass(eq=False)
class _PendingPath:
    tokens: list[int]
    """All that follow the prompt."""
    unread: int
    """The length, with the prompt, of the shortest start of it whose logits are still wanted."""


class Branches:
    def __init__(self, sequence: Sequence, probe: Probe) -> None:
        self._sequence, self._probe = sequence, probe
        self._prompt = len(sequence.spec.prompt)
        self._shared = sequence.output.tokens[: probe.start]
        base = self._prompt + probe.start + 1
        self._pending = [
            _PendingPath([*self._shared, *path], base + len(path) - wanted) for path, wanted in probe.branches
        ]
        self._running: list[tuple[_PendingPath, int]] = []
        """The paths in this pass, each with the number of positions whose logits it wants."""

    def segments(self, feed: Feed) -> list[Segment[RowCache]]:
        sequence, self._running = self._sequence, []
        if (segment := self._approach(feed)) is not None:
            return [segment]
        due = self._pending[: max(feed.branches, 1)]
        while len(sequence.forks) < len(due) - 1:
            sequence.fork()
        free, width = [sequence.input, *sequence.forks], limits.BRANCH_TOKENS if feed.branches else 1 + feed.draft
        pairs = [(self._usable(cached, path), path, cached) for path in due for cached in free]
        segments = []
        for _, path, cached in sorted(pairs, key=lambda pair: -pair[0]):
            if path in due and cached in free:
                due.remove(path)
                free.remove(cached)
                segments.append(self._segment(cached, path, width))
        return segments

    def take(self, logits: Array) -> bool:
        """`[positions, vocab]`, for the last segments. Returns whether the question has been answered."""
        rows, own = iter(logits), self._sequence.input
        for path, wanted in self._running:
            for _ in range(wanted):
                self._probe.read(tuple(path.tokens[self._probe.start : path.unread - self._prompt]), next(rows))
                path.unread += 1
        self._pending = [path for path in self._pending if path.unread <= self._prompt + len(path.tokens)]
        if not own.unfed:  # The scheduler gives a pass only to a sequence that has a token to feed.
            own.tokens.append(own.tokens[-1])
        return not self._pending

    def _approach(self, feed: Feed) -> Segment[RowCache] | None:
        """Brings the sequence's cache, chunk by chunk, to the last token that all the paths share. A cache that can't
        be cut gets a checkpoint there. Gives None once that is done."""
        sequence, own, fork = self._sequence, self._sequence.input, self._prompt + len(self._shared) - 1
        if own.tokens[self._prompt : fork + 1] != self._shared:
            own.replace(self._prompt, self._shared)
        needs_checkpoint = not own.cache.cuts_anywhere and sequence.forked_at != fork
        if needs_checkpoint:
            sequence.keep_forks(0)
            own.cache.rewind(fork)
        if (start := own.cache.length) < fork:
            return Segment(own.cache, own.tokens[start : min(start + feed.tokens + feed.draft, fork)], 0)
        if needs_checkpoint:
            own.cache.checkpoint(lasting=True)
            sequence.forked_at = fork
        return None

    def _usable(self, cached: CachedTokens, path: _PendingPath) -> int:
        """How much of that cache the path could go on from."""
        usable = min(cached.shared(self._prompt, path.tokens), path.unread - 1, cached.cache.length)
        return usable if cached.cache.cuts_anywhere or usable == cached.cache.length else 0

    def _segment(self, cached: CachedTokens, path: _PendingPath, width: int) -> Segment[RowCache]:
        cached.replace(self._prompt, path.tokens)
        cached.cache.rewind(path.unread - 1)
        start = cached.cache.length
        end = min(start + width, len(cached.tokens))
        self._running.append((path, wanted := max(end - path.unread + 1, 0)))
        return Segment(cached.cache, cached.tokens[start:end], wanted)
