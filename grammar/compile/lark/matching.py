"""Follows `re.match` a character at a time, to find where it ends a terminal.

`re` tries the ways through a regex in a fixed order, and takes the first that succeeds. So a match in progress is a
list of threads in that order. One that reaches the end wins over those after it, and loses to any before it that goes
on to succeed. That depends on text that is yet to come, as a lookahead does, and both are kept as a *condition*.
"""

import enum
import functools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from maskloop import limits
from maskloop.grammar.compile.regular.automaton import TooLargeError
from maskloop.grammar.compile.regular.charsets import ALL, Charset, spans
from maskloop.grammar.compile.regular.tree import EMPTY, Ahead, Behind, Chars, Concat, Either, Repeat, Tree, walk


class MatchEnd(enum.Enum):
    """Where a terminal ends, of the places where it could."""

    AS_RE = enum.auto()
    ANYWHERE = enum.auto()
    EARLIEST = enum.auto()


@dataclass(frozen=True, eq=False, slots=True)
class MatchThread:
    """One way through a regex: `head`, which has been repeated `done` times, and then `rest`."""

    head: Tree
    done: int
    rest: "MatchThread | None"
    in_lookahead: bool


Condition = frozenset[frozenset[tuple[MatchThread, bool]]]
"""A test of the text to come. It holds if, in one of its sets, each thread succeeds or fails as its flag says."""
ALWAYS: Condition = frozenset({frozenset()})
NEVER: Condition = frozenset()
_Guarded = tuple[MatchThread, Condition]

Preceding = frozenset[tuple[int, ...]] | None
"""The prefixes of lookbehinds that the text so far ends with, as numbers of charsets, or None if that text is unknown.
A run of `_KNOWN` counts the characters read since unknown text, while a lookbehind could reach it."""

_KNOWN = -1


class UnknownTextError(Exception):
    """A lookaround reaches into text that no terminal matches."""


@dataclass(frozen=True, eq=False, slots=True)
class PartialMatch:
    """A match in progress. Each thread waits for a character, and counts only under its condition."""

    threads: tuple[_Guarded, ...]
    ends: Condition
    """The condition under which the terminal ends here."""
    ending: MatchEnd
    sets: frozenset[int]
    """The numbers of the charsets that the next character is tested against."""


def either(*conditions: Condition) -> Condition:
    clauses = NEVER.union(*conditions)
    if len(clauses) > limits.LARK_CHOICES:
        raise TooLargeError
    return frozenset(clause for clause in clauses if not any(other < clause for other in clauses))


def both(left: Condition, right: Condition) -> Condition:
    if ALWAYS in (left, right):
        return right if left == ALWAYS else left
    joined = (ours | theirs for ours in left for theirs in right)
    return either(frozenset(clause for clause in joined if len(dict(clause)) == len(clause)))


def negated(condition: Condition) -> Condition:
    failures = (frozenset(frozenset({(thread, not holds)}) for thread, holds in clause) for clause in condition)
    return functools.reduce(both, failures, ALWAYS)


class ReSimulator:
    """Matches the terminals of one grammar. Equal threads and equal matches are one object. Raises `TooLargeError`."""

    def __init__(self, trees: Iterable[Tree]) -> None:
        numbers: dict[Charset, int] = {}
        self._set_of: dict[Tree, int] = {}
        self._run_of: dict[Tree, tuple[int, ...]] = {}
        for part in (part for tree in trees for part in walk(tree)):
            if isinstance(part, Chars):
                self._set_of[part] = numbers.setdefault(part.charset, len(numbers))
            elif isinstance(part, Behind):
                self._run_of[part] = tuple(numbers.setdefault(charset, len(numbers)) for charset in part.run)
        self._charsets = list(numbers)
        self._starts = {run[:end] for run in self._run_of.values() for end in range(1, len(run) + 1)}
        self._longest = max(map(len, self._starts), default=0)
        self._watched = frozenset(number for run in self._starts for number in run)
        self._matches: dict[Hashable, PartialMatch] = {}
        self._match_end, self._lookahead_end = MatchThread(EMPTY, 0, None, False), MatchThread(EMPTY, 0, None, True)
        self.start = functools.cache(self._start)
        self.advance = functools.cache(self._advance)
        self.remainder = functools.cache(self._remainder)
        self.context = functools.cache(self._context)
        self.sets = functools.cache(self._sets)
        self.blocks = functools.cache(self._blocks)
        self._has = functools.cache(lambda number, code: bool(self._charsets[number] >> code & 1))
        self._then = functools.cache(lambda head, rest, done: MatchThread(head, done, rest, rest.in_lookahead))
        self._succeeds = functools.cache(self._find_succeeds)

    def _start(self, tree: Tree, ending: MatchEnd, context: Preceding) -> PartialMatch:
        return self._match([(self._then(tree, self._match_end, 0), ALWAYS)], ending, context)

    def _advance(self, match: PartialMatch, code: int, context: Preceding) -> PartialMatch:
        """Moves a match past a character. `context` is the one after that character."""
        moved = [
            (thread.rest, self.remainder(condition, code, context))
            for thread, condition in match.threads
            if thread.rest and self._has(self._set_of[thread.head], code)
        ]
        return self._match(moved, match.ending, context)

    def _remainder(self, condition: Condition, code: int, context: Preceding) -> Condition:
        """What a condition still requires once a character has been read."""

        def left(thread: MatchThread, holds: bool) -> Condition:
            reads = thread.rest and self._has(self._set_of[thread.head], code)
            succeeds = self._succeeds(thread.rest, context) if reads else NEVER
            return succeeds if holds else negated(succeeds)

        return either(*[functools.reduce(both, [left(*test) for test in clause], ALWAYS) for clause in condition])

    def _context(self, context: Preceding, code: int) -> Preceding:
        numbers = [number for number in self._watched if self._has(number, code)]
        starts = self._starts & {(*run, number) for run in [(), *(context or ())] for number in numbers}
        known = [()] if context is None else [run for run in context if run[0] == _KNOWN]
        return frozenset(starts | {(*run, _KNOWN) for run in known if len(run) + 1 < self._longest})

    def _sets(self, condition: Condition) -> frozenset[int]:
        return frozenset(self._set_of[thread.head] for clause in condition for thread, _ in clause)

    def _blocks(self, sets: frozenset[int]) -> list[tuple[int, Charset]]:
        """Groups the characters that these sets and the lookbehinds can't tell apart, each group with one member."""
        charsets = [self._charsets[number] for number in sorted(sets | self._watched)]
        singles = [charset for charset in charsets if charset > 0 and not charset & charset - 1]
        blocks = [ALL - sum(singles)]
        for charset in charsets:
            if charset < 0 or charset & charset - 1:
                blocks = [half for block in blocks for half in (block & charset, block & ~charset) if half]
        return [(spans(block)[0][0], block) for block in [*singles, *blocks] if spans(block)]

    def _match(self, threads: list[_Guarded], ending: MatchEnd, context: Preceding) -> PartialMatch:
        waiting: list[_Guarded] = []
        ends, still_open = NEVER, ALWAYS
        for thread, own in self._settled(threads, context):
            if not (condition := both(own, still_open)):
                continue
            if thread.rest:
                waiting.append((thread, condition))
            elif ending is MatchEnd.AS_RE:
                beaten = [negated(both(given, _test(earlier))) for earlier, given in waiting]
                ends = either(ends, functools.reduce(both, beaten, condition))
                still_open = both(still_open, negated(own))
            else:
                ends = either(ends, condition)
        if ending is MatchEnd.EARLIEST:
            waiting = [(thread, left) for thread, own in waiting if (left := both(own, negated(ends)))]
        key = tuple(waiting) if ending is MatchEnd.AS_RE else frozenset(waiting), ends, ending
        if key not in self._matches:
            sets = frozenset(self._set_of[thread.head] for thread, _ in waiting)
            sets = sets.union(*[self.sets(condition) for _, condition in waiting])
            self._matches[key] = PartialMatch(tuple(waiting), ends, ending, sets)
        return self._matches[key]

    def _find_succeeds(self, thread: MatchThread, context: Preceding) -> Condition:
        settled = list(self._settled([(thread, ALWAYS)], context))
        plain = frozenset(frozenset({(each, True)}) for each, given in settled if each.rest and given == ALWAYS)
        others = [both(given, _test(each)) for each, given in settled if not (each.rest and given == ALWAYS)]
        return either(plain, *others) if others else plain

    def _settled(self, threads: list[_Guarded], context: Preceding) -> Iterator[_Guarded]:
        """Runs each thread on to its next character, or to its end, in the order that `re` would get there."""
        pending = [(thread, condition, frozenset[Hashable]()) for thread, condition in reversed(threads)]
        seen: dict[Hashable, Condition] = {}
        while pending:
            thread, condition, begun = pending.pop()
            head, rest = thread.head, thread.rest
            waits = rest is None or isinstance(head, Chars)
            before = seen.get(key := thread if waits else (thread, begun), NEVER)
            seen[key] = either(before, condition) if before else condition
            if seen[key] == before:
                continue
            if waits or rest is None:
                yield thread, condition
            elif isinstance(head, Repeat):
                # `begun` has the repeats whose latest turn took no text, which `re` then ends.
                again = self._then(head.item, self._then(head, rest, head.counted(thread.done)), 0)
                if thread.done < head.low:
                    pending.append((again, condition, begun))
                    continue
                ways = [(rest, condition, begun - {(head, rest)})]
                if thread.done != head.high and (head, rest) not in begun:
                    ways.insert(head.lazy, (again, condition, begun | {(head, rest)}))
                pending += reversed(ways)
            elif isinstance(head, Either):
                pending += [(self._then(item, rest, 0), condition, begun) for item in reversed(head.items)]
            elif isinstance(head, Concat):
                for item in reversed(head.items):
                    rest = self._then(item, rest, 0)
                pending.append((rest, condition, begun))
            else:
                pending.append((rest, both(condition, self._asserted(head, context)), begun))

    def _asserted(self, head: Tree, context: Preceding) -> Condition:
        if isinstance(head, Ahead):
            ahead: Condition = self._succeeds(self._then(head.item, self._lookahead_end, 0), context)
            return ahead if head.holds else negated(ahead)
        run = self._run_of[head]
        if context is None or any(known[0] == _KNOWN and len(known) < len(run) for known in context):
            raise UnknownTextError
        return ALWAYS if isinstance(head, Behind) and (not run or run in context) == head.holds else NEVER


def _test(thread: MatchThread) -> Condition:
    """The condition that the thread succeeds."""
    return frozenset({frozenset({(thread, True)})}) if thread.rest else ALWAYS
