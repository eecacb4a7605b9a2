"""An offer of tools as a grammar: the reply's frame, and one grammar for each schema in it."""

from functools import partial

from maskloop import limits
from maskloop.errors import ConstraintError
from maskloop.grammar.compile.lowered import Lowered
from maskloop.grammar.compile.regular import automaton, charsets, derivatives
from maskloop.grammar.compile.regular.tree import ANYTHING, Chars, Repeat
from maskloop.grammar.compile.regular.writing import Writer, terminal
from maskloop.grammar.compile.rules import Rules, Run, literal
from maskloop.grammar.compile.schema import arguments, lowering
from maskloop.grammar.match import checks
from maskloop.grammar.protocol import GrammarSpec
from maskloop.grammar.tools.formats import NUMBER
from maskloop.grammar.tools.offer import Offer

_DIGITS = 4
_LEADING_SPACES = 2


def lower(spec: GrammarSpec) -> Lowered:
    """Raises `ConstraintError`."""
    offer, rules = Offer.of(spec), Rules()
    parts: list[Lowered] = []

    def part(schema: GrammarSpec, writing: lowering.Writing, what: str) -> Run:
        prefix = f"p{len(parts)}_"
        spaces = limits.WHITESPACE_RUN if schema.whitespace == "flexible" else None
        try:
            read = checks.schema(schema)
            parts.append(
                lowering.lower(read, extra_keys=schema.extra_keys, spaces=spaces, writing=writing, prefix=prefix)
            )
        except ConstraintError as error:
            raise ConstraintError(f"{what}{error}") from None
        return (f"{prefix}root",)

    writing = partial(arguments.Arguments, notation=offer.form.notation)
    tools = {name: part(schema, writing, f"tool {name!r}: ") for name, schema in offer.tools.items()}
    answer = part(offer.output, lowering.Lowering, "") if offer.output else _free_text(offer, rules)
    # Beside a schema, whitespace would turn a model that meant to answer into one that must call.
    spaces = 0 if offer.output and not offer.required else _LEADING_SPACES
    lead = answer if offer.talks_first else rules.repeat(terminal(charsets.of(" \n"))[0], 0, spaces)
    ways = [(*lead, *_calls(offer, tools, rules))]
    ways += [] if offer.required else [(*literal(offer.form.answer), *answer)]
    text = "\n".join([rules.finish(rules.rule(*ways)).text, *(each.grammar for each in parts)])
    return Lowered(text, (), tuple(rule for each in parts for rule in each.checked_after))


def _calls(offer: Offer, tools: dict[str, Run], rules: Rules) -> Run:
    form = offer.form
    after, *numbered = map(literal, form.after.split(NUMBER))
    for rest in numbered:
        after = (*after, *rules.repeat("[0-9]", 1, _DIGITS), *rest)
    named = rules.words([(form.before + name, (*after, *run)) for name, run in tools.items()])
    call = rules.rule((named, *literal(form.tail)))
    more = () if form.between is None else rules.repeat(rules.rule((*literal(form.between), call)), 0, offer.most - 1)
    # A model that starts a new line may mean to talk. It can still end there, rather than have to call again.
    ending = literal(form.closing) or (rules.rule((), literal(form.between or "")),)
    return *literal(form.opening), call, *more, *ending


def _free_text(offer: Offer, rules: Rules) -> Run:
    """Any text that would not be read as the start of a call."""
    before = ANYTHING if offer.talks_first else Repeat(Chars(charsets.of(" \n")))
    calling = derivatives.holding(offer.form.trigger, before)
    return (Writer(rules).automaton(automaton.EVERYTHING - calling),)
