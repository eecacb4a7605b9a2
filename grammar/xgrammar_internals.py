"""All that we take from xgrammar beyond its public interface. Check it when pyproject.toml admits a new version.
Importing this module doesn't import xgrammar, so that `import_without_torch` can come first."""

import json
import re
import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from maskloop.grammar.compile.rules import productive_rules

if TYPE_CHECKING:
    from xgrammar import Grammar

_CLASS, _RULE, _SEQUENCE, _CHOICES, _REPEAT = 1, 4, 5, 6, 8
"""The kinds of expression in a serialised grammar, where each expression is `[kind, length, *data]`."""
_UNUSED = ("torch", "transformers", "xgrammar.structural_tag", "xgrammar.builtin_structural_tag")
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: ")
_RULE_ATTRIBUTES = re.compile(r"^[^\s\[]+(\[.*?\]) ::=", re.MULTILINE)
_ENDS_EARLY = re.compile(r"[\[ ](max_tokens|max_chars|lazy)(?:=(\d+))?(?=[,\]])")


def import_without_torch() -> None:
    """Imports xgrammar with placeholders for torch and transformers, which only its unused helpers need. They would
    cost three seconds and 150 MB, and bring threads and system frameworks that make a fork unsafe. Its
    Pydantic models of structural tags are left out too, since it is given those as text."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    import_module("tvm_ffi")  # xgrammar's binding, which can do without torch.
    sys.modules.update({name: _Placeholder(name) for name in _UNUSED})
    import_module("xgrammar")


class _Placeholder(ModuleType):
    """A module in which every name is an empty class."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {"__init__": lambda *_, **__: None})


def printed_automata(grammar: "Grammar") -> str:
    from xgrammar.testing import _print_grammar_fsms

    return _print_grammar_fsms(grammar)


def early_endings(grammar: "Grammar") -> list[tuple[str, int]]:
    """The attributes by which xgrammar may end a rule early, each with its value. The automata don't show them."""
    heads = " ".join(_RULE_ATTRIBUTES.findall(str(grammar)))
    return [(name, int(most or 0)) for name, most in _ENDS_EARLY.findall(heads)]


def reason(error: Exception) -> str:
    """The first line of an error of xgrammar's, without the time and the C++ file that it starts with."""
    return _LOG_PREFIX.sub("", str(error)).strip().partition("\n")[0][:500]


def matches_nothing(serialised: str) -> bool:
    """Finds a grammar with no base case, which xgrammar compiles, and a model would follow until its tokens ran out."""
    grammar = json.loads(serialised)
    data, bodies = grammar["grammar_expr_data"], [rule[1] for rule in grammar["rules"]]

    def alternatives(start: int) -> list[set[int]]:
        kind, parts = data[start], data[start + 2 : start + 2 + data[start + 1]]
        if kind == _RULE or (kind == _REPEAT and parts[1] > 0):
            return [{bodies[parts[0]]}]
        if kind == _CHOICES:
            return [{part} for part in parts]
        return [] if kind == _CLASS and _is_empty_class(parts) else [set(parts if kind == _SEQUENCE else ())]

    productive = productive_rules([alternatives(start) for start in grammar["grammar_expr_indptr"]])
    return bodies[grammar["root_rule_id"]] not in productive


def _is_empty_class(data: list[int]) -> bool:
    """`data` is whether the class is negated, then the two ends of each range."""
    if not data[0]:
        return len(data) == 1
    uncovered = 0
    for low, high in sorted(zip(data[1::2], data[2::2], strict=True)):
        if low <= uncovered:
            uncovered = max(uncovered, high + 1)
    return uncovered > 0x10FFFF
