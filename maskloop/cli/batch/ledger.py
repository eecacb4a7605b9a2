"""Pairs the records of earlier runs with today's lines: each record serves one line that has its digest."""

from array import array
from collections import Counter
from collections.abc import Collection

from maskloop.cli.batch.lines import Line, Refusal
from maskloop.cli.batch.progress import Tally
from maskloop.cli.batch.records import Ending, Origin
from maskloop.cli.batch.target import DROP, Target


class Ledger:
    """Records are known by their index in the file. Only `save` changes the file."""

    def __init__(self, target: Target, retry: Collection[Ending] = (), others: Collection[Origin] = ()) -> None:
        """Records that ended in a way to `retry`, or that one of the `others` wrote, are dropped."""
        self.tally = Tally()
        """Of the records that lines have claimed."""
        self.origins: Counter[Origin] = Counter()
        """How many of the answers that are kept each model wrote."""
        self._target = target
        self._numbers = array("q")
        self._endings: list[Ending] = []
        self._unclaimed: dict[str, list[int]] = {}
        self._first_digests: set[str] = set()
        self._changed = False
        for index, record in enumerate(target.records()):
            self._numbers.append(record.line)
            self._endings.append(record.ending)
            if record.ending in retry or record.origin in others:
                self._move(index, DROP)
                continue
            self._unclaimed.setdefault(record.digest, []).append(index)
            if record.origin:
                self.origins[record.origin] += 1
            if record.has_first_digest:
                self._first_digests.add(record.digest)
        for equals in self._unclaimed.values():  # Equal lines claim from the end, and so keep their numbers.
            equals.sort(key=self._numbers.__getitem__, reverse=True)

    def claim(self, line: Line) -> bool:
        """Whether the line has a record."""
        equals = self._unclaimed.get(line.digest)
        if not equals and line.first_digest in self._first_digests:
            equals = self._unclaimed[line.first_digest]
        if not equals:
            return False
        index = equals.pop()
        self._move(index, line.number)
        self.tally.count(self._endings[index], constrained=not isinstance(line, Refusal) and line.constrained)
        return True

    def orphans(self) -> list[int]:
        """The answers that no line has claimed. An error that none has is not worth keeping."""
        return sorted(i for equals in self._unclaimed.values() for i in equals if self._endings[i] != "error")

    def drop_unclaimed(self) -> None:
        for equals in self._unclaimed.values():
            while equals:
                self._move(equals.pop(), DROP)

    def save(self) -> None:
        """Call it once: dropping a record moves those after it."""
        self._target.mend()
        if self._changed:
            self._target.rewrite(self._numbers)

    def _move(self, index: int, number: int) -> None:
        self._changed |= self._numbers[index] != number
        self._numbers[index] = number
