"""The last pass: each goal becomes a rule, whose alternatives are the goal's shapes."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import islice

from maskloop import limits
from maskloop.errors import ConstraintError
from maskloop.grammar.compile.regular.automaton import Automaton
from maskloop.grammar.compile.regular.writing import RuleWriter
from maskloop.grammar.compile.rules import FinishedRules, Lowered, Rules, Run, reachable
from maskloop.grammar.compile.schema import arrays, facts, numbers, strings
from maskloop.grammar.compile.schema.cases import Cases
from maskloop.grammar.compile.schema.documents import LARK, located, refuse, unwrapped
from maskloop.grammar.compile.schema.layout import QUOTE, Layout, StringWriter
from maskloop.grammar.compile.schema.nodes import KINDS, NEVER, Claim, Goal, Kind, Node, goal
from maskloop.grammar.compile.schema.objects import KeySpace, ObjectKeys, OrderedRules, SchemaKey, UnorderedRules
from maskloop.grammar.compile.schema.reading import ParsedSchema, read
from maskloop.grammar.compile.schema.shapes import Array, Number, Object, Shape, String
from maskloop.grammar.match import checks
from maskloop.grammar.match.keys.listing import Listing, QuoteRule
from maskloop.grammar.protocol import GrammarSpec
from maskloop.types import Rule

_CONSTANTS: dict[Kind, tuple[object, ...]] = {"null": (None,), "boolean": (True, False)}
_MOST_WARNINGS = 20
_LIMITS = [("minimum", "maximum"), *((f"min{of}", f"max{of}") for of in ("Length", "Items", "Properties"))]


Shapes = list[tuple[Kind, Shape]]
NewLowering = Callable[[Rules, Cases, bool, int | None], "JsonLowering"]


def lower(spec: GrammarSpec, new_lowering: NewLowering | None = None, prefix: str = "") -> Lowered:
    """The grammar of a schema, in JSON unless `new_lowering` writes another notation. Raises `ConstraintError`."""
    spaces = limits.WHITESPACE_RUN if spec.whitespace == "flexible" else None
    return _lower(checks.schema(spec), new_lowering or JsonLowering, spec.extra_keys, spaces, prefix)


def embedded(schema: object, spaces: int, prefix: str = "") -> str:
    """The grammar of a schema inside a structural tag or a Lark grammar. No matcher can remember its keys there, so
    they keep the schema's order. Raises `ConstraintError`."""
    return fully_masked(_lower(read(unwrapped(schema)), partial(JsonLowering, ordered=True), False, spaces, prefix))


def fully_masked(lowered: Lowered) -> str:
    """The grammar of an embedded part. Nothing marks where that lies in the answer, so it can have no final check."""
    if lowered.checked_after:
        raise ConstraintError(
            f"the rule {lowered.checked_after[0]} can't be enforced inside a structural tag or a Lark grammar; "
            "drop it, or pass that part alone as the output"
        )
    return lowered.grammar


def _lower(
    schema: ParsedSchema, new_lowering: NewLowering, extra_keys: bool, spaces: int | None, prefix: str
) -> Lowered:
    warnings, cases, root = list(schema.warnings), Cases(), goal([Claim(schema.root)])
    for node in schema.nodes:
        if LARK in node:
            node[LARK].rules()  # A malformed grammar is refused now, even if only the final check would use it.
    try:
        lowering = new_lowering(Rules(prefix), cases, extra_keys, spaces)
        finished = lowering.finish(root)
        if not finished.used and not extra_keys:
            warnings.append("no value fits the schema without undeclared keys or items, so they are allowed")
            lowering = new_lowering(Rules(prefix), cases, True, spaces)
            finished = lowering.finish(root)
    except RecursionError:
        refuse("", "its subschemas apply one another too deeply to follow; flatten its chains of references")
    except TimeoutError:
        refuse("", f"matching one of its own keys or values against a pattern took over {limits.PATTERN_SECONDS:g} s")
    if not finished.used:
        refuse(*lowering.contradiction(root, finished))
    caveats = [each for rule, each in lowering.caveats.items() if rule in finished.used]
    unmasked = dict.fromkeys(rule for each in caveats for rule in each.unmasked)
    slow = dict.fromkeys(pair for each in caveats for pair in each.slow)
    warnings += lowering.warnings
    warnings += [located(rule.pointer, f"masks will be slow, since {reason}") for rule, reason in slow]
    enforced = dict.fromkeys(_enforced(schema, unmasked))
    text = finished.text + lowering.listing(finished).written()
    return Lowered(text, tuple(enforced), tuple(unmasked), tuple(dict.fromkeys(warnings)))


def _enforced(schema: ParsedSchema, unmasked: Collection[Rule]) -> Iterator[Rule]:
    """Yields the rules that masks enforce. A rule inside an unmasked one doesn't count, as it may be broken with it."""

    def is_unmasked(node: Node, keyword: str) -> bool:
        return node.rule("if" if keyword in ("then", "else") else keyword) in unmasked

    below = (inner for node in schema.nodes for key in node if is_unmasked(node, key) for inner in node.under(key))
    inside = set(reachable(below, lambda node: (inner for keyword in node for inner in node.under(keyword))))
    for node in schema.nodes:
        if node not in inside and node.get("type") != []:
            keywords = (keyword for keyword in node if keyword not in ("validator", "numeral"))
            yield from (node.rule(keyword) for keyword in keywords if not is_unmasked(node, keyword))


class JsonLowering:
    """Writes the rules for one schema's values in JSON. A subclass writes the notations of tool calls."""

    def __init__(
        self, rules: Rules, cases: Cases, extra_keys: bool, spaces: int | None, *, ordered: bool = False
    ) -> None:
        """`ordered` keeps keys in the schema's order, for a grammar whose matcher won't remember them. Nor will
        that one know a source."""
        self._rules, self._cases, self._ordered = rules, cases, ordered
        self._unordered: list[UnorderedRules] = []
        self._counted_strings: set[int] = set()
        self._quotes: dict[int, tuple[int, int | None, bool]] = {}
        self._plain = RuleWriter(self._rules)
        self._layout = Layout(self._rules, self._value, spaces, extra_keys)
        self._strings = strings.Strings(StringWriter(self._rules), self._value)
        self._numbers: dict[object, tuple[Run, bool]] = {}
        self._goals: dict[Goal, None] = {}
        self.warnings: list[str] = []
        self.caveats: dict[int, strings.Caveats] = {}
        """Caveats by rule. They are reported only if the finished grammar uses that rule."""

    def finish(self, root: Goal) -> FinishedRules:
        finished = self._rules.finish(self._root(root))
        lone = [each for each in self._goals if len(each) == 1 and each[0].holds and not each[0].blame]
        lost = (each for each in lone if self._value(each) not in finished.productive and not _forbids(each[0].node))
        for wanted in islice(lost, _MOST_WARNINGS if finished.used else 0):
            self.warnings.append(f"{located(*self.contradiction(wanted, finished))}; it is left out of every answer")
        return finished

    def listing(self, finished: FinishedRules) -> Listing:
        objects = [listed for each in self._unordered if (listed := each.listed(finished))]
        quotes = [QuoteRule(finished.name(rule), *rest) for rule, rest in self._quotes.items() if rule in finished.used]
        return Listing(objects, [finished.name(rule) for rule in sorted(self._counted_strings & finished.used)], quotes)

    def contradiction(self, root: Goal, finished: FinishedRules) -> tuple[str, str]:
        """Explains why nothing fits, as a place and a problem. It follows required keys and items down to the cause."""
        path, place = {root: None}, ""
        while True:
            here = next(reversed(path))
            nodes = [claim.node for claim in here if claim.holds and claim.node is not NEVER.node]
            place = nodes[0].pointer if nodes else place
            needs = (need for kind in KINDS for shape in self._cases.shapes(here, kind) for need in shape.needs())
            name, inner = next((need for need in needs if self._value(need[1]) not in finished.productive), (0, None))
            if inner is None:
                break
            if inner in path:
                return place, "it requires itself with no way to end, so it matches nothing; add a base case"
            if any(claim.holds and claim.node.get("type") == [] for claim in inner):
                return place, f"{name!r} is required and also forbidden, so no value can match"
            path[inner] = None
        for node in nodes:
            for low, high in _LIMITS:
                if low in node and high in node and node[low] > node[high]:
                    return node.pointer, f'"{low}" is {node[low]} and "{high}" is {node[high]}, so no value can match'
        keywords = ", ".join(f'"{node.rule(keyword).keyword}"' for node in nodes for keyword in node if node[keyword])
        return place, f"no value can match{f' all of its rules ({keywords})' if keywords else ''}"

    def _root(self, root: Goal) -> int:
        return self._value(root)

    def _value(self, wanted: Goal) -> int:
        self._goals[wanted] = None
        return self._rules.later(wanted, lambda: self._ways(self._shapes(wanted)))

    def _shapes(self, wanted: Goal) -> Shapes:
        shapes = [(kind, shape) for kind in KINDS for shape in self._cases.shapes(wanted, kind)]
        return shapes if self._layout.extra_keys else self._intended(wanted, shapes)

    def _ways(self, shapes: Shapes) -> Iterator[Run]:
        constants: list[tuple[str, Run]] = []
        is_crowded = sum(shape.values is None for _, shape in shapes) > limits.SLOW_CASES
        for kind, shape in shapes:
            caveats = self._caveats(shape)
            if is_crowded:
                forks = shape.all(facts.Branched)[-1:]
                caveats.slow += [(fork.rule, "they follow its many branches at once") for fork in forks]
            if isinstance(shape, String) and shape.all(facts.FromSource) and not self._ordered:
                yield self._quote(shape)
            elif kind in _CONSTANTS or shape.values is not None:
                values = shape.values or filter(shape.admits, _CONSTANTS[kind])
                whole = map(int, values) if shape.all(facts.Integer) else values  # type: ignore[arg-type]
                tail = self._with_caveats((), caveats)
                constants += [(text, tail) for value in whole for text in self._layout.spellings(value)]
            else:
                yield self._with_caveats(self._run(shape, caveats), caveats)
        if constants:
            yield (self._rules.words(constants),)

    def _intended(self, wanted: Goal, shapes: Shapes) -> Shapes:
        """Drops unintended shapes: other kinds where there is no "type", and keys that only break another branch."""
        shapes = [(kind, shape) for kind, shape in shapes if not shape.is_unintended] or shapes
        closed = [shape for _, shape in shapes if isinstance(shape, Object) and shape.is_closed]
        needs_undeclared = {shape for shape in closed if not shape.required.keys() <= shape.intended.keys()}
        clean = [(kind, shape) for kind, shape in shapes if shape not in needs_undeclared]
        # A negated claim may be left with no shape: it serves one case of an outer value, which has others.
        if clean or not shapes or not all(claim.holds for claim in wanted):
            return clean
        problem = 'its branches overlap, so every value needs a key that is there only to break one; add "required"'
        self.warnings.append(located(wanted[0].node.pointer, problem))
        return shapes

    def _caveats(self, shape: Shape) -> strings.Caveats:
        """Only `_quote` can mask a quote."""
        quotes = [fact.rule for fact in shape.all(facts.FromSource)]
        return strings.Caveats([fact.rule for fact in shape.all(facts.Unmasked)] + quotes)

    def _quote(self, shape: String) -> Run:
        """An ordinary string, under a rule of its own, by which the matcher knows to hold it to the source."""
        caveats = strings.Caveats([fact.rule for fact in shape.all(facts.Unmasked)])
        if shape.values is None:
            body = self._strings.body(shape, caveats)
        else:
            body = (self._strings.writer.automaton(self._strings.language(shape, caveats)),)
        rule = self._rules.later(("quote", body), lambda: [body])
        has_pattern = any(shape.all(kind) for kind in (facts.Matches, facts.Among, facts.QuotedNumber))
        self._quotes[rule] = shape.low, shape.high, has_pattern
        return self._with_caveats((*QUOTE, rule), caveats)

    def _with_caveats(self, run: Run, caveats: strings.Caveats) -> Run:
        if not (caveats.unmasked or caveats.slow):
            return run
        rule = self._rules.later(object(), lambda: [run])
        self.caveats[rule] = caveats
        return (rule,)

    def _run(self, shape: Shape, caveats: strings.Caveats) -> Run:
        if isinstance(shape, Number):
            return self._number(shape, caveats)
        if isinstance(shape, String):
            body = self._strings.body(shape, caveats)
            if (shape.low or shape.high) and len(body) == 1 and isinstance(body[0], int):
                self._counted_strings.add(body[0])
            return *QUOTE, *body
        if isinstance(shape, Array):
            return arrays.ArrayRules(shape, self._layout, caveats).run()
        assert isinstance(shape, Object)
        keys = KeySpace(shape, self._layout, self._cases, self._strings, caveats)
        return self._object(shape, keys.known(), keys.others(), self._layout, caveats)

    def _object(
        self, shape: Object, known: list[SchemaKey], others: list[SchemaKey], layout: Layout, caveats: strings.Caveats
    ) -> Run:
        keys = ObjectKeys(shape, known, others, caveats)
        if self._ordered or not (unordered := UnorderedRules(keys, layout)).applies:
            return OrderedRules(keys, layout).run()
        self._unordered.append(unordered)
        return (unordered.rule(),)

    def _number(self, shape: Number, caveats: strings.Caveats) -> Run:
        if (key := shape.signature()) not in self._numbers:
            language, exact = numbers.language(shape, any_layout=self._layout.flexible)
            run = (self._plain.automaton(language),) if isinstance(language, Automaton) else self._plain.tree(language)
            self._numbers[key] = run, exact
        run, exact = self._numbers[key]
        caveats.unmasked += [] if exact else [fact.rule for fact in shape.all(facts.Multiple)]
        return run


def _forbids(node: Node) -> bool:
    """Whether the node is the schema `false`, or one of the ways to write that."""
    return node.get("type") == [] or ("not" in node and not node["not"])
