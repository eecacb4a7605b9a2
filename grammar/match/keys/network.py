"""A network that knows which of its nodes spell keys, and what an object's required keys cost in all."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import xgrammar

from maskloop.grammar.match.keys.listing import FreeObject, Group, Listing, Punctuation
from maskloop.grammar.steering.network import Call, Network, Node


@dataclass(eq=False)
class Key:
    name: str
    index: int
    """Its place in the schema's order, and its bit in a set of keys."""
    length: int
    """The bytes of its shortest spelling."""
    member: Node
    """The start of the rule that follows it."""
    punctuation: Punctuation
    is_owed: bool = False

    @property
    def debt(self) -> int:
        """The bytes that an object is charged for this key from its start, until the key comes."""
        return self.length + self.member.cost if self.is_owed else 0


@dataclass
class Stem:
    """A node of a trie of keys."""

    depth: int
    spellings: list[tuple[Key, bytes]] = field(default_factory=list)
    """Those that pass through it, in the schema's order."""
    keys: int = 0
    """A bit for each key that it leads to, or whose end it reads."""
    spelt: Key | None = None
    """The key whose value may follow."""
    ended: Key | None = None
    """The key that is now sure to be the one written. A key with no quotes is spelt before it has ended."""

    @cached_property
    def costs(self) -> list[tuple[int, int]]:
        """The bytes that finish each member, less its debt, and its key's index. The cheapest is first."""
        return sorted((len(text) - self.depth + key.member.cost - key.debt, key.index) for key, text in self.spellings)


class KeyedNetwork(Network):
    """The grammar would end an object by repeating its cheapest required key, which costs too little.

    So a key that is owed costs nothing where it is called, and the call of its object costs the sum of them all.
    """

    def __init__(self, grammar: xgrammar.Grammar, tokens: Sequence[bytes], listing: Listing) -> None:
        self._listing = listing
        self.stems: dict[int, Stem] = {}
        self.debts: dict[int, int] = {}
        """For the rule of each object: a node whose cost is that of all the keys that it owes."""
        self._owed: set[int] = set()
        self._tolls: dict[int, int] = {}
        super().__init__(grammar, tokens)

    def _measure(self) -> None:
        self._count = max(self.nodes) + 1
        self._exit = self._add(Node(True))
        self.counted_strings = {self.rules[name] for name in self._listing.counted_strings}
        self.any_string = self._add_any_string()
        for each in self._listing.objects:
            self._graft(each)
        super()._measure()

    def _add(self, node: Node) -> int:
        self.nodes[self._count] = node
        self._count += 1
        return self._count - 1

    def _add_any_string(self) -> int:
        """A node for the rest of a JSON string, which only finds its closing quote."""
        inside, quote, slash = self._add(Node(False)), ord('"'), ord("\\")
        escaped = self._add(Node(False, [(0, 255, inside)]))
        plain = [(0, quote - 1, inside), (quote + 1, slash - 1, inside), (slash + 1, 255, inside)]
        self.nodes[inside].reads = [*plain, (quote, quote, self._exit), (slash, slash, escaped)]
        return inside

    def _graft(self, listed: FreeObject) -> None:
        keys = [
            Key(name, index, min(len(text.encode()) for text in spellings), self._start(rule), listed.punctuation)
            for index, (name, spellings, rule) in enumerate(listed.members)
        ]
        debt = self._exit
        for group in listed.groups:
            self.starts[self.rules[group.rule]] = self._trie(listed, group, keys)
            for index in group.members if group.is_owed else ():
                self._owed.add(self.rules[group.rule])
                keys[index].is_owed = True
                debt = self._add(Node(False, calls=[Call(self.rules[listed.members[index].rule], debt)]))
                self._tolls[debt] = keys[index].length
        self.debts[self.rules[listed.rule]] = debt

    def _start(self, rule: str) -> Node:
        return self.nodes[self.starts[self.rules[rule]]]

    def _trie(self, listed: FreeObject, group: Group, keys: list[Key]) -> int:
        self.stems[root := self._add(Node(False))] = Stem(0)
        children: dict[tuple[int, int], int] = {}
        for index in group.members:
            key, member = keys[index], listed.members[index]
            for text in map(str.encode, member.spellings):
                path = [root]
                for byte in text + listed.punctuation.key_end.encode():
                    if (path[-1], byte) not in children:
                        children[path[-1], byte] = child = self._add(Node(False))
                        self.stems[child] = Stem(len(path))
                        self.nodes[path[-1]].reads.append((byte, byte, child))
                    path.append(children[path[-1], byte])
                for number in path:
                    self.stems[number].keys |= 1 << index
                for number in path[: len(text) + 1]:
                    self.stems[number].spellings.append((key, text))
                self.stems[path[len(text)]].spelt = self.stems[path[-1]].ended = key
                self.nodes[path[len(text)]].calls.append(Call(self.rules[member.rule], self._exit))
        return root

    def _ways(self, number: int) -> Iterator[tuple[int, dict[int, int]]]:
        for bytes_, parts in super()._ways(number):
            yield bytes_ + self._tolls.get(number, 0), parts

    def _parts(self, call: Call) -> dict[int, int]:
        if call.rule in self._owed:
            return {call.target: 1}
        return super()._parts(call) | ({self.debts[call.rule]: 1} if call.rule in self.debts else {})
