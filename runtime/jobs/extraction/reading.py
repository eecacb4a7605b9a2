"""Asks the model about one piece. If that fails, or is cut off, the piece is cut again, or else the job fails."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from maskloop import limits
from maskloop.errors import AnswerError, BudgetError, ContextError, IncompleteError, MaskloopError
from maskloop.grammar.match.answers import scanning
from maskloop.grammar.spec.bounds import pointer
from maskloop.runtime.intake.options import Options
from maskloop.runtime.jobs.extraction.findings import Findings, stand_ins
from maskloop.runtime.jobs.extraction.plan import Looseness, Schemas
from maskloop.runtime.jobs.extraction.splitting import Piece, pieces
from maskloop.runtime.jobs.protocol import Generate
from maskloop.types import Prompt, Result, Usage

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
    usages: list[Usage] = field(default_factory=list)
    """What each request so far has cost, those that were cut off included."""
    longest: int = 0
    """The tokens in the longest answer that has ended by itself."""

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
        parts = pieces(self.document, piece, size * 2 // 3, overlaps=self.schemas.needs_overlap)
        return [each for part in parts for each in await self.read(part, loose or Looseness())]

    async def _ask(self, piece: Piece, loose: Looseness | None) -> Findings:
        """A small model often loops on a list, and is found out sooner if its first try is short."""
        text, most = piece.text(self.document), self.options.get("max_tokens")
        assert most
        is_short = loose is not None and bool(self.schemas.lists)
        tokens = min(most, max(limits.FIRST_TRY_TOKENS, 2 * self.longest)) if is_short else most
        while True:
            options = self.options | {"source": text, "max_tokens": tokens}
            result = await self.generate(self.prompt(text), output=self.schemas.of(loose), **options)
            self.usages.append(result.usage)
            if result.finish_reason == "stop":
                self.longest = max(self.longest, result.usage.completion_tokens)
                return Findings(self.document, piece, result, loose)
            loose = loose or Looseness()
            ends = dict(_looping(result, self.schemas.lists.keys() - loose.most.keys(), text))
            if not ends and (tokens == most or result.usage.completion_tokens < tokens):
                cut = f"the answer was cut off after {result.usage.completion_tokens:,} tokens"
                raise IncompleteError(
                    f"{cut}; raise max_tokens or the context, or limit the schema's strings and lists"
                )
            loose, tokens = loose._replace(most={**loose.most, **ends}), most

    def _located(self, error: MaskloopError, piece: Piece) -> MaskloopError:
        start = self.document[piece.start : piece.end][:_SHOWN]
        error.args = (f"in the text from character {piece.start:,} to {piece.end:,} ({start!r}...): {error}",)
        return error


def _looping(result: Result[Any], lists: Collection[str], text: str) -> Iterator[tuple[str, int]]:
    """Of the `lists`, each in which a cut-off answer repeats items more often than the text does, and its length before
    that. The model has nothing to add to it, so that list can be made to end there."""
    written, forced, items = result.text.encode(), stand_ins(result), dict[str, list[bytes]]()
    for path, value in scanning.spans(written, final=False):
        if path and (at := pointer("", *path[:-1])) in lists:
            items.setdefault(at, []).append(written[value.start : value.end])
        elif value.is_container:
            items.pop(pointer("", *path), None)
    for at, texts in items.items():
        left, size = {item: _occurrences(item, text, forced) for item in set(texts)}, 0
        for index, item in enumerate(texts):
            left[item] -= 1
            size = index + 1 if left[item] >= 0 else size
        if len(texts) - size >= limits.LOOPING_ITEMS:
            yield at, size


def _occurrences(item: bytes, text: str, forced: Collection[object]) -> int:
    """How often the text could have an item: as often as its rarest value that is there, or once in each clause."""
    values = (scanning.parsed(item[each.start : each.end]) for _, each in scanning.spans(item) if not each.is_container)
    counts = (min(text.count(str(value)), 1 if value in forced else len(text)) for value in values if value != "")
    return min(filter(None, counts), default=1 + sum(map(text.count, "\n.!?,;")))
