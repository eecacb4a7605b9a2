"""One value that is being chosen: where it ends, and the steps by which the search extends its prefixes.

`search` knows nothing of text. This module turns the model's odds after a prefix into a few weighted steps: the
likeliest allowed tokens, and END, which pools all the *closers*, the tokens that would end the value there.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from maskloop import limits
from maskloop.grammar.protocol import Place, Position, Slot, mask_of
from maskloop.grammar.steering.in_engine import inquiry
from maskloop.grammar.steering.in_engine.context import DELIMITERS, AnswerContext, Ids, Shared, SharedTable
from maskloop.grammar.steering.in_engine.inquiry import CLEAR, SURE, Floats, Inquiry, Odds, Path, Probe, Wait, log_sum
from maskloop.grammar.steering.in_engine.search import END, SearchStep, Tree, ValuePrefix, best_first

_NEVER = -1e4
"""The weight of a token that was taken though it has no probability, as under a ban."""
_FINISHED_JSON = re.compile(rb'\s*(?:[][{]|"(?:[^"\\]|\\.)*+"|true|false|null|-?\d[\d.eE+-]*+.)', re.DOTALL)
_OPEN_STRING = re.compile(rb'\s*"(?:[^"\\]|\\.)*+', re.DOTALL)
_DELIMITER = re.compile(b"[%s]" % re.escape(DELIMITERS))
_NO_TOKENS: Ids = np.empty(0, np.intp)
_Scale = Callable[[Floats], Floats]
"""Turns log-probabilities into weights at the sampling temperature."""


class Value:
    """The value's paths follow the answer's first `start` tokens, which already hold the text `written` of it. An
    option of a choice has only the tokenizer's own spelling, so that it is scored as `probabilities` scores it."""

    def __init__(
        self, context: AnswerContext, slot: Slot, start: int, written: bytes, *, is_option: bool = False
    ) -> None:
        self.start, self.slot, self.is_option = start, slot, is_option
        self.is_json = slot.place not in (Place.IN_TEXT, Place.IN_OPTION)
        self.is_listed = slot.listed or is_option
        self.tree = Tree(written, context.spec.sampling, start, listed=self.is_listed)
        self.overdue: set[Path] = set()
        """The prefixes after which the model would have ended the value, but could not."""
        self.taken = self.tree.root
        """The prefix that the sampler has written."""
        self.has_choice = False
        """Some token of the value so far was not forced."""
        self._context = context
        self._shared_rounds = 0
        """How many rounds running were served from other samples' work, with no pass for this one."""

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

    def take(self, seen: inquiry.Seen) -> None:
        prefix, position = self.taken, seen.position
        self.has_choice |= not (position.slot and position.slot.forced is not None)
        taken = END if _among(self.closers(prefix.text), seen.token) else seen.token
        if self.has_choice or self.is_option:
            steps = self._steps(prefix, position, seen.odds, taken)
        else:  # Every value begins with this forced text, so its probability would not tell them apart.
            steps = [self._step(prefix, taken, 0, 0)]
        self.taken = self.tree.expand(prefix, steps, taken)[taken]

    def search(self) -> Inquiry[ValuePrefix]:
        listed = sum(len(option) + 1 for option in self._context.options) if self.is_option else limits.LISTED_ROUNDS
        rounds = listed if self.is_listed else limits.SEARCH_ROUNDS
        return best_first(self.tree, self._expand, self.taken, rounds)

    def picks(self, prefix: ValuePrefix) -> list[Sequence[int]]:
        return [self.closers(prefix.text).tolist() if token == END else [token] for token in prefix.path]

    def _expand(self, due: list[ValuePrefix]) -> Inquiry[ValuePrefix | None]:
        if self.is_option:
            return (yield from self._expand_options(due))
        walks = yield lambda masks: [self._along_forced(prefix, masks) for prefix in due]
        positions = {path: position for walk in walks for path, position in walk.items()}
        onward: dict[Path, ValuePrefix | None] = {}

        def read(path: Path, logits: inquiry.Logits) -> None:
            if prefix := self.tree.open.get(path):
                odds = self._context.model.odds(self.start, path, logits, positions[path])
                children = self.tree.expand(prefix, self._steps(prefix, positions[path], odds))
                onward[path] = max(children.values(), key=lambda child: child.rank, default=None)

        for prefix in (prefix for prefix, walk in zip(due, walks, strict=True) if not walk):
            self.tree.finish(prefix)
        if branches := [inquiry.Branch(max(walk, key=len), len(walk)) for walk in walks if walk]:
            yield Probe(self.start, branches, read)
        return onward.get(max(walks[0], key=len)) if walks[0] else None

    def _expand_options(self, due: list[ValuePrefix]) -> Inquiry[ValuePrefix | None]:
        """Expand from the table that the prompt's samples share. The steps are the same whichever one computed them."""
        context, table = self._context, self._option_steps
        width = len(context.classes.vocabulary.tokens)

        def read(path: Path, logits: inquiry.Logits) -> None:
            position = Position(mask_of(context.after_option(path), width), False)
            prefix = ValuePrefix(path, self.tree.root.text + context.text(path))
            table.known[path] = self._steps(prefix, position, context.model.odds(self.start, path, logits, position))

        walks = [self._along_option(prefix.path) for prefix in due]
        self._shared_rounds += 1
        if self._shared_rounds > limits.SHARED_ROUNDS:
            self._shared_rounds = 0
            yield Wait()
        while unknown := [walk for walk in walks if not all(path in table.known for path in walk)]:
            own = [inquiry.Branch(walk[-1], len(walk)) for walk in unknown if table.claim(walk[-1], context)]
            yield Probe(self.start, own, read) if own else Wait()
            context.shared.release(context)
            self._shared_rounds = 0
        children: dict[int, ValuePrefix] = {}
        # The lead's walk comes first, so it is expanded last, and leaves its children here.
        for walk in reversed(walks):
            for path in walk:
                prefix = self.tree.open.get(path)
                children = self.tree.expand(prefix, table.known[path]) if prefix else {}
        return max(children.values(), key=lambda child: child.rank, default=None)

    @cached_property
    def _option_steps(self) -> SharedTable[list[SearchStep]]:
        """The table of steps. Options that follow a sample's own thinking get a table that no other sample sees."""
        spec, shared = self._context.spec, Shared() if self.start else self._context.shared
        return shared.steps(spec, replace(spec.sampling, seed=0), self.is_json)

    def _along_option(self, path: Path) -> list[Path]:
        """The path, and its extensions for as long as the options leave one way on. One pass scores them all."""
        paths, steps = [path], self._context.option_steps
        while len(paths) < limits.BRANCH_TOKENS and len(onward := steps(paths[-1])) == 1 and onward[0] != END:
            paths.append((*paths[-1], onward[0]))
        return paths

    def _along_forced(self, prefix: ValuePrefix, masks: inquiry.Masks) -> dict[Path, Position]:
        """The positions along the prefix and its forced extensions. Empty if free text or the token limit follows."""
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

    def _steps(self, prefix: ValuePrefix, position: Position, odds: Odds, taken: int | None = None) -> list[SearchStep]:
        """The ways to extend a prefix. The token that was `taken` is always among them."""
        closers, scale, allowed = self.closers(prefix.text), self._scale(odds), odds.allowed
        tokens = np.flatnonzero(allowed > -np.inf)
        if self.is_option:
            tokens = np.intersect1d(tokens, self._context.after_option(prefix.path), assume_unique=True)
        is_closer = _among(closers, tokens)
        all_allowed, tokens, ends = tokens, tokens[~is_closer], tokens[is_closer]
        if position.slot and position.slot.forced is not None and tokens.size and not self.is_option:
            # All spellings of forced text count as one step, which is the sampler's token if it took one.
            token = position.slot.forced if taken is None else taken
            sampled = {token: log_sum(scale(allowed[tokens]))} if token in tokens else {}
        else:
            fanout = limits.LISTED_FANOUT if self.is_listed else limits.SEARCH_FANOUT
            if len(tokens) > fanout and not self.is_option:
                tokens = np.concatenate([_likeliest(tokens, allowed[tokens], fanout), tokens[tokens == taken]])
            sampled = dict(zip(tokens.tolist(), scale(allowed[tokens]).tolist(), strict=True))
        sampled = {token: weight for token, weight in sampled.items() if self._context.piece(token)}
        weights = dict(sampled)
        if ends.size:
            sampled[END] = end = log_sum(scale(allowed[ends]))
            weights[END] = max(end, float(scale(np.array([log_sum(odds.own[closers])], np.float32))[0]))
        elif self._may_end(prefix, position, closers):
            sampled[END] = weights[END] = _NEVER
        elif not self.is_listed and log_sum(allowed[all_allowed]) < SURE and log_sum(odds.own[closers]) > SURE:
            self.overdue.add(prefix.path)
        if not self.is_option and prefix.text[-1:].isdigit():
            self._keep_digits_apart(prefix, position, odds, weights, scale)
        if taken is not None:
            weights.setdefault(taken, _NEVER)
        return [self._step(prefix, token, weight, sampled.get(token, _NEVER)) for token, weight in weights.items()]

    def _step(self, prefix: ValuePrefix, token: int, weight: float, sampled: float) -> SearchStep:
        text = prefix.text + (b"" if token == END else self._context.piece(token))
        return SearchStep(token, text, token == END or self._is_finished(text), weight, sampled)

    def _may_end(self, prefix: ValuePrefix, position: Position, closers: Ids) -> bool:
        """Whether the value may end though its closers are all banned. A complete answer needs no closer."""
        if self.is_option:
            return END in self._context.option_steps(prefix.path)
        return position.complete and len(closers) > 0

    def _keep_digits_apart(
        self, prefix: ValuePrefix, position: Position, odds: Odds, weights: dict[int, float], scale: _Scale
    ) -> None:
        """If the model wants a forbidden separator after a digit, give its weight to the steps that end the digits.
        More digits would make another number, so they are ruled out, unless a pattern allows nothing else."""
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

    def _scale(self, odds: Odds) -> _Scale:
        """A member of a list is tempered as a whole. Any other value is tempered token by token, as in the sampler."""
        if self._context.spec.sampling.is_greedy:
            return lambda logs: logs
        temperature = np.float32(self._context.spec.sampling.temperature)
        total = np.float32(0 if self.is_listed else log_sum(odds.own / temperature))
        return lambda logs: logs / temperature - total


def _among(rising: Ids, tokens: Ids | int) -> NDArray[np.bool_]:
    """Whether each of the tokens is in `rising`. This is far quicker than `np.isin` when `rising` is long."""
    found = rising.take(rising.searchsorted(tokens), mode="clip") if rising.size else -1
    return np.equal(found, tokens)


def _likeliest(tokens: Ids, logs: Floats, count: int) -> Ids:
    """The `count` likeliest tokens, in order, with ties to the lower id. Only the contenders are sorted."""
    (kept,) = np.nonzero(logs >= np.partition(logs, -count)[-count])
    return tokens[kept[np.argsort(-logs[kept], kind="stable")[:count]]]
