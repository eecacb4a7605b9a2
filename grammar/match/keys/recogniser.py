"""xgrammar's matcher for a grammar that only counts keys, narrowed so that no key comes twice.

Running every token through our parser would be far too slow, and few tokens can be wrong on account of the used keys.
Two kinds are tried: those that spell towards a used key from here, and the *suspects*, which hold a comma or the start
of a key, and so may reach a new member from somewhere else.
"""

import codecs
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import xgrammar
from numpy.typing import NDArray

from maskloop.grammar.match.keys.keyed_parser import KeyedParser
from maskloop.grammar.match.keys.listing import Punctuation
from maskloop.grammar.match.network import NEVER
from maskloop.grammar.match.parser import ParserState
from maskloop.grammar.match.trail import Trail

Ids = NDArray[np.intp]

_SPACED_QUOTE = re.compile(rb'[ \t\r\n]+"')
_ONLY_IN_STRINGS = ord("~")


class TokenIndex:
    """Finds tokens by their text. It is made once for a vocabulary, and threads may share it."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        self.tokens = tokens
        self._ids = sorted(range(len(tokens)), key=tokens.__getitem__)
        self._sorted = [tokens[token] for token in self._ids]
        self._spaced_quotes = np.flatnonzero([bool(_SPACED_QUOTE.match(text)) for text in tokens])
        self._bytes = np.frombuffer(b"".join(tokens), np.uint8)
        self._ends = np.cumsum(np.fromiter(map(len, tokens), np.intp))
        self.suspects = cache(self._find_suspects)

    def is_prefix(self, text: bytes) -> bool:
        at = bisect_left(self._sorted, text)
        return at < len(self._sorted) and self._sorted[at].startswith(text)

    def starting_with(self, text: bytes) -> list[int]:
        start = bisect_left(self._sorted, text)
        return self._ids[start : bisect_right(self._sorted, text, start, key=lambda token: token[: len(text)])]

    def _find_suspects(self, openers: frozenset[int], closers: frozenset[int]) -> tuple[Ids, Ids]:
        """The tokens that may reach a new member: from anywhere, and from inside a string. `openers` are the bytes
        that can begin a second member, and `closers` those that can end a string."""
        opening = np.union1d(self._holding(openers), self._spaced_quotes)
        return opening, np.intersect1d(opening, self._holding(closers))

    def _holding(self, wanted: frozenset[int]) -> Ids:
        places = np.flatnonzero(np.isin(self._bytes, list(wanted)))
        return np.unique(np.searchsorted(self._ends, places, side="right"))


@dataclass(eq=False, repr=False)
class KeyedRecogniser:
    """A `Recogniser`. Its parser is costly to make, so it is made only once a second member could begin."""

    _inner: xgrammar.GrammarMatcher
    _new_parser: Callable[[], KeyedParser]
    _punctuations: Collection[Punctuation]
    _index: TokenIndex
    _stop_ids: Collection[int]

    def __post_init__(self) -> None:
        self.is_completed, self.is_terminated = self._inner.is_completed, self._inner.is_terminated
        self._openers = frozenset((each.comma + each.key_start).encode()[0] for each in self._punctuations)
        closers = frozenset("".join(each.closers for each in self._punctuations).encode())
        self._suspects, self._suspects_in_string = self._index.suspects(self._openers, closers)
        self._bans: dict[ParserState, tuple[Ids, NDArray[np.int32]]] = {}
        self._trail = Trail(self._new_parser, self._bans.clear)

    def accept_token(self, token: int, /) -> bool:
        is_accepted = self._inner.accept_token(token)
        return is_accepted and self._follow(b"" if token in self._stop_ids else self._index.tokens[token])

    def accept_string(self, text: bytes, /) -> bool:
        return self._inner.accept_string(text) and self._follow(text)

    def rollback(self, count: int, /) -> None:
        self._inner.rollback(count)
        self._trail.rollback(count)

    def fill_next_token_bitmask(self, words: NDArray[np.int32], /) -> bool:
        narrows = self._inner.fill_next_token_bitmask(words)
        if not self._trail.has_begun and not _allowed(self._suspects, words):
            return narrows
        if (state := self._trail.state()) not in self._bans:
            self._bans[state] = _as_words([*self._towards_used_keys(state), *self._past_commas(state, words)])
        places, kept = self._bans[state]
        if len(places):
            words[0, places] &= kept
        return narrows or bool(len(places))

    def find_jump_forward_string(self) -> str:
        forced = self._inner.find_jump_forward_string()
        if not self._trail.has_begun:
            return forced
        state, more = self._trail.state().after_text(forced.encode()), bytearray()
        if not self._trail.parser.risky_bytes(state):
            return forced
        while state.cost and len(state.next_bytes) == 1:
            more.append(state.next_bytes[0])
            state = state.after(more[-1])
        try:
            return forced + codecs.getincrementaldecoder("utf-8")().decode(more)
        except UnicodeDecodeError:  # The answer so far ends inside a character, so the rest is not a string.
            return forced

    def likely_key(self) -> bytes:
        """In or just before a key: the rest, through its colon, of the first unused key in the schema that fits."""
        state, leads = self._trail.state(), [each.key_start.encode() for each in self._punctuations]
        for end in sorted({lead[start:] for lead in leads for start in range(len(lead) + 1)}, key=len):
            for key, rest in self._trail.parser.unused_keys(state.after_text(end)):
                return end + rest + key.punctuation.colon.encode()
        return b""

    def _follow(self, text: bytes) -> bool:
        """Record text that xgrammar has just accepted, or take it back if it would need a key twice."""
        self._trail.add(text)
        if (self._trail.has_begun or not self._openers.isdisjoint(text)) and self._is_dead(self._trail.state()):
            self.rollback(1)
            return False
        return True

    def _towards_used_keys(self, state: ParserState) -> Iterator[int]:
        pending = [(state, b"")]
        while pending:
            state, text = pending.pop()
            for byte in self._trail.parser.risky_bytes(state):
                if not self._index.is_prefix(longer := text + bytes([byte])):
                    continue
                if self._is_dead(state.after(byte)):
                    yield from self._index.starting_with(longer)
                else:
                    pending.append((state.after(byte), longer))

    def _past_commas(self, state: ParserState, words: NDArray[np.int32]) -> Iterator[int]:
        in_string = state.after(_ONLY_IN_STRINGS) is not self._trail.parser.nowhere
        for token in _allowed(self._suspects_in_string if in_string else self._suspects, words):
            if token not in self._stop_ids and self._is_dead(state.after_text(self._index.tokens[token])):
                yield token

    def _is_dead(self, state: ParserState) -> bool:
        """Whether no ending exists. If even the start costs `NEVER`, the answer is too long for costs to tell."""
        return state.cost >= NEVER > self._trail.parser.start.cost


def _allowed(tokens: Ids, words: NDArray[np.int32]) -> list[int]:
    allowed: list[int] = tokens[words[0, tokens >> 5] >> (tokens & 31) & 1 == 1].tolist()
    return allowed


def _as_words(banned: list[int]) -> tuple[Ids, NDArray[np.int32]]:
    """The indices of the mask's 32-bit words that hold these tokens, and the bits to keep in each of those words."""
    bits: dict[int, int] = {}
    for token in banned:
        bits[token >> 5] = bits.get(token >> 5, 0) | 1 << (token & 31)
    return np.array(list(bits), np.intp), ~np.array(list(bits.values()), np.uint32).view(np.int32)
