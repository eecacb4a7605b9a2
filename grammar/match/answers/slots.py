"""Says what each position of an answer is part of: a key, a value of some kind, or the layout between them."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from maskloop.grammar.compile.schema.nodes import Node
from maskloop.grammar.match import checks
from maskloop.grammar.match.answers.documents import Documents, JsonDocument, applied, of_member
from maskloop.grammar.match.answers.scanning import Cursor, PathStep, scan
from maskloop.grammar.protocol import GrammarSpec, Place, Slot

_LAYOUT = b" \t\r\n"
_DEEPEST_LIST = 6
"""How many references and unions are followed in search of a list of constants. Their branches can multiply."""
_TELLING = ('"enum"', '"const"', '"multipleOf"')
"""A schema with none of these keywords has nothing to add to a `Slot`, so it isn't walked."""


class _Checkpoint(NamedTuple):
    end: int
    cursor: Cursor
    document: JsonDocument | None


class Slots:
    """For one answer. It shares the matcher's list of `tokens`, and reads each once, when a later slot is asked for."""

    def __init__(self, documents: Documents, tokens: Sequence[int], pieces: Sequence[bytes], *, is_list: bool) -> None:
        """`is_list` says that the grammar isn't JSON, and is just a list of its answers."""
        self._documents = documents
        self._tokens = tokens
        self._pieces = pieces
        self._is_list = is_list
        self._text = bytearray()
        self._points = [self._read(_Checkpoint(0, Cursor(done=True), None))]

    @property
    def has_fixed_layout(self) -> bool:
        """Whether whitespace is fixed at the last slot that was asked for."""
        document = self._points[-1].document
        return document.schema.whitespace == "fixed" if document else self._documents.spec.kind == "choice"

    def rolled_back(self) -> None:
        del self._points[len(self._tokens) + 1 :]
        del self._text[self._points[-1].end :]

    def current(self) -> Slot | None:
        """The slot of the next token. It is None in free text beside tools, and in the frame of a call."""
        if self._documents.spec.kind not in ("schema", "tools"):
            return Slot(Place.IN_OPTION if self._is_list else Place.IN_TEXT, listed=self._is_list)
        for token in self._tokens[len(self._points) - 1 :]:
            self._text += self._pieces[token]
            self._points.append(self._read(self._points[-1]))
        _, cursor, document = self._points[-1]
        return self._in_json(cursor, document) if document and not cursor.done else self._in_argument()

    def _read(self, point: _Checkpoint) -> _Checkpoint:
        _, cursor, document = point
        end = len(self._text)
        while True:
            if cursor.done:
                if not (document := self._documents.find(self._text, end, cursor.at)):
                    return _Checkpoint(end, cursor, None)
                cursor = Cursor(document.start)
            cursor, _ = scan(cursor, self._text, end)
            if not cursor.done:
                return _Checkpoint(end, cursor, document)

    def _in_json(self, cursor: Cursor, document: JsonDocument) -> Slot:
        text, inside = self._text, cursor.inside
        unread, size, escape, is_first = text[cursor.at :], 0, 0, False
        if cursor.quote is not None:
            place, size, escape = Place.IN_ESCAPE if unread else Place.IN_STRING, len(text) - cursor.quote, len(unread)
        elif word := unread.lstrip(_LAYOUT + b",:"):
            place, size = Place.IN_WORD, len(word)
        else:
            is_first = inside is not None and cursor.at == inside.start + 1 and not unread.strip()
            place = Place.BEFORE_VALUE if is_first or inside is None or unread.strip() else Place.AFTER_VALUE
        is_key, in_array = cursor.awaits_key, inside is not None and isinstance(inside.member, int)
        if is_key or place is Place.AFTER_VALUE:
            return Slot(place, size, escape, is_key, in_array, is_first)
        listed, steps = _rules(document.schema, tuple(each.member for each in cursor.containers))
        return Slot(place, size, escape, is_key, in_array, is_first, listed, steps)

    def _in_argument(self) -> Slot | None:
        for call in list(self._documents.calls_in_notation(self._text))[-1:]:
            for argument in self._documents.arguments(self._text, call):
                if argument.end is None:
                    listed, steps = _rules(call.schema, (argument.name,))
                    return Slot(Place.IN_TEXT, listed=listed, steps=steps)
        return None


@lru_cache(1024)
def _rules(schema: GrammarSpec, path: tuple[PathStep, ...]) -> tuple[bool, tuple[float, ...]]:
    """Whether the value at the path must be one of a list of constants, and the `multipleOf` values that may apply."""
    with suppress(TimeoutError):  # Matching a key against `patternProperties` can time out.
        if any(keyword in schema.text for keyword in _TELLING):
            wanted: tuple[Node, ...] = (checks.schema(schema).root,)
            for step in path:
                wanted = of_member(applied(wanted), step)
            nodes = applied(wanted)
            listed = any(node.keys() & {"enum", "const"} for node in nodes) and any(map(_is_list, wanted))
            return listed, tuple(node["multipleOf"] for node in nodes if "multipleOf" in node)
    return False, ()


def _is_list(node: Node, outer: frozenset[Node] = frozenset()) -> bool:
    """Whether the subschema allows only constants. `null` and the booleans count as constants."""
    if node.keys() & {"enum", "const"} or set(node.get("type", ["string"])) <= {"null", "boolean"}:
        return True
    if node in outer or len(outer) > _DEEPEST_LIST:
        return False
    groups = [[part] for part in node.get("allOf", ())] + [node[key] for key in ("anyOf", "oneOf") if key in node]
    return any(all(_is_list(part, outer | {node}) for part in group) for group in groups)
