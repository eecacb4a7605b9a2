"""All of one request's state in the engine."""

import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import islice, takewhile
from typing import TypeVar

from maskloop.engine.arrays import Array, Backend, few_tokens
from maskloop.engine.drafts import Drafter
from maskloop.engine.lookout import Lookout, look
from maskloop.engine.passes import RowCache, Segment
from maskloop.engine.sampler import Draw, Sampler
from maskloop.engine.scoring import Scorer
from maskloop.engine.stages import GrammarStage
from maskloop.engine.tape import Tape
from maskloop.engine.thinking import Part, ThinkingMatcher
from maskloop.engine.timing import Load, StepTime
from maskloop.engine.transcript import Transcript
from maskloop.engine.watch import Watch
from maskloop.errors import ConstraintError, MaskloopError, step_fault
from maskloop.grammar.guessing import FreeText, look_ahead, may_repeat
from maskloop.protocols import (
    Attach,
    DraftPlan,
    Fault,
    Feed,
    Grammar,
    GrammarPending,
    Guess,
    Matcher,
    Outlook,
    Position,
    Progress,
    RequestId,
    Review,
    RowSpec,
    Unconstrained,
    Vocabulary,
)
from maskloop.types import FinishReason

T = TypeVar("T")


class Row:
    """Its tape has the prompt and the answer so far, but for while a scorer has borrowed it.

    Between a pass and its sampling the row holds logits. It can stay so over many steps, while it waits for its
    grammar or for a mask. A draft comes with its masks, so it is settled in the step that runs it.
    """

    def __init__(
        self, id_: RequestId, spec: RowSpec, cache: RowCache, drafter: Drafter, backend: Backend, vocabulary: Vocabulary
    ) -> None:
        self.id = id_
        self._tape = Tape(spec.prompt, cache)
        self._written = Transcript(spec)
        self.end: FinishReason | MaskloopError | None = None
        self._spec = spec
        self._backend = backend
        self._vocabulary = vocabulary
        self._stop_ids = vocabulary.stop_ids | spec.stop_ids
        self._grammar: Grammar | None = None
        self._watch: Watch | None = None
        self._sampler = self._new_sampler() if isinstance(spec.guide, Unconstrained) else spec.guide
        self._drafter = drafter
        self._guesses: deque[Guess] = deque()
        self._logits: deque[Array] = deque()
        self._lookout = Lookout()
        self._cuts: list[int] = []
        """Stop strings that the last token completed. Its text is held until the grammar says if one applies."""
        self._cached_tokens = 0
        self._forward_passes = 0
        self._pass_positions = self._pass_tokens = 0
        """The positions of the last pass, and the tokens that it has given."""
        self._scores: tuple[float, ...] = ()
        self._scorer = self._new_scorer() if spec.options and not spec.thought else None
        self._end_after_scoring: FinishReason | None = None
        """Options follow the thinking, so a row that thinks scores them last."""

    @property
    def tokens(self) -> list[int]:
        return self._tape.tokens

    @property
    def cache(self) -> RowCache:
        return self._tape.cache

    def attempt(self, action: Callable[[], T]) -> T | None:
        """Act, unless the row has ended. If that fails, it ends with the fault."""
        if self.end is None:
            try:
                return action()
            except Exception as error:
                self.fail(error)
        return None

    def fail(self, error: Exception) -> None:
        """The caller may keep the error for long, and its frames hold the arrays of the pass."""
        traceback.clear_frames(error.__traceback__)
        self.end = step_fault(error)

    def close(self) -> None:
        """Frees its arrays, whoever still holds the row."""
        self._stop_looking()
        self._logits.clear()
        self._scorer = None
        self.cache.close()

    def pause(self) -> None:
        """A mask in progress is dropped with its matcher, and asked for again when the row is next fed."""
        self._stop_looking()
        if (stage := self._stage) and (matcher := self._new_matcher()):
            stage.matcher = matcher
            for token in self._written.tokens:
                stage.matcher.accept(token)

    def evict(self, empty: RowCache) -> None:
        self._tape.cache = empty
        if not self.answered:
            self._cached_tokens = 0
        self._drop_unused_positions()

    def attach(self, attach: Attach) -> None:
        self._grammar, watch = attach.grammar, Watch(self._spec, attach)
        self._watch = watch if watch.needed else None
        self._sampler = self._new_sampler()

    def adopt(self, cache: RowCache, tokens: int) -> None:
        """Take over a cache whose first `tokens` are the row's own. The last token is always fed, for its logits."""
        self.cache.close()
        self._tape.cache = cache
        cache.rewind(min(tokens, len(self.tokens) - 1))
        cache.compact()
        if not self.answered:
            self._cached_tokens = min(cache.length, len(self._spec.prompt))

    def rewind(self, count: int) -> None:
        """Take back the last `count` tokens of the answer, even a stop token. No mask may be filling."""
        if not 0 <= count <= self.answered or self.filling:
            raise ValueError(f"can't rewind {count} tokens of {self.answered} now")
        if count:
            self._chain.rollback(count)
            self._written.rollback(count)
            self._tape.cut(len(self.tokens) - count)
            self._drafter.forget()
            self.end = None
            self._cuts = []
            self._drop_unused_positions()

    def plan(self, feed: Feed, time: StepTime, load: Load) -> DraftPlan | None:
        """For this step's draft, if the row can use one and has none."""
        if not self._may_look or self._logits:
            return None
        # A rejection sends a recurrent row back to the start of the pass, which must not be a long way.
        if feed.tokens < self._unfed or self._must_hear or (self._drafter.replays and self._unfed > 1):
            return None
        return self._drafter.plan(self.tokens, self._draft_room(feed), time, load)

    def start_masks(self, feed: Feed, plan: DraftPlan | None) -> Future[Outlook] | None:
        """Start on the draft and the masks that this step needs."""
        if not self._may_look:
            return None
        if feed.tokens < self._unfed and not self._must_hear:
            return None
        if grammar := self._stage:
            query = self._watch.query(self.answered) if self._watch else None
            return self._lookout.start(partial(look, grammar.matcher, plan, self._cuts, query, last=self._at_limit))
        if plan and may_repeat(plan):
            self._guesses = deque(look_ahead(FreeText(), Position(None, False), plan, self._vocabulary).guesses)
        return None

    @property
    def guided(self) -> bool:
        return self._stage is not None

    @property
    def mask_seconds(self) -> float:
        """What its last masks took."""
        return self._lookout.last_seconds

    @property
    def filling(self) -> Future[Outlook] | None:
        return self._lookout.future

    @property
    def slow(self) -> bool:
        return self._lookout.slow

    def segment(self, feed: Feed, few: int) -> Segment[RowCache] | None:
        """The row's part of this step's pass, if it has one. See `Forward.few`."""
        if self._logits or not feed.tokens:
            return None
        if not (isinstance(self._sampler, GrammarPending) or self._scorer):
            self._hear()
        if self._scorer:
            return self._scorer.segment(feed)
        if self.end or self._must_hear:
            return None
        start = self.cache.length
        if feed.tokens < self._unfed:
            return Segment(self.cache, self.tokens[start : start + feed.tokens], 0)
        draft = self._draft(feed)
        if draft:
            self.cache.checkpoint()
        narrowed = 0 if self._spec.sampling.confidence else 1 + len(draft)  # That reads the masked logits too.
        only = [few_tokens(position.mask, few) for position in islice(self._positions, narrowed)]
        return Segment(self.cache, [*self.tokens[start:], *draft], 1 + len(draft), only)

    def hold(self, logits: Array) -> None:
        """Keep `[positions, vocab]` logits until the row may sample."""
        if scorer := self._scorer:
            scorer.take(logits)
            if scorer.scores is None:
                return
            self._scores, self._scorer, self.end = scorer.scores, None, self._end_after_scoring
            if self.end or self._unfed:
                return
            logits = scorer.first_logits
        self._logits.extend(logits[position] for position in range(len(logits)))
        self._pass_positions, self._pass_tokens = len(logits), 0

    def keep_apart(self) -> None:
        """Logits that wait for another step are copied, or they would keep those of every row in this one."""
        if self._logits:
            self._logits = deque(logits + 0 for logits in self._logits)
            self._backend.finish(*self._logits)

    def draw(self) -> Draw | None:
        """Choose at the next held position, if the row may."""
        if isinstance(self._sampler, GrammarPending) or self._scorer or not self._hear() or not self._logits:
            return None
        grammar = self._sampler.grammar
        if grammar and grammar.positions[0].allows_only(frozenset()):
            raise ConstraintError(f"the constraint allows no token after the answer's first {self.answered}")
        return self._sampler.draw(self._logits[0])

    def commit(self, draw: Draw) -> None:
        """Add the drawn token. The next held position stays of use only if the draft guessed this one."""
        token, logprob, weight = self._chain.commit(draw)
        self._logits.popleft()
        self.tokens.append(token)
        self._forward_passes += not self._pass_tokens
        self._pass_tokens += 1
        is_stop = token in self._stop_ids
        piece = b"" if is_stop else self._spec.markers.get(token, self._vocabulary.tokens[token])
        cuts = self._written.add(token, piece, self._last_part, None if is_stop else logprob, weight)
        guessed = bool(self._guesses) and self._drafter.judge(self._guesses.popleft(), token)
        free = self._chain.grammar is None
        if is_stop:
            self._propose("stop")
        elif cuts and free:
            self._written.text.cut(cuts[0])
            self._finish("stop")
        elif cuts:
            self._cuts = cuts
        elif free or (guessed and self._positions):
            self._end_if_over()
        if self.end or self._cuts or self._proposed or not guessed:
            self._drop_unused_positions()
        if not self._logits:
            self._drafter.passed(self._pass_tokens, self._pass_positions)

    def report(self, work_bytes: int) -> Progress | Fault:
        if isinstance(self.end, MaskloopError):
            return Fault(self.id, self.end)
        written, watch, is_over = self._written, self._watch, self.end is not None
        settled = watch.settled if watch and not is_over else self.answered
        taken_back, tokens = self._tape.news()
        return Progress(
            row=self.id,
            unfed=self._unfed,
            taken_back=taken_back,
            tokens=tokens,
            text="" if self._cuts else written.text.release(final=is_over, tokens=settled),
            thinking=written.thinking.release(final=True),
            logprobs=written.release_logprobs(settled),
            completion_tokens=self.answered,
            thinking_tokens=written.thinking_tokens,
            cached_tokens=self._cached_tokens,
            forward_passes=self._forward_passes,
            finish=self.end,
            closed_early=self.end == "stop" and watch is not None and watch.closed_early(written.thinking_tokens),
            weights=written.weights if is_over else (),
            scores=self._scores if is_over else (),
            slow=self.slow,
            trims=self.cache.trims,
            cache_bytes=self.cache.nbytes,
            work_bytes=work_bytes,
        )

    @property
    def answered(self) -> int:
        return len(self._written.tokens)

    @property
    def _at_limit(self) -> bool:
        return self.answered >= self._spec.max_tokens

    @property
    def _must_hear(self) -> bool:
        """The answer may well be over, and the grammar has yet to say how. Another pass would be wasted."""
        return bool(self._cuts) or self._at_limit or self._proposed

    @property
    def _proposed(self) -> bool:
        return self._watch is not None and self._watch.proposed is not None

    @property
    def _may_look(self) -> bool:
        return not (isinstance(self._sampler, GrammarPending) or self._scorer or self.filling or self._positions)

    @property
    def _unfed(self) -> int:
        return self._tape.unfed

    @property
    def _chain(self) -> Sampler:
        assert isinstance(self._sampler, Sampler), "a row samples only once its grammar has arrived"
        return self._sampler

    @property
    def _stage(self) -> GrammarStage | None:
        return self._sampler.grammar if isinstance(self._sampler, Sampler) else None

    @property
    def _positions(self) -> deque[Position]:
        return self._stage.positions if self._stage else deque()

    def _new_sampler(self) -> Sampler:
        spec, repairs = self._spec, self._watch is not None and self._watch.course.repairs > 0
        return Sampler(
            self._backend, self._vocabulary, spec.sampling, spec.prompt, self._new_matcher(), repairs=repairs
        )

    def _new_scorer(self) -> Scorer:
        context = len(self._spec.prompt) + self._written.thinking_tokens
        return Scorer(self._tape, context, self._spec.options, self._stop_ids, self._backend.xp)

    def _new_matcher(self) -> Matcher | None:
        matcher = self._grammar.matcher(self._spec.stop_ids) if self._grammar else None
        thought = self._watch.thought if self._watch else self._spec.thought
        return ThinkingMatcher(thought, matcher, self._vocabulary, self._stop_ids) if thought else matcher

    @property
    def _last_part(self) -> Part:
        matcher = self._stage and self._stage.matcher
        return matcher.last_part if isinstance(matcher, ThinkingMatcher) else "answer"

    def _stop_looking(self) -> None:
        self._lookout.close()
        if stage := self._stage:
            stage.matcher.close()

    def _draft_room(self, feed: Feed) -> int:
        return max(min(feed.draft, self._spec.max_tokens - self.answered - 1), 0)

    def _draft(self, feed: Feed) -> list[int]:
        """A guess that would end the answer needs no place in the pass: nothing is sampled after it."""
        guesses = islice(takewhile(lambda guess: guess.drafted, self._guesses), self._draft_room(feed))
        draft = [guess.token for guess in guesses]
        return draft[:-1] if draft and self._positions and self._is_end(self._positions[len(draft)]) else draft

    def _hear(self) -> bool:
        """Take in what the grammar has said, which may end the row. Returns whether it may sample."""
        grammar = self._chain.grammar
        if grammar is None:
            return True
        if outlook := self._lookout.take():
            self._cuts = []
            grammar.positions, self._guesses = deque(outlook.positions), deque(outlook.guesses)
            if outlook.review and self._heed(outlook.review):
                return False
            if outlook.cut is not None:
                self._written.text.cut(outlook.cut)
                self._finish("stop")
            else:
                self._end_if_over()
        return self.end is None and bool(grammar.positions)

    def _heed(self, review: Review) -> bool:
        """Returns whether it sent the row back, or ended it."""
        assert self._watch is not None
        if ending := self._watch.hear(review, self.answered):
            self._finish(ending)
        if review.blamed and self._chain.discount:
            self._chain.discount.blame(review.back, review.blamed)
        self.rewind(review.back)
        return bool(ending or review.back)

    def _propose(self, ending: FinishReason) -> None:
        if self._watch is None:
            self._finish(ending)
        else:
            self._watch.proposed = ending
            self._drop_unused_positions()

    def _finish(self, ending: FinishReason) -> None:
        if self._spec.options and not self._scores and self.answered > self._written.thinking_tokens:
            self._drop_unused_positions()
            self._scorer, self._end_after_scoring = self._new_scorer(), ending
        else:
            self.end = ending

    def _end_if_over(self) -> None:
        """An answer that only a stop token can follow ends without one, even at its limit."""
        if self.answered and self._positions and self._is_end(self._positions[0]):
            self._propose("stop")
        elif self._at_limit:
            self._propose("length")

    def _is_end(self, position: Position) -> bool:
        return position.complete and position.allows_only(self._stop_ids)

    def _drop_unused_positions(self) -> None:
        self._guesses.clear()
        self._logits.clear()
        self._positions.clear()
        self.cache.rewind(len(self.tokens) - 1)
