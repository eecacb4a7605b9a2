"""Shows an answer's confidence, and what was overruled, to a person."""

import json
from collections.abc import Iterator, Mapping

from maskloop.cli.text import shown
from maskloop.grammar.match.answers.scanning import spans
from maskloop.grammar.spec.bounds import pointer
from maskloop.types import Confidence, Reason

_YELLOW, _PLAIN = "\x1b[33m", "\x1b[0m"
_OPTIONS = _PLACES = 10
_CAUSES = {"constraint": "the constraint", "repair": "a repair", "closing": "closing"}


def coloured(text: str, confidence: Mapping[str, Confidence]) -> str:
    """For a terminal, with each doubtful value in yellow. A container is left to its members."""
    if confidence.keys() == {""}:
        return f"{_YELLOW}{shown(text)}{_PLAIN}" if confidence[""].doubtful else shown(text)
    written, pieces, at = text.encode(), list[str](), 0
    for path, value in spans(written):
        field = confidence.get(pointer("", *path))
        if (
            field
            and field.doubtful
            and (not value.is_container or not written[value.start + 1 : value.end - 1].strip())
        ):
            before, doubtful = written[at : value.start], written[value.start : value.end]
            pieces += shown(before.decode()), _YELLOW, shown(doubtful.decode()), _PLAIN
            at = value.end
    return "".join([*pieces, shown(written[at:].decode())])


def notes(overruled: Mapping[str, Reason]) -> Iterator[str]:
    """A line for each reason."""
    for reason in dict.fromkeys(overruled.values()):
        places = [place or "the answer" for place in overruled if overruled[place] == reason]
        more = f" and {len(places) - _PLACES:,} more" * (len(places) > _PLACES)
        yield f"Note: {_CAUSES[reason]} overruled the model at {', '.join(places[:_PLACES])}{more}."


def table(confidence: Mapping[str, Confidence], probabilities: Mapping[str, float] | None) -> Iterator[str]:
    yield "likely  masked  value"
    for place, field in confidence.items():
        name = (place or "(the answer)") + "  (doubtful)" * field.doubtful
        name += "" if field.wanted is None else f"  wanted {json.dumps(field.wanted, ensure_ascii=False)}"
        yield f"{field.probability:6.1%}  {field.masked:6.1%}  {name}"
    if probabilities:
        yield "likely  option"
        for option in sorted(probabilities, key=probabilities.__getitem__, reverse=True)[:_OPTIONS]:
            yield f"{probabilities[option]:6.1%}  {json.dumps(option, ensure_ascii=False)}"
