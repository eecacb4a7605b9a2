"""The values of an answer, each with its JSON pointer and its place in the text."""

from collections.abc import Iterator
from typing import NamedTuple

from maskloop.grammar.match.answers.arguments import arguments
from maskloop.grammar.match.answers.documents import Documents
from maskloop.grammar.match.answers.scanning import Text, spans
from maskloop.grammar.spec.bounds import pointer


class Field(NamedTuple):
    pointer: str
    start: int
    end: int
    is_json: bool = False
    is_container: bool = False


def fields(documents: Documents, text: Text, *, finished: bool) -> Iterator[Field]:
    """Those that are whole, in the order of their starts. The arguments of calls are under each call's index."""
    end, calls = 0, 0
    while document := documents.find(text, len(text), end):
        values = sorted(spans(text, document.start, final=finished), key=lambda pair: pair[1].start)
        root = pointer("", calls) if document.is_call else ""
        yield from (Field(pointer(root, *path), *value[:2], True, value.is_container) for path, value in values)
        if not values or values[0][0]:
            return
        end, calls = values[0][1].end, calls + 1
    for index, call in enumerate(documents.calls_in_notation(text)):
        assert documents.notation
        whole = (each for each in arguments(documents.notation, text, call.start) if each.end is not None)
        yield from (Field(pointer("", index, each.name), each.start, each.end or 0) for each in whole)
