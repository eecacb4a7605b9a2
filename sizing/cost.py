"""What a row costs the runtime: the cache that it holds, and the work space of a pass over it."""

import bisect
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from maskloop import limits
from maskloop.errors import BudgetError
from maskloop.sizing.model.cache import Cache, Layer
from maskloop.sizing.units import spell_bytes


@dataclass(frozen=True)
class Cost:
    """The work space is an estimate from above. The scales rise where a measurement passes an estimate."""

    cache: Cache
    token_bytes: int = 0
    """The activations of each token in a pass."""
    pair_bytes: int = 0
    """Attention's scores and masks, for each token in a pass and each token that it sees."""
    seen_bytes: int = 0
    """For each token that a pass of several sees, where its keys and values are made again from a latent."""
    row_bytes: int = 0
    """Logits and the sampler's copies of them, and a recurrent layer's copies of its state."""
    logit_bytes: int = 0
    """For each position of a draft, whose logits wait for the sampler."""
    sampler_bytes: int = 0
    sampler_positions: int | None = None
    """The sampler's copies for each such position, and the most positions that it takes at once, if it has a limit."""
    growing_copies: float = 0
    sliding_copies: float = 0
    """Copies of one layer's cache that are alive while it grows, or while its window slides."""
    logprob_bytes: int = limits.LOGPROB_BYTES
    alternative_bytes: int = limits.ALTERNATIVE_BYTES
    cache_scale: float = 1
    work_scale: float = 1

    @classmethod
    def in_tokens(cls) -> "Cost":
        """For a model that is only simulated: a byte for each token."""
        return cls(Cache((Layer(1),), block=1), logprob_bytes=0, alternative_bytes=0)

    def held(self, tokens: int, chunk: int = 1) -> int:
        return int(self.cache_scale * self.cache.bytes(tokens, chunk))

    def work(self, tokens: int, chunk: int = 1) -> int:
        """The bytes that a pass over the last `chunk` of `tokens` takes and gives back."""
        copies = max((cost * self.cache.slots(tokens, window, chunk) for window, cost in self._copied), default=0)
        work = self.row_bytes + chunk * (self.token_bytes + self.pair_bytes * tokens) + copies
        work += self.seen_bytes * tokens * (chunk > 1)
        return int(self.work_scale * work)

    def logits(self, draft: int) -> int:
        """What a draft's positions add to `work`, which counts the logits of one."""
        at_once = draft if self.sampler_positions is None else min(draft, self.sampler_positions - 1)
        return int(self.work_scale * (self.logit_bytes * draft + self.sampler_bytes * at_once))

    def logprob(self, alternatives: int | None) -> int:
        """The bytes for each token of an answer. `alternatives` is None if it has no logprobs."""
        return 0 if alternatives is None else self.logprob_bytes + alternatives * self.alternative_bytes

    def peak(self, tokens: int, chunk: int = 1) -> int:
        return self.held(tokens, chunk) + self.work(tokens, chunk)

    def chunk(self, cached: int, most: int, room: int) -> int:
        """The most tokens that one pass can add to `cached` within `room` bytes, and at least one. It counts
        the token after them too, so that what the pass leaves behind still fits at the next step."""
        return max(bisect.bisect(range(1, most + 1), room, key=lambda chunk: self.peak(cached + chunk + 1, chunk)), 1)

    def corrected(self, held: float, work: float) -> "Cost":
        """`held` and `work` are measurements, each as a multiple of this cost's estimate for it."""

        def raised(scale: float, ratio: float) -> float:
            return min(scale * ratio * limits.CORRECTION_MARGIN, limits.MOST_CORRECTION) if ratio > 1 else scale

        return replace(self, cache_scale=raised(self.cache_scale, held), work_scale=raised(self.work_scale, work))

    @cached_property
    def _copied(self) -> list[tuple[int | None, float]]:
        """For each window, the bytes that copies of its largest layer take for one token."""
        layers = sorted(self.cache.layers, key=lambda layer: layer.bytes_per_token)
        largest = {layer.window: layer.bytes_per_token for layer in layers}
        return [(w, cost * (self.sliding_copies if w else self.growing_copies)) for w, cost in largest.items()]


class Taken(NamedTuple):
    """The bytes of the budget that rows can't have for now."""

    programs: int = 0
    """What other programs have taken, or this program outside the runtime."""
    workers: int = 0
    logprobs: int = 0


@dataclass(frozen=True)
class Budget:
    """The memory beside the weights. No row is given the `slack`. A backend that pads its batches may use the
    `padding_share` of what the rows leave. It gives that up as they grow, so padding never shortens a row, nor keeps
    one out."""

    bytes: int
    cost: Cost
    slack: int = 0
    taken: Taken = Taken()  # noqa: RUF009
    padding_share: float = 0
    is_partial: bool = False
    """Other models have some of this one's room for now, so a row that doesn't fit must wait even if it is alone."""

    def resized(self, nbytes: int) -> "Budget":
        return replace(self, bytes=nbytes, slack=min(self.slack * nbytes // max(self.bytes, 1), limits.SLACK_BYTES))

    @property
    def now(self) -> int:
        """What other programs and the workers have left of the budget."""
        return max(self.bytes - self.taken.programs - self.taken.workers, 0)

    @property
    def whole(self) -> int:
        """What the rows can have when nothing is taken. A row that needs more can never run."""
        return self.bytes - self.slack

    @property
    def shared(self) -> int:
        """What the rows can have now. The backend doesn't hear what is taken, and may pad into a share of that too."""
        missing = self.whole - self._less_slack(self.now) + self.taken.logprobs
        return max(self.whole - int(missing / (1 - self.padding_share)), 0)

    def padding_room(self, used: int) -> int:
        """The bytes that padding may take, while all the caches and the pass take `used`."""
        return int(max(self.whole - used, 0) * self.padding_share)

    def affords(self, nbytes: int) -> bool:
        """Whether a row that needs so much may run alone. Workers and logprobs don't count: they may be its own."""
        if self.is_partial:
            return nbytes <= self.shared
        return not self.taken.programs or nbytes <= self._less_slack(self.bytes - self.taken.programs)

    def beside_images(self, nbytes: int) -> "Budget":
        """What a request has for its tokens, if its images take so much. Raises `BudgetError` if that is nothing."""
        if nbytes and nbytes + self.cost.peak(1) > self.whole:
            raise BudgetError(
                f"the images need {spell_bytes(nbytes)} to be decoded and encoded, but the budget for all requests is "
                f'{spell_bytes(self.bytes)}; give fewer or smaller ones, set image_detail to "low", or add memory'
            )
        return replace(self, bytes=self.bytes - nbytes)

    def longest(self, limit: int) -> int:
        """The most tokens, up to `limit`, that a row can have alone."""
        return bisect.bisect(range(1, limit + 1), self.whole, key=self.cost.peak)

    def answer_room(self, prompt: int, most: int, asked: int | None, logprob_bytes: int = 0) -> int:
        """The tokens that can follow the prompt, up to the `most` that the context and the caller allow.

        Raises `BudgetError` if that is none, or fewer than the caller `asked` for. One who asked for more than
        the context holds gets what there is, if the context's cache fits: an automatic one leaves no work space.
        `logprob_bytes` are for one token of each of the answers that are kept together.
        """
        room = self.longest(prompt + most) - prompt
        beyond = f"but the budget for all requests is {spell_bytes(self.bytes)}, which holds {prompt + room:,} tokens"
        if room < 1:
            needed = spell_bytes(self.cost.peak(prompt + 1) + self.slack)
            raise BudgetError(f"the prompt of {prompt:,} tokens needs {needed}, {beyond}; shorten it, or add memory")
        if asked and room < most and (asked == most or self.cost.held(prompt + most) > self.bytes):
            needed = spell_bytes(self.cost.peak(prompt + most) + self.slack)
            raise BudgetError(
                f"the prompt of {prompt:,} tokens and an answer of {most:,} need {needed}, {beyond}; "
                f"lower max_tokens to {room:,}, or leave it out"
            )
        return self._logprob_room(prompt, room, asked, logprob_bytes) if logprob_bytes else room

    def _logprob_room(self, prompt: int, most: int, asked: int | None, each: int) -> int:
        tokens = range(1, min(most, int(self.whole * limits.CALL_LOGPROBS_SHARE) // each) + 1)
        room = bisect.bisect(tokens, self.whole, key=lambda count: self.cost.peak(prompt + count) + count * each)
        if room < most and (asked == most or not room):
            raise BudgetError(
                f"the logprobs of {most:,} tokens need {spell_bytes(most * each)}, but the budget of "
                f"{spell_bytes(self.bytes)} has room for those of {room:,}; "
                "ask for fewer tokens, alternatives or answers"
            )
        return room

    def _less_slack(self, nbytes: int) -> int:
        return nbytes - self.slack * nbytes // max(self.bytes, 1)
