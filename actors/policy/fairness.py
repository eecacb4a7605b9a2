"""Whose turn it is for a seat, and who has more than their share.

A request has a path: its caller, from the widest name to the narrowest, and then the call that it is one of the
answers to. Seats are shared equally at each level, so a caller gains nothing by making more calls, and a call gains
nothing by asking for more answers. Seats that nobody else wants go to whoever can use them.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, TypeVar

T = TypeVar("T")
Path = tuple[Hashable, ...]


@dataclass(frozen=True)
class Party:
    """The caller and the call that a request belongs to. Seats are shared between parties."""

    caller: tuple[str, ...] = ()
    call: Hashable = None
    """All the answers to one call have the same value here. A request that is a call of its own has None."""
    kept: int = 0
    """The number of the call's answers that are kept in memory until its `Delivered`."""


class Shares:
    """How the seats that are held divide up, at each level of the holders' paths."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.below = defaultdict[Path, Counter[Hashable]](Counter)
        """For each start of a path, the seats of each name that follows it."""
        for path in paths:
            for depth, name in enumerate(path):
                self.below[path[:depth]][name] += 1

    def held(self, path: Path) -> tuple[int, ...]:
        """The seats of the path's widest name, and then of each narrower one."""
        return tuple(self.below[path[:depth]][name] for depth, name in enumerate(path))

    def owing(self, creditors: Iterable[Path]) -> set[Path]:
        """The starts of paths that could give one of the `creditors` a seat, and still have as many as it has."""
        fewest: dict[Path, int] = {}
        for path in creditors:
            for depth, seats in enumerate(self.held(path)):
                fewest[path[:depth]] = min(seats, fewest.get(path[:depth], seats))
        return {(*up, name) for up, least in fewest.items() for name, n in self.below[up].items() if n >= least + 2}


@dataclass
class _QueueLevel(Generic[T]):
    children: OrderedDict[Hashable, "_QueueLevel[T]"] = field(default_factory=OrderedDict)
    """The child that has waited longest for a turn comes first."""
    items: OrderedDict[T, None] = field(default_factory=OrderedDict)


class FairQueue(Generic[T]):
    """A tree of paths. At each level, whoever holds the fewest seats is next, and equals take turns."""

    def __init__(self) -> None:
        self._root = _QueueLevel[T]()

    def __bool__(self) -> bool:
        return bool(self._root.children)

    def add(self, path: Path, item: T, *, first: bool = False) -> None:
        """With `first`, the item goes before the others of its call, and its call before its caller's others."""
        parent = node = self._root
        for name in path:
            parent, node = node, node.children.setdefault(name, _QueueLevel())
        node.items[item] = None
        if first:
            node.items.move_to_end(item, last=False)
            parent.children.move_to_end(path[-1], last=False)

    def discard(self, path: Path, item: T, *, had_turn: bool = False) -> None:
        nodes = [self._root]
        for name in path:
            if name not in nodes[-1].children:
                return
            nodes.append(nodes[-1].children[name])
        nodes[-1].items.pop(item, None)
        for parent, name, node in reversed(list(zip(nodes, path, nodes[1:], strict=False))):
            if not (node.items or node.children):
                del parent.children[name]
            elif had_turn:
                parent.children.move_to_end(name)

    def candidates(self, shares: Shares, may_start: Callable[[T], bool]) -> Iterator[T]:
        """The items that may be next, best first. Parties with no seat rank alike, so only their first is given."""

        def within(node: _QueueLevel[T], path: Path) -> Iterator[T]:
            if node.items:
                yield from islice(filter(may_start, node.items), 1)
                return
            holding = shares.below[path]
            seatless = (child for name, child in node.children.items() if name not in holding)
            yield from islice((item for child in seatless for item in _all(child) if may_start(item)), 1)
            for name in sorted((name for name in holding if name in node.children), key=holding.__getitem__):
                yield from within(node.children[name], (*path, name))

        return within(self._root, ())


def _all(node: _QueueLevel[T]) -> Iterator[T]:
    yield from node.items
    for child in node.children.values():
        yield from _all(child)
