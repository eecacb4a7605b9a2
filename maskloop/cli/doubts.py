"""Shows an answer's confidence to a person."""

import json
from collections.abc import Iterator, Mapping

from maskloop.cli.text import shown
from maskloop.grammar.answers.scanning import spans
from maskloop.grammar.bounds import pointer
from maskloop.types import Confidence

_YELLOW, _PLAIN = "\x1b[33m", "\x1b[0m"
_OPTIONS = 10


def coloured(text: str, confidence: Mapping[str, Confidence]) -> str:
    """For a terminal, with each doubtful value in yellow. A container is left to its members."""
    if "" in confidence:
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


def table(confidence: Mapping[str, Confidence], probabilities: Mapping[str, float] | None) -> Iterator[str]:
    yield "likely  masked  value"
    for place, field in confidence.items():
        name = (place or "(the answer)") + "  (doubtful)" * field.doubtful
        yield f"{field.probability:6.1%}  {field.masked:6.1%}  {name}"
    if probabilities:
        yield "likely  option"
        for option in sorted(probabilities, key=probabilities.__getitem__, reverse=True)[:_OPTIONS]:
            yield f"{probabilities[option]:6.1%}  {json.dumps(option, ensure_ascii=False)}"
