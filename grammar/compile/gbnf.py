"""Reads llama.cpp's GBNF into rules, a little more forgivingly: a name may have underscores, any punctuation may be
escaped, and a rule goes on until the next one starts, however its lines are broken."""

import re
from collections.abc import Iterator, Sequence
from typing import NoReturn

from maskloop.errors import ConstraintError
from maskloop.grammar.compile.regular import charsets, writing
from maskloop.grammar.compile.regular.tree import QUANTIFIERS, Chars, Either, Repeat, Symbols, Tree, concat
from maskloop.grammar.compile.rules import token_ids
from maskloop.grammar.spec.bounds import SourcePosition

_TOKEN = re.compile(
    r"""(?P<space>(?:\s|\#[^\r\n]*)++)
      | (?P<head>[\w-]++(?=\s*::=)) | (?P<name>[\w-]++)
      | (?P<text>"(?:[^"\\]++|\\.)*+") | (?P<class>\[(?:[^\]\\]++|\\.)*+\])
      | (?P<count>\{\s*\d{0,10}\s*(?:,\s*\d{0,10}\s*)?\}|[*+?])
      | (?P<token>!?<[^>\n]*>) | (?P<mark>::=|.)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\.|.", re.DOTALL)
_CONTROLS = {"t": "\t", "r": "\r", "n": "\n"}


class GbnfParser:
    def __init__(self, text: str, writer: writing.RuleWriter, tokens: Sequence[bytes] | None) -> None:
        self._text, self._writer, self._rules, self._tokens = text, writer, writer.rules, tokens
        self._ahead = [part for part in _TOKEN.finditer(text) if part.lastgroup != "space"][::-1]
        self._bodies: dict[str, Tree] = {}
        self._uses: dict[str, re.Match[str]] = {}

    def root(self) -> int:
        """Adds the grammar to the rules, and returns its root. Raises `ConstraintError`."""
        while self._ahead:
            head = self._ahead.pop()
            if head.lastgroup != "head":
                self._refuse(head, f'expected a rule, as in name ::= "text", but found {head[0]!r:.40}')
            if head[0] in self._bodies:
                self._refuse(head, f'the rule "{head[0]}" is defined twice; join the two with |')
            self._ahead.pop()
            self._bodies[head[0]] = self._alternatives()
        if "root" not in self._bodies:
            raise ConstraintError('the grammar\'s rule "root" is not found; the answer starts there, so add it')
        for name, use in self._uses.items():
            if name not in self._bodies:
                self._refuse(use, f'the rule "{name}" is not defined')
        return self._named("root")

    def _named(self, name: str) -> int:
        return self._rules.later(name, lambda: self._writer.alternatives(self._bodies[name]))

    def _alternatives(self) -> Tree:
        options = [concat(*self._items())]
        while self._takes("|"):
            options.append(concat(*self._items()))
        return Either(tuple(options))

    def _items(self) -> Iterator[Tree]:
        while self._ahead and self._ahead[-1].lastgroup != "head" and self._ahead[-1][0] not in ("|", ")"):
            item = self._item(self._ahead.pop())
            while self._ahead and self._ahead[-1].lastgroup == "count":
                item = Symbols(self._writer.tree(item)) if isinstance(item, Repeat) else item  # Counts can pile up.
                item = Repeat(item, *self._count(self._ahead.pop()))
            yield item

    def _item(self, part: re.Match[str]) -> Tree:
        match part.lastgroup, part[0]:
            case "name", name:
                self._uses.setdefault(name, part)
                return Symbols((self._named(name),))
            case "text", text:
                characters = (self._character(part, each) for each in _CHARACTER.findall(text[1:-1]))
                return Symbols(self._writer.text("".join(characters)))
            case "class", _:
                return Chars(self._class(part))
            case "token", _:
                ids = token_ids(part[0], self._tokens, SourcePosition(self._text, part.start()))
                return Symbols((self._rules.token(ids, self._tokens),))
            case _, ".":
                return Chars(charsets.ALL)
            case _, "(":
                inner = self._alternatives()
                return inner if self._takes(")") else self._refuse(part, "this ( is never closed")
            case _, '"' | "[":
                self._refuse(part, f"this {part[0]} is never closed")
        return self._refuse(part, f"expected a text, a class, a name or a group, but found {part[0]!r:.40}")

    def _count(self, part: re.Match[str]) -> tuple[int, int | None]:
        if part[0] in QUANTIFIERS:
            return QUANTIFIERS[part[0]]
        low, comma, high = (text.strip() for text in part[0][1:-1].partition(","))
        if not (low or high) or (high and int(low or 0) > int(high)):
            self._refuse(part, f"{part[0]} is no count; write {{2}}, {{2,}} or {{2,5}}")
        return int(low or 0), int(high) if high else None if comma else int(low)

    def _class(self, part: re.Match[str]) -> charsets.Charset:
        negated = part[0].startswith("[^")
        members = _CHARACTER.findall(part[0][1 + negated : -1])[::-1]
        charset = 0
        while members:
            low = high = self._character(part, members.pop())
            if len(members) > 1 and members[-1] == "-":
                _, high = members.pop(), self._character(part, members.pop())
            if low > high:
                self._refuse(part, f"the range from {low!r} to {high!r} runs backwards")
            charset |= charsets.span(ord(low), ord(high))
        return ~charset if negated else charset

    def _character(self, part: re.Match[str], written: str) -> str:
        if len(written) > 2:
            code = int(written[2:], 16)
            if code <= 0x10FFFF and (part.lastgroup == "class" or not 0xD800 <= code <= 0xDFFF):
                return chr(code)
        elif len(written) == 1 or not written[1].isalnum():
            return written[-1]
        elif written[1] in _CONTROLS:
            return _CONTROLS[written[1]]
        return self._refuse(part, f"{written} is not an escape that GBNF has, or not a character")

    def _takes(self, mark: str) -> bool:
        return bool(self._ahead and self._ahead[-1][0] == mark and self._ahead.pop())

    def _refuse(self, part: re.Match[str], problem: str) -> NoReturn:
        SourcePosition(self._text, part.start()).refuse(problem)
