"""Checks each value of an answer against its schema as soon as it ends, so that a breach is found near its cause.

A *breach* is a broken rule that masks don't enforce, such as `uniqueItems`. An open container is subject to several
subschemas, of which some are only alternatives, and each member that ends may rule some out. The answer is in breach
once no alternative is left at some level.
"""

from collections.abc import Callable, Collection, Hashable
from functools import cache
from typing import NamedTuple

from maskloop.errors import AnswerError
from maskloop.grammar.compile.schema import validation
from maskloop.grammar.compile.schema.nodes import Node
from maskloop.grammar.match import checks
from maskloop.grammar.match.answers.documents import Documents, applied, members, of_member
from maskloop.grammar.match.answers.scanning import Closed, Cursor, Opened, PathStep, Text, parsed, scan, spans
from maskloop.grammar.protocol import GrammarSpec
from maskloop.types import Rule

Span = tuple[int, int]
_JUDGED_AS_THEY_END = ("properties", "patternProperties", "additionalProperties", "items", "prefixItems", "allOf")
"""Under any other keyword, a fault in a member may show only when its container ends."""


class Breach(NamedTuple):
    start: int
    end: int
    earlier: tuple[Span, ...] = ()
    """If the value repeats an item of its array: the spans of all the items before it."""
    whole: bool = False
    """The whole answer is to blame. It need not be JSON."""
    step: float | None = None
    """The `multipleOf` that the value breaks, if that is its fault."""


class _Items(NamedTuple):
    span: Span
    before: "_Items | None"


class _JudgedContainer(NamedTuple):
    step: PathStep
    wanted: tuple[Node, ...]
    """The subschemas that the outer containers apply to this one, whether for certain or as alternatives."""
    broken: frozenset[Node]
    outer: "_JudgedContainer | None"
    seen: int = 0
    """Where items must be unique: a bit for each distinct value so far."""
    items: _Items | None = None


class Verdict(NamedTuple):
    """The judge's state after some text. It never changes, so the text may go on from it in several ways."""

    cursor: Cursor = Cursor(done=True)
    root: Node | None = None
    inside: _JudgedContainer | None = None
    breach: Breach | None = None


class Holding:
    """Says how much of a stream to hold back, so that a repair can go back into the value that breaks a rule. The
    outermost open value with an `unmasked` rule is held whole, and all else is sent as it comes. An array whose only
    such rule is `uniqueItems` is held an item at a time."""

    def __init__(self, unmasked: Collection[Rule]) -> None:
        self._unmasked = unmasked
        self._risks = cache(self._find_risks)

    def held_from(self, root: Node, cursor: Cursor, item_ends: dict[int, int]) -> int | None:
        """The first byte that a repair may change. `item_ends` has, by an open array's start, its last item's end."""
        nodes = applied((root,))
        for container in cursor.containers:
            risks = {keyword for node in nodes for keyword in self._risks(node)}
            if risks == {"uniqueItems"} and not any(node.keys() & {"prefixItems", "contains"} for node in nodes):
                return item_ends.get(container.start, container.start)
            if risks:
                return container.start
            if container.member is None:
                return None
            nodes = applied(of_member(nodes, container.member))
        if any(map(self._risks, nodes)):
            return cursor.at if cursor.quote is None else cursor.quote
        return None

    def _find_risks(self, node: Node) -> list[str]:
        """The keywords for which the node's value may be blamed as a whole."""
        return [
            keyword
            for keyword in node
            if node.rule(keyword) in self._unmasked or (_hides(node, keyword) and self._reach(node.under(keyword)))
        ]

    def _reach(self, nodes: list[Node]) -> bool:
        """Whether any of the nodes, or any subschema under them, has an unmasked rule."""
        seen = set(nodes)
        for node in (pending := list(nodes)):
            if any(node.rule(keyword) in self._unmasked for keyword in node):
                return True
            fresh = {inner for keyword in node for inner in node.under(keyword)} - seen
            pending += fresh
            seen |= fresh
        return False


class Judge:
    """Judges one answer. `check` is the final check, which is run at the end unless the constraint is a schema."""

    def __init__(self, spec: GrammarSpec, check: Callable[[str], object], source: str | None) -> None:
        self._source = source
        self.documents = Documents(spec)
        self._check = None if spec.kind == "schema" else check
        self._bits: dict[Hashable, int] = {}
        self._gives_up = False

    def read(self, verdict: Verdict, text: Text, end: int, *, final: bool = False) -> Verdict:
        """Extend a verdict on a prefix to `text[:end]`. Rules too costly to judge are left to the final check."""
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
        self, event: Closed, text: Text, inside: _JudgedContainer | None, root: Node
    ) -> tuple[_JudgedContainer | None, Breach | None]:
        """Judge a value that has ended. Returns its container, with any newly broken subschemas, and any breach."""
        value = parsed(text[event.start : event.end])
        if inside is None:
            fault = validation.fault(root, value, self._source)
            return None, None if fault is None else _blame(event, text, fault)
        live = [node for node in applied(inside.wanted) if node not in inside.broken]
        faults = {
            node: fault
            for node in live
            for rule in members(node, event.step)
            if (fault := validation.fault(rule, value, self._source)) is not None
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
            earlier = []
            while items:
                span, items = items
                earlier.append(span)
            return inside, Breach(event.start, event.end, tuple(reversed(earlier)))
        return inside, _blame(event, text, max(faults.values(), key=lambda fault: fault.nearness))


def _opened(event: Opened, text: Text, outer: _JudgedContainer | None, root: Node) -> _JudgedContainer:
    kind = "object" if text[event.start] == ord("{") else "array"
    wanted: tuple[Node, ...] = (root,)
    if outer:
        wanted = of_member((node for node in applied(outer.wanted) if node not in outer.broken), event.step)
    broken = frozenset(node for node in applied(wanted) if kind not in node.get("type", [kind]))
    return _JudgedContainer(event.step, wanted, broken, outer)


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


def _is_doomed(inside: _JudgedContainer) -> bool:
    """Whether the container's broken subschemas leave no alternative, at its own level or any outer one."""
    broken = inside.broken
    while True:
        known: dict[Node, bool] = {}
        failed = {node for node in inside.wanted if not _may_hold(node, broken, known)}
        if not failed or inside.outer is None:
            return bool(failed)
        step, inside = inside.step, inside.outer
        broken = inside.broken.union(node for node in applied(inside.wanted) if failed & set(members(node, step)))


def _may_hold(node: Node, broken: frozenset[Node], known: dict[Node, bool]) -> bool:
    """Whether a node may still hold. An `if` is known only at its container's end, so either outcome may hold."""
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


def _hides(node: Node, keyword: str) -> bool:
    """Whether a member's fault under this keyword may show only when its container ends. Alternatives hide nothing
    if only one of them can be a container, as in an optional list."""
    if keyword in ("anyOf", "oneOf"):
        return sum(not {"object", "array"}.isdisjoint(each.get("type", ["object"])) for each in node[keyword]) > 1
    return keyword not in _JUDGED_AS_THEY_END
