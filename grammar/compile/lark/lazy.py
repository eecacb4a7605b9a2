"""The attributes that llguidance and xgrammar give a rule, as in `thought[suffix="</think>", max_tokens=200]`. A rule
with `lazy`, `suffix` or `stop` ends at the first place where it can. It becomes a regex or two, so the grammar stays an
ordinary one, for which `on_limit="close"` can plan an ending."""

import re
from typing import NamedTuple

from maskloop.grammar.compile.lark import syntax
from maskloop.grammar.compile.lark.definitions import Definitions
from maskloop.grammar.compile.lark.syntax import Definition, Expression, Name, TokenName
from maskloop.grammar.spec.bounds import SourcePosition

_BUDGETS = {"max_tokens": range(1, 1_000_001), "max_chars": range(2**31)}
"""The values that xgrammar takes for each limit on a rule's length."""
_MARKERS = ("suffix", "stop")
_OTHERS = ("lazy", "capture", "stop_capture", "temperature")

_ANY = r"(?s:.*)"


class RuleAttributes(NamedTuple):
    lazy: bool
    """Whether the rule ends at the first place where it can, as one with a marker does."""
    marker: Expression | None
    budget: str
    """The limits on the rule's length as xgrammar's EBNF writes them, or an empty string."""


def attributes_of(definition: Definition) -> RuleAttributes:
    """Raises `ConstraintError`."""
    given, refuse = definition.attributes, definition.place.refuse
    markers, budgets = [], []
    for name, value in given.items():
        if name in _BUDGETS:
            if not (isinstance(value, float) and value.is_integer() and int(value) in _BUDGETS[name]):
                allowed = _BUDGETS[name]
                refuse(f"{name} must be a whole number from {allowed[0]} to {allowed[-1]:,}")
            budgets.append(f"{name}={value:.0f}")
        elif name in _MARKERS:
            if not isinstance(value, Expression):
                definition.place.refuse(f"{name} takes a string, a regex or a terminal")
            markers.append(value)
        elif name not in _OTHERS:
            refuse(f"{name} is not an attribute; there are {', '.join([*_BUDGETS, *_MARKERS, *_OTHERS])}")
    if len(markers) > 1:
        refuse("a rule can't have both suffix and stop; keep one")
    lazy = "lazy" in given or bool(markers)
    return RuleAttributes(lazy, markers[0] if markers else None, f"[{', '.join(budgets)}]" if budgets else "")


class LazyRule(NamedTuple):
    name: str
    place: SourcePosition
    text: str | list[TokenName]
    """A regex whose shortest match is taken, or a list of tokens, for any run of tokens that holds none of them."""
    marker: str | None = None
    """A regex for what must come straight after `text`."""
    rest: tuple[Expression, ...] = ()


def lazy_rule(rule: Definition, definitions: Definitions) -> LazyRule | None:
    """Restates a lazy rule as regexes. Returns None for any other rule."""
    own = attributes_of(rule)
    if rule.body is None or not own.lazy:
        return None
    if rule.parameters:
        rule.place.refuse(f"the template {rule.name} can't be lazy; make it a plain rule")
    if isinstance(trigger := _trigger(rule, definitions), TokenName):
        return LazyRule(rule.name, rule.place, [trigger], rest=(trigger,))
    items = _items(rule.body)
    marker = own.marker or (items.pop() if own.budget and len(items) > 1 else None)
    text = "".join(_source(item, definitions) for item in items)
    ending = _source(marker, definitions) if marker else ""
    if own.marker and not definitions.pattern(own.marker).value:
        own.marker.place.refuse("the marker is empty; give it some text, or take the attribute out")
    if own.budget and marker:
        return LazyRule(rule.name, rule.place, f"{text}(?={ending})", ending)
    return LazyRule(rule.name, rule.place, text + ending)


def dispatch(definitions: Definitions) -> dict[Definition, LazyRule]:
    """Restates `start: (a | b)* tail`, llguidance's form for tool calls among free text: `a` and `b` begin with any
    text up to a trigger, and `tail` is any text. No such text may hold a trigger, or a call could pass for free text.
    For any other grammar the result is empty."""
    start = definitions.by_name.get("start")
    match _items(start.body) if start and start.body else []:
        case [syntax.Counted(_, calls, 0, None), Name() as last] if _is_any_text(last, definitions):
            tail = definitions.find(last)
        case _:
            return {}
    heads: dict[Definition, tuple[str | TokenName, tuple[Expression, ...]]] = {}
    calls = definitions.unwrapped(calls)
    for option in calls.items if isinstance(calls, syntax.AnyOf) else [calls]:
        use = definitions.unwrapped(option)
        call = definitions.find(use) if isinstance(use, Name) else None
        match _items(call.body) if call and call.body and not call.parameters else []:
            case [Name() as head, *_] if trigger := _trigger(definitions.find(head), definitions):
                heads[definitions.find(head)] = trigger, ()
            case [text, TokenName() as token, *rest] if call and _is_any_text(text, definitions):
                heads[call] = token, tuple(rest)
            case _:
                return {}
    tokens = [trigger for trigger, _ in heads.values() if isinstance(trigger, TokenName)]
    if 0 < len(tokens) < len(heads):
        tokens[0].place.refuse("the triggers of calls must be all strings or all tokens")
    triggers = "|".join(trigger for trigger, _ in heads.values() if isinstance(trigger, str))
    plans = {tail: LazyRule(tail.name, tail.place, tokens or rf"{_ANY}(?={triggers}|\Z)")}
    for rule, (trigger, after) in heads.items():
        if isinstance(trigger, TokenName):
            plans[rule] = LazyRule(rule.name, rule.place, tokens, rest=(trigger, *after))
        else:
            plans[rule] = LazyRule(rule.name, rule.place, f"{_ANY}(?={triggers})", trigger)
    return plans


def _trigger(rule: Definition, definitions: Definitions) -> str | TokenName | None:
    """The token or regex that ends a lazy rule, if the rule is any text up to one."""
    own = attributes_of(rule)
    if rule.body is None or rule.parameters or not own.lazy:
        return None
    match [*_items(rule.body), *filter(None, [own.marker])]:
        case [text, trigger] if _is_any_text(text, definitions):
            return trigger if isinstance(trigger, TokenName) else _source(trigger, definitions)
        case [whole] if rest := definitions.after_any_text(whole):
            return rest[1] if rest[0] and not re.search(r"^[?+]|(?<!\\)\|", rest[0]) else None
    return None


def _items(body: Expression) -> list[Expression]:
    only = body.items[0] if isinstance(body, syntax.AnyOf) and len(body.items) == 1 else body
    return list(only.items) if isinstance(only, syntax.Series) else [only]


def _is_any_text(expression: Expression, definitions: Definitions) -> bool:
    rest = definitions.after_any_text(definitions.unwrapped(expression, rules=True))
    return rest is not None and not rest[0]


def _source(expression: Expression, definitions: Definitions) -> str:
    return f"(?:{definitions.pattern(expression).to_regexp()})"
