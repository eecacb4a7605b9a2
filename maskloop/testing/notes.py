"""What a script says about an answer, beside its value: how sure the model was, what was overruled, and the spans."""

import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from types import MappingProxyType
from typing import Any, get_args

from maskloop.grammar.match.answers.documents import Documents, fields
from maskloop.grammar.protocol import GrammarSpec
from maskloop.types import Confidence, Reason, Result, Span

SURE = Confidence(probability=1.0, masked=0.0)
_ANY_JSON = Documents(GrammarSpec("schema", "{}"))
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Answer:
    """A scripted `value`, with what its result is to say about it. Keys are JSON pointers, such as "/total".

    The call raises `AssertionError` for a pointer or an option that the answer lacks. As from a real model,
    `confidence` and `probabilities` come only to a call that asks for confidence, or to `classify`.
    """

    value: Any
    _: KW_ONLY
    confidence: float | Confidence | Mapping[str, float | Confidence] | None = None
    """A probability, or an entry of a result's `confidence`: for every value, or by pointer. The rest are sure."""
    overruled: Mapping[str, Reason] | Iterable[str] | None = None
    """The reason for each pointer, or only the pointers, which the constraint then overruled. They are `doubtful`."""
    wanted: Mapping[str, str] | None = None
    """What the model would have written instead. These values count as overruled."""
    spans: Mapping[str, Span] | None = None
    """These come beside the spans that quotes get by themselves, or in their place. `extract` finds its own."""
    probabilities: Mapping[str, float] | None = None
    """For a choice or for `classify`. Options left out share what remains. With `many`, each label has its own."""


@dataclass(frozen=True)
class Notes:
    """An `Answer`'s notes, checked against its value and made to agree with each other."""

    confidence: dict[str, Confidence]
    overruled: dict[str, Reason]
    spans: dict[str, Span]
    probabilities: dict[str, float] | None

    def amend(self, result: Result[Any]) -> Result[Any]:
        """The call's `max_tokens` can cut an answer short, and the values that it lost have no notes."""
        is_whole = result.finish_reason != "length"
        kept = _pointers(result.text, is_json=True, finished=False) if not is_whole else ()

        def present(notes: dict[str, Any]) -> dict[str, Any]:
            return {place: note for place, note in notes.items() if is_whole or place in kept}

        result = replace(result, overruled=present(self.overruled), spans=result.spans | present(self.spans))
        if result.confidence is None:
            return result
        confidence = result.confidence | present(self.confidence)
        return replace(result, confidence=confidence, probabilities=self.probabilities or result.probabilities)


def read_notes(
    answer: Answer,
    text: str,
    *,
    is_json: bool,
    finished: bool = True,
    options: Mapping[str, str] = MappingProxyType({}),
    labels: Sequence[str] = (),
) -> Notes:
    """`text` is the answer as the model writes it. `options` are a choice's, keyed by their text, and `labels` are
    those of `classify` with `many`. Raises `AssertionError`."""
    pointers = _pointers(text, is_json, finished)
    confidence, overruled = _confidence(answer.confidence, pointers), _overruled(answer.overruled)
    spans = {place: _span(place, span) for place, span in _mapping("spans", answer.spans).items()}
    wanted = _mapping("wanted", answer.wanted)
    for name, places in (("confidence", confidence), ("overruled", overruled), ("wanted", wanted), ("spans", spans)):
        _check_known(f"{name} for the pointer", places, pointers, text)

    given = {name: _probability(name, each) for name, each in _mapping("probabilities", answer.probabilities).items()}
    if given and not (options or labels):
        raise AssertionError("the script gives probabilities, but the call's output is no choice; use confidence")
    _check_known("a probability for the option", given, labels or list(options.values()), text)
    probabilities = None
    if labels:
        chosen = [label for label in labels if label in _items(text)]
        own = {label: confidence.get(f"/{index}", SURE).probability for index, label in enumerate(chosen)}
        probabilities = dict.fromkeys(labels, 0.0) | own | given
    elif text in options:
        probabilities = _shares(list(options.values()), options[text], given, confidence.get(""))
        confidence[""] = replace(confidence.get("", SURE), probability=probabilities[options[text]])

    # A real result has `wanted` for just the values that were overruled.
    wanted = {place: each.wanted for place, each in confidence.items() if each.wanted is not None} | dict(wanted)
    overruled = _overruled(list(wanted)) | overruled
    for place in overruled:
        confidence[place] = replace(confidence.get(place, SURE), wanted=wanted.get(place, ""))
    return Notes(confidence, overruled, spans, probabilities)


def _pointers(text: str, is_json: bool, finished: bool) -> list[str]:
    found = fields(_ANY_JSON, text.encode(errors="surrogatepass"), finished=finished) if is_json else ()
    return list(dict.fromkeys(["", *(field.pointer for field in found)]))


def _items(text: str) -> list[object]:
    """An answer that is no list has no items here. Its final check will refuse it."""
    with suppress(ValueError):
        if isinstance(items := json.loads(text), list):
            return items
    return []


def _check_known(what: str, given: Iterable[str], known: Collection[str], text: str) -> None:
    for key in given:
        if key not in known:
            raise AssertionError(
                f"the script gives {what} {key!r}, but for the answer {text!r:.80} there are only {known!r:.200}"
            )


def _mapping(name: str, given: object) -> Mapping[str, Any]:
    if not isinstance(given, Mapping | None):
        raise AssertionError(f"a scripted answer's {name} must be a mapping, not {given!r:.60}")
    return given or {}


def _confidence(given: object, pointers: list[str]) -> dict[str, Confidence]:
    # An object or an array at the top has no confidence of its own, unless it is named.
    by_pointer = given if isinstance(given, Mapping | None) else dict.fromkeys(pointers[1:] or pointers, given)
    return {
        place: each if isinstance(each, Confidence) else replace(SURE, probability=_probability(place, each))
        for place, each in (by_pointer or {}).items()
    }


def _overruled(given: Mapping[str, Reason] | Iterable[str] | None) -> dict[str, Reason]:
    if not isinstance(given, Mapping):
        return dict.fromkeys([given] if isinstance(given, str) else given or (), "constraint")
    for place, reason in given.items():
        if reason not in get_args(Reason):
            raise AssertionError(f"the script overrules {place!r} for {reason!r}, not one of {get_args(Reason)}")
    return dict(given)


def _span(place: str, span: object) -> Span:
    match span:
        case (int(start), int(end)) if 0 <= start <= end:
            return start, end
    raise AssertionError(f"the scripted span of {place!r} must be (start, end) in characters, not {span!r:.60}")


def _probability(key: str, given: object) -> float:
    if not isinstance(given, int | float) or not 0 <= given <= 1:
        raise AssertionError(f"the scripted probability of {key!r} must be from 0 to 1, not {given!r:.60}")
    return float(given)


def _shares(options: list[str], chosen: str, given: dict[str, float], sure: Confidence | None) -> dict[str, float]:
    """Each option's probability. What is not given goes to the chosen option, or else equally to the others."""
    shares = ({chosen: sure.probability} if sure else {}) | given
    if sure and abs(shares[chosen] - sure.probability) > _ROUNDING:
        raise AssertionError(f"the script gives {chosen!r} a confidence and a probability that differ; drop one")
    rest = [option for option in options if option not in shares] if chosen in shares else [chosen]
    left = 1 - math.fsum(shares.values())
    if left < -_ROUNDING or (left > _ROUNDING and not rest):
        raise AssertionError(f"the scripted probabilities {shares!r:.200} must sum to 1, not {1 - left:g}")
    shares |= {option: max(left, 0) / len(rest) for option in rest}
    return {option: shares.get(option, 0.0) for option in options}
