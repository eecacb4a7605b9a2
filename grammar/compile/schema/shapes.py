"""A case's facts, summed up for its kind of value."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from fractions import Fraction
from functools import cached_property
from typing import Any, TypeVar

from maskloop.grammar.compile.schema import facts
from maskloop.grammar.compile.schema.nodes import Claim, Goal, Kind, goal
from maskloop.types import Rule

F = TypeVar("F")


class Shape:
    """What one case allows. Null and the booleans use this class, and the other kinds have subclasses."""

    def __init__(self, case: facts.Case) -> None:
        self._facts: dict[type, list[Any]] = defaultdict(list)
        for fact in case:
            self._facts[type(fact)].append(fact)
        sizes = self.all(facts.Size)
        self.low = max((size.low for size in sizes), default=0)
        self.high = min((size.high for size in sizes if size.high is not None), default=None)

    def all(self, kind: type[F]) -> list[F]:
        return self._facts[kind]

    @cached_property
    def values(self) -> list[Any] | None:
        """Every value that the shape admits, if an "enum" or a "const" lists them."""
        lists = [fact.values for fact in self.all(facts.Among) if fact.holds]
        return [value for value in min(lists, key=len) if self.admits(value)] if lists else None

    @cached_property
    def required(self) -> dict[str, None]:
        """The required keys, in order. Only an object has any."""
        return {name: None for fact in self.all(facts.Required) for name in fact.names}

    @property
    def is_unintended(self) -> bool:
        """Whether no "type" names this kind of value, while the schema's keywords are about other kinds."""
        intents = self.all(facts.Intent)
        return any(intent.other_kinds for intent in intents) and not any(intent.this_kind for intent in intents)

    @property
    def is_closed(self) -> bool:
        """Whether the schema declares keys or items, and doesn't ask for others."""
        intents = self.all(facts.Intent)
        return any(i.declared is not None for i in intents) and not any(intent.wants_more for intent in intents)

    def size_rules(self, *, low: bool) -> list[Rule]:
        return [size.rule for size in self.all(facts.Size) if (size.low if low else size.high is not None)]

    def admits(self, value: Any) -> bool:
        """Whether the shape allows a scalar."""
        return all((value in fact.values) == fact.holds for fact in self.all(facts.Among))

    def is_empty(self) -> bool:
        """Whether the shape can be seen to admit nothing, without examining its `needs`."""
        return self.values == [] or (self.high is not None and self.low > self.high)

    def needs(self) -> Iterator[tuple[str | int, Goal]]:
        """Yields the keys or items that a value must have, each with its goal."""
        yield from ()


class Number(Shape):
    @cached_property
    def step(self) -> Fraction | None:
        steps = [fact.step for fact in self.all(facts.Multiple) if fact.holds]
        steps += [Fraction(1)] * bool(self.all(facts.Integer))
        numerators, denominators = [step.numerator for step in steps], [step.denominator for step in steps]
        return Fraction(math.lcm(*numerators), math.gcd(*denominators)) if steps else None

    def bound(self, *, lower: bool) -> facts.Bound | None:
        bounds = (bound for bound in self.all(facts.Bound) if bound.lower == lower)
        return max(bounds, key=lambda bound: (bound.value if lower else -bound.value, bound.exclusive), default=None)

    def signature(self) -> Hashable:
        """A key that is equal for shapes that allow the same numbers."""
        return (
            bool(self.all(facts.Integer)),
            frozenset((bound.value, bound.lower, bound.exclusive) for bound in self.all(facts.Bound)),
            frozenset((fact.step, fact.holds) for fact in self.all(facts.Multiple)),
            frozenset(value for fact in self.all(facts.Among) for value in fact.values),
        )

    def admits(self, value: float) -> bool:
        within = (
            (value > bound.value) == bound.lower if value != bound.value else not bound.exclusive
            for bound in self.all(facts.Bound)
        )
        multiples = ((Fraction(str(value)) % fact.step == 0) == fact.holds for fact in self.all(facts.Multiple))
        whole = not self.all(facts.Integer) or value == int(value)
        return super().admits(value) and whole and all(within) and all(multiples)

    def is_empty(self) -> bool:
        step, low, high = self.step, self.bound(lower=True), self.bound(lower=False)
        if step and any(step % fact.step == 0 for fact in self.all(facts.Multiple) if not fact.holds):
            return True
        if not (low and high) or self.values is not None:
            return super().is_empty()
        if step and max(abs(low.value), abs(high.value)) < 2**53:
            first, last = Fraction(str(low.value)) / step, Fraction(str(high.value)) / step
            first_whole = math.floor(first) + 1 if low.exclusive else math.ceil(first)
            return first_whole > (math.ceil(last) - 1 if high.exclusive else math.floor(last))
        return low.value > high.value or (low.value == high.value and (low.exclusive or high.exclusive))


class String(Shape):
    def admits(self, value: str) -> bool:
        fits = self.low <= len(value) and (self.high is None or len(value) <= self.high) and super().admits(value)
        return fits and all(fact.pattern.matches(value) == fact.holds for fact in self.all(facts.Matches))

    def is_empty(self) -> bool:
        matched = {fact.pattern for fact in self.all(facts.Matches) if fact.holds}
        return super().is_empty() or any(fact.pattern in matched for fact in self.all(facts.Matches) if not fact.holds)


class Array(Shape):
    @cached_property
    def tail_start(self) -> int:
        """From this index on, all items are alike."""
        starts = [fact.start for fact in self.all(facts.ItemsFrom)] + [fact.start for fact in self.all(facts.Contains)]
        return max([*starts, *(index + 1 for index in self._placed)], default=0)

    @cached_property
    def _placed(self) -> dict[int, list[Claim]]:
        placed = defaultdict(list)
        for fact in self.all(facts.ItemAt):
            placed[fact.index].append(fact.claim)
        return placed

    def item(self, index: int) -> Goal:
        return goal([*self._placed.get(index, ()), *(f.claim for f in self.all(facts.ItemsFrom) if f.start <= index)])

    def is_empty(self) -> bool:
        return super().is_empty() or any(f.high is not None and f.low > f.high for f in self.all(facts.Contains))

    def needs(self) -> Iterator[tuple[int, Goal]]:
        yield from ((index, self.item(index)) for index in range(min(self.low, self.tail_start + 1)))
        for fact in self.all(facts.Contains):
            if fact.low:
                everywhere = (items.claim for items in self.all(facts.ItemsFrom) if items.start <= fact.start)
                yield fact.start, goal([*everywhere, fact.claim])


class Object(Shape):
    @cached_property
    def intended(self) -> dict[str, None]:
        """The keys that the schema declares or requires, in its order, rather than those that it only rules on."""
        intents = self.all(facts.Intent)
        declared = {name: None for intent in intents for name in intent.declared or ()}
        return declared | {name: None for intent in intents for name in intent.named}

    @cached_property
    def known(self) -> dict[str, None]:
        """Every key that some fact names."""
        ruled = {name: None for fact in self.all(facts.Members) for name in fact.claims}
        excepted = {name: None for fact in self.all(facts.KeyRule) for name in sorted(fact.but_names)}
        return self.intended | self.required | ruled | excepted

    def declaration(self, name: str) -> Goal:
        """The key's declared schema, if it has only one. Masks keep to it even where its branch's rule is unmasked."""
        nodes = {i.declared[name] for i in self.all(facts.Intent) if i.declared and name in i.declared}
        return goal(map(Claim, nodes)) if len(nodes) == 1 else ()

    def member(self, name: str) -> Goal:
        own = (fact.claims[name] for fact in self.all(facts.Members) if name in fact.claims)
        return goal([*own, *(fact.claim for fact in self.all(facts.KeyRule) if fact.each and fact.covers(name))])

    def is_empty(self) -> bool:
        return super().is_empty() or (self.high is not None and len(self.required) > self.high)

    def needs(self) -> Iterator[tuple[str, Goal]]:
        return ((name, self.member(name)) for name in self.required)


def shape(kind: Kind, case: facts.Case) -> Shape:
    return {"number": Number, "string": String, "array": Array, "object": Object}.get(kind, Shape)(case)
