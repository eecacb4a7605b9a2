"""The probability of each option of a choice."""

from collections.abc import Callable
from itertools import pairwise

from maskloop.grammar.steering.context import Context
from maskloop.grammar.steering.inquiry import Branch, Floats, Inquiry, Logits, Path, Probe, Wait, log_sum, shared_start


def scores(context: Context, before: Path, on_host: Callable[[Logits], Floats]) -> Inquiry[tuple[float, ...]]:
    """The log-probability of each option and then a stop token, after the answer's tokens `before` it."""
    table = context.shared.scores(context.spec)
    while before not in table.known and not table.claim(before, context):
        yield Wait()
    found = table.known.get(before) or (yield from _score(context, len(before), on_host))
    table.known = {before: found}  # Samples that think mostly think differently, so only the latest is kept.
    context.shared.release(context)
    return found


def _score(context: Context, start: int, on_host: Callable[[Logits], Floats]) -> Inquiry[tuple[float, ...]]:
    """With no mask, bias or penalty."""
    options = context.options
    totals = [0.0] * len(options)

    def read(path: Path, logits: Logits) -> None:
        logs = on_host(logits)
        total, end = log_sum(logs), log_sum(logs[context.stops])
        for index in context.options_from(path):
            if onward := options[index][len(path) : len(path) + 1]:
                totals[index] += float(logs[onward[0]]) - total
            elif context.stops.size:
                totals[index] += end - total

    # A start that an option shares with the one before it is read for that one.
    unread = [len(options[0]) + 1, *(len(option) - shared_start(last, option) for last, option in pairwise(options))]
    yield Probe(start, list(map(Branch, options, unread)), read)
    by_option = dict(zip(options, totals, strict=True))
    return tuple(by_option[option] for option in context.spec.options)
