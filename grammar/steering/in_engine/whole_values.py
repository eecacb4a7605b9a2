"""Watches the values that are chosen whole: numbers, literals, members of a list, and strings with a shape.

A wish inside one starts an inquiry, which first tries a legal spelling of the same thing, and then searches for the
likeliest allowed value. The value is marked as overruled unless it still says what the model meant.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from maskloop import limits
from maskloop.grammar.protocol import Place, Slot
from maskloop.grammar.steering.in_engine import dates, inquiry, quotes, respelling
from maskloop.grammar.steering.in_engine.context import AnswerContext
from maskloop.grammar.steering.in_engine.free_strings import FreeStrings
from maskloop.grammar.steering.in_engine.inquiry import CLEAR, SURE, Path, Reconsidering, Seen, first_of
from maskloop.grammar.steering.in_engine.search import END
from maskloop.grammar.steering.in_engine.value import Value

_NUMBER = re.compile(rb"[^\w]*\d+(?:\.\d+)?")
_INTEGER = re.compile(rb'[^\w."]*(\d+(?:\.\d{3})*)')
_NOTHING = re.compile(rb"null|None|n\Z")
_NUMBER_START = re.compile(rb"\s*[\d-]")
_SAME_KIND = re.compile(rb'\s*["\d-]')
_SEPARATORS = (b",", b" ", b"'", b":")
"""Separators that may group a number's digits. They may also end it, so pooling can hide a wish for one."""
_OPERATORS = (b"+", b"*", b"/", b"^", b"=")
"""A number before one of these begins a sum, and is not the answer."""
_IN_MIND = math.log(0.01)
"""If a model would rather begin with a sentence, but gives the options this much in all, it isn't overruled."""


@dataclass
class _OpenValue:
    value: Value
    path: Path = ()
    """The tokens taken since the value's start."""
    first_wish: Path | None = None
    """The path to a wish just before a JSON value, with the wish. What it means depends on the value that follows."""
    is_first_wish_sure: bool = False
    sureness: float = 0.0
    """The log-probability, among the allowed tokens, of the value's tokens from that wish on."""
    is_marked: bool = False
    is_examined: bool = False
    """A wish inside the value has been followed up. Later wishes only result from what the masks forced."""


class WholeValues:
    """Watches one answer's whole values. Each method examines the token that was last added to `written`."""

    def __init__(self, context: AnswerContext, written: inquiry.WrittenText, strings: FreeStrings) -> None:
        self.among_options = bool(context.spec.options)
        """The answer is a choice that has yet to be made."""
        self._context = context
        self._written = written
        self._strings = strings
        self._open: _OpenValue | None = None
        self._ended: _OpenValue | None = None
        """An integer that the last token ended with a comma, which may turn out to group thousands."""

    @property
    def held_from(self) -> int | None:
        return held.value.start if (held := self._ended or self._open) else None

    @property
    def is_undecided(self) -> bool:
        """Whether what comes next may change the value so far."""
        return self._open is not None and self._open.value.has_choice

    @property
    def awaits_end(self) -> bool:
        """Whether the last value depends on the model's next logits, though the grammar allows only a stop token."""
        value = self._open and self._open.value
        if not (value and value.has_choice and self._context.stops.size):
            return False
        return value.is_listed or self._written.text[-1:].isalnum()

    def option_tokens(self) -> Sequence[int] | None:
        """If the answer is a choice: the tokens that may come next, as the tokenizer spells its options."""
        return self._context.after_option(self._open.path if self._open else ()) if self.among_options else None

    def forget(self) -> None:
        self._open = self._ended = None

    def watch(self, slot: Slot, seen: Seen) -> Reconsidering | None:
        if (held := self._open) is None:
            start, end = len(self._written) - 1, self._written.last_start
            text = self._written.between(end - slot.size, end)
            held = self._open = _OpenValue(Value(self._context, slot, start, text, is_option=self.among_options))
        value, before, wished = held.value, held.value.taken.text, (*held.path, seen.own)
        value.take(seen)
        held.path = (*held.path, seen.token)
        if held.first_wish or (slot.place is Place.BEFORE_VALUE and seen.has_wish):
            allowed = seen.odds.allowed
            held.sureness += float(allowed[seen.token]) - inquiry.log_sum(allowed[allowed != -np.inf])
        return first_of(
            lambda: self._respell_number(held, wished) if self._may_group(value, before, seen) else None,
            lambda: (
                self._requote(held, held.first_wish) if held.first_wish and self._wants_no_quote(held, slot) else None
            ),
            lambda: self._on_wish(held, before, wished, slot, seen) if seen.has_wish else None,
            lambda: self._go_on(held, before, slot, seen),
        )

    def before_free_text(self) -> Reconsidering | None:
        """Finish the open value, since the last token went on into free text."""
        held, self._open = self._open, None
        if held is None:
            return None
        held.value.tree.finish(held.value.taken)
        return first_of(lambda: self._of_another_kind(held), lambda: self._choose(held))

    def if_it_went_on(self, seen: Seen) -> Reconsidering | None:
        """A model that wants a digit after a number's comma was grouping thousands, or else leaving out a space."""
        held, self._ended = self._ended, None
        if held is None or not (seen.wishes_above(CLEAR) and self._context.piece(seen.own)[:1].isdigit()):
            return None
        digits = held.value.taken.text.strip().lstrip(b"-")
        if held.value.slot.in_array and not respelling.goes_on_in(self._context.prompt, digits, b",", in_array=True):
            return None
        wished, held.path = (*held.path, seen.own), (*held.path, seen.token)
        return self._respell_number(held, wished)

    def _may_group(self, value: Value, before: bytes, seen: Seen) -> bool:
        """Whether a forbidden separator is worth a pass, to see if digits follow it. Most only end the number."""
        separator, in_array = self._context.piece(seen.own), value.slot.in_array
        if separator not in _SEPARATORS or seen.position.allows(seen.own) or value.is_option:
            return False
        if not (found := _INTEGER.fullmatch(before)):
            return False
        digits, prompt = found[1], self._context.prompt
        is_recalled = separator == b"," and len(digits) <= 3 and not in_array and digits not in prompt
        return is_recalled or separator == b":" or respelling.goes_on_in(prompt, digits, separator, in_array=in_array)

    def _on_wish(self, held: _OpenValue, before: bytes, wished: Path, slot: Slot, seen: Seen) -> Reconsidering | None:
        """Try the remedies in turn: an escape, a respelt number, and at last a mark, which leads to a search."""
        value, wish = held.value, self._context.piece(seen.own)
        if not (value.is_json or value.has_choice) or (wish.isspace() and not before.strip()):
            return None  # The model wants other words than a regex dictates, or another layout.
        if slot.place is Place.BEFORE_VALUE:
            skips_space = slot.forced is not None and self._context.piece(slot.forced).isspace() and wish[:1] != b" "
            if held.first_wish is None and not (value.is_option or skips_space):
                held.first_wish, held.is_first_wish_sure = wished, seen.wishes_above(SURE)
            return None
        value.tree.is_whole = True
        if held.is_examined or self._wishes_to_end(value, before, seen):
            return None
        if slot.quote:
            return first_of(lambda: self._requote(held, wished), lambda: self._mark(held))
        if value.is_option and not (value.is_json or before) and not seen.wishes_above(SURE):
            if inquiry.log_sum(seen.odds.allowed) < _IN_MIND:
                self._mark(held)
            return None
        first, held.is_examined = held.first_wish, seen.wishes_above(CLEAR) and bool(before.strip(b' "'))
        is_bare = slot.place is Place.IN_WORD
        from_first = first if first and is_bare and _SAME_KIND.match(self._context.piece(first[-1])) else None
        is_numeric = _NUMBER.fullmatch(before) or (before.strip() == b'"' and not value.is_listed)
        is_number = from_first or (is_numeric and seen.wishes_above(CLEAR) and not value.is_option)
        is_shaped = not value.is_listed and not is_bare and held.is_examined
        is_string = slot.place in (Place.IN_STRING, Place.IN_ESCAPE) and not value.is_listed
        return first_of(
            lambda: self._strings.respell(slot, seen) if is_string else None,
            lambda: self._respell_date(held, wished) if is_string and dates.may_be_begun(before + wish) else None,
            lambda: self._respell_number(held, from_first or wished) if is_number else None,
            lambda: self._mark(held),
            lambda: respelling.keep_own_digits(self._context, value, wished) if is_shaped else None,
        )

    def _wants_no_quote(self, held: _OpenValue, slot: Slot) -> bool:
        """Whether a quote has begun, though the model wished for an empty string."""
        wish = self._context.piece(held.first_wish[-1]) if held.first_wish else b""
        return slot.quote and not held.is_examined and wish.lstrip().startswith(b'""')

    def _wishes_to_end(self, value: Value, before: bytes, seen: Seen) -> bool:
        """Whether the value may end here, and the wish is only for another way to end it."""
        is_quoted_option = value.is_option and value.is_json
        if is_quoted_option and seen.position.complete:
            return True
        closers = self._context.classes.quotes if is_quoted_option else value.closers(before)
        if not (seen.odds.allowed[closers] > -np.inf).any():
            return False
        wish = self._context.piece(seen.own)
        is_unit = value.is_json and not seen.position.complete and wish.strip()[:1].isalpha()  # As in "5 million".
        if before[-1:].isdigit() and (is_unit or wish.strip() in _OPERATORS):
            return False
        is_after_word = not (value.is_json or wish[:1].isalnum() or wish[:1] in b"_-" or before[-1:].isdigit())
        return seen.own in closers or is_after_word or inquiry.log_sum(seen.odds.own[closers]) > seen.odds.own[seen.own]

    def _go_on(self, held: _OpenValue, before: bytes, slot: Slot, seen: Seen) -> Reconsidering | None:
        """Search if another value may beat the one being written, and settle a value that has ended or is too long."""
        value = held.value
        if not value.taken.finished:
            if value.tree.is_beaten(value.taken):
                return self._search(held)
            if not (value.has_choice or value.is_json or value.is_option):  # Text that a regex dictates is no value.
                self._open = None
            if value.is_listed or len(held.path) < limits.VALUE_TOKENS:
                return None
            self._open = None
            return self._of_another_kind(held)
        return first_of(
            lambda: self._of_another_kind(held),
            lambda: self._choose(held),
            lambda: self._leave(held, before, slot, seen),
        )

    def _leave(self, held: _OpenValue, before: bytes, slot: Slot, seen: Seen) -> Reconsidering | None:
        """Keep the value. In plain text its closer also begins the next word, which is chosen among the closers."""
        value, piece = held.value, self._context.piece(seen.token)
        self._open, self.among_options = None, False
        if piece == b"," and _INTEGER.fullmatch(before):
            self._ended = held
        if slot.place is not Place.IN_TEXT or value.taken.path[-1] != END or not piece or len(held.path) == 1:
            return None
        closers, (own, allowed) = value.closers(before), seen.odds
        among = np.full_like(allowed, -np.inf)
        among[closers] = allowed[closers]
        liked = seen.own if seen.own in closers and not seen.position.complete else seen.token
        return self.watch(slot, Seen(seen.position, seen.token, liked, lambda: inquiry.Odds(own, among)))

    def _of_another_kind(self, held: _OpenValue) -> Reconsidering | None:
        """Follow up a wish for another kind of value. A value that differs only by its quotes is not overruled."""
        if (wished := held.first_wish) is None or held.is_marked:
            return None
        wish, text = self._context.piece(wished[-1]).lstrip(), held.value.taken.text.strip()
        if text.startswith(b"]") or wish[:1] in (b"]", b"}"):
            return None  # A wish to close concerns the array's length, which the watcher marks.
        wants_container, is_container = wish[:1] in (b"[", b"{"), text[:1] in b"[{"
        wants_nothing = _NOTHING.match(wish) and text != b"null"
        if wants_nothing or wants_container or is_container:
            if wants_nothing or (held.is_first_wish_sure and not is_container):
                self._mark(held)
            return None
        prompt = self._context.prompt  # It may have the number's digits in groups.
        is_new_number = text[-1:].isdigit() and text not in prompt and text not in prompt.translate(None, b",'_ ")
        is_made_up = text == b"null" or not held.value.has_choice or is_new_number
        if not text.startswith(b'"') and (is_made_up or held.sureness < SURE or _NUMBER_START.match(wish)):
            return first_of(lambda: self._respell_number(held, wished), lambda: self._mark(held))
        return None

    def _choose(self, held: _OpenValue) -> Reconsidering | None:
        value = held.value
        return self._search(held) if value.tree.is_beaten(value.taken) or (held.is_marked and value.overdue) else None

    def _search(self, held: _OpenValue) -> Reconsidering:
        value = held.value
        best = yield from value.search()
        picks = (yield from respelling.least_ending(self._context, value, best)) or value.picks(best)
        return self._revision(held, picks)

    def _respell_number(self, held: _OpenValue, wished: Path) -> Reconsidering:
        return self._rewrite(held, (yield from respelling.respell_number(self._context, held.value, wished)))

    def _respell_date(self, held: _OpenValue, wished: Path) -> Reconsidering:
        return self._rewrite(held, (yield from dates.respell_date(self._context, held.value, wished)))

    def _requote(self, held: _OpenValue, wished: Path) -> Reconsidering:
        held.is_examined = True
        found = yield from quotes.requote(self._context, held.value, wished)
        return self._rewrite(held, found) or (yield from quotes.end_list(self._context, self._written, held.value))

    def _rewrite(self, held: _OpenValue, found: tuple[respelling.Picks, bool] | None) -> inquiry.Revision | None:
        if not found:
            return None
        picks, is_exact = found
        if not is_exact:
            self._mark(held)
        return self._revision(held, picks)

    def _revision(self, held: _OpenValue, picks: Sequence[Sequence[int]]) -> inquiry.Revision:
        """A revision that writes the picks, and takes back only the tokens that differ from them."""
        self.among_options = False
        differing = (at for at, (token, pick) in enumerate(zip(held.path, picks, strict=False)) if token not in pick)
        same = next(differing, len(held.path))
        return inquiry.Revision(held.value.start + same, picks[same:])

    def _mark(self, held: _OpenValue) -> None:
        if not held.is_marked:
            # A value that began in a prefill may have no byte of its own after it, so its mark goes in the prefill.
            in_prefill = not held.value.start and bool(held.value.tree.root.text)
            self._written.mark(self._written.offsets[held.value.start] - in_prefill)
        held.is_marked = held.value.tree.is_whole = True
