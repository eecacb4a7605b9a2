"""Who has had more than their share of the seats. No I/O.

A request's party is a path: its caller, from the widest name to the narrowest, and then the call that it is one of the
answers to. Seats are shared equally at each level, so a caller gains nothing by making more calls, and a call gains
nothing by asking for more answers. Seats that nobody else wants go to whoever can use them.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Party:
    caller: tuple[str, ...] = ()
    call: Hashable = None
    """The same for all the answers to one call. None for a request that is a call of its own."""
    kept: int = 0
    """The number of the call's answers that are kept in memory until its `Delivered`."""

    @cached_property
    def levels(self) -> list[tuple[Hashable, ...]]:
        """Each start of the path, the shortest first."""
        path = self.caller if self.call is None else (*self.caller, self.call)
        return [path[: depth + 1] for depth in range(len(path))]


class Shares:
    def __init__(self, seated: Iterable[Party]) -> None:
        self._seats = Counter(level for party in seated for level in party.levels)

    def held(self, party: Party) -> tuple[int, ...]:
        """Its seats at each level. The party with the least is the next to be seated."""
        held = [self._seats[level] for level in party.levels]
        return (*held, 0) if party.call is None else tuple(held)

    def owes(self, rich: Party, poor: Party) -> bool:
        """Whether one would still have as many seats as the other after handing one over, where their paths part."""
        for depth, level in enumerate(rich.levels):
            if level not in poor.levels:
                return self._seats[level] >= self.held(poor)[depth] + 2
        return False
