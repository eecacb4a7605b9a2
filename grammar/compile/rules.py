"""A context-free grammar under construction, and its text in xgrammar's EBNF.

A symbol is a rule's number, or a terminal as xgrammar spells it. Rules with equal bodies are one rule. `finish`
drops every alternative that can't end, so masks never lead a model into a dead end.
"""

import os.path
import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from maskloop.errors import ConstraintError
from maskloop.grammar.spec.bounds import SourcePosition
from maskloop.types import Rule

T = TypeVar("T")
Symbol = int | str
Run = tuple[Symbol, ...]
"""One alternative: symbols in a row."""

_UNSAFE = re.compile(r"[^ !#-\[\]-~]")
_TOKEN_IDS = re.compile(r"<\[(?:\*|(\^?)(\d{1,10}(?:-\d{1,10})?(?:,\d{1,10}(?:-\d{1,10})?)*))\]>")
_UNROLLED = 128
"""Up to this count, each repeat of a terminal is a state of its own, whose mask xgrammar keeps."""
_LARGEST_COUNT = 2**31 - 2


def spelt(code: int) -> str:
    """Spells a character so that it is safe in a text or a class, for `re` and for xgrammar alike."""
    if code < 128 and chr(code).isalnum():
        return chr(code)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def literal(text: str) -> Run:
    return ('"' + _UNSAFE.sub(lambda unsafe: spelt(ord(unsafe[0])), text) + '"',) if text else ()


def reachable(starts: Iterable[T], following: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Yields `starts`, then all that `following` leads to from them, breadth first and once each."""
    seen = set(found := list(dict.fromkeys(starts)))
    for each in found:
        yield each
        found += (fresh := [other for other in dict.fromkeys(following(each)) if other not in seen])
        seen.update(fresh)


class Rules:
    def __init__(self, prefix: str = "") -> None:
        """Grammars with different prefixes can be joined. One calls another by the terminal `<prefix>root`."""
        self._prefix = prefix
        self._bodies: list[tuple[Run, ...]] = []
        self._numbers: dict[Hashable, int] = {}
        self._chains: dict[str, list[Run]] = defaultdict(lambda: [()])
        """`_chains[terminal][n]` matches up to `n` of that terminal."""
        self._needs: dict[int, set[int]] = {}
        self._budgets: dict[int, str] = {}
        self._pending: deque[tuple[int, Callable[[], Iterable[Run]]]] = deque()

    def rule(self, *alternatives: Run) -> int:
        """Returns the rule with these alternatives. One with none matches nothing."""
        if alternatives not in self._numbers:
            self._numbers[alternatives] = len(self._bodies)
            self._bodies.append(alternatives)
        return self._numbers[alternatives]

    def later(self, key: Hashable, body: Callable[[], Iterable[Run]]) -> int:
        """The rule known by `key`. `finish` asks for its body once, so rules can recurse without Python recursing."""
        if (None, key) not in self._numbers:
            self._numbers[None, key] = len(self._bodies)
            self._pending.append((len(self._bodies), body))
            self._bodies.append(())
        return self._numbers[None, key]

    def needs(self, rule: int, others: Iterable[int]) -> None:
        """`rule` is dropped unless all of the others can end, even if its alternatives could do without them."""
        self._needs[rule] = set(others)

    def budgeted(self, budget: str, *alternatives: Run) -> int:
        """A rule that xgrammar ends once it has spent its `budget`, such as `[max_tokens=8]`."""
        rule = self.later((budget, alternatives), lambda: alternatives)
        self._budgets[rule] = budget
        return rule

    def shared(self, *alternatives: Run) -> int:
        """A rule that is never inlined. xgrammar copies a rule with only terminals into each rule that it begins."""
        return self.rule((self.rule(*alternatives),))

    def token(self, allowed: frozenset[int], tokens: Sequence[bytes] | None) -> int:
        """The rule for one token of a set. It lists whichever are fewer, the allowed tokens or the others."""
        others = set(range(len(tokens or ()))) - allowed
        macro, listed = ("ExcludeToken", others) if 0 < len(others) < len(allowed) else ("Token", allowed)
        return self.rule((f"{macro}({', '.join(map(str, sorted(listed)))})",))

    def words(self, entries: Iterable[tuple[str, Run]]) -> int:
        """A choice of texts, each followed by its symbols. It is a trie, as each open alternative slows a mask."""

        def body() -> Iterable[Run]:
            groups = defaultdict(list)
            for text, tail in entries:
                groups[text[:1]].append((text, tail))
            yield from (tail for _, tail in groups.pop("", ()))
            for group in groups.values():
                stem = os.path.commonprefix([text for text, _ in group])  # noqa: RUF071
                rest = [(text[len(stem) :], tail) for text, tail in group]
                yield (*literal(stem), *(group[0][1] if len(group) == 1 else [self.words(rest)]))

        return self.later(object(), body)

    def loop(self, *alternatives: Run) -> int:
        """Any number of the alternatives. xgrammar has a fast path for a class that is followed by its own rule."""
        runs = [run for run in alternatives if run]
        rule: int = self.later(("loop", alternatives), lambda: [(), *((*run, rule) for run in runs)])
        return rule

    def repeat(self, symbol: Symbol, low: int, high: int | None) -> Run:
        """`symbol`, from `low` to `high` times. A rule takes room in proportion to the logarithm of the counts."""
        if high is None:
            return (*self.repeat(symbol, low, low), self.loop((symbol,)))
        if low > high:
            return (self.rule(),)
        if isinstance(symbol, int):
            blocks = (self._block(symbol, power) for power in range(low.bit_length()) if low >> power & 1)
            return (*blocks, *self._fewer(symbol, min(high - low, _LARGEST_COUNT) + 1))
        if low > _LARGEST_COUNT:
            return self.repeat(self.rule((symbol,)), low, high)
        if high > _UNROLLED:
            return (f"{symbol}{{{low},{min(high, _LARGEST_COUNT)}}}",)
        chain = self._chains[symbol]
        while len(chain) <= high - low:
            chain.append((self.rule((), (symbol, *chain[-1])),))
        return (symbol,) * low + chain[high - low]

    def finish(self, root: int) -> "FinishedRules":
        while self._pending:
            number, body = self._pending.popleft()
            self._bodies[number] = tuple(dict.fromkeys(body()))
        prefix, budgets = self._prefix, self._budgets
        calls = [[{symbol for symbol in run if type(symbol) is int} for run in body] for body in self._bodies]
        for rule, others in self._needs.items():
            calls[rule] = [called | others for called in calls[rule]]
        productive = productive_rules(calls)
        used, bodies = {root} & productive, defaultdict(list)
        # xgrammar gives wrong masks for a root rule that refers to itself.
        lines = [f"{prefix}root ::= {prefix}r{root}"]
        pending = list(used)
        while pending:
            number = pending.pop()
            for run, called in zip(self._bodies[number], calls[number], strict=True):
                if called <= productive:
                    pending += called - used
                    used |= called
                    bodies[number].append(run)
            runs = [" ".join([s if isinstance(s, str) else f"{prefix}r{s}" for s in run]) for run in bodies[number]]
            lines.append(f"{prefix}r{number}{budgets.get(number, '')} ::= " + " | ".join(run or '""' for run in runs))
        return FinishedRules("\n".join(lines), root, bodies, budgets, productive, used, prefix)

    def _block(self, symbol: int, power: int) -> int:
        for _ in range(power):
            symbol = self.rule((symbol, symbol))
        return symbol

    def _fewer(self, symbol: int, count: int) -> Run:
        if count == 1:
            return ()
        power = (count - 1).bit_length() - 1
        head = self._fewer(symbol, 1 << power)
        tail = head if count == 2 << power else self._fewer(symbol, count - (1 << power))
        return (self.rule(head, (self._block(symbol, power), *tail)),)


@dataclass(frozen=True)
class FinishedRules:
    """`productive` rules match some text. `used` ones are productive, and can be reached from the root."""

    text: str
    root: int
    bodies: dict[int, list[Run]]
    """For each rule that is used, the alternatives that can end."""
    budgets: dict[int, str]
    productive: set[int]
    used: set[int]
    prefix: str

    def name(self, rule: int) -> str:
        return f"{self.prefix}r{rule}"


def productive_rules(calls: list[list[set[int]]]) -> set[int]:
    """Finds the rules that match some text, in linear time. `calls[rule][alternative]` has the rules that it calls."""
    waiting = defaultdict(list)
    productive: set[int] = set()
    found = []
    for number, body in enumerate(calls):
        if any(map(productive.issuperset, body)):
            productive.add(number)
            found.append(number)
            continue
        for called in body:
            missing = called - productive
            for call in missing:
                waiting[call].append((number, missing))
    while found:
        call = found.pop()
        for number, missing in waiting.pop(call, ()):
            missing.remove(call)
            if not missing and number not in productive:
                productive.add(number)
                found.append(number)
    return productive


@dataclass(frozen=True)
class Lowered:
    grammar: str
    """The grammar in xgrammar's EBNF or, for a structural tag, in xgrammar's serialised form."""
    enforced: tuple[Rule, ...]
    checked_after: tuple[Rule, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def repairable(self) -> bool:
        """Whether a worker can check some unmasked rule. A Pydantic validator runs only in the caller's process."""
        return any(rule.keyword == "regex" or rule.pointer.endswith(f"/{rule.keyword}") for rule in self.checked_after)


class NeedsModelError(ConstraintError):
    """The grammar names tokens, so it can't be lowered without a model's vocabulary."""


def token_ids(written: str, tokens: Sequence[bytes] | None, place: SourcePosition) -> frozenset[int]:
    """The tokens with text that `<text>`, `<[1,3-8]>`, `<[^1]>` or `<[*]>` allows. In GBNF, a leading `!` negates."""
    negated, written = written.startswith("!"), written.removeprefix("!")
    if tokens is None:
        place.refuse(f"{written} names a token, so checking it needs a model", NeedsModelError)
    if listed := _TOKEN_IDS.fullmatch(written.replace(" ", "")):
        ends = [[int(end) for end in text.split("-")] for text in listed[2].split(",")] if listed[2] else []
        if any(pair[0] > pair[-1] or pair[-1] >= len(tokens) for pair in ends):
            place.refuse(f"{written} is not among the model's {len(tokens):,} tokens")
        named = {token for pair in ends for token in range(pair[0], pair[-1] + 1)}
        negated ^= listed[1] != ""
    else:
        text = written.encode()
        named = {token for token, piece in enumerate(tokens) if piece == text}
    allowed = set(range(len(tokens))) - named if negated and (named or listed) else named
    if not (usable := frozenset(token for token in allowed if tokens[token])):
        place.refuse(f"{written} is not a token with text; special tokens have none, and can't be produced")
    return usable
