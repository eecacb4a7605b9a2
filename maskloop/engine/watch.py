"""A row's side of closing and repair. See `maskloop.grammar.steering` for the other.

The grammar reviews the answer with each look, and once more before it ends. Until then, its latest tokens may be
taken back, so their text is not sent.
"""

from dataclasses import replace

from maskloop import limits
from maskloop.protocols import Attach, Course, Query, Review, RowSpec, Thought
from maskloop.types import FinishReason


class Watch:
    def __init__(self, spec: RowSpec, attach: Attach) -> None:
        repairs = limits.REPAIRS if attach.grammar.repairable and not spec.streamed else 0
        self.course = Course(spec.closes, spec.streamed, repairs, limits.REPAIR_TOKENS)
        self.settled = 0
        """The tokens that will never be taken back."""
        self.proposed: FinishReason | None = None
        """The ending that awaits its review."""
        self._spec = spec
        self._thinking_room = spec.max_tokens - attach.shortest
        self._ended_at_limit = False

    @property
    def needed(self) -> bool:
        return self.course.closes or self.course.repairs > 0

    @property
    def thought(self) -> Thought | None:
        """With a budget that leaves room for an answer."""
        thought = self._spec.thought
        if thought is None or not self.course.closes:
            return thought
        budget = self._thinking_room - len(thought.opening) - len(thought.closing)
        return thought if thought.budget is not None and thought.budget <= budget else replace(thought, budget=budget)

    def closed_early(self, thinking_tokens: int) -> bool:
        thought_was_cut = self.thought is not self._spec.thought and thinking_tokens >= self._thinking_room
        return self.course.closing or self._ended_at_limit or thought_was_cut

    def query(self, answered: int) -> Query:
        return Query(self.course, self._spec.max_tokens - answered, answered - self.settled, self.proposed is not None)

    def hear(self, review: Review, answered: int) -> FinishReason | None:
        """Gives the ending, if one was proposed and stands."""
        proposed, self.proposed, self.course = self.proposed, None, review.course
        if review.settled:
            self.settled = answered
        if review.back:
            return None
        self._ended_at_limit = proposed == "length" and self.course.closes and review.complete
        return "stop" if self._ended_at_limit else proposed
