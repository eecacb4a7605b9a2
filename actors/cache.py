"""What became of each constraint: its grammar, or why it has none."""

import sys
from collections import OrderedDict
from dataclasses import dataclass

from maskloop.grammar.protocol import Grammar, GrammarSpec

_REFUSAL_BYTES = 1024
"""Roughly what the objects around a refusal take."""


@dataclass(frozen=True)
class Refusal:
    message: str
    until: float


class GrammarCache:
    """Drops the least recently used entries to stay within `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.nbytes = 0
        self._limit = limit
        self._entries: OrderedDict[GrammarSpec, tuple[Grammar | Refusal, int]] = OrderedDict()

    def get(self, spec: GrammarSpec, now: float) -> Grammar | Refusal | None:
        if spec not in self._entries:
            return None
        self._entries.move_to_end(spec)
        entry = self._entries[spec][0]
        return None if isinstance(entry, Refusal) and entry.until <= now else entry

    def put(self, spec: GrammarSpec, entry: Grammar | Refusal) -> None:
        if spec in self._entries:
            self.nbytes -= self._entries.pop(spec)[1]
        if isinstance(entry, Refusal):
            size = sys.getsizeof(spec.text) + sys.getsizeof(entry.message) + _REFUSAL_BYTES
        else:
            size = entry.nbytes
        if size <= self._limit:
            self._entries[spec] = entry, size
            self.nbytes += size
        while self.nbytes > self._limit:
            self.nbytes -= self._entries.popitem(last=False)[1][1]
