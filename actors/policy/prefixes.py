"""The prefix cache: which caches to keep once their rows have gone, and which to give up first.

The engine holds the caches, and this module only lists them.
"""

import bisect
import itertools
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

from maskloop import limits
from maskloop.engine.protocol import Prefix

_WIDTH = array("I").itemsize


class History:
    """Tokens, packed so that long runs compare at the speed of memory. Histories in different scopes share none."""

    def __init__(self, tokens: Iterable[int] = (), scope: str = "") -> None:
        self._scope = scope
        self._packed = bytearray(array("I", tokens))

    def __len__(self) -> int:
        return len(self._packed) // _WIDTH

    def extend(self, tokens: Iterable[int]) -> None:
        self._packed += array("I", tokens)

    def first(self, count: int) -> "History":
        start = History(scope=self._scope)
        start._packed = self._packed[: count * _WIDTH]
        return start

    def shared(self, other: "History", most: int) -> int:
        """How many tokens, up to `most`, both begin with."""
        if self._scope != other._scope:
            return 0
        with memoryview(self._packed) as own:
            lengths = range(1, min(len(self), most) + 1)
            return bisect.bisect(lengths, False, key=lambda n: not other._packed.startswith(own[: n * _WIDTH]))


@dataclass(frozen=True)
class Computed:
    """A cache that holds the first `length` tokens of `history`."""

    history: History
    length: int
    nbytes: int
    trims: bool

    def shared(self, other: History, most: int) -> int:
        return self.history.shared(other, min(self.length, most))

    def usable(self, shared: int) -> int:
        """How many of `shared` tokens a copy can start from. A cache that can't be cut gives all or nothing."""
        return shared if self.trims or shared == self.length else 0


@dataclass
class _KeptPrefix:
    computed: Computed
    used: int
    """The count of `keep` calls when it was last used."""
    fork: bool
    """Several prompts have been seen to go on from its end."""
    covered: int
    """The tokens that another entry gives as well."""


class Prefixes:
    def __init__(self) -> None:
        self._entries: dict[Prefix, _KeptPrefix] = {}
        self._names = map(Prefix, itertools.count())
        self._clock = 0
        self._tidy = True
        """Nothing has been kept since the last `shed`, so only a lack of room can remove an entry."""
        self.nbytes = 0

    @property
    def kept(self) -> dict[Prefix, Computed]:
        return {prefix: entry.computed for prefix, entry in self._entries.items()}

    def keep(self, computed: Computed, *, fork: bool = False) -> Prefix | None:
        """Lists a cache and returns its name, or None if another entry gives all of its tokens already."""
        self._clock += 1
        shared = {prefix: old.shared(computed.history, computed.length) for prefix, old in self.kept.items()}
        usable = {prefix: entry.computed.usable(shared[prefix]) for prefix, entry in self._entries.items()}
        for prefix, tokens in usable.items():
            if tokens == computed.length:
                self.touch(prefix)
                return None
        covered = 0
        if computed.trims:
            for prefix, entry in self._entries.items():
                entry.covered = max(entry.covered, shared[prefix])
        elif not fork:  # This cache serves only its own conversation, so it mustn't outweigh the fork it began at.
            covered = max((usable[prefix] for prefix, entry in self._entries.items() if entry.fork), default=0)
        self._entries[name := next(self._names)] = _KeptPrefix(computed, self._clock, fork, covered)
        self.nbytes, self._tidy = self.nbytes + computed.nbytes, False
        return name

    def touch(self, prefix: Prefix) -> None:
        self._entries[prefix].used = self._clock

    def shed(self, room: int, allowance: int) -> dict[Prefix, Computed]:
        """Removes entries until all fit in `room` bytes, and all but the most useful in `allowance`.

        An entry is worth the tokens that it alone gives, over the time since its last use. So a run of requests under
        one system prompt doesn't push out another's.
        """
        shed: dict[Prefix, Computed] = {}
        if self._tidy and self.nbytes <= room:
            return shed
        order, self._tidy = sorted(self._entries, key=self._worth), True
        for prefix in order:
            crowded = len(self._entries) > limits.PREFIXES or (self.nbytes > allowance and prefix != order[-1])
            if self.nbytes <= room and not crowded and self._worth(prefix):
                break
            shed[prefix] = self._entries.pop(prefix).computed
            self.nbytes -= shed[prefix].nbytes
        return shed

    def _worth(self, prefix: Prefix) -> float:
        entry = self._entries[prefix]
        return (entry.computed.length - entry.covered) / (self._clock - entry.used + 1)
