"""Rules that end at the first place where they can: those with `lazy`, `suffix` or `stop`.

Each becomes a regex or two, so the grammar stays an ordinary one, and closing can follow it.
"""

import re
from typing import NamedTuple

from lark.lexer import PatternRE

from maskloop.grammar.compile.lark import attributes
from maskloop.grammar.compile.lark.definitions import Definitions
from maskloop.grammar.compile.lark.syntax import (
    Counted,
    Definition,
    Expression,
    Literal,
    Name,
    Options,
    Place,
    Series,
    Token,
)

_ANY = r"(?s:.*)"
_ANY_TEXT = re.compile(r"\((?:\?:)?(?:\.\|\n|\n\|\.)\)\*|\[\\s\\S\]\*|\(\?s:\.\*\)")
"""The spellings that xgrammar knows for any text."""


class Plan(NamedTuple):
    name: str
    place: Place
    text: str | list[Token]
    """A regex whose shortest match is taken, or the tokens that a run of any others stops at."""
    marker: str | None = None
    """A regex for what comes straight after."""
    rest: tuple[Expression, ...] = ()


def plan(rule: Definition, definitions: Definitions) -> Plan | None:
    """None unless the rule is lazy."""
    own = attributes.of(rule)
    if rule.body is None or not own.lazy:
        return None
    if rule.parameters:
        rule.place.refuse(f"the template {rule.name} can't be lazy; make it a plain rule")
    if isinstance(trigger := _trigger(rule, definitions), Token):
        return Plan(rule.name, rule.place, [trigger], rest=(trigger,))
    items = _items(rule.body)
    marker = own.marker or (items.pop() if own.budget and len(items) > 1 else None)
    text = "".join(_source(item, definitions) for item in items)
    ending = _source(marker, definitions) if marker else ""
    if own.marker and not definitions.pattern(own.marker).value:
        own.marker.place.refuse("the marker is empty; give it some text, or take the attribute out")
    if own.budget and marker:
        return Plan(rule.name, rule.place, f"{text}(?={ending})", ending)
    return Plan(rule.name, rule.place, text + ending)


def dispatch(definitions: Definitions) -> dict[Definition, Plan]:
    """For `start: (a | b)* tail`, where `a` and `b` begin with any text up to a trigger, and `tail` is any text.

    That is how llguidance writes tool calls among free text. None of its texts may hold any trigger, or a call could
    pass for free text. For any other grammar, it is empty.
    """
    start = definitions.by_name.get("start")
    match _items(start.body) if start and start.body else []:
        case [Counted(_, calls, 0, None), Name() as last] if _is_any_text(last, definitions):
            tail = definitions.find(last)
        case _:
            return {}
    heads: dict[Definition, tuple[str | Token, tuple[Expression, ...]]] = {}
    calls = definitions.unwrapped(calls)
    for option in calls.items if isinstance(calls, Options) else [calls]:
        use = definitions.unwrapped(option)
        call = definitions.find(use) if isinstance(use, Name) else None
        match _items(call.body) if call and call.body and not call.parameters else []:
            case [Name() as head, *_] if trigger := _trigger(definitions.find(head), definitions):
                heads[definitions.find(head)] = trigger, ()
            case [text, Token() as token, *rest] if call and _is_any_text(text, definitions):
                heads[call] = token, tuple(rest)
            case _:
                return {}
    tokens = [trigger for trigger, _ in heads.values() if isinstance(trigger, Token)]
    if 0 < len(tokens) < len(heads):
        tokens[0].place.refuse("the triggers of calls must be all strings or all tokens")
    triggers = "|".join(trigger for trigger, _ in heads.values() if isinstance(trigger, str))
    plans = {tail: Plan(tail.name, tail.place, tokens or rf"{_ANY}(?={triggers}|\Z)")}
    for rule, (trigger, after) in heads.items():
        if isinstance(trigger, Token):
            plans[rule] = Plan(rule.name, rule.place, tokens, rest=(trigger, *after))
        else:
            plans[rule] = Plan(rule.name, rule.place, f"{_ANY}(?={triggers})", trigger)
    return plans


def _trigger(rule: Definition, definitions: Definitions) -> str | Token | None:
    """If the rule is lazy, and is any text up to a token or a regex."""
    own = attributes.of(rule)
    if rule.body is None or rule.parameters or not own.lazy:
        return None
    match [*_items(rule.body), *filter(None, [own.marker])]:
        case [text, trigger] if _is_any_text(text, definitions):
            return trigger if isinstance(trigger, Token) else _source(trigger, definitions)
        case [Literal() as whole] if isinstance(pattern := definitions.pattern(whole), PatternRE):
            rest = _after_any_text(pattern)
            return (
                PatternRE(rest, pattern.flags).to_regexp() if rest and not re.search(r"^[?+]|(?<!\\)\|", rest) else None
            )
    return None


def _items(body: Expression) -> list[Expression]:
    only = body.items[0] if isinstance(body, Options) and len(body.items) == 1 else body
    return list(only.items) if isinstance(only, Series) else [only]


def _is_any_text(expression: Expression, definitions: Definitions) -> bool:
    literal = definitions.unwrapped(expression, rules=True)
    pattern = definitions.pattern(literal) if isinstance(literal, Literal) else None
    return isinstance(pattern, PatternRE) and _after_any_text(pattern) == ""


def _after_any_text(pattern: PatternRE) -> str | None:
    """The rest of the regex, if it begins with any text."""
    if "s" in pattern.flags and pattern.value.startswith(".*"):
        return pattern.value.removeprefix(".*")
    return pattern.value[start.end() :] if (start := _ANY_TEXT.match(pattern.value)) else None


def _source(expression: Expression, definitions: Definitions) -> str:
    return f"(?:{definitions.pattern(expression).to_regexp()})"
