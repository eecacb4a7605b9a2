"""The structure of an answer: its JSON documents, the values in them, and the subschemas that apply to each value.

An answer to a schema is one document. A reply that may call tools has one for the arguments of each call, or one for a
plain answer, among text that isn't JSON. Some models write arguments in a notation of their own, with tags or special
quotes. Those calls have no document, and `arguments` finds their values.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from maskloop.grammar.compile.schema.nodes import Node
from maskloop.grammar.match.answers.scanning import PathStep, Text, spans
from maskloop.grammar.protocol import GrammarSpec
from maskloop.grammar.spec.bounds import pointer
from maskloop.grammar.tools.formats import Quotes, Tags
from maskloop.grammar.tools.offer import Offer

_IN_KEYWORDS = r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|[][{})=,]"""


class JsonDocument(NamedTuple):
    start: int
    schema: GrammarSpec
    is_call: bool = False


class Argument(NamedTuple):
    name: str
    start: int
    end: int | None
    """None while the value is being written."""


class Documents:
    """Finds the documents in answers to one constraint. It keeps no state, so threads may share it."""

    def __init__(self, spec: GrammarSpec) -> None:
        self.spec = spec
        self._offer = offer = Offer.of(spec) if spec.kind == "tools" else None
        self.notation = offer.form.notation if offer else None
        if offer:
            self._head = re.compile(offer.head.encode())
            self._triggers = [trigger.encode() for trigger in offer.triggers]
            self._start = re.compile(f"[ \n]*({'|'.join(map(re.escape, offer.triggers))})".encode())

    def shape_begins(self, text: Text, end: int) -> int | None:
        """The offset from which a reply can no longer be free text: 0 if it never could be, and None if it still is."""
        offer = self._offer
        if offer is None or offer.required or offer.output:
            return 0
        trigger = self._trigger(offer, text, end)
        return trigger.end(1) if trigger else None

    def find(self, text: Text, end: int, after: int) -> JsonDocument | None:
        """The next document, if one begins within `text[:end]`. `after` is where the previous one ended, or 0."""
        offer = self._offer
        if offer is None:
            return JsonDocument(0, self.spec) if self.spec.kind == "schema" and not after else None
        answer = offer.form.answer.encode()
        if (trigger := self._trigger(offer, text, end)) is None:
            if not offer.output or after or not text.startswith(answer, 0, end):
                return None
            may_call = any(each.startswith(text[: min(len(each), end)]) for each in self._triggers)
            return None if may_call else JsonDocument(len(answer), offer.output)
        head = None if offer.form.notation else self._head.search(text, max(after, trigger.start(1)), end)
        return head and JsonDocument(head.end(), offer.tools[head[1].decode()], is_call=True)

    def calls_in_notation(self, text: Text) -> Iterator[JsonDocument]:
        """Where the arguments of each call begin, if they are not written as JSON."""
        offer = self._offer
        trigger = self._trigger(offer, text, len(text)) if offer and self.notation else None
        at = trigger.start(1) if trigger else None
        while offer and at is not None and (head := self._head.search(text, at)):
            yield (call := JsonDocument(head.end(), offer.tools[head[1].decode()], is_call=True))
            # The search goes on after the arguments, since a string among them may look like the head of a call.
            *_, at = call.start, *(argument.end for argument in self.arguments(text, call))

    def arguments(self, text: Text, call: JsonDocument) -> Iterator[Argument]:
        """The arguments of one of the `calls_in_notation`, which may still be growing."""
        if isinstance(self.notation, Tags):
            yield from _tagged(self.notation, text, call.start)
        elif isinstance(self.notation, Quotes):
            mark = re.escape(self.notation.mark)
            yield from _listed(rf"{mark}.*?(?:{mark}|\Z)|[][{{}}:,]", text, call.start + 1)
        elif self.notation:
            yield from _listed(_IN_KEYWORDS, text, call.start)

    def _trigger(self, offer: Offer, text: Text, end: int) -> re.Match[bytes] | None:
        """Its group is the text with which the reply's tool calls begin, if they have."""
        at = text.find(self._triggers[0], 0, end) if offer.talks_first else 0
        return self._start.match(text, at, end) if at >= 0 else None


def _tagged(tags: Tags, text: Text, at: int) -> Iterator[Argument]:
    head = re.compile(f"{re.escape(tags.key)}(.*?)(?:{re.escape(tags.text)}|{re.escape(tags.json)})".encode())
    while found := head.match(text, at):
        end = text.find(tags.end.encode(), found.end())
        yield Argument(found[1].decode(errors="replace"), found.end(), None if end < 0 else end)
        if end < 0:
            return
        at = end + len(tags.end.encode())


def _listed(tokens: str, text: Text, at: int) -> Iterator[Argument]:
    """Arguments between commas, from just inside their bracket. `tokens` is a regex for strings and punctuation."""
    depth, key_start = 1, at
    current: Argument | None = None
    for found in re.compile(tokens.encode(), re.DOTALL).finditer(text, at):
        depth += (found[0] in (b"[", b"{")) - (found[0] in (b"]", b"}", b")"))
        if depth == 1 and found[0] in (b":", b"="):
            current = Argument(text[key_start : found.start()].decode(errors="replace").lstrip(), found.end(), None)
        elif not depth or (depth == 1 and found[0] == b","):
            if current:
                yield current._replace(end=found.start())
            if not depth:
                return
            current, key_start = None, found.end()
    if current:
        yield current


class Field(NamedTuple):
    pointer: str
    start: int
    end: int
    is_json: bool = False
    is_container: bool = False


def fields(documents: Documents, text: Text, *, finished: bool) -> Iterator[Field]:
    """The answer's finished values, in order of their starts. A call's arguments are under the call's index."""
    end, calls = 0, 0
    while document := documents.find(text, len(text), end):
        values = sorted(spans(text, document.start, final=finished), key=lambda pair: pair[1].start)
        root = pointer("", calls) if document.is_call else ""
        yield from (Field(pointer(root, *path), *value[:2], True, value.is_container) for path, value in values)
        if not values or values[0][0]:
            return
        end, calls = values[0][1].end, calls + 1
    for index, call in enumerate(documents.calls_in_notation(text)):
        whole = (each for each in documents.arguments(text, call) if each.end is not None)
        yield from (Field(pointer("", index, each.name), each.start, each.end or 0) for each in whole)


@lru_cache(256)
def applied(wanted: tuple[Node, ...], more: tuple[str, ...] = ()) -> list[Node]:
    """The given subschemas, and all those under them that apply to the same value, if only as alternatives. `more`
    are other keywords to follow."""
    nodes, seen = list(wanted), set(wanted)
    for node in nodes:
        for keyword in ("allOf", "anyOf", "oneOf", "then", "else", *more):
            fresh = [part for part in (node.under(keyword) if keyword in node else ()) if part not in seen]
            nodes += fresh
            seen.update(fresh)
    return nodes


def members(node: Node, step: PathStep) -> list[Node]:
    """The subschemas that a node applies to one of its value's members."""
    if isinstance(step, int):
        rules, rest = node.get("prefixItems", [])[step : step + 1], "items"
    else:
        rest = "additionalProperties"
        rules = [rule for pattern, rule in node.get("patternProperties", {}).items() if pattern.matches(step)]
        rules += [node["properties"][step]] if step in node.get("properties", ()) else []
    return rules or ([node[rest]] if rest in node else [])


def of_member(nodes: Iterable[Node], step: PathStep) -> tuple[Node, ...]:
    return tuple(dict.fromkeys(rule for node in nodes for rule in members(node, step)))
