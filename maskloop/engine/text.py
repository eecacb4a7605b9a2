"""An answer's bytes, released as text once they are whole characters that no stop string can claim."""

import codecs
from collections.abc import Sequence


class AnswerText:
    def __init__(self, stop_strings: Sequence[str], *, drop_leading_space: bool = False) -> None:
        self._stops = [stop.encode() for stop in stop_strings]
        self._drop_leading_space = drop_leading_space
        self._bytes = bytearray()
        self._token_starts: list[int] = []
        self._released = 0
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
