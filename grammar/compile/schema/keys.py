"""Which keys an object may have, and what each one's value must meet."""

from collections.abc import Collection, Iterator

from maskloop import limits
from maskloop.grammar.compile.regular import automaton
from maskloop.grammar.compile.regular.automaton import Automaton, TooLargeError
from maskloop.grammar.compile.regular.pattern import Pattern
from maskloop.grammar.compile.rules import Run
from maskloop.grammar.compile.schema.cases import Cases
from maskloop.grammar.compile.schema.facts import Keys, Names, Numeral, Unmasked
from maskloop.grammar.compile.schema.layout import Layout
from maskloop.grammar.compile.schema.nodes import goal
from maskloop.grammar.compile.schema.objects import Key
from maskloop.grammar.compile.schema.shapes import Object, String
from maskloop.grammar.compile.schema.strings import Notes, Strings


class KeySpace:
    def __init__(self, shape: Object, layout: Layout, cases: Cases, strings: Strings, notes: Notes) -> None:
        self._shape, self._cases, self._strings, self._notes = shape, cases, strings, notes
        self._facts = shape.all(Keys)
        self._patterns = list(
            dict.fromkeys(p for fact in self._facts for p in ([fact.pattern] if fact.pattern else fact.but_patterns))
        )
        has_enough = bool(self._patterns) or shape.low <= len(shape.intended)
        self._closed = not layout.extra_keys and shape.is_closed and has_enough
        if self._closed and not self._patterns:
            possible = (
                fact for fact in shape.all(Unmasked) if fact.rivals is None or any(map(self._can_have, fact.rivals))
            )
            notes.unmasked = [fact.rule for fact in possible]
        names = cases.shapes(goal(fact.claim for fact in shape.all(Names)), "string")
        self._names = [each for each in names if isinstance(each, String)]
        notes.unmasked += [fact.rule for each in names for fact in each.all(Unmasked)]

    def _can_have(self, names: Collection[str]) -> bool:
        return all(name in self._shape.intended or name in self._shape.required for name in names)

    def known(self) -> list[Key]:
        shape = self._shape
        names = shape.intended | shape.required if self._closed else shape.known
        return [
            Key(
                name,
                shape.member(name) or (shape.declaration(name) if self._closed else ()),
                frozenset(fact for fact in self._facts if not fact.each and fact.covers(name)),
            )
            for name in names
            if any(each.admits(name) for each in self._names)
        ]

    def others(self) -> list[Key]:
        """Sets of keys, by which of the patterns they match."""
        if not self._patterns and (self._closed or not self._cases.possible(self._key((), ()).goal)):
            return []
        if not self._patterns and not self._shape.known:
            return [self._key(self._strings.body(each, self._notes), ()) for each in self._names]
        unknown = (self._strings.writer.anything_but(self._shape.known),)
        if not self._patterns and not self._shape.all(Names):
            return [self._key(unknown, ())]
        self._notes.unmasked += [fact.rule for each in self._names for fact in each.all(Numeral)]
        try:
            names = automaton.union(self._strings.language(each, self._notes) for each in self._names)
            return list(self._keys(self._regions(names)))
        except TooLargeError:
            self._notes.unmasked += [fact.rule for fact in self._facts]
            self._notes.unmasked += [fact.rule for fact in self._shape.all(Names)]
        if len(self._patterns) == 1 and (self._closed or not self._cases.possible(self._key((), ()).goal)):
            (only,), writer = self._patterns, self._strings.writer
            return [self._key((*writer.tree(only.tree), *writer.end), (only,))]
        return [Key(unknown, (), frozenset(self._facts))]

    def _regions(self, names: Automaton) -> dict[tuple[Pattern, ...], Automaton]:
        """Raises `TooLargeError`."""
        regions: dict[tuple[Pattern, ...], Automaton] = {(): names}
        for pattern in self._patterns:
            if pattern.automaton is None or not pattern.exact or len(regions) > limits.SCHEMA_CASES:
                raise TooLargeError
            for matched, keys in list(regions.items()):
                if (inside := keys & pattern.automaton).states:
                    regions[*matched, pattern] = inside
                    regions[matched] = keys - pattern.automaton
            regions = {matched: keys for matched, keys in regions.items() if keys.states}
        return regions

    def _keys(self, regions: dict[tuple[Pattern, ...], Automaton]) -> Iterator[Key]:
        for matched, keys in regions.items():
            if (matched or not self._closed) and self._cases.possible(self._key((), matched).goal):
                unknown = keys - automaton.words(frozenset(filter(keys.accepts, self._shape.known)))
                yield self._key((self._strings.writer.automaton(unknown),), matched)

    def _key(self, spelling: Run, matched: tuple[Pattern, ...]) -> Key:
        covering = [
            fact
            for fact in self._facts
            if (fact.pattern in matched if fact.pattern else not any(p in matched for p in fact.but_patterns))
        ]
        return Key(spelling, goal(fact.claim for fact in covering if fact.each), frozenset(covering))
