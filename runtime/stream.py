"""A request's answer, read as it is made."""

from typing import Generic, Self

from maskloop.actors.answer import Answer
from maskloop.errors import IncompleteError, MaskloopError
from maskloop.types import Chunk, Result, T_co


class Stream(Generic[T_co]):
    """Iterate for chunks; joined, they are `result.text`. An error comes after the text that preceded it."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._read = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        pieces = self._answer.pieces
        await self._answer.wait(lambda: self._read < len(pieces))
        if self._read < len(pieces):
            self._read += 1
            return Chunk(text=pieces[self._read - 1])
        if isinstance(self._answer.outcome, MaskloopError):
            raise self._answer.outcome
        raise StopAsyncIteration

    @property
    def result(self) -> Result[T_co]:
        """The whole answer. Raises the request's error, or `IncompleteError` if it has not ended."""
        outcome = self._answer.outcome
        if outcome is None:
            raise IncompleteError("the answer has not ended; read the stream to its end first")
        if isinstance(outcome, MaskloopError):
            raise outcome
        return outcome
