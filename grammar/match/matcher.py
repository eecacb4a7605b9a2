"""One answer's position in a grammar: xgrammar's matcher, and the tokens that brought it there."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from maskloop.grammar import protocol
from maskloop.grammar.match.answers.slots import Slots
from maskloop.grammar.match.guessing import look_ahead
from maskloop.grammar.match.keys.recogniser import KeyedRecogniser
from maskloop.grammar.match.merges import WORD_BYTES, allowed_starts, first_token
from maskloop.grammar.match.pooling import Pooling
from maskloop.grammar.match.quotes.recogniser import QuoteRecogniser
from maskloop.grammar.match.recogniser import Recogniser
from maskloop.grammar.protocol import DraftPlan, MaskReply, Place, Position, Slot, Vocabulary, mask_allows
from maskloop.grammar.steering.in_worker.reviewer import Reviewer

_PROSE = [bytes([byte]) for byte in b" abcdefghijklmnopqrstuvwxyz"]
"""Where a mask allows all of these, the text is taken to be free."""
_UNICODE_ESCAPE = len(rb"\u0000")


class LocalMatcher:
    """One thread at a time may use it. `tokens` and xgrammar's own history always have the same length."""

    def __init__(
        self,
        inner: Recogniser,
        vocabulary: Vocabulary,
        markers: Mapping[int, bytes],
        new_reviewer: Callable[[Sequence[int]], Reviewer],
        new_slots: Callable[[Sequence[int]], Slots],
        pooling: Pooling | None,
        triggers: Sequence[bytes] = (),
    ) -> None:
        """`markers` are special tokens, which xgrammar never allows, and the text that each stands for here.
        `triggers` are the starts of calls, if the reply's first token chooses between calls and JSON."""
        self._triggers = triggers
        self._markers = markers
        self._inner = inner
        self._vocabulary = vocabulary
        self._token_bytes = vocabulary.tokens
        self._words = np.zeros((1, -(-len(vocabulary.tokens) // 32)), np.int32)
        self.tokens: list[int] = []
        self._new_reviewer = new_reviewer
        self._reviewer: Reviewer | None = None
        self._pooling = pooling
        self._slots = new_slots(self.tokens)
        self._prose = [vocabulary.ids[piece] for piece in _PROSE if piece in vocabulary.ids]
        self._forced: bytes | None = None
        """The rest of the forced text, if known. Asking xgrammar again at each token would take quadratic time."""

    @property
    def complete(self) -> bool:
        return self._inner.is_completed()

    @property
    def terminated(self) -> bool:
        """Whether a stop token has been accepted, after which there is no next mask."""
        return self._inner.is_terminated()

    def mask(self) -> bytes | None:
        return self._reviewer.narrow(self._own_mask()) if self._reviewer else self._own_mask()

    def position(self) -> Position:
        mask, complete = self.mask(), self.complete
        position = Position(mask, complete, None, self._slot(mask, complete))
        if self._pooling and self._triggers and not self.tokens:
            return position._replace(pools=self._pooling.prose(position, self._triggers, self.admits))
        if self._pooling and self._slots.has_fixed_layout:
            return Position(mask, complete, self._pooling.pools(position, self.forced, self.admits), position.slot)
        return position

    def forced(self) -> bytes:
        """Text that must come next."""
        if self._forced is None:
            self._forced = self._inner.find_jump_forward_string().encode()
        return self._forced

    def admits(self, text: bytes) -> bool:
        if accepted := self._inner.accept_string(text):
            self._inner.rollback(1)
        return accepted

    def follow(self, directions: protocol.Directions, room: int) -> Reviewer:
        self._reviewer = self._reviewer or self._new_reviewer(self.tokens)
        self._reviewer.follow(directions, room)
        return self._reviewer

    def review(self, query: protocol.ReviewRequest) -> protocol.Review:
        return self.follow(query.directions, len(self.tokens) + query.left).review(query, complete=self.complete)

    def ahead(self, plan: DraftPlan, first: Position | None = None) -> MaskReply:
        return look_ahead(self, first or self.position(), plan, self._vocabulary, self.forced, self._likely_key)

    def accept(self, token: int) -> bool:
        """Advance by `token`. If the grammar forbids it, change nothing and return False."""
        text = self._markers.get(token)
        accepted = self._inner.accept_string(text) if text else self._inner.accept_token(token)
        if accepted:
            self.tokens.append(token)
            self._forced = (self._forced or b"")[len(text or self._token_bytes[token]) :] or None
        return accepted

    def rollback(self, count: int) -> None:
        """Take back the last `count` tokens, in place and in O(count). A bad count changes nothing."""
        if not 0 <= count <= len(self.tokens):
            raise ValueError(f"can't roll back {count} tokens of {len(self.tokens)}")
        if count:
            self._inner.rollback(count)
            del self.tokens[-count:]
            self._slots.rolled_back()
            self._forced = None
            if self._reviewer:
                self._reviewer.rolled_back()

    def complete_without(self, count: int) -> bool:
        """Whether the answer would be complete with its last `count` bytes taken off, even in mid-token."""
        start, tail = len(self.tokens), b""
        while len(tail) < count:
            start -= 1
            tail = self._markers.get(self.tokens[start], self._token_bytes[self.tokens[start]]) + tail
        undone = self.tokens[start:]
        self.rollback(len(undone))
        if kept := tail[: len(tail) - count]:
            accepted = self._inner.accept_string(kept)
            complete = accepted and self.complete
            self._inner.rollback(int(accepted))
        else:
            complete = self.complete
        for token in undone:
            self.accept(token)
        return complete

    def close(self) -> None:
        """Nothing to do: this matcher holds only memory, and only the end of its process can stop its work."""

    def _likely_key(self) -> bytes:
        return self._inner.likely_key() if isinstance(self._inner, KeyedRecogniser | QuoteRecogniser) else b""

    def _slot(self, mask: bytes | None, complete: bool) -> Slot | None:
        """The next token's slot, with what only the mask can tell: whether the text is free, or forced."""
        if (slot := self._slots.current()) is None:
            return None
        is_free = mask is None or all(map(partial(mask_allows, mask), self._prose))
        quotes = self._inner if isinstance(self._inner, QuoteRecogniser) else None
        if quotes and quotes.in_quote and (quotes.has_to_quote or not is_free):
            return slot._replace(quote=True)
        if mask is None or is_free:
            return slot._replace(free=True)
        if slot.place is Place.IN_ESCAPE:
            rest = b"n" if slot.escape == 1 else b"0" * (_UNICODE_ESCAPE - slot.escape)
            return slot._replace(free=self.admits(rest + b"a z"))
        # Forced text allows only its own prefixes, so a mask with more tokens than a word has bytes isn't forced.
        if complete or (count := _count(mask)) > WORD_BYTES:
            return slot
        forced, position, ids = self.forced()[:WORD_BYTES], Position(mask, complete), self._vocabulary.ids
        is_forced = len(allowed_starts(forced, position, ids)) == count
        return slot._replace(forced=first_token(forced, position, ids)) if is_forced else slot

    def _own_mask(self) -> bytes | None:
        if not self._inner.fill_next_token_bitmask(self._words):
            return None
        if used := len(self._token_bytes) % 32:
            self._words[0, -1] &= (1 << used) - 1  # xgrammar may set the bits past the vocabulary.
        mask = bytearray(self._words.tobytes())
        for token in self._markers:
            if self.accept(token):
                self.rollback(1)
                mask[token // 8] |= 1 << token % 8
        return bytes(mask)


def _count(mask: bytes) -> int:
    """How many tokens the mask allows. Most masks that get here are nearly all zeros, which are dropped first."""
    return int.from_bytes(mask.translate(None, b"\0")).bit_count()
