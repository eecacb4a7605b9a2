"""Watches a JSON string that stays token by token. Where the model forgets an escape, the escape is written."""

import re
from typing import NamedTuple

from maskloop.grammar.protocol import Slot
from maskloop.grammar.steering import escaping, respelling
from maskloop.grammar.steering.context import Context
from maskloop.grammar.steering.inquiry import Reconsidering, Revision
from maskloop.grammar.steering.written import CLEAR, SURE, Seen, Written

_LONGEST_ESCAPE = len(rb"\u0000")
_ESCAPE_START = re.compile(rb"\\.", re.DOTALL)


class _Ended(NamedTuple):
    """A string that the last token ended: the offsets of that token, and of the quote in it."""

    start: int
    quote: int


class FreeStrings:
    """Each method is about the token that was last added to `written`."""

    def __init__(self, context: Context, written: Written) -> None:
        self._context = context
        self._written = written
        self._ended: _Ended | None = None
        self._backslash: int | None = None
        """The offset of one whose escape may be unfinished."""

    @property
    def held_from(self) -> int | None:
        """The first token that may yet be respelt."""
        offset = self._backslash if self._backslash is not None else self._ended and self._ended.start
        return None if offset is None else self._written.token_at(offset)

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
        wish, after = self._context.piece(seen.own), written.between(ended.quote + 1, written.last_start)
        is_bare_key = after.strip() == b"," and not wish[:1].isspace()
        if is_bare_key or escaping.may_follow_string(after + wish):
            return None
        return self._rewrite(ended.quote, escaping.escaped(b'"' + after, quotes_end=False))

    def respell(self, slot: Slot, seen: Seen) -> Reconsidering:
        """Escapes a backslash that was copied from the prompt, and whatever made the model's wish illegal."""
        written, context = self._written, self._context
        end, is_wished = written.last_start, seen.wishes_above(CLEAR)
        start = end - slot.escape
        own = written.between(start, end) + context.piece(seen.own if is_wished else seen.token)
        for found in _ESCAPE_START.finditer(own):
            before = written.between(end - slot.size + 1, start) + own[: found.start()]
            if escaping.copies_backslash(before, found[0], context.prompt, context.prompt_strings):
                rest = own[found.start() :].partition(b'"')[0].replace(b"\\", b"\\\\")
                return (yield from self._rewrite(start, escaping.escaped(own[: found.start()] + rest, quotes_end=True)))
        both_end = None not in map(escaping.closing_quote, (own, written.between(start)))
        # A model that wants a line break just after an escaped one doesn't read it as one, and would never stop.
        if not is_wished or both_end or (own.startswith(b"\n") and written.text.endswith(rb"\n", 0, start)):
            return None
        if own.startswith(b"\\'") and b"\\'" not in context.prompt:  # Other languages escape an apostrophe.
            return (yield from self._rewrite(start, escaping.escaped(own[1:], quotes_end=True)))
        if not context.piece(seen.own):  # A model that would stop has nothing more to say in the string.
            return (yield from self._rewrite(start, escaping.Escaped(b"\\\\" * (own == b"\\"), ends=True)))
        spelt = escaping.escaped(own, quotes_end=not self._may_be_inner(slot, own))
        return None if spelt == (own, False) else (yield from self._rewrite(start, spelt))

    def _examine(self, slot: Slot, seen: Seen) -> Reconsidering:
        written, context = self._written, self._context
        if revision := (yield from self.respell(slot, seen)):
            return revision
        start = written.last_start - slot.escape
        quote = escaping.closing_quote(taken := written.between(start))
        wished = taken[: slot.escape] + context.piece(seen.own)
        if seen.wishes_above(CLEAR) and None in (quote, escaping.closing_quote(wished)):
            written.mark(written.last_start)
        if quote is None:
            return None
        # Pooling may have joined the model's own quote to the comma that the layout has next.
        token, own = (seen.token, taken) if escaping.closing_quote(wished) is None else (seen.own, wished)
        if not self._may_be_inner(slot, own):
            self._ended = _Ended(start, start + quote) if taken[quote + 1 :].strip() in (b"", b",") else None
            return None
        rest = own[(escaping.closing_quote(own) or 0) + 1 :]
        if escaping.may_follow_string(rest):
            goes_on = yield from respelling.string_goes_on(context, len(written) - 1, token, rest)
            if not goes_on:
                return None
        if not (revision := (yield from self._rewrite(start, escaping.escaped(own, quotes_end=False)))):
            written.mark(written.last_start)
        return revision

    def _may_be_inner(self, slot: Slot, own: bytes) -> bool:
        """Whether `own`, in place of the last token and its escape, has a quote that may not end the string."""
        if (quote := escaping.closing_quote(own)) is None:
            return False
        end = self._written.last_start
        before = self._written.between(end - slot.size + 1, end - slot.escape) + own[:quote]
        return escaping.may_be_inner_quote(before, self._context.prompt)

    def _rewrite(self, offset: int, spelt: escaping.Escaped) -> Reconsidering:
        """Replaces the text from the offset on, if the masks allow."""
        written = self._written
        if (keep := min(written.token_at(offset), len(written) - 1)) < written.floor:
            return None
        text = written.between(written.offsets[keep], offset) + spelt.text
        closers = self._context.classes.quotes if spelt.ends else None
        found = yield from respelling.spell(self._context, keep, [(text, closers)])
        return Revision(keep, found[1]) if found and found[1] else None
