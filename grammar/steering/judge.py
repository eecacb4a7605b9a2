"""Holds each value of an answer to its schema as soon as it ends, so that a breach is found near its cause.

A container that is still open is subject to several subschemas, of which some are only alternatives. Each member that
ends may rule some out. The answer is in breach once no alternative is left, at any level.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from maskloop.errors import AnswerError
from maskloop.grammar.compile.schema import validation
from maskloop.grammar.compile.schema.nodes import Node
from maskloop.grammar.match import checks
from maskloop.grammar.match.answers.documents import Documents
from maskloop.grammar.match.answers.scanning import Closed, Cursor, Opened, Step, Text, parsed, scan, spans
from maskloop.grammar.match.answers.subschemas import applied, members, of_member
from maskloop.grammar.protocol import GrammarSpec
from maskloop.grammar.steering.holding import Holding

Span = tuple[int, int]


class Breach(NamedTuple):
    """The value to blame."""

    start: int
    end: int
    earlier: tuple[Span, ...] = ()
    """If it repeats an item of its array: all the items before it."""
    whole: bool = False
    """It is the whole answer, which need not be JSON."""
    step: float | None = None
    """If it is a number that should be a multiple of this."""


class _Items(NamedTuple):
    span: Span
    before: "_Items | None"


class _Open(NamedTuple):
    step: Step
    wanted: tuple[Node, ...]
    """What the containers around it ask of it, whether for certain or as an alternative."""
    broken: frozenset[Node]
    outer: "_Open | None"
    seen: int = 0
    """Where items must be unique: a bit for each one so far."""
    items: _Items | None = None


class Verdict(NamedTuple):
    """On a text so far. It never changes, so the text may go on from it in several ways."""

    cursor: Cursor = Cursor(done=True)
    root: Node | None = None
    inside: _Open | None = None
    breach: Breach | None = None


class Judge:
    """For one answer. `check` is the final check, for a constraint that has more to it than JSON."""

    def __init__(self, spec: GrammarSpec, check: Callable[[str], object]) -> None:
        self.documents = Documents(spec)
        self._check = None if spec.kind == "schema" else check
        self._bits: dict[Hashable, int] = {}
        self._gives_up = False

    def read(self, verdict: Verdict, text: Text, end: int, *, final: bool = False) -> Verdict:
        """`verdict` is on a start of `text[:end]`. A rule that is too costly to judge is left to the final check."""
        if verdict.breach or self._gives_up:
            return verdict
        try:
            verdict = self._read(verdict, text, end, final)
        except (TimeoutError, RecursionError):
            self._gives_up = True
        if final and self._check and not verdict.breach:
            try:
                self._check(text[:end].decode(errors="replace"))
            except AnswerError:
                return verdict._replace(breach=Breach(0, end, whole=True))
        return verdict

    def held_from(self, verdict: Verdict, text: Text, holding: Holding) -> int | None:
        """The first byte of the text that a later breach may lead a repair to change."""
        if verdict.root is None:
            is_judged_whole = self.documents.spec.kind not in ("schema", "tools") or self.documents.notation
            return self.documents.shape_begins(text, len(text)) if is_judged_whole else None
        ends, inside, container = dict[int, int](), verdict.inside, verdict.cursor.inside
        while inside and container:
            ends |= {container.start: inside.items.span[1]} if inside.items else {}
            inside, container = inside.outer, container.outer
        try:
            return holding.held_from(verdict.root, verdict.cursor, ends)
        except TimeoutError:
            return 0

    def _read(self, verdict: Verdict, text: Text, end: int, final: bool) -> Verdict:
        cursor, root, inside, _ = verdict
        while True:
            if cursor.done:
                if not (document := self.documents.find(text, end, cursor.at)):
                    return Verdict(cursor)
                cursor, root = Cursor(document.start), checks.schema(document.schema).root
            assert root is not None
            cursor, events = scan(cursor, text, end, final=final)
            for event in events:
                if isinstance(event, Opened):
                    inside = _opened(event, text, inside, root)
                    continue
                if event.is_container and inside:
                    inside = inside.outer
                inside, breach = self._closed(event, text, inside, root)
                if breach:
                    return Verdict(breach=breach)
            if not cursor.done:
                return Verdict(cursor, root, inside)

    def _closed(
        self, event: Closed, text: Text, inside: _Open | None, root: Node
    ) -> tuple[_Open | None, Breach | None]:
        value = parsed(text[event.start : event.end])
        if inside is None:
            fault = validation.fault(root, value)
            return None, None if fault is None else _blame(event, text, fault)
        live = [node for node in applied(inside.wanted) if node not in inside.broken]
        faults = {
            node: fault
            for node in live
            for rule in members(node, event.step)
            if (fault := validation.fault(rule, value)) is not None
        }
        repeats, items = [], inside.items
        if isinstance(event.step, int) and (unique := [node for node in live if node.get("uniqueItems")]):
            bit = 1 << self._bits.setdefault(validation.identity(value), len(self._bits))
            repeats = unique if inside.seen & bit else []
            inside = inside._replace(seen=inside.seen | bit, items=_Items((event.start, event.end), items))
        if not (faults or repeats):
            return inside, None
        inside = inside._replace(broken=inside.broken.union(faults, repeats))
        if not _is_doomed(inside):
            return inside, None
        if repeats:
            return inside, Breach(event.start, event.end, tuple(_listed(items))[::-1])
        return inside, _blame(event, text, max(faults.values(), key=lambda fault: fault.nearness))


def _opened(event: Opened, text: Text, outer: _Open | None, root: Node) -> _Open:
    kind = "object" if text[event.start] == ord("{") else "array"
    wanted: tuple[Node, ...] = (root,)
    if outer:
        live = (node for node in applied(outer.wanted) if node not in outer.broken)
        wanted = of_member(live, event.step)
    broken = frozenset(node for node in applied(wanted) if kind not in node.get("type", [kind]))
    return _Open(event.step, wanted, broken, outer)


def _blame(event: Closed, text: Text, fault: validation.Violation) -> Breach:
    """An object that has too few keys may have had one twice, and then that key is to blame."""
    values = list(spans(text[: event.end], event.start)) if event.is_container else []
    value = dict(values).get(fault.path, event)
    keys, end = set(), value.start
    for path, member in values if fault.keyword == "minProperties" else ():
        if path and path[:-1] == fault.path and value.start < member.start < value.end:
            if member.step in keys:
                return Breach(text.index(b'"', end), text.rindex(b'"', end, member.start) + 1)
            keys.add(member.step)
            end = member.end
    return Breach(value.start, value.end, step=fault.limit if fault.keyword == "multipleOf" else None)


def _is_doomed(inside: _Open) -> bool:
    broken = inside.broken
    while True:
        known: dict[Node, bool] = {}
        failed = {node for node in inside.wanted if not _may_hold(node, broken, known)}
        if not failed or inside.outer is None:
            return bool(failed)
        step, inside = inside.step, inside.outer
        broken = inside.broken.union(node for node in applied(inside.wanted) if failed & set(members(node, step)))


def _may_hold(node: Node, broken: frozenset[Node], known: dict[Node, bool]) -> bool:
    """Whether a condition holds is known only at the container's end, so either outcome counts as an alternative."""
    if node not in known:
        known[node] = True
        either = [node[keyword] for keyword in ("anyOf", "oneOf") if keyword in node]
        either += [[node["then"], node["else"]]] if {"if", "then", "else"} <= node.keys() else []
        known[node] = (
            node not in broken
            and all(_may_hold(part, broken, known) for part in node.get("allOf", ()))
            and all(any(_may_hold(branch, broken, known) for branch in branches) for branches in either)
        )
    return known[node]


def _listed(items: _Items | None) -> Iterator[Span]:
    while items:
        yield items.span
        items = items.before
