"""All of one request's state in the engine."""

from collections import deque
from concurrent.futures import Future
from functools import partial

from maskloop.engine.arrays import Array, Backend
from maskloop.engine.lookout import Lookout, Outlook, look
from maskloop.engine.passes import RowCache, Segment
from maskloop.engine.sampler import Draw, Sampler
from maskloop.engine.stages import GrammarStage
from maskloop.engine.text import AnswerText
from maskloop.engine.thinking import ThinkingMatcher
from maskloop.errors import ConstraintError, MaskloopError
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
        self._spec = spec
        self._backend = backend
        self._vocabulary = vocabulary
        self._stop_ids = vocabulary.stop_ids | spec.stop_ids
        self._grammar: Grammar | None = None
        self._sampler = self._new_sampler() if isinstance(spec.guide, Unconstrained) else spec.guide
        self._text = AnswerText(spec.stop_strings, drop_leading_space=spec.drop_leading_space)
        self._thinking = AnswerText(())
        self._thinking_tokens = 0
        self._draft: deque[int] = deque()
        self._logits: deque[Array] = deque()
        self._lookout = Lookout()
        self._cuts: list[int] = []
        """Stop strings that the last token completed. Its text is held until the grammar says if one applies."""
        self._logprobs: list[Logprob] = []
        self._cached_tokens = 0
        self._forward_passes = 0
        self._pass_counted = False

    def close(self) -> None:
        """Frees its arrays, whoever still holds the row."""
        self._stop_looking()
        self._logits.clear()
        self.cache.close()

    def pause(self) -> None:
        """A mask in progress is dropped with its matcher, and asked for again when the row is next fed."""
        self._stop_looking()
        if (stage := self._stage) and (matcher := self._new_matcher()):
            stage.matcher = matcher
            for token in self.tokens[len(self._spec.prompt) :]:
                stage.matcher.accept(token)

    def evict(self, empty: RowCache) -> None:
        self.cache = empty
        self._drop_unused_positions()

    def attach(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._sampler = self._new_sampler()

    def adopt(self, twin: "Row") -> None:
        """Take over the work on the prompt that `twin` has done. The last token is fed again, for its logits."""
        self.cache = twin.cache.clone()
        self.cache.rewind(len(self._spec.prompt) - 1)
        self.cache.compact()
        self._cached_tokens = self.cache.length

    def rewind(self, count: int) -> None:
        """Take back the last `count` tokens of the answer, even a stop token. No mask may be filling."""
        if not 0 <= count <= self.answered or self.filling:
            raise ValueError(f"can't rewind {count} tokens of {self.answered} now")
        if count:
            self._chain.rollback(count)
            self._text.rollback(count)
            self._thinking.rollback(count)
            del self.tokens[-count:]
            self._thinking_tokens = min(self._thinking_tokens, self.answered)
            self.end = None
            self._cuts = []
            self._drop_unused_positions()

    def start_masks(self, feed: Feed) -> Future[Outlook] | None:
        """Take the feed's draft if it can be used, and start on the masks that this step needs."""
        if isinstance(self._sampler, GrammarPending) or self.filling:
            return None
        if feed.tokens < self._unfed and not self._must_hear:
            return None
        grammar = self._sampler.grammar
        # A row that is replaying takes no draft: another rejection would send it back again.
        if self._unfed == 1 and not (grammar and grammar.positions):
            self._draft = self._usable(feed.draft)
        if grammar is None or grammar.positions:
            return None
        return self._lookout.start(partial(look, grammar.matcher, tuple(self._draft), self._cuts, last=self._at_limit))

    @property
    def filling(self) -> Future[Outlook] | None:
        return self._lookout.future

    @property
    def slow(self) -> bool:
        return self._lookout.slow

    def segment(self, feed: Feed) -> Segment[RowCache] | None:
        """The row's part of this step's pass, if it has one."""
        if self._logits or not feed.tokens:
            return None
        if self.answered:
            self._hear()
            if self.end or self._must_hear:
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
        self._pass_counted = False

    def keep_apart(self) -> None:
        """Logits that wait for another step are copied, or they would keep those of every row in this one."""
        if self._logits:
            self._logits = deque(logits + 0 for logits in self._logits)
            self._backend.finish(*self._logits)

    def draw(self) -> Draw | None:
        """Choose at the next held position, if the row may."""
        if isinstance(self._sampler, GrammarPending) or not self._hear() or not self._logits:
            return None
        grammar = self._sampler.grammar
        if grammar and grammar.positions[0].allows_only(frozenset()):
            raise ConstraintError(f"the constraint allows no token after the answer's first {self.answered}")
        return self._sampler.draw(self._logits[0])

    def commit(self, draw: Draw) -> None:
        """Add the drawn token. The next held position stays of use only if the draft guessed this one."""
        token, logprob = self._chain.settle(draw)
        self._chain.accept(token)
        self._logits.popleft()
        self.tokens.append(token)
        self._forward_passes += not self._pass_counted
        self._pass_counted = True
        is_stop = token in self._stop_ids
        cuts = self._write(b"" if is_stop else self._spec.markers.get(token, self._vocabulary.tokens[token]))
        if logprob and not is_stop and self.answered > self._thinking_tokens:
            self._logprobs.append(logprob)
        guessed = bool(self._draft) and self._draft.popleft() == token
        free = self._chain.grammar is None
        if is_stop:
            self.end = "stop"
        elif cuts and free:
            self._text.cut(cuts[0])
            self.end = "stop"
        elif cuts:
            self._cuts = cuts
        elif free or guessed:
            self._end_if_over()
        if self.end or self._cuts or not guessed:
            self._drop_unused_positions()

    def report(self, work_bytes: int) -> Progress | Fault:
        if isinstance(self.end, MaskloopError):
            return Fault(self.id, self.end)
        logprobs, self._logprobs = self._logprobs, []
        return Progress(
            row=self.id,
            unfed=self._unfed,
            text="" if self._cuts else self._text.release(final=self.end is not None),
            thinking=self._thinking.release(final=True),
            logprobs=tuple(logprobs),
            completion_tokens=self.answered,
            thinking_tokens=self._thinking_tokens,
            cached_tokens=self._cached_tokens,
            forward_passes=self._forward_passes,
            finish=self.end,
            slow=self.slow,
            cache_bytes=self.cache.nbytes,
            work_bytes=work_bytes,
        )

    @property
    def answered(self) -> int:
        return len(self.tokens) - len(self._spec.prompt)

    @property
    def _at_limit(self) -> bool:
        return self.answered >= self._spec.max_tokens

    @property
    def _must_hear(self) -> bool:
        """The answer may well be over, and the grammar has yet to say how. Another pass would be wasted."""
        return bool(self._cuts) or self._at_limit

    @property
    def _unfed(self) -> int:
        return max(len(self.tokens) - self.cache.length, 0)

    @property
    def _chain(self) -> Sampler:
        assert isinstance(self._sampler, Sampler), "a row samples only once its grammar has arrived"
        return self._sampler

    @property
    def _stage(self) -> GrammarStage | None:
        return self._sampler.grammar if isinstance(self._sampler, Sampler) else None

    def _new_sampler(self) -> Sampler:
        return Sampler(self._backend, self._vocabulary, self._spec.sampling, self._spec.prompt, self._new_matcher())

    def _new_matcher(self) -> Matcher | None:
        matcher = self._grammar.matcher(self._spec.stop_ids) if self._grammar else None
        thought = self._spec.thought
        return ThinkingMatcher(thought, matcher, self._vocabulary, self._stop_ids) if thought else matcher

    def _write(self, piece: bytes) -> list[int]:
        """Adds the last token's bytes to the thinking or to the answer. See `AnswerText.push`."""
        matcher = self._stage and self._stage.matcher
        part = matcher.last_part if isinstance(matcher, ThinkingMatcher) else "answer"
        self._thinking_tokens += part != "answer"
        self._thinking.push(piece if part == "thinking" else b"")
        return self._text.push(piece if part == "answer" else b"")

    def _stop_looking(self) -> None:
        self._lookout.close()
        if stage := self._stage:
            stage.matcher.close()

    def _usable(self, draft: tuple[int, ...]) -> deque[int]:
        """The draft, up to the token limit or the first token that has no text to follow it."""
        usable: deque[int] = deque()
        for token in draft[: max(self._spec.max_tokens - self.answered - 1, 0)]:
            if token in self._stop_ids or not 0 <= token < len(self._vocabulary.tokens):
                break
            usable.append(token)
        return usable

    def _hear(self) -> bool:
        """Take in what the grammar has said, which may end the row. Returns whether it may sample."""
        grammar = self._chain.grammar
        if grammar is None:
            return True
        if outlook := self._lookout.take():
            self._cuts = []
            grammar.positions = deque(outlook.positions)
            if outlook.cut is not None:
                self._text.cut(outlook.cut)
                self.end = "stop"
            else:
                self._end_if_over()
        return self.end is None and bool(grammar.positions)

    def _end_if_over(self) -> None:
        """An answer that only a stop token can follow ends without one, even at its limit."""
        grammar = self._chain.grammar
        next_ = grammar.positions[0] if grammar and grammar.positions else None
        if self.answered and next_ and next_.complete and next_.allows_only(self._stop_ids):
            self.end = "stop"
        elif self._at_limit:
            self.end = "length"

    def _drop_unused_positions(self) -> None:
        self._draft.clear()
        self._logits.clear()
        if stage := self._stage:
            stage.positions.clear()
        self.cache.rewind(len(self.tokens) - 1)
