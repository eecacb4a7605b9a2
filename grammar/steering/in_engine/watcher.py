"""Follows an answer token by token, and sees where the masks have turned the model from what it meant.

A *wish* is a forbidden token that the model preferred to every allowed one. A wish for another layout or another key is
ignored. Any other wish is granted in a legal spelling if it has one, and is otherwise marked as overruled.
"""

import re

from maskloop.grammar.protocol import Mark, Place, Slot
from maskloop.grammar.steering.in_engine import sentences
from maskloop.grammar.steering.in_engine.context import AnswerContext
from maskloop.grammar.steering.in_engine.free_strings import FreeStrings, closing_quote
from maskloop.grammar.steering.in_engine.inquiry import CLEAR, Reconsidering, Revision, Seen, WrittenText, first_of
from maskloop.grammar.steering.in_engine.whole_values import WholeValues

_IN_STRING = (Place.IN_STRING, Place.IN_ESCAPE)
_PUNCTUATION = re.compile(rb"[][},]")


class Watcher:
    def __init__(self, context: AnswerContext) -> None:
        self.written = WrittenText(context.spec.prefill_text.encode())
        self._context = context
        self._strings = FreeStrings(context, self.written)
        self.values = WholeValues(context, self.written, self._strings)
        self._after_bracket = False
        self._may_end_list = False
        """The answer is in a list, and may quote. An item with nothing to quote takes back the comma before it."""
        self._reads_sentence = False

    @property
    def settled(self) -> int:
        """How many of the answer's first tokens no inquiry will take back."""
        is_last_held = self._after_bracket or self._reads_sentence
        held = (self._strings.held_from, self.values.held_from, len(self.written) - is_last_held)
        settled = min(start for start in held if start is not None)
        return settled - (self._may_end_list and settled > self.written.floor)

    def rewind(self, keep: int) -> None:
        self.written.rewind(keep)
        self._strings.forget()
        self.values.forget()
        self._after_bracket = self._reads_sentence = False
        self.values.among_options &= not self.written.text

    def restart(self, keep: int, cause: Mark | None) -> None:
        """Rewind after a repair or closing. The review steers from there, so no inquiry may go back further."""
        self.rewind(keep)
        written, self.values.among_options = self.written, False
        written.floor = keep
        written.marks = [mark for mark in written.marks if mark.offset <= len(written.text)]
        written.marks += [cause] if cause else []

    def watch(self, seen: Seen) -> Reconsidering | None:
        """Add a token. Returns the inquiry that it calls for, which must end before another token is added."""
        piece, slot, follows_bracket = self._context.piece(seen.token), seen.position.slot, self._after_bracket
        self.written.floor = max(self.written.floor, self.settled)  # Settled text may have been sent.
        self.written.add(piece)
        self._after_bracket = slot is not None and slot.place is Place.BEFORE_VALUE and piece.endswith(b"[")
        self._may_end_list = self._context.spec.source is not None and bool(slot and (slot.in_array or b"[" in piece))
        if slot is None:
            self.rewind(len(self.written))
            return None
        # The caller has banned every option's next token, so the options can't guide the answer any more.
        if (options := self.values.option_tokens()) and seen.token not in options:
            self.restart(len(self.written), None)
        self._reads_sentence = not self.written.last_start and sentences.is_wished_for(self._context, slot, seen)
        return first_of(
            lambda: self._read_sentence(slot, seen) if self._reads_sentence else None,
            lambda: self._strings.if_it_went_on(seen),
            lambda: self.values.if_it_went_on(seen),
            lambda: self._watch_length(slot, seen),
            lambda: self._watch_value(slot, seen),
            lambda: self._join_to_bracket() if follows_bracket and piece in (b'"', b"{", b'{"') else None,
        )

    def _read_sentence(self, slot: Slot, seen: Seen) -> Reconsidering:
        return sentences.take_value(self._context, len(self.written) - 1, slot, seen)

    def _watch_value(self, slot: Slot, seen: Seen) -> Reconsidering | None:
        if slot.is_key or slot.place is Place.AFTER_VALUE:
            return None
        if self.values.among_options or not slot.free:
            return self.values.watch(slot, seen)
        if slot.place in _IN_STRING:
            return first_of(self.values.before_free_text, lambda: self._strings.watch(slot, seen))
        if seen.wishes_above(CLEAR) and self._context.piece(seen.token):
            self.written.mark(self.written.last_start)
        return self.values.before_free_text()

    def _join_to_bracket(self) -> Reconsidering:
        """Rewrite a lone `[` and the next token as one. Models see a lone `[` only before a line break."""
        keep = len(self.written) - 2
        joined = self._context.classes.vocabulary.ids.get(self.written.between(self.written.offsets[keep]))
        if joined is None or not (yield lambda masks: masks(keep, ()).allows(joined)):
            return None
        return Revision(keep, [[joined]])

    def _watch_length(self, slot: Slot, seen: Seen) -> None:
        """Mark an array that had to end, or to go on, against the model's wish."""
        if seen.position.allows(seen.own) or slot.is_key or slot.place in (Place.IN_TEXT, Place.IN_OPTION):
            return
        piece = self._context.piece(seen.token)
        own, taken = _punctuation(self._context.piece(seen.own), slot), _punctuation(piece, slot)
        if slot.place is Place.BEFORE_VALUE:
            is_empty = b"".join(own.values()).startswith(b"]" if slot.is_first else b"[]")
            if is_empty and b"]" not in piece and seen.wishes_above(CLEAR):
                self.written.mark(self.written.last_start)
            return
        pairs = zip(own.values(), taken.items(), strict=False)
        wished, (at, given) = next((pair for pair in pairs if pair[0] != pair[1][1]), (b"", (0, b"")))
        alike = self._context.classes.vocabulary.ids.get(piece[:at] + wished)
        was_possible = alike is not None and seen.position.allows(alike)
        if {wished, given} == {b",", b"]"} and not was_possible and seen.odds.own[seen.own] > CLEAR:
            self.written.mark(self.written.last_start + at)


def _punctuation(piece: bytes, slot: Slot) -> dict[int, bytes]:
    """The brackets and commas of a token that lie outside strings, by their offsets in it."""
    start = 0
    if slot.place in _IN_STRING:
        if (quote := closing_quote(piece)) is None:
            return {}
        start = quote + 1
    outside = piece[start:].partition(b'"')[0]
    return {start + found.start(): found[0] for found in _PUNCTUATION.finditer(outside)}
