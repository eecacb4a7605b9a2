"""What the samples of one prompt work out about a choice's options. It doesn't depend on their draws, so the first row
to need a part computes it, and the others wait for that."""

import hashlib
from collections.abc import Hashable
from typing import Generic, TypeVar

from maskloop import limits
from maskloop.grammar.protocol import SequenceSpec
from maskloop.grammar.steering.inquiry import Path
from maskloop.grammar.steering.search import Step

T = TypeVar("T")


class Table(Generic[T]):
    def __init__(self, claims: dict[Hashable, object]) -> None:
        self.known: dict[Path, T] = {}
        self._claims = claims

    def claim(self, path: Path, row: object) -> bool:
        """Whether it falls to this row to compute the entry. It must `release` that before it waits for another."""
        return self._claims.setdefault((self, path), row) is row


class Shared:
    """All the rows of an engine have one."""

    def __init__(self) -> None:
        self._claims: dict[Hashable, object] = {}
        self._scores: dict[bytes, Table[tuple[float, ...]]] = {}
        self._steps: dict[bytes, Table[list[Step]]] = {}

    def scores(self, spec: SequenceSpec) -> Table[tuple[float, ...]]:
        """By the tokens of the answer that come before the options."""
        return self._table(self._scores, spec)

    def steps(self, spec: SequenceSpec, *more: object) -> Table[list[Step]]:
        """By the start of an option that they go on from. `more` is whatever else they depend on."""
        return self._table(self._steps, spec, *more)

    def release(self, row: object) -> None:
        """It has computed its part, or has ended or been paused, so that a row which waits must take over."""
        for key in [key for key, claimant in self._claims.items() if claimant is row]:
            del self._claims[key]

    def _table(self, tables: dict[bytes, Table[T]], spec: SequenceSpec, *more: object) -> Table[T]:
        question = spec.scope, spec.prompt, spec.options, sorted(spec.stop_ids), more
        key = hashlib.blake2b(repr(question).encode()).digest()
        table = tables[key] = tables.pop(key) if key in tables else Table(self._claims)
        if len(tables) > limits.KEPT_CHOICES:
            del tables[next(iter(tables))]
        return table
