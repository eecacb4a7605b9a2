"""The parser, extended to remember which keys each open object has used.

Each rule of an object ends by calling the next, so one frame lasts from brace to brace. That frame holds the used keys,
and a member returns to a copy of it that holds one more. A state that could end only by repeating a key costs `NEVER`,
which is how the recogniser knows to mask the tokens that lead there.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import xgrammar

from maskloop.grammar.match.keys.listing import FreeObject, Group, Listing, Punctuation
from maskloop.grammar.match.network import NEVER, Network, NetworkNode, RuleCall
from maskloop.grammar.match.parser import Frame, Item, Parser, ParserState


@dataclass(eq=False)
class ObjectKey:
    name: str
    index: int
    """The key's place in the schema's order, which is also its bit in a set of keys."""
    length: int
    """The length in bytes of its shortest spelling."""
    member: NetworkNode
    """The first node of the rule that follows the key."""
    punctuation: Punctuation
    is_owed: bool = False
    """The key is required, so the object can't end without it."""

    @property
    def debt(self) -> int:
        """The bytes that this key adds to its object's shortest ending, until the key is written."""
        return self.length + self.member.cost if self.is_owed else 0


@dataclass
class TrieNode:
    depth: int
    spellings: list[tuple[ObjectKey, bytes]] = field(default_factory=list)
    """The spellings that pass through this node, in the schema's order."""
    keys: int = 0
    """A bit for each key whose spelling, or whose end mark, passes through this node."""
    spelt: ObjectKey | None = None
    """The key that is fully spelt here, so that its value may follow."""
    ended: ObjectKey | None = None
    """The key that is now certain. A key without quotes is spelt before it is certain, since it may begin another."""

    @cached_property
    def costs(self) -> list[tuple[int, int]]:
        """For each spelling, cheapest first: the bytes that finish its member, less its debt, and its key's index."""
        return sorted((len(text) - self.depth + key.member.cost - key.debt, key.index) for key, text in self.spellings)


class KeyedNetwork(Network):
    """A network in which a trie of keys replaces each rule that chooses a key. By the grammar alone, an object's
    shortest ending repeats its cheapest required key, which is too short. So here a required key costs nothing where it
    is called, and the call of its object costs the sum of them all: its *debt*."""

    def __init__(
        self,
        grammar: xgrammar.Grammar,
        tokens: Sequence[bytes],
        listing: Listing,
        opaque: Sequence[tuple[str, int]] = (),
    ) -> None:
        self._listing = listing
        self.tries: dict[int, TrieNode] = {}
        """The nodes that belong to tries of keys, by their numbers."""
        self.debts: dict[int, int] = {}
        """For the rule of each object: a node whose cost is the object's debt. It starts a chain of required keys."""
        self._owed: set[int] = set()
        """The rules that choose a required key."""
        self._key_bytes: dict[int, int] = {}
        """For each node in such a chain: the length of its key."""
        super().__init__(grammar, tokens, opaque)

    def _measure(self) -> None:
        self._count = max(self.nodes) + 1
        self._exit = self._add(NetworkNode(True))
        self.counted_strings = {self.rules[name] for name in self._listing.counted_strings}
        self.any_string = self._add_any_string()
        for each in self._listing.objects:
            self._graft(each)
        super()._measure()

    def _add(self, node: NetworkNode) -> int:
        self.nodes[self._count] = node
        self._count += 1
        return self._count - 1

    def _add_any_string(self) -> int:
        """A node for the rest of a JSON string, which only finds its closing quote."""
        inside, quote, slash = self._add(NetworkNode(False)), ord('"'), ord("\\")
        escaped = self._add(NetworkNode(False, [(0, 255, inside)]))
        plain = [(0, quote - 1, inside), (quote + 1, slash - 1, inside), (slash + 1, 255, inside)]
        self.nodes[inside].reads = [*plain, (quote, quote, self._exit), (slash, slash, escaped)]
        return inside

    def _graft(self, listed: FreeObject) -> None:
        """Put a trie in place of each of the object's rules that choose a key, and build its chain of required keys."""
        keys = []
        for index, (name, spellings, rule) in enumerate(listed.members):
            length, member = min(len(text.encode()) for text in spellings), self.nodes[self.starts[self.rules[rule]]]
            keys.append(ObjectKey(name, index, length, member, listed.punctuation))
        debt = self._exit
        for group in listed.groups:
            self.starts[self.rules[group.rule]] = self._trie(listed, group, keys)
            for index in group.members if group.is_owed else ():
                self._owed.add(self.rules[group.rule])
                keys[index].is_owed = True
                debt = self._add(NetworkNode(False, calls=[RuleCall(self.rules[listed.members[index].rule], debt)]))
                self._key_bytes[debt] = keys[index].length
        self.debts[self.rules[listed.rule]] = debt

    def _trie(self, listed: FreeObject, group: Group, keys: list[ObjectKey]) -> int:
        self.tries[root := self._add(NetworkNode(False))] = TrieNode(0)
        children: dict[tuple[int, int], int] = {}
        for index in group.members:
            key, member = keys[index], listed.members[index]
            for text in map(str.encode, member.spellings):
                path = [root]
                for byte in text + listed.punctuation.key_end.encode():
                    if (path[-1], byte) not in children:
                        children[path[-1], byte] = child = self._add(NetworkNode(False))
                        self.tries[child] = TrieNode(len(path))
                        self.nodes[path[-1]].reads.append((byte, byte, child))
                    path.append(children[path[-1], byte])
                for number in path:
                    self.tries[number].keys |= 1 << index
                for number in path[: len(text) + 1]:
                    self.tries[number].spellings.append((key, text))
                self.tries[path[len(text)]].spelt = self.tries[path[-1]].ended = key
                self.nodes[path[len(text)]].calls.append(RuleCall(self.rules[member.rule], self._exit))
        return root

    def _ways(self, number: int) -> Iterator[tuple[int, dict[int, int]]]:
        for bytes_, parts in super()._ways(number):
            yield bytes_ + self._key_bytes.get(number, 0), parts

    def _parts(self, call: RuleCall) -> dict[int, int]:
        if call.rule in self._owed:
            return {call.target: 1}
        return super()._parts(call) | ({self.debts[call.rule]: 1} if call.rule in self.debts else {})


class _ObjectFrame(Frame):
    __slots__ = ("debt", "detours", "used")

    def __init__(self, debt: int, used: int = 0) -> None:
        super().__init__()
        self.debt = debt
        """The bytes of the required members that have yet to come."""
        self.used = used
        """A bit for each key that has come."""
        self.detours: dict[int, int] = {}
        """The cost of each of the object's own nodes, when its used keys are ruled out."""

    def has(self, index: int) -> bool:
        return bool(self.used >> index & 1)

    def after(self, key: ObjectKey) -> "_ObjectFrame":
        frame = _ObjectFrame(self.debt - key.debt, self.used | 1 << key.index)
        frame.returns, frame.cost = self.returns, self.cost
        return frame


class KeyedParser(Parser):
    network: KeyedNetwork

    def state(self, items: Iterable[Item]) -> ParserState:
        """A key that repeats in one branch of a union is refused in all, since xgrammar would keep that branch."""
        items, tries = list(items), self.network.tries
        for number, _, frame in items:
            key = tries[number].ended if number in tries else None
            if key and any(owner.has(key.index) for _, owner in _owners(frame)):
                return self.nowhere
        return super().state(items)

    def cost(self, item: Item) -> int:
        number, _, frame = item
        if isinstance(frame, _ObjectFrame):
            own = self._detour(number, frame) if frame.used else self.network.nodes[number].cost
            return own + frame.debt + frame.cost
        if trie := self.network.tries.get(number):
            return min(
                _cheapest(trie, owner) + self.network.nodes[onward].cost + owner.debt + owner.cost
                for onward, owner in _owners(frame)
            )
        return super().cost(item)

    def risky_bytes(self, state: ParserState) -> set[int]:
        """The next bytes that lead towards a used key: those between two members, and those that spell one."""
        tries, risky = self.network.tries, set()
        for byte, _, (target, _, frame) in state.reads:
            if isinstance(frame, _ObjectFrame):
                is_risky = bool(frame.used)
            else:
                is_risky = target in tries and any(tries[target].keys & owner.used for _, owner in _owners(frame))
            if is_risky:
                risky.add(byte)
        return risky

    def unused_keys(self, state: ParserState) -> list[tuple[ObjectKey, bytes]]:
        """If a key is being written: each that it could be, in the schema's order, with the rest of its spelling."""
        found = [
            (key, text[trie.depth :])
            for number, _, frame in state.items
            if (trie := self.network.tries.get(number))
            for _, owner in _owners(frame)
            for key, text in trie.spellings
            if not owner.has(key.index)
        ]
        # The node after a key's closing quote reads nothing, so it is in the kernel but not in `items`.
        found += [
            (trie.spelt, b"")
            for number, _, _ in state.kernel
            if (trie := self.network.tries.get(number)) and trie.spelt and trie.ended
        ]
        return sorted(found, key=lambda pair: (pair[0].index, len(pair[1]), pair[0].name))

    def _call(self, call: RuleCall, item: Item, frames: dict[int, Frame], new: set[Frame]) -> list[Item]:
        network, start = self.network, self.network.starts[call.rule]
        if (trie := network.tries.get(item[0])) and (key := trie.spelt):
            member = Frame()
            member.returns = [(to, 0, owner.after(key)) for to, owner in _owners(item[2]) if not owner.has(key.index)]
            member.cost = min(map(self.cost, member.returns), default=NEVER)
            return [(start, 0, member)] if member.returns else []
        if call.rule not in network.debts:
            return super()._call(call, item, frames, new)
        if call.rule not in frames:
            frames[call.rule] = _ObjectFrame(network.nodes[network.debts[call.rule]].cost)
            new.add(frames[call.rule])
        frames[call.rule].returns.append(onward := (call.target, 0, item[2]))
        return [(start, 0, frames[call.rule]), *([] if network.rule_cost(call.rule) else [onward])]

    def _detour(self, number: int, frame: _ObjectFrame) -> int:
        """A node's cost without the used keys. Only the next key matters: after it, only required keys need come."""
        if number not in frame.detours:
            node = self.network.nodes[number]
            costs = [1 + self._detour(target, frame) for _, _, target in node.reads]
            costs += [self._detour(target, frame) for target in node.skips]
            costs += [self._detour_through(call, frame) for call in node.calls]
            frame.detours[number] = min([0 if node.final else NEVER, *costs])
        return frame.detours[number]

    def _detour_through(self, call: RuleCall, frame: _ObjectFrame) -> int:
        network, start = self.network, self.network.starts[call.rule]
        onward = network.nodes[call.target]
        if start in network.tries:
            return _cheapest(network.tries[start], frame) + onward.cost
        if onward.is_exit:
            return self._detour(start, frame)
        # A rule that costs nothing is whitespace. Any other is a member with an undeclared key.
        cost = network.rule_cost(call.rule)
        return cost + onward.cost if cost else self._detour(call.target, frame)


def _owners(frame: Frame) -> Iterator[tuple[int, _ObjectFrame]]:
    """For the frame of a trie: the frames of the objects that called it, each with the node that it returns to."""
    for number, _, owner in frame.returns:
        assert isinstance(owner, _ObjectFrame)
        yield number, owner


def _cheapest(trie: TrieNode, frame: _ObjectFrame) -> int:
    return next((cost for cost, index in trie.costs if not frame.has(index)), NEVER)


class SkimmingParser(KeyedParser):
    """Skims strings of bounded length, since counting their characters would make a new state at every byte. xgrammar
    still enforces the length, and costs here tell only whether a state is a dead end. It skims only where the grammar
    can be in one place, since elsewhere the length might choose a union's branch."""

    def state(self, items: Iterable[Item]) -> ParserState:
        items, network = list(items), self.network
        if len(items) == 1:
            number, _, frame = items[0]
            node = network.nodes[number]
            if len(node.calls) == 1 and not (node.final or node.reads or node.skips):
                (call,) = node.calls
                if call.rule in network.counted_strings and network.nodes[call.target].is_exit:
                    items = [(network.any_string, 0, frame)]
        return super().state(items)
