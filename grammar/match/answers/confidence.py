"""From the weights of an answer's tokens to the confidence in each of its values.

A value is weighed by the tokens that spell it. A number has no mark at its end, so the token after it counts too.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate

from maskloop.grammar.match.answers.documents import Documents
from maskloop.grammar.match.answers.fields import fields
from maskloop.grammar.protocol import GrammarSpec, Unconstrained, Weight
from maskloop.types import Confidence


def by_pointer(
    spec: GrammarSpec | Unconstrained,
    text: str,
    weights: Sequence[Weight],
    wanted: Mapping[str, str],
    *,
    finished: bool,
) -> dict[str, Confidence]:
    """An answer with no fields has the empty pointer alone. One that was cut off has the values that it finished."""
    ends = list(accumulate(weight.size for weight in weights))
    chosen = list(accumulate((weight.chosen for weight in weights), initial=0.0))
    allowed = list(accumulate((weight.allowed for weight in weights), initial=0.0))

    def of_tokens(place: str, first: int, stop: int) -> Confidence:
        return Confidence(
            probability=min(math.exp(chosen[stop] - chosen[first]), 1.0),
            masked=max(0.0, -math.expm1(allowed[stop] - allowed[first])),
            wanted=wanted.get(place),
        )

    written = text.encode(errors="surrogatepass")
    found = {}
    documents = Documents(spec) if isinstance(spec, GrammarSpec) else None
    for place, start, end, *_ in fields(documents, written, finished=finished) if documents else ():
        last = end if written[end - 1 : end].isdigit() else end - 1
        if place or place in wanted:
            first, stop = min(bisect_right(ends, start), len(weights)), min(bisect_right(ends, last) + 1, len(weights))
            found[place] = of_tokens(place, first, stop)
    is_cut_json = not finished and documents and documents.find(written, len(written), 0)
    return found if found or is_cut_json else {"": of_tokens("", 0, len(weights))}


def by_option(options: Sequence[str], scores: Sequence[float]) -> dict[str, float]:
    """`scores` are log-probabilities."""
    best = max(scores)
    shares = [math.exp(score - best) for score in scores]
    total = math.fsum(shares)
    return {option: share / total for option, share in zip(options, shares, strict=True)}
