"""From a tree to an automaton, by derivatives: a state is the set of texts that may still follow.

That set is a union of terms. A term is a thread (what is left of one way through the tree), an intersection or a
complement. So a lookahead is only an intersection with the rest of the match, wherever it stands. A lookbehind
needs the last character, so a state also records which of the tree's `Behind` sets held it.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from maskloop import limits
from maskloop.grammar.compile.regular.automaton import Automaton, TooLargeError, explore
from maskloop.grammar.compile.regular.charsets import ALL, Charset
from maskloop.grammar.compile.regular.tree import (
    ANYTHING,
    EMPTY,
    Ahead,
    Behind,
    Chars,
    Either,
    Repeat,
    Sequence,
    Tree,
    one_of,
    sequence,
    walk,
)


@dataclass(frozen=True, eq=False, slots=True)
class _Thread:
    """`head`, of which `done` repeats are behind us, and then `rest`."""

    head: Tree
    done: int
    rest: "_Thread | None"
    outline: int
    spent: tuple[int, ...]
    """Threads with one `outline` differ only in these counts of optional repeats. Fewer can only match more."""


@dataclass(frozen=True, slots=True)
class _All:
    parts: frozenset["_Texts"]


@dataclass(frozen=True, slots=True)
class _Not:
    part: "_Texts"


_Texts = frozenset[_Thread | _All | _Not]
_State = tuple[_Texts, frozenset[Charset]]
_Step = tuple[bool, dict[_Texts, Charset]]
"""Whether the text may end here, and what may follow each character."""

_STOP = _Thread(EMPTY, 0, None, -1, ())
_GO_ON = _Thread(ANYTHING, 0, None, -2, ())
_ANY: _Texts = frozenset({_GO_ON})


def automaton(tree: Tree) -> Automaton:
    """For whole matches. Raises `TooLargeError`."""
    try:
        return _Deriver(tree).run()
    except RecursionError:
        raise TooLargeError from None


def holding(text: str, after: Tree = ANYTHING) -> Automaton:
    """The texts that have `text` straight after a match of `after`."""
    return automaton(sequence(after, *map(one_of, text), ANYTHING))


class _Deriver:
    def __init__(self, tree: Tree) -> None:
        self._threads: dict[Hashable, _Thread] = {}
        self._outlines: dict[Hashable, int] = {}
        self._work_left = limits.AUTOMATON_WORK
        self._start = frozenset({self._then(tree, _STOP)})
        self._contexts: dict[frozenset[Charset], Charset] = {frozenset(): ALL}
        for watched in {part.charset for part in walk(tree) if isinstance(part, Behind)}:
            halves = (((held | {watched}, on & watched), (held, on & ~watched)) for held, on in self._contexts.items())
            self._contexts = {held: on for pair in halves for held, on in pair if on}

    def run(self) -> Automaton:
        def step(state: _State) -> tuple[bool, dict[_State, Charset]]:
            accepts, moves = self._step(*state, set())
            edges: dict[_State, Charset] = {(_ANY, frozenset()): moves.pop(_ANY, 0)}
            for texts, charset in moves.items():
                edges |= {(texts, held): charset & some for held, some in self._contexts.items()}
            return accepts, edges

        start: _State = self._start, frozenset()
        return explore(start, step)

    def _then(self, head: Tree, rest: _Thread, done: int = 0) -> _Thread:
        if head is ANYTHING and rest in (_STOP, _GO_ON):
            return _GO_ON
        if (key := (head, done, rest)) not in self._threads:
            optional = isinstance(head, Repeat) and head.high is not None and done >= head.low
            outline = self._outlines.setdefault((head, optional or str(done), rest.outline), len(self._outlines))
            self._threads[key] = _Thread(head, done, rest, outline, (done, *rest.spent) if optional else rest.spent)
        return self._threads[key]

    def _step(self, terms: Iterable[_Thread | _All | _Not], held: frozenset[Charset], seen: set[_Thread]) -> _Step:
        """`seen` threads are in the union already, whatever is asserted from here on."""
        accepts, pending = False, list(terms)
        moves: dict[Charset, set[_Thread | _All | _Not]] = defaultdict(set)
        steps: list[_Step] = []
        while pending:
            self._spend(1)
            term = pending.pop()
            if isinstance(term, _Not):
                steps.append(_negated(self._step(term.part, held, set())))
            elif isinstance(term, _All):
                steps.append(_met(self._step(part, held, set()) for part in term.parts))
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
                    steps.append(_met([ahead if term.head.holds else _negated(ahead), rest]))
                else:
                    pending += self._unfolded(term, term.rest, held)
        for ends, edges in steps:
            accepts |= ends
            for texts, charset in edges.items():
                moves[charset] |= texts
        return accepts, self._partition(moves)

    def _unfolded(self, thread: _Thread, rest: _Thread, held: frozenset[Charset]) -> Iterator[_Thread]:
        match thread.head:
            case Sequence(items):
                for item in reversed(items):
                    rest = self._then(item, rest)
                yield rest
            case Either(items):
                yield from (self._then(item, rest) for item in items)
            case Repeat(item, low, high):
                if thread.done >= low:
                    yield rest
                if thread.done != high:
                    done = thread.done + 1 if high is not None else min(thread.done + 1, low)
                    yield self._then(item, self._then(thread.head, rest, done))
            case Behind(charset, holds) if (charset in held) == holds:
                yield rest

    def _partition(self, moves: dict[Charset, set[_Thread | _All | _Not]]) -> dict[_Texts, Charset]:
        """The moves may share characters. What is returned doesn't."""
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
        """Without this, `(a+b?){1,100}` has a state for each range of counts that the text so far could mean."""
        if _GO_ON in texts:
            return _ANY
        counted = [term for term in texts if isinstance(term, _Thread) and term.spent]
        best: dict[int, list[_Thread]] = defaultdict(list)
        covered = []
        for thread in sorted(counted, key=operator.attrgetter("spent")):
            self._spend(len(kept := best[thread.outline]))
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
    moves: dict[_Texts, Charset] = {frozenset({_Not(texts)}): on for texts, on in edges.items() if texts != _ANY}
    if others := ~sum(edges.values()):
        moves[_ANY] = others
    return not accepts, moves


def _met(steps: Iterable[_Step]) -> _Step:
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
        parts |= only.parts if isinstance(only, _All) else {side} - {_ANY}
    return frozenset({_All(frozenset(parts))}) if len(parts) > 1 else next(iter(parts), _ANY)
