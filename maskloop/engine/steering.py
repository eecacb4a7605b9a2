"""A sequence's side of going back and choosing again. `maskloop.grammar.steering` has the rest.

Three things can send an answer back: a value that the masks have bent, a rule that is broken, and the token limit. The
watcher sees the first in the logits. The grammar sees the other two, as it reviews the answer with each request for
masks, and once more before the answer ends. Each gives a `Revision`. Text that one might take back is not sent.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, takewhile

from maskloop import limits
from maskloop.engine.output import Output
from maskloop.engine.protocol import Attach
from maskloop.grammar.protocol import Directions, Mark, Position, Review, ReviewRequest, SequenceSpec, Thought
from maskloop.grammar.steering.in_engine import explanation
from maskloop.grammar.steering.in_engine.context import AnswerContext
from maskloop.grammar.steering.in_engine.inquiry import Inquiry, Path, Reconsidering, Revision, Seen
from maskloop.grammar.steering.in_engine.watcher import Watcher
from maskloop.types import FinishReason


def thought_within(spec: SequenceSpec, attach: Attach | None) -> Thought | None:
    """The sequence's thought, with a budget that leaves room for an answer if the sequence must close one."""
    thought = spec.thought
    if thought is None or attach is None or not spec.closes:
        return thought
    budget = spec.max_tokens - attach.shortest - len(thought.opening) - len(thought.closing)
    return thought if thought.budget is not None and thought.budget <= budget else replace(thought, budget=budget)


class Steering:
    def __init__(self, context: AnswerContext, attach: Attach, output: Output) -> None:
        self._output = output
        spec = self._spec = context.spec
        repairs = limits.REPAIRS if attach.grammar.repairable else 0
        self.directions = Directions(spec.closes, spec.streamed, repairs, limits.REPAIR_TOKENS)
        self.is_reviewed = spec.closes or repairs > 0
        self.picks = deque[Sequence[int]]()
        """What the last revision has yet to write: for each of the next tokens, those that it may be."""
        self.watcher = Watcher(context)
        self._context = context
        self._grammar = attach.grammar.spec
        self._reviewed = 0
        """The tokens that no review will take back."""
        self._thinking_room = spec.max_tokens - attach.shortest
        self._shortens_thought = thought_within(spec, attach) is not spec.thought
        self._ended_at_limit = False

    @property
    def settled(self) -> int:
        """The tokens that will never be taken back."""
        return min(self._reviewed, self.watcher.settled) if self.is_reviewed else self.watcher.settled

    @property
    def closed_early(self) -> bool:
        thought_was_cut = self._shortens_thought and self._output.thinking_tokens >= self._thinking_room
        return self.directions.closing or self._ended_at_limit or thought_was_cut

    def candidates(self, position: Position, ahead: Path = ()) -> Sequence[int] | None:
        """The only tokens that the sampler may take next, if it is limited. With a draft `ahead`, this is a forecast
        for the position after it, to be checked when the answer gets there."""
        if len(self.picks) > len(ahead):
            return self.picks[len(ahead)]
        options, thought = self.watcher.values.option_tokens(), self._spec.thought
        if not (options and position.slot):
            return None
        if ahead:
            return self._context.after_option((*self._output.tokens[self._output.thinking_tokens :], *ahead))
        return [*options, *thought.opening[:1]] if thought and not self.watcher.written else options

    def picked(self, most: int) -> list[int]:
        """The next tokens that are certain, which can serve as a draft."""
        certain = takewhile(lambda pick: len(pick) == 1 and pick[0] not in self._context.stops, self.picks)
        return [pick[0] for pick in islice(certain, max(most, 0))]

    def watch(self, seen: Seen, *, is_answer: bool) -> Reconsidering | None:
        """A token has been taken. What a revision or closing dictates is not reconsidered."""
        if is_answer and not self.picks and self.directions.ending is None:
            return self.watcher.watch(seen)
        written = self.watcher.written
        written.add(self._context.piece(seen.token) if is_answer else b"")
        if self.picks and seen.token not in self.picks.popleft():  # Asking again would give the same picks, for ever.
            self.picks.clear()
            self.watcher.restart(len(written), Mark(written.last_start, "constraint"))
        return None

    def follow(self, revision: Revision) -> None:
        self.watcher.rewind(revision.keep)
        if revision.mark is not None:
            self.watcher.written.mark(revision.mark)
        self.picks = deque(revision.picks)
        self._reviewed = min(self._reviewed, revision.keep)

    def review_request(self, *, final: bool) -> ReviewRequest | None:
        """None if the answer needs no review, or is past its limit for a moment to settle a value."""
        answered = len(self._output.tokens)
        left = self._spec.max_tokens - answered
        is_due = self.is_reviewed and left >= 0
        return ReviewRequest(self.directions, left, answered - self._reviewed, final) if is_due else None

    def take_review(self, review: Review, proposed: FinishReason | None) -> Revision | FinishReason | None:
        """Gives the way back; or the ending, if one was `proposed` and stands."""
        answered, before, self.directions = len(self._output.tokens), self.directions, review.directions
        if review.held is not None:
            self._reviewed = max(self._reviewed, answered - review.held)
        if review.back or self.directions.ending != before.ending:
            self.watcher.restart(answered - review.back, review.mark)
        if review.back:
            return Revision(answered - review.back)
        self._ended_at_limit = proposed == "length" and self.directions.closes and review.complete
        if self._ended_at_limit:
            self.watcher.written.marks.append(Mark(self.watcher.written.offsets[answered], "closing"))
        return "stop" if self._ended_at_limit else proposed

    def close(self) -> None:
        self._context.shared.release(self._context)

    def explain(self, *, finished: bool) -> Inquiry[explanation.Explanation]:
        """For an answer that has ended: what was overruled, and the scores of a choice's options."""
        output, scores = self._output, tuple[float, ...]()
        # The earliest place comes first, since a cache that can't be cut is cheap to move only forwards.
        if self._spec.options and self._spec.sampling.confidence and len(output.tokens) > output.thinking_tokens:
            scores = yield from explanation.scores(self._context, tuple(output.tokens[: output.thinking_tokens]))
        text, written = self._spec.prefill_text.encode() + output.text.written, self.watcher.written
        found = yield from explanation.overruled(self._context, written, self._grammar, text, finished=finished)
        return replace(found, scores=scores)
