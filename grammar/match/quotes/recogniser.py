"""xgrammar's matcher for a grammar in which quotes are ordinary strings, narrowed so that they keep to the source.

Inside a quote, the source's index gives the tokens that go on with it. A token that holds a quotation mark may open or
close a quote, so each of those is run through the parser, wherever it comes. No other token can be wrong, unless the
parser has dropped a branch that xgrammar still follows. Then every token is tried.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from maskloop.grammar.match.network import NEVER
from maskloop.grammar.match.parser import Parser, ParserState
from maskloop.grammar.match.quotes.network import QuoteNodes
from maskloop.grammar.match.recogniser import Recogniser
from maskloop.grammar.match.trail import Trail
from maskloop.grammar.steering.in_worker.endings import Spelling

_KEPT_MASKS = 64
_FEW_TOKENS = 512
"""Up to this many tokens are quicker to try one by one than by a walk of the whole vocabulary."""


class MarkedTokens:
    """The tokens that hold a quotation mark. It is made once for a vocabulary, and threads may share it."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        heads = defaultdict(list)
        for token, piece in enumerate(tokens):
            if b'"' in piece:
                heads[piece[: piece.index(b'"') + 1]].append(token)
        self.by_head = {head: np.array(each) for head, each in heads.items()}
        """The tokens by their text up to the first mark, which rules out most of them at once."""
        self.all = np.array([token for each in heads.values() for token in each], np.intp)


class QuoteRecogniser:
    """A `Recogniser`. `parser` follows the network that `nodes` belong to."""

    def __init__(
        self,
        inner: Recogniser,
        parser: Parser,
        nodes: QuoteNodes,
        marked: MarkedTokens,
        spelling: Spelling,
        stop_ids: Collection[int],
    ) -> None:
        self.is_terminated, self.likely_key = inner.is_terminated, getattr(inner, "likely_key", bytes)
        self.find_jump_forward_string = inner.find_jump_forward_string
        self._inner, self._parser, self._nodes = inner, parser, nodes
        self._marked, self._spelling, self._stop_ids = marked, spelling, list(stop_ids)
        self._trail = Trail(lambda: parser)
        self._masks = LRUCache[tuple[ParserState, bytes], NDArray[np.int32]](_KEPT_MASKS)
        """The latest masks, by the parser's state and by xgrammar's mask, since only xgrammar counts some lengths."""
        self._tries_all = any(nodes[start].cost == NEVER for start in parser.network.starts if start < 0)

    @property
    def in_quote(self) -> bool:
        return any(number < 0 for number, _, _ in self._trail.state().items)

    @property
    def has_to_quote(self) -> bool:
        return self.in_quote and not _is_mixed(self._trail.state())

    def is_completed(self) -> bool:
        return self._inner.is_completed() and not self._trail.state().cost

    def accept_token(self, token: int, /) -> bool:
        text = b"" if token in self._stop_ids else self._spelling.pieces[token]
        return self._inner.accept_token(token) and self._follow(text)

    def accept_string(self, text: bytes, /) -> bool:
        return self._inner.accept_string(text) and self._follow(text)

    def rollback(self, count: int, /) -> None:
        self._inner.rollback(count)
        self._trail.rollback(count)

    def fill_next_token_bitmask(self, words: NDArray[np.int32], /) -> bool:
        if not self._inner.fill_next_token_bitmask(words):
            words[:] = -1
        if (key := (state := self._trail.state(), words.tobytes())) not in self._masks:
            allowed = np.unpackbits(words.view(np.uint8), bitorder="little").view(bool)
            self._narrow(state, allowed[: len(self._spelling.pieces)])
            self._masks[key] = np.packbits(allowed, bitorder="little").view(np.int32)
        words[0] = self._masks[key]
        return True

    def _narrow(self, state: ParserState, allowed: NDArray[np.bool_]) -> None:
        quotes = {number for number, _, _ in state.items if number < 0}
        others = [item for item in state.items if item[0] >= 0]
        kept = np.full(len(allowed), not quotes)
        if quotes:
            for number in quotes:
                kept |= self._nodes.tokens(number)
            if others:
                kept |= self._live(self._parser.state(others), allowed)
        elif self._tries_all:
            kept = self._live(state, allowed)
        kept[self._marked.all] = False
        kept[list(self._live_with_marks(state, allowed))] = True
        kept[self._stop_ids] = not state.cost
        allowed &= kept

    def _live(self, state: ParserState, allowed: NDArray[np.bool_]) -> NDArray[np.bool_]:
        if len(tokens := np.flatnonzero(allowed)) > _FEW_TOKENS:
            return self._spelling.successors(state)[1] >= 0
        live = np.zeros(len(allowed), bool)
        live[tokens] = [state.after_text(self._spelling.pieces[token]).cost < NEVER for token in tokens.tolist()]
        return live

    def _live_with_marks(self, state: ParserState, allowed: NDArray[np.bool_]) -> Iterator[int]:
        firsts, pieces = set(state.next_bytes), self._spelling.pieces
        for head, tokens in self._marked.by_head.items():
            if head[0] in firsts and (onward := state.after_text(head)).cost < NEVER:
                for token in tokens[allowed[tokens]].tolist():
                    if onward.after_text(pieces[token][len(head) :]).cost < NEVER:
                        yield token

    def _follow(self, text: bytes) -> bool:
        """Record text that xgrammar has just accepted, or take it back if it leaves the source."""
        if b'"' in text and not self._tries_all:
            self._tries_all = any(map(_is_mixed, accumulate(text, ParserState.after, initial=self._trail.state())))
        self._trail.add(text)
        if is_dead := self._trail.state().cost >= NEVER:
            self.rollback(1)
        return not is_dead


def _is_mixed(state: ParserState) -> bool:
    """Whether the string is a quote in some branches of a union, and not in others."""
    return len({number < 0 for number, _, _ in state.items}) > 1
