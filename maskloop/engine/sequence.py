"""All of one request's state in the engine. `maskloop.engine.decoding` has the rules by which it changes."""

import traceback
from collections import abc, deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from maskloop import limits
from maskloop.engine.backends.protocol import Array, RowCache
from maskloop.engine.drafts import Drafter
from maskloop.engine.masks import MaskChannel, Masks
from maskloop.engine.output import Output
from maskloop.engine.protocol import Attach, Fault, Progress, RequestId
from maskloop.engine.sampler import Sample, Sampler
from maskloop.engine.steering import Steering, thought_within
from maskloop.engine.thinking import Part, ThinkingMatcher
from maskloop.errors import ConstraintError, MaskloopError, step_fault
from maskloop.grammar.protocol import Guess, Matcher, Position, SequenceSpec, Unconstrained, Vocabulary
from maskloop.grammar.steering.in_engine.context import AnswerContext, Shared, TokenClasses
from maskloop.grammar.steering.in_engine.explanation import Explanation
from maskloop.grammar.steering.in_engine.inquiry import Inquiry, Probe, Question, Wait, shared_start
from maskloop.types import FinishReason

if TYPE_CHECKING:
    from maskloop.engine.branches import Branches
    from maskloop.engine.vision.inputs import ImageInputs


class AwaitingGrammar:
    """Its prompt may be computed, but it may not sample."""


class Decoding:
    """It samples whenever it has logits and their masks."""


@dataclass(frozen=True)
class AtStopString:
    """The last token completed stop strings, this many bytes back. The grammar will say if the answer may end there."""

    cuts: list[int]


@dataclass(frozen=True)
class AtEnd:
    """The answer would end here. The grammar will review it first, and may send it back."""

    reason: FinishReason


@dataclass
class Inquiring:
    """An inquiry, such as the search for a better value, waits for the reply to its `question`."""

    inquiry: Inquiry[Any]
    conclude: abc.Callable[[Any], None]
    question: Question
    branches: "Branches | None" = None
    """If the question is for the model: how far its passes have got."""


@dataclass(frozen=True)
class Finished:
    reason: FinishReason
    explanation: Explanation


@dataclass(frozen=True)
class Failed:
    error: MaskloopError


SequenceState = AwaitingGrammar | Decoding | AtStopString | AtEnd | Inquiring | Finished | Failed


class HeldLogits(NamedTuple):
    """One position's logits: a row of a `[positions, vocab]` array, which isn't sliced until it is needed."""

    source: Array
    row: int


class CachedTokens:
    """Tokens, from the prompt's start, and the cache that holds the first of them."""

    def __init__(self, tokens: abc.Sequence[int], cache: RowCache) -> None:
        self.tokens = list(tokens)
        self.cache = cache
        self.unchanged = len(tokens)
        """So many have stayed as they were since the owner last set this."""

    @property
    def unfed(self) -> int:
        return max(len(self.tokens) - self.cache.length, 0)

    def shared(self, start: int, tokens: abc.Sequence[int]) -> int:
        """Its length up to the first place, from `start` on, where it differs from `tokens`."""
        return start + shared_start(self.tokens[start:], tokens)

    def replace(self, start: int, tokens: abc.Sequence[int]) -> None:
        """Puts `tokens` after the first `start`, and keeps as much of the cache as they allow."""
        same = self.shared(start, tokens)
        self.tokens[same:] = tokens[same - start :]
        self.unchanged = min(self.unchanged, same)
        self.cache.rewind(same)


class Sequence:
    """`input` is the prompt and the `output` so far, except while an inquiry has borrowed it to try another path.

    `guesses`, `positions` and `logits` are queues that start at the next token: a draft, the masks along it, and what
    the pass made of it. Logits can wait there for many steps, until the grammar or a late mask arrives.
    """

    def __init__(
        self, id_: RequestId, spec: SequenceSpec, vocabulary: Vocabulary, cache: RowCache, drafter: Drafter
    ) -> None:
        self.id, self.spec, self.vocabulary, self.drafter = id_, spec, vocabulary, drafter
        self.state: SequenceState = AwaitingGrammar()
        self.stop_ids = vocabulary.stop_ids | spec.stop_ids
        self.input = CachedTokens(spec.prompt, cache)
        self.output = Output(spec)
        self.sampler = Sampler(spec, vocabulary, self.output.tokens)
        self.masks: MaskChannel | None = None
        """None for free text with no thinking, which needs no masks."""
        self.steering: Steering | None = None
        self.images: ImageInputs | None = None
        self.guesses: deque[Guess] = deque()
        self.positions: deque[Position] = deque()
        self.logits: deque[HeldLogits] = deque()
        self.forks: list[CachedTokens] = []
        self.forked_at: int | None = None
        """The length at which a cache that can't be cut has a checkpoint for the forks."""
        self.forward_passes = self.pass_positions = self.pass_tokens = 0
        """The passes that have given it tokens; and the positions of its last pass, and the tokens from that."""
        self._attached: Attach | None = None
        self._cached_tokens = 0
        self._reported = len(spec.prompt)

    @property
    def cache(self) -> RowCache:
        return self.input.cache

    @property
    def grammar_id(self) -> int:
        """Sequences with the same number share a grammar, and so a worker."""
        return id(self._attached and self._attached.grammar)

    @property
    def answered(self) -> int:
        return len(self.output.tokens)

    @property
    def has_ended(self) -> bool:
        return isinstance(self.state, Finished | Failed)

    @property
    def question(self) -> Question | None:
        return self.state.question if isinstance(self.state, Inquiring) else None

    @property
    def slow(self) -> bool:
        return self.masks is not None and self.masks.slow

    @property
    def last_part(self) -> Part:
        matcher = self.masks and self.masks.matcher
        return matcher.last_part if isinstance(matcher, ThinkingMatcher) else "answer"

    @property
    def branches_wanted(self) -> int:
        """The copies of its cache that it would like room for. A cache that can't be cut wants one, to checkpoint."""
        match self.question:
            case Probe(branches=branches):
                return max(min(len(branches), limits.BRANCHES), 1 + len(self.forks))
            case Wait():
                return 0
            case None:
                return int(not (self.cache.cuts_anywhere or isinstance(self.spec.guide, Unconstrained)))
        return limits.BRANCHES

    def attach(self, attach: Attach | None, masks: Masks, classes: TokenClasses, shared: Shared) -> None:
        """From now on it may sample, under the grammar if it has one."""
        self._attached, self.state = attach, Decoding()
        if attach:
            self.sampler.repairs = attach.grammar.repairable
            self.steering = Steering(AnswerContext(self.spec, self.sampler, classes, shared), attach, self.output)
        if matcher := self._new_matcher():
            self.masks = masks.open(matcher)

    def append(self, sample: Sample) -> list[int]:
        """Adds a token. Gives the stop strings that it completes, each as the number of bytes to cut."""
        token, piece = sample.token, b""
        if self.masks and not self.masks.matcher.accept(token):
            raise ConstraintError(f"the grammar rejects token {token}, which its own mask allowed")
        if token in self.stop_ids:
            sample.logprob = None
        else:
            piece = self.spec.markers.get(token, self.vocabulary.tokens[token])
        self.input.tokens.append(token)
        return self.output.append(sample, piece, self.last_part)

    def rewind(self, count: int) -> None:
        """Takes back the last `count` tokens: their text, their place in the grammar and their cache."""
        if self.masks:
            self.masks.matcher.rollback(count)
        self.output.rollback(count)
        self.restore_input()

    def fork(self) -> CachedTokens:
        """A copy of its input on which to try another path. It takes no memory until it is written to."""
        self.forks.append(CachedTokens(self.input.tokens, self.cache.fork()))
        return self.forks[-1]

    def keep_forks(self, count: int) -> None:
        while len(self.forks) > max(count, 0):
            self.forks.pop().cache.close()

    def restore_input(self) -> None:
        """Makes the input the prompt and the output again, after a rewind or an inquiry."""
        self._drop_forks()
        self.input.replace(len(self.spec.prompt), self.output.tokens)
        self.drafter.forget()
        self.drop_draft()

    def drop_draft(self) -> None:
        """Forgets all that lies past the last token, which is left to be fed."""
        self.guesses.clear()
        self.positions.clear()
        self.logits.clear()
        self.cache.rewind(len(self.input.tokens) - 1)

    def keep_logits(self) -> None:
        """Logits that wait for another step are copied, or they would keep those of the whole batch alive."""
        if self.logits:
            own = np.stack([np.asarray(source[row]) for source, row in self.logits])
            self.logits = deque(HeldLogits(own, row) for row in range(len(own)))

    def adopt(self, cache: RowCache, tokens: int) -> None:
        """Takes over a cache whose first `tokens` are its own. The last token is always fed again, for its logits."""
        self._replace_cache(cache)
        cache.rewind(min(tokens, len(self.input.tokens) - 1))
        cache.compact()
        if not self.answered:
            self._cached_tokens = min(cache.length, len(self.spec.prompt))

    def evict(self, empty: RowCache) -> None:
        self._replace_cache(empty)
        if self.images:
            self.images.release()
        self.drop_draft()
        if not self.answered:
            self._cached_tokens = 0

    def pause(self) -> None:
        """Gives back its forks and its worker. A mask in progress is asked for again when it is next fed."""
        self._release()
        self.cache.drop_checkpoint()
        if self.masks and (matcher := self._new_matcher()):
            self.masks.matcher = matcher
            if self.steering and self.steering.is_reviewed:  # What repair has banned must stay banned.
                room = len(self.spec.prefill) + self.spec.max_tokens - self.output.thinking_tokens
                matcher.follow(self.steering.directions, room)
            for token in self.output.tokens:
                matcher.accept(token)

    def fail(self, error: Exception) -> None:
        traceback.clear_frames(error.__traceback__)  # The caller may keep the error, whose frames hold the arrays.
        self.state = Failed(step_fault(error))

    def close(self) -> None:
        """Frees its arrays, whoever still holds the sequence."""
        self._release()
        self.logits.clear()
        self.cache.close()
        self.images = None

    def report(self, work_bytes: int, passes: int) -> Progress | Fault:
        """Decodes the text that is new and safe to send."""
        if isinstance(self.state, Failed):
            return Fault(self.id, self.state.error)
        end = self.state if isinstance(self.state, Finished) else None
        output, steering, explanation = self.output, self.steering, end.explanation if end else Explanation()
        if isinstance(self.state, AtStopString | Inquiring):
            settled = 0  # The stop string, or the value in doubt, may have begun in any token.
        else:
            settled = steering.settled if steering and not end else self.answered
        unchanged, reported = self.input.unchanged, self._reported
        self._reported = self.input.unchanged = len(self.input.tokens)
        return Progress(
            row=self.id,
            unfed=self.input.unfed,
            taken_back=reported - unchanged,
            tokens=tuple(self.input.tokens[unchanged:]),
            text=output.text.release(final=end is not None, tokens=settled),
            thinking=output.thinking.release(final=True),
            logprobs=output.release_logprobs(settled),
            completion_tokens=self.answered,
            thinking_tokens=output.thinking_tokens,
            cached_tokens=self._cached_tokens,
            forward_passes=self.forward_passes,
            finish=end.reason if end else None,
            stop=output.text.stop or self.spec.stop_names.get(self.input.tokens[-1]) if end else None,
            closed_early=bool(end and end.reason == "stop" and steering and steering.closed_early),
            overruled=explanation.overruled,
            weights=output.weights if end else (),
            scores=explanation.scores,
            wanted=explanation.wanted,
            branches=self.branches_wanted,
            passes=passes,
            slow=self.slow,
            trims=self.cache.trims,
            cache_bytes=self.cache.nbytes,
            work_bytes=work_bytes,
        )

    def _new_matcher(self) -> Matcher | None:
        matcher = self._attached.grammar.matcher(self.spec.stop_ids, self.spec.source) if self._attached else None
        if matcher:
            for token in self.spec.prefill:
                matcher.accept(token)
        thought = thought_within(self.spec, self._attached)
        return ThinkingMatcher(thought, matcher, self.vocabulary, self.stop_ids) if thought else matcher

    def _replace_cache(self, cache: RowCache) -> None:
        self._drop_forks()
        self.cache.close()
        self.input.cache = cache

    def _drop_forks(self) -> None:
        self.keep_forks(0)
        self.forked_at = None

    def _release(self) -> None:
        self._drop_forks()
        if self.masks:
            self.masks.close()
        if self.steering:
            self.steering.close()
