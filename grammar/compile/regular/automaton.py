"""Deterministic automata over characters, in which patterns, formats and lengths can be intersected and negated.

A tree becomes an automaton by derivatives: a state is the set of texts that may still follow, as a union of terms. A
term is a thread (what is left of one way through the tree), an intersection or a complement. So a lookahead is only an
intersection with the rest of the match. A state also records which lookbehinds' sets held the last character.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from maskloop import limits
from maskloop.grammar.compile.regular import tree as trees
from maskloop.grammar.compile.regular.charsets import ALL, Charset, spans
from maskloop.grammar.compile.regular.tree import ANYTHING, Ahead, Behind, Chars, Concat, Either, Repeat, Tree
from maskloop.grammar.compile.rules import reachable

S = TypeVar("S", bound=Hashable)


class TooLargeError(Exception):
    """The automaton would have more states than it may."""


class AutomatonState(NamedTuple):
    accepts: bool
    edges: Mapping[int, Charset]
    """For each next state, the characters that lead to it."""


@dataclass(frozen=True, eq=False)
class Automaton:
    """A match starts in state 0. Every state can lead to acceptance, so the empty language has no states."""

    states: tuple[AutomatonState, ...]

    def accepts(self, text: str) -> bool:
        state = self.states[0] if self.states else None
        for code in map(ord, text):
            if state is None:
                return False
            state = next((self.states[to] for to, charset in state.edges.items() if charset >> code & 1), None)
        return state is not None and state.accepts

    def __and__(self, other: "Automaton") -> "Automaton":
        return other if self is EVERYTHING else _product(self, other, True)

    def __sub__(self, other: "Automaton") -> "Automaton":
        return _product(self, other, False) if other.states else self

    def __or__(self, other: "Automaton") -> "Automaton":
        return EVERYTHING - (EVERYTHING - self - other) if self.states else other

    def sized(self, low: int, high: int | None) -> "Automaton":
        """Keeps only the texts that have from `low` to `high` characters."""

        def step(pair: tuple[int, int]) -> tuple[bool, dict[tuple[int, int], Charset]]:
            (accepts, edges), count = self.states[pair[0]], pair[1]
            following = count + 1 if high is not None else min(count + 1, low)
            return accepts and count >= low, {} if count == high else {(to, following): on for to, on in edges.items()}

        return explore((0, 0), step) if self.states and (low or high is not None) else self


EVERYTHING = Automaton((AutomatonState(True, {0: ALL}),))
NOTHING = Automaton(())


def explore(
    start: S, step: Callable[[S], tuple[bool, Mapping[S, Charset]]], most: int = limits.AUTOMATON_STATES
) -> Automaton:
    """Builds an automaton. `step` says whether a state accepts, and where it leads. Raises `TooLargeError`."""
    numbers, found, states = {start: 0}, [start], []
    for state in found:
        if len(found) > most:
            raise TooLargeError
        accepts, moves = step(state)
        edges = {}
        for target, charset in moves.items():
            if spans(charset):
                if target not in numbers:
                    numbers[target] = len(found)
                    found.append(target)
                edges[numbers[target]] = charset
        states.append(AutomatonState(accepts, edges))
    return _reduced(states)


@functools.lru_cache(256)
def runs(charset: Charset) -> Automaton:
    """The automaton for any number of these characters."""
    return Automaton((AutomatonState(True, {0: charset}),))


def trie(texts: Iterable[str]) -> tuple[list[dict[str, int]], set[int]]:
    """Each state's edges, which lead to later states, and the states in which a text ends."""
    edges: list[dict[str, int]] = [{}]
    ends = set()
    for text in sorted(texts):
        state = 0
        for character in text:
            state = edges[state].setdefault(character, len(edges))
            if state == len(edges):
                edges.append({})
        ends.add(state)
    return edges, ends


@functools.lru_cache(256)
def words(texts: frozenset[str]) -> Automaton:
    """The automaton for exactly these texts. It grows only in proportion to them, so it has no limit."""
    edges, ends = trie(texts)
    moves = [{to: 1 << ord(character) for character, to in out.items()} for out in edges]
    return _reduced([AutomatonState(number in ends, out) for number, out in enumerate(moves)])


@functools.lru_cache(256)
def _product(left: Automaton, right: Automaton, in_both: bool) -> Automaton:
    """Intersects the two, or subtracts `right` from `left`. State -1 means that `right` has rejected the text."""

    def step(pair: tuple[int, int]) -> tuple[bool, dict[tuple[int, int], Charset]]:
        ours, theirs = left.states[pair[0]], right.states[pair[1]] if pair[1] >= 0 else AutomatonState(False, {})
        moves = {}
        for target, charset in ours.edges.items():
            for their_target, their_charset in theirs.edges.items():
                if common := charset & their_charset:
                    moves[target, their_target] = common
                    charset ^= common
            if charset and not in_both:
                moves[target, -1] = charset
        return ours.accepts and theirs.accepts == in_both, moves

    if not (left.states and right.states):
        return NOTHING
    return explore((0, 0), step, max(limits.AUTOMATON_STATES, 2 * (len(left.states) + len(right.states))))


def _reduced(states: list[AutomatonState]) -> Automaton:
    """Drops dead states, and merges equivalent ones. The result is minimal, except for loops of several states."""
    sources = defaultdict(list)
    for number, state in enumerate(states):
        for target in state.edges:
            sources[target].append(number)
    live = set(reachable((number for number, state in enumerate(states) if state.accepts), sources.__getitem__))
    if 0 not in live:
        return NOTHING
    same = list(range(len(states)))
    known: dict[Hashable, int] = {}

    def edges(number: int) -> dict[int, Charset]:
        merged: dict[int, Charset] = defaultdict(int)
        for target, charset in states[number].edges.items():
            if target in live:
                merged[same[target]] |= charset
        return merged

    kept = []
    for number in _children_first(states, live):
        accepts, out = states[number].accepts, edges(number)
        plain = accepts, frozenset(out.items())
        looped = (accepts, frozenset((-1 if to == number else to, on) for to, on in out.items()))
        same[number] = known.get(looped, number)
        if same[number] == number:
            known[plain] = known[looped] = number
            kept.append(number)
    kept.sort(key=lambda number: number != same[0])
    place = {number: index for index, number in enumerate(kept)}
    renumbered = (AutomatonState(states[n].accepts, {place[to]: on for to, on in edges(n).items()}) for n in kept)
    return Automaton(tuple(renumbered))


def _children_first(states: list[AutomatonState], live: set[int]) -> list[int]:
    order, unseen, path = [], live - {0}, [(0, iter(states[0].edges))]
    while path:
        child = next((target for target in path[-1][1] if target in unseen), None)
        if child is None:
            order.append(path.pop()[0])
        else:
            unseen.remove(child)
            path.append((child, iter(states[child].edges)))
    return order


@dataclass(frozen=True, eq=False, slots=True)
class _Continuation:
    """What is left of one way through a tree: `head`, which has been repeated `done` times, and then `rest`."""

    head: Tree
    done: int
    rest: "_Continuation | None"
    signature: int
    spent: tuple[int, ...]
    """The optional repeats used up so far. Of two threads with one `signature`, that with fewer matches more."""


@dataclass(frozen=True, slots=True)
class _Intersection:
    parts: frozenset["_Texts"]


@dataclass(frozen=True, slots=True)
class _Complement:
    part: "_Texts"


_Term = _Continuation | _Intersection | _Complement
_Texts = frozenset[_Term]
_Derivative = tuple[_Texts, frozenset[Charset]]
_Step = tuple[bool, dict[_Texts, Charset]]
"""Whether the text may end here, and what may follow each character."""

_STOP = _Continuation(trees.EMPTY, 0, None, -1, ())
_GO_ON = _Continuation(ANYTHING, 0, None, -2, ())
_ANY: _Texts = frozenset({_GO_ON})


def from_tree(tree: Tree) -> Automaton:
    """The automaton for the texts that `tree` matches whole. Raises `TooLargeError`."""
    try:
        deriver = _Deriver(tree)
        return explore(deriver.start, deriver.derive)
    except RecursionError:
        raise TooLargeError from None


@functools.lru_cache(256)
def holding(text: str, after: Tree = ANYTHING) -> Automaton:
    """The texts that have `text` straight after a match of `after`."""
    return from_tree(trees.concat(after, *map(trees.one_of, text), ANYTHING))


class _Deriver:
    def __init__(self, tree: Tree) -> None:
        self._threads: dict[Hashable, _Continuation] = {}
        self._signatures: dict[Hashable, int] = {}
        self._work_left = limits.AUTOMATON_WORK
        self.start: _Derivative = frozenset({self._then(tree, _STOP)}), frozenset()
        self._contexts: dict[frozenset[Charset], Charset] = {frozenset(): ALL}
        for watched in {part.run[0] for part in trees.walk(tree) if isinstance(part, Behind)}:
            halves = (((held | {watched}, on & watched), (held, on & ~watched)) for held, on in self._contexts.items())
            self._contexts = {held: on for pair in halves for held, on in pair if on}

    def derive(self, state: _Derivative) -> tuple[bool, dict[_Derivative, Charset]]:
        accepts, moves = self._step(*state, set())
        edges: dict[_Derivative, Charset] = {(_ANY, frozenset()): moves.pop(_ANY, 0)}
        for texts, charset in moves.items():
            edges |= {(texts, held): charset & some for held, some in self._contexts.items()}
        return accepts, edges

    def _then(self, head: Tree, rest: _Continuation, done: int = 0) -> _Continuation:
        if head is ANYTHING and rest in (_STOP, _GO_ON):
            return _GO_ON
        if (key := (head, done, rest)) not in self._threads:
            optional = isinstance(head, Repeat) and head.high is not None and done >= head.low
            form = head, optional or str(done), rest.signature
            signature = self._signatures.setdefault(form, len(self._signatures))
            spent = (done, *rest.spent) if optional else rest.spent
            self._threads[key] = _Continuation(head, done, rest, signature, spent)
        return self._threads[key]

    def _step(self, terms: Iterable[_Term], held: frozenset[Charset], seen: set[_Continuation]) -> _Step:
        """Derives a union of terms. Threads in `seen` are in the union already, whatever is asserted from here on."""
        accepts, pending = False, list(terms)
        moves: dict[Charset, set[_Term]] = defaultdict(set)
        steps: list[_Step] = []
        while pending:
            self._spend(1)
            term = pending.pop()
            if isinstance(term, _Complement):
                steps.append(_negated(self._step(term.part, held, set())))
            elif isinstance(term, _Intersection):
                steps.append(_intersected(self._step(part, held, set()) for part in term.parts))
            elif term is _GO_ON:
                return True, {_ANY: ALL}
            elif term.rest is None:
                accepts = True
            elif term not in seen:
                seen.add(term)
                if isinstance(term.head, Chars):
                    moves[term.head.charset].add(term.rest)
                elif isinstance(term.head, Ahead):
                    ahead = self._step([self._then(term.head.item, _GO_ON)], held, set())
                    rest = self._step([term.rest], held, seen.copy())
                    steps.append(_intersected([ahead if term.head.holds else _negated(ahead), rest]))
                else:
                    pending += self._unfolded(term, term.rest, held)
        for ends, edges in steps:
            accepts |= ends
            for texts, charset in edges.items():
                moves[charset] |= texts
        return accepts, self._partition(moves)

    def _unfolded(self, thread: _Continuation, rest: _Continuation, held: frozenset[Charset]) -> Iterator[_Term]:
        match thread.head:
            case Concat(items):
                for item in reversed(items):
                    rest = self._then(item, rest)
                yield rest
            case Either(items):
                yield from (self._then(item, rest) for item in items)
            case Repeat(item, low, high) as repeat:
                if thread.done >= low:
                    yield rest
                if thread.done != high:
                    yield self._then(item, self._then(repeat, rest, repeat.counted(thread.done)))
            case Behind((charset,), holds) if (charset in held) == holds:
                yield rest

    def _partition(self, moves: dict[Charset, set[_Term]]) -> dict[_Texts, Charset]:
        """Splits moves whose charsets overlap into edges whose charsets don't."""
        parts: dict[Charset, _Texts] = {}
        covered = 0
        for charset, terms in moves.items():
            if charset & covered:
                self._spend(len(parts) // 8)
                for old in [old for old in parts if old & charset]:
                    texts = parts.pop(old)
                    parts[old & charset] = texts | terms
                    if old & ~charset:
                        parts[old & ~charset] = texts
            if charset & ~covered:
                parts[charset & ~covered] = frozenset(terms)
            covered |= charset
        edges: dict[_Texts, Charset] = defaultdict(int)
        for charset, texts in parts.items():
            edges[self._pruned(texts)] |= charset
        return edges

    def _pruned(self, texts: _Texts) -> _Texts:
        """Drops threads that others cover. `(a+b?){1,100}` would otherwise have a state for each range of counts."""
        if _GO_ON in texts:
            return _ANY
        counted = [term for term in texts if isinstance(term, _Continuation) and term.spent]
        best: dict[int, list[_Continuation]] = defaultdict(list)
        covered = []
        for thread in sorted(counted, key=operator.attrgetter("spent")):
            self._spend(len(kept := best[thread.signature]))
            if any(all(map(operator.le, other.spent, thread.spent)) for other in kept):
                covered.append(thread)
            else:
                kept.append(thread)
        return texts.difference(covered)

    def _spend(self, work: int) -> None:
        self._work_left -= work
        if self._work_left < 0:
            raise TooLargeError


def _negated(step: _Step) -> _Step:
    accepts, edges = step
    moves: dict[_Texts, Charset] = {frozenset({_Complement(texts)}): on for texts, on in edges.items() if texts != _ANY}
    if others := ~sum(edges.values()):
        moves[_ANY] = others
    return not accepts, moves


def _intersected(steps: Iterable[_Step]) -> _Step:
    accepts, edges = True, {_ANY: ALL}
    for also, more in steps:
        accepts &= also
        joint: dict[_Texts, Charset] = defaultdict(int)
        for left, ours in edges.items():
            for right, theirs in more.items():
                if common := ours & theirs:
                    joint[_both(left, right)] |= common
        edges = joint
    return accepts, edges


def _both(*sides: _Texts) -> _Texts:
    parts: set[_Texts] = set()
    for side in sides:
        only = next(iter(side)) if len(side) == 1 else None
        parts |= only.parts if isinstance(only, _Intersection) else {side} - {_ANY}
    return frozenset({_Intersection(frozenset(parts))}) if len(parts) > 1 else next(iter(parts), _ANY)
