"""What a row has written: its tokens, sorted into thinking and answer, and what is known of each."""

from collections import deque

from maskloop.engine.text import AnswerText
from maskloop.engine.thinking import Part
from maskloop.grammar.protocol import SequenceSpec, Weight
from maskloop.types import Logprob


class Transcript:
    def __init__(self, spec: SequenceSpec) -> None:
        self.tokens: list[int] = []
        self.thinking_tokens = 0
        self.text = AnswerText(spec.stop_strings, drop_leading_space=spec.drop_leading_space)
        self.thinking = AnswerText(())
        self._logprobs: deque[tuple[int, Logprob]] = deque()
        """Those that are yet to be sent, each with its token's index."""
        self._weights: list[Weight] = []

    @property
    def weights(self) -> tuple[Weight, ...]:
        """Of the answer's tokens, if they were weighed."""
        return tuple(self._weights[self.thinking_tokens :])

    def add(self, token: int, piece: bytes, part: Part, logprob: Logprob | None, weight: Weight | None) -> list[int]:
        """See `AnswerText.push`."""
        if logprob and part == "answer":
            self._logprobs.append((len(self.tokens), logprob))
        if weight:
            self._weights.append(weight._replace(size=len(piece)))
        self.tokens.append(token)
        self.thinking_tokens += part != "answer"
        self.thinking.push(piece if part == "thinking" else b"")
        return self.text.push(piece if part == "answer" else b"")

    def rollback(self, count: int) -> None:
        kept = len(self.tokens) - count
        del self.tokens[kept:], self._weights[kept:]
        while self._logprobs and self._logprobs[-1][0] >= kept:
            self._logprobs.pop()
        self.text.rollback(count)
        self.thinking.rollback(count)
        self.thinking_tokens = min(self.thinking_tokens, kept)

    def release_logprobs(self, tokens: int) -> tuple[Logprob, ...]:
        """The new ones, of so many tokens."""
        released = []
        while self._logprobs and self._logprobs[0][0] < tokens:
            released.append(self._logprobs.popleft()[1])
        return tuple(released)
