"""The pieces of a source that one kind of quote may be. Offsets and sizes here are in the source's escaped bytes."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from maskloop import limits
from maskloop.errors import ConstraintError
from maskloop.grammar.match.network import NEVER
from maskloop.grammar.match.parser import ParserState
from maskloop.grammar.match.quotes.source import Offsets, Source

Indices = NDArray[np.int32]


class Pieces(Protocol):
    starts: Offsets
    """Where some piece starts."""
    most: NDArray[np.int32]
    """For each start, the size of its longest piece."""

    def least(self, indices: Indices, size: int) -> NDArray[np.int32]:
        """For each of these starts, the size of its shortest piece that has `size` or more. It must have one."""


class Sized:
    """The pieces that have from `low` to `high` characters."""

    def __init__(self, source: Source, low: int, high: int | None) -> None:
        length, offsets = len(source.text), source.offsets
        starts, ends = np.flatnonzero(source.may_start), np.flatnonzero(source.may_end)
        first = ends.searchsorted(starts + min(max(low, 1), length + 1))
        last = ends.searchsorted(starts + min(length, length if high is None else high), side="right") - 1
        kept, end_offsets = first <= last, offsets[ends]
        self.starts = offsets[starts[kept]]
        self.most = end_offsets[last[kept]] - self.starts
        self._shortest = end_offsets[first[kept]] - self.starts
        self._next_end = np.repeat(end_offsets, np.diff(end_offsets, prepend=-1))
        """For each offset up to the last end: the first end that is not before it."""

    def least(self, indices: Indices, size: int) -> NDArray[np.int32]:
        starts = self.starts[indices]
        sizes: NDArray[np.int32] = np.maximum(self._next_end[starts + size] - starts, self._shortest[indices])
        return sizes


class Matching:
    """The pieces that a string's own rule matches. `rule` is the parser's state just after the opening quote."""

    def __init__(self, source: Source, rule: ParserState) -> None:
        text, starts = source.escaped, source.offsets[source.may_start]
        is_end = np.zeros(len(text) + 1, bool)
        is_end[source.offsets[source.may_end]] = True
        longest = min(rule.cost + limits.PATTERNED_QUOTE_BYTES, len(text))
        self._stride, count = longest + 1, 0
        found, layer, states = [np.zeros(0, np.int64)], [rule], np.zeros(len(starts), np.intp)
        for size in range(1, longest + 1):  # All starts advance together, so the parser sees each state and byte once.
            starts = starts[: starts.searchsorted(len(text) - size, side="right")]
            if not len(starts):
                break
            moves = states[: len(starts)] * 256 + text[starts + (size - 1)]
            layer, table = _advance(layer, moves)
            starts, states = starts[alive := table[moves] >= 0], table[moves[alive]]
            may_close = np.array([not state.after(ord('"')).cost for state in layer], bool)
            found.append(starts[may_close[states] & is_end[starts + size]] * np.int64(self._stride) + size)
            if (count := count + len(found[-1])) > limits.PATTERNED_QUOTES:
                raise ConstraintError(
                    f"over {limits.PATTERNED_QUOTES:,} pieces of the source match a quote's pattern; "
                    "anchor the pattern with ^ and $, or shorten the source"
                )
        self._keys = np.sort(np.concatenate(found))
        """Each piece as one number, which sorts by its start and then by its size."""
        last = self._keys[np.diff(self._keys // self._stride, append=-1) != 0]
        self.starts: Offsets = (last // self._stride).astype(np.int32)
        self.most: NDArray[np.int32] = (last % self._stride).astype(np.int32)

    def least(self, indices: Indices, size: int) -> NDArray[np.int32]:
        bases = self.starts[indices] * np.int64(self._stride)
        sizes: NDArray[np.int32] = (self._keys[self._keys.searchsorted(bases + size)] - bases).astype(np.int32)
        return sizes


def _advance(layer: list[ParserState], moves: NDArray[np.intp]) -> tuple[list[ParserState], NDArray[np.intp]]:
    """A move is 256 times a state's index, plus a byte. Gives the states reached, and each move's among them, or -1."""
    table, reached = np.full(len(layer) * 256, -1, np.intp), dict[ParserState, int]()
    table[moves] = 0
    for move in np.flatnonzero(table == 0).tolist():
        onward = layer[move >> 8].after(move & 255)
        table[move] = reached.setdefault(onward, len(reached)) if onward.cost < NEVER else -1
    return list(reached), table
