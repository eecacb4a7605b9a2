"""The half of a row that turns logits into an answer, and knows when that is over. It knows nothing of the cache."""

from collections import deque
from concurrent.futures import Future
from functools import partial

from maskloop.engine.arrays import Array, Backend
from maskloop.engine.lookout import Lookout, look
from maskloop.engine.sampler import Draw, Sampler
from maskloop.engine.stages import GrammarStage
from maskloop.engine.thinking import Part, ThinkingMatcher
from maskloop.engine.transcript import Transcript
from maskloop.engine.watch import Watch
from maskloop.errors import ConstraintError
from maskloop.protocols import Attach, DraftPlan, Matcher, Outlook, Position, Review, RowSpec, Vocabulary
from maskloop.types import FinishReason


class Writer:
    """A row has one only once it may sample: from the start for free text, and otherwise with its grammar."""

    def __init__(
        self, spec: RowSpec, written: Transcript, attach: Attach | None, backend: Backend, vocabulary: Vocabulary
    ) -> None:
        self.end: FinishReason | None = None
        self.lookout = Lookout()
        self._spec = spec
        self._written = written
        self._vocabulary = vocabulary
        self._stop_ids = vocabulary.stop_ids | spec.stop_ids
        self._grammar = attach.grammar if attach else None
        self._watch = watch if attach and (watch := Watch(spec, attach)).needed else None
        self._cuts: list[int] = []
        """Stop strings that the last token completed. Its text is held until the grammar says if one applies."""
        repairs = self._watch is not None and self._watch.course.repairs > 0
        self._sampler = Sampler(backend, vocabulary, spec.sampling, spec.prompt, self._new_matcher(), repairs=repairs)
        self._stage: GrammarStage | None = self._sampler.grammar

    @property
    def guided(self) -> bool:
        return self._stage is not None

    @property
    def positions(self) -> deque[Position]:
        """Those whose masks have come."""
        return self._stage.positions if self._stage else deque()

    @property
    def may_look(self) -> bool:
        return not (self.lookout.future or self.positions or self.end)

    @property
    def may_draw(self) -> bool:
        return self.end is None and (self._stage is None or bool(self._stage.positions))

    @property
    def must_hear(self) -> bool:
        """The answer may well be over, and the grammar has yet to say how. Another pass would be wasted."""
        return bool(self._cuts or self._at_limit or (self._watch and self._watch.proposed))

    @property
    def settled(self) -> int:
        """The tokens whose text may be sent. A stop string that awaits its verdict may have begun in any."""
        if self._cuts:
            return 0
        return self._watch.settled if self._watch and not self.end else len(self._written.tokens)

    @property
    def closed_early(self) -> bool:
        return (
            self.end == "stop" and self._watch is not None and self._watch.closed_early(self._written.thinking_tokens)
        )

    def close(self) -> None:
        self.lookout.close()
        if self._stage:
            self._stage.matcher.close()

    def pause(self) -> None:
        """A mask in progress is dropped with its matcher, and asked for again when the row is next fed."""
        self.close()
        if self._stage and (matcher := self._new_matcher()):
            self._stage.matcher = matcher
            for token in self._written.tokens:
                matcher.accept(token)

    def start_look(self, plan: DraftPlan | None) -> Future[Outlook]:
        assert self._stage, "free text has no grammar to ask"
        query = self._watch.query(len(self._written.tokens)) if self._watch else None
        return self.lookout.start(partial(look, self._stage.matcher, plan, self._cuts, query, last=self._at_limit))

    def hear(self) -> Outlook | None:
        """Take in what the grammar has said, if it has. That may end the answer, or take some of it back."""
        if not (self._stage and (outlook := self.lookout.take())):
            return None
        self._cuts, self._stage.positions = [], deque(outlook.positions)
        if outlook.review and self._heed(outlook.review):
            return outlook
        if outlook.cut is not None:
            self._written.text.cut(outlook.cut)
            self.end = "stop"
        else:
            self._end_if_over()
        return outlook

    def draw(self, logits: Array) -> Draw:
        if self._stage and self._stage.positions[0].allows_only(frozenset()):
            raise ConstraintError(
                f"the constraint allows no token after the answer's first {len(self._written.tokens)}"
            )
        return self._sampler.draw(logits)

    def commit(self, draw: Draw, guess: int | None) -> int:
        """Add the drawn token, and give it. The next position's mask is of use only if it is the draft's `guess`."""
        token, logprob, weight = self._sampler.commit(draw)
        is_stop = token in self._stop_ids
        piece = b"" if is_stop else self._spec.markers.get(token, self._vocabulary.tokens[token])
        cuts = self._written.add(token, piece, self._last_part, None if is_stop else logprob, weight)
        if is_stop:
            self._propose("stop")
        elif cuts and not self._stage:
            self._written.text.cut(cuts[0])
            self.end = "stop"
        elif cuts:
            self._cuts = cuts
        elif not self._stage or (token == guess and self._stage.positions):
            self._end_if_over()
        return token

    def is_end(self, position: Position) -> bool:
        return position.complete and position.allows_only(self._stop_ids)

    @property
    def _at_limit(self) -> bool:
        return len(self._written.tokens) >= self._spec.max_tokens

    @property
    def _last_part(self) -> Part:
        matcher = self._stage and self._stage.matcher
        return matcher.last_part if isinstance(matcher, ThinkingMatcher) else "answer"

    def _new_matcher(self) -> Matcher | None:
        matcher = self._grammar.matcher(self._spec.stop_ids) if self._grammar else None
        thought = self._watch.thought if self._watch else self._spec.thought
        return ThinkingMatcher(thought, matcher, self._vocabulary, self._stop_ids) if thought else matcher

    def _heed(self, review: Review) -> bool:
        """Returns whether it sent the answer back, or ended it."""
        assert self._watch is not None
        self.end = self._watch.hear(review, len(self._written.tokens))
        if review.back:
            if self._sampler.discount:
                self._sampler.discount.blame(review.back, review.blamed)
            self._sampler.rollback(review.back)
            self._written.rollback(review.back)
        return bool(self.end or review.back)

    def _end_if_over(self) -> None:
        """An answer that only a stop token can follow ends without one, even at its limit."""
        if self._written.tokens and self.positions and self.is_end(self.positions[0]):
            self._propose("stop")
        elif self._at_limit:
            self._propose("length")

    def _propose(self, ending: FinishReason) -> None:
        if self._watch:
            self._watch.proposed = ending
            self.positions.clear()
        else:
            self.end = ending
