"""The steering parser, for a grammar that would let a key come twice. A state that only that could end costs `NEVER`.

Each rule of an object ends by calling the next, so one frame lasts from brace to brace. That frame holds the used
keys, and a member returns to a copy of it that holds one more.
"""

from collections.abc import Iterable, Iterator

from maskloop.grammar.match.keys.network import Key, KeyedNetwork, Stem
from maskloop.grammar.steering.network import NEVER, Call
from maskloop.grammar.steering.parser import Frame, Item, Parser, State


class _ObjectFrame(Frame):
    __slots__ = ("debt", "detours", "used")

    def __init__(self, debt: int, used: int = 0) -> None:
        super().__init__()
        self.debt = debt
        """The bytes of the members that are still owed."""
        self.used = used
        """A bit for each key."""
        self.detours: dict[int, int] = {}
        """The costs of the object's own nodes, without its used keys."""

    def has(self, index: int) -> bool:
        return bool(self.used >> index & 1)

    def after(self, key: Key) -> "_ObjectFrame":
        frame = _ObjectFrame(self.debt - key.debt, self.used | 1 << key.index)
        frame.returns, frame.cost = self.returns, self.cost
        return frame


class KeyedParser(Parser):
    network: KeyedNetwork

    def state(self, items: Iterable[Item]) -> State:
        """A key that comes twice for one branch of a union is refused for all, since xgrammar would keep the branch."""
        items, stems = list(items), self.network.stems
        for number, _, frame in items:
            key = stems[number].ended if number in stems else None
            if key and any(owner.has(key.index) for _, owner in _owners(frame)):
                return self.nowhere
        return super().state(items)

    def cost(self, item: Item) -> int:
        number, _, frame = item
        if isinstance(frame, _ObjectFrame):
            own = self._detour(number, frame) if frame.used else self.network.nodes[number].cost
            return own + frame.debt + frame.cost
        if stem := self.network.stems.get(number):
            return min(
                _cheapest(stem, owner) + self.network.nodes[onward].cost + owner.debt + owner.cost
                for onward, owner in _owners(frame)
            )
        return super().cost(item)

    def risky_bytes(self, state: State) -> set[int]:
        """The next bytes that lead towards a used key: those between two members, and those that spell one."""
        stems, risky = self.network.stems, set()
        for byte, _, (target, _, frame) in state.reads:
            if isinstance(frame, _ObjectFrame):
                is_risky = bool(frame.used)
            else:
                is_risky = target in stems and any(stems[target].keys & owner.used for _, owner in _owners(frame))
            if is_risky:
                risky.add(byte)
        return risky

    def unused_keys(self, state: State) -> list[tuple[Key, bytes]]:
        """If a key is being written: each that it could be, in the schema's order, with the rest of its spelling."""
        found = [
            (key, text[stem.depth :])
            for number, _, frame in state.items
            if (stem := self.network.stems.get(number))
            for _, owner in _owners(frame)
            for key, text in stem.spellings
            if not owner.has(key.index)
        ]
        # The node of a key's closing quote reads nothing, so it is among the kernel's items alone.
        found += [
            (stem.spelt, b"")
            for number, _, _ in state.kernel
            if (stem := self.network.stems.get(number)) and stem.spelt and stem.ended
        ]
        return sorted(found, key=lambda pair: (pair[0].index, len(pair[1]), pair[0].name))

    def _call(self, call: Call, item: Item, frames: dict[int, Frame], new: set[Frame]) -> list[Item]:
        network, start = self.network, self.network.starts[call.rule]
        if (stem := network.stems.get(item[0])) and (key := stem.spelt):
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
        """Only the very next key needs care. The shortest ending after it has no key that could have been used."""
        if number not in frame.detours:
            node = self.network.nodes[number]
            frame.detours[number] = min(
                [
                    0 if node.final else NEVER,
                    *(1 + self._detour(target, frame) for _, _, target in node.reads),
                    *(self._detour(target, frame) for target in node.skips),
                    *(self._detour_through(call, frame) for call in node.calls),
                ]
            )
        return frame.detours[number]

    def _detour_through(self, call: Call, frame: _ObjectFrame) -> int:
        network, start = self.network, self.network.starts[call.rule]
        onward = network.nodes[call.target]
        if start in network.stems:
            return _cheapest(network.stems[start], frame) + onward.cost
        if onward.is_exit:
            return self._detour(start, frame)
        # A rule that costs nothing is whitespace. Any other is a member with an undeclared key.
        cost = network.rule_cost(call.rule)
        return cost + onward.cost if cost else self._detour(call.target, frame)


def _owners(frame: Frame) -> Iterator[tuple[int, _ObjectFrame]]:
    """For the frame of a trie: the objects that called it, each with the node where it goes on."""
    for number, _, owner in frame.returns:
        assert isinstance(owner, _ObjectFrame)
        yield number, owner


def _cheapest(stem: Stem, frame: _ObjectFrame) -> int:
    return next((cost for cost, index in stem.costs if not frame.has(index)), NEVER)
