"""The bytes that one sequence's cache holds, as it grows."""

import bisect
import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from maskloop import limits
from maskloop.errors import ArgumentError

_FLOAT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_QUANTISED_BYTES = {"q8_0": 34 / 32, "q4_0": 18 / 32, "int8": 68 / 64, "int4": 36 / 64}
"""Ollama keeps a 16-bit scale for each 32 elements. mlx-lm keeps a scale and a bias for each 64."""
_SPELLINGS = {"f32": "float32", "fp32": "float32", "bf16": "bfloat16", "f16": "float16", "fp16": "float16"}

_MOST_TOKENS = 2**40


@dataclass(frozen=True)
class Dtype:
    """The type of a cache's elements."""

    name: str

    @classmethod
    def named(cls, name: str) -> "Dtype":
        known = _SPELLINGS.get(str(name).lower(), str(name).lower())
        if known not in (names := _FLOAT_BYTES | _QUANTISED_BYTES):
            raise ArgumentError(f"dtype must be one of {', '.join(names)}, not {name!r:.40}")
        return cls(known)

    @property
    def float_bytes(self) -> int:
        """Of the values that the model computes. Beside a quantised cache they have 16 bits."""
        return _FLOAT_BYTES.get(self.name, 2)

    def bytes(self, elements: int) -> int:
        return math.ceil(elements * _QUANTISED_BYTES.get(self.name, self.float_bytes))


@dataclass(frozen=True)
class Layer:
    """A layer that keeps keys and values: for every token, or for the last `window`."""

    bytes_per_token: int
    window: int | None = None


@dataclass(frozen=True)
class Cache:
    """`bytes`, `fit` and `bytes_per_token` are public."""

    layers: tuple[Layer, ...]
    state_bytes: int = 0
    """What recurrent layers hold, however long the sequence."""
    block: int = limits.CACHE_BLOCK

    @property
    def bytes_per_token(self) -> int:
        """While no sliding window is full."""
        return self.growth(0)

    @property
    def keeps_all(self) -> bool:
        """Whether every layer keeps every token."""
        return not self.state_bytes and all(window is None for window, _ in self._by_window)

    def growth(self, tokens: float) -> int:
        """What one more token costs after this many."""
        return sum(cost for window, cost in self._by_window if window is None or window > tokens)

    def bytes(self, tokens: int, chunk: int = 1) -> int:
        """For `tokens`, of which the last `chunk` came in one pass: a sliding layer keeps those beside its window."""
        return self.state_bytes + sum(cost * self.slots(tokens, window, chunk) for window, cost in self._by_window)

    def slots(self, tokens: int, window: int | None = None, chunk: int = 1) -> int:
        """The tokens that a layer has room for."""
        whole = -(-tokens // self.block) * self.block
        return whole if window is None else min(whole, window + chunk - 1)

    def fit(self, budget: int) -> float:
        """The most tokens that `budget` bytes hold. Infinite if the cache stops growing within it."""
        tokens = bisect.bisect(range(1, _MOST_TOKENS + 1), budget, key=self.bytes)
        return math.inf if tokens == _MOST_TOKENS else tokens

    @cached_property
    def _by_window(self) -> list[tuple[int | None, int]]:
        costs = Counter[int | None]()
        for layer in self.layers:
            costs[layer.window] += layer.bytes_per_token
        return list(costs.items())
