"""All of one request's state in the engine."""

import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from maskloop import limits
from maskloop.engine.arrays import Array, Backend
from maskloop.engine.cache import RowCache
from maskloop.engine.forward import Segment
from maskloop.engine.sampler import Draw, Sampler
from maskloop.engine.text import AnswerText
from maskloop.errors import ConstraintError, MaskloopError
from maskloop.lane import Lane
from maskloop.protocols import (
    Fault,
    Feed,
    Grammar,
    GrammarPending,
    Matcher,
    Progress,
    RequestId,
    RowSpec,
    Unconstrained,
    Vocabulary,
)
from maskloop.types import FinishReason, Logprob


@dataclass(frozen=True)
class _Filling:
    """Masks that another thread is filling. Until it ends, that thread alone may touch the matcher."""

    future: Future[None]
    deadline: float


class Row:
    """`tokens` is the prompt and the answer so far. The cache holds a prefix of it, and the rest is unfed.

    Between a pass and its sampling the row holds logits, and the cache holds the draft too. It can stay so
    over many steps, while it waits for its grammar or for a mask.
    """

    def __init__(
        self, id_: RequestId, spec: RowSpec, cache: RowCache, backend: Backend, vocabulary: Vocabulary
    ) -> None:
        self.id = id_
        self.cache = cache
        self.tokens = list(spec.prompt)
        self.end: FinishReason | MaskloopError | None = None
        self.may_be_over = False
        """The answer is complete. If its next mask allows only a stop token, it ends without another pass."""
        self._spec = spec
        self._backend = backend
        self._vocabulary = vocabulary
        self._stop_ids = vocabulary.stop_ids | spec.stop_ids
        self._sampler = self._new_sampler(None) if isinstance(spec.guide, Unconstrained) else spec.guide
        self._text = AnswerText(spec.stop_strings, drop_leading_space=spec.drop_leading_space)
        self._draft: deque[int] = deque()
        self._logits: deque[Array] = deque()
        self._filling: _Filling | None = None
        self._mask_lane: Lane | None = None
        """The row's own, so that a slow mask holds up no other."""
        self._logprobs: list[Logprob] = []
        self._cached_tokens = 0
        self._forward_passes = 0

    def close(self) -> None:
        if self._mask_lane:
            self._mask_lane.close()

    def attach(self, grammar: Grammar) -> None:
        self._sampler = self._new_sampler(grammar.matcher(self._spec.stop_ids))

    def adopt(self, twin: "Row") -> None:
        """Take over the work on the prompt that `twin` has done. The last token is fed again, for its logits."""
        self.cache = twin.cache.clone()
        self.cache.rewind(len(self._spec.prompt) - 1)
        self._cached_tokens = self.cache.length

    def rewind(self, count: int) -> None:
        """Take back the last `count` tokens of the answer, even a stop token. No mask may be filling."""
        if not 0 <= count <= self._answered or self._filling is not None:
            raise ValueError(f"can't rewind {count} tokens of {self._answered} now")
        if count:
            self._chain.rollback(count)
            self._text.rollback(count)
            del self.tokens[-count:]
            self.end = None
            self._note_completeness()
            self._drop_unused_positions()

    def start_masks(self, feed: Feed) -> Future[None] | None:
        """Take the feed's draft if it can be used, and start on the masks that this step needs."""
        if isinstance(self._sampler, GrammarPending) or feed.tokens < self._unfed or self._filling:
            return None
        grammar = self._sampler.grammar
        # A row that is replaying takes no draft: another rejection would send it back again.
        if self._unfed == 1 and not (grammar and grammar.masks):
            self._draft = self._usable(feed.draft)
        if grammar is None or grammar.masks:
            return None
        self._mask_lane = self._mask_lane or Lane("mask")
        future = self._mask_lane.submit(partial(grammar.fill, tuple(self._draft)))
        self._filling = _Filling(future, time.monotonic() + limits.MASK_SECONDS)
        return future

    @property
    def filling(self) -> Future[None] | None:
        return self._filling.future if self._filling else None

    def segment(self, feed: Feed) -> Segment | None:
        """The row's part of this step's pass, if it has one."""
        if self._logits or not feed.tokens:
            return None
        if self.may_be_over:
            if not self._masks_ready():
                return None
            grammar = self._chain.grammar
            if grammar and grammar.allows_only(self._stop_ids):
                self.end = "stop"
            elif self._answered >= self._spec.max_tokens:
                self.end = "length"
            if self.end:
                return None
        start = self.cache.length
        if feed.tokens < self._unfed:
            return Segment(self.cache, self.tokens[start : start + feed.tokens], 0)
        if self._draft:
            self.cache.checkpoint()
        return Segment(self.cache, [*self.tokens[start:], *self._draft], 1 + len(self._draft))

    def hold(self, logits: Array) -> None:
        """Keep `[positions, vocab]` logits until the row may sample."""
        self._logits.extend(logits[position] for position in range(len(logits)))
        self._forward_passes += 1

    def draw(self) -> Draw | None:
        """Choose at the next held position, if the row may."""
        if not self._logits or isinstance(self._sampler, GrammarPending) or not self._masks_ready():
            return None
        grammar = self._sampler.grammar
        if grammar and grammar.allows_only(frozenset()):
            raise ConstraintError(f"the constraint allows no token after the answer's first {self._answered}")
        return self._sampler.draw(self._logits[0])

    def commit(self, draw: Draw) -> None:
        """Add the drawn token. The next held position stays of use only if the draft guessed this one."""
        token, logprob = self._chain.settle(draw)
        self._chain.accept(token)
        self._logits.popleft()
        self.tokens.append(token)
        grammar = self._chain.grammar
        is_stop = token in self._stop_ids
        piece = b"" if is_stop else self._vocabulary.tokens[token]
        if logprob and not is_stop:
            self._logprobs.append(logprob)
        self._note_completeness()
        if self._text.push(piece, grammar.matcher.complete_without if grammar else lambda _: True) or is_stop:
            self.end = "stop"
        elif self._answered >= self._spec.max_tokens and not self.may_be_over:
            self.end = "length"
        if self.end or not self._draft or self._draft.popleft() != token or self._is_closed():
            self._drop_unused_positions()

    def report(self) -> Progress | Fault:
        if isinstance(self.end, MaskloopError):
            return Fault(self.id, self.end)
        logprobs, self._logprobs = self._logprobs, []
        return Progress(
            row=self.id,
            unfed=self._unfed,
            text=self._text.release(final=self.end is not None),
            logprobs=tuple(logprobs),
            completion_tokens=self._answered,
            cached_tokens=self._cached_tokens,
            forward_passes=self._forward_passes,
            finish=self.end,
        )

    @property
    def _answered(self) -> int:
        return len(self.tokens) - len(self._spec.prompt)

    @property
    def _unfed(self) -> int:
        return max(len(self.tokens) - self.cache.length, 0)

    @property
    def _chain(self) -> Sampler:
        assert isinstance(self._sampler, Sampler), "a row samples only once its grammar has arrived"
        return self._sampler

    def _new_sampler(self, matcher: Matcher | None) -> Sampler:
        return Sampler(self._backend, self._vocabulary, self._spec.sampling, self._spec.prompt, matcher)

    def _usable(self, draft: tuple[int, ...]) -> deque[int]:
        """The draft, up to the token limit or the first token that has no text to follow it."""
        usable: deque[int] = deque()
        for token in draft[: max(self._spec.max_tokens - self._answered - 1, 0)]:
            if token in self._stop_ids or not 0 <= token < len(self._vocabulary.tokens):
                break
            usable.append(token)
        return usable

    def _masks_ready(self) -> bool:
        if self._filling and self._filling.future.done():
            future, self._filling = self._filling.future, None
            future.result()
        elif self._filling and time.monotonic() > self._filling.deadline:
            raise ConstraintError(f"one mask took over {limits.MASK_SECONDS:g} s; simplify the constraint")
        grammar = self._chain.grammar
        return self._filling is None and (grammar is None or bool(grammar.masks))

    def _note_completeness(self) -> None:
        grammar = self._chain.grammar
        self.may_be_over = self._answered > 0 and grammar is not None and grammar.matcher.complete

    def _is_closed(self) -> bool:
        """In mid-draft: whether nothing but a stop token can follow, as `segment` would find without a draft."""
        grammar = self._chain.grammar
        return self.may_be_over and grammar is not None and grammar.allows_only(self._stop_ids)

    def _drop_unused_positions(self) -> None:
        self._draft.clear()
        self._logits.clear()
        if grammar := self._chain.grammar:
            grammar.masks.clear()
        self.cache.rewind(len(self.tokens) - 1)
