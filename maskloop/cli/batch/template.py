"""The prompt that `--template` makes of a row. It isn't `str.format`: all that is between two braces is a name."""

import re
from collections.abc import Mapping

from maskloop.errors import ArgumentError

_PIECE = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
BRACES = "for a brace that is only text, write {{ or }}"


class Cell:
    """The text that `--classify` takes from a row, which is one cell as it is."""

    flag = "--classify"

    def __init__(self, name: str) -> None:
        self.names = [name]

    def fill(self, cells: Mapping[str, str]) -> str:
        return cells[self.names[0]]


class Template:
    flag = "--template"

    def __init__(self, text: str) -> None:
        """Raises `ArgumentError`."""
        self._text = text
        pieces = list(_PIECE.finditer(text))
        for piece in pieces:
            if len(piece[0]) == 1 or (piece[1] is not None and not piece[1].strip()):
                place = f'"{piece[0]}" at character {piece.start() + 1}'
                raise ArgumentError(f"--template has {place}, which names no column; write {{column}}, or {BRACES}")
        self.names = list(dict.fromkeys(piece[1] for piece in pieces if piece[1]))
        """The columns that it names, in order."""

    def fill(self, cells: Mapping[str, str]) -> str:
        return _PIECE.sub(lambda piece: cells[piece[1]] if piece[1] else piece[0][0], self._text)
