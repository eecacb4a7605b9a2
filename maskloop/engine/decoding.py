"""What one sequence does in a step, in order: ask for masks, join the pass, offer positions to the sampler, and commit
the samples. The last part decides when its answer is over, or must go back.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import islice, takewhile
from typing import Any

import numpy as np

from maskloop import limits
from maskloop.engine.backends.protocol import Array, RowCache, Segment
from maskloop.engine.branches import Branches
from maskloop.engine.drafts import StepLoad, StepTime
from maskloop.engine.masks import MaskRequest
from maskloop.engine.protocol import Feed
from maskloop.engine.sampler import Draw, Sample, few_tokens, is_watched
from maskloop.engine.sequence import AtEnd, AtStopString, Decoding, Finished, HeldLogits, Inquiring, Sequence
from maskloop.errors import ConstraintError, ModelError
from maskloop.grammar.match.guessing import FreeText, look_ahead, may_repeat
from maskloop.grammar.protocol import FREE_POSITION, DraftPlan, Place, Position, Review
from maskloop.grammar.steering.in_engine.explanation import Explanation
from maskloop.grammar.steering.in_engine.inquiry import Inquiry, Probe, Revision, Seen, Wait
from maskloop.types import FinishReason


def plan_draft(sequence: Sequence, feed: Feed, time: StepTime, load: StepLoad) -> DraftPlan | None:
    """None if the sequence has a draft already, or can't use one."""
    if sequence.logits or not _lacks_masks(sequence) or _awaits_verdict(sequence) or is_reconsidering(sequence):
        return None
    if feed.tokens < sequence.input.unfed:
        return None
    return sequence.drafter.plan(sequence.input.tokens, _draft_room(sequence, feed), time, load)


def request_masks(sequence: Sequence, feed: Feed, plan: DraftPlan | None) -> bool:
    """Asks for the draft and the masks that its next pass needs. Returns whether it now awaits a reply."""
    if not _lacks_masks(sequence) or (feed.tokens < sequence.input.unfed and not _awaits_verdict(sequence)):
        return False
    state, steering, spec, answered = sequence.state, sequence.steering, sequence.spec, sequence.answered
    if sequence.masks is None:
        if plan and may_repeat(plan):
            sequence.guesses.clear()
            sequence.guesses += look_ahead(FreeText(), FREE_POSITION, plan, sequence.vocabulary).guesses
        return False
    if isinstance(state, Inquiring):
        assert not isinstance(state.question, Probe | Wait)
        banned = sum(1 << token for token, bias in spec.sampling.logit_bias.items() if bias <= limits.BANNING_BIAS)
        sequence.masks.ask(state.question, sequence.output.tokens, banned)
        return True
    review = steering.review_request(final=isinstance(state, AtEnd)) if steering else None
    picked = steering.picked(spec.max_tokens - answered) if steering else ()
    cuts = state.cuts if isinstance(state, AtStopString) else ()
    sequence.masks.request(MaskRequest(plan, cuts, review, _is_at_limit(sequence), picked))
    return True


def take_masks(sequence: Sequence) -> None:
    """Takes in the grammar's reply, if it has come. That may end the answer, or take some of it back."""
    state = sequence.state
    if isinstance(sequence.question, Wait):
        return _resume(sequence)
    if not (sequence.masks and (reply := sequence.masks.take())):
        return None
    if isinstance(state, Inquiring):
        return _resume(sequence, reply.reply)
    sequence.state = Decoding()
    sequence.guesses.clear()
    sequence.guesses += reply.guesses
    sequence.positions += reply.positions
    if reply.review and _follow_review(sequence, reply.review, state.reason if isinstance(state, AtEnd) else None):
        return None
    if reply.cut is None:
        return _end_if_over(sequence)
    sequence.output.text.cut(reply.cut)
    return _finish(sequence, "stop")


def segments(sequence: Sequence, feed: Feed, few: int) -> list[Segment[RowCache]]:
    """Its part of the pass: a chunk of prompt, its last token and a draft, or an inquiry's branches. A sequence
    whose next token is in an image that is yet to be encoded has no part, and works on that instead."""
    found, images = _text_segments(sequence, feed, few), sequence.images
    return [filled for each in found if (filled := images.fill(each, feed.tokens))] if images else found


def _text_segments(sequence: Sequence, feed: Feed, few: int) -> list[Segment[RowCache]]:
    if sequence.logits or not feed.tokens:
        return []
    take_masks(sequence)
    if isinstance(state := sequence.state, Inquiring) and state.branches:
        return state.branches.segments(feed)
    if sequence.has_ended or _awaits_verdict(sequence):
        return []
    cache, tokens = sequence.cache, sequence.input.tokens
    if feed.tokens < sequence.input.unfed:
        return [Segment(cache, tokens[cache.length : cache.length + feed.tokens], 0)]
    if draft := _draft(sequence, feed):
        cache.checkpoint()
    if feed.branches and not (cache.cuts_anywhere or _is_in_value(sequence)):
        cache.checkpoint(lasting=True)  # A value that begins in this pass may be chosen again.
    positions = sequence.positions if few and not sequence.spec.sampling.confidence else ()  # That reads every logit.
    only = [few_tokens(position, few) for position in islice(positions, 1 + len(draft))]
    return [Segment(cache, [*tokens[cache.length :], *draft], 1 + len(draft), only)]


def hold(sequence: Sequence, logits: Array, rows: range) -> None:
    """Keeps the sequence's `rows` of the pass's logits until they are sampled."""
    sequence.logits += (HeldLogits(logits, row) for row in rows)
    sequence.pass_positions, sequence.pass_tokens = len(rows), 0


def read_branches(sequence: Sequence, logits: Array, rows: range) -> None:
    """An inquiry reads its `rows` of the pass's logits, on the host."""
    assert isinstance(sequence.state, Inquiring)
    assert sequence.state.branches
    sequence.forward_passes += 1
    if sequence.state.branches.take(np.asarray(logits)[rows.start : rows.stop] if rows else ()):
        _resume(sequence)


def draws(sequence: Sequence, most: int) -> list[Draw]:
    """Up to `most` of the positions that have logits and masks. Each supposes that the draft holds until there."""
    take_masks(sequence)
    if not isinstance(sequence.state, Decoding):
        return []
    count = min(len(sequence.logits), len(sequence.positions) if sequence.masks else most, most)
    draft, steering, found = tuple(guess.token for guess in sequence.guesses), sequence.steering, []
    for ahead in range(count):
        position = sequence.positions[ahead] if sequence.masks else FREE_POSITION
        among = steering.candidates(position, draft[:ahead]) if steering else None
        found.append(Draw(sequence.sampler, sequence.answered, draft[:ahead], position, among))
    return found


def commit(sequence: Sequence, offered: list[Draw], samples: list[Sample]) -> None:
    """Verifies the draft: adds the sampled tokens for as long as each was drawn at the place that the answer is at."""
    for ahead, (draw, sample) in enumerate(zip(offered, samples, strict=True)):
        if not (sequence.logits and sample.is_valid):
            return
        if ahead and sequence.steering and sequence.steering.candidates(draw.position) != draw.among:
            return
        _add(sequence, draw.position, sample)


def is_reconsidering(sequence: Sequence) -> bool:
    """Whether its next pass depends on the grammar's next reply, to an inquiry or about the tokens that one picked."""
    return isinstance(sequence.state, Inquiring) or bool(sequence.steering and sequence.steering.picks)


def _add(sequence: Sequence, position: Position, sample: Sample) -> None:
    guess = sequence.guesses.popleft() if sequence.guesses else None
    if _is_past_end(sequence):
        token = min(sequence.stop_ids)
        sequence.input.tokens.append(token)
        then = partial(_propose, sequence, "stop")
    else:
        _check(sequence, position, sample)
        token = sample.token
        then = partial(_end_if_ended_by, sequence, token, sequence.append(sample))
    sequence.logits.popleft()
    if sequence.positions:
        sequence.positions.popleft()
    sequence.forward_passes += not sequence.pass_tokens
    sequence.pass_tokens += 1
    if not (guess and sequence.drafter.verify(guess, token)):
        sequence.drop_draft()
    _watch(sequence, Seen(position, token, sample.own if is_watched(position) else token, sample.odds), then)
    if isinstance(sequence.state, Inquiring):
        sample.odds()  # The inquiry may last many steps, and must not keep the logits of the whole batch.
    if sequence.has_ended or _awaits_verdict(sequence):
        sequence.drop_draft()
    if not sequence.logits:
        sequence.drafter.passed(sequence.pass_tokens, sequence.pass_positions)


def _check(sequence: Sequence, position: Position, sample: Sample) -> None:
    if math.isfinite(sample.peak):
        return
    if position.allows_only(frozenset()):
        raise ConstraintError(f"the constraint allows no token after the answer's first {sequence.answered}")
    raise ModelError(f"no token can be chosen: the best logit among the allowed tokens is {sample.peak}")


def _watch(sequence: Sequence, seen: Seen, then: Callable[[], None]) -> None:
    """Shows steering the new token. `then` follows, unless that leads to a revision that changes the answer."""

    def conclude(revision: Revision | None) -> None:
        if not (revision and _revise(sequence, revision)):
            then()

    steering = sequence.steering
    inquiry = steering.watch(seen, is_answer=sequence.last_part == "answer") if steering else None
    _inquire(sequence, inquiry, conclude) if inquiry else then()


def _inquire(sequence: Sequence, inquiry: Inquiry[Any], conclude: Callable[[Any], None], reply: object = None) -> None:
    """Runs the inquiry until its next question, or to its conclusion."""
    try:
        question = inquiry.send(reply)
    except StopIteration as over:
        sequence.state = Decoding()
        conclude(over.value)
    else:
        branches = Branches(sequence, question) if isinstance(question, Probe) else None
        sequence.state = Inquiring(inquiry, conclude, question, branches)
        if sequence.logits:
            sequence.drop_draft()


def _resume(sequence: Sequence, reply: object = None) -> None:
    assert isinstance(sequence.state, Inquiring)
    _inquire(sequence, sequence.state.inquiry, sequence.state.conclude, reply)
    if not isinstance(sequence.state, Inquiring):
        sequence.restore_input()


def _follow_review(sequence: Sequence, review: Review, proposed: FinishReason | None) -> bool:
    """Returns whether the review sent the answer back, or ended it."""
    assert sequence.steering
    outcome = sequence.steering.take_review(review, proposed)
    if isinstance(outcome, Revision):
        sequence.sampler.blame([outcome.keep + index for index in review.blamed], sequence.output.shares)
        _revise(sequence, outcome)
    elif outcome:
        _finish(sequence, outcome)
    return outcome is not None


def _revise(sequence: Sequence, revision: Revision) -> bool:
    """The one way back, whatever the cause. Returns whether the answer changes."""
    assert sequence.steering
    if min(revision.keep, sequence.answered) > sequence.spec.max_tokens:
        revision = Revision(sequence.spec.max_tokens)
    sequence.steering.follow(revision)
    back = max(sequence.answered - revision.keep, 0)
    if back or revision.picks:
        sequence.rewind(back)
    return bool(back or revision.picks)


def _end_if_ended_by(sequence: Sequence, token: int, cuts: list[int]) -> None:
    if token in sequence.stop_ids:
        _propose(sequence, "stop")
    elif sequence.answered > sequence.spec.max_tokens and (cuts or _is_at_limit(sequence)):
        _propose(sequence, "length")
    elif cuts and sequence.masks:
        sequence.state = AtStopString(cuts)
    elif cuts:
        sequence.output.text.cut(cuts[0])
        _finish(sequence, "stop")
    elif sequence.positions or not sequence.masks:
        _end_if_over(sequence)


def _end_if_over(sequence: Sequence) -> None:
    """An answer that only a stop token can follow ends without one, even at its limit."""
    if sequence.answered and sequence.positions and _is_end(sequence, sequence.positions[0]):
        if not _is_past_end(sequence):
            _propose(sequence, "stop")
    elif _is_at_limit(sequence):
        _propose(sequence, "length")


def _propose(sequence: Sequence, reason: FinishReason) -> None:
    """Proposes to end the answer here."""
    if sequence.answered > sequence.spec.max_tokens:
        _revise(sequence, Revision(sequence.spec.max_tokens))
    elif sequence.steering and sequence.steering.is_reviewed:
        sequence.state = AtEnd(reason)
        sequence.positions.clear()
    else:
        _finish(sequence, reason)


def _finish(sequence: Sequence, reason: FinishReason) -> None:
    def conclude(explanation: Explanation) -> None:
        sequence.state = Finished(reason, explanation)

    if sequence.steering is None:
        return conclude(Explanation())
    sequence.positions.clear()
    return _inquire(sequence, sequence.steering.explain(finished=reason == "stop"), conclude)


def _draft(sequence: Sequence, feed: Feed) -> list[int]:
    guesses = islice(takewhile(lambda guess: guess.drafted, sequence.guesses), _draft_room(sequence, feed))
    draft = [guess.token for guess in guesses]
    if draft and sequence.positions and not _needs_logits(sequence, sequence.positions[len(draft)]):
        draft.pop()  # It would end the answer, so nothing is sampled after it.
    return draft


def _draft_room(sequence: Sequence, feed: Feed) -> int:
    if sequence.drafter.replays and sequence.input.unfed > 1:
        return 0  # A wrong guess sends a recurrent model back to the start of the pass, which must not be far.
    return max(min(feed.draft, sequence.spec.max_tokens - sequence.answered - 1), 0)


def _lacks_masks(sequence: Sequence) -> bool:
    """Whether it may ask its grammar now: it has no masks, awaits none, and isn't waiting for something else."""
    if sequence.positions or (sequence.masks and sequence.masks.busy) or isinstance(sequence.question, Probe | Wait):
        return False
    return isinstance(sequence.state, Decoding | AtStopString | AtEnd | Inquiring)


def _awaits_verdict(sequence: Sequence) -> bool:
    """Whether a pass would be wasted, since the grammar or an inquiry has yet to say if the answer goes on."""
    is_spent = _is_at_limit(sequence) and not _is_past_end(sequence)
    return is_spent or isinstance(sequence.state, AtStopString | AtEnd | Inquiring)


def _is_at_limit(sequence: Sequence) -> bool:
    """A value is settled first, and then cut, so that the limit doesn't change which one is chosen."""
    if sequence.answered < sequence.spec.max_tokens:
        return False
    is_undecided = sequence.steering is not None and sequence.steering.watcher.values.is_undecided
    return not is_undecided or sequence.answered >= sequence.spec.reach


def _is_end(sequence: Sequence, position: Position) -> bool:
    return position.complete and position.allows_only(sequence.stop_ids)


def _is_past_end(sequence: Sequence) -> bool:
    """The answer is whole. Its next logits are read only to see whether the model meant its last value to end."""
    if not (sequence.steering and sequence.positions and _is_end(sequence, sequence.positions[0])):
        return False
    return sequence.steering.watcher.values.awaits_end


def _needs_logits(sequence: Sequence, position: Position) -> bool:
    is_in_word = position.slot is not None and position.slot.place in (Place.IN_TEXT, Place.IN_OPTION)
    return is_in_word or bool(sequence.spec.options) or not _is_end(sequence, position)


def _is_in_value(sequence: Sequence) -> bool:
    """Whether an inquiry may go back behind the last token."""
    is_in_choice = bool(sequence.spec.options) and sequence.answered > sequence.output.thinking_tokens
    return is_in_choice or (sequence.steering is not None and sequence.steering.watcher.settled < sequence.answered)
