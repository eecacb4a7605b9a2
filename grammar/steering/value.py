"""One value that is being chosen: where it ends, and how its prefixes go on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from maskloop import limits
from maskloop.grammar.protocol import Place, Position, Slot, mask_of
from maskloop.grammar.steering.context import Context
from maskloop.grammar.steering.inquiry import Branch, Floats, Inquiry, Logits, Masks, Odds, Path, Probe, Wait, log_sum
from maskloop.grammar.steering.search import END, Prefix, Step, Tree, best_first
from maskloop.grammar.steering.shared import Shared, Table
from maskloop.grammar.steering.token_classes import DELIMITERS, Ids
from maskloop.grammar.steering.written import CLEAR, SURE, Seen

_NEVER = -1e4
"""The weight of a token that was taken though it has no probability, as under a ban."""
_FINISHED_JSON = re.compile(rb'\s*(?:[][{]|"(?:[^"\\]|\\.)*+"|true|false|null|-?\d[\d.eE+-]*+.)', re.DOTALL)
_OPEN_STRING = re.compile(rb'\s*"(?:[^"\\]|\\.)*+', re.DOTALL)
_DELIMITER = re.compile(b"[%s]" % re.escape(DELIMITERS))
_NO_TOKENS: Ids = np.empty(0, np.intp)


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
        self._shared_rounds = 0
        """Those in a row that have needed no pass of this row's."""

    def closers(self, text: bytes) -> Ids:
        """The rising ids of the tokens that would end the value after `text` without adding to it."""
        context = self._context
        if self.is_option or self.slot.place is Place.IN_OPTION:
            return context.stops
        if not self.is_json:
            return context.word_ends if text.lstrip(DELIMITERS) else context.stops
        if _OPEN_STRING.fullmatch(text):
            return context.classes.quotes
        return context.number_ends if text[-1:].isdigit() else _NO_TOKENS

    def take(self, seen: Seen) -> None:
        """Follow the sampler."""
        prefix, position = self.taken, seen.position
        self.has_choice |= not (position.slot and position.slot.forced is not None)
        taken = END if _among(self.closers(prefix.text), np.array([seen.token]))[0] else seen.token
        if self.has_choice or self.is_option:
            steps = self._steps(prefix, position, seen.odds, taken)
        else:  # All values begin so, and its probability would tell none from another.
            steps = [self._step(prefix, taken, 0, 0)]
        self.taken = self.tree.expand(prefix, steps, taken)[taken]

    def search(self) -> Inquiry[Prefix]:
        listed = sum(len(option) + 1 for option in self._context.options) if self.is_option else limits.LISTED_ROUNDS
        rounds = listed if self.is_listed else limits.SEARCH_ROUNDS
        return best_first(self.tree, self._expand, self.taken, rounds)

    def picks(self, prefix: Prefix) -> list[Sequence[int]]:
        """What the sampler must take to write it."""
        return [self.closers(prefix.text).tolist() if token == END else [token] for token in prefix.path]

    def _expand(self, due: list[Prefix]) -> Inquiry[Prefix | None]:
        if self.is_option:
            return (yield from self._expand_options(due))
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

    def _expand_options(self, due: list[Prefix]) -> Inquiry[Prefix | None]:
        """The tree grows alike whichever sample of the prompt computed its steps, so sharing changes no draw."""
        context, table = self._context, self._option_steps
        width = len(context.classes.vocabulary.tokens)

        def read(path: Path, logits: Logits) -> None:
            position = Position(mask_of(context.after_option(path), width), False)
            prefix = Prefix(path, self.tree.root.text + context.text(path))
            table.known[path] = self._steps(prefix, position, context.model.odds(self.start, path, logits, position))

        walks = [self._along_option(prefix.path) for prefix in due]
        self._shared_rounds += 1
        if self._shared_rounds > limits.SHARED_ROUNDS:
            self._shared_rounds = 0
            yield Wait()
        while unknown := [walk for walk in walks if not all(path in table.known for path in walk)]:
            own = [Branch(walk[-1], len(walk)) for walk in unknown if table.claim(walk[-1], context)]
            yield Probe(self.start, own, read) if own else Wait()
            context.shared.release(context)
            self._shared_rounds = 0
        children: dict[int, Prefix] = {}
        for walk in reversed(walks):  # The first is the lead's, whose children are wanted.
            for path in walk:
                prefix = self.tree.open_at(path)
                children = self.tree.expand(prefix, table.known[path]) if prefix else {}
        return max(children.values(), key=lambda child: child.rank, default=None)

    @cached_property
    def _option_steps(self) -> Table[list[Step]]:
        """Options that follow a sample's own thinking are its alone."""
        spec, shared = self._context.spec, Shared() if self.start else self._context.shared
        return shared.steps(spec, replace(spec.sampling, seed=0), self.is_json)

    def _along_option(self, path: Path) -> list[Path]:
        """The path, and those after it for as long as there is one way on. One pass scores them all."""
        paths, steps = [path], self._context.option_steps
        while len(paths) < limits.BRANCH_TOKENS and len(onward := steps(paths[-1])) == 1 and onward[0] != END:
            paths.append((*paths[-1], onward[0]))
        return paths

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
        allowed = odds.allowed
        tokens = np.flatnonzero(allowed > -np.inf)
        if self.is_option:
            tokens = np.intersect1d(tokens, self._context.after_option(prefix.path), assume_unique=True)
        is_closer = _among(closers, tokens)
        tokens, ends, kept = tokens[~is_closer], tokens[is_closer], log_sum(allowed[tokens])
        if position.slot and position.slot.forced is not None and tokens.size and not self.is_option:
            # Each way to spell forced text counts for one, and that is the sampler's if it was here.
            token = position.slot.forced if taken is None else taken
            sampled = {token: log_sum(scale(allowed[tokens]))} if token in tokens else {}
        else:
            fanout = limits.LISTED_FANOUT if self.is_listed else limits.SEARCH_FANOUT
            if len(tokens) > fanout and not self.is_option:
                likeliest = tokens[np.argsort(-allowed[tokens], kind="stable")[:fanout]]
                tokens = np.concatenate([likeliest, tokens[tokens == taken]])
            sampled = dict(zip(tokens.tolist(), scale(allowed[tokens]).tolist(), strict=True))
        sampled = {token: weight for token, weight in sampled.items() if self._context.piece(token)}
        weights = dict(sampled)
        if ends.size:
            sampled[END] = end = log_sum(scale(allowed[ends]))
            weights[END] = max(end, float(scale(np.array([log_sum(odds.own[closers])], np.float32))[0]))
        elif self._may_end(prefix, position, closers):
            sampled[END] = weights[END] = _NEVER
        elif not self.is_listed and kept < SURE and log_sum(odds.own[closers]) > SURE:
            self.overdue.add(prefix.path)
        if not self.is_option and prefix.text[-1:].isdigit():
            self._keep_digits_apart(prefix, position, odds, weights, scale)
        if taken is not None:
            weights.setdefault(taken, _NEVER)
        return [self._step(prefix, token, weight, sampled.get(token, _NEVER)) for token, weight in weights.items()]

    def _step(self, prefix: Prefix, token: int, weight: float, sampled: float) -> Step:
        text = prefix.text + (b"" if token == END else self._context.piece(token))
        return Step(token, text, token == END or self._is_finished(text), weight, sampled)

    def _may_end(self, prefix: Prefix, position: Position, closers: Ids) -> bool:
        """Though the tokens that would end it are banned: an answer that can't go on needs none."""
        if self.is_option:
            return END in self._context.option_steps(prefix.path)
        return position.complete and len(closers) > 0

    def _keep_digits_apart(
        self, prefix: Prefix, position: Position, odds: Odds, weights: dict[int, float], scale: "_Scale"
    ) -> None:
        """A separator that the model wants after a digit, and can't have, counts for whatever else ends the run.

        More digits would make another number, so they are ruled out, unless a pattern allows nothing else.
        """
        wish, piece = int(odds.own.argmax()), self._context.piece
        if odds.own[wish] < CLEAR or position.allows(wish):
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


def _among(rising: Ids, tokens: Ids) -> NDArray[np.bool_]:
    """Whether each token is one of the first. It is far quicker than `np.isin` where those are many."""
    return np.searchsorted(rising, tokens) < np.searchsorted(rising, tokens, "right")


@dataclass(frozen=True)
class _Scale:
    """From log-probabilities to weights."""

    temperature: float
    total: float

    def __call__(self, logs: Floats) -> Floats:
        return logs / np.float32(self.temperature) - np.float32(self.total)
