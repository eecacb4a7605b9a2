"""A parser that skims strings whose length is counted. Counting would make a new state at every byte."""

from collections.abc import Iterable

from maskloop.grammar.match.keys.parser import KeyedParser
from maskloop.grammar.steering.parser import Item, State


class SkimmingParser(KeyedParser):
    """It leaves such a string's length to xgrammar, so its costs tell only whether a state is a dead end.

    It skims only where the grammar can be in one place, since otherwise the length might choose a union's branch.
    """

    def state(self, items: Iterable[Item]) -> State:
        items, network = list(items), self.network
        if len(items) == 1:
            number, _, frame = items[0]
            node = network.nodes[number]
            if len(node.calls) == 1 and not (node.final or node.reads or node.skips):
                (call,) = node.calls
                if call.rule in network.counted_strings and network.nodes[call.target].is_exit:
                    items = [(network.any_string, 0, frame)]
        return super().state(items)
