"""The half of a row that turns logits into an answer, and knows when that is over. It knows nothing of the cache."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from maskloop import limits
from maskloop.engine.arrays import Array, Backend, is_watched
from maskloop.engine.masks import MaskChannel, MaskRequest, Masks
from maskloop.engine.protocol import Attach
from maskloop.engine.sampler import Draw, Sampler, normalised
from maskloop.engine.stages import GrammarStage
from maskloop.engine.steering import Steering, thought_within
from maskloop.engine.thinking import Part, ThinkingMatcher
from maskloop.engine.transcript import Transcript
from maskloop.errors import ConstraintError
from maskloop.grammar.protocol import DraftPlan, MaskReply, Matcher, Place, Position, Review, SequenceSpec
from maskloop.grammar.steering.in_engine.context import Context, Shared, TokenClasses
from maskloop.grammar.steering.in_engine.explanation import Explanation
from maskloop.grammar.steering.in_engine.inquiry import Inquiry, Probe, Question, Revision, Seen, Wait
from maskloop.types import FinishReason

T = TypeVar("T")


class Writer:
    """A row has one only once it may sample: from the start for free text, and otherwise with its grammar."""

    def __init__(
        self,
        spec: SequenceSpec,
        written: Transcript,
        attach: Attach | None,
        backend: Backend,
        classes: TokenClasses,
        shared: Shared,
        masks: Masks,
    ) -> None:
        self.end: FinishReason | None = None
        self.findings = Explanation()
        self.question: Question | None = None
        """What an inquiry waits for. No token is drawn until the inquiry is over."""
        self.revised = False
        """The row must catch up with the transcript, and then clears this."""
        self._inquiry: tuple[Inquiry[Any], Callable[[Any], None]] | None = None
        self._spec = spec
        self._written = written
        vocabulary = self._vocabulary = classes.vocabulary
        self._stop_ids = vocabulary.stop_ids | spec.stop_ids
        self._grammar = attach.grammar if attach else None
        self._cuts: list[int] = []
        """Stop strings that the last token completed. Its text is held until the grammar says if one applies."""
        self._banned = sum(1 << t for t, bias in spec.sampling.logit_bias.items() if bias <= limits.BANNING_BIAS)
        self._thought = thought_within(spec, attach)
        repairs, pooled = bool(attach and attach.grammar.repairable), not spec.options
        matcher = self._new_matcher()
        self.channel = masks.open(matcher) if matcher else None
        self._sampler = Sampler(
            backend, vocabulary, spec.sampling, spec.prompt, matcher, repairs=repairs, pooled=pooled
        )
        self._stage: GrammarStage | None = self._sampler.grammar
        self._steering = Steering(Context(spec, self._sampler, classes, shared), attach) if attach else None

    @property
    def guided(self) -> bool:
        return self._stage is not None

    @property
    def positions(self) -> deque[Position]:
        """Those whose masks have come."""
        return self._stage.positions if self._stage else deque()

    @property
    def reconsiders(self) -> bool:
        """Its next pass depends on its next look, which answers an inquiry or drafts what one has picked."""
        return bool(self.question or (self._steering and self._steering.picks))

    @property
    def is_in_value(self) -> bool:
        """An inquiry may go back behind its last token."""
        written = self._written
        is_in_choice = bool(self._spec.options) and len(written.tokens) > written.thinking_tokens
        return is_in_choice or (self._steering is not None and self._steering.watcher.settled < len(written.tokens))

    @property
    def may_look(self) -> bool:
        return not (
            (self.channel and self.channel.busy)
            or self.positions
            or self.end
            or isinstance(self.question, Probe | Wait)
        )

    @property
    def may_draw(self) -> bool:
        return not (self.end or self.question) and (self._stage is None or bool(self._stage.positions))

    @property
    def must_hear(self) -> bool:
        """The grammar has yet to say whether the answer is over, or what an inquiry asked. A pass would be wasted."""
        is_spent = self._at_limit and not self._is_past_end
        return bool(self._cuts or is_spent or self.question or (self._steering and self._steering.proposed))

    @property
    def settled(self) -> int:
        """The tokens whose text may be sent. A stop string that awaits its verdict may have begun in any."""
        if self._cuts or self.question:
            return 0
        return self._steering.settled if self._steering and not self.end else len(self._written.tokens)

    @property
    def closed_early(self) -> bool:
        thinking = self._written.thinking_tokens
        return self.end == "stop" and self._steering is not None and self._steering.closed_early(thinking)

    def close(self) -> None:
        if self.channel:
            self.channel.close()
        if self._steering:
            self._steering.close()

    def pause(self) -> None:
        """A mask in progress is dropped with its matcher, and asked for again when the row is next fed."""
        self.close()
        if self._stage and self.channel and (matcher := self._new_matcher()):
            self._stage.matcher = self.channel.matcher = matcher
            for token in self._written.tokens:
                matcher.accept(token)

    def start_look(self, plan: DraftPlan | None) -> MaskChannel:
        assert self.channel, "free text has no grammar to ask"
        steering, tokens = self._steering, self._written.tokens
        if self.question and not isinstance(self.question, Probe | Wait):
            self.channel.ask(self.question, tokens, self._banned)
            return self.channel
        query = steering.query(len(tokens)) if steering and steering.is_reviewed and not self._overran else None
        picked = steering.picked(self._spec.max_tokens - len(tokens)) if steering else ()
        self.channel.request(MaskRequest(plan, self._cuts, query, self._at_limit, picked))
        return self.channel

    def hear(self) -> MaskReply | None:
        """Take in what the grammar has said, if it has. That may end the answer, or take some of it back."""
        if isinstance(self.question, Wait):
            self.resume()
            return MaskReply()
        if not (self._stage and self.channel and (reply := self.channel.take())):
            return None
        if self.question:
            self.resume(reply.reply)
            return reply
        self._cuts, self._stage.positions = [], deque(reply.positions)
        if reply.review and self._heed(reply.review):
            return reply
        if reply.cut is not None:
            self._written.text.cut(reply.cut)
            self._finish("stop")
        else:
            self._end_if_over()
        return reply

    def resume(self, reply: object = None) -> None:
        """The inquiry's question has been answered."""
        assert self._inquiry, "only an inquiry has questions"
        inquiry, conclude = self._inquiry
        try:
            self.question = inquiry.send(reply)
        except StopIteration as over:
            self.revised |= self.question is not None  # A probe may have borrowed the row's cache.
            self.question = self._inquiry = None
            conclude(over.value)

    def draw(self, logits: Array) -> Draw:
        if self._stage and self._stage.positions[0].allows_only(frozenset()):
            raise ConstraintError(
                f"the constraint allows no token after the answer's first {len(self._written.tokens)}"
            )
        among = self._steering.candidates(self.positions[0]) if self._steering else None
        return self._sampler.draw(logits, among)

    def commit(self, draw: Draw, guess: int | None) -> int:
        """Add the drawn token, and give it. The next position's mask is of use only if it is the draft's `guess`."""
        position = self.positions[0] if self.positions else None
        if self._is_past_end:
            token = min(self._stop_ids)
            self.positions.clear()
            self._watch(position, token, draw, partial(self._propose, "stop"))
            return token
        token, logprob, weight = self._sampler.commit(draw)
        is_stop = token in self._stop_ids
        piece = b"" if is_stop else self._spec.markers.get(token, self._vocabulary.tokens[token])
        cuts = self._written.add(token, piece, self._last_part, None if is_stop else logprob, weight)
        self._watch(position, token, draw, partial(self._end_if_ended_by, token, cuts, guess))
        return token

    def is_end(self, position: Position) -> bool:
        return position.complete and position.allows_only(self._stop_ids)

    def needs_logits(self, position: Position) -> bool:
        """Where only a stop token can follow, that is only to see whether the model meant its last word to end."""
        is_in_word = position.slot is not None and position.slot.place in (Place.IN_TEXT, Place.IN_OPTION)
        return is_in_word or bool(self._spec.options) or not self.is_end(position)

    @property
    def _is_past_end(self) -> bool:
        """The answer is whole, and its next logits are only to be watched."""
        awaits_end = self._steering is not None and self._steering.watcher.values.awaits_end
        return awaits_end and bool(self.positions) and self.is_end(self.positions[0])

    @property
    def _at_limit(self) -> bool:
        """A value is settled first, and then cut, so that the limit doesn't change which is chosen."""
        is_undecided = self._steering is not None and self._steering.watcher.values.is_undecided
        return len(self._written.tokens) >= (self._spec.reach if is_undecided else self._spec.max_tokens)

    @property
    def _overran(self) -> bool:
        return len(self._written.tokens) > self._spec.max_tokens

    @property
    def _last_part(self) -> Part:
        matcher = self._stage and self._stage.matcher
        return matcher.last_part if isinstance(matcher, ThinkingMatcher) else "answer"

    def _new_matcher(self) -> Matcher | None:
        matcher = self._grammar.matcher(self._spec.stop_ids) if self._grammar else None
        thought = self._thought
        return ThinkingMatcher(thought, matcher, self._vocabulary, self._stop_ids) if thought else matcher

    def _watch(self, position: Position | None, token: int, draw: Draw, otherwise: Callable[[], None]) -> None:
        """Does `otherwise` unless the token leads to a revision that changes the answer."""

        def conclude(revision: Revision | None) -> None:
            if not (revision and self._revise(revision)):
                otherwise()

        inquiry = None
        if self._steering and position:
            own, *logits = draw.watched
            seen = Seen(
                position, token, int(own.item()) if is_watched(position) else token, partial(normalised, *logits)
            )
            inquiry = self._steering.watch(seen, is_answer=self._last_part == "answer")
        self._inquire(inquiry, conclude) if inquiry else otherwise()

    def _inquire(self, inquiry: Inquiry[T], conclude: Callable[[T], None]) -> None:
        self._inquiry = inquiry, conclude
        self.resume()

    def _heed(self, review: Review) -> bool:
        """Returns whether it sent the answer back, or ended it."""
        assert self._steering is not None
        outcome = self._steering.hear(review, len(self._written.tokens))
        if isinstance(outcome, Revision):
            if self._sampler.discount:
                self._sampler.discount.blame(review.back, review.blamed)
            self._revise(outcome)
        elif outcome:
            self._finish(outcome)
        return outcome is not None

    def _revise(self, revision: Revision) -> bool:
        """The one way back, whatever the cause. Returns whether the answer changes."""
        assert self._steering is not None
        if min(revision.keep, len(self._written.tokens)) > self._spec.max_tokens:
            revision = Revision(self._spec.max_tokens)
        self._steering.follow(revision)
        back = max(len(self._written.tokens) - revision.keep, 0)
        if back or revision.picks:
            self._sampler.rollback(back)
            self._written.rollback(back)
            self.revised = True
        return bool(back or revision.picks)

    def _end_if_ended_by(self, token: int, cuts: list[int], guess: int | None) -> None:
        if token in self._stop_ids:
            self._propose("stop")
        elif self._overran and (cuts or self._at_limit):
            self._propose("length")
        elif cuts and not self._stage:
            self._written.text.cut(cuts[0])
            self._finish("stop")
        elif cuts:
            self._cuts = cuts
        elif not self._stage or (token == guess and self._stage.positions):
            self._end_if_over()

    def _end_if_over(self) -> None:
        """An answer that only a stop token can follow ends without one, even at its limit."""
        if self._written.tokens and self.positions and self.is_end(self.positions[0]):
            if not self._is_past_end:
                self._propose("stop")
        elif self._at_limit:
            self._propose("length")

    def _propose(self, ending: FinishReason) -> None:
        if self._overran:
            self._revise(Revision(self._spec.max_tokens))
        elif self._steering and self._steering.is_reviewed:
            self._steering.proposed = ending
            self.positions.clear()
        else:
            self._finish(ending)

    def _finish(self, ending: FinishReason) -> None:
        def conclude(findings: Explanation) -> None:
            self.findings, self.end = findings, ending

        if self._steering is None:
            return conclude(Explanation())
        written = self._written
        thought = written.tokens[: written.thinking_tokens] if len(written.tokens) > written.thinking_tokens else None
        self.positions.clear()
        inquiry = self._steering.findings(written.text.written, thought, finished=ending == "stop")
        return self._inquire(inquiry, conclude)
