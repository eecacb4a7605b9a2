"""Follows an answer token by token, and sees where the masks have turned the model from what it meant.

A *wish* is a forbidden token that the model preferred to every allowed one. A wish for another layout is ignored. One
inside a value starts an inquiry, which looks for a legal spelling of the same thing, and else for the likeliest allowed
value. The value is marked as overruled unless it still says the same.
"""

import math
import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from maskloop import limits
from maskloop.grammar.steering import escaping, numerals, respelling
from maskloop.grammar.steering.inquiry import Inquiry, Odds, Path, Revision, log_sum
from maskloop.grammar.steering.search import END
from maskloop.grammar.steering.value import CLEAR_WISH, Context, Value
from maskloop.protocols import Mark, Place, Position, Slot

Reconsidering = Inquiry[Revision | None]

_EVEN = math.log(0.5)
_NUMBER = re.compile(rb"[^\w]*\d+(?:\.\d+)?")
_INTEGER = re.compile(rb"[^\w.]*(\d+)")
_NOTHING = re.compile(rb"\s*(?:null|None)")
_NOT_A_STRING = re.compile(rb"\s*[\d[{-]")
_BRACKETS_AND_COMMAS = re.compile(rb"[][},]")
_LONGEST_ESCAPE = 6


class Seen:
    """One position of the answer: the token that was taken, and the model's `own` likeliest with no mask."""

    def __init__(self, position: Position, token: int, own: int, odds: Callable[[], Odds]) -> None:
        self.position, self.token, self.own = position, token, own
        self._odds = odds

    @cached_property
    def odds(self) -> Odds:
        return self._odds()

    @cached_property
    def wish(self) -> int | None:
        is_wish = not self.position.allows(self.own) and self.odds.own[self.own] > self.odds.allowed.max()
        return self.own if is_wish else None

    def wishes_above(self, log_probability: float) -> bool:
        return self.wish is not None and self.odds.own[self.own] > log_probability


@dataclass
class _Open:
    """A value that may yet be chosen again."""

    value: Value
    path: Path = ()
    """The tokens taken since its start."""
    first_wish: Path | None = None
    """The path to a wish before a JSON value, and the wish. It matters only once the value's kind is known."""
    sureness: float = 0.0
    """The log-probability of its tokens, among those allowed."""


class _String(NamedTuple):
    """A free string that the last token ended: that token's index, and the string's offset."""

    at: int
    offset: int


class Watcher:
    def __init__(self, context: Context) -> None:
        self.marks: list[Mark] = []
        self._context = context
        self._text = bytearray()
        self._offsets = [0]
        """Of each token in the text, and of its end."""
        self._floor = 0
        self._open: _Open | None = None
        self._ended: _Open | _String | None = None
        """The value that the last token ended, if what the model wants next may show that it meant to go on."""
        self._in_escape = False
        self._among_options = bool(context.spec.options)

    @property
    def text(self) -> bytes:
        return bytes(self._text)

    @property
    def settled(self) -> int:
        """The tokens that no inquiry will take back."""
        starts = [len(self._offsets) - 1]
        for held in (self._open, self._ended):
            starts += [held.at] if isinstance(held, _String) else [held.value.start] if held else []
        if self._in_escape:
            starts.append(self.token_at(self._text.rindex(b"\\")))
        return min(starts)

    @property
    def awaits_end(self) -> bool:
        """Whether the last value depends on how the model would go on, though the grammar can only stop."""
        value = self._open and self._open.value
        if not (value and value.has_choice and self._context.stops.size):
            return False
        return value.is_option or value.slot.listed or self._text[-1:].isalnum()

    def option_tokens(self) -> Sequence[int] | None:
        """If the answer is a choice: the tokens that may come next, as the tokenizer spells its options."""
        if not self._among_options:
            return None
        onward = self._context.options[self._open.path if self._open else ()]
        return [token for token in onward if token != END] + (self._context.stops.tolist() if END in onward else [])

    def token_at(self, offset: int) -> int:
        """The index of the token that holds this byte."""
        return bisect_right(self._offsets, offset) - 1

    def offset_of(self, token: int) -> int:
        return self._offsets[token]

    def rewind(self, keep: int) -> None:
        del self._offsets[keep + 1 :]
        del self._text[self._offsets[-1] :]
        self._open, self._ended, self._in_escape = None, None, False
        self.marks = [mark for mark in self.marks if mark.offset <= len(self._text) or mark.reason != "constraint"]

    def restart(self, keep: int, cause: Mark | None) -> None:
        """After repair or closing has gone back, and narrowed the masks from there. No inquiry may go further."""
        self.rewind(keep)
        self._floor, self._among_options = keep, False
        self.marks = [mark for mark in self.marks if mark.offset <= len(self._text)] + ([cause] if cause else [])

    def add(self, piece: bytes) -> None:
        """A token that needs no watching."""
        self._text += piece
        self._offsets.append(len(self._text))

    def watch(self, seen: Seen) -> Reconsidering | None:
        """Add the token. Gives the inquiry that it calls for, which must end before another token is added."""
        ended, self._ended, self._in_escape = self._ended, None, False
        self.add(self._context.piece(seen.token))
        if (slot := seen.position.slot) is None:
            self._open = None
            return None
        if (options := self.option_tokens()) and seen.token not in options:  # The caller has banned them all.
            self._open, self._among_options = None, False
        if ended and (inquiry := self._if_it_went_on(ended, seen)):
            return inquiry
        self._watch_length(slot, seen)
        if slot.is_key or slot.place is Place.AFTER_VALUE:
            return None
        if self._among_options or not slot.free:
            return self._in_value(slot, seen)
        if (held := self._open) and not held.value.taken.finished:
            held.value.tree.finish(held.value.taken)
            if inquiry := self._at_end(held, None):
                return self._or_else(inquiry, lambda: self._in_free_text(slot, seen))
        self._open = None
        return self._in_free_text(slot, seen)

    # Values that are chosen whole.

    def _in_value(self, slot: Slot, seen: Seen) -> Reconsidering | None:
        is_new = self._open is None
        held = self._open = self._open or self._begin(slot)
        value, before, path = held.value, held.value.taken.text, held.path
        value.take(seen.token, seen.position, seen.odds)
        held.path = (*path, seen.token)
        held.sureness += float(seen.odds.allowed[seen.token]) - log_sum(seen.odds.allowed)
        if self._is_thwarted(value, before, seen):
            if slot.place is Place.BEFORE_VALUE:
                held.first_wish = held.first_wish or (*path, seen.own)
            elif not value.tree.is_whole or self._is_unmarked(value):
                return self._thwarted(held, before, (*path, seen.own), slot, seen)
        if not value.taken.finished:
            is_long = len(held.path) >= limits.VALUE_TOKENS and not (slot.listed or value.is_option)
            if value.tree.is_beaten(value.taken):
                return self._search(held)
            self._open = None if is_long else held
            return None
        if inquiry := self._at_end(held, seen):
            return inquiry
        self._open, self._among_options = None, False
        if (
            slot.place is Place.IN_TEXT
            and value.taken.path[-1] == END
            and self._context.piece(seen.token)
            and not is_new
        ):
            return self._in_value(slot, self._as_next_word(value, before, seen))
        return None

    def _begin(self, slot: Slot) -> _Open:
        at, end = len(self._offsets) - 2, self._offsets[-2]
        written = bytes(self._text[end - slot.size : end])
        return _Open(Value(self._context, slot, at, written, is_option=self._among_options))

    def _as_next_word(self, last: Value, text: bytes, seen: Seen) -> Seen:
        """The token that ends a word begins the next, which is chosen among the tokens that do both."""
        closers, (own, allowed) = last.closers(text), seen.odds
        among = np.full_like(allowed, -np.inf)
        among[closers] = allowed[closers]
        is_between = seen.position.complete or seen.own not in closers
        return Seen(seen.position, seen.token, seen.token if is_between else seen.own, lambda: Odds(own, among))

    def _is_thwarted(self, value: Value, before: bytes, seen: Seen) -> bool:
        """Not where it wanted layout, or another way to end the value, or other words than a regex dictates."""
        if seen.wish is None or not (value.is_json or value.has_choice):
            return False
        wish, closers = self._context.piece(seen.wish), value.closers(before)
        if value.is_option and value.is_json:
            closers = self._context.classes.quotes
            return not seen.position.complete and not (seen.wish in closers and seen.token in closers)
        if (seen.odds.allowed[closers] > -np.inf).any():
            is_after = not value.is_json and not wish[:1].isalnum() and not (before[-1:].isdigit() or wish[:1] in b"_-")
            return not (seen.wish in closers or is_after)
        return bool(wish.strip()) or not wish or bool(before.strip())

    def _thwarted(self, held: _Open, before: bytes, path: Path, slot: Slot, seen: Seen) -> Reconsidering:
        value = held.value
        if slot.place in (Place.IN_STRING, Place.IN_ESCAPE) and not value.is_option and not value.slot.listed:
            if revision := (yield from self._respell_string(slot, seen)):
                return revision
        is_number = _NUMBER.fullmatch(before) or (slot.place is Place.IN_WORD and not before.strip().isalpha())
        if is_number and not value.is_option and seen.wishes_above(CLEAR_WISH):
            first = held.first_wish
            path = first if first and _NOT_A_STRING.match(self._context.piece(first[-1])) else path
            if revision := (yield from self._respell_number(held, path)):
                return revision
        return (yield from self._overruled(held))

    def _at_end(self, held: _Open, seen: Seen | None) -> Reconsidering | None:
        """`seen` is the position that ended the value, unless free text goes on from it."""
        value, text = held.value, held.value.taken.text.strip()
        if held.first_wish and (inquiry := self._of_another_kind(held, text, held.first_wish)):
            return inquiry
        if seen and not value.is_option and (digits := _INTEGER.fullmatch(text)) and not text.startswith(b'"'):
            separator = self._context.piece(seen.own)
            if seen.position.allows(seen.own):
                self._ended = held if self._context.piece(seen.token) == b"," else None
            elif separator in (b",", b" ", b"'") and self._may_group(digits[1], separator, value.slot):
                return self._or_else(self._respell_number(held, (*held.path[:-1], seen.own)), lambda: self._last(held))
        return self._last(held)

    def _last(self, held: _Open) -> Reconsidering | None:
        return self._search(held) if held.value.tree.is_beaten(held.value.taken) else None

    def _of_another_kind(self, held: _Open, text: bytes, path: Path) -> Reconsidering | None:
        """Models often want quotes round a number, or none round a string, and still write the same value."""
        wish, is_container = self._context.piece(path[-1]), text[:1] in b"[{"
        if text.startswith(b"]") or (wish.strip()[:1] in (b"]", b"}") and not is_container):
            return None
        if _NOTHING.match(wish) and text != b"null":
            return self._overruled(held)
        if is_container or text.startswith(b'"'):
            return self._overruled(held) if not is_container and wish.strip()[:1] in (b"[", b"{") else None
        is_made_up = text == b"null" or (text[-1:].isdigit() and text not in self._context.prompt)
        if _NOT_A_STRING.match(wish) or held.sureness < _EVEN or is_made_up:
            return self._or_else(self._respell_number(held, path), lambda: self._overruled(held))
        return None

    def _may_group(self, digits: bytes, separator: bytes, slot: Slot) -> bool:
        """Whether a forbidden separator is worth a pass, to see if digits follow it. Most only end the number."""
        prompt = self._context.prompt
        is_recalled = separator == b"," and len(digits) <= 3 and not slot.in_array and digits not in prompt
        return is_recalled or numerals.goes_on_in(prompt, digits, separator, in_array=slot.in_array)

    def _respell_number(self, held: _Open, path: Path) -> Reconsidering:
        if not (found := (yield from respelling.number(self._context, held.value, path))):
            return None
        picks, is_exact = found
        if not is_exact:
            self._mark(held.value)
        return self._revision(held, picks)

    def _overruled(self, held: _Open) -> Reconsidering:
        self._mark(held.value)
        held.value.tree.is_whole, held.first_wish = True, None
        if held.value.tree.is_beaten(held.value.taken):
            return (yield from self._search(held))
        if held.value.taken.finished:
            self._open, self._among_options = None, False
        return None

    def _search(self, held: _Open) -> Reconsidering:
        best = yield from held.value.search()
        if (
            not (held.value.slot.listed or held.value.is_option)
            and best.text != held.value.taken.text[: len(best.text)]
        ):
            if held.value.tree.is_whole:
                self._mark(held.value)
        return self._revision(held, held.value.picks(best))

    def _revision(self, held: _Open, picks: Sequence[Sequence[int]]) -> Revision:
        """It takes back only the tokens that differ."""
        self._among_options = False
        same = next((at for at, token in enumerate(held.path[: len(picks)]) if token not in picks[at]), None)
        if same is None and len(picks) <= len(held.path):
            return Revision(held.value.start + len(held.path))
        same = len(held.path) if same is None else same
        return Revision(held.value.start + same, picks[same:])

    def _mark(self, value: Value) -> None:
        self.marks.append(Mark(self._offsets[value.start], "constraint"))

    def _is_unmarked(self, value: Value) -> bool:
        return Mark(self._offsets[value.start], "constraint") not in self.marks[-1:]

    def _or_else(self, first: Reconsidering, second: Callable[[], Reconsidering | None]) -> Reconsidering:
        if revision := (yield from first):
            return revision
        if inquiry := second():
            return (yield from inquiry)
        self._open = None
        return None

    # Free text, which stays token by token.

    def _in_free_text(self, slot: Slot, seen: Seen) -> Reconsidering | None:
        is_wished = seen.wishes_above(CLEAR_WISH)
        if slot.place is not Place.IN_STRING and slot.place is not Place.IN_ESCAPE:
            if is_wished and not (seen.position.complete and not self._context.piece(seen.token)):
                self.marks.append(Mark(self._offsets[-2], "constraint"))
            return None
        piece = self._context.piece(seen.token)
        self._in_escape = b"\\" in self._text[-_LONGEST_ESCAPE:][-min(slot.size + len(piece), _LONGEST_ESCAPE) :]
        if is_wished or b"\\" in piece or slot.escape or b'"' in piece:
            return self._in_free_string(slot, seen)
        return None

    def _in_free_string(self, slot: Slot, seen: Seen) -> Reconsidering:
        at, end = len(self._offsets) - 2, self._offsets[-2]
        if revision := (yield from self._respell_string(slot, seen)):
            return revision
        taken = bytes(self._text[end - slot.escape :])
        if (quote := escaping.closing_quote(taken)) is None:
            if seen.wishes_above(CLEAR_WISH):
                self.marks.append(Mark(end, "constraint"))
            return None
        token = seen.own if escaping.closing_quote(self._context.piece(seen.own)) is not None else seen.token
        own = taken[: slot.escape] + self._context.piece(token)
        quote = escaping.closing_quote(own) if token != seen.token else quote
        string = _String(at, end - slot.size)
        before = bytes(self._text[string.offset + 1 : end - slot.escape]) + own[:quote]
        if quote is None or not escaping.may_be_inner_quote(before, self._context.prompt):
            self._ended = string if b"]" not in taken and b"}" not in taken else None
            return None
        rest = own[quote + 1 :]
        if escaping.may_follow_string(rest) and not (
            yield from respelling.string_goes_on(self._context, at, token, rest)
        ):
            return None
        return (yield from self._rewrite(end - slot.escape, escaping.escaped(own, quotes_end=False)))

    def _respell_string(self, slot: Slot, seen: Seen) -> Reconsidering:
        end = self._offsets[-2]
        start, body = end - slot.escape, end - slot.size + 1
        is_wished = seen.wishes_above(CLEAR_WISH)
        own = bytes(self._text[start:end]) + self._context.piece(seen.own if is_wished else seen.token)
        for found in re.finditer(rb"\\.", own, re.DOTALL):
            before = bytes(self._text[body:start]) + own[: found.start()]
            if escaping.copies_backslash(before, found[0], self._context.prompt):
                rest = (
                    b"" if found[0] == b'\\"' else own[found.start() + 1 :].replace(b"\\", b"\\\\").partition(b'"')[0]
                )
                literal = escaping.escaped(own[: found.start()] + b"\\\\" + rest, quotes_end=True)
                return (yield from self._rewrite(start, literal))
        if not is_wished or (escaping.closing_quote(own) is not None and b'"' in self._text[end:] and not slot.escape):
            return None
        if own.startswith(b"\\'") and b"\\'" not in self._context.prompt:  # Other languages escape an apostrophe.
            own = own[1:]
        spelt = escaping.escaped(own, quotes_end=True) if self._context.piece(seen.own) else escaping.Escaped(b"", True)
        if spelt.text == own and not spelt.ends:
            return None
        return (yield from self._rewrite(start, spelt))

    def _rewrite(self, offset: int, spelt: escaping.Escaped) -> Reconsidering:
        """Replaces the text from the offset on, if the masks allow."""
        if (keep := min(self.token_at(offset), len(self._offsets) - 2)) < self._floor:
            return None
        text = bytes(self._text[self._offsets[keep] : offset]) + spelt.text
        closers = self._context.classes.quotes if spelt.ends else None
        found = yield from respelling.spell(self._context, keep, [(text, closers)])
        return Revision(keep, found[1]) if found and found[1] else None

    # What follows a value.

    def _if_it_went_on(self, ended: _Open | _String, seen: Seen) -> Reconsidering | None:
        """A comma may have grouped thousands, and a quote may have been part of its string."""
        if seen.wish is None:
            return None
        wish = self._context.piece(seen.wish)
        if isinstance(ended, _Open):
            digits, in_array = ended.value.taken.text.strip().lstrip(b"-"), ended.value.slot.in_array
            is_list = in_array and not numerals.goes_on_in(self._context.prompt, digits, b",", in_array=True)
            if is_list or not wish[:1].isdigit() or not seen.wishes_above(CLEAR_WISH):
                return None
            self._open, ended.path = ended, (*ended.path, seen.token)
            return self._or_else(self._respell_number(ended, (*ended.path[:-1], seen.wish)), lambda: None)
        start, end = self._offsets[ended.at], self._offsets[-2]
        quote = ended.offset + 1 + (escaping.closing_quote(bytes(self._text[ended.offset + 1 : end])) or 0)
        after = bytes(self._text[quote + 1 : end])
        is_key = after.strip() == b"," and not wish[:1].isspace()
        if quote < start or is_key or not seen.wishes_above(_EVEN) or escaping.may_follow_string(after + wish):
            return None
        self._ended = ended
        return self._rewrite(quote, escaping.escaped(b'"' + after, quotes_end=False))

    def _watch_length(self, slot: Slot, seen: Seen) -> None:
        """Marks an array that had to end, or to go on, against the model's wish."""
        if seen.position.allows(seen.own) or slot.is_key or slot.place in (Place.IN_TEXT, Place.IN_OPTION):
            return
        own, taken = (_marks(self._context.piece(token), slot) for token in (seen.own, seen.token))
        if slot.place is Place.BEFORE_VALUE:
            wished = [mark for mark, _ in own]
            is_empty = (wished == [b"]"] and slot.is_first) or wished[:2] == [b"[", b"]"]
            if is_empty and seen.wishes_above(CLEAR_WISH) and b"]" not in self._context.piece(seen.token):
                self.marks.append(Mark(self._offsets[-2], "constraint"))
            return
        for (wished_mark, _), (mark, at) in zip(own, taken, strict=False):
            if {wished_mark, mark} == {b",", b"]"} and seen.odds.own[seen.own] > CLEAR_WISH:
                if not any(map(seen.position.allows, self._alike(self._context.piece(seen.token), at, wished_mark))):
                    self.marks.append(Mark(self._offsets[-2] + at, "constraint"))
            if wished_mark != mark:
                return

    def _alike(self, piece: bytes, at: int, mark: bytes) -> list[int]:
        """The token that has the mark in place of the piece's own, if there is one."""
        token = self._context.classes.vocabulary.ids.get(piece[:at] + mark)
        return [] if token is None else [token]


def _marks(piece: bytes, slot: Slot) -> list[tuple[bytes, int]]:
    """The brackets and commas of a token that lie outside strings, with their places."""
    start = 0
    if slot.place in (Place.IN_STRING, Place.IN_ESCAPE):
        if (quote := escaping.closing_quote(piece)) is None:
            return []
        start = quote + 1
    end = piece.find(b'"', start)
    return [
        (found[0], found.start())
        for found in _BRACKETS_AND_COMMAS.finditer(piece, start, len(piece) if end < 0 else end)
    ]
