"""The attributes that llguidance and xgrammar give a rule, as in `thought[suffix="</think>", max_tokens=200]`."""

from typing import NamedTuple

from maskloop.grammar.compile.lark.syntax import Definition, Expression

_BUDGETS = {"max_tokens": range(1, 1_000_001), "max_chars": range(2**31)}
"""The values that xgrammar takes."""
_MARKERS = ("suffix", "stop")
_OTHERS = ("lazy", "capture", "stop_capture", "temperature")


class Attributes(NamedTuple):
    lazy: bool
    """Whether the rule ends at the first place where it can, as one with a marker does."""
    marker: Expression | None
    budget: str
    """As xgrammar's EBNF has it, or empty."""


def of(definition: Definition) -> Attributes:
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
            markers.append(
                value if isinstance(value, Expression) else refuse(f"{name} takes a string, a regex or a terminal")
            )
        elif name not in _OTHERS:
            refuse(f"{name} is not an attribute; there are {', '.join([*_BUDGETS, *_MARKERS, *_OTHERS])}")
    if len(markers) > 1:
        refuse("a rule can't have both suffix and stop; keep one")
    lazy = "lazy" in given or bool(markers)
    return Attributes(lazy, markers[0] if markers else None, f"[{', '.join(budgets)}]" if budgets else "")
