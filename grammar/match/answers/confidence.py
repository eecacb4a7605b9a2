"""Turns what is known of an answer's tokens into a report on each of its values.

A value's confidence is the product of the weights of the tokens that spell it. A number has no closing mark, so the
token after it counts too. A value is overruled if steering left a `Mark` in it or just before it.
"""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, islice, takewhile
from typing import NamedTuple

from maskloop.grammar.match.answers.documents import Documents, Field, fields
from maskloop.grammar.protocol import GrammarSpec, Mark, Unconstrained, Weight
from maskloop.types import Confidence, Reason

_SEPARATORS = re.compile(rb"[\s,:]*")
_WEIGHT: dict[Reason, int] = {"constraint": 0, "repair": 1, "closing": 2}
"""Repair and closing act through the masks, so they also leave marks for the constraint. The higher reason wins."""


def by_pointer(
    spec: GrammarSpec | Unconstrained,
    text: str,
    weights: Sequence[Weight],
    wanted: Mapping[str, str],
    *,
    finished: bool,
) -> dict[str, Confidence]:
    """Confidence by JSON pointer. An answer with no fields has only "", and a cut-off one only its whole values."""
    ends = list(accumulate(weight.size for weight in weights))
    chosen = list(accumulate((weight.chosen for weight in weights), initial=0.0))
    allowed = list(accumulate((weight.allowed for weight in weights), initial=0.0))

    def of_tokens(place: str, first: int, stop: int) -> Confidence:
        probability = min(math.exp(chosen[stop] - chosen[first]), 1.0)
        masked = max(0.0, -math.expm1(allowed[stop] - allowed[first]))
        return Confidence(probability=probability, masked=masked, wanted=wanted.get(place))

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
    """Each option's share of the probability, from their log-probabilities."""
    best = max(scores)
    shares = [math.exp(score - best) for score in scores]
    total = math.fsum(shares)
    return {option: share / total for option, share in zip(options, shares, strict=True)}


class Changed(NamedTuple):
    field: Field
    reason: Reason
    offset: int
    """The first byte that is not the model's own. It may lie before the value."""


def changed(spec: GrammarSpec, text: bytes, marks: Sequence[Mark], *, finished: bool) -> list[Changed]:
    """The values that the marks overrule, in text order. An answer with no fields has only the empty pointer."""
    documents = Documents(spec)
    values = list(fields(documents, text, finished=finished))
    if spec.kind not in ("schema", "tools"):
        first = min(mark.offset for mark in marks)
        return [Changed(Field("", 0, len(text)), max((mark.reason for mark in marks), key=_WEIGHT.__getitem__), first)]
    starts, found = [value.start for value in values], dict[Field, Changed]()
    for offset, reason in sorted(marks, key=lambda mark: (_WEIGHT[mark.reason], mark.offset)):
        hit = _closed(values, text, offset) if reason == "closing" else _marked(values, starts, text, offset)
        for value in hit:
            found[value] = Changed(value, reason, min(offset, found[value].offset) if value in found else offset)
    return [found[value] for value in values if value in found]


def _marked(values: list[Field], starts: list[int], text: bytes, offset: int) -> Iterator[Field]:
    """The values that a mark overrules. A mark in a scalar or on a closing bracket belongs to that value. Any other
    belongs to the next value and all its members, since the model didn't mean to begin that value."""
    index = bisect_right(starts, offset) - 1
    if index >= 0 and not values[index].is_container and offset < values[index].end + (not values[index].is_json):
        yield values[index]
        return
    if skipped := _SEPARATORS.match(text, offset):
        offset = skipped.end()
    index = bisect_right(starts, offset) - 1
    if index >= 0 and starts[index] == offset:
        yield from takewhile(lambda inner: inner.start < values[index].end, islice(values, index, None))
    else:
        yield from islice((values[at] for at in range(index, -1, -1) if offset < values[at].end), 1)


def _closed(values: list[Field], text: bytes, offset: int) -> Iterator[Field]:
    """The values that end after closing began. A number ends only at the next byte. Objects report by their members."""
    for value in values:
        is_object = value.is_container and text[value.start] == ord("{")
        if is_object and text[value.start + 1 : value.end - 1].strip():
            continue
        if offset < value.end + text[value.end - 1 : value.end].isdigit():
            yield value
