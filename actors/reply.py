"""Sorts a row's progress into what its caller gets: chunks as they come, and the whole at the end."""

from collections.abc import Sequence
from dataclasses import replace

from maskloop.actors.protocol import Job
from maskloop.engine.protocol import Progress
from maskloop.grammar.protocol import Unconstrained
from maskloop.types import CallPiece, Chunk, Logprob, ToolCall, with_partial


class Reply:
    def __init__(self, job: Job, *, streamed: bool) -> None:
        self.logprobs: list[Logprob] = []
        self._reader = job.call_reader()
        self._partial = job.partials() if streamed else None
        self._trims = job.row.thought is not None and isinstance(job.grammar, Unconstrained)
        self._written: list[str] = []
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._held_thinking = ""
        self._sent_logprobs = 0
        self._ids: dict[int, str] = {}

    @property
    def written(self) -> str:
        """All that the grammar saw: the text, and the calls in the model's own format."""
        return "".join(self._written)

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def thinking(self) -> str | None:
        return "".join(self._thinking) or None

    def take(self, progress: Progress) -> Chunk | None:
        self._written.append(progress.text)
        self.logprobs += progress.logprobs
        text, pieces = self._reader.feed(progress.text) if self._reader else (progress.text, ())
        return self._chunk(text, self._trimmed(progress.thinking), pieces)

    def finish(self, calls: Sequence[ToolCall]) -> tuple[Chunk | None, tuple[ToolCall, ...]]:
        """The last chunk, and the checked calls with the ids that their pieces had."""
        text, pieces = self._reader.finish(calls) if self._reader else ("", ())
        chunk = self._chunk(text, "", pieces, final=True)
        return chunk, tuple(replace(call, id=self._ids[index]) for index, call in enumerate(calls))

    def _trimmed(self, thinking: str) -> str:
        """Without the whitespace at either end of the whole."""
        thinking = self._held_thinking + thinking if self._thinking else thinking.lstrip()
        kept = thinking.rstrip()
        self._held_thinking = thinking[len(kept) :]
        return kept

    def _chunk(self, text: str, thinking: str, pieces: Sequence[CallPiece], *, final: bool = False) -> Chunk | None:
        """Logprobs wait for a chunk to go with."""
        text = text.lstrip() if self._trims and not self._text else text
        if not (text or thinking or pieces or (final and self._sent_logprobs < len(self.logprobs))):
            return None
        self._text += [text] * bool(text)
        self._thinking += [thinking] * bool(thinking)
        self._ids |= {piece.index: piece.id for piece in pieces}
        logprobs, self._sent_logprobs = self.logprobs[self._sent_logprobs :], len(self.logprobs)
        chunk = Chunk(text=text, thinking=thinking, tool_calls=tuple(pieces), logprobs=tuple(logprobs))
        return with_partial(chunk, self._partial(text)) if self._partial else chunk
