"""The rules for an object. `KeySpace` finds its keys, and `OrderedRules` or `UnorderedRules` writes them. All keys keep
the schema's order where a negated rule needs some key with a certain value, and where `minProperties` needs several of
over a hundred optional keys."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from maskloop import limits
from maskloop.grammar.compile.regular import automaton
from maskloop.grammar.compile.regular.pattern import Pattern
from maskloop.grammar.compile.rules import FinishedRules, Run, literal
from maskloop.grammar.compile.schema.cases import Cases
from maskloop.grammar.compile.schema.facts import Intent, KeyNames, KeyRule, QuotedNumber, Unmasked
from maskloop.grammar.compile.schema.layout import Layout
from maskloop.grammar.compile.schema.nodes import Goal, goal
from maskloop.grammar.compile.schema.shapes import Object, String
from maskloop.grammar.compile.schema.strings import Caveats, Strings
from maskloop.grammar.match.keys.listing import FreeObject, Group, Member

_MOST_WANTED = 4
"""Masks follow this many facts of the form "at least one key". Each doubles the states."""
_MOST_MOVES = 20_000
"""The limit on one object's rules where "minProperties" needs several optional keys, and states must list them."""


@dataclass(frozen=True)
class SchemaKey:
    """A known key, or a set of other keys that the schema treats alike."""

    spelling: str | Run
    """The known key itself, or the symbols that follow the opening quote."""
    goal: Goal
    covered_by: frozenset[KeyRule]


class _OrderedState(NamedTuple):
    index: int  # type: ignore[assignment]
    """The index of the first known key that may still come."""
    count: int  # type: ignore[assignment]
    wanted: tuple[KeyRule, ...]
    """The facts of the form "at least one key" that no key has met yet."""


class ObjectKeys:
    """An object's keys, and what masks require of them as a whole. What they can't enforce is added to `caveats`."""

    def __init__(self, shape: Object, known: list[SchemaKey], others: list[SchemaKey], caveats: Caveats) -> None:
        self.known, self.others = known, others
        self.required = [index for index, key in enumerate(known) if key.spelling in shape.required]
        self.is_possible = len(self.required) == len(shape.required)
        leading = {name for intent in shape.all(Intent) for name in intent.leading}
        self.leading = sum(known[index].spelling in leading for index in self.required)
        """How many required keys come before any optional one."""

        wanted = [fact for fact in shape.all(KeyRule) if not fact.each]
        self.wanted = tuple(wanted[:_MOST_WANTED])
        caveats.unmasked += [fact.rule for fact in wanted[_MOST_WANTED:]]

        self.low = shape.low if shape.low > len(shape.required) else 0
        self.high = shape.high if others or len(known) > (shape.high or 0) else None
        room = limits.COUNTER_STATES // (len(known) + 1) >> len(self.wanted)
        if self.high is not None and self.high > room:
            caveats.unmasked += shape.size_rules(low=False)
            self.high = None
        # Masks can't stop one of the other keys from coming twice, and a reader then counts it once.
        if self.low > room or (others and self.low > len(shape.required) + 1):
            caveats.unmasked += shape.size_rules(low=True)
            self.low = self.low if self.low <= room else 0
        if others and len(self.wanted) > 0:
            caveats.unmasked += [fact.rule for fact in self.wanted if goal([fact.claim])]


class OrderedRules:
    """Writes an object with a fixed order: the known keys in the schema's order, then any others."""

    def __init__(self, keys: ObjectKeys, layout: Layout) -> None:
        self._known, self._others, self._layout = keys.known, keys.others, layout
        self._demands, self._needed = keys, set(keys.required)
        self._block = max(8, math.isqrt(len(keys.known)))

    def run(self) -> Run:
        start, layout = _OrderedState(0, 0, self._demands.wanted), self._layout
        ways = self._onward(start, ()) if self._demands.is_possible else []
        return *layout.braces[0], *layout.gap, layout.rules.rule(*ways)

    def _onward(self, state: _OrderedState, comma: Run) -> list[Run]:
        """The closing brace if the object may end here, and the next member."""
        owes_a_key = state.wanted or any(index >= state.index for index in self._demands.required[-1:])
        ends = [] if owes_a_key or state.count < self._demands.low else [self._layout.braces[1]]
        return [*ends, (*comma, *self._layout.key_start, self._next(state))]

    def _after(self, state: _OrderedState) -> int:
        return self._layout.rules.later((self, state), lambda: self._onward(state, self._layout.separator(",")))

    def _next(self, state: _OrderedState) -> int:
        """The rule after a key's opening quote. Only extra keys with flexible whitespace may precede a known key."""
        if self._layout.extra_keys and self._layout.flexible and self._others and state.index < len(self._known):
            return self._layout.rules.rule((self._keys(state),), *self._other_keys(state))
        return self._keys(state)

    def _other_keys(self, state: _OrderedState) -> Iterator[Run]:
        for key in self._others if state.count != self._demands.high else ():
            yield from ((*key.spelling, *run) for run in self._values(key, state, state.index))

    def _keys(self, state: _OrderedState) -> int:
        return self._layout.rules.later((self, "keys", state), lambda: self._key_runs(state))

    def _key_runs(self, state: _OrderedState) -> Iterator[Run]:
        """The known keys that may come next, and the others if all of those may be left out. A mask costs time for each
        key that could come next, so a whole block of optional keys is one trie."""
        if state.count == self._demands.high:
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

    def _values(self, key: SchemaKey, state: _OrderedState, index: int) -> Iterator[Run]:
        """What follows the key's closing quote."""
        layout = self._layout
        count = state.count + 1 if self._demands.high is not None else min(state.count + 1, self._demands.low)
        covering = [fact for fact in state.wanted if fact in key.covered_by]
        for meets in product(*([True, False] if goal([fact.claim]) else [True] for fact in covering)):
            met = [fact for fact, does in zip(covering, meets, strict=True) if does]
            value = layout.value(goal([*key.goal, *(fact.claim for fact in met)]) if met else key.goal)
            after = self._after(_OrderedState(index, count, tuple(fact for fact in state.wanted if fact not in met)))
            yield *layout.member(value), after


class KeySpace:
    def __init__(self, shape: Object, layout: Layout, cases: Cases, strings: Strings, caveats: Caveats) -> None:
        self._shape, self._cases, self._strings, self._caveats = shape, cases, strings, caveats
        self._facts = shape.all(KeyRule)
        patterns = (p for fact in self._facts for p in ([fact.pattern] if fact.pattern else fact.but_patterns))
        self._patterns = list(dict.fromkeys(patterns))
        has_enough = bool(self._patterns) or shape.low <= len(shape.intended)
        self._closed = not layout.extra_keys and shape.is_closed and has_enough
        if self._closed and not self._patterns:
            can_have = set(shape.intended | shape.required).issuperset
            unmasked = shape.all(Unmasked)
            caveats.unmasked = [f.rule for f in unmasked if f.rivals is None or any(map(can_have, f.rivals))]
        names = cases.shapes(goal(fact.claim for fact in shape.all(KeyNames)), "string")
        self._names = [each for each in names if isinstance(each, String)]
        caveats.unmasked += [fact.rule for each in names for fact in each.all(Unmasked)]

    def known(self) -> list[SchemaKey]:
        shape, keys = self._shape, []
        for name in shape.intended | shape.required if self._closed else shape.known:
            if any(each.admits(name) for each in self._names):
                wanted = shape.member(name) or (shape.declaration(name) if self._closed else ())
                keys.append(SchemaKey(name, wanted, frozenset(f for f in self._facts if not f.each and f.covers(name))))
        return keys

    def others(self) -> list[SchemaKey]:
        """The keys that the schema doesn't name, in sets by the patterns that they match."""
        if not self._patterns and (self._closed or not self._cases.possible(self._key((), ()).goal)):
            return []
        if not self._patterns and not self._shape.known:
            return [self._key(self._strings.body(each, self._caveats), ()) for each in self._names]
        unknown = (self._strings.writer.anything_but(self._shape.known),)
        if not self._patterns and not self._shape.all(KeyNames):
            return [self._key(unknown, ())]
        self._caveats.unmasked += [fact.rule for each in self._names for fact in each.all(QuotedNumber)]
        try:
            languages = (self._strings.language(each, self._caveats) for each in self._names)
            return list(self._by_patterns(functools.reduce(automaton.Automaton.__or__, languages, automaton.NOTHING)))
        except automaton.TooLargeError:
            self._caveats.unmasked += [fact.rule for fact in self._facts]
            self._caveats.unmasked += [fact.rule for fact in self._shape.all(KeyNames)]
        if len(self._patterns) == 1 and (self._closed or not self._cases.possible(self._key((), ()).goal)):
            (only,), writer = self._patterns, self._strings.writer
            return [self._key((*writer.tree(only.tree), *writer.end), (only,))]
        return [SchemaKey(unknown, (), frozenset(self._facts))]

    def _by_patterns(self, names: automaton.Automaton) -> Iterator[SchemaKey]:
        """Splits `names` by the patterns that they match. Raises `TooLargeError`."""
        regions: dict[tuple[Pattern, ...], automaton.Automaton] = {(): names}
        for pattern in self._patterns:
            if pattern.automaton is None or not pattern.exact or len(regions) > limits.SCHEMA_CASES:
                raise automaton.TooLargeError
            for matched, keys in list(regions.items()):
                if (inside := keys & pattern.automaton).states:
                    regions[*matched, pattern] = inside
                    regions[matched] = keys - pattern.automaton
            regions = {matched: keys for matched, keys in regions.items() if keys.states}
        for matched, keys in regions.items():
            if (matched or not self._closed) and self._cases.possible(self._key((), matched).goal):
                unknown = keys - automaton.words(frozenset(filter(keys.accepts, self._shape.known)))
                yield self._key((self._strings.writer.automaton(unknown),), matched)

    def _key(self, spelling: Run, matched: tuple[Pattern, ...]) -> SchemaKey:
        among = set(matched)
        covering = [f for f in self._facts if (f.pattern in among if f.pattern else among.isdisjoint(f.but_patterns))]
        return SchemaKey(spelling, goal(fact.claim for fact in covering if fact.each), frozenset(covering))


class _UnorderedState(NamedTuple):
    required: int
    """How many required keys have come."""
    optional: int
    """How many other keys have come, counted only as far as a limit needs."""
    wanted: frozenset[KeyRule]
    seen: frozenset[int] = frozenset()
    """The optional keys that have come. They are listed only while "minProperties" is not met."""


class UnorderedRules:
    """Writes an object whose keys have no fixed order. The rules only count keys, and the matcher stops repeats.

    Optional keys come anywhere. Required keys keep their order, unless extra keys and flexible whitespace are both on.
    Keys that change the count alike share one trie, which every state calls, so the rules grow in step with the keys.

    The matcher relies on two things. Each rule between the braces ends by calling the next. And the shortest way to
    end, after any member, takes no optional key that could have been used.
    """

    def __init__(self, demands: ObjectKeys, layout: Layout) -> None:
        known, required = demands.known, demands.required
        self._known, self._others, self._required = known, demands.others, required
        self._demands, self._layout = demands, layout
        self._optional = sorted(set(range(len(known))).difference(required))
        self._any_order = layout.extra_keys and layout.flexible
        self._fewest = max(demands.low - len(required), 0)
        self._most = None if demands.high is None else demands.high - len(required)
        met = {fact for index in required for fact in known[index].covered_by if _asks_only_for_a_key(fact)}
        self._wanted = frozenset(demands.wanted) - met
        alike = defaultdict(list)
        for index in self._optional:
            alike[known[index].covered_by & self._wanted].append(index)
        self._alike = {meets: frozenset(indexes) for meets, indexes in alike.items()}
        self._all_required = frozenset(required)
        self._groups: dict[frozenset[int], int] = {}

    @property
    def applies(self) -> bool:
        """Whether the keys have more than one order, and counting them is enough to avoid dead ends."""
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
        layout, start = self._layout, _UnorderedState(0, 0, self._wanted)
        inside = layout.rules.rule(*self._onward(start, ()))
        self._rule = layout.rules.later(self, lambda: [(*layout.braces[0], *layout.gap, inside)])
        self._members = [self._member(key) for key in self._known]
        layout.rules.needs(self._rule, (self._members[index] for index in self._required))
        return self._rule

    def listed(self, finished: FinishedRules) -> FreeObject | None:
        """Describes the object for the matcher, or returns None if no answer can hold it."""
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

    def _onward(self, state: _UnorderedState, comma: Run) -> list[Run]:
        ways = ((member, self._after(onward)) for member, onward in self._moves(state))
        may_end = state.required == len(self._required) and state.optional >= self._fewest and not state.wanted
        ends = [self._layout.braces[1]] if may_end else []
        return [*ends, (*comma, *self._layout.key_start, self._layout.rules.later((self, "next", state), lambda: ways))]

    def _after(self, state: _UnorderedState) -> int:
        return self._layout.rules.later((self, state), lambda: self._onward(state, self._layout.separator(",")))

    def _moves(self, state: _UnorderedState) -> Iterator[tuple[int, _UnorderedState]]:
        """Each rule for a member that may come, and the state after it."""
        if state.required < len(self._required):
            indexes = self._all_required if self._any_order else frozenset([self._required[state.required]])
            yield self._group(indexes), state._replace(required=state.required + 1)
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

    def _counted(self, state: _UnorderedState, meets: frozenset[KeyRule], *seen: int) -> _UnorderedState:
        count = min(state.optional + 1, self._fewest) if self._most is None else state.optional + 1
        listed = state.seen.union(seen) if count < self._fewest else frozenset()
        return _UnorderedState(state.required, count, state.wanted - meets, listed)

    def _group(self, indexes: frozenset[int]) -> int:
        if indexes not in self._groups:
            names = {index: str(self._known[index].spelling) for index in sorted(indexes)}
            entries = [(text, (self._members[at],)) for at in names for text in self._layout.key_spellings(names[at])]
            self._groups[indexes] = self._layout.rules.words(entries)
        return self._groups[indexes]

    def _member(self, key: SchemaKey) -> int:
        return self._layout.rules.rule(self._layout.member(self._layout.value(key.goal)))


def _asks_only_for_a_key(fact: KeyRule) -> bool:
    """Whether any value will do for the key. If not, every key that could have had such a value may be used up."""
    return all(not claim.holds and claim.node.get("type") == [] for claim in goal([fact.claim]))
