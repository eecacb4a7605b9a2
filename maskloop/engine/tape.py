"""The tokens that a row feeds to the model, and the cache that holds the first of them."""

from collections.abc import Sequence

from maskloop.engine.backends.protocol import RowCache
from maskloop.grammar.steering.in_engine.inquiry import shared_start


class Tape:
    """The actors keep a copy of `tokens`, which `news` brings up to date."""

    def __init__(self, prompt: Sequence[int], cache: RowCache) -> None:
        self.tokens = list(prompt)
        self.cache = cache
        self._reported = self._unchanged = len(prompt)

    @property
    def unfed(self) -> int:
        return max(len(self.tokens) - self.cache.length, 0)

    def cut(self, length: int) -> None:
        """The cache may have to go further back than the tokens."""
        del self.tokens[length:]
        self._unchanged = min(self._unchanged, length)
        self.cache.rewind(length)

    def shared(self, start: int, tokens: Sequence[int]) -> int:
        """Its length up to the first place, from `start` on, where it differs from `tokens`."""
        return start + shared_start(self.tokens[start:], tokens)

    def follow(self, start: int, tokens: Sequence[int]) -> None:
        """Put `tokens` after the first `start`, and keep as much of the cache as they allow."""
        self.cut(same := self.shared(start, tokens))
        self.tokens += tokens[same - start :]

    def news(self) -> tuple[int, tuple[int, ...]]:
        """Since the last call: how many tokens were taken back, and those that follow."""
        news = self._reported - self._unchanged, tuple(self.tokens[self._unchanged :])
        self._reported = self._unchanged = len(self.tokens)
        return news
