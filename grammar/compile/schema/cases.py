"""The second pass: a schema's logic is multiplied out into cases, for one kind of value at a time.

It is lazy: the goals of keys and items are expanded only when asked for, so recursion costs nothing. Where a product
would have too many cases, one factor is replaced by what its cases have in common, and its rule goes unmasked.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import combinations
from typing import Any

from maskloop import limits
from maskloop.grammar.compile.schema import documents, facts
from maskloop.grammar.compile.schema.facts import Case, Evaluated, Fact, Intent, Unmasked
from maskloop.grammar.compile.schema.nodes import DEPENDENCIES, KINDS, NEVER, Claim, Goal, Kind, Node, kind_of
from maskloop.grammar.compile.schema.shapes import Shape, shape
from maskloop.types import Rule

_BRANCHING = ("anyOf", "oneOf", "if", "not", *DEPENDENCIES)
_UNEVALUATED = {"object": "unevaluatedProperties", "array": "unevaluatedItems"}
_FOR_SOME_KIND = frozenset().union(*documents.FOR_KIND.values())
_OTHER_KINDS = Intent(other_kinds=True)
_SEARCH_DEPTH = 4
"""How many levels of keys and items are searched for a contradiction."""
_NESTED_SEARCHES = 24
"""How many such searches may be inside one another."""


class _CircularSearchError(Exception):
    """A search for a contradiction has met the very claim that it serves."""


class Cases:
    def __init__(self) -> None:
        self._done: dict[Hashable, list[Case]] = {}
        self._open: set[Hashable] = set()
        self._possible: dict[Hashable, bool] = {}
        self._constants = functools.cache(_constants)
        self._work_left = self._reserve = limits.SCHEMA_WORK
        self._searches = 0

    def shapes(self, goal: Goal, kind: Kind) -> list[Shape]:
        # One costly part of a schema must not leave the simple parts after it with nothing.
        if self._reserve > 0 and (loan := limits.SCHEMA_CASES**2 - self._work_left) > 0:
            self._work_left, self._reserve = self._work_left + loan, self._reserve - loan
        found = (shape(kind, case) for case in self._of_goal(goal, kind))
        return [each for each in found if not each.is_empty()]

    def possible(self, goal: Goal, depth: int = _SEARCH_DEPTH) -> bool:
        """Returns False only if no value can meet the goal. True proves nothing."""
        if not goal or not depth or self._searches > _NESTED_SEARCHES:
            return True
        if (goal, depth) not in self._possible:
            self._searches += 1
            try:
                cases = ((kind, case) for kind in KINDS for case in self._of_goal(goal, kind))
                self._possible[goal, depth] = any(self._viable(kind, case, depth - 1) for kind, case in cases)
            except _CircularSearchError:
                return True
            finally:
                self._searches -= 1
        return self._possible[goal, depth]

    def _viable(self, kind: Kind, case: Case, depth: int = _SEARCH_DEPTH) -> bool:
        self._work_left -= 1 + len(case) // 16
        summed = shape(kind, case)
        return not summed.is_empty() and all(self.possible(goal, depth) for _, goal in summed.needs())

    def _of_goal(self, goal: Goal, kind: Kind) -> list[Case]:
        if len(goal) == 1:
            return self._of(goal[0], kind)
        if (goal, kind) not in self._done:
            self._done[goal, kind] = self._all(kind, (self._of(claim, kind) for claim in goal))
        return self._done[goal, kind]

    def _of(self, claim: Claim, kind: Kind, watched: bool = False) -> list[Case]:
        """The cases of one claim. `watched` says that an "unevaluated" keyword depends on which subschemas hold."""
        if claim.holds and "type" in claim.node and not facts.of_type(claim, kind):
            return []
        key = claim, kind, watched
        if key not in self._done:
            if key in self._open:
                raise _CircularSearchError
            self._open.add(key)
            try:
                self._done[key] = self._holding(claim, kind, watched) if claim.holds else self._failing(claim, kind)
            finally:
                self._open.remove(key)
        return self._done[key]

    def _holding(self, claim: Claim, kind: Kind, watched: bool) -> list[Case]:
        node, last = claim.node, _UNEVALUATED.get(kind, "")
        watched = watched or last in node
        own = documents.FOR_KIND[kind].intersection(node)
        cases: list[Case] = [(_OTHER_KINDS,) if not own and not _FOR_SOME_KIND.isdisjoint(node) else ()]
        # Keywords keep their order, which becomes the keys'. Branching ones go last, when most can be ruled out.
        for keyword in sorted(node, key=_BRANCHING.__contains__):
            rule = claim.rule(keyword)
            if keyword == "type":
                cases = self._both(kind, cases, facts.of_type(claim, kind))
            elif keyword in ("enum", "const"):
                cases = self._both(kind, cases, self._among(claim, keyword, kind))
            elif keyword == "allOf":
                parts = (self._of(claim.for_node(part), kind, watched) for part in node[keyword])
                cases = self._all(kind, parts, cases)
            elif keyword == "oneOf":
                cases = self._exactly_one(claim, kind, watched, cases)
            elif keyword == "validator":
                cases = self._both(kind, cases, [(Unmasked(Rule(node.pointer, node[keyword])),)])
            elif keyword in _BRANCHING and (keyword in own or keyword not in DEPENDENCIES):
                forks = (_branched(rule, fork) for fork in self._branchings(claim, keyword, kind, watched))
                cases = self._all(kind, forks, cases)
            elif keyword in own and keyword != last:
                cases = self._both(kind, cases, [tuple(facts.holding(claim, keyword))])
            if not cases:
                break
        cases = [facts.unevaluated(claim, last, case) for case in cases] if last in node else cases
        return [tuple(map(_as_mention, case)) for case in cases] if claim.is_condition else cases

    def _branchings(self, claim: Claim, keyword: str, kind: Kind, watched: bool) -> Iterator[list[Case]]:
        """Yields lists of cases for a keyword that branches. One case of each list must hold."""
        node, rule = claim.node, claim.rule(keyword)

        def of(name: str) -> list[Case]:
            return self._of(claim.for_node(node[name]), kind, watched) if name in node else [()]

        if keyword == "not":
            yield self._of(Claim(node["not"], False, rule), kind)
        elif keyword == "if":
            met, unmet = (self._of(Claim(node["if"], holds, rule, True), kind, watched) for holds in (True, False))
            yield self._both(kind, met, of("then")) + self._both(kind, unmet, of("else"))
        elif keyword == "anyOf":
            branches = [self._of(claim.for_node(branch), kind, watched) for branch in node[keyword]]
            yield self._any_together(kind, branches) if watched else [case for cases in branches for case in cases]
        else:
            for name, rest in node[keyword].items():
                present: list[Case] = [(facts.Required([name]), Intent(named=[name]))]
                absent: Case = (facts.Members({name: NEVER}),)
                yield [absent, *self._both(kind, present, self._of(claim.for_node(rest), kind, watched))]

    def _failing(self, claim: Claim, kind: Kind) -> list[Case]:
        cases: list[Case] = []
        for keyword in sorted(claim.node, key="type".__ne__):
            cases += (_without(case, Intent, Evaluated) for case in self._ways_to_fail(claim, keyword, kind))
            if () in cases:
                return [()]
        return _branched(claim.rule("not"), cases)

    def _ways_to_fail(self, claim: Claim, keyword: str, kind: Kind) -> Iterable[Case]:
        node, rule = claim.node, claim.rule(keyword)

        def of(child: Node, *, holds: bool = False) -> list[Case]:
            return self._of(claim.for_node(child, holds=holds), kind)

        match keyword:
            case "type":
                yield from facts.of_type(claim, kind)
            case "enum" | "const":
                yield from self._among(claim, keyword, kind)
            case "not":
                yield from of(node[keyword], holds=True)
            case "allOf":
                yield from (case for part in node[keyword] for case in of(part))
            case "anyOf" | "oneOf":
                yield from self._all(kind, map(of, node[keyword]))
                branches = [of(branch, holds=True) for branch in node[keyword]] if keyword == "oneOf" else []
                if sum(map(bool, branches)) > limits.SCHEMA_CASES:
                    yield (Unmasked(rule),)
                else:
                    for pair in combinations(filter(None, branches), 2):
                        yield from self._both(kind, *pair)
            case "if":
                for name in ("then", "else"):
                    if name in node:
                        yield from self._both(kind, of(node["if"], holds=name == "then"), of(node[name]))
            case "validator":
                yield (Unmasked(rule),)
            case _ if keyword in DEPENDENCIES and kind == "object":
                for name, rest in node[keyword].items():
                    yield from self._both(kind, [(facts.Required([name]),)], of(rest))
            case _ if keyword in documents.FOR_KIND[kind]:
                yield from facts.failing(claim, keyword)

    def _among(self, claim: Claim, keyword: str, kind: Kind) -> list[Case]:
        rule, values = claim.rule(keyword), self._constants(claim.node, keyword)[kind]
        if kind in ("array", "object"):
            each = [self._of(Claim(value, claim.holds, rule), kind) for value in values]
            # A match with "enum" or "const" doesn't count as evaluating any key or item.
            matched = (_without(case, Evaluated) for cases in each for case in cases)
            return _branched(rule, list(matched)) if claim.holds else self._all(kind, each)
        among = facts.Among(dict.fromkeys(values), claim.holds, rule)
        if claim.holds:
            return [(among, facts.THIS_KIND)] if values else []
        return [(among,) if values else ()]

    def _exactly_one(self, claim: Claim, kind: Kind, watched: bool, context: list[Case]) -> list[Case]:
        """The cases of "oneOf": each branch, less the others. Most can be seen not to overlap, and need no negation."""
        rule, nodes = claim.rule("oneOf"), claim.node["oneOf"]
        branches = [self._of(claim.for_node(node), kind, watched) for node in nodes]
        whole = _branched(rule, [case for cases in branches for case in cases])
        if len(context) > 1 and self._is_too_many(context, whole):
            return [(*case, Unmasked(rule)) for case in self._both(kind, context, [_widened(whole)])]
        branches = [self._both(kind, context, cases) for cases in branches]
        required = [[shape(kind, case).required for case in cases] for cases in branches]
        result: list[Case] = []
        for cases, rivals in zip(branches, self._overlapping(kind, branches), strict=True):
            for case in cases:
                parts = [case]
                for rival in rivals:
                    if self._work_left < 0 or len(parts) > limits.SCHEMA_CASES:
                        break
                    parts = [p for part in parts for p in self._less(kind, part, branches[rival], nodes[rival], rule)]
                if rivals and (self._work_left < 0 or len(parts) > limits.SCHEMA_CASES // 2):
                    parts = [(*case, Unmasked(rule, [keys for rival in rivals for keys in required[rival]]))]
                result += parts
        return _branched(rule, result)

    def _less(self, kind: Kind, case: Case, rival: list[Case], node: Node, rule: Rule) -> list[Case]:
        if not any(self._viable(kind, _joined(case, other)) for other in rival):
            return [case]
        ways = (_joined(case, way) for way in self._of(Claim(node, False, rule), kind))
        return [way for way in ways if self._viable(kind, way)]

    def _overlapping(self, kind: Kind, branches: list[list[Case]]) -> list[list[int]]:
        """For each branch, those that may overlap it. A constant or a discriminator spares comparing every pair."""
        live = [index for index, cases in enumerate(branches) if cases]
        tags = [(index, self._discriminators(shape(kind, case))) for index in live for case in branches[index]]
        by_tag: list[dict[Hashable, set[int]]] = []
        for key in [key for key in tags[0][1] if all(key in found for _, found in tags)] if len(live) > 2 else ():
            holders: dict[Hashable, set[int]] = defaultdict(set)
            by_tag.append(holders)
            for index, found in tags:
                for value in found[key]:
                    holders[value].add(index)
        if not by_tag:
            return [[other for other in live if other != at] if cases else [] for at, cases in enumerate(branches)]
        rivals: list[set[int]] = [set() for _ in branches]
        for group in min(by_tag, key=lambda holders: max(map(len, holders.values()), default=0)).values():
            for index in group:
                rivals[index] |= group
        return [sorted(found - {index}) for index, found in enumerate(rivals)]

    def _discriminators(self, summed: Shape) -> dict[Hashable, list[Hashable]]:
        """Lists the possible values of each required key that has few, and under None, those of the value itself."""
        tags: dict[Hashable, list[Hashable]] = {} if summed.values is None else {None: summed.values}
        for name, goal in summed.needs():
            lists = (claim.node.get("enum") or [claim.node.get("const", [])] for claim in goal if claim.holds)
            scalars = next((values for values in lists if not any(isinstance(v, dict | list) for v in values)), None)
            if scalars and isinstance(name, str):
                tags[name] = scalars
        return tags

    def _any_together(self, kind: Kind, branches: list[list[Case]]) -> list[Case]:
        """A case for each set of branches that can hold at once."""
        cases: list[Case] = []
        for branch in branches:
            cases += branch + self._both(kind, cases, branch)
            if len(cases) > limits.SCHEMA_CASES + len(branches):
                return [(*case, Evaluated(known=False)) for branch in branches for case in branch]
        return cases

    def _all(self, kind: Kind, factors: Iterable[list[Case]], cases: list[Case] | None = None) -> list[Case]:
        product: list[Case] = [()] if cases is None else cases
        for factor in factors:
            if not (product := self._both(kind, product, factor)):
                break
        return product

    def _both(self, kind: Kind, left: list[Case], right: list[Case]) -> list[Case]:
        several = min(len(left), len(right)) > 1
        if not (several and self._is_too_many(left, right)):
            product = [_joined(ours, theirs) for ours in left for theirs in right]
            if len(product) > 1 and self._work_left >= 0:
                product = [case for case in dict.fromkeys(product) if self._viable(kind, case)]
            if not several or len(product) <= max(limits.SCHEMA_CASES, len(left) + len(right)):
                return product
        if len(left) < len(right):
            return self._both(kind, [_widened(left)], right)
        return self._both(kind, left, [_widened(right)])

    def _is_too_many(self, left: list[Case], right: list[Case]) -> bool:
        return len(left) * len(right) > min(self._work_left, limits.SCHEMA_CASES**2)


def _joined(left: Case, right: Case) -> Case:
    return tuple(dict.fromkeys(left + right)) if left and right else left or right


def _branched(rule: Rule, cases: list[Case]) -> list[Case]:
    fork = facts.Branched(rule)
    return [(*case, fork) for case in cases] if len(cases) > 1 else cases


def _widened(cases: list[Case]) -> Case:
    """One case that allows all that these do, and keeps the keys that they declare."""
    common = set(cases[0]).intersection(*cases[1:])
    every = dict.fromkeys(fact for case in cases for fact in case)
    unmasked = {fact.rule: None for fact in every if isinstance(fact, facts.Branched | Unmasked)}
    kept = (fact for fact in every if fact in common or isinstance(fact, Intent))
    return (*kept, *map(Unmasked, unmasked), Evaluated(known=False))


def _without(case: Case, *kinds: type) -> Case:
    return tuple(fact for fact in case if not isinstance(fact, kinds))


def _as_mention(fact: Fact) -> Fact:
    return Intent(named=[*(fact.declared or ()), *fact.named]) if isinstance(fact, Intent) else fact


def _constants(node: Node, keyword: str) -> dict[Kind, list[Any]]:
    by_kind = defaultdict(list)
    for value in node[keyword] if keyword == "enum" else [node[keyword]]:
        by_kind[kind_of(value)].append(_as_node(value, node.pointer))
    return by_kind


def _as_node(value: Any, pointer: str) -> Any:
    """A scalar stays as it is. An array or an object becomes the schema that only it satisfies."""
    if isinstance(value, list):
        items = [Node(pointer, const=item) for item in value]
        return Node(pointer, type=["array"], prefixItems=items, minItems=len(value), maxItems=len(value))
    if isinstance(value, dict):
        members = {name: Node(pointer, const=member) for name, member in value.items()}
        return Node(pointer, type=["object"], properties=members, required=list(value), additionalProperties=NEVER.node)
    return value
