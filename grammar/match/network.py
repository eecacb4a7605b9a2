"""A compiled grammar as xgrammar runs it: an automaton over bytes for each rule, whose edges may call other rules. It
is read from xgrammar's printed listing, since the serialised form repeats every automaton for each rule."""

import heapq
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import xgrammar

from maskloop.grammar.xgrammar_internals import printed_automata

NEVER = 1 << 256
"""The cost of an impossible ending. Nested repeats can multiply to any size, so larger costs are cut to this."""

_RULE = re.compile(r"Rule \d+: (\S+), FSM: .*, start=(\d+), end=\[([\d, ]*)\], edges=\[")
_BYTE = r"(\\x..|\\.|.)"
_EDGE = re.compile(
    rf"(?:\[{_BYTE}-{_BYTE}\]|'{_BYTE}'|(Rule|Repeat|Token|ExcludeToken)\(([^)]*)\)|(Eps))->(\d+)(?:, |$)|EOS->\d+"
)
_NUMBER = re.compile(r"-?\d+")
_ESCAPES = dict(zip("abfnrtv0e", b"\a\b\f\n\r\t\v\0\x1b", strict=True))


class RuleCall(NamedTuple):
    """An edge that matches a rule from `low` to `high` times, and then goes to `target`."""

    rule: int
    target: int
    low: int = 1
    high: int = 1


@dataclass
class NetworkNode:
    final: bool
    reads: list[tuple[int, int, int]] = field(default_factory=list)
    """The edges that read a byte, each as the first and last byte of a range, and a target."""
    tokens: list[tuple[frozenset[int], int]] = field(default_factory=list)
    skips: list[int] = field(default_factory=list)
    calls: list[RuleCall] = field(default_factory=list)
    """A call that repeats is always its node's only edge."""
    cost: int = NEVER
    """The fewest bytes from here to the end of its rule. A token that is named counts as one."""

    @cached_property
    def is_exit(self) -> bool:
        return self.final and not (self.reads or self.tokens or self.skips or self.calls)


class Network:
    """The nodes of all the rules, each with its cost. It never changes, so threads may share it."""

    def __init__(
        self, grammar: xgrammar.Grammar, tokens: Sequence[bytes], opaque: Sequence[tuple[str, int]] = ()
    ) -> None:
        """Each `opaque` rule is replaced by one node with the cost that is given. Those nodes count down from -1."""
        self.nodes: dict[int, NetworkNode] = {}
        self.starts: list[int] = []
        """The first node of each rule."""
        self.rules: dict[str, int] = {}
        finals = set[int]()
        for line in printed_automata(grammar).split("\n"):
            if rule := _RULE.fullmatch(line):
                self.rules[rule[1]] = len(self.starts)
                self.starts.append(int(rule[2]))
                finals = set(map(int, _NUMBER.findall(rule[3])))
            elif line[:1].isdigit():
                number, _, edges = line.partition(": [")
                self.nodes[int(number)] = _node(int(number) in finals, edges[:-1], tokens)
        self.root = self.starts[self.rules["root"]]  # xgrammar gives the root rule this name when it compiles.
        self._opaque = [(cost, ~index) for index, (_, cost) in enumerate(opaque)]
        for index, (name, _) in enumerate(opaque):
            self.starts[self.rules[name]], self.nodes[~index] = ~index, NetworkNode(False)
        self._measure()

    def rule_cost(self, rule: int) -> int:
        return self.nodes[self.starts[rule]].cost

    def cost(self, number: int, repeats: int) -> int:
        """The cost of a node whose call has already been made `repeats` times."""
        if not repeats:
            return self.nodes[number].cost
        (call,) = self.nodes[number].calls
        return max(call.low - repeats, 0) * self.rule_cost(call.rule) + self.nodes[call.target].cost

    def _measure(self) -> None:
        """Dijkstra's search, back from the ends. An edge that calls a rule waits for that rule's cost too."""
        waiting = defaultdict(list)
        for number in self.nodes:
            for bytes_, parts in self._ways(number):
                for part in parts:
                    waiting[part].append((number, bytes_, parts))
        known = sorted([(0, number) for number, node in self.nodes.items() if node.final] + self._opaque)
        while known:
            cost, number = heapq.heappop(known)
            if cost < self.nodes[number].cost:
                self.nodes[number].cost = cost
                for source, bytes_, parts in waiting[number]:
                    total = bytes_ + sum(times * self.nodes[part].cost for part, times in parts.items())
                    heapq.heappush(known, (total, source))

    def _ways(self, number: int) -> Iterator[tuple[int, dict[int, int]]]:
        """For each edge of a node: the bytes that it reads, and the nodes whose costs it adds, each so many times."""
        node = self.nodes[number]
        yield from ((1, {target: 1}) for target in {edge[2] for edge in node.reads} | {edge[1] for edge in node.tokens})
        yield from ((0, {target: 1}) for target in node.skips)
        yield from ((0, self._parts(call)) for call in node.calls)

    def _parts(self, call: RuleCall) -> dict[int, int]:
        start = self.starts[call.rule]
        return {call.target: 1} | {start: call.low + (start == call.target)}


def _node(final: bool, edges: str, tokens: Sequence[bytes]) -> NetworkNode:
    node, at = NetworkNode(final), 0
    while at < len(edges):
        if not (edge := _EDGE.match(edges, at)):
            raise ValueError(f"xgrammar lists an edge of an unknown kind: {edges[at : at + 40]!r}")
        at = edge.end()
        low, high, byte, kind, inside, skip, target = edge.groups()
        numbers = list(map(int, _NUMBER.findall(inside or "")))
        if low or byte:
            node.reads.append((_byte(low or byte), _byte(high or byte), int(target)))
        elif skip:
            node.skips.append(int(target))
        elif kind == "Rule":
            node.calls.append(RuleCall(numbers[0], int(target)))
        elif kind == "Repeat":
            node.calls.append(RuleCall(numbers[0], int(target), numbers[1], NEVER if numbers[2] < 0 else numbers[2]))
        elif kind:
            named = set(numbers) if kind == "Token" else set(range(len(tokens))).difference(numbers)
            if usable := frozenset(token for token in named if token < len(tokens) and tokens[token]):
                node.tokens.append((usable, int(target)))
    return node


def _byte(written: str) -> int:
    if written.startswith("\\x"):
        return int(written[2:], 16)
    return _ESCAPES.get(written[1:], ord(written[-1]))
