"""No prefix is computed twice: a row starts from a kept cache or another row's, or waits for a row to get that far."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from maskloop import limits
from maskloop.actors.policy.scheduler import BatchRow, Computed, Computing, Following, Rows
from maskloop.engine.protocol import Adopt, Change, Forget, Keep, Prefix, RequestId
from maskloop.sizing.cost import Budget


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
    """Which caches to keep once their rows have gone, and which to give up first. The engine holds the caches."""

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
        """Removes entries until all fit in `room` bytes, and all but the most useful in `allowance`. An entry is worth
        the tokens that it alone gives, over the time since its last use, so a run of requests under one system prompt
        doesn't push out another's."""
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


class Sharing:
    """Each method updates the rows and the list of prefixes, and yields the changes that the engine must follow."""

    def __init__(self, rows: Rows, prefill_tokens: int) -> None:
        self.prefixes = Prefixes()
        self._rows = rows
        self._prefill_tokens = prefill_tokens

    def keep(self, id_: RequestId, row: BatchRow, *, fork: bool = False) -> Iterator[Change]:
        if row.cached and (prefix := self.prefixes.keep(row.computed, fork=fork)):
            yield Keep(id_, prefix, row.cached)

    def pass_forks(self, budget: Budget) -> Iterator[Change]:
        """Keeps the cache of a row that has reached a fork, unless it could be cut back to there later."""
        for id_, row in self._rows.items():
            if row.cached in row.forks and not (row.trims and budget.cost.cache.keeps_all):
                yield from self.keep(id_, row, fork=True)
            if row.forks:
                row.forks = {fork for fork in row.forks if fork > row.cached}

    def make_room(self, room: int, budget: Budget, starting: Collection[RequestId] = ()) -> Iterator[Change]:
        """A prefix that must go is handed to the starting row that gains most by it, which takes no second copy."""
        for prefix, computed in self.prefixes.shed(room, int(budget.shared * limits.PREFIX_SHARE)).items():
            offers = {id_: computed.usable(_shared(computed, self._rows[id_])) for id_ in starting}
            heir = max(offers, key=lambda id_: offers[id_] - self._rows[id_].cached, default=None)
            if heir is not None and _gains(self._rows[heir], offers[heir]):
                self._take(self._rows[heir], computed, offers[heir], budget)
                yield Adopt(heir, prefix, offers[heir], move=True)
            else:
                yield Forget(prefix)

    def start(self, starting: Collection[RequestId], budget: Budget) -> Iterator[Change]:
        """Finds a start for each row that has just got its room, or whose wait for a leader is over, oldest first."""
        undecided = [id_ for id_, row in self._rows.items() if id_ in starting or self._has_waited(row)]
        later = set(undecided)
        for id_ in undecided:
            others = {key: row for key, row in self._rows.items() if row.has_room and key not in later}
            yield from self._start(id_, others, budget)
            later.remove(id_)

    def _has_waited(self, row: BatchRow) -> bool:
        if not isinstance(row.state, Following):
            return False
        leader = self._rows.get(row.state.leader)
        return leader is None or not leader.advances or leader.cached >= row.state.tokens

    def _start(self, id_: RequestId, others: Rows, budget: Budget) -> Iterator[Change]:
        row = self._rows[id_]
        row.state = Computing()
        common = {key: other.history.shared(row.history, row.tokens - 1) for key, other in others.items()}
        sources: dict[RequestId | Prefix, Computed] = {key: others[key].computed for key in others if common[key]}
        sources.update(self.prefixes.kept.items())
        shared = {
            key: _shared(source, row) if isinstance(key, Prefix) else min(common[key], source.length)
            for key, source in sources.items()
        }
        usable = {key: sources[key].usable(count) for key, count in shared.items()}
        now = max([row.cached, *usable.values()])

        promised = {key: n for key, n in common.items() if others[key].cached < n and others[key].advances}
        leader = max(promised, key=promised.__getitem__, default=None)
        if leader is not None and _gains(row, promised[leader], over=now):
            row.state = Following(leader, promised[leader])
            others[leader].forks.add(promised[leader])
            return
        if _gains(row, fork := max(shared.values(), default=0), over=now):
            row.forks.add(fork)
        if _gains(row, now):
            source = min((key for key in usable if usable[key] == now), key=lambda key: sources[key].length)
            if isinstance(source, Prefix):
                self.prefixes.touch(source)
            self._take(row, sources[source], now, budget)
            yield Adopt(id_, source, now)

    def _take(self, row: BatchRow, source: Computed, tokens: int, budget: Budget) -> None:
        row.cached, row.trims = tokens, source.trims
        row.cache_bytes = min(source.nbytes, budget.cost.held(tokens + 1, self._prefill_tokens))


def _shared(source: Computed, row: BatchRow) -> int:
    """The tokens that `row` could copy. It computes its last one itself, for the logits."""
    return source.shared(row.history, row.tokens - 1)


def _gains(row: BatchRow, tokens: int, over: int = 0) -> bool:
    """Whether starting from so many tokens is worth a copy, or a wait."""
    return tokens - max(row.cached, over) >= min(limits.LEAST_PREFIX, row.tokens / 2)
