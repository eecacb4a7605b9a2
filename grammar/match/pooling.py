"""Pooling: adding up the probabilities of tokens that say the same thing, in JSON with fixed whitespace.

A mask alone pushes a model off its natural tokens in four ways:

- *Endings.* A model that means to end a value spreads its probability over many layouts of the ending. The mask forbids
  most of them, and so the value runs on.
- *Stubs.* A model that means to break the line after a bracket takes the token that stops at the bracket. It has never
  seen that token before a quote, so it garbles the string or closes the container.
- *Fragments.* A model that is forced to write a key that it didn't expect takes the shortest tokens, and then can't
  read the key back.
- *Prose.* After a tool's result, a model often means to answer in prose. Where the answer must be JSON, the mask
  leaves the call as the likeliest start, so the model calls its tool again.

In each case a *donor* token gives its probability to an allowed *heir*. A donor is never chosen, but its text can
always be written with other tokens.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from maskloop.grammar.match.merges import WORD_BYTES, allowed_starts, forced_token
from maskloop.grammar.protocol import Place, Pools, Position, Vocabulary

_STRING_END = re.compile(rb'((?:[^"\\]|\\.)*+")(.*)', re.DOTALL)
_MARKS = re.compile(rb"\s*(?:[],:}].*)?", re.DOTALL)
_NEXT_MARKS = (b"}", b"]", b",", b":")
"""A forbidden ending counts for the first of these that is allowed. Most break the line, as before a bracket."""
_OPENERS = re.compile(rb"(?!{\Z) ?[{[]*")
"""The tokens that may be stubs. A lone brace is left out: models get more fields right when they may take it."""
_VALUE_STARTS = [bytes([byte]) for byte in b'0123456789"[]{}-tfn']
_CLOSERS = (b"]", b"}")
_MEMBER_STARTS = [start for start in _VALUE_STARTS if start not in _CLOSERS]
_TABLES = 1024


class Pooling:
    """Finds the pools at each position, for one vocabulary. Any number of threads may share it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        ids = self._ids = vocabulary.ids
        self._openers = sorted(filter(_OPENERS.fullmatch, ids), key=len, reverse=True)
        self._quote_is_stub = all(b'"' + mark in ids for mark in _NEXT_MARKS)
        # An ending is a token, its part of the value with any closing quote, and the marks after that with no spaces.
        self._endings = {
            Place.IN_STRING: [
                (token, found[1], b"".join(found[2].split()))
                for piece, token in ids.items()
                if b'"' in piece and (found := _STRING_END.fullmatch(piece)) and _MARKS.fullmatch(found[2])
            ],
            Place.AFTER_VALUE: [
                (token, b"", b"".join(piece.split()))
                for piece, token in ids.items()
                if _MARKS.fullmatch(piece) and (b"\n" in piece or piece.strip())
            ],
        }
        tokens = {place: np.array([each[0] for each in endings], np.intp) for place, endings in self._endings.items()}
        self._bits = {place: (each >> 3, (1 << (each & 7)).astype(np.uint8)) for place, each in tokens.items()}
        """Where the endings are in a mask: the index of each one's byte, and its bit in that byte."""
        self._words = np.array([token for token, piece in enumerate(vocabulary.tokens) if piece.strip()], np.int32)
        self._of_endings = lru_cache(_TABLES)(self._table)

    def pools(self, position: Position, forced: Callable[[], bytes], admits: Callable[[bytes], bool]) -> Pools | None:
        """`forced` gives the text that must come next, and `admits` says whether a text may come next."""
        if position.mask is None or position.complete or position.slot is None:
            return None
        place = Place.AFTER_VALUE if position.slot.place is Place.IN_WORD else position.slot.place
        if place is Place.BEFORE_VALUE:
            return _packed(self._stubs(position, forced(), admits))
        if place is Place.IN_ESCAPE:
            return None
        fragments = {} if position.slot.free else self._fragments(position, forced()[:WORD_BYTES])
        if fragments or place not in self._bits:
            return _packed(fragments)
        places, bits = self._bits[place]
        return self._of_endings(place, (np.frombuffer(position.mask, np.uint8)[places] & bits).tobytes())

    def prose(self, position: Position, triggers: Sequence[bytes], admits: Callable[[bytes], bool]) -> Pools | None:
        """The pools at the start of a reply that is JSON or else calls, which begin with one of the `triggers`. Where
        the JSON can start in several ways, no one token can stand for it."""
        starts = [start for start in _VALUE_STARTS if admits(start) and not any(each[:1] == start for each in triggers)]
        if position.mask is None or len(starts) != 1:
            return None
        pieces = (starts[0] + b'"', starts[0])
        natural = next(
            (self._ids[each] for each in pieces if each in self._ids and position.allows(self._ids[each])), None
        )
        if natural is None:
            return None
        donors = self._words[np.frombuffer(position.mask, np.uint8)[self._words >> 3] >> (self._words & 7) & 1 == 0]
        return Pools(np.array([donors, np.full_like(donors, natural)]).tobytes())

    def _fragments(self, position: Position, forced: bytes) -> dict[int, int]:
        if (natural := forced_token(forced, position, self._ids)) is None:
            return {}
        return {token: natural for token in allowed_starts(forced, position, self._ids) if token != natural}

    def _stubs(self, position: Position, forced: bytes, admits: Callable[[bytes], bool]) -> dict[int, int]:
        """A stub is a token that a tokenizer would have joined to whatever may follow it."""
        moves: dict[int, int] = {}
        for piece in self._openers:
            if not position.allows(token := self._ids[piece]):
                continue
            heirs = []
            next_byte = forced[len(piece) : len(piece) + 1]  # Where this is forced, no other start need be tried.
            for start in [each for each in _VALUE_STARTS if each.startswith(next_byte)]:
                if admits(piece + start):
                    joined = self._ids.get(piece + start)
                    if joined is None or not position.allows(joined):
                        break
                    if start not in b"]}":
                        heirs.append(moves.get(joined, joined))
            else:
                if heirs:
                    moves[token] = heirs[0] if len(heirs) == 1 else token
        return moves

    def _table(self, place: Place, allowed: bytes) -> Pools | None:
        """The pools of the endings at a place. `allowed` has a byte for each ending, which is 0 if it is masked."""
        endings = list(zip(self._endings[place], allowed, strict=True))
        by_body: defaultdict[bytes, dict[bytes, int]] = defaultdict(dict)
        for (token, body, marks), is_allowed in endings:
            if is_allowed:
                by_body[body].setdefault(marks, token)
        possible = {marks[:1] for options in by_body.values() for marks in options}
        if {b",", b"]"} <= possible:
            return None  # The model decides whether an array goes on: with pooling, more arrays close too early.
        likeliest = next((mark for mark in _NEXT_MARKS if mark in possible), b"")
        moves = {}
        for (token, body, marks), is_allowed in endings:
            if is_allowed and (marks or not self._quote_is_stub):
                continue
            options = by_body.get(body, {})
            wishes = [marks[:size] for size in range(len(marks), 0, -1)]
            if not marks or marks[:1] not in possible:  # A comma never stands for the end of an array that may go on.
                wishes += [likeliest + b",", likeliest] if marks.startswith(b",") else [likeliest]
            if (found := next((options[wish] for wish in [*wishes, b""] if wish in options), token)) != token:
                moves[token] = found
        return _packed({token: moves.get(found, found) for token, found in moves.items()})


def unpacked(pools: Pools) -> NDArray[np.int32]:
    """`[2, pairs]`: the donors, and their heirs."""
    return np.frombuffer(pools, np.int32).reshape(2, -1)


def unbiased(pools: Pools, bias: Mapping[int, float]) -> Pools | None:
    """A logit bias is meant for one exact token. So a biased token is no donor, and one biased down is no heir."""
    pairs = unpacked(pools)
    lowered = [token for token, amount in bias.items() if amount < 0]
    kept = pairs[:, ~(np.isin(pairs[0], list(bias)) | np.isin(pairs[1], lowered))]
    return Pools(kept.tobytes()) if kept.size else None


def may_be_empty(position: Position, vocabulary: Vocabulary) -> bool:
    """Whether an array or an object has just opened, which may either close or have a member."""

    def allows_any(pieces: Iterable[bytes]) -> bool:
        return any(position.allows(vocabulary.ids[piece]) for piece in pieces if piece in vocabulary.ids)

    return bool(position.slot and position.slot.is_first and allows_any(_CLOSERS) and allows_any(_MEMBER_STARTS))


def heir(pools: Pools | None, token: int) -> int:
    """The token that takes this one's probability, or the token itself if it is no donor."""
    if pools is None:
        return token
    donors, heirs = unpacked(pools)
    found = heirs[donors == token]
    return int(found[0]) if found.size else token


def _packed(moves: Mapping[int, int]) -> Pools | None:
    return Pools(np.array([list(moves), list(moves.values())], np.int32).tobytes()) if moves else None
