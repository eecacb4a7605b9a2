"""One value that is being chosen: where it ends, and how its prefixes go on."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from maskloop import limits
from maskloop.grammar.guessing import PRIORS, FreeText, look_ahead
from maskloop.grammar.steering.escaping import json_strings
from maskloop.grammar.steering.inquiry import Branch, Floats, Inquiry, Logits, Masks, Model, Odds, Path, Probe, log_sum
from maskloop.grammar.steering.search import END, Prefix, Step, Tree, best_first
from maskloop.grammar.steering.token_classes import DELIMITERS, Ids, TokenClasses
from maskloop.grammar.steering.written import CLEAR, SURE
from maskloop.protocols import DraftPlan, Place, Position, RowSpec, Slot, mask_of

_LEAST_CHANCE = 0.002
"""A guess in a branch has its room anyway, so it is made on small odds."""
_NEVER = -1e4
"""The weight of a token that was taken though it has no probability, as under a ban."""
_FINISHED_JSON = re.compile(rb'\s*(?:[][{]|"(?:[^"\\]|\\.)*+"|true|false|null|-?\d[\d.eE+-]*+.)', re.DOTALL)
_OPEN_STRING = re.compile(rb'\s*"(?:[^"\\]|\\.)*+', re.DOTALL)
_DELIMITER = re.compile(b"[%s]" % re.escape(DELIMITERS))
_NO_TOKENS: Ids = np.empty(0, np.intp)


@dataclass(frozen=True)
class Context:
    """What all the values of one answer share."""

    spec: RowSpec
    model: Model
    classes: TokenClasses

    def piece(self, token: int) -> bytes:
        return self.spec.markers.get(token) or self.classes.vocabulary.tokens[token]

    def text(self, path: Path) -> bytes:
        return b"".join(map(self.piece, path))

    def after_option(self, path: Path) -> list[int]:
        """The tokens that may follow a start of an option, the stop tokens among them."""
        onward = self.options[path]
        return [token for token in onward if token != END] + (self.stops.tolist() if END in onward else [])

    def read_ahead(self, start: int, path: Path, before: bytes, goes_on: Callable[[Path], bool]) -> Inquiry[Path]:
        """Lets the model write on from the path with no mask, for as long as `goes_on` holds.

        `before` is the last of the text before the path. The model mostly copies, so each pass carries a guess.
        """
        tokens = path

        def read(at: Path, logits: Logits) -> None:
            nonlocal tokens
            if at == tokens and goes_on(tokens):
                tokens = (*tokens, self.model.own_choice(start, at, logits))

        while goes_on(tokens):
            text = self.prompt[-limits.DRAFT_SOURCE_BYTES :] + before + self.text(tokens)
            most = min(limits.BRANCH_TOKENS - 1, self.spec.reach - start - len(tokens))
            plan = DraftPlan(text, PRIORS, _LEAST_CHANCE, most)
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
        return np.concatenate([self.classes.number_ends, self.stops])

    @cached_property
    def word_ends(self) -> Ids:
        return np.concatenate([self.classes.word_ends, self.stops, np.array(list(self.spec.markers), np.intp)])

    @cached_property
    def options(self) -> Mapping[Path, Sequence[int]]:
        """The tokens that may follow each start of an option."""
        trie: dict[Path, dict[int, None]] = {}
        for option in self.spec.options:
            for size, token in enumerate((*option, END)):
                trie.setdefault(option[:size], {})[token] = None
        return {path: list(tokens) for path, tokens in trie.items()}


class Value:
    """Its paths follow the answer's first `start` tokens, by when `written` of it is there already.

    An option of a choice has only the tokenizer's own spelling, so that it is scored as `probabilities` scores it.
    """

    def __init__(self, context: Context, slot: Slot, start: int, written: bytes, *, is_option: bool = False) -> None:
        self.start, self.slot, self.is_option = start, slot, is_option
        self.is_json = slot.place not in (Place.IN_TEXT, Place.IN_OPTION)
        self.is_listed = slot.listed or is_option
        self.tree = Tree(written, context.spec.sampling, start, listed=self.is_listed)
        self.overdue: set[Path] = set()
        """The prefixes after which the model would have ended the value, but could not."""
        self.taken = self.tree.root
        """What the sampler has written."""
        self.has_choice = False
        """Some position so far was not forced."""
        self._context = context

    def closers(self, text: bytes) -> Ids:
        """The tokens that would end the value after `text` without adding to it."""
        context = self._context
        if self.is_option or self.slot.place is Place.IN_OPTION:
            return context.stops
        if not self.is_json:
            return context.word_ends if text.lstrip(DELIMITERS) else context.stops
        if _OPEN_STRING.fullmatch(text):
            return context.classes.quotes
        return context.number_ends if text[-1:].isdigit() else _NO_TOKENS

    def take(self, token: int, position: Position, odds: Odds) -> None:
        """Follow the sampler."""
        self.has_choice |= not (position.slot and position.slot.forced is not None)
        taken = END if token in self.closers(self.taken.text) else token
        self.taken = self.tree.expand(self.taken, self._steps(self.taken, position, odds, taken), taken)[taken]

    def search(self) -> Inquiry[Prefix]:
        listed = len(self._context.options) if self.is_option else limits.LISTED_ROUNDS
        rounds = listed if self.is_listed else limits.SEARCH_ROUNDS
        return best_first(self.tree, self._expand, self.taken, rounds)

    def picks(self, prefix: Prefix) -> list[Sequence[int]]:
        """What the sampler must take to write it."""
        return [self.closers(prefix.text).tolist() if token == END else [token] for token in prefix.path]

    def _expand(self, due: list[Prefix]) -> Inquiry[Prefix | None]:
        if self.is_option:
            walks = [self._along_option(prefix) for prefix in due]
        else:
            walks = yield lambda masks: [self._along_forced(prefix, masks) for prefix in due]
        positions = {path: position for walk in walks for path, position in walk.items()}
        onward: dict[Path, Prefix | None] = {}

        def read(path: Path, logits: Logits) -> None:
            if prefix := self.tree.open_at(path):
                odds = self._context.model.odds(self.start, path, logits, positions[path])
                children = self.tree.expand(prefix, self._steps(prefix, positions[path], odds))
                onward[path] = max(children.values(), key=lambda child: child.rank, default=None)

        for prefix in (prefix for prefix, walk in zip(due, walks, strict=True) if not walk):
            self.tree.finish(prefix)
        if branches := [Branch(max(walk, key=len), len(walk)) for walk in walks if walk]:
            yield Probe(self.start, branches, read)
        return onward.get(max(walks[0], key=len)) if walks[0] else None

    def _along_option(self, prefix: Prefix) -> dict[Path, Position]:
        """The prefix, and those after it for as long as there is one way on. One pass scores them all."""
        paths, options = [prefix.path], self._context.options
        while len(paths) < limits.BRANCH_TOKENS and len(onward := options[paths[-1]]) == 1 and onward[0] != END:
            paths.append((*paths[-1], onward[0]))
        width = len(self._context.classes.vocabulary.tokens)
        return {path: Position(mask_of(self._context.after_option(path), width), False) for path in paths}

    def _along_forced(self, prefix: Prefix, masks: Masks) -> dict[Path, Position]:
        """The same, by the masks. It is empty if free text follows the prefix, or the answer has no room for more."""
        walk: dict[Path, Position] = {}
        path, text = prefix.path, prefix.text
        while len(walk) < limits.BRANCH_TOKENS and self.start + len(path) <= self._context.spec.reach:
            slot = (position := masks(self.start, path)).slot
            if slot is None or slot.free:
                break
            walk[path] = position
            if slot.forced is None or self._is_finished(text := text + self._context.piece(slot.forced)):
                break
            path = (*path, slot.forced)
        return walk

    def _is_finished(self, text: bytes) -> bool:
        if self.is_option or self.slot.place is Place.IN_OPTION:
            return False
        return bool(_FINISHED_JSON.match(text) if self.is_json else _DELIMITER.search(text.lstrip(DELIMITERS)))

    def _steps(self, prefix: Prefix, position: Position, odds: Odds, taken: int | None = None) -> list[Step]:
        closers, scale = self.closers(prefix.text), self._scale(odds)
        allowed = self._among_options(prefix, odds.allowed) if self.is_option else odds.allowed
        tokens = np.setdiff1d(np.flatnonzero(allowed > -np.inf), closers, assume_unique=True)
        if position.slot and position.slot.forced is not None and tokens.size and not self.is_option:
            # Each way to spell forced text counts for one, and that is the sampler's if it was here.
            token = position.slot.forced if taken is None else taken
            sampled = {token: log_sum(scale(allowed[tokens]))} if token in tokens else {}
        else:
            fanout = limits.LISTED_FANOUT if self.is_listed else limits.SEARCH_FANOUT
            if len(tokens) > fanout and not self.is_option:
                likeliest = tokens[np.argsort(-allowed[tokens], kind="stable")[:fanout]]
                tokens = np.union1d(likeliest, tokens[tokens == taken])
            sampled = dict(zip(tokens.tolist(), scale(allowed[tokens]).tolist(), strict=True))
        sampled = {token: weight for token, weight in sampled.items() if self._context.piece(token)}
        weights = dict(sampled)
        if (end := log_sum(scale(allowed[closers]))) > -math.inf:
            sampled[END] = end
            weights[END] = max(end, float(scale(np.array([log_sum(odds.own[closers])], np.float32))[0]))
        elif self._may_end(prefix, position, closers):
            sampled[END] = weights[END] = _NEVER
        elif not self.is_listed and log_sum(odds.own[closers]) > SURE:
            self.overdue.add(prefix.path)
        if not self.is_option:
            self._keep_digits_apart(prefix, position, odds, weights, scale)
        if taken is not None:
            weights.setdefault(taken, _NEVER)
        texts = {token: prefix.text + (b"" if token == END else self._context.piece(token)) for token in weights}
        return [
            Step(token, text, token == END or self._is_finished(text), weights[token], sampled.get(token, _NEVER))
            for token, text in texts.items()
        ]

    def _may_end(self, prefix: Prefix, position: Position, closers: Ids) -> bool:
        """Though the tokens that would end it are banned: an answer that can't go on needs none."""
        if self.is_option:
            return END in self._context.options[prefix.path]
        return position.complete and len(closers) > 0

    def _among_options(self, prefix: Prefix, allowed: Floats) -> Floats:
        tokens = self._context.after_option(prefix.path)
        kept = np.full_like(allowed, -np.inf)
        kept[tokens] = allowed[tokens]
        return kept

    def _keep_digits_apart(
        self, prefix: Prefix, position: Position, odds: Odds, weights: dict[int, float], scale: "_Scale"
    ) -> None:
        """A separator that the model wants after a digit, and can't have, counts for whatever else ends the run.

        More digits would make another number, so they are ruled out, unless a pattern allows nothing else.
        """
        wish, piece = int(odds.own.argmax()), self._context.piece
        if not prefix.text[-1:].isdigit() or odds.own[wish] < CLEAR or position.allows(wish):
            return
        separators = np.concatenate([self._context.classes.separators, self._context.stops])
        if wish not in separators:
            return
        others = {token: weight for token, weight in weights.items() if token == END or not piece(token)[:1].isdigit()}
        if others or (self.is_json and b'"' not in prefix.text):
            weights.clear()
            spare = log_sum(scale(odds.own[separators])) - log_sum(np.array(list(others.values())))
            weights.update({token: weight + max(spare, 0) for token, weight in others.items()})

    def _scale(self, odds: Odds) -> "_Scale":
        """One of a list is tempered as a whole. Any other value is tempered token by token, as the sampler does."""
        sampling = self._context.spec.sampling
        if sampling.is_greedy:
            return _Scale(1, 0)
        return _Scale(
            sampling.temperature, 0 if self.is_listed else log_sum(odds.own / np.float32(sampling.temperature))
        )


@dataclass(frozen=True)
class _Scale:
    """From log-probabilities to weights."""

    temperature: float
    total: float

    def __call__(self, logs: Floats) -> Floats:
        return logs / np.float32(self.temperature) - np.float32(self.total)
