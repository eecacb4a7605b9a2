"""Asks the model about one piece. If that fails, or is cut off, the piece is cut again, or else the job fails."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from maskloop import limits
from maskloop.errors import AnswerError, BudgetError, ContextError, IncompleteError, MaskloopError
from maskloop.grammar.match.answers import scanning
from maskloop.grammar.spec.bounds import pointer
from maskloop.runtime.intake.options import Options
from maskloop.runtime.jobs.extraction.findings import Findings
from maskloop.runtime.jobs.extraction.plan import Looseness, Schemas
from maskloop.runtime.jobs.extraction.splitting import Piece, pieces
from maskloop.runtime.jobs.protocol import Generate
from maskloop.types import Prompt, Result

_ONLY_TOO_LARGE = (AnswerError, BudgetError, ContextError, IncompleteError)
"""The failures that a smaller piece may do without."""
_SHORT_INSTRUCTIONS = 200
_SHOWN = 40


@dataclass
class Reader:
    generate: Generate
    document: str
    schemas: Schemas
    instructions: str
    options: Options
    results: list[Result[Any]] = field(default_factory=list)
    """Every answer so far, those that were cut off included."""

    def prompt(self, text: str) -> Prompt:
        """The instructions come first, for all pieces to share. A small model needs them again after the text."""
        task = self.instructions if len(self.instructions) <= _SHORT_INSTRUCTIONS else "Follow the instructions."
        return [
            {"role": "system", "content": self.instructions},
            {"role": "user", "content": f'Text:\n"""\n{text}\n"""\n\n{task} {self.schemas.summary}'},
        ]

    async def read(self, piece: Piece, loose: Looseness | None) -> list[Findings]:
        """The findings of the piece, or of its parts. `loose` is None for the caller's own schema."""
        try:
            return [await self._ask(piece, loose)]
        except _ONLY_TOO_LARGE as error:
            size = piece.cut - piece.start
            if size <= limits.LEAST_PIECE_CHARACTERS:
                raise self._located(error, piece) from None
        parts = pieces(self.document, piece, size * 2 // 3)
        return [each for part in parts for each in await self.read(part, loose or Looseness())]

    async def _ask(self, piece: Piece, loose: Looseness | None) -> Findings:
        text = self.document[piece.start : piece.end]
        while True:
            output = self.schemas.of(loose)
            result = await self.generate(self.prompt(text), output=output, **self.options | {"source": text})
            self.results.append(result)
            if result.finish_reason == "stop":
                return Findings(self.document, piece, result, loose.most.keys() if loose else ())
            loose = loose or Looseness()
            if not (most := dict(_looping(result.text, self.schemas.lists - loose.most.keys()))):
                tokens = result.usage.completion_tokens
                raise IncompleteError(f"the answer was cut off after {tokens:,} tokens; raise max_tokens")
            loose = loose._replace(most={**loose.most, **most})

    def _located(self, error: MaskloopError, piece: Piece) -> MaskloopError:
        start = self.document[piece.start : piece.end][:_SHOWN]
        error.args = (f"in the text from character {piece.start:,} to {piece.end:,} ({start!r}...): {error}",)
        return error


def _looping(text: str, lists: Collection[str]) -> Iterator[tuple[str, int]]:
    """Of the `lists`, each in which a cut-off answer has come to repeat itself, and its length up to its last new
    item. The model has nothing to add to it, so that list can be made to end there."""
    written, items = text.encode(), dict[str, list[bytes]]()
    for path, value in scanning.spans(written, final=False):
        if path and (at := pointer("", *path[:-1])) in lists:
            items.setdefault(at, []).append(written[value.start : value.end])
        elif value.is_container:
            items.pop(pointer("", *path), None)
    for at, texts in items.items():
        size = texts.index(list(dict.fromkeys(texts))[-1]) + 1
        if len(texts) - size >= limits.LOOPING_ITEMS:
            yield at, size
