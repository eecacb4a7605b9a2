"""A model thinks freely, and then answers under its grammar. That takes no grammar of its own, nor a worker."""

from collections.abc import Iterable
from typing import Literal

from maskloop.grammar import protocol
from maskloop.grammar.match.guessing import look_ahead
from maskloop.grammar.match.pooling import unbiased
from maskloop.grammar.protocol import DraftPlan, MaskReply, Matcher, Position, Review, Vocabulary, mask_of

Part = Literal["marker", "thinking", "answer"]


class ThinkingMatcher:
    """A `Matcher`. `inner` sees each token of the answer once, and no other; it is None for free text."""

    def __init__(
        self, thought: protocol.Thought, inner: Matcher | None, vocabulary: Vocabulary, stop_ids: frozenset[int]
    ) -> None:
        self._thought = thought
        self.inner = inner
        self._vocabulary = vocabulary
        self._width = len(vocabulary.tokens)
        self._while_thinking = self._mask([thought.closing[0]], vocabulary.with_text)
        # A model whose thinking was cut short may try to close it a second time, in its answer.
        self._free = self._mask(stop_ids, vocabulary.with_text & ~(1 << thought.closing[0]))
        self._tokens: list[int] = []
        self._closed_at: int | None = None

    @property
    def complete(self) -> bool:
        return self.complete_without(0)

    @property
    def in_grammar(self) -> bool:
        """Whether the next mask is the inner matcher's alone."""
        return bool(self.inner and self._tokens and self._may_answer)

    @property
    def needs_grammar(self) -> bool:
        """Whether the inner matcher has a part in the next mask. If not, no question about that mask can block."""
        return self.inner is not None and self._may_answer

    @property
    def last_part(self) -> Part:
        at, start = len(self._tokens) - 1, self._answer_start
        if start is not None and at >= start:
            return "answer"
        return "marker" if at < len(self._thought.opening) or self._closed_at is not None else "thinking"

    def position(self) -> Position:
        if forced := self._forced():
            return Position(self._mask(forced), False)
        if not self._may_answer:
            return Position(self._while_thinking, False)
        position = self.inner.position() if self.inner else Position(self._free, True)
        if position.mask is None or self._tokens:
            return position
        opening = self._thought.opening[:1]
        pools = position.pools and unbiased(position.pools, dict.fromkeys(opening, 1))  # The opening is no donor.
        return position._replace(mask=self._mask(opening, int.from_bytes(position.mask, "little")), pools=pools or None)

    def ahead(self, plan: DraftPlan) -> MaskReply:
        if self.inner and self.in_grammar:
            return self.inner.ahead(plan)
        return look_ahead(_UpToGrammar(self), self.position(), plan, self._vocabulary)

    def accept(self, token: int) -> bool:
        opens = not self._tokens and token in self._thought.opening[:1]
        if self._may_answer and not opens:
            if self.inner and not self.inner.accept(token):
                return False
        elif self._closed_at is None and token == self._thought.closing[0]:
            self._closed_at = len(self._tokens)
        self._tokens.append(token)
        return True

    def rollback(self, count: int) -> None:
        if not 0 <= count <= len(self._tokens):
            raise ValueError(f"can't roll back {count} tokens of {len(self._tokens)}")
        if self.inner and (start := self._answer_start) is not None:
            self.inner.rollback(min(count, max(len(self._tokens) - start, 0)))
        del self._tokens[len(self._tokens) - count :]
        if self._closed_at is not None and self._closed_at >= len(self._tokens):
            self._closed_at = None

    def complete_without(self, count: int) -> bool:
        if not self._may_answer or self.inner is None:
            return self._may_answer
        return self.inner.complete_without(count) if count else self.inner.complete

    def review(self, query: protocol.ReviewRequest) -> Review:
        return self.inner.review(query) if self.inner and self._may_answer else Review(query.directions, held=0)

    def follow(self, directions: protocol.Directions, room: int) -> None:
        if self.inner:
            self.inner.follow(directions, room)

    def close(self) -> None:
        if self.inner:
            self.inner.close()

    @property
    def _answer_start(self) -> int | None:
        """The index of the answer's first token, or None while the model thinks. It may skip thinking altogether."""
        if self._thought.opening and tuple(self._tokens[:1]) != self._thought.opening[:1]:
            return 0
        return None if self._closed_at is None else self._closed_at + len(self._thought.closing)

    @property
    def _may_answer(self) -> bool:
        return (start := self._answer_start) is not None and len(self._tokens) >= start

    def _forced(self) -> tuple[int, ...]:
        """The next token, if there is no choice."""
        at, thought = len(self._tokens), self._thought
        if self._may_answer:
            return ()
        if self._closed_at is not None:
            return (thought.closing[at - self._closed_at],)
        if thought.budget is not None and at - len(thought.opening) >= thought.budget:
            return thought.closing[:1]
        if at < len(thought.opening):
            return (thought.opening[at],)
        return self._ending(at)

    def _ending(self, at: int) -> tuple[int, ...]:
        """The next token, if the budget has room only for the whitespace before the closing mark. A model that sees
        the mark in the middle of a line takes it for a part of its thinking, and thinks on in its answer."""
        thought = self._thought
        if thought.budget is None or not thought.before_closing:
            return ()
        start = len(thought.opening) + thought.budget - len(thought.before_closing)
        if not len(thought.opening) <= start <= at:
            return ()
        has_ended_line = at == start > 0 and self._vocabulary.tokens[self._tokens[-1]].endswith(b"\n")
        return thought.closing[:1] if has_ended_line else (thought.before_closing[at - start],)

    def _mask(self, tokens: Iterable[int], bits: int = 0) -> bytes:
        return mask_of(tokens, self._width, bits)


class _UpToGrammar:
    """A `Walker` that stops where the answer's grammar would begin, since only a worker may draft under a grammar."""

    def __init__(self, matcher: ThinkingMatcher) -> None:
        self._matcher = matcher
        self.position, self.rollback = matcher.position, matcher.rollback

    def accept(self, token: int) -> bool:
        accepted = self._matcher.accept(token)
        if accepted and self._matcher.in_grammar:
            self.rollback(1)
            return False
        return accepted
