"""What a row costs the runtime: the cache that it holds, and the work space of a pass over it."""

import bisect
from dataclasses import dataclass, replace
from functools import cached_property

from maskloop import limits
from maskloop.errors import BudgetError
from maskloop.sizing.cache import Cache, Layer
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
    copies: float = 0
    """Of one layer's cache, alive while it grows or slides."""
    cache_scale: float = 1
    work_scale: float = 1

    @classmethod
    def in_tokens(cls) -> "Cost":
        """For a model that is only simulated: a byte for each token."""
        return cls(Cache((Layer(1),), block=1))

    def held(self, tokens: int, chunk: int = 1) -> int:
        return int(self.cache_scale * self.cache.bytes(tokens, chunk))

    def work(self, tokens: int, chunk: int = 1) -> int:
        """For a pass over the last `chunk` of `tokens`."""
        layer = max((cost * self.cache.slots(tokens, window, chunk) for window, cost in self._largest), default=0)
        work = self.row_bytes + chunk * (self.token_bytes + self.pair_bytes * tokens) + self.copies * layer
        work += self.seen_bytes * tokens * (chunk > 1)
        return int(self.work_scale * work)

    def peak(self, tokens: int, chunk: int = 1) -> int:
        return self.held(tokens, chunk) + self.work(tokens, chunk)

    def chunk(self, cached: int, most: int, room: int) -> int:
        """The most tokens that one pass can add to `cached` within `room` bytes, and at least one."""
        return max(bisect.bisect(range(1, most + 1), room, key=lambda chunk: self.peak(cached + chunk, chunk)), 1)

    def corrected(self, held: float, work: float) -> "Cost":
        """Each is a measurement, as a multiple of this cost's estimate for it."""

        def raised(scale: float, ratio: float) -> float:
            return min(scale * ratio * limits.CORRECTION_MARGIN, limits.MOST_CORRECTION) if ratio > 1 else scale

        return replace(self, cache_scale=raised(self.cache_scale, held), work_scale=raised(self.work_scale, work))

    @cached_property
    def _largest(self) -> list[tuple[int | None, int]]:
        layers = sorted(self.cache.layers, key=lambda layer: layer.bytes_per_token)
        return list({layer.window: layer.bytes_per_token for layer in layers}.items())


@dataclass(frozen=True)
class Budget:
    """The memory beside the weights. No row is given the `slack`."""

    bytes: int
    cost: Cost
    slack: int = 0

    @property
    def shared(self) -> int:
        """Among the rows."""
        return self.bytes - self.slack

    def longest(self, limit: int) -> int:
        """The most tokens, up to `limit`, that a row can have alone."""
        return bisect.bisect(range(1, limit + 1), self.shared, key=self.cost.peak)

    def answer_room(self, prompt: int, most: int, *, promised: bool) -> int:
        """The tokens, up to `most`, that can follow the prompt. Raises `BudgetError` if that is none, or if the
        caller was `promised` the most and its cache alone would pass the budget."""
        room = self.longest(prompt + most) - prompt
        beyond = f"but the budget for all requests is {spell_bytes(self.bytes)}, which holds {prompt + room:,} tokens"
        if room < 1:
            needed = spell_bytes(self.cost.peak(prompt + 1) + self.slack)
            raise BudgetError(f"the prompt of {prompt:,} tokens needs {needed}, {beyond}; shorten it, or add memory")
        if promised and room < most and self.cost.held(prompt + most) > self.bytes:
            needed = spell_bytes(self.cost.peak(prompt + most) + self.slack)
            raise BudgetError(
                f"the prompt of {prompt:,} tokens and an answer of {most:,} need {needed}, {beyond}; "
                f"lower max_tokens to {room:,}, or leave it out"
            )
        return room
