"""Whose turn it is for a seat, and who has more than their share. No I/O.

A request has a path: its caller, from the widest name to the narrowest, and then the call that it is one of the
answers to. Seats are shared equally at each level, so a caller gains nothing by making more calls, and a call gains
nothing by asking for more answers. Seats that nobody else wants go to whoever can use them.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")
Path = tuple[Hashable, ...]


@dataclass(frozen=True)
class Party:
    """Whom a request is for."""

    caller: tuple[str, ...] = ()
    call: Hashable = None
    """The same for all the answers to one call. None for a request that is a call of its own."""
    kept: int = 0
    """The number of the call's answers that are kept in memory until its `Delivered`."""


class Shares:
    """A count for each start of a path."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.counts = Counter(path[: depth + 1] for path in paths for depth in range(len(path)))

    def held(self, path: Path) -> tuple[int, ...]:
        """At each level."""
        return tuple(self.counts[path[: depth + 1]] for depth in range(len(path)))

    def owes(self, rich: Path, poor: Path) -> bool:
        """Whether one would still have as many as the other after handing one over, where their paths part."""
        for depth, (ours, theirs) in enumerate(zip(rich, poor, strict=False), 1):
            if ours != theirs:
                return self.counts[rich[:depth]] >= self.counts[poor[:depth]] + 2
        return False


@dataclass
class _Node(Generic[T]):
    children: OrderedDict[Hashable, "_Node[T]"] = field(default_factory=OrderedDict)
    """The one that has waited longest for a turn comes first."""
    items: OrderedDict[T, None] = field(default_factory=OrderedDict)


class FairQueue(Generic[T]):
    """A tree of paths. At each level, whoever holds the fewest seats is next, and equals take turns."""

    def __init__(self) -> None:
        self._root = _Node[T]()

    def add(self, path: Path, item: T, *, first: bool = False) -> None:
        """With `first`, it goes before the others of its call, and its call before its caller's others."""
        parent = node = self._root
        for name in path:
            parent, node = node, node.children.setdefault(name, _Node())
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
        """In order of merit. Of those who hold no seat and stand alike, only the first: so there are few."""

        def within(node: _Node[T], path: Path) -> Iterator[T]:
            if node.items:
                yield from _first(filter(may_start, node.items))
                return
            holding = {start[-1]: count for start, count in shares.counts.items() if start[:-1] == path}
            seatless = (child for name, child in node.children.items() if name not in holding)
            yield from _first(item for child in seatless for item in _all(child) if may_start(item))
            for name in sorted((name for name in holding if name in node.children), key=holding.__getitem__):
                yield from within(node.children[name], (*path, name))

        return within(self._root, ())


def _all(node: _Node[T]) -> Iterator[T]:
    yield from node.items
    for child in node.children.values():
        yield from _all(child)


def _first(items: Iterator[T]) -> list[T]:
    return [item] if (item := next(items, None)) is not None else []
