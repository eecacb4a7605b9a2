"""All of one request's state in the engine: what it feeds to each pass, and what it does with the logits."""

import traceback
from collections import deque
from collections.abc import Callable
from itertools import islice, takewhile
from typing import TypeVar

from maskloop import limits
from maskloop.engine.arrays import Array, Backend, few_tokens
from maskloop.engine.backends.protocol import RowCache, Segment
from maskloop.engine.branches import Branches
from maskloop.engine.drafts import Drafter
from maskloop.engine.masks import MaskChannel, Masks
from maskloop.engine.protocol import Attach, Fault, Feed, Progress, RequestId
from maskloop.engine.sampler import Draw
from maskloop.engine.tape import Tape
from maskloop.engine.timing import Load, StepTime
from maskloop.engine.transcript import Transcript
from maskloop.engine.writer import Writer
from maskloop.errors import MaskloopError, step_fault
from maskloop.grammar.match.guessing import FreeText, look_ahead, may_repeat
from maskloop.grammar.protocol import DraftPlan, Guess, Position, SequenceSpec, Unconstrained
from maskloop.grammar.steering.in_engine.context import Shared, TokenClasses
from maskloop.grammar.steering.in_engine.explanation import Explanation
from maskloop.grammar.steering.in_engine.inquiry import Probe, Wait
from maskloop.types import FinishReason

T = TypeVar("T")


class Row:
    """Its tape has the prompt and the answer so far, but for while an inquiry's branches have borrowed it.

    Between a pass and its sampling the row holds logits. It can stay so over many steps, while it waits for its
    grammar or for a mask. A draft comes with its masks, so it is settled in the step that runs it.
    """

    def __init__(
        self,
        id_: RequestId,
        spec: SequenceSpec,
        cache: RowCache,
        drafter: Drafter,
        backend: Backend,
        classes: TokenClasses,
        shared: Shared,
        masks: Masks,
    ) -> None:
        self.id = id_
        self.end: FinishReason | MaskloopError | None = None
        self._spec = spec
        self._backend = backend
        self._classes = classes
        self._shared = shared
        self._masks = masks
        self._is_free = isinstance(spec.guide, Unconstrained)
        self._tape = Tape(spec.prompt, cache)
        self._written = Transcript(spec)
        self._writer: Writer | None = None
        """None while the row waits for its grammar."""
        if self._is_free:
            self.attach(None)
        self._drafter = drafter
        self._guesses: deque[Guess] = deque()
        self._logits: deque[Array] = deque()
        self._cached_tokens = 0
        self._forward_passes = 0
        self._pass_positions = self._pass_tokens = 0
        """The positions of the last pass, and the tokens that it has given."""
        self._branches = Branches(self._tape, len(spec.prompt))

    @property
    def tokens(self) -> list[int]:
        return self._tape.tokens

    @property
    def cache(self) -> RowCache:
        return self._tape.cache

    @property
    def answered(self) -> int:
        return len(self._written.tokens)

    @property
    def guided(self) -> bool:
        return self._writer is not None and self._writer.guided

    @property
    def mask_seconds(self) -> float:
        """What its last masks took."""
        return self._writer.channel.last_seconds if self._writer and self._writer.channel else 0

    @property
    def filling(self) -> MaskChannel | None:
        channel = self._writer.channel if self._writer else None
        return channel if channel and channel.busy else None

    @property
    def slow(self) -> bool:
        return bool(self._writer and self._writer.channel and self._writer.channel.slow)

    @property
    def reconsiders(self) -> bool:
        return self._writer is not None and self._writer.reconsiders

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

    def attach(self, attach: Attach | None) -> None:
        self._writer = Writer(
            self._spec, self._written, attach, self._backend, self._classes, self._shared, self._masks
        )

    def close(self) -> None:
        """Frees its arrays, whoever still holds the row."""
        if self._writer:
            self._writer.close()
        self._logits.clear()
        self._branches.clear()
        self.cache.close()

    def make_room(self, feed: Feed | None) -> None:
        """Give back the copies of its cache for which the step has no room. A row that sits out keeps a checkpoint."""
        self._branches.keep(feed.branches if feed else 0)
        if feed and not (feed.branches or self.reconsiders):
            self.cache.drop_checkpoint()

    def pause(self) -> None:
        self._branches.clear()
        self.cache.drop_checkpoint()
        if self._writer:
            self._writer.pause()

    def evict(self, empty: RowCache) -> None:
        self._tape.cache = empty
        self._branches.clear()
        if not self.answered:
            self._cached_tokens = 0
        self._drop_unused_positions()

    def adopt(self, cache: RowCache, tokens: int) -> None:
        """Take over a cache whose first `tokens` are the row's own. The last token is always fed, for its logits."""
        self.cache.close()
        self._tape.cache = cache
        self._branches.clear()
        cache.rewind(min(tokens, len(self.tokens) - 1))
        cache.compact()
        if not self.answered:
            self._cached_tokens = min(cache.length, len(self._spec.prompt))

    def plan(self, feed: Feed, time: StepTime, load: Load) -> DraftPlan | None:
        """For this step's draft, if the row can use one and has none."""
        writer, unfed = self._writer, self._tape.unfed
        if self._logits or not (writer and writer.may_look) or writer.must_hear or writer.reconsiders:
            return None
        # A rejection sends a recurrent row back to the start of the pass, which must not be a long way.
        if feed.tokens < unfed or (self._drafter.replays and unfed > 1):
            return None
        return self._drafter.plan(self.tokens, self._draft_room(feed), time, load)

    def start_masks(self, feed: Feed, plan: DraftPlan | None) -> MaskChannel | None:
        """Start on the draft and the masks that this step needs."""
        writer = self._writer
        if not (writer and writer.may_look) or (feed.tokens < self._tape.unfed and not writer.must_hear):
            return None
        if writer.guided:
            return writer.start_look(plan)
        if plan and may_repeat(plan):
            self._guesses = deque(look_ahead(FreeText(), Position(None, False), plan, self._classes.vocabulary).guesses)
        return None

    def segments(self, feed: Feed, few: int) -> list[Segment[RowCache]]:
        """The row's part of this step's pass. See `Forward.few`."""
        if self._logits or not feed.tokens:
            return []
        writer = self._heard()
        if writer and isinstance(writer.question, Probe):
            return self._branches.segments(writer.question, self._written.tokens, feed)
        if self.end or (writer and writer.must_hear):
            return []
        start = self.cache.length
        if feed.tokens < self._tape.unfed:
            return [Segment(self.cache, self.tokens[start : start + feed.tokens], 0)]
        draft = self._draft(feed, writer) if writer else []
        if draft:
            self.cache.checkpoint()
        if feed.branches and not (self.cache.cuts_anywhere or (writer and writer.is_in_value)):
            self.cache.checkpoint(lasting=True)  # A value that begins in this pass may be chosen again.
        positions = writer.positions if writer and not self._spec.sampling.confidence else ()  # That reads every logit.
        only = [few_tokens(position, few) for position in islice(positions, 1 + len(draft))]
        return [Segment(self.cache, [*self.tokens[start:], *draft], 1 + len(draft), only)]

    def hold(self, logits: Array) -> None:
        """Keep `[positions, vocab]` logits until the row may sample. A probe's are read at once."""
        if (writer := self._writer) and isinstance(writer.question, Probe):
            self._forward_passes += 1
            if self._branches.take(logits):
                writer.resume()
                self._follow(writer)
        elif len(logits):
            self._logits.extend(logits[position] for position in range(len(logits)))
            self._pass_positions, self._pass_tokens = len(logits), 0

    def keep_apart(self) -> None:
        """Logits that wait for another step are copied, or they would keep those of every row in this one."""
        if self._logits:
            self._logits = deque(logits + 0 for logits in self._logits)
            self._backend.finish(*self._logits)

    def draw(self) -> Draw | None:
        """Choose at the next held position, if the row may."""
        writer = self._heard()
        return writer.draw(self._logits[0]) if writer and writer.may_draw and self._logits else None

    def commit(self, draw: Draw) -> None:
        """Add the drawn token. The next held position stays of use only if the draft guessed this one."""
        assert self._writer, "a row samples only once its grammar has arrived"
        guess = self._guesses.popleft() if self._guesses else None
        self.tokens.append(token := self._writer.commit(draw, guess.token if guess else None))
        self._logits.popleft()
        self._forward_passes += not self._pass_tokens
        self._pass_tokens += 1
        if not (guess and self._drafter.judge(guess, token)) or self._writer.end or self._writer.must_hear:
            self._drop_unused_positions()
        if not self._logits:
            self._drafter.passed(self._pass_tokens, self._pass_positions)
        self._follow(self._writer)

    def report(self, work_bytes: int, passes: int) -> Progress | Fault:
        if isinstance(self.end, MaskloopError):
            return Fault(self.id, self.end)
        written, writer, is_over = self._written, self._writer, self.end is not None
        settled, findings = (writer.settled, writer.findings) if writer else (0, Explanation())
        taken_back, tokens = self._tape.news()
        return Progress(
            row=self.id,
            unfed=self._tape.unfed,
            taken_back=taken_back,
            tokens=tokens,
            text=written.text.release(final=is_over, tokens=settled),
            thinking=written.thinking.release(final=True),
            logprobs=written.release_logprobs(settled),
            completion_tokens=self.answered,
            thinking_tokens=written.thinking_tokens,
            cached_tokens=self._cached_tokens,
            forward_passes=self._forward_passes,
            finish=self.end,
            closed_early=writer is not None and writer.closed_early,
            overruled=findings.overruled,
            weights=written.weights if is_over else (),
            scores=findings.scores,
            wanted=findings.wanted,
            branches=self._branches_wanted(),
            passes=passes,
            slow=self.slow,
            trims=self.cache.trims,
            cache_bytes=self.cache.nbytes,
            work_bytes=work_bytes,
        )

    def _heard(self) -> Writer | None:
        """The writer, once it has taken in the grammar's latest look."""
        if (writer := self._writer) and (reply := writer.hear()):
            self._guesses = deque(reply.guesses)
            self._follow(writer)
        return writer

    def _follow(self, writer: Writer) -> None:
        """Bring the tape and the cache into line with what the writer has done."""
        if writer.revised and not writer.question:
            writer.revised = False
            self._branches.clear()
            self._tape.follow(len(self._spec.prompt), self._written.tokens)
            self._drafter.forget()
            self._drop_unused_positions()
        elif writer.question and self._logits:
            self._drop_unused_positions()
        self.end = writer.end

    def _branches_wanted(self) -> int:
        """A cache that can't be cut wants the room of one for its checkpoint."""
        question = self._writer and self._writer.question
        if isinstance(question, Probe):
            return max(min(len(question.branches), limits.BRANCHES), 1 + len(self._branches.caches))
        if isinstance(question, Wait):
            return 0
        return limits.BRANCHES if question else int(not (self.cache.cuts_anywhere or self._is_free))

    def _draft_room(self, feed: Feed) -> int:
        return max(min(feed.draft, self._spec.max_tokens - self.answered - 1), 0)

    def _draft(self, feed: Feed, writer: Writer) -> list[int]:
        """A guess that would end the answer needs no place in the pass: nothing is sampled after it."""
        guesses = islice(takewhile(lambda guess: guess.drafted, self._guesses), self._draft_room(feed))
        draft = [guess.token for guess in guesses]
        if self._drafter.replays and self._tape.unfed > 1:  # A rejection would send it back to the start of the pass.
            return []
        return (
            draft[:-1]
            if draft and writer.positions and not writer.needs_logits(writer.positions[len(draft)])
            else draft
        )

    def _drop_unused_positions(self) -> None:
        self._guesses.clear()
        self._logits.clear()
        if self._writer:
            self._writer.positions.clear()
        self.cache.rewind(len(self.tokens) - 1)
