"""Runs the branches of a probe, as many in one pass as there is room for.

Each branch needs a cache. The first borrows the row's own, and the rest have copies, which are kept from one probe to
the next: a branch mostly goes on from one that ran before. With no room for copies, they run in turn.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from maskloop import limits
from maskloop.engine.arrays import Array
from maskloop.engine.backends.protocol import RowCache, Segment
from maskloop.engine.protocol import Feed
from maskloop.engine.tape import Tape
from maskloop.grammar.steering.in_engine.inquiry import Probe


@dataclass(eq=False)
class _Branch:
    tokens: list[int]
    """All that follow the prompt."""
    unread: int
    """The length, with the prompt, of the shortest start whose logits are still wanted."""


class Branches:
    def __init__(self, tape: Tape, prompt: int) -> None:
        self._own = tape
        self._prompt = prompt
        self._copies: list[Tape] = []
        self._probe: Probe | None = None
        self._pending: list[_Branch] = []
        self._running: list[tuple[_Branch, int]] = []
        """Those in this pass, each with the number of logits that it wants."""
        self._anchor: int | None = None
        """Where the row's cache has a checkpoint for these branches."""

    @property
    def caches(self) -> list[RowCache]:
        return [tape.cache for tape in self._copies]

    def keep(self, branches: int) -> None:
        """Frees the copies for which there is no room."""
        while len(self._copies) > max(branches - 1, 0):
            self._copies.pop().cache.close()

    def clear(self) -> None:
        """The answer goes on, or the row has lost its cache."""
        self.keep(0)
        self._anchor = None

    def segments(self, probe: Probe, answer: Sequence[int], feed: Feed) -> list[Segment[RowCache]]:
        own, shared = self._own, list(answer[: probe.start])
        if probe is not self._probe:
            self._probe, base = probe, self._prompt + probe.start + 1
            self._pending = [_Branch([*shared, *path], base + len(path) - wanted) for path, wanted in probe.branches]
        self._running = []
        if (segment := self._approach(shared, feed)) is not None:
            return [segment]
        due = self._pending[: max(feed.branches, 1)]
        self._copies += [Tape(own.tokens, own.cache.fork()) for _ in range(len(due) - len(self._copies) - 1)]
        free, width = [own, *self._copies], limits.BRANCH_TOKENS if feed.branches else 1 + feed.draft
        pairs = [(self._usable(tape, branch), branch, tape) for branch in due for tape in free]
        segments = []
        for _, branch, tape in sorted(pairs, key=lambda pair: -pair[0]):
            if branch in due and tape in free:
                due.remove(branch)
                free.remove(tape)
                segments.append(self._segment(tape, branch, width))
        return segments

    def take(self, logits: Array) -> bool:
        """`[positions, vocab]`, for the last segments. Returns whether the probe has been answered."""
        assert self._probe, "only a probe has segments"
        rows, skipped = iter(range(len(logits))), self._probe.start
        for branch, wanted in self._running:
            for _ in range(wanted):
                self._probe.read(tuple(branch.tokens[skipped : branch.unread - self._prompt]), logits[next(rows)])
                branch.unread += 1
        self._pending = [each for each in self._pending if each.unread <= self._prompt + len(each.tokens)]
        if not self._own.unfed:  # Only a row with a token to feed is given a pass.
            self._own.tokens.append(self._own.tokens[-1])
        return not self._pending

    def _approach(self, shared: list[int], feed: Feed) -> Segment[RowCache] | None:
        """Brings the row's cache to the last token that all the branches share, as a prompt would be.

        One that can't be cut gets a checkpoint there. None once that is done.
        """
        own, anchor = self._own, self._prompt + len(shared) - 1
        if own.tokens[self._prompt : anchor + 1] != shared:
            own.follow(self._prompt, shared)
        needs_checkpoint = not own.cache.cuts_anywhere and self._anchor != anchor
        if needs_checkpoint:
            self.keep(0)
            own.cache.rewind(anchor)
        if (start := own.cache.length) < anchor:
            return Segment(own.cache, own.tokens[start : min(start + feed.tokens + feed.draft, anchor)], 0)
        if needs_checkpoint:
            own.cache.checkpoint(lasting=True)
            self._anchor = anchor
        return None

    def _usable(self, tape: Tape, branch: _Branch) -> int:
        """How much of the tape's cache the branch could go on from."""
        usable = min(tape.shared(self._prompt, branch.tokens), branch.unread - 1, tape.cache.length)
        return usable if tape.cache.cuts_anywhere or usable == tape.cache.length else 0

    def _segment(self, tape: Tape, branch: _Branch, width: int) -> Segment[RowCache]:
        tape.follow(self._prompt, branch.tokens)
        tape.cache.rewind(branch.unread - 1)
        start = tape.cache.length
        end = min(start + width, len(tape.tokens))
        self._running.append((branch, wanted := max(end - branch.unread + 1, 0)))
        return Segment(tape.cache, tape.tokens[start:end], wanted)
