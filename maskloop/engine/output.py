"""What a sequence has written, and how much of it may be sent to the caller."""

import codecs
from collections import deque
from collections.abc import Sequence

from maskloop.engine.sampler import Sample
from maskloop.engine.thinking import Part
from maskloop.grammar.protocol import SequenceSpec, Weight
from maskloop.types import Logprob


class Output:
    """The tokens after the prompt, sorted into thinking and answer, with what is known of each."""

    def __init__(self, spec: SequenceSpec) -> None:
        self.tokens: list[int] = []
        self.thinking_tokens = 0
        self.text = AnswerText(spec.stop_strings, drop_leading_space=spec.drop_leading_space)
        self.thinking = AnswerText(())
        self.shares: list[float] = []
        """Each token's probability when it was chosen. A repair needs it."""
        self._weights: list[Weight] = []
        self._unsent_logprobs: deque[tuple[int, Logprob]] = deque()
        """Each with its token's index."""

    @property
    def weights(self) -> tuple[Weight, ...]:
        """One for each token after the thinking, if confidence was asked for."""
        return tuple(self._weights[self.thinking_tokens :])

    def append(self, sample: Sample, piece: bytes, part: Part) -> list[int]:
        """`piece` is the token's text. Gives the stop strings that it completes, as `AnswerText.push` does."""
        if sample.logprob and part == "answer":
            self._unsent_logprobs.append((len(self.tokens), sample.logprob))
        if sample.weight:
            self._weights.append(sample.weight._replace(size=len(piece)))
        self.tokens.append(sample.token)
        self.shares.append(sample.share)
        self.thinking_tokens += part != "answer"
        self.thinking.push(piece if part == "thinking" else b"")
        return self.text.push(piece if part == "answer" else b"")

    def rollback(self, count: int) -> None:
        kept = len(self.tokens) - count
        del self.tokens[kept:], self.shares[kept:], self._weights[kept:]
        while self._unsent_logprobs and self._unsent_logprobs[-1][0] >= kept:
            self._unsent_logprobs.pop()
        self.text.rollback(count)
        self.thinking.rollback(count)
        self.thinking_tokens = min(self.thinking_tokens, kept)

    def release_logprobs(self, tokens: int) -> tuple[Logprob, ...]:
        """The unsent logprobs among the first `tokens` tokens."""
        released = []
        while self._unsent_logprobs and self._unsent_logprobs[0][0] < tokens:
            released.append(self._unsent_logprobs.popleft()[1])
        return tuple(released)


class AnswerText:
    """Bytes, released as text once they are whole characters that no stop string can claim."""

    def __init__(self, stop_strings: Sequence[str], *, drop_leading_space: bool = False) -> None:
        self._stops = [stop.encode() for stop in stop_strings]
        self._drop_leading_space = drop_leading_space
        self._bytes = bytearray()
        self._token_starts: list[int] = []
        self._released = 0
        self.stop: str | None = None
        """The stop string at which the text was cut."""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def written(self) -> bytes:
        return bytes(self._bytes)

    def push(self, piece: bytes) -> list[int]:
        """Add a token's bytes. For each stop string that they complete, earliest first: the bytes to `cut`."""
        if self._drop_leading_space and not self._token_starts:
            piece = piece.removeprefix(b" ")
        start = len(self._bytes)
        self._token_starts.append(start)
        self._bytes += piece
        matches = set()
        for stop in self._stops:
            at = self._bytes.find(stop, max(start - len(stop) + 1, 0))
            while at >= 0:
                matches.add(at)
                at = self._bytes.find(stop, at + 1)
        return [len(self._bytes) - at for at in sorted(matches)]

    def cut(self, count: int) -> None:
        rest = self._bytes[-count:]
        self.stop = min(filter(rest.startswith, self._stops), key=len).decode()
        del self._bytes[-count:]

    def release(self, *, final: bool, tokens: int | None = None) -> str:
        """What is newly safe to send, of so many `tokens`. A character that the end cuts in two is left out."""
        end = len(self._bytes) if final else min(map(self._earliest_start, self._stops), default=len(self._bytes))
        if tokens is not None and tokens < len(self._token_starts):
            end = min(end, self._token_starts[tokens])
        text = self._decoder.decode(self._bytes[self._released : end])
        self._released = max(self._released, end)
        return text

    def rollback(self, count: int) -> None:
        """Forget the last `count` tokens, whose text must not have been released."""
        if count:
            del self._bytes[self._token_starts[-count] :]
            del self._token_starts[-count:]

    def _earliest_start(self, stop: bytes) -> int:
        """Where a match of `stop` that later bytes complete could begin."""
        at = self._bytes.find(stop[0], max(self._released, len(self._bytes) - len(stop) + 1))
        while at >= 0 and not stop.startswith(self._bytes[at:]):
            at = self._bytes.find(stop[0], at + 1)
        return at if at >= 0 else len(self._bytes)
