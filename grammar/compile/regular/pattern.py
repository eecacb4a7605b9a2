"""A user's regex, made ready for masks and for the final check. It is first respelt in the dialect of Python's `re`.

ECMA-262, the dialect of JSON Schema, resembles Python's but means other things: its `\\d` and `\\w` are ASCII, its `$`
never matches before a last newline, and `[]`, `[^]` and `{,3}` differ. Inline flags, `\\A`, `\\Z` and `(?P<name>` are
not part of it, but schemas have them and they mean only one thing, so they are kept.
"""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import regex

from maskloop import limits
from maskloop.grammar.compile.regular import automaton, charsets, parsing
from maskloop.grammar.compile.regular.automaton import Automaton, TooLargeError
from maskloop.grammar.compile.regular.tree import ANYTHING, EMPTY, Tree, asserts, padded


@dataclass(frozen=True, eq=False)
class Pattern:
    """`tree` matches whole texts: all that the pattern does and, unless it is `exact`, some more."""

    source: str
    tree: Tree
    exact: bool
    test: Callable[[str], object]
    """Tests a text by backtracking, where an automaton can't decide."""

    @functools.cached_property
    def automaton(self) -> Automaton | None:
        try:
            return automaton.from_tree(self.tree)
        except TooLargeError:
            return None

    @property
    def exact_as_rules(self) -> bool:
        """Whether rules written straight from `tree` are exact. They leave its anchors and lookarounds out."""
        return self.exact and not asserts(self.tree)

    def matches(self, text: str) -> bool:
        """Takes linear time if there is an exact automaton. Otherwise it may raise `TimeoutError`."""
        if self.automaton is None:
            return bool(self.test(text))
        return self.automaton.accepts(text) and (self.exact or bool(self.test(text)))


@functools.lru_cache(256)
def ecma(source: str, *, typed: bool = False) -> Pattern:
    """A schema's pattern, or a Python type's, which may match anywhere in the text. Raises `re.error`."""
    return _pattern(source, from_pydantic(source) if typed else from_ecma(source), ANYTHING, regex.search)


@functools.lru_cache(256)
def python(source: str) -> Pattern:
    """A regex that must match the whole text. Raises `re.error`."""
    return _pattern(source, from_python(source), EMPTY, regex.fullmatch)


def _pattern(source: str, respelt: str, padding: Tree, match: Callable[..., object]) -> Pattern:
    """Backtracks with `regex`, which unlike `re` can be given a time limit, and lets other threads run."""
    tree, exact = parsing.parse(respelt)
    plain = functools.cache(lambda: parsing.spelt_out(respelt))
    timed = functools.partial(match, concurrent=True)
    return Pattern(source, padded(tree, padding), exact, lambda s: timed(plain(), s, timeout=limits.PATTERN_SECONDS))


_PROPERTY = r"\\[pP](?:\{[\w=^ &-]+\}|[A-Z])"
_ESCAPE = (
    rf"{_PROPERTY}|\\u[dD][89abAB][0-9a-fA-F]{{2}}\\u[dD][c-fC-F][0-9a-fA-F]{{2}}|\\[ux]\{{[0-9a-fA-F]{{1,6}}\}}"
    r"|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\c[A-Za-z]|\\0[0-7]{0,2}|\\."
)
_CLASS = r"\[(?:[^\]\\]++|\\.)*+\]"
_PART = re.compile(rf"\\k<\w+>|\\[1-9]\d*|{_ESCAPE}|{_CLASS}|\(\?<(?=\w)|\(\?[a-z]*-?[a-z]*[:)]|\{{,|.", re.DOTALL)
_MEMBER = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_PYTHON_PART = re.compile(rf"{_PROPERTY}|\\.|\[\^?\]?(?:[^\]\\]++|\\.)*+\]|\(\?<(?=\w)", re.DOTALL)
_POSIX_CLASS = re.compile(r"\[:(alnum|alpha|blank|cntrl|digit|graph|lower|print|punct|space|upper|word|xdigit):\]")

_LINE_ENDS = charsets.of("\n\r\u2028\u2029")
_DIGIT = charsets.span(0x30, 0x39)
_SHORTHANDS = {
    "d": _DIGIT,
    "w": _DIGIT | charsets.span(0x41, 0x5A) | charsets.span(0x61, 0x7A) | charsets.of("_"),
    "s": _LINE_ENDS | charsets.span(0x2000, 0x200A) | charsets.of("\t\v\f \xa0\u1680\u202f\u205f\u3000\ufeff"),
}
_CONTROLS = {"a": "\a", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_BORROWED = {r"\z": r"\Z", "(?<": "(?P<"}
_RESPELT = _BORROWED | {r"\b": r"(?a:\b)", r"\B": r"(?a:\B)", r"\A": r"\A", r"\Z": r"\Z", "{,": r"\{,"}


def from_python(source: str) -> str:
    """Adds what users of the `regex` package expect: `\\p{...}`, `\\z` and `(?<name>`."""

    def inside(part: re.Match[str]) -> str:
        return charsets.members(_escaped(part[0])) if len(part[0]) > 2 else part[0]

    def respell(part: re.Match[str]) -> str:
        if part[0].startswith("["):
            _refuse_posix(part[0])
            return re.sub(rf"{_PROPERTY}|\\.", inside, part[0])
        return charsets.written(_escaped(part[0])) if part[0][1] in "pP" else _BORROWED.get(part[0], part[0])

    return _PYTHON_PART.sub(respell, source)


def from_ecma(source: str) -> str:
    """Raises `re.error`."""
    return "".join(_ecma_parts(source, unicode=False))


def from_pydantic(source: str) -> str:
    """Respells a pattern so that it suits both of Pydantic's engines, Rust's regex and `re`. Raises `re.error`."""

    def listed(posix: re.Match[str]) -> str:
        return charsets.members(charsets.matching(regex.compile(f"(?a)[{posix[0]}]+")))

    source = _POSIX_CLASS.sub(listed, source)
    if any(part.startswith("[") and re.search(r"(?<!\\)(&&|--|~~)\[", part) for part in _PART.findall(source)):
        raise re.error("operations on classes are not supported; list the characters")
    return "".join(_ecma_parts(source, unicode=True))


def _ecma_parts(source: str, *, unicode: bool) -> Iterator[str]:
    flags: list[set[str]] = [set()]  # For each open group.
    for part in _PART.findall(re.sub(r"^\^(\(\?[is]+\))", r"\1^", source)):  # Go lets flags follow the anchor.
        if part.startswith("("):
            added, _, removed = part[2:-1].partition("-")
            changed = (flags[-1] | set(added)) - set(removed)
            flags[len(flags) - part.endswith(")") :] = [changed]
        elif part == ")" and len(flags) > 1:
            flags.pop()

        if part in _RESPELT:
            yield _RESPELT[part]
        elif part == "." and "s" not in flags[-1]:
            yield charsets.written(~_LINE_ENDS)
        elif part == "$" and "m" not in flags[-1]:
            yield r"\Z"
        elif part.startswith("[") and len(part) > 1:
            yield _class(part, unicode)
        elif part.startswith(r"\k<"):
            yield f"(?({part[3:-1]})(?P={part[3:-1]}))"  # A group that was skipped matches the empty text.
        elif re.fullmatch(r"\\[1-9]\d*", part):
            yield f"(?({part[1:]}){part})"
        elif part.startswith("\\") and len(part) > 1:
            yield charsets.written(_escaped(part, unicode=unicode))
        else:
            yield part


def _class(source: str, unicode: bool) -> str:
    _refuse_posix(source)
    negated = source.startswith("[^")
    parts = _MEMBER.findall(source[1 + negated : -1])[::-1]
    charset = 0
    while parts:
        member = _escaped(parts.pop(), unicode=unicode, negated=negated)
        if len(parts) > 1 and parts[-1] == "-":
            _, last = parts.pop(), _escaped(parts.pop())
            if min(member, last) < 0 or member.bit_count() + last.bit_count() != 2:
                member |= charsets.of("-") | last  # As in `[\w-.]`.
            elif last < member:
                raise re.error(f"bad character range in {source[:40]}")
            else:
                member = charsets.span(member.bit_length() - 1, last.bit_length() - 1)
        charset |= member
    if negated and charsets.spans(charset):
        return f"[^{charsets.members(charset)}]"  # Case is folded before a class is negated.
    return charsets.written(charsets.ALL if negated else charset)


def _escaped(part: str, *, unicode: bool = False, negated: bool = False) -> charsets.Charset:
    """What one character or one escape stands for. `negated` says that it is in a negated class."""
    kind, body = part[1:2], part[2:]
    if not kind:
        return charsets.of(part)
    if kind.lower() in _SHORTHANDS:
        charset = _SHORTHANDS[kind.lower()]
        if unicode:  # Engines differ on these. Both must allow a character, and a digit must be ASCII.
            one, other = (charsets.matching(engine.compile(f"{part.lower()}+")) for engine in (re, regex))
            narrow = _DIGIT if kind in "dD" else one & other
            charset = narrow if kind.islower() != negated else one | other
        return charset if kind.islower() else ~charset
    if kind in "pP" and body:
        try:
            charset = charsets.matching(regex.compile(rf"\p{body}+"))
        except regex.error:
            raise re.error(f"unknown property {part}") from None
        return charset if kind == "p" else ~charset
    if kind in "ux" and body:
        high, *low = (int(digits, 16) for digits in body.strip("{}").split("\\u"))
        return 1 << (0x10000 + (high - 0xD800 << 10) + low[0] - 0xDC00 if low else high)
    if kind == "c" and body:
        return 1 << ord(body) % 32
    if kind == "0":
        return 1 << int(part[1:], 8)
    if kind.isascii() and kind.isalnum() and kind not in _CONTROLS:
        raise re.error(f"bad escape {part}")
    return charsets.of(_CONTROLS.get(kind, kind))


def _refuse_posix(source: str) -> None:
    if found := _POSIX_CLASS.search(source, 1):
        raise re.error(f"{found[0]} is a POSIX class, which this dialect reads as plain letters; list its characters")
