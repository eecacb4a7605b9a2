"""From rules over lexemes to rules over characters.

Where a terminal ends depends on the text after it, so each lexeme leaves a boundary that limits the next: after a
`NAME`, no letter. Boundaries are finitely many, so the language is still context-free. A rule is written once for each
boundary that it starts from and each set of them that it is to leave (the construction of Bar-Hillel). Boundaries are
told apart only where the lexemes that can come next read differently after them, so most rules are written once.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from maskloop import limits
from maskloop.grammar.compile.lark.lexemes import Boundary, Lexeme, Scanner
from maskloop.grammar.compile.lark.matching import ALWAYS, MatchEnd
from maskloop.grammar.compile.regular.writing import RuleWriter, wide_states
from maskloop.grammar.compile.rules import FinishedRules, Rules, Run, Symbol, literal

_Boundaries = frozenset[Boundary]


@dataclass(eq=False)
class _Phrase:
    """A lexeme, a rule, or the rest of an alternative. It stands only for those of its texts that hold a lexeme."""

    lexeme: Lexeme | None = None
    ways: list[tuple["_Phrase", "_Phrase | None"]] = field(default_factory=list)
    """The phrase's alternatives, each as a first part and the rest."""
    optional: bool = False
    first: frozenset[Lexeme] = frozenset()
    budget: str = ""
    users: list["_Phrase"] = field(default_factory=list)


class Boundaries:
    def __init__(self, rules: Rules, lexemes: Mapping[str, Lexeme], ignored: Sequence[Lexeme]) -> None:
        """`lexemes` maps each terminal of the grammar that is to be written to its lexeme."""
        self._rules, self._writer, self._lexemes = rules, RuleWriter(rules), lexemes
        self._scanner = Scanner(list(lexemes.values()), ignored)
        self._kinds: dict[Lexeme, list[Boundary]] = defaultdict(list)
        self._alike: dict[tuple[object, ...], Boundary] = {}
        self._ends: dict[tuple[_Phrase, Boundary], dict[Boundary, None]] = {}
        """For a phrase and the boundary before it, the boundaries that it can leave."""
        self._lexeme = functools.cache(self._write_lexeme)
        self._automata: dict[Hashable, int] = {}
        self._left_by: dict[Boundary, Lexeme] = {}
        self.slow: dict[Lexeme, None] = {}
        """The lexemes that have many states whose first mask takes long."""
        self.clash: tuple[Lexeme, Lexeme] | None = None
        """A lexeme and one that can never follow it, to explain a grammar that matches nothing."""

    def write(self, grammar: FinishedRules, start: Boundary) -> int | None:
        """Writes the grammar over characters. Returns its root rule, or None if it matches nothing."""
        root = _phrases(grammar, self._lexemes)
        ends = self._find_ends(root, start := self._like(root, start))
        for (phrase, before), afters in self._ends.items():
            if phrase.lexeme and phrase.lexeme.counted:
                self._check_stands_alone(phrase.lexeme, before, frozenset(afters))
        return self._rules.rule(self._run(root, start, ends)) if ends else None

    def _like(self, phrase: _Phrase, boundary: Boundary) -> Boundary:
        """Returns the first boundary seen after which the phrase has the same texts as after this one."""
        if (key := (phrase.first, boundary)) not in self._alike:
            kinds = tuple(self._kind(lexeme, boundary) for lexeme in phrase.first)
            self._alike[key] = self._alike.setdefault((tuple(phrase.first), kinds), boundary)
        return self._alike[key]

    def _kind(self, lexeme: Lexeme, boundary: Boundary) -> Boundary:
        if (key := (lexeme, boundary)) not in self._alike:
            known = self._kinds[lexeme]
            same = next((each for each in known if self._scanner.reads_alike(lexeme, each, boundary)), None)
            known += [] if same else [boundary]
            self._alike[key] = same or boundary
        return self._alike[key]

    def _find_ends(self, root: _Phrase, start: Boundary) -> _Boundaries:
        """Fills `_ends`. Rules recurse, so each is visited again whenever one that it uses has gained a boundary."""
        pending = deque([(root, start)])
        queued = set(pending)
        readers: dict[tuple[_Phrase, Boundary], dict[tuple[_Phrase, Boundary], None]] = defaultdict(dict)
        self._ends[root, start] = {}

        def ends(phrase: _Phrase, before: Boundary) -> Iterable[Boundary]:
            if (used := (phrase, self._like(phrase, before))) not in self._ends:
                self._ends[used] = dict.fromkeys(self._lexeme_ends(phrase.lexeme, used[1]) if phrase.lexeme else ())
                queue([] if phrase.lexeme else [used])
            readers[used][key] = None
            return self._ends[used]

        def queue(keys: Iterable[tuple[_Phrase, Boundary]]) -> None:
            pending.extend(fresh := [each for each in keys if each not in queued])
            queued.update(fresh)

        while pending:
            queued.remove(key := pending.popleft())
            found: list[Boundary] = []
            for head, tail in key[0].ways:
                middles = ends(head, key[1])
                found += [end for middle in middles for end in ends(tail, middle)] if tail else middles
            if not self._ends[key].keys() >= set(found):
                self._ends[key] |= dict.fromkeys(found)
                queue(readers[key])
        return frozenset(self._ends[root, start])

    def _lexeme_ends(self, lexeme: Lexeme, before: Boundary) -> list[Boundary]:
        ends = self._scanner.ends(lexeme, before)
        self._left_by = dict.fromkeys(ends, lexeme) | self._left_by
        if not ends and before in self._left_by and self._scanner.ends(lexeme, Boundary()):
            self.clash = self.clash or (self._left_by[before], lexeme)
        return ends

    def _reached(self, phrase: _Phrase, before: Boundary, afters: _Boundaries) -> _Boundaries:
        return afters.intersection(self._ends[phrase, self._like(phrase, before)])

    def _run(self, phrase: _Phrase, before: Boundary, afters: _Boundaries) -> Run:
        """The symbols for the phrase's texts that leave one of `afters`. There must be some such text."""
        key = phrase, before, afters = phrase, self._like(phrase, before), self._reached(phrase, before, afters)
        if phrase.lexeme:
            return self._lexeme(phrase.lexeme, before, afters)
        if len(phrase.ways) == 1 and phrase.ways[0][0].lexeme and not (phrase.ways[0][1] or phrase.budget):
            return self._run(phrase.ways[0][0], before, afters)
        rule = self._rules.later(key, lambda: self._alternatives(phrase, before, afters))
        return (self._rules.budgeted(phrase.budget, (rule,)) if phrase.budget else rule,)

    def _alternatives(self, phrase: _Phrase, before: Boundary, afters: _Boundaries) -> Iterator[Run]:
        for head, tail in phrase.ways:
            if tail is None:
                if self._reached(head, before, afters):
                    yield self._run(head, before, afters)
                continue
            middles = defaultdict(set)
            for middle in self._ends[head, self._like(head, before)]:
                middles[self._like(tail, middle)].add(middle)
            for middle, group in middles.items():
                if self._reached(tail, middle, afters):
                    yield *self._run(head, before, frozenset(group)), *self._run(tail, middle, afters)

    def _write_lexeme(self, lexeme: Lexeme, before: Boundary, afters: _Boundaries) -> Run:
        if lexeme.texts:
            texts = [text for text, after in self._scanner.spelt(lexeme, before).items() if after in afters]
            return literal(texts[0]) if len(texts) == 1 else (self._rules.words([(text, ()) for text in texts]),)
        if lexeme.counted:
            self._check_stands_alone(lexeme, before, afters)
            return self._writer.tree(lexeme.counted)
        automaton = self._scanner.automaton(lexeme, before, afters)
        if wide_states(automaton) > limits.SLOW_STATES:
            self.slow[lexeme] = None
        if automaton.states == ((True, {}),):
            return lexeme.foreign
        # A lexeme often has the same texts after different boundaries. One rule then serves, and so do its masks.
        key = tuple((accepts, *edges.items()) for accepts, edges in automaton.states)
        if key not in self._automata:
            self._automata[key] = self._writer.automaton(automaton)
        return self._automata[key], *lexeme.foreign

    def _check_stands_alone(self, lexeme: Lexeme, before: Boundary, afters: _Boundaries) -> None:
        """Counts that are not unrolled are exact only if the lexeme neither limits its neighbours nor is limited."""
        plain, automaton = replace(lexeme, ending=MatchEnd.ANYWHERE), self._scanner.automaton(lexeme, before, afters)
        every = self._scanner.automaton(plain, Boundary(), frozenset(self._scanner.ends(plain, Boundary())))
        next_ones = ((each, end) for end in afters for each in self._lexemes.values() if (each, end) in self._alike)
        if (every - automaton).states or not all(
            self._scanner.reads_alike(each, end, end._replace(condition=ALWAYS)) for each, end in next_ones
        ):
            lexeme.place.refuse(
                f"{lexeme.name} has a count over {limits.LARK_COUNT:,}, and where it begins or ends depends on its "
                "neighbours; lower the count, or put a character that it can't match on each side"
            )


def _phrases(grammar: FinishedRules, lexemes: Mapping[str, Lexeme]) -> _Phrase:
    """Splits a grammar's alternatives into phrases of two parts, and returns the root's phrase."""
    symbols: dict[Symbol, _Phrase] = {name: _Phrase(each, first=frozenset({each})) for name, each in lexemes.items()}
    symbols |= {rule: _Phrase(budget=grammar.budgets.get(rule, "")) for rule in grammar.bodies}
    rests: dict[tuple[_Phrase, _Phrase], _Phrase] = {}
    for rule, body in grammar.bodies.items():
        symbols[rule].optional = () in body
        for run in filter(None, body):
            tail = symbols[run[-1]] if len(run) > 1 else None
            for symbol in reversed(run[1:-1]):
                way = symbols[symbol], tail or symbols[symbol]
                tail = rests.setdefault(way, _Phrase(ways=[way]))
            symbols[rule].ways.append((symbols[run[0]], tail))
    phrases = [*symbols.values(), *rests.values()]
    for phrase in phrases:
        for part in {part for way in phrase.ways for part in way if part}:
            part.users.append(phrase)
    _spread([phrase for phrase in phrases if phrase.optional], _becomes_optional)
    for phrase in phrases:
        shorter = [(head, None) for head, tail in phrase.ways if tail and tail.optional]
        shorter += [(tail, None) for head, tail in phrase.ways if tail and head.optional]
        phrase.ways = [way for way in dict.fromkeys([*phrase.ways, *shorter]) if way != (phrase, None)]
    _spread([phrase for phrase in phrases if phrase.lexeme], _gains_first)
    return symbols[grammar.root]


def _spread(changed: list[_Phrase], changes: Callable[[_Phrase], bool]) -> None:
    while changed:
        users = dict.fromkeys(user for each in changed for user in each.users)
        changed = list(filter(changes, users))


def _becomes_optional(phrase: _Phrase) -> bool:
    was = phrase.optional
    phrase.optional |= any(head.optional and (tail is None or tail.optional) for head, tail in phrase.ways)
    return phrase.optional != was


def _gains_first(phrase: _Phrase) -> bool:
    was = phrase.first
    phrase.first = was.union(*[head.first for head, _ in phrase.ways])
    return len(phrase.first) > len(was)
