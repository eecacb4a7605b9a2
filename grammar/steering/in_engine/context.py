"""What inquiries read: one answer's context, and the tables that the answers of an engine share."""

import hashlib
import string
import sys
from bisect import bisect_left
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from maskloop import limits
from maskloop.grammar.match.guessing import PRIORS, FreeText, look_ahead
from maskloop.grammar.protocol import FREE_POSITION, DraftPlan, SequenceSpec, Vocabulary
from maskloop.grammar.steering.in_engine.inquiry import Branch, Inquiry, Logits, Path, PathSampler, Probe
from maskloop.grammar.steering.in_engine.search import END, SearchStep

T = TypeVar("T")
Ids = NDArray[np.intp]

DELIMITERS = b" \t\r\n,;\"'()[]{}<>|="
"""The bytes that separate the words of a text that isn't JSON."""
_LEAST_CHANCE = 0.002
"""Reading ahead drafts on very small odds, since a branch has room in the pass for several tokens anyway."""
_LEAST_PROSE_CHANCE = 0.25
"""In prose nearly all such guesses fail, and a batch of them would slow every sequence."""


class TokenClasses:
    """Sets of a vocabulary's tokens, by their first byte. Each is an array of ids in rising order."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        firsts = np.array([piece[0] if piece else -1 for piece in vocabulary.tokens])

        def beginning_with(characters: bytes) -> Ids:
            return np.flatnonzero(np.isin(firsts, list(characters)))

        self.quotes = beginning_with(b'"')
        self.number_ends = beginning_with(b" \t\r\n,]}")
        self.word_ends = beginning_with(DELIMITERS)
        self.separators = beginning_with((string.punctuation + string.whitespace).encode())


class SharedTable(Generic[T]):
    """Results by path. The first sequence to need one claims it and computes it, and the others wait."""

    def __init__(self, claims: dict[Hashable, object]) -> None:
        self.known: dict[Path, T] = {}
        self._claims = claims

    def claim(self, path: Path, owner: object) -> bool:
        """Whether this sequence is the one to compute the entry. It must release its claims before it waits."""
        return self._claims.setdefault((self, path), owner) is owner


class Shared:
    """What the samples of one prompt work out about a choice's options. None of it depends on their random draws."""

    def __init__(self) -> None:
        self._claims: dict[Hashable, object] = {}
        self._scores: LRUCache[bytes, SharedTable[tuple[float, ...]]] = LRUCache(limits.KEPT_CHOICES)
        self._steps: LRUCache[bytes, SharedTable[list[SearchStep]]] = LRUCache(limits.KEPT_CHOICES)

    def scores(self, spec: SequenceSpec) -> SharedTable[tuple[float, ...]]:
        """The scores of all the options, by the tokens of the answer that come before them."""
        return self._table(self._scores, spec)

    def steps(self, spec: SequenceSpec, *more: object) -> SharedTable[list[SearchStep]]:
        """The search's steps, by the prefix that they extend. `more` is whatever else they depend on."""
        return self._table(self._steps, spec, *more)

    def release(self, owner: object) -> None:
        """Drop a sequence's claims, when it has computed them, ended or been paused, so that another may take over."""
        for key in [key for key, claimant in self._claims.items() if claimant is owner]:
            del self._claims[key]

    def _table(self, tables: LRUCache[bytes, SharedTable[T]], spec: SequenceSpec, *more: object) -> SharedTable[T]:
        question = spec.scope, spec.prompt, [tile.key for tile in spec.tiles], spec.options, sorted(spec.stop_ids), more
        return tables.setdefault(hashlib.blake2b(repr(question).encode()).digest(), SharedTable(self._claims))


@dataclass(frozen=True)
class AnswerContext:
    """What all the values of one answer share. It also stands for its sequence, in claims on `Shared` tables."""

    spec: SequenceSpec
    model: PathSampler
    classes: TokenClasses
    shared: Shared

    def piece(self, token: int) -> bytes:
        return self.spec.markers.get(token) or self.classes.vocabulary.tokens[token]

    def text(self, path: Path) -> bytes:
        return b"".join(map(self.piece, path))

    def options_from(self, path: Path) -> range:
        """The indices of the `options` that begin with the path."""
        return range(bisect_left(self.options, path), bisect_left(self.options, (*path, sys.maxsize)))

    def option_steps(self, path: Path) -> list[int]:
        """The tokens that may follow a prefix of some options, with END if the prefix is a whole option."""
        options = map(self.options.__getitem__, self.options_from(path))
        return list(dict.fromkeys(option[len(path)] if len(option) > len(path) else END for option in options))

    def after_option(self, path: Path) -> list[int]:
        """`option_steps`, with the stop tokens in place of END."""
        onward = self.option_steps(path)
        return [token for token in onward if token != END] + (self.stops.tolist() if END in onward else [])

    def read_ahead(
        self, start: int, path: Path, before: bytes, goes_on: Callable[[Path], bool], *, copies: bool = True
    ) -> Inquiry[Path]:
        """Let the model extend the path with no mask while `goes_on` holds, and return the longer path. `before` is the
        text just before the path. Each pass verifies a draft, which is bolder if the model `copies`."""
        tokens = path

        def read(at: Path, logits: Logits) -> None:
            nonlocal tokens
            if at == tokens and goes_on(tokens):
                tokens = (*tokens, self.model.own_choice(start, at, logits))

        while goes_on(tokens):
            text = self.prompt[-limits.DRAFT_SOURCE_BYTES :] + before + self.text(tokens)
            most = min(limits.BRANCH_TOKENS - 1, self.spec.reach - start - len(tokens))
            plan = DraftPlan(text, PRIORS, _LEAST_CHANCE if copies else _LEAST_PROSE_CHANCE, most)
            guesses = look_ahead(FreeText(), FREE_POSITION, plan, self.classes.vocabulary).guesses
            guessed = [guess.token for guess in guesses if guess.drafted]
            yield Probe(start, [Branch((*tokens, *guessed), 1 + len(guessed))], read)
        return tokens

    @cached_property
    def prompt(self) -> bytes:
        return b"".join(map(self.classes.vocabulary.tokens.__getitem__, self.spec.prompt))

    @cached_property
    def stops(self) -> Ids:
        vocabulary = self.classes.vocabulary
        stops = vocabulary.stop_ids | self.spec.stop_ids
        return np.array(sorted(token for token in stops if token < len(vocabulary.tokens)), np.intp)

    @cached_property
    def number_ends(self) -> Ids:
        return np.sort(np.concatenate([self.classes.number_ends, self.stops]), kind="stable")

    @cached_property
    def word_ends(self) -> Ids:
        markers = np.array(list(self.spec.markers), np.intp)
        return np.sort(np.concatenate([self.classes.word_ends, self.stops, markers]), kind="stable")

    @cached_property
    def options(self) -> list[Path]:
        """A choice's options, sorted so that those with a common prefix lie together."""
        return sorted(set(self.spec.options))
