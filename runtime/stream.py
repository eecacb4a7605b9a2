"""A request's answer, read as it is made."""

from typing import Generic, Self

from maskloop.actors.messages import Answer
from maskloop.errors import IncompleteError, MaskloopError
from maskloop.types import Chunk, Result, T_co


class Stream(Generic[T_co]):
    """Iterate for chunks; joined, they are `result.text`. An error comes after the text that preceded it.

    A stream that isn't read pauses, and goes on when it is.
    """

    def __init__(self, answer: Answer) -> None:
        self._answer = answer

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        await self._answer.wait(lambda: self._answer.unread > 0)
        if self._answer.unread:
            return self._answer.read()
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
