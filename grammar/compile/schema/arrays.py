"""The rules for an array: an automaton over its items, whose state is the index and a count for each "contains"."""

import math
from collections.abc import Iterator
from itertools import product

from maskloop import limits
from maskloop.grammar.compile.rules import Run, literal
from maskloop.grammar.compile.schema.facts import Contains, Unique
from maskloop.grammar.compile.schema.layout import Layout
from maskloop.grammar.compile.schema.nodes import Claim, goal
from maskloop.grammar.compile.schema.shapes import Array
from maskloop.grammar.compile.schema.strings import Caveats

_Counts = tuple[int, ...]


class ArrayRules:
    def __init__(self, shape: Array, layout: Layout, caveats: Caveats) -> None:
        self._shape, self._layout, self._high = shape, layout, shape.high
        if not layout.extra_keys and shape.is_closed and shape.low <= shape.tail_start:
            self._high = shape.tail_start if shape.high is None else min(shape.high, shape.tail_start)
        self._last = max(shape.tail_start, shape.low, self._high or 0)
        """The index is counted only this far, since all later items are alike."""
        self._counted: list[Contains] = []
        for fact in shape.all(Contains):
            counts = math.prod((each.high or each.low) + 2 for each in [*self._counted, fact])
            if (self._last + 1) * counts <= limits.COUNTER_STATES and len(self._counted) < 3:
                self._counted.append(fact)
            elif fact.low or fact.high is not None:
                caveats.unmasked.append(fact.rule)
        if self._high is None or self._high > 1:
            caveats.unmasked += [fact.rule for fact in shape.all(Unique)]

    def run(self) -> Run:
        start = (0,) * len(self._counted)
        return *literal("["), *self._layout.gap, self._layout.rules.rule(*self._onward(0, start, ()))

    def _onward(self, index: int, counts: _Counts, comma: Run) -> Iterator[Run]:
        """The closing bracket if the array may end here, and the ways to go on."""
        if index >= self._shape.low and all(n >= fact.low for n, fact in zip(counts, self._counted, strict=True)):
            yield literal("]")
        if index != self._high:
            yield from ((*comma, *run) for run in self._items(index, counts))

    def _items(self, index: int, counts: _Counts) -> Iterator[Run]:
        """The item at `index`, and all that follows it."""
        layout, own = self._layout, self._shape.item(index)
        if not self._counted and index >= self._shape.tail_start and self._last > index + 1:
            item = layout.value(own), *layout.gap
            more = layout.rules.rule((*layout.separator(","), *item))
            most = None if self._high is None else self._high - index - 1
            yield *item, *layout.rules.repeat(more, max(self._shape.low - index - 1, 0), most), *literal("]")
            return
        for ways in product(*(self._ways(index, *pair) for pair in zip(counts, self._counted, strict=True))):
            value = layout.value(goal([*own, *(claim for _, claims in ways for claim in claims)]))
            yield value, *layout.gap, self._after(min(index + 1, self._last), tuple(count for count, _ in ways))

    def _ways(self, index: int, count: int, fact: Contains) -> Iterator[tuple[int, list[Claim]]]:
        """An item may count towards "contains" or not. Yields each new count, with what the item must then meet."""
        if index < fact.start or (fact.high is None and count >= fact.low):
            yield count, []
            return
        yield count, [] if fact.high is None else [fact.claim.negated(fact.rule)]
        if count != fact.high:
            yield count + 1, [fact.claim]

    def _after(self, index: int, counts: _Counts) -> int:
        layout = self._layout
        return layout.rules.later((self, index, counts), lambda: self._onward(index, counts, layout.separator(",")))
