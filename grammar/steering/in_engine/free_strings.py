"""Free JSON strings: where the model forgets an escape, the escape is written for it.

Whole-value scores favour short values, so free strings are not searched, and stay token by token. Their usual faults
are of spelling: a raw line break, a backslash copied from the prompt, or a quote that isn't meant to end the string.
Whether a quote ends the string is told by the prompt, and by what the model wants next.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from maskloop.grammar.match.answers.scanning import parsed
from maskloop.grammar.protocol import FREE_POSITION, Slot
from maskloop.grammar.steering.in_engine import inquiry, respelling
from maskloop.grammar.steering.in_engine.context import AnswerContext
from maskloop.grammar.steering.in_engine.inquiry import CLEAR, SURE, Path, Reconsidering, Revision, Seen

_LONGEST_ESCAPE = len(rb"\u0000")
_ESCAPE_START = re.compile(rb"\\.", re.DOTALL)
_TOKENS_FROM_QUOTE = 3
"""The most tokens, from a quote on, that are read to see what follows it."""
_SURE_OF_WORD, _END_RULED_OUT = 0.5, 0.01
"""A string goes on past a quote if the model is this sure of a word next, or gives its end less than this."""
_ESCAPE = rb'\\["\\/bfnrt]|\\u[0-9a-fA-F]{4}'
_PART = re.compile(_ESCAPE + rb"|\\(?:u[0-9a-fA-F]{0,3})?\Z|.", re.DOTALL)
_BODY = re.compile(rb'(?:[^"\\]|\\.)*+', re.DOTALL)
_AFTER_STRING = re.compile(rb'\s*(?:\Z|[]}:"`]|,\s*(?:\Z|[]"{}[\d-]|true|false|null))')
_IN_JSON = re.compile(rb'(?:"\s*[:,]|\[)\s*"((?:[^"\\\n]|%s)*+)(?=")' % _ESCAPE)
_CONTEXT, _LEAST_CONTEXT = 12, 3
"""The bytes before a quote or a backslash that must match, for a place in the prompt to count as its source."""
_PLACES = 16
"""The most places in the prompt that are tried as the source."""


class Escaped(NamedTuple):
    text: bytes
    ends: bool
    """The string ends after the text."""


class FreeStrings:
    """Watches one answer's free strings. Each method examines the token that was last added to `written`."""

    def __init__(self, context: AnswerContext, written: inquiry.WrittenText) -> None:
        self._context = context
        self._written = written
        self._ended: tuple[int, int] | None = None
        """If the last token ended a string: the offsets of that token, and of the quote in it."""
        self._backslash: int | None = None
        """The offset of a backslash whose escape may be unfinished."""

    @property
    def held_from(self) -> int | None:
        """The first token that may yet be respelt."""
        offset = self._backslash if self._backslash is not None else self._ended and self._ended[0]
        return None if offset is None else max(self._written.token_at(offset), 0)

    def forget(self) -> None:
        self._ended = self._backslash = None

    def watch(self, slot: Slot, seen: Seen) -> Reconsidering | None:
        text, piece = self._written.text, self._context.piece(seen.token)
        recent = max(len(text) - _LONGEST_ESCAPE, self._written.last_start - slot.escape)
        self._backslash = at if (at := text.find(b"\\", recent)) >= 0 else None
        if slot.escape or b"\\" in piece or b'"' in piece or seen.wishes_above(CLEAR):
            return self._examine(slot, seen)
        return None

    def if_it_went_on(self, seen: Seen) -> Reconsidering | None:
        """A model that wants a word after a string's closing quote meant that quote as part of the string."""
        ended, written = self._ended, self._written
        self.forget()
        if ended is None or not seen.wishes_above(SURE):
            return None
        _, quote = ended
        wish, after = self._context.piece(seen.own), written.between(quote + 1, written.last_start)
        is_bare_key = after.strip() == b"," and not wish[:1].isspace()
        if is_bare_key or may_follow_string(after + wish):
            return None
        return self._rewrite(quote, escaped(b'"' + after, quotes_end=False))

    def respell(self, slot: Slot, seen: Seen) -> Reconsidering:
        """Escape a backslash that was copied from the prompt, or whatever made the model's wish illegal."""
        written, context = self._written, self._context
        end, is_wished = written.last_start, seen.wishes_above(CLEAR)
        start = end - slot.escape
        own = written.between(start, end) + context.piece(seen.own if is_wished else seen.token)
        for found in _ESCAPE_START.finditer(own):
            before = written.between(end - slot.size + 1, start) + own[: found.start()]
            if copies_backslash(before, found[0], context.prompt, self._prompt_strings):
                rest = own[found.start() :].partition(b'"')[0].replace(b"\\", b"\\\\")
                return (yield from self._rewrite(start, escaped(own[: found.start()] + rest, quotes_end=True)))
        both_end = None not in map(closing_quote, (own, written.between(start)))
        # A model that wants a line break just after an escaped one doesn't read it as one, and would never stop.
        if not is_wished or both_end or (own.startswith(b"\n") and written.text.endswith(rb"\n", 0, start)):
            return None
        if own.startswith(b"\\'") and b"\\'" not in context.prompt:  # Other languages escape an apostrophe.
            return (yield from self._rewrite(start, escaped(own[1:], quotes_end=True)))
        if not context.piece(seen.own):  # A model that would stop has nothing more to say in the string.
            return (yield from self._rewrite(start, Escaped(b"\\\\" * (own == b"\\"), ends=True)))
        spelt = escaped(own, quotes_end=not self._may_be_inner(slot, own))
        return None if spelt == (own, False) else (yield from self._rewrite(start, spelt))

    def _examine(self, slot: Slot, seen: Seen) -> Reconsidering:
        """Respell the token if it needs that. Otherwise, if it has a quote, decide whether that ends the string."""
        written, context = self._written, self._context
        if revision := (yield from self.respell(slot, seen)):
            return revision
        start = written.last_start - slot.escape
        quote = closing_quote(taken := written.between(start))
        wished = taken[: slot.escape] + context.piece(seen.own)
        if seen.wishes_above(CLEAR) and None in (quote, closing_quote(wished)):
            written.mark(written.last_start)
        if quote is None:
            return None
        # Pooling may have joined the model's own quote to the comma that the layout has next.
        token, own = (seen.token, taken) if closing_quote(wished) is None else (seen.own, wished)
        if not self._may_be_inner(slot, own):
            self._ended = (start, start + quote) if taken[quote + 1 :].strip() in (b"", b",") else None
            return None
        rest = own[(closing_quote(own) or 0) + 1 :]
        if may_follow_string(rest) and not (yield from self._goes_on(token, rest)):
            return None
        if not (revision := (yield from self._rewrite(start, escaped(own, quotes_end=False)))):
            written.mark(written.last_start)
        return revision

    def _goes_on(self, token: int, after_quote: bytes) -> inquiry.Inquiry[bool]:
        """Whether, after a token with a quote, the model goes on with its text rather than with the JSON around it."""
        context, start = self._context, len(self._written) - 1
        path: Path = (token,)
        odds: list[inquiry.Floats] = []

        def read(at: Path, logits: inquiry.Logits) -> None:
            odds.append(context.model.odds(start, at, logits, FREE_POSITION).own)

        yield inquiry.Probe(start, [inquiry.Branch(path)], read)
        # A space or a comma could belong to either, so read past it.
        while len(path) < _TOKENS_FROM_QUOTE and context.piece(likeliest := int(odds[-1].argmax())) in (b" ", b","):
            path, after_quote = (*path, likeliest), after_quote + context.piece(likeliest)
            yield inquiry.Probe(start, [inquiry.Branch(path)], read)
        chances = np.exp(odds[-1])
        likely = np.flatnonzero(chances > _END_RULED_OUT / 100).tolist()
        ends = [each for each in likely if may_follow_string(after_quote + context.piece(each))]
        is_sure_of_word = chances.max() > _SURE_OF_WORD and chances.argmax() not in ends
        return bool(chances[ends].sum() < _END_RULED_OUT or is_sure_of_word)

    @cached_property
    def _prompt_strings(self) -> list[int]:
        return json_strings(self._context.prompt)

    def _may_be_inner(self, slot: Slot, own: bytes) -> bool:
        """Whether `own`, in place of the last token and its escape, has a quote that might belong inside the string."""
        if (quote := closing_quote(own)) is None:
            return False
        end = self._written.last_start
        before = self._written.between(end - slot.size + 1, end - slot.escape) + own[:quote]
        return may_be_inner_quote(before, self._context.prompt)

    def _rewrite(self, offset: int, spelt: Escaped) -> Reconsidering:
        """A revision that replaces the text from the offset on, if the masks allow it and that text is unsent."""
        written = self._written
        if (keep := min(written.token_at(offset), len(written) - 1)) < written.floor:
            return None
        text = written.between(written.offsets[keep], offset) + spelt.text
        closers = self._context.classes.quotes if spelt.ends else None
        found = yield from respelling.spell(self._context, keep, [(text, closers)])
        return Revision(keep, found[1]) if found and found[1] else None


def closing_quote(text: bytes) -> int | None:
    """The offset of the quote that ends a string, in a text that begins inside the string and outside any escape."""
    at = match.end() if (match := _BODY.match(text)) else 0
    return at if text[at : at + 1] == b'"' else None


def may_follow_string(text: bytes) -> bool:
    return _AFTER_STRING.match(text) is not None


def escaped(text: bytes, *, quotes_end: bool) -> Escaped:
    """The text with each bare quote, backslash and control character escaped. With `quotes_end`, a quote ends it."""
    written = bytearray()
    for part in _PART.finditer(text):
        if part[0] == b'"' and quotes_end:
            return Escaped(bytes(written), True)
        is_bare = part[0] in b'"\\' and (part[0] == b'"' or part.end() < len(text))
        written += json.dumps(part[0].decode())[1:-1].encode() if is_bare or part[0] < b" " else part[0]
    return Escaped(bytes(written), False)


def may_be_inner_quote(before: bytes, source: bytes) -> bool:
    """Whether a quote after `before`, the string so far, is worth asking the model about. It is if it would open or
    close a quotation, or if the source has it with no partner at the string's start."""
    if not before:
        return False
    said = _decoded(before)
    if said.count(b'"') % 2 or said[-1:] in b" (=":
        return True
    return said[-_CONTEXT:] + b'"' in source and b'"' + said[:_CONTEXT] not in source


def json_strings(source: bytes) -> list[int]:
    """The start and end offsets, in one rising list, of the strings in a source that are members of JSON."""
    return [edge for found in _IN_JSON.finditer(source) for edge in found.span(1)]


def copies_backslash(before: bytes, escape: bytes, source: bytes, in_json: Sequence[int]) -> bool:
    """Whether a legal `escape` (a backslash and the next character) is really a backslash that the source has there, as
    in `C:\\temp`. Within the source's `json_strings`, it is an escape there too."""
    said = _decoded(before)[-_CONTEXT:]
    is_quote, is_short = escape == b'\\"', len(said) < _LEAST_CONTEXT
    means_escape = bool(said) and escape not in (b"\\\\", b"\\u") and said + _decoded(escape) in source
    if means_escape or (is_quote and is_short):
        return False
    copied, at = said + (b"\\" if is_quote else escape), -1  # A quote may be the model's own, to end the string.
    for _ in range(_PLACES):
        if (at := source.find(copied, at + 1)) < 0:
            break
        end = at + len(copied)
        begins_word = not source[at - 1 : at].strip(b" \n\"'`") and source[end : end + 1].isalnum()
        if (begins_word or not is_short) and bisect_right(in_json, at + len(said)) % 2 == 0:
            return True
    return False


def _decoded(body: bytes) -> bytes:
    return str(parsed(b'"' + body + b'"') or "").encode(errors="surrogatepass")
