"""One run's luck: how long each piece of work takes, what fails, and who is cancelled when. A seed names it."""

import random
import re

from maskloop import limits
from maskloop.testing.doubles import Work

SECONDS: dict[Work, float] = {"intake": 0.001, "compile": 0.05, "step": 0.01, "check": 0.001}

_SEED = re.compile(r"(\d+)(f?)|(\d+)@(\d+)")


class Schedule:
    """Seed `0` is the quiet run. `2@57` is that run, with caller 2 cancelled in turn 57 of the loop.

    Any other number draws times and cancellations at random, and with an `f` after it, faults too.
    """

    def __init__(self, seed: int | str) -> None:
        if not (parts := _SEED.fullmatch(str(seed))):
            raise ValueError(f"a seed looks like 17, 17f or 2@57, not {seed!r}")
        self.is_random = bool(int(parts[1] or 0))
        self._planned = (int(parts[3]), int(parts[4])) if parts[3] else None
        self.is_quiet = not self.is_random and self._planned is None
        self._rng = random.Random(str(seed))
        self._cancel_rate = self._rng.choice([0, 0.002, 0.005, 0.02]) if self.is_random else 0
        self._fault_rate = self._rng.choice([0, 0.02, 0.1]) if self.is_random and parts[2] else 0

    def delay(self, work: Work) -> tuple[float, int]:
        """Seconds, then further turns of the loop. Round numbers make events meet, and the turns shuffle them."""
        if not self.is_random:
            return SECONDS[work], 0
        slow = limits.COMPILE_GRACE_SECONDS * 4 if work == "compile" else 0.05
        seconds = self._rng.choice([0, 0.01, 0.01, SECONDS[work], self._rng.uniform(0, slow)])
        return seconds, self._rng.randrange(4)

    def cancels(self, caller: int, turn: int) -> bool:
        """Caller 0 is the scenario itself. It is spared more often, as its end is the end of most."""
        if self._planned:
            return self._planned == (caller, turn)
        return self._cancel_rate > 0 and self._rng.random() < self._cancel_rate / (1 if caller else 4)

    def fails(self, work: Work) -> bool:
        """A mask that fails is only late. A compile is rarer than a step, so it fails more often."""
        weight = {"step": 0.5, "compile": 3, "mask": 2}.get(work, 0)
        return self._fault_rate * weight > 0 and self._rng.random() < self._fault_rate * weight
