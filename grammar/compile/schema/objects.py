"""The rules for an object with a fixed order: known keys in the schema's order, then any others. See `unordered`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from maskloop import limits
from maskloop.grammar.compile.rules import Run, literal
from maskloop.grammar.compile.schema.facts import Intent, Keys
from maskloop.grammar.compile.schema.layout import Layout
from maskloop.grammar.compile.schema.nodes import Goal, goal
from maskloop.grammar.compile.schema.shapes import Object
from maskloop.grammar.compile.schema.strings import Notes

_MOST_WANTED = 4


@dataclass(frozen=True)
class Key:
    """A known key, or a set of other keys that the schema treats alike."""

    spelling: str | Run
    """The known key itself, or the symbols that follow the opening quote."""
    goal: Goal
    covered_by: frozenset[Keys]


class _State(NamedTuple):
    index: int  # type: ignore[assignment]
    """Of the first known key that may still come."""
    count: int  # type: ignore[assignment]
    wanted: tuple[Keys, ...]
    """The facts of the form "at least one key" that no key has met yet."""


class Demands:
    """What masks hold an object's keys to, as a whole. What they can't is added to the notes."""

    def __init__(self, shape: Object, known: list[Key], others: list[Key], notes: Notes) -> None:
        self.required = [index for index, key in enumerate(known) if key.spelling in shape.required]
        self.is_possible = len(self.required) == len(shape.required)
        leading = {name for intent in shape.all(Intent) for name in intent.leading}
        self.leading = sum(known[index].spelling in leading for index in self.required)
        """How many required keys come before any optional one."""

        wanted = [fact for fact in shape.all(Keys) if not fact.each]
        self.wanted = tuple(wanted[:_MOST_WANTED])
        notes.unmasked += [fact.rule for fact in wanted[_MOST_WANTED:]]

        self.low = shape.low if shape.low > len(shape.required) else 0
        self.high = shape.high if others or len(known) > (shape.high or 0) else None
        room = limits.COUNTER_STATES // (len(known) + 1) >> len(self.wanted)
        if self.high is not None and self.high > room:
            notes.unmasked += shape.size_rules(low=False)
            self.high = None
        # Masks can't stop one of the other keys from coming twice, and a reader then counts it once.
        if self.low > room or (others and self.low > len(shape.required) + 1):
            notes.unmasked += shape.size_rules(low=True)
            self.low = self.low if self.low <= room else 0
        if others and len(self.wanted) > 0:
            notes.unmasked += [fact.rule for fact in self.wanted if goal([fact.claim])]


class ObjectRules:
    def __init__(self, known: list[Key], others: list[Key], demands: Demands, layout: Layout) -> None:
        self._known, self._others, self._layout = known, others, layout
        self._required, self._needed = demands.required, set(demands.required)
        self._is_possible, self._wanted = demands.is_possible, demands.wanted
        self._low, self._high = demands.low, demands.high
        self._block = max(8, math.isqrt(len(known)))

    def run(self) -> Run:
        start, rules = _State(0, 0, self._wanted), self._layout.rules
        ways = [*self._ends(start), (*self._layout.key_start, self._next(start))] if self._is_possible else []
        return *self._layout.braces[0], *self._layout.gap, rules.rule(*ways)

    def _ends(self, state: _State) -> Iterator[Run]:
        if state.count >= self._low and not state.wanted and not (self._required and self._required[-1] >= state.index):
            yield self._layout.braces[1]

    def _after(self, state: _State) -> int:
        def body() -> list[Run]:
            return [*self._ends(state), (*self._layout.separator(","), *self._layout.key_start, self._next(state))]

        return self._layout.rules.later((self, "after", state), body)

    def _next(self, state: _State) -> int:
        """What follows a key's opening quote. Only the laxest settings let a model put off the known keys."""
        if self._layout.extra_keys and self._layout.flexible and self._others and state.index < len(self._known):
            return self._layout.rules.rule((self._keys(state),), *self._other_keys(state))
        return self._keys(state)

    def _other_keys(self, state: _State) -> Iterator[Run]:
        for key in self._others if state.count != self._high else ():
            yield from ((*key.spelling, *run) for run in self._values(key, state, state.index))

    def _keys(self, state: _State) -> int:
        """The known keys that may come next, and the others if all of those may be left out.

        A mask costs time for each key that could come next. So whole blocks of optional keys are one trie each.
        """

        def body() -> Iterator[Run]:
            if state.count == self._high:
                return
            if state.index == len(self._known):
                yield from self._other_keys(state)
                return
            stop = state.index + (1 if state.index % self._block else self._block)
            entries = []
            for index, key in enumerate(self._known[state.index : stop], state.index):
                runs = list(self._values(key, state, index + 1))
                entries += [(text, run) for text in self._layout.key_spellings(str(key.spelling)) for run in runs]
                if index in self._needed:
                    break
            else:
                yield (self._keys(state._replace(index=min(stop, len(self._known)))),)
            if len(entries) > 1:
                yield (self._layout.rules.words(entries),)
            else:
                yield from ((*literal(text), *run) for text, run in entries)

        return self._layout.rules.later((self, "keys", state), body)

    def _values(self, key: Key, state: _State, index: int) -> Iterator[Run]:
        """What follows the key's closing quote."""
        layout = self._layout
        count = state.count + 1 if self._high is not None else min(state.count + 1, self._low)
        covering = [fact for fact in state.wanted if fact in key.covered_by]
        for meets in product(*([True, False] if goal([fact.claim]) else [True] for fact in covering)):
            met = [fact for fact, does in zip(covering, meets, strict=True) if does]
            value = layout.value(goal([*key.goal, *(fact.claim for fact in met)]) if met else key.goal)
            after = self._after(_State(index, count, tuple(fact for fact in state.wanted if fact not in met)))
            yield *layout.member(value), after
