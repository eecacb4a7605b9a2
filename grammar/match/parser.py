"""Follows a text through a network, and knows at each byte how few more bytes could end it: the state's *cost*.

xgrammar's own matcher can't say that, and closing, repair and key order all need it. This is Earley's parser, with each
state made only once. A state is the set of places where the grammar could be, each with the frame that says where its
rule returns to. A rule that ends by calling another passes its own frame on, so a loop comes back to the same state,
and most bytes cost one lookup.
"""

from collections.abc import Iterable
from functools import cached_property

from maskloop.grammar.match.network import NEVER, Network, RuleCall

_PLAINEST = dict.fromkeys([*b"a0", *range(ord("a"), ord("z") + 1), *range(ord(" "), 256), *range(ord(" "))])
_RANKS = {byte: rank for rank, byte in enumerate(_PLAINEST)}
"""Where several bytes would do, the parser prefers letters and digits, so that made-up text looks plain."""
LIST_SOURCE_BYTES = 8192
"""`is_list` isn't asked of a longer source, since each of its bytes may cost a few states."""

_STATES_A_BYTE = 4


class Frame:
    __slots__ = ("cost", "returns")

    def __init__(self, cost: int = NEVER) -> None:
        self.returns: list[Item] = []
        self.cost = cost
        """The fewest bytes that end the text, once this rule has ended."""


Item = tuple[int, int, Frame]
"""A node's number, how many times its call has repeated, and the frame that its rule returns to."""


class Parser:
    """Makes and remembers the states of one answer. Only one thread may use it."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.states: dict[frozenset[Item], ParserState] = {}
        self.nowhere = self.state(())
        self.start = self.state([(network.root, 0, Frame(0))])

    def state(self, items: Iterable[Item]) -> "ParserState":
        """The state of these items. Rules that can only end are ended first, so that equal places give one state."""
        kernel: set[Item] = set()
        for item in items:
            ends = self.network.nodes[item[0]].is_exit and item[2].returns
            kernel.update(ends or [item])
        key = frozenset(kernel)
        if key not in self.states:
            self.states[key] = ParserState(self, key)
        return self.states[key]

    def forget(self) -> None:
        """Free the states that nobody else holds. Those that are held still work."""
        for state in self.states.values():
            state.moves.clear()
        self.states = {state.kernel: state for state in (self.nowhere, self.start)}

    def cost(self, item: Item) -> int:
        return self.network.cost(item[0], item[1]) + item[2].cost

    def expand(self, kernel: frozenset[Item]) -> list[Item]:
        """The items that the kernel reaches without reading, and that can read a byte or a token."""
        nodes, frames = self.network.nodes, dict[int, Frame]()
        new: set[Frame] = set()
        seen, pending = set(kernel), list(kernel)
        while pending:
            number, repeats, frame = item = pending.pop()
            node = nodes[number]
            reached = [(target, 0, frame) for target in node.skips]
            if node.final and not repeats and frame not in new:  # `_call` steps over a rule that matches nothing.
                reached += frame.returns
            for call in node.calls:
                reached += self._call(call, item, frames, new)
            fresh = set(reached) - seen
            pending += fresh
            seen |= fresh
        self._measure(list(frames.values()))
        return [item for item in seen if nodes[item[0]].reads or nodes[item[0]].tokens]

    def _call(self, call: RuleCall, item: Item, frames: dict[int, Frame], new: set[Frame]) -> list[Item]:
        number, repeats, frame = item
        start, onward = self.network.starts[call.rule], (call.target, 0, frame)
        reached = [onward] if repeats >= call.low or not self.network.rule_cost(call.rule) else []
        if repeats >= call.high:
            return reached
        if call.high == 1 and self.network.nodes[call.target].is_exit:
            return [*reached, (start, 0, frame)]
        if call.rule not in frames:
            frames[call.rule] = Frame()
            new.add(frames[call.rule])
        count = repeats + 1 if call.high < NEVER else min(repeats + 1, max(call.low, 1))
        frames[call.rule].returns.append(onward if call.high == 1 else (number, count, frame))
        return [*reached, (start, 0, frames[call.rule])]

    def _measure(self, frames: list[Frame]) -> None:
        """Set the frames' costs. With left recursion frames return to one another, so repeat until none changes."""
        changed = True
        while changed:
            changed = False
            for frame in frames:
                if (cost := min(map(self.cost, frame.returns))) < frame.cost:
                    frame.cost, changed = cost, True


class ParserState:
    def __init__(self, parser: Parser, kernel: frozenset[Item]) -> None:
        self._parser = parser
        self.kernel = kernel
        self.moves: dict[int, ParserState] = {}
        self.cost = min([NEVER, *map(parser.cost, kernel)])

    def after(self, byte: int) -> "ParserState":
        if byte not in self.moves:
            self.moves[byte] = self._parser.state(item for low, high, item in self.reads if low <= byte <= high)
        return self.moves[byte]

    def after_text(self, text: bytes | bytearray) -> "ParserState":
        state = self
        for byte in text:
            state = state.after(byte)
        return state

    def after_token(self, token: int, text: bytes) -> "ParserState":
        """The state after a token, which a grammar may name by its id as well as spell by its text."""
        spelt = self.after_text(text)
        named = [item for tokens, item in self.named if token in tokens]
        return self._parser.state([*spelt.kernel, *named]) if named else spelt

    @cached_property
    def next_bytes(self) -> list[int]:
        """The bytes that may come next and still lead to an end, the plainest first."""
        live = (range(low, high + 1) for low, high, item in self.reads if self._parser.cost(item) < NEVER)
        return sorted({byte for span in live for byte in span}, key=_RANKS.__getitem__)

    @cached_property
    def cheapest(self) -> int | None:
        """The plainest byte that begins a shortest ending. None if only a named token does."""
        best = {(low, high) for low, high, item in self.reads if self._parser.cost(item) + 1 == self.cost}
        if len(best) == 1 and (span := next(iter(best)))[0] == span[1]:
            return span[0]
        return next((byte for byte in _PLAINEST for low, high in best if low <= byte <= high), None)

    @cached_property
    def named(self) -> list[tuple[frozenset[int], Item]]:
        nodes = self._parser.network.nodes
        return [(ids, (target, 0, frame)) for number, _, frame in self.items for ids, target in nodes[number].tokens]

    @cached_property
    def reads(self) -> list[tuple[int, int, Item]]:
        nodes = self._parser.network.nodes
        return [(low, high, (to, 0, frame)) for number, _, frame in self.items for low, high, to in nodes[number].reads]

    @cached_property
    def items(self) -> list[Item]:
        return self._parser.expand(self.kernel)


def is_list(start: ParserState, source_bytes: int) -> bool:
    """Whether a grammar only lists its answers, as `yes|no` does: their trie is then about as small as its source."""
    pending, left = [start], _STATES_A_BYTE * source_bytes
    for state in pending:  # Breadth first, since each byte of a long text costs more in an ambiguous grammar.
        left -= len(state.next_bytes)
        if left < 0 or state.named:
            return False
        pending += map(state.after, state.next_bytes)
    return True
