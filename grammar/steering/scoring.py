"""The probability of each option of a choice. It doesn't depend on the draws, so samples of one prompt share it."""

import hashlib
from collections.abc import Callable, Sequence
from itertools import pairwise

from maskloop import limits
from maskloop.grammar.steering.context import Context
from maskloop.grammar.steering.inquiry import Branch, Floats, Inquiry, Logits, Path, Probe, Wait, log_sum, shared_start


class Scoring:
    """All the rows of an engine share one. The first row to need some scores computes them, and the others wait."""

    def __init__(self, on_host: Callable[[Logits], Floats]) -> None:
        self._on_host = on_host
        self._known: dict[bytes, tuple[float, ...]] = {}
        self._scorers: dict[bytes, Context] = {}

    def scores(self, context: Context, before: Sequence[int]) -> Inquiry[tuple[float, ...]]:
        """The log-probability of each option and then a stop token, after the answer's tokens `before` it."""
        spec = context.spec
        question = spec.scope, spec.prompt, tuple(before), spec.options, sorted(spec.stop_ids)
        key = hashlib.blake2b(repr(question).encode()).digest()
        while key not in self._known and self._scorers.setdefault(key, context) is not context:
            yield Wait()
        scores = self._known.pop(key, None) or (yield from self._score(context, len(before)))
        self._known[key] = scores
        self.leave(context)
        if len(self._known) > limits.KEPT_SCORES:
            del self._known[next(iter(self._known))]
        return scores

    def leave(self, context: Context) -> None:
        """Its row has ended or is paused, so one that waits for it must take over."""
        self._scorers = {key: scorer for key, scorer in self._scorers.items() if scorer is not context}

    def _score(self, context: Context, start: int) -> Inquiry[tuple[float, ...]]:
        """With no mask, bias or penalty."""
        options = context.options
        totals = [0.0] * len(options)

        def read(path: Path, logits: Logits) -> None:
            logs = self._on_host(logits)
            total, end = log_sum(logs), log_sum(logs[context.stops])
            for index in context.options_from(path):
                if onward := options[index][len(path) : len(path) + 1]:
                    totals[index] += float(logs[onward[0]]) - total
                elif context.stops.size:
                    totals[index] += end - total

        # A start that an option shares with the one before it is read for that one.
        later = (len(option) - shared_start(last, option) for last, option in pairwise(options))
        yield Probe(start, list(map(Branch, options, [len(options[0]) + 1, *later])), read)
        by_option = dict(zip(options, totals, strict=True))
        return tuple(by_option[option] for option in context.spec.options)
