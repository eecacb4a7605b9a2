"""What all the values of one answer share: its prompt, its tokens, its options and its model."""

import sys
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from maskloop import limits
from maskloop.grammar.match.guessing import PRIORS, FreeText, look_ahead
from maskloop.grammar.protocol import DraftPlan, Position, SequenceSpec
from maskloop.grammar.steering.escaping import json_strings
from maskloop.grammar.steering.inquiry import Branch, Inquiry, Logits, Model, Path, Probe
from maskloop.grammar.steering.search import END
from maskloop.grammar.steering.shared import Shared
from maskloop.grammar.steering.token_classes import Ids, TokenClasses

_LEAST_CHANCE = 0.002
"""A guess in a branch has its room anyway, so it is made on small odds."""
_LEAST_PROSE_CHANCE = 0.25
"""In prose nearly all such guesses fail, and a batch of them would slow every row."""


@dataclass(frozen=True)
class Context:
    spec: SequenceSpec
    model: Model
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
        """The tokens that may follow a start of an option, and END if it is one."""
        options = map(self.options.__getitem__, self.options_from(path))
        return list(dict.fromkeys(option[len(path)] if len(option) > len(path) else END for option in options))

    def after_option(self, path: Path) -> list[int]:
        """The same, with the stop tokens in place of END."""
        onward = self.option_steps(path)
        return [token for token in onward if token != END] + (self.stops.tolist() if END in onward else [])

    def read_ahead(
        self, start: int, path: Path, before: bytes, goes_on: Callable[[Path], bool], *, copies: bool = True
    ) -> Inquiry[Path]:
        """Lets the model write on from the path with no mask, for as long as `goes_on` holds.

        `before` is the last of the text before the path. Where the model mostly `copies`, each pass carries a guess.
        """
        tokens = path

        def read(at: Path, logits: Logits) -> None:
            nonlocal tokens
            if at == tokens and goes_on(tokens):
                tokens = (*tokens, self.model.own_choice(start, at, logits))

        while goes_on(tokens):
            text = self.prompt[-limits.DRAFT_SOURCE_BYTES :] + before + self.text(tokens)
            most = min(limits.BRANCH_TOKENS - 1, self.spec.reach - start - len(tokens))
            plan = DraftPlan(text, PRIORS, _LEAST_CHANCE if copies else _LEAST_PROSE_CHANCE, most)
            guesses = look_ahead(FreeText(), Position(None, False), plan, self.classes.vocabulary).guesses
            guessed = [guess.token for guess in guesses if guess.drafted]
            yield Probe(start, [Branch((*tokens, *guessed), 1 + len(guessed))], read)
        return tokens

    @cached_property
    def prompt(self) -> bytes:
        return b"".join(map(self.classes.vocabulary.tokens.__getitem__, self.spec.prompt))

    @cached_property
    def prompt_strings(self) -> list[int]:
        return json_strings(self.prompt)

    @cached_property
    def stops(self) -> Ids:
        vocabulary = self.classes.vocabulary
        return np.array(
            sorted(t for t in vocabulary.stop_ids | self.spec.stop_ids if t < len(vocabulary.tokens)), np.intp
        )

    @cached_property
    def number_ends(self) -> Ids:
        return np.sort(np.concatenate([self.classes.number_ends, self.stops]), kind="stable")

    @cached_property
    def word_ends(self) -> Ids:
        return np.sort(
            np.concatenate([self.classes.word_ends, self.stops, np.array(list(self.spec.markers), np.intp)]),
            kind="stable",
        )

    @cached_property
    def options(self) -> list[Path]:
        """Sorted, so that those with the same start lie together."""
        return sorted(set(self.spec.options))
