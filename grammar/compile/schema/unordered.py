"""The rules for an object whose keys have no fixed order. They only count keys, and the matcher stops repeats.

Optional keys come anywhere. Required keys keep their order, except under the laxest settings. Keys that move the
count alike share one trie, which every state calls, so the rules grow in step with the keys.

The matcher relies on two things. Each rule between the braces ends by calling the next. And the shortest way to
end, after any member, takes no optional key that could have been used.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from maskloop.grammar.compile.rules import Finished, Run
from maskloop.grammar.compile.schema.facts import Keys
from maskloop.grammar.compile.schema.layout import Layout
from maskloop.grammar.compile.schema.nodes import goal
from maskloop.grammar.compile.schema.objects import Demands, Key
from maskloop.grammar.match.keys.listing import FreeObject, Group, Member

_MOST_MOVES = 20_000
"""Where "minProperties" needs several optional keys, the rules name those that have come. This bounds their size."""


class _State(NamedTuple):
    required: int
    """How many required keys have come."""
    optional: int
    """How many other keys have come, as far as that matters."""
    wanted: frozenset[Keys]
    """The facts of the form "at least one key" that no key has met yet."""
    seen: frozenset[int] = frozenset()
    """The optional keys that have come, while there are too few."""


class UnorderedRules:
    def __init__(self, known: list[Key], others: list[Key], demands: Demands, layout: Layout) -> None:
        self._known, self._others, self._demands, self._layout = known, others, demands, layout
        self._required = required = demands.required
        self._optional = sorted(set(range(len(known))).difference(required))
        self._any_order = layout.extra_keys and layout.flexible
        self._fewest = max(demands.low - len(required), 0)
        self._most = None if demands.high is None else demands.high - len(required)
        self._wanted = frozenset(
            fact
            for fact in demands.wanted
            if not (_asks_only_for_a_key(fact) and any(fact in known[i].covered_by for i in required))
        )
        alike = defaultdict(list)
        for index in self._optional:
            alike[known[index].covered_by & self._wanted].append(index)
        self._alike = {meets: frozenset(indexes) for meets, indexes in alike.items()}
        self._all_required = frozenset(required)
        self._groups: dict[frozenset[int], int] = {}

    @property
    def applies(self) -> bool:
        """Whether there is more than one order, and counting keys is enough to avoid dead ends."""
        has_orders = len(self._known) + bool(self._others) > 1 if self._optional else False
        has_orders |= self._any_order and len(self._required) > 1
        if not has_orders or not self._demands.is_possible or not all(map(_asks_only_for_a_key, self._wanted)):
            return False
        moves = 0
        for count in range(min(self._fewest, len(self._optional) + 1) if self._fewest > 1 else 0):
            states = math.comb(len(self._optional), count) * (self._fewest - count if self._others else 1)
            moves += states * len(self._optional) * (len(self._required) + 1)
            if moves > _MOST_MOVES:
                return False
        return True

    def rule(self) -> int:
        layout, start = self._layout, _State(0, 0, self._wanted)
        inside = layout.rules.rule(*self._ends(start), (*layout.key_start, self._next(start)))
        self._rule = layout.rules.later(self, lambda: [(*layout.braces[0], *layout.gap, inside)])
        self._members = [self._member(key) for key in self._known]
        layout.rules.needs(self._rule, (self._members[index] for index in self._required))
        return self._rule

    def listed(self, finished: Finished) -> FreeObject | None:
        """None if no answer can hold the object."""
        if self._rule not in finished.used:
            return None
        groups = {indexes: rule for indexes, rule in self._groups.items() if rule in finished.used}
        kept = sorted({index for indexes in groups for index in indexes if self._members[index] in finished.used})
        places = {index: place for place, index in enumerate(kept)}
        names = [str(self._known[index].spelling) for index in kept]
        members = [
            Member(name, self._layout.key_spellings(name), finished.name(self._members[index]))
            for name, index in zip(names, kept, strict=True)
        ]
        owed = self._all_required if self._any_order else None
        listed = [
            Group(finished.name(rule), sorted(places[at] for at in indexes if at in places), indexes == owed)
            for indexes, rule in groups.items()
        ]
        return FreeObject(finished.name(self._rule), members, listed, self._layout.punctuation)

    def _ends(self, state: _State) -> Iterator[Run]:
        if state.required == len(self._required) and state.optional >= self._fewest and not state.wanted:
            yield self._layout.braces[1]

    def _after(self, state: _State) -> int:
        def body() -> list[Run]:
            return [*self._ends(state), (*self._layout.separator(","), *self._layout.key_start, self._next(state))]

        return self._layout.rules.later((self, "after", state), body)

    def _next(self, state: _State) -> int:
        """What follows a key's opening quote."""

        def body() -> Iterator[Run]:
            return ((member, self._after(onward)) for member, onward in self._moves(state))

        return self._layout.rules.later((self, "next", state), body)

    def _moves(self, state: _State) -> Iterator[tuple[int, _State]]:
        """Each rule for a member that may come, and the state after it."""
        if state.required < len(self._required):
            group = self._required_group(state.required)
            yield group, state._replace(required=state.required + 1)
        if state.optional == self._most or (state.required < self._demands.leading and not self._any_order):
            return
        if self._fewest > max(state.optional, 1):
            for index in self._optional:
                if index not in state.seen:
                    yield self._group(frozenset([index])), self._counted(state, self._known[index].covered_by, index)
        else:
            yield from ((self._group(indexes), self._counted(state, meets)) for meets, indexes in self._alike.items())
        for key in self._others if self._any_order or state.required == len(self._required) else ():
            yield self._layout.rules.rule((*key.spelling, self._member(key))), self._counted(state, key.covered_by)

    def _counted(self, state: _State, meets: frozenset[Keys], *seen: int) -> _State:
        count = min(state.optional + 1, self._fewest) if self._most is None else state.optional + 1
        return _State(
            state.required, count, state.wanted - meets, state.seen.union(seen) if count < self._fewest else frozenset()
        )

    def _required_group(self, count: int) -> int:
        return self._group(self._all_required if self._any_order else frozenset([self._required[count]]))

    def _group(self, indexes: frozenset[int]) -> int:
        if indexes not in self._groups:
            self._groups[indexes] = self._layout.rules.words(
                [
                    (text, (self._members[index],))
                    for index in sorted(indexes)
                    for text in self._layout.key_spellings(str(self._known[index].spelling))
                ]
            )
        return self._groups[indexes]

    def _member(self, key: Key) -> int:
        """What follows the key's closing quote."""
        return self._layout.rules.rule(self._layout.member(self._layout.value(key.goal)))


def _asks_only_for_a_key(fact: Keys) -> bool:
    """Otherwise it asks for a value too, and every key that could have had such a value may be used up."""
    return all(not claim.holds and claim.node.get("type") == [] for claim in goal([fact.claim]))
