"""The images of a batch's lines and rows. A path is looked for beside the input, and then where the command runs."""

import ast
import hashlib
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from maskloop.cli.batch.files import has_file
from maskloop.cli.batch.progress import remark
from maskloop.cli.batch.tables.rows import Table, find, matching
from maskloop.cli.batch.tables.values import Value, as_text, is_blank
from maskloop.images import sources
from maskloop.runtime.intake.attachments import Attachments, as_list, images_in
from maskloop.types import Prompt

COLUMN = "images"


class ImageFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def located(self, source: object) -> object:
        path = sources.as_path(source)
        return self._folder / path if path and has_file(str(self._folder / path)) else source

    def in_request(self, prompt: Prompt, images: Sequence[object]) -> tuple[Prompt, list[object]]:
        """The same request, with each path where its file is. Raises `ArgumentError`."""
        turns: Any = (found := Attachments()).take(prompt, images)
        if isinstance(prompt, str) or not found.images:
            return prompt, list(map(self.located, images))
        located = [self.located(image.source) for image in found.images]
        return [found.with_parts(turn, located) for turn in turns], []

    def digests(self, prompt: Prompt, images: Sequence[object]) -> list[str]:
        """Of the files' contents, so a picture that has been replaced is asked about again. Raises `ArgumentError`.

        A message's own key "images" is left out, since a line that has it must keep its digest."""
        if not isinstance(prompt, str):
            prompt = [{**turn, "images": None} if isinstance(turn, dict) else turn for turn in prompt]
        found = (image.source for image in images_in(prompt, images))
        files: Any = (sources.read(self.located(each), sources.name_of(each, i)) for i, each in enumerate(found))
        return [hashlib.sha256(data).hexdigest() for data in files]

    def column(self, table: Table, named: str | None, own: Collection[str], sees: Callable[[], bool]) -> str | None:
        """The key of the column that holds images: the one that is `named`, or else "images". Data often has a
        column of that name, so it counts only if it has files, the model `sees`, and it isn't the user's `own`."""
        if named is not None:
            return find(table, named, "--image")
        if (key := next(iter(matching(table, COLUMN)), None)) is None or {key, COLUMN} & set(own):
            return None
        cells = (each for row in table.rows() for each in in_cell(row.cells.get(key)))
        if not any(sources.is_inline(each) or has_file(str(self.located(each))) for each in cells):
            remark(f'Note: the column "{key}" names no file that is here, so the model is not shown it.')
        elif not sees():
            remark(f'Note: the model takes no images, so it is not shown the column "{key}".')
        else:
            return key
        return None


def in_cell(cell: Value) -> list[object]:
    """A cell has one path, or one on each line, or a list of them as JSON or pandas writes it."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            cell = ast.literal_eval(cell.strip())
    texts = [as_text(each) for each in as_list(cell) if not is_blank(each)]
    lines = (line for text in texts for line in ([text] if sources.is_inline(text) else text.splitlines()))
    return [line.strip() for line in lines if line.strip()]
