"""Scores every option of a choice: the log-probability of its tokens, and then of a stop token, with no mask.

The options form a trie, which is walked depth first on the row's own cache. So the prompt and each shared start are
computed once, and the row takes no more memory than it would for its longest option.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from types import ModuleType

from maskloop.engine.arrays import Array, log_total
from maskloop.engine.passes import RowCache, Segment
from maskloop.engine.tape import Tape
from maskloop.protocols import Feed


@dataclass
class _Node:
    token: int
    depth: int
    children: dict[int, "_Node"] = field(default_factory=dict)
    score: float = 0.0
    """Of the tokens up to here."""
    ended: float = 0.0
    """Of those and a stop token."""


class Scorer:
    """It borrows the tape, whose first `context` tokens the options follow, and gives it back as it was."""

    def __init__(
        self, tape: Tape, context: int, options: Sequence[Sequence[int]], stop_ids: Collection[int], xp: ModuleType
    ) -> None:
        self._tape, self._context, self._xp = tape, context, xp
        self._stop_ids = sorted(stop_ids)
        self._rest = tape.tokens[context:]
        root = _Node(tape.tokens[context - 1], 0)
        self._ends = [_insert(root, option) for option in options]
        self._pending = [root]
        """The last is at the end of the tape."""
        self._run: list[_Node] = []
        self.first_logits: Array | None = None
        """Those that follow the context."""
        tape.cut(context)
        tape.cache.rewind(context - 1)

    @property
    def scores(self) -> tuple[float, ...] | None:
        return None if self._pending else tuple(node.ended for node in self._ends)

    def segment(self, feed: Feed) -> Segment[RowCache]:
        """The room for a draft takes as much of one option as it can."""
        tape, node = self._tape, self._pending[-1]
        start = tape.cache.length
        if start == self._context:
            tape.cache.checkpoint(lasting=True)
        if start < self._context:  # A pass ends there, for the checkpoint.
            end = min(start + feed.tokens, self._context)
            self._run = [node] if end == len(tape.tokens) else []
            return Segment(tape.cache, tape.tokens[start:end], len(self._run))
        if feed.tokens < tape.unfed:
            return Segment(tape.cache, tape.tokens[start : start + feed.tokens], 0)
        self._run = [node]
        while node.children and len(self._run) <= feed.draft:
            self._run.append(node := next(iter(node.children.values())))
        return Segment(tape.cache, [*tape.tokens[start:], *(each.token for each in self._run[1:])], len(self._run))

    def take(self, logits: Array) -> None:
        """`[positions, vocab]`, for the last segment."""
        xp, tape = self._xp, self._tape
        if self.first_logits is None:
            self.first_logits = logits[:1] + 0
        self._pending.pop()
        for position, node in enumerate(self._run):
            logprobs = logits[position] - log_total(xp, logits[position])
            node.ended = node.score + (
                log_total(xp, logprobs[xp.array(self._stop_ids)]).item() if self._stop_ids else 0
            )
            chosen = logprobs[xp.array(list(node.children))].tolist() if node.children else []
            for child, logprob in zip(node.children.values(), chosen, strict=True):
                child.score = node.score + logprob
            self._pending += list(node.children.values())[node is not self._run[-1] :]
        tape.tokens += (node.token for node in self._run[1:])
        tape.cut(self._context + (self._pending[-1].depth - 1 if self._pending else 0))
        tape.tokens += [self._pending[-1].token] if self._pending else self._rest


def _insert(node: _Node, option: Sequence[int]) -> _Node:
    for token in option:
        node = node.children.setdefault(token, _Node(token, node.depth + 1))
    return node
