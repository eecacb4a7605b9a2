"""Automata for lexemes. A lexeme is a terminal with the ignored text before it.

The two are one automaton because a model's tokens mostly begin with a space, and xgrammar is slow for a token that runs
from one rule into the next.
In a large grammar, a mask is still slow where a keyword may run straight into a name, as `in` does in `information`.
"""

import enum
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from maskloop import limits
from maskloop.grammar.compile.lark import matching
from maskloop.grammar.compile.lark.matching import ALWAYS, Condition, MatchEnd, PartialMatch, Preceding
from maskloop.grammar.compile.regular import automaton, charsets
from maskloop.grammar.compile.regular.automaton import Automaton, TooLargeError, explore
from maskloop.grammar.compile.regular.tree import ANYTHING, Concat, Either, Repeat, Tree, concat, one_of, walk
from maskloop.grammar.compile.rules import Run, reachable
from maskloop.grammar.spec.bounds import SourcePosition


class Barrier(enum.Enum):
    """A point in the text that no terminal's lookaround can see past."""

    END = enum.auto()
    FOREIGN = enum.auto()
    """The start of a token, a schema or a nested grammar."""


@dataclass(frozen=True, eq=False)
class Lexeme:
    name: str
    place: SourcePosition
    tree: Tree
    ending: MatchEnd = MatchEnd.AS_RE
    skips: bool = True
    """Whether ignored text may come first."""
    barrier: Barrier | None = None
    foreign: Run = ()
    """The symbols that follow a `FOREIGN` barrier."""
    counted: Tree | None = None
    """The terminal's real tree, where `tree` has a loop in place of a large count."""
    texts: tuple[str, ...] = ()
    """Fixed texts, in place of a tree. They need no automaton, and nothing is skipped before them."""
    column: int | None = None
    """If the lexeme ends a line, the number of spaces by which the next line is indented."""
    shift: tuple[int, int] | None = None
    """If the lexeme only changes `Boundary.levels`, the value that it needs and the value that it leaves."""


class Boundary(NamedTuple):
    """All that the text before a lexeme imposes on the text after it."""

    condition: Condition = ALWAYS
    context: Preceding = frozenset()
    skips: bool = True
    lends_space: bool = False
    """Whether the lexeme before could take one more space, and leave this same boundary. The next one may then take
    that space instead. It adds no text, but keeps a token such as ` return` within one rule after an indent."""
    owes_space: bool = False
    """Whether the next lexeme must take that space, since it is the last of an indent that is counted."""
    levels: int = 0
    """The levels by which this line's indent differs from its block's. No text can follow until this is 0."""


_SMALL_COUNT = 12
"""A terminal whose counts are no larger may share one automaton with the ignored text before it."""
_SPACE = charsets.of(" ")
_Matches = frozenset[tuple[PartialMatch, Condition]]


class _ScanState(NamedTuple):
    """A state of a lexeme's automaton. Each match counts only under a condition, which earlier terminals have set."""

    ignored: _Matches
    own: _Matches
    context: Preceding
    after: Boundary | None
    """The boundary that the lexeme leaves if it ends here, or None if it can't."""
    borrows_space: bool = False
    then: "_ScanState | None" = None
    """If a space must come first, the state after that space."""


_STUCK = _ScanState(frozenset(), frozenset(), None, None)


class Scanner:
    """Builds the automata of one grammar's lexemes. It raises `ConstraintError` for one that it can't follow."""

    def __init__(self, lexemes: Sequence[Lexeme], ignored: Sequence[Lexeme]) -> None:
        self._ignored = ignored
        self._simulator = matching.ReSimulator(each.tree for each in [*lexemes, *ignored])
        self._states_left = limits.LARK_STATES
        self._step = functools.cache(self._find_step)
        self._moved = functools.cache(self._find_moved)
        self._skipping = functools.cache(self._find_skipping)

    def ends(self, lexeme: Lexeme, before: Boundary) -> list[Boundary]:
        """The boundaries that the lexeme can leave when it follows `before`."""
        if lexeme.texts:
            return list(dict.fromkeys(self.spelt(lexeme, before).values()))
        most = limits.LARK_TERMINAL_STATES + sum(1 for _ in walk(lexeme.tree))
        with _refusing(lexeme):
            states = reachable([self._start(lexeme, before)], lambda state: self._step(lexeme, state))
            if len(found := list(islice(states, most + 1))) > most:
                raise TooLargeError
        return list(dict.fromkeys(after for state in found if (after := self._after(lexeme, state))))

    def spelt(self, lexeme: Lexeme, before: Boundary) -> dict[str, Boundary]:
        """Maps each of the lexeme's fixed texts that can follow `before` to the boundary that it leaves."""
        afters = {}
        with _refusing(lexeme):
            for text in lexeme.texts:
                condition, context = before.condition, before.context
                for code in map(ord, text):
                    context = self._simulator.context(context, code)
                    condition = self._simulator.remainder(condition, code, context)
                afters[text] = Boundary(condition, context)
        return {text: after for text, after in afters.items() if after.condition}

    def automaton(self, lexeme: Lexeme, before: Boundary, afters: frozenset[Boundary]) -> Automaton:
        def step(state: _ScanState) -> tuple[bool, dict[_ScanState, charsets.Charset]]:
            return self._after(lexeme, state) in afters, self._step(lexeme, state)

        with _refusing(lexeme):
            texts = explore(self._start(lexeme, before), step, limits.LARK_STATES)
            return texts if lexeme.column is None else texts & _ending_in("\n".ljust(lexeme.column))

    def reads_alike(self, lexeme: Lexeme, one: Boundary, other: Boundary) -> bool:
        """Whether the lexeme has the same texts after both boundaries, and each text leaves the same boundary."""
        if lexeme.texts:
            return self.spelt(lexeme, one) == self.spelt(lexeme, other)

        def signature(state: _ScanState) -> tuple[Boundary | None, charsets.Charset]:
            return self._after(lexeme, state), sum(self._step(lexeme, state).values())

        def following(pair: tuple[_ScanState, _ScanState]) -> Iterator[tuple[_ScanState, _ScanState]]:
            ours, theirs = (self._step(lexeme, state) for state in pair)
            for left, charset in ours.items():
                if theirs.get(left) != charset:
                    yield from ((left, right) for right, also in theirs.items() if left != right and charset & also)

        with _refusing(lexeme):
            pairs = reachable([(self._start(lexeme, one), self._start(lexeme, other))], following)
            return all(signature(left) == signature(right) for left, right in pairs)

    def _start(self, lexeme: Lexeme, before: Boundary) -> _ScanState:
        needed, left = lexeme.shift or (0, 0)
        if before.levels != needed:
            return _STUCK
        if lexeme.shift:
            return _STUCK._replace(after=before._replace(levels=left))
        skips = lexeme.skips and before.skips
        ignored = self._skipping(frozenset(), before.condition, before.context) if skips else frozenset()
        start = self._state(lexeme, ignored, frozenset(), matching.NEVER, before.condition, before.context)
        return _STUCK._replace(then=start) if before.owes_space else start._replace(borrows_space=before.lends_space)

    def _after(self, lexeme: Lexeme, state: _ScanState) -> Boundary | None:
        if state.after is None or state.borrows_space or lexeme.counted or lexeme.shift:
            return state.after
        spaced = (target.after for target, charset in self._step(lexeme, state).items() if charset & _SPACE)
        if lexeme.column is None:
            return state.after._replace(lends_space=state.after.condition != ALWAYS and state.after in spaced)
        if lexeme.column:
            return state.after._replace(owes_space=True) if state.after in spaced else None
        return state.after

    def _find_step(self, lexeme: Lexeme, state: _ScanState) -> dict[_ScanState, charsets.Charset]:
        if state.then:
            return {state.then: _SPACE}
        self._states_left -= 1
        if self._states_left < 0:
            lexeme.place.refuse(
                f"the terminals need over {limits.LARK_STATES:,} states in all; use fewer or simpler ones"
            )
        matches, moves = state.ignored | state.own, defaultdict[_ScanState, charsets.Charset](int)
        sets = frozenset[int]().union(*[match.sets | self._simulator.sets(given) for match, given in matches])
        for code, block in self._simulator.blocks(sets) if matches else ():
            context = self._simulator.context(state.context, code)
            ignored, ready = self._moved(state.ignored, code, context)
            own, ends = self._moved(state.own, code, context)
            if ignored or ready or own or ends:
                target = self._state(lexeme, self._skipping(ignored, ready, context), own, ends, ready, context)
                moves[target] |= block
        if state.borrows_space and not sum(moves.values()) & _SPACE:
            moves[state._replace(borrows_space=False)] |= _SPACE
        return moves

    def _state(
        self, lexeme: Lexeme, ignored: _Matches, own: _Matches, ends: Condition, ready: Condition, context: Preceding
    ) -> _ScanState:
        """`ready` is the condition under which the terminal may begin here."""
        if ready:
            begun = self._simulator.start(lexeme.tree, lexeme.ending, context)
            own, ends = _merged([*own, (begun, ready)]), matching.either(ends, matching.both(ready, begun.ends))
        if lexeme.barrier is None:
            after = Boundary(ends, context) if ends else None
            return _ScanState(ignored, own, context if ignored or own else None, after)
        if lexeme.barrier is Barrier.FOREIGN and any(thread.in_lookahead for clause in ends for thread, _ in clause):
            raise matching.UnknownTextError
        holds_at_the_end = any(not any(holds for _, holds in clause) for clause in ends)
        return _ScanState(ignored, own, context, Boundary(context=None) if holds_at_the_end else None)

    def _find_skipping(self, ignored: _Matches, ready: Condition, context: Preceding) -> _Matches:
        """Adds the matches of ignored text that begin here, under the condition `ready`."""
        begun = [(self._simulator.start(each.tree, each.ending, context), ready) for each in self._ignored if ready]
        return _merged([*ignored, *begun])

    def _find_moved(self, matches: _Matches, code: int, context: Preceding) -> tuple[_Matches, Condition]:
        """Advances the matches past a character. Also returns the condition under which one of them ends there."""
        moved = [
            (self._simulator.advance(match, code, context), self._simulator.remainder(given, code, context))
            for match, given in matches
        ]
        return _merged(moved), matching.either(*[matching.both(given, match.ends) for match, given in moved])


def counts_far(tree: Tree) -> bool:
    return any(isinstance(part, Repeat) and (part.high or part.low) > _SMALL_COUNT for part in walk(tree))


def uncounted(tree: Tree, times: int = 1) -> Tree:
    """Puts `*` or `+` in place of each count too large to unroll. Returns `tree` itself if there is none."""
    if isinstance(tree, Repeat):
        is_large = times * (count := tree.high or tree.low or 1) > limits.LARK_COUNT
        item = uncounted(tree.item, times if is_large else times * count)
        if is_large:
            return replace(tree, item=item, low=min(tree.low, 1), high=None)
        return tree if item is tree.item else replace(tree, item=item)
    if isinstance(tree, Concat | Either):
        items = tuple([uncounted(item, times) for item in tree.items])
        return tree if items == tree.items else replace(tree, items=items)
    return tree


def _merged(matches: list[tuple[PartialMatch, Condition]]) -> _Matches:
    merged: dict[PartialMatch, Condition] = {}
    for match, given in matches:
        if match.threads and given:
            merged[match] = matching.either(merged[match], given) if match in merged else given
    return frozenset(merged.items())


@functools.cache
def _ending_in(text: str) -> Automaton:
    return automaton.from_tree(concat(ANYTHING, *map(one_of, text)))


@contextmanager
def _refusing(lexeme: Lexeme) -> Iterator[None]:
    try:
        yield
    except TooLargeError:
        lexeme.place.refuse(
            f"{lexeme.name} is too intricate for an automaton of {limits.LARK_TERMINAL_STATES:,} states; "
            "split it into a rule with simpler terminals"
        )
    except matching.UnknownTextError:
        lexeme.place.refuse(
            "a lookaround or an anchor can't see into a token, %json, %lark or %regex; put a string between them"
        )
