"""Asks the model about one piece. If that fails, or is cut off, the piece is cut again, or else the job fails."""

from dataclasses import dataclass, field

from maskloop import limits
from maskloop.errors import AnswerError, BudgetError, ContextError, IncompleteError, MaskloopError
from maskloop.runtime.intake.options import Options
from maskloop.runtime.jobs.extraction.findings import Findings
from maskloop.runtime.jobs.extraction.loops import looping
from maskloop.runtime.jobs.extraction.plan import Looseness, Schemas
from maskloop.runtime.jobs.extraction.splitting import Piece, pieces
from maskloop.runtime.jobs.protocol import Generate
from maskloop.types import Prompt, Usage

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
        is_short = loose is not None and bool(self.schemas.lists) and not self.options.get("think")
        tokens = (
            min(most, max(limits.FIRST_TRY_TOKENS + self.schemas.key_tokens, 2 * self.longest)) if is_short else most
        )
        while True:
            options = self.options | {"source": text, "max_tokens": tokens}
            result = await self.generate(self.prompt(text), output=self.schemas.of(loose), **options)
            self.usages.append(result.usage)
            if result.finish_reason == "stop":
                self.longest = max(self.longest, result.usage.completion_tokens)
                return Findings(self.document, piece, result, loose)
            loose = loose or Looseness()
            open_lists = {at: plan for at, plan in self.schemas.lists.items() if at not in loose.most}
            ends = dict(looping(result, open_lists, text))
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
