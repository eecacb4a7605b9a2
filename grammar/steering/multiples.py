"""What to put in place of a number that breaks `multipleOf`.

Masks leave only large steps to be checked after. Their multiples are too rare to be found by forbidding the rest.
"""

from collections.abc import Iterator
from decimal import MAX_PREC, Context
from fractions import Fraction

from maskloop import limits
from maskloop.grammar.match.answers.scanning import Text, parsed
from maskloop.grammar.steering.judge import Breach
from maskloop.grammar.steering.network import NEVER
from maskloop.grammar.steering.parser import State

_EXACT = Context(MAX_PREC)


def nearest(text: Text, breach: Breach, start: int, state: State) -> Iterator[bytes]:
    """Multiples that the masks allow, the nearest first, as text from `start` on. `state` is there, in the number."""
    if breach.step is None:
        return
    ratio = Fraction(str(parsed(text[breach.start : breach.end]))) / Fraction(str(breach.step))
    counts = range(round(ratio) - limits.NEAR_MULTIPLES, round(ratio) + limits.NEAR_MULTIPLES + 1)
    kept = text[breach.start : start]
    for count in sorted(counts, key=lambda count: abs(count - ratio)):
        number = f"{_EXACT.normalize(_EXACT.multiply(_EXACT.create_decimal(str(breach.step)), count)):f}".encode()
        if number.startswith(kept) and _may_end(state.after_text(number[len(kept) :])):
            yield number[len(kept) :]


def _may_end(state: State) -> bool:
    return not state.cost or any(state.after(mark).cost < NEVER for mark in b",]}")
