"""The order of an extraction's work: read every piece, look again where a list has gaps, merge, and check."""

import sys
from bisect import bisect_right
from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import Any

from maskloop import limits
from maskloop.errors import AnswerError, ContextError
from maskloop.grammar.match import checks
from maskloop.grammar.spec.constraint import Constraint
from maskloop.process.bar import Bar
from maskloop.runtime.intake.options import Options
from maskloop.runtime.jobs.extraction import layout
from maskloop.runtime.jobs.extraction.findings import Findings, Part
from maskloop.runtime.jobs.extraction.merging import Merged
from maskloop.runtime.jobs.extraction.plan import Looseness, Schemas
from maskloop.runtime.jobs.extraction.reading import Reader
from maskloop.runtime.jobs.extraction.splitting import Piece, pieces
from maskloop.runtime.jobs.protocol import Means
from maskloop.runtime.jobs.requests import at_once, total
from maskloop.types import Result

_TASK = "Extract the information in the text."
_SAMPLES, _SAMPLE_CHARACTERS = 8, 1024
"""The characters in a token are estimated from this many places in the document."""


class Job:
    def __init__(
        self, means: Means, document: str, constraint: Constraint, instructions: str | None, options: Options
    ) -> None:
        self._document, self._constraint, self._schemas = document, constraint, Schemas(constraint)
        self._means = means
        self._wants_confidence = options.get("confidence")
        each = options | {"confidence": True}
        each.pop("timeout", None)
        self._reader = Reader(means.generate, document, self._schemas, (instructions or _TASK).strip(), each)
        self._found: list[Findings] = []

    async def run(self, piece_tokens: int | None, *, progress: bool) -> Result[Any]:
        size, length = await self._piece_size(piece_tokens), len(self._document)
        is_hidden = not (progress and sys.stderr and sys.stderr.isatty())
        with Bar(
            total=length, desc="Extracting", unit="char", unit_scale=True, smoothing=0, leave=False,
            delay=limits.PROGRESS_DELAY_SECONDS, disable=is_hidden,
        ) as bar:  # fmt: skip
            whole = Piece(0, length, length)
            parts = pieces(self._document, whole, size, overlaps=self._schemas.needs_overlap)
            if length > size:
                self._add(await self._read(parts, Looseness(), bar))
            else:
                self._add(await self._read([whole], None, bar))
            for at, plan in self._schemas.lists.items():
                if plan.has_long_items:
                    await self._read_on(at, bar)
                else:
                    await self._look_again(at, bar)
            merged = await self._merged()
        return await self._means.apart(partial(self._result, merged))  # The caller's validators may block.

    async def _piece_size(self, tokens: int | None) -> int:
        """The characters in a piece. Its answer gets a limit too, unless the caller gave one."""
        document, reader, output = self._document, self._reader, self._schemas.of(Looseness())
        stride = max(len(document) // _SAMPLES, _SAMPLE_CHARACTERS)
        sample = "".join(document[at : at + _SAMPLE_CHARACTERS] for at in range(0, len(document), stride))
        frame, context = await self._means.measure(reader.prompt(""), output, reader.options)
        sampled = (await self._means.measure(reader.prompt(sample), output, reader.options)).tokens - frame
        context = min(context, reader.options.get("context") or context)
        if (room := (context - frame) // 3) < 1:  # The rest is for the overlap and the answer.
            raise ContextError(
                f"the instructions take {frame:,} tokens, which leaves no room in the context of {context:,}"
            )
        tokens = min(tokens or (limits.LIST_PIECE_TOKENS if self._schemas.lists else limits.PIECE_TOKENS), room)
        most = limits.PIECE_ANSWER_FACTOR * max(tokens, limits.LIST_PIECE_TOKENS) + self._schemas.key_tokens
        reader.options.setdefault("max_tokens", context if reader.options.get("think") else most)
        return max(tokens * len(sample) // max(sampled, 1), 1)

    async def _read(self, parts: Iterable[Piece], loose: Looseness | None, bar: Bar) -> Iterable[Findings]:
        async def read(piece: Piece) -> list[Findings]:
            found = await self._reader.read(piece, loose)
            bar.update(piece.cut - piece.start)
            return found

        return chain.from_iterable(await at_once(read, parts, limits.PIECES_AT_ONCE))

    def _add(self, found: Iterable[Findings]) -> None:
        """Keeps the findings in the document's order."""
        self._found = sorted([*self._found, *found], key=lambda findings: findings.piece)

    async def _read_on(self, at: str, bar: Bar) -> None:
        """Reads again each piece that starts in the middle of an item, behind that item's head. Without it, the model
        couldn't tell whose inner lists the piece goes on with."""
        items = [item for findings in self._found for item in findings.items(at)]
        heads = await self._means.apart(partial(layout.heads, self._document, items))
        again: dict[Findings, Piece] = {}
        for findings in self._found:
            piece, index = findings.piece, bisect_right(heads, (findings.piece.start, len(self._document)))
            if index and heads[index - 1][1] <= piece.start and not any(piece.lead):
                again[findings] = piece._replace(lead=heads[index - 1])
        self._found = [findings for findings in self._found if findings not in again]
        bar.total = (bar.total or 0) + sum(piece.cut - piece.start for piece in again.values())
        self._add(await self._read(again.values(), Looseness(), bar))

    async def _look_again(self, at: str, bar: Bar) -> None:
        """Asks about each line that stands as the list's items do, but gave none."""
        items = [item for findings in self._found for item in findings.items(at)]
        stretches = await self._means.apart(partial(layout.overlooked, self._document, items))
        seconds: list[Findings] = []
        bar.total = (bar.total or 0) + len(stretches) * limits.SECOND_LOOK_CHARACTERS

        async def read(stretch: layout.Stretch) -> None:
            start, key, end = stretch
            piece = next(pieces(self._document, Piece(start, end, end), limits.SECOND_LOOK_CHARACTERS))
            for findings in await self._reader.read(piece._replace(end=piece.cut), Looseness(most={at: 1})):
                if any(first <= key < last for item in findings.items(at) for first, last in item.spans.values()):
                    findings.keep_only(at)
                    seconds.append(findings)
            bar.update(limits.SECOND_LOOK_CHARACTERS)

        await at_once(read, stretches, limits.PIECES_AT_ONCE)
        self._add(seconds)

    async def _merged(self) -> Merged:
        """A required value that no piece gave is asked for again, where the model was least sure that there is none."""
        required: dict[str, Part] = {}
        merge = partial(Merged, self._document, self._schemas.plan, self._found, required)
        merged = await self._means.apart(merge)

        async def insist(at: str) -> None:
            piece = merged.missing[at].findings.piece
            for findings in await self._reader.read(piece, Looseness(needed=frozenset({at}))):
                if part := findings.part(at):
                    required[at] = part

        await at_once(insist, merged.missing, limits.PIECES_AT_ONCE)
        return await self._means.apart(merge) if required else merged

    def _result(self, merged: Merged) -> Result[Any]:
        try:
            checks.check(self._constraint.spec, merged.text)  # Each quote has been checked against its own piece.
        except AnswerError as error:
            raise AnswerError(f"with the document's pieces merged, {error}", merged.text) from None
        return Result(
            text=merged.text,
            value=self._constraint.value(merged.text),
            finish_reason="stop",
            usage=total(self._reader.usages),
            logprobs=None,
            overruled=merged.overruled,
            confidence=merged.confidence if self._wants_confidence else None,
            spans=merged.spans,
        )
